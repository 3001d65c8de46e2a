//! Turning a request into jobs.

use std::net::SocketAddr;

use rdmux_protocol::command::Behaviour;
use rdmux_transport::HostPort;

use super::job::{Job, Kind, State, Target};
use crate::io::error_line;
use crate::meter::{first_words, is_subscription};
use crate::relay::DRAIN_LIMIT;
use crate::routing::{Facade, Health, Merge, Plan, Reach, ScanPlace, split};
use crate::sharing::Sharing;
use crate::sharing::dispatch::{Delay, Step};
use crate::sharing::input::MAX_SHARED_REQUEST;

/// How many jobs a client may have before its next request waits. Each is compared with the others.
const WINDOW: usize = 256;

pub(in crate::sharing) const NO_PINS: &str = "it needs one connection to one server";

impl Sharing {
    pub(in crate::sharing) fn route_in_cluster(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Result<Step, Delay> {
        use Behaviour::*;
        let in_flight = self.clients[key].in_flight as usize;
        let routing = self.routing(key);
        let jobs = routing.jobs.len();
        if in_flight > jobs
            || jobs >= WINDOW
            || jobs > 0 && (routing.is_holding() || routing.held >= DRAIN_LIMIT)
        {
            return Err(Delay::Later);
        }
        let (is_in_multi, is_subscribed) =
            (routing.transaction.is_some(), routing.feeds.is_subscribed());
        let is_subscription = behaviour == Pin && is_subscription(request);
        match behaviour {
            Quit | Http | Reset | Unknown | UnknownClient => {
                self.route_at_home(key, behaviour, request)
            }
            _ if is_in_multi => Ok(self.dispatch_in_transaction(key, behaviour, request)),
            _ if is_subscription || is_subscribed && !self.identity(key).is_resp3 => match jobs {
                0 => self.dispatch_on_feed(key, request),
                _ => Err(Delay::Later),
            },
            Auth | Hello | Select if is_subscribed => {
                Ok(self.refuse_in_cluster(key, request, "this client is subscribed"))
            }
            Auth | Hello | Select | SetName | GetName | SetInfo => {
                self.route_at_home(key, behaviour, request)
            }
            Multi | Watch | Unwatch => Ok(self.dispatch_transaction_start(key, behaviour, request)),
            _ => Ok(self.dispatch_by_plan(key, behaviour, request)),
        }
    }

    fn route_at_home(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Result<Step, Delay> {
        match self.clients[key].in_flight {
            0 if request.len() > MAX_SHARED_REQUEST && behaviour != Behaviour::Unknown => {
                self.try_pin(key)
            }
            // A lease here has no open transaction that would queue them.
            0 if matches!(
                behaviour,
                Behaviour::SetName | Behaviour::GetName | Behaviour::SetInfo
            ) =>
            {
                self.dispatch_label(key, behaviour, request)
            }
            0 => self.route(key, behaviour, request, &[]),
            _ => Err(Delay::Later),
        }
    }

    fn dispatch_by_plan(&mut self, key: usize, behaviour: Behaviour, request: &[u8]) -> Step {
        let (target, sole_key) = match self.cluster().topology.plan(request) {
            Plan::Refuse(reason) => return self.refuse_in_cluster(key, request, reason),
            Plan::Facade(facade) => return self.dispatch_facade(key, facade),
            _ if behaviour == Behaviour::Pin => {
                return self.refuse_in_cluster(key, request, NO_PINS);
            }
            Plan::Slot(slot, sole_key) => (Target::Slot(slot), sole_key),
            Plan::CrossSlot => return self.answer(key, super::transaction::CROSS_SLOT),
            Plan::Home => (Target::Home, None),
            Plan::Unknown => (Target::Unknown, None),
            Plan::Split(step, merge) => {
                let (parts, part_of_key) = split(request, step);
                let parts = parts
                    .into_iter()
                    .map(|(slot, part)| (Target::Slot(slot), part));
                return self.start_parts(key, parts.collect(), merge(part_of_key));
            }
            Plan::Spread(reach, merge) => {
                let nodes = self.nodes_in(reach).into_iter();
                let parts = nodes.map(|node| (Target::Node(node), request.to_vec()));
                return self.start_parts(key, parts.collect(), merge);
            }
            Plan::Scan => match ScanPlace::of(request, &self.cluster().topology) {
                Some((place, node, part)) => {
                    return self.start_parts(
                        key,
                        vec![(Target::Node(node), part)],
                        Merge::Scan(place),
                    );
                }
                None => return self.answer(key, b"-ERR invalid cursor\r\n"),
            },
        };
        let mut job = self.new_job(target, request);
        let start_of = |part: &[u8]| part.as_ptr().addr() - request.as_ptr().addr();
        job.key = sole_key.map(|sole| start_of(sole)..start_of(sole) + sole.len());
        job.kind = match behaviour {
            Behaviour::Script => Kind::Script,
            Behaviour::Block => Kind::Blocking,
            _ => Kind::Plain,
        };
        job.has_script = job.kind == Kind::Script;
        job.needs_lease |= job.kind == Kind::Blocking;
        self.start(key, [job])
    }

    /// A replica that has failed is left out. It cannot be helped, and would fail the rest.
    fn nodes_in(&mut self, reach: Reach) -> Vec<usize> {
        let topology = &self.cluster().topology;
        let replicas = topology
            .nodes()
            .filter(|(_, node)| !node.is_primary && node.health == Health::Well);
        let replicas = replicas.map(|(at, _)| at).filter(|_| reach == Reach::Nodes);
        topology.primaries.iter().copied().chain(replicas).collect()
    }

    fn dispatch_facade(&mut self, key: usize, facade: Facade) -> Step {
        let local = self.io.reactor.local_address(self.clients[key].stream);
        let local =
            local.map(|at| HostPort::from(SocketAddr::new(at.ip().to_canonical(), at.port())));
        let place = self.io.settings.announce.as_ref().or(local.as_ref());
        let reply = facade.reply(place, self.identity(key).is_resp3);
        self.answer(key, reply.as_bytes())
    }

    pub(super) fn refuse_in_cluster(&mut self, key: usize, request: &[u8], reason: &str) -> Step {
        let name = first_words(request)[0];
        let name = name[..name.len().min(32)].to_ascii_uppercase();
        let message = format!(
            "ERR rdmux cannot run this {} command in a cluster: {reason}",
            name.escape_ascii()
        );
        self.answer(key, &error_line(&message))
    }

    /// Gives a reply of the proxy's own, in its turn.
    pub(super) fn answer(&mut self, key: usize, reply: &[u8]) -> Step {
        if self.routing(key).jobs.is_empty() {
            self.reply(key, reply);
            return Step::Done;
        }
        let mut job = self.new_job(Target::Home, &[]);
        job.reply.extend_from_slice(reply);
        (job.state, job.ended) = (State::Done, 1);
        self.start(key, [job])
    }

    pub(super) fn new_job(&mut self, target: Target, request: &[u8]) -> Job {
        let spares = &mut self.cluster().spare_buffers;
        let mut job = Job {
            request: spares.pop().unwrap_or_default(),
            reply: spares.pop().unwrap_or_default(),
            needs_lease: request.len() > MAX_SHARED_REQUEST,
            target,
            ..Job::default()
        };
        job.request.extend_from_slice(request);
        job
    }

    fn start_parts(&mut self, key: usize, parts: Vec<(Target, Vec<u8>)>, merge: Merge) -> Step {
        let (count, mut merge) = (parts.len() as u32, Some(Box::new(merge)));
        let job = |((target, request), before): ((Target, Vec<u8>), u32)| Job {
            needs_lease: request.len() > MAX_SHARED_REQUEST,
            request,
            target,
            before,
            after: count - before - 1,
            merge: merge.take(),
            ..Job::default()
        };
        self.start(key, parts.into_iter().zip(0..).map(job))
    }

    /// Queues the jobs of one request, and sends those that can go.
    pub(super) fn start(&mut self, key: usize, jobs: impl IntoIterator<Item = Job>) -> Step {
        let routing = self.routing(key);
        let (first, mut bytes) = (routing.jobs.len(), 0);
        for job in jobs {
            bytes += job.request.len() + job.reply.len();
            routing.waiting += usize::from(job.state == State::Waiting);
            routing.jobs.push_back(job);
        }
        self.clients[key].in_flight = routing.jobs.len() as u32;
        self.recount(key, 0, bytes);
        self.send_jobs(key, first);
        Step::Done
    }

    /// Notes that something of the client's that took `before` bytes now takes `after`.
    pub(super) fn recount(&mut self, key: usize, before: usize, after: usize) {
        let routing = self.routing(key);
        routing.held = routing.held + after - before;
        self.io.pool.recount(before, after);
    }
}
