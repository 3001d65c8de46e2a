//! Following every flow, a record at a time.

use std::collections::{BTreeMap, HashMap};
use std::ops::{ControlFlow, Range};

use super::clock::Clock;
use super::file::Record;
use super::link::{self, Envelope, Frame, Node, Pause};
use super::pairing::{Change, Pairing};
use super::series::{Counts, Scale, Series};
use super::stream::{Arrival, Key, Stream};
use super::transport::{self, Answer, Packet, Role, Service};

/// Packets of any more streams are counted together.
pub(super) const MAX_STREAMS: usize = 16384;
const MAX_PAUSERS: usize = 256;

/// A wait for a grant is put down to loss, and not to a slow receiver, if the side that grants has resent a packet
/// during the wait or in this many nanoseconds before it.
const LOSS_MEMORY: u64 = 2_000_000_000;

/// The first version of Linux's cooked header, which does not say what interface a packet was on.
const COOKED_V1: i32 = 113;

#[derive(Debug)]
pub(super) struct Tracker {
    /// In nanoseconds from the first record.
    pub(super) span: Range<u64>,
    pub(super) clock: Clock,
    /// Records before the span are followed too, since they open connections and windows.
    is_early: bool,
    /// From the start of the span.
    pub(super) now: u64,
    pub(super) scale: Scale,
    pub(super) tally: Tally,
    pub(super) streams: Vec<Stream>,
    /// What happened to the streams for which there was no room.
    pub(super) rest: Series,
    places: HashMap<Key, usize>,
    /// The last packet's stream, which is usually the next one's.
    recent: usize,
    pairing: Pairing,
    /// The only stream that has sent data from one node to another, if just one has.
    sole_senders: HashMap<(Node, Node), Option<usize>>,
    /// By priority.
    pub(super) pauses: [Series; 8],
    /// By sender: how many frames, and which priorities they stopped.
    pub(super) pausers: BTreeMap<u64, (u64, u8)>,
}

/// Counts over the whole capture.
#[derive(Debug)]
pub(super) struct Tally {
    pub(super) records: u64,
    pub(super) opcodes: [u64; 256],
    pub(super) counts: Counts,
    pub(super) management: u64,
    /// `cut` counts the records that end inside their transport header. `clipped` counts those that end later, but
    /// inside an acknowledgement's syndrome or a short SEND's payload.
    pub(super) cut: u64,
    pub(super) clipped: u64,
    /// The same packet on a second interface.
    pub(super) copies: u64,
    pub(super) untracked: u64,
    pub(super) unknown_link: Option<i32>,
    pub(super) lacks_interfaces: bool,
}

impl Tally {
    fn new() -> Self {
        Self {
            records: 0,
            opcodes: [0; 256],
            counts: Counts::default(),
            management: 0,
            cut: 0,
            clipped: 0,
            copies: 0,
            untracked: 0,
            unknown_link: None,
            lacks_interfaces: false,
        }
    }
}

impl Tracker {
    pub(super) fn new(span: Range<u64>) -> Self {
        Self {
            is_early: span.start > 0,
            span,
            clock: Clock::default(),
            now: 0,
            scale: Scale::new(),
            tally: Tally::new(),
            streams: Vec::new(),
            rest: Series::default(),
            places: HashMap::new(),
            recent: 0,
            pairing: Pairing::default(),
            sole_senders: HashMap::new(),
            pauses: Default::default(),
            pausers: BTreeMap::new(),
        }
    }

    #[inline]
    pub(super) fn handle_record(&mut self, record: &Record<'_>) -> ControlFlow<()> {
        let time = self.clock.read(record.time);
        if self.is_early && time >= self.span.start {
            self.start_counting();
        }
        self.now = time.min(self.span.end).saturating_sub(self.span.start);
        self.make_room();
        if time > self.span.end {
            return ControlFlow::Break(());
        }
        self.tally.records += 1;
        self.tally.lacks_interfaces |= record.link_type == COOKED_V1;
        match link::decode(record) {
            Some(Frame::Rdma(envelope)) => match transport::decode(&envelope) {
                Some(packet) => self.handle_packet(&envelope, &packet),
                None => self.tally.cut += 1,
            },
            Some(Frame::Pause(pause)) => self.handle_pause(&pause),
            Some(Frame::UnknownLink) => self.tally.unknown_link = Some(record.link_type),
            Some(Frame::Other | Frame::Tunnel(_)) => {}
            None => self.tally.cut += 1,
        }
        ControlFlow::Continue(())
    }

    fn start_counting(&mut self) {
        (self.is_early, self.tally, self.scale) = (false, Tally::new(), Scale::new());
        (self.rest, self.pauses, self.pausers) = Default::default();
        self.streams.iter_mut().for_each(Stream::restart_counts);
    }

    #[inline]
    fn make_room(&mut self) {
        while self.scale.is_cramped(self.now) {
            let streams = self.streams.iter_mut();
            let series =
                streams.flat_map(|stream| [&mut stream.own.series, &mut stream.answers.series]);
            self.scale
                .widen(series.chain(&mut self.pauses).chain([&mut self.rest]));
        }
    }

    /// Pairs what can still be paired. A wait that nothing has ended has lasted until now.
    pub(super) fn finish(&mut self) {
        if self.is_early {
            self.start_counting();
        }
        for place in 0..self.streams.len() {
            if let Some(partner) = self
                .likely_partner(place)
                .filter(|&partner| partner != place)
            {
                (self.streams[place].partner, self.streams[partner].partner) =
                    (Some(partner), Some(place));
                self.end_wait(place);
            }
        }
    }

    fn handle_pause(&mut self, pause: &Pause) {
        let counts = Counts {
            pauses: u64::from(pause.priorities != 0),
            ..Counts::default()
        };
        self.tally.counts.add(&counts);
        for priority in (0..8).filter(|priority| pause.priorities >> priority & 1 == 1) {
            self.scale
                .count(&mut self.pauses[priority], self.now, &counts);
        }
        if pause.priorities != 0
            && (self.pausers.len() < MAX_PAUSERS || self.pausers.contains_key(&pause.sender))
        {
            let (frames, priorities) = self.pausers.entry(pause.sender).or_default();
            (*frames, *priorities) = (*frames + 1, *priorities | pause.priorities);
        }
    }

    #[inline]
    fn handle_packet(&mut self, envelope: &Envelope<'_>, packet: &Packet<'_>) {
        let key = Key {
            source: envelope.source,
            destination: envelope.destination,
            queue_pair: packet.queue_pair,
        };
        let is_management = packet.service == Service::Datagram && packet.queue_pair <= 1;
        let place = if is_management {
            None
        } else {
            self.place_of(key, envelope, packet.service)
        };
        // A mark is about this direction, and the rest is about the other.
        let mut own = Counts {
            ecn_marks: envelope.is_marked.into(),
            fecns: packet.has_fecn.into(),
            ..Counts::default()
        };
        if let Some(stream) = place.map(|place| &mut self.streams[place]) {
            if own.marks() > 0 && !stream.copies.is_new_mark(envelope.interface) {
                own = Counts::default();
            }
            if own.marks() > 0 {
                stream.own.marked_at.get_or_insert(self.now);
            }
            if stream.copies.is_copy(envelope.interface, self.now) {
                self.tally.copies += 1;
                self.tally.counts.add(&own);
                return self.scale.count(&mut stream.own.series, self.now, &own);
            }
        }
        let answers = Counts {
            cnps: (packet.role == Role::Cnp).into(),
            becns: packet.has_becn.into(),
            naks: matches!(packet.answer, Some(Answer::OutOfSequence | Answer::Refused)).into(),
            rnrs: (packet.answer == Some(Answer::NotReady)).into(),
            ..Counts::default()
        };
        self.tally.opcodes[usize::from(packet.opcode)] += 1;
        self.tally.clipped += u64::from(match packet.role {
            Role::Acknowledgement => packet.answer.is_none(),
            Role::WholeSend => packet.payload_length == 32 && packet.payload.len() < 32,
            _ => false,
        });
        match place {
            Some(place) => {
                if !matches!(
                    packet.role,
                    Role::Acknowledgement | Role::Cnp | Role::Unknown
                ) {
                    self.handle_data(place, envelope, packet, &mut own);
                }
                self.handle_answer(place, packet, answers.notices() > 0);
                let stream = &mut self.streams[place];
                stream.own.all_packets += 1;
                self.scale.count(&mut stream.own.series, self.now, &own);
                self.scale
                    .count(&mut stream.answers.series, self.now, &answers);
            }
            None if is_management => self.handle_management(envelope, packet),
            None => {
                self.tally.untracked += 1;
                own.goodput_bytes = packet.payload_length as u64;
                self.scale.count(&mut self.rest, self.now, &own);
                self.scale.count(&mut self.rest, self.now, &answers);
            }
        }
        self.tally.counts.add(&own);
        self.tally.counts.add(&answers);
    }

    #[inline]
    fn place_of(&mut self, key: Key, envelope: &Envelope<'_>, service: Service) -> Option<usize> {
        if self
            .streams
            .get(self.recent)
            .is_none_or(|stream| stream.key != key)
        {
            self.recent = self
                .places
                .get(&key)
                .copied()
                .or_else(|| self.add_stream(key, envelope, service))?;
        }
        Some(self.recent)
    }

    fn add_stream(&mut self, key: Key, envelope: &Envelope<'_>, service: Service) -> Option<usize> {
        (self.streams.len() < MAX_STREAMS).then(|| {
            self.recent = self.streams.len();
            self.places.insert(key, self.recent);
            self.streams.push(Stream::new(key, envelope, service));
            self.recent
        })
    }

    /// A new connection gets new streams, even if its queue pairs have been seen before.
    fn handle_management(&mut self, envelope: &Envelope<'_>, packet: &Packet<'_>) {
        self.tally.management += 1;
        match self.pairing.handle_management(envelope, packet.payload) {
            Some(Change::Opened(keys, port)) => {
                if let [Some(onward), Some(back)] =
                    keys.map(|key| self.add_stream(key, envelope, Service::Reliable))
                {
                    self.pair(onward, back);
                    (self.streams[onward].port, self.streams[back].port) = (port, port);
                }
            }
            Some(Change::Closed(key)) => {
                if let Some(&place) = self.places.get(&key) {
                    self.end_wait(place);
                    self.end_wait(self.streams[place].partner.unwrap_or(place));
                }
            }
            None => {}
        }
    }

    fn pair(&mut self, one: usize, other: usize) {
        if self.streams[one].partner.is_none() && self.streams[other].partner.is_none() {
            (self.streams[one].partner, self.streams[other].partner) = (Some(other), Some(one));
        }
    }

    #[inline]
    fn handle_data(
        &mut self,
        place: usize,
        envelope: &Envelope<'_>,
        packet: &Packet<'_>,
        counts: &mut Counts,
    ) {
        let (stream, now) = (&mut self.streams[place], self.now);
        if stream.own.packets == 0 {
            (stream.priority, stream.service) = (envelope.priority, packet.service);
            let ends = (stream.key.source, stream.key.destination);
            self.sole_senders
                .entry(ends)
                .and_modify(|sole| *sole = sole.filter(|&sole| sole == place))
                .or_insert(Some(place));
        }
        let own = &mut stream.own;
        own.packets += 1;
        own.span.get_or_insert(now..now).end = now;
        let arrival = match (packet.service, packet.role) {
            (Service::Datagram | Service::Unreliable, _) => Arrival::New,
            (_, Role::ReadResponse) => own.responses.handle(packet.psn, packet.opcode & 0x1f >= 15),
            (_, role) => own.requests.handle(packet.psn, role == Role::ReadRequest),
        };
        if arrival == Arrival::New {
            own.resends.handle_new(now);
        } else {
            counts.retransmissions = 1;
            // A READ whose response has a gap is repeated at once, with no NAK.
            let is_read = matches!(packet.role, Role::ReadRequest | Role::ReadResponse);
            if own
                .resends
                .handle_resend(is_read || arrival == Arrival::Missed, now)
            {
                (own.resent_for_loss, own.resent_at) = (own.resent_for_loss + 1, Some(now));
                own.windows.handle_resend(now);
            }
        }
        if arrival == Arrival::Repeated {
            return;
        }
        counts.goodput_bytes = packet.payload_length as u64;
        if packet.service != Service::Reliable || packet.role == Role::ReadResponse {
            return;
        }
        if let Some(end) = packet.write_end {
            own.windows.handle_write(end);
        }
        if packet.role == Role::WriteEnd {
            own.windows.handle_write_end(now);
        }
        let grant = (packet.role == Role::WholeSend).then(|| stream.handle_send(packet));
        match (stream.partner, grant.flatten()) {
            (None, _) => self.pairing.handle_request(stream.key, packet.psn, place),
            (Some(partner), Some(grant)) => {
                if let Some(start) = self.streams[partner].own.windows.handle_grant(grant) {
                    self.count_wait(partner, start);
                }
            }
            (Some(_), None) => {}
        }
    }

    /// Ends a stream's wait for a grant, if it has one.
    fn end_wait(&mut self, place: usize) {
        if let Some(start) = self.streams[place].own.windows.end_wait() {
            self.count_wait(place, start);
        }
    }

    fn count_wait(&mut self, place: usize, start: u64) {
        let partner = self.streams[place].partner;
        let lost_at = partner.and_then(|partner| self.streams[partner].own.resent_at);
        let (own, length) = (&mut self.streams[place].own, self.now - start);
        own.grant_waits.add(length);
        if lost_at.is_none_or(|at| at.saturating_add(LOSS_MEMORY) < start) {
            own.late_grants.add(length);
        }
        own.span = Some(
            own.span
                .as_ref()
                .map_or(start, |span| span.start.min(start))..self.now,
        );
        self.tally.counts.add(&Counts {
            grant_wait_ns: length,
            ..Counts::default()
        });
        self.scale.count_wait(&mut own.series, start, self.now);
        self.make_room();
    }

    #[inline]
    fn handle_answer(&mut self, place: usize, packet: &Packet<'_>, is_notice: bool) {
        if packet.answer.is_none() && !is_notice {
            return;
        }
        let key = self.streams[place].key;
        if let (None, Some(_)) = (self.streams[place].partner, packet.answer)
            && let Some(sender) = self.pairing.find_sender(key, packet.psn)
        {
            self.pair(place, sender);
        }
        let answers = &mut self.streams[place].answers;
        match packet.answer {
            Some(Answer::NotReady) => answers.refused_psn = Some(packet.psn),
            Some(Answer::OutOfSequence) => {
                answers.naks_for_loss += u64::from(answers.refused_psn != Some(packet.psn))
            }
            Some(Answer::Refused) => answers.naks_for_errors += 1,
            Some(Answer::Ack) | None => {}
        }
        // An acknowledgement of the packet that was refused, or of a later one, shows that it is over.
        let is_taken = |refused: &mut u32| packet.psn.wrapping_sub(*refused) & 0x80_0000 == 0;
        answers
            .refused_psn
            .take_if(|refused| packet.answer == Some(Answer::Ack) && is_taken(refused));
        let is_held_back = answers.refused_psn.is_some();
        if let Some(sender) = self.likely_partner(place) {
            let own = &mut self.streams[sender].own;
            if let Some(answer) = packet.answer {
                own.resends.handle_answer(answer, is_held_back, self.now);
            }
            if let Some(marked_at) = own.marked_at.take_if(|_| is_notice) {
                own.notification_delays.add(self.now - marked_at);
            }
        }
    }

    /// The stream that a notification is about. A notification has no sequence number to pair by, so if the partner is
    /// not known yet, this guesses the only stream that sends the other way, if there is just one.
    fn likely_partner(&self, place: usize) -> Option<usize> {
        let Stream { key, partner, .. } = &self.streams[place];
        let sole = || *self.sole_senders.get(&(key.destination, key.source))?;
        partner.or_else(|| sole().filter(|&sole| self.streams[sole].partner.is_none()))
    }
}
