//! Setting connections up through rdma_cm, one event at a time.
//!
//! A client resolves the address and the route, makes its queue pair, and sends a request. It
//! activates the queue pair on the response. A server does all of its part on the request.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use mio::{Interest, Registry};
use rdma_sys::rdma_cm_event_type::*;
use slab::Slab;

use super::cm::{CmEvent, CmId, EventChannel};
use super::device::Device;
use super::endpoint::{Cause, Endpoint, State};
use super::listener::private_data;
use super::objects::Context;
use super::queue_pair::QueuePair;
use super::{Request, Source, Verbs, WorkId};
use crate::fabric::shape::Shape;
use crate::fabric::{Events, Fabric};
use crate::{Error, Options, RingSize, StreamId, socket};

/// How many requests may wait at a stalled server. It pins memory for each when it wakes.
const MAX_UNANSWERED: usize = 4;

impl Verbs {
    pub(in crate::fabric) fn connect(
        &mut self,
        id: StreamId,
        target: SocketAddr,
        options: &Options,
        registry: &Registry,
    ) -> Result<(), Error> {
        let unanswered = self.unanswered.values().filter(|(_, to)| *to == target);
        if unanswered.count() >= MAX_UNANSWERED {
            return Err(Error::TimedOut(options.connect_timeout));
        }
        let cm = CmId::new(&self.channel(registry)?)?;
        if let Some(tos) = options.tos {
            cm.set_tos(tos)
                .map_err(Error::at("set the traffic class"))?;
        }
        if let Some(source) = options.source {
            cm.bind(SocketAddr::new(source, 0))?;
        }
        if target.ip().is_loopback() || cm.resolve_address(target, millis(options)).is_err() {
            return Err(Error::NoRdmaRoute(target.ip()));
        }
        self.insert(id, cm, Some(target), options);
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
        let ring_size = ring_size.unwrap_or(RingSize::MAX).min(options.ring_size);
        self.insert(id, cm, None, options);
        let accepted = self.endpoints.get(id.index()).map_or(Ok(()), |endpoint| {
            let Endpoint { cm, work, .. } = &*endpoint;
            let queue_pair =
                open_queue_pair(&mut self.devices, *work, cm, ring_size, options, registry)?;
            let queue_pair = endpoint.queue_pair.insert(queue_pair);
            queue_pair.activate(&endpoint.cm, options.tos)?;
            (endpoint.cm.accept(queue_pair.number())).map_err(Error::at("accept a connection"))
        });
        accepted.inspect_err(|_| self.remove(id))
    }

    fn channel(&mut self, registry: &Registry) -> Result<Arc<EventChannel>, Error> {
        if let Some(channel) = &self.channel {
            return Ok(Arc::clone(channel));
        }
        let channel = EventChannel::open()?;
        socket::watch(
            registry,
            channel.as_fd(),
            Source::Cm.token(),
            Interest::READABLE,
        )?;
        Ok(Arc::clone(self.channel.insert(channel)))
    }

    fn insert(&mut self, id: StreamId, cm: CmId, target: Option<SocketAddr>, options: &Options) {
        self.generation = self.generation.wrapping_add(1);
        self.by_cm.insert(cm.key(), id.index());
        let endpoint = Endpoint {
            id,
            work: WorkId::link(id.index(), self.generation),
            queue_pair: None,
            cm,
            target,
            options: options.clone(),
            state: State::Connecting,
        };
        self.endpoints.insert(id, endpoint);
    }

    pub(super) fn handle_cm_events(&mut self, registry: &Registry, events: &mut Events) {
        while let Some(Ok(Some(event))) = self.channel.as_ref().map(EventChannel::next_event) {
            self.parting.remove(&event.key);
            self.unanswered.remove(&event.key);
            if let Some(&index) = self.by_cm.get(&event.key)
                && let Err(cause) = self.handle_cm_event(index, &event, registry, events)
            {
                self.stop(index, cause);
            }
        }
    }

    fn handle_cm_event(
        &mut self,
        index: usize,
        event: &CmEvent,
        registry: &Registry,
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
                let ring_size = options.ring_size;
                let queue_pair = open_queue_pair(
                    &mut self.devices,
                    endpoint.work,
                    cm,
                    ring_size,
                    options,
                    registry,
                )?;
                let sent = cm.connect(queue_pair.number(), &private_data(ring_size));
                endpoint.queue_pair = Some(queue_pair);
                sent.map_err(Error::at("connect"))?;
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => {
                if let Some(queue_pair) = &endpoint.queue_pair {
                    queue_pair.activate(cm, options.tos)?;
                    // It fails if the server has hung up already.
                    cm.establish().map_err(|_| Error::Refused)?;
                    endpoint.establish(events);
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

fn open_queue_pair(
    devices: &mut Slab<Device>,
    link: WorkId,
    cm: &CmId,
    ring_size: RingSize,
    options: &Options,
    registry: &Registry,
) -> Result<QueuePair, Error> {
    let known = devices.iter().find(|(_, device)| device.context.serves(cm));
    let key = match known {
        Some((key, _)) => key,
        None => {
            let (context, key) = (Context::open(cm)?, devices.vacant_key());
            let watch = |fd, source: Source| {
                socket::watch(registry, fd, source.token(), Interest::READABLE)
            };
            watch(context.completion_fd(), Source::Completions(key))?;
            watch(context.async_fd(), Source::Async(key))?;
            devices.insert(Device::new(context))
        }
    };
    let device = &mut devices[key];
    let limits = device.context.limits(cm)?;
    let shape = Shape::new(ring_size, limits);
    let result = (device.reserve(
        shape.completions(),
        limits.completions,
        options.completion_vector,
    ))
    .and_then(|queue| {
        let key = queue.key();
        QueuePair::new(link, cm, shape, queue)
            .inspect_err(|_| device.release(key, shape.completions()))
    });
    result.map_err(|error| error.or_locked_memory(ring_size))
}

fn millis(options: &Options) -> c_int {
    c_int::try_from(options.connect_timeout.as_millis()).map_or(c_int::MAX, |millis| millis.max(1))
}
