//! A *feed*, which is a link that is subscribed to topics: who listens to each, and what it has been asked.
//!
//! A client's *own* feed has the client's identity. A *shared* feed serves every client of one login, and always
//! speaks RESP2.

mod topic;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use topic::{Frame, Heading};
pub(crate) use topic::{Kind, Topic, Verb};

use super::Piece;
use crate::buffers::Unused;
use crate::driver::{ClientId, slot_of};
use crate::io::Io;
use crate::routing::Redirect;

#[derive(Debug, Default)]
pub(crate) struct Feed {
    /// For each [`Kind`], the *audience* of each topic: the clients that are subscribed to it, or
    /// are joining or leaving. No audience is empty.
    audiences: [BTreeMap<Arc<[u8]>, Audience>; 3],
    /// In the order in which the server will answer them.
    questions: VecDeque<Question>,
    /// The requests that its link has yet to be given.
    output: Vec<u8>,
    /// It has been asked about a shard channel, so a [stray redirect](Self::handle_reply) may yet come.
    has_had_shard_channels: bool,
    /// The frame that is arriving. It is gathered whole, since its client has other links too.
    frame: Unused,
    /// The frame is a large message that is going to the feed's owner in pieces.
    is_passing: bool,
}

type Audience = BTreeMap<ClientId, Member>;

#[derive(Debug, Default)]
struct Member {
    /// Which messages it gets. It gets none before its subscription is confirmed, or after its
    /// unsubscription is.
    filter: Option<Filter>,
    /// Whether its latest request for the topic was to subscribe.
    is_staying: bool,
    /// How many of its requests to subscribe have yet to end.
    joins: usize,
}

/// Which of a topic's messages a client takes from one feed, so that it gets each once from a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Filter {
    All,
    Events,
    NoEvents,
}

impl Filter {
    /// Whether any of the topic's messages could pass.
    pub(crate) fn suits(self, topic: &Topic) -> bool {
        self != Self::Events || topic.has_events()
    }
}

#[derive(Debug)]
struct Question {
    asker: Option<ClientId>,
    verb: Option<Verb>,
    /// The topics that have yet to be confirmed. With none, any reply answers it.
    topics: VecDeque<Topic>,
}

/// What a frame means, and to whom.
#[derive(Debug)]
pub(crate) enum News<'a> {
    /// It is a message for the [`listeners`](Feed::listeners).
    Message(Heading<'a>),
    Answer(ClientId, Answer),
    /// The server has ended these clients' subscription to a shard channel, since its slot has moved.
    Ended(Topic, Vec<ClientId>),
    /// It is a push that has nothing to do with subscriptions, such as an invalidation.
    Push,
    Nothing,
}

#[derive(Debug)]
pub(crate) enum Answer {
    Confirmed {
        topic: Topic,
        is_last: bool,
    },
    /// The frame is an error, or the reply to `PING`.
    Reply,
}

impl Feed {
    pub(crate) fn is_in_use(&self) -> bool {
        self.questions.iter().any(|it| it.asker.is_some())
            || self.audiences.iter().any(|it| !it.is_empty())
    }

    /// Whether the server will say nothing more on it, provided that it is not in use.
    pub(crate) fn is_silent(&self) -> bool {
        self.questions.is_empty()
            && !self.has_had_shard_channels
            && self.frame.is_empty()
            && !self.is_passing
    }

    pub(crate) fn will_answer(&self, client: ClientId) -> bool {
        self.questions.iter().any(|it| it.asker == Some(client))
    }

    /// The clients that listen to it or wait for it.
    pub(crate) fn users(&self) -> BTreeSet<ClientId> {
        let audiences = self.audiences.iter().flat_map(BTreeMap::values);
        let askers = self.questions.iter().filter_map(|it| it.asker);
        (audiences.flat_map(Audience::keys).copied().chain(askers)).collect()
    }

    /// Notes that a client is about to subscribe, so that the feed stays open and the topic subscribed to.
    /// [`end_join`](Self::end_join) must follow.
    pub(crate) fn begin_join(&mut self, client: ClientId, topic: &Topic) {
        let audience = self.audiences[topic.kind as usize].entry(topic.name.clone());
        let member = audience.or_default().entry(client).or_default();
        member.is_staying = true;
        member.joins += 1;
    }

    /// Starts to give a client that has joined the topic's messages.
    pub(crate) fn admit(&mut self, client: ClientId, topic: &Topic, filter: Filter) {
        if let Some(member) = self.member(client, topic) {
            member.filter = Some(filter);
        }
    }

    /// Ends a request to subscribe, whether or not the client has been admitted.
    pub(crate) fn end_join(&mut self, client: ClientId, topic: &Topic) {
        if let Some(member) = self.member(client, topic) {
            member.joins -= 1;
            if member.filter.is_none() {
                self.remove(client, topic);
            }
        }
    }

    /// Starts to unsubscribe a client. Its messages end where a later [`ping`](Self::ping) is answered.
    pub(crate) fn leave(&mut self, client: ClientId, topic: &Topic) {
        match self.member(client, topic) {
            Some(member) if member.is_staying => member.is_staying = false,
            _ => return,
        }
        let audience = &self.audiences[topic.kind as usize][&topic.name];
        if !audience.values().any(|it| it.is_staying) {
            let (kind, is_joining) = (topic.kind, false);
            self.ask(None, Verb { kind, is_joining }, std::slice::from_ref(topic));
        }
    }

    pub(crate) fn is_unconfirmed(&mut self, client: ClientId, topic: &Topic) -> bool {
        (self.member(client, topic)).is_some_and(|it| it.filter.is_none())
    }

    /// Ends a client's messages of a topic at once. The client leaves the audience too, unless it has
    /// asked to subscribe again.
    pub(crate) fn remove(&mut self, client: ClientId, topic: &Topic) {
        if let Some(member) = self.member(client, topic).filter(|it| it.joins > 0) {
            member.filter = None;
            return;
        }
        self.leave(client, topic);
        let audiences = &mut self.audiences[topic.kind as usize];
        if let Some(audience) = audiences.get_mut(&topic.name) {
            audience.remove(&client);
            if audience.is_empty() {
                audiences.remove(&topic.name);
            }
        }
    }

    pub(crate) fn ping(&mut self, client: ClientId, request: &[u8]) {
        self.output.extend_from_slice(request);
        self.questions.push_back(Question {
            asker: Some(client),
            verb: None,
            topics: VecDeque::new(),
        });
    }

    /// Sends a request to subscribe or unsubscribe.
    pub(crate) fn ask(&mut self, asker: Option<ClientId>, verb: Verb, topics: &[Topic]) {
        self.has_had_shard_channels |= verb.kind == Kind::Shard;
        self.output.extend(verb.request(topics));
        self.questions.push_back(Question {
            asker,
            verb: Some(verb),
            topics: topics.iter().cloned().collect(),
        });
    }

    pub(super) fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    fn member(&mut self, client: ClientId, topic: &Topic) -> Option<&mut Member> {
        let audience = self.audiences[topic.kind as usize].get_mut(&topic.name)?;
        audience.get_mut(&client)
    }

    pub(crate) fn listeners(&self, heading: Heading<'_>) -> impl Iterator<Item = ClientId> {
        let audience = self.audiences[heading.kind as usize].get(heading.name);
        let unwanted = match heading.is_event {
            true => Filter::NoEvents,
            false => Filter::Events,
        };
        (audience.into_iter().flatten())
            .filter(move |(_, member)| member.filter.is_some_and(|it| it != unwanted))
            .map(|(&client, _)| client)
    }

    /// Offers the start of the arriving frame to `take`, if that is a message for this client. If it is taken, the
    /// rest [passes by](Self::pass_by).
    pub(crate) fn hand_over(&mut self, client: ClientId, take: impl FnOnce(&[u8]) -> bool) {
        if let Frame::Message(heading) = Frame::parse(&self.frame)
            && self.listeners(heading).any(|to| to == client)
            && take(&self.frame)
        {
            (self.frame, self.is_passing) = (Unused::default(), true);
        }
    }

    /// Whether a piece belongs to a message that has been handed over.
    pub(crate) fn pass_by(&mut self, piece: Piece<'_>) -> bool {
        let is_passing = self.is_passing;
        self.is_passing &= !piece.is_last;
        is_passing
    }

    /// Returns a frame at its last piece. After an error the feed must be closed.
    pub(crate) fn gather<'a>(
        &mut self,
        piece: Piece<'a>,
        io: &Io,
    ) -> Result<Option<Cow<'a, [u8]>>, String> {
        if piece.is_first() && piece.is_last {
            return Ok(Some(piece.bytes.into()));
        } else if piece.length > io.settings.max_client_buffer {
            return Err("a message is larger than --max-client-buffer".into());
        }
        let whole = Some(self.frame.followed_by(piece.bytes)).filter(|_| piece.is_last);
        let frame = whole.map(<[u8]>::to_vec);
        let used = frame.as_ref().map_or(0, Vec::len);
        self.frame.keep_rest(piece.bytes, used, io.budget.account());
        Ok(frame.map(Cow::Owned))
    }

    pub(crate) fn handle_frame<'a>(&mut self, frame: &'a [u8]) -> News<'a> {
        match Frame::parse(frame) {
            Frame::Message(heading) => News::Message(heading),
            Frame::Confirmation(verb, name) => self.handle_confirmation(verb, name),
            Frame::Push => News::Push,
            Frame::Reply => self.handle_reply(frame),
        }
    }

    fn handle_confirmation(&mut self, verb: Verb, name: &[u8]) -> News<'static> {
        if let Some(question) = self.questions.front_mut()
            && question.verb == Some(verb)
            && question.topics.front().is_some_and(|it| *it.name == *name)
            && let Some(topic) = question.topics.pop_front()
        {
            let (asker, is_last) = (question.asker, question.topics.is_empty());
            if is_last {
                self.questions.pop_front();
            }
            let answer = Answer::Confirmed { topic, is_last };
            return asker.map_or(News::Nothing, |asker| News::Answer(asker, answer));
        }
        let audiences = &mut self.audiences[verb.kind as usize];
        let Some(audience) = audiences.get_mut(name).filter(|_| !verb.is_joining) else {
            return News::Nothing;
        };
        let mut ended = Vec::new();
        audience.retain(|&client, member| {
            let has_ended = member.filter.take().is_some();
            ended.extend(has_ended.then_some(client));
            member.joins > 0
        });
        if audience.is_empty() {
            audiences.remove(name);
        }
        News::Ended(Topic::new(verb.kind, name), ended)
    }

    /// Takes a frame that is neither a message nor a confirmation.
    ///
    /// When a slot moves, its node ends our shard subscriptions by itself. That notice is mistaken
    /// for the confirmation of any `SUNSUBSCRIBE` that is on its way. The real reply is then a
    /// redirect that answers no open question, and is dropped here.
    fn handle_reply(&mut self, reply: &[u8]) -> News<'static> {
        let is_for = |question: &Question| match Redirect::parse(reply) {
            Some(Redirect::To { slot, .. }) => (question.topics.front())
                .is_some_and(|topic| topic.kind == Kind::Shard && slot_of(&topic.name) == slot),
            _ => true,
        };
        if !self.questions.front().is_some_and(is_for) {
            return News::Nothing;
        }
        let asker = self.questions.pop_front().and_then(|it| it.asker);
        asker.map_or(News::Nothing, |asker| News::Answer(asker, Answer::Reply))
    }
}
