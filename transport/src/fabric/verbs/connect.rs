//! Setting connections up through rdma_cm, one event at a time.
//!
//! A client resolves the address and the route, makes its queue pair, and sends a request. It
//! activates the queue pair on the response. A server does all of its part on the request. The steps that take
//! long are the [`Builder`]'s.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use mio::{Interest, Registry};
use rdma_sys::rdma_cm_event_type::*;

use super::builder::{Builder, Step};
use super::cm::{CmEvent, CmId, EventChannel};
use super::endpoint::{Cause, Endpoint, STALE_CONNECTION, State};
use super::listener::private_data;
use super::{Request, Source, Verbs, WorkId, requests};
use crate::fabric::Events;
use crate::valkey::Claim;
use crate::{Error, Options, RingSize, StreamId, socket};

/// How many queue-pair numbers are tried, if the server rejects them as stale.
const MAX_STALE: usize = 64;

/// How many connection requests that have been given up may wait at a stalled server, which locks
/// memory for each when it wakes.
const MAX_UNANSWERED: usize = 4;

impl Verbs {
    pub(in crate::fabric) fn connect(
        &mut self,
        id: StreamId,
        claim: Arc<Claim>,
        options: &Options,
        registry: &Registry,
    ) -> Result<(), Error> {
        let target = claim.server();
        let unanswered = self.unanswered.values().filter(|(_, to)| *to == target);
        if unanswered.count() >= MAX_UNANSWERED {
            return Err(Error::TimedOut(options.connect_timeout));
        }
        let cm = resolve(&self.channel(registry)?, target, options)?;
        self.insert(id, cm, Some(claim), options);
        Ok(())
    }

    pub(in crate::fabric) fn accept(
        &mut self,
        id: StreamId,
        Request { mut cm, ring_size }: Request,
        options: &Options,
        registry: &Registry,
    ) -> Result<(), Error> {
        (cm.migrate(&self.channel(registry)?)).map_err(Error::at("adopt a connection"))?;
        let mut options = options.clone();
        options.ring_size = ring_size.unwrap_or(RingSize::MAX).min(options.ring_size);
        let link = self.insert(id, cm, None, &options);
        self.build(link);
        Ok(())
    }

    fn build(&mut self, link: WorkId) {
        if let Some(builder) = &mut self.builder {
            builder.build(link, &mut self.endpoints, &mut self.devices);
        }
    }

    fn channel(&mut self, registry: &Registry) -> Result<Arc<EventChannel>, Error> {
        if let Some(channel) = &self.channel {
            return Ok(Arc::clone(channel));
        }
        let channel = EventChannel::open()?;
        self.builder = Some(Builder::new(registry)?);
        socket::watch(
            registry,
            channel.as_fd(),
            Source::Cm.token(),
            Interest::READABLE,
        )?;
        Ok(Arc::clone(self.channel.insert(channel)))
    }

    fn insert(
        &mut self,
        id: StreamId,
        cm: CmId,
        claim: Option<Arc<Claim>>,
        options: &Options,
    ) -> WorkId {
        self.generation = self.generation.wrapping_add(1);
        self.by_cm.insert(cm.key(), id.index());
        let work = WorkId::link(id.index(), self.generation);
        let endpoint = Endpoint {
            id,
            work,
            queue_pair: None,
            cm: Arc::new(cm),
            target: claim.as_ref().map(|it| it.server()),
            claim,
            options: options.clone(),
            state: State::Connecting,
            rejected: Vec::new(),
            packets: Default::default(),
        };
        self.endpoints.insert(id, endpoint);
        work
    }

    pub(super) fn handle_jobs(&mut self, registry: &Registry, events: &mut Events) {
        while let Some(builder) = &mut self.builder
            && let Some((index, step)) =
                builder.poll(&mut self.endpoints, &mut self.devices, registry)
            && let Some(endpoint) = self.endpoints.get(index)
        {
            let (cm, options) = (&endpoint.cm, &endpoint.options);
            let is_connecting = endpoint.state == State::Connecting;
            let result = match step {
                Step::Built(queue_pair) => {
                    let number = endpoint.queue_pair.insert(queue_pair).number();
                    match &endpoint.claim {
                        _ if !is_connecting => Ok(()),
                        Some(claim) => {
                            if claim.locks_valkey() {
                                requests::hold(cm, claim);
                            }
                            (cm.connect(number, &private_data(options.ring_size)))
                                .inspect_err(|_| requests::release(cm.key()))
                                .map_err(Error::at("connect"))
                        }
                        None => cm.accept(number).map_err(Error::at("accept a connection")),
                    }
                }
                // `establish` fails if the server has hung up already.
                Step::Activated if is_connecting => {
                    let established = cm.establish().map_err(|_| Error::Refused);
                    established.map(|()| endpoint.establish(events))
                }
                Step::Activated => Ok(()),
                Step::Stopped => {
                    self.ending.push(endpoint.id);
                    Ok(())
                }
                Step::Failed(error) => Err(error),
            };
            if let Err(error) = result {
                self.stop(index, error.into());
            }
        }
    }

    pub(super) fn handle_cm_events(&mut self, events: &mut Events) {
        while let Some(Ok(Some(event))) = self.channel.as_ref().map(EventChannel::next_event) {
            self.disconnecting.remove(&event.key);
            self.unanswered.remove(&event.key);
            requests::release(event.key);
            if let Some(&index) = self.by_cm.get(&event.key)
                && let Err(cause) = self.handle_cm_event(index, &event, events)
            {
                self.stop(index, cause);
            }
        }
    }

    fn handle_cm_event(
        &mut self,
        index: usize,
        event: &CmEvent,
        events: &mut Events,
    ) -> Result<(), Cause> {
        let Some(endpoint) = self.endpoints.get(index) else {
            return Ok(());
        };
        let Endpoint { cm, options, .. } = &*endpoint;
        match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => {
                if let (Err(_), Some(target)) = (cm.resolve_route(millis(options)), endpoint.target)
                {
                    return Err(Error::NoRdmaRoute(target.ip()).into());
                }
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED => {
                let link = endpoint.work;
                self.build(link);
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => {
                if let Some(builder) = &mut self.builder {
                    builder.activate(endpoint);
                }
            }
            RDMA_CM_EVENT_REJECTED
                if event.status == STALE_CONNECTION && endpoint.rejected.len() < MAX_STALE =>
            {
                let (Some(target), Some(channel), Some(builder)) =
                    (endpoint.target, &self.channel, &mut self.builder)
                else {
                    return Err(endpoint.explain(event));
                };
                let fresh = resolve(channel, target, options)?;
                self.by_cm.remove(&cm.key());
                self.by_cm.insert(fresh.key(), index);
                endpoint.cm = Arc::new(fresh);
                if let Some(queue_pair) = endpoint.queue_pair.take() {
                    endpoint.rejected.push(queue_pair.handle());
                    let reservation = queue_pair.reservation();
                    builder.destroy(queue_pair, Some(reservation));
                }
            }
            RDMA_CM_EVENT_ESTABLISHED => endpoint.establish(events),
            // A bond has failed over. If that broke the link, its keepalive will say so.
            RDMA_CM_EVENT_ADDR_CHANGE | RDMA_CM_EVENT_TIMEWAIT_EXIT => {}
            _ => return Err(endpoint.explain(event)),
        }
        Ok(())
    }
}

/// Makes an identifier, and starts to look for the device that reaches `target`.
fn resolve(
    channel: &Arc<EventChannel>,
    target: SocketAddr,
    options: &Options,
) -> Result<CmId, Error> {
    let cm = CmId::new(channel)?;
    if let Some(tos) = options.tos {
        cm.set_tos(tos)
            .map_err(Error::at("set the traffic class"))?;
    }
    if let Some(source) = options.source {
        cm.bind(SocketAddr::new(source, 0))?;
    }
    // The kernel would tie a loopback address to whichever device comes first.
    if target.ip().is_loopback() || cm.resolve_address(target, millis(options)).is_err() {
        return Err(Error::NoRdmaRoute(target.ip()));
    }
    Ok(cm)
}

fn millis(options: &Options) -> c_int {
    c_int::try_from(options.connect_timeout.as_millis()).map_or(c_int::MAX, |millis| millis.max(1))
}
