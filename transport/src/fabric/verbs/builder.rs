//! Creating and destroying links' queue pairs. Links wait in a queue, and a few are built at a
//! time, as [`Jobs`] on other threads.

use std::collections::VecDeque;
use std::sync::Arc;

use mio::{Interest, Registry};
use slab::Slab;

use super::device::Device;
use super::endpoint::{Endpoint, State};
use super::jobs::{AT_ONCE, Done, Jobs, Reservation};
use super::objects::{CompletionQueue, Context};
use super::queue_pair::QueuePair;
use super::{Source, WorkId};
use crate::fabric::Table;
use crate::fabric::shape::Shape;
use crate::{Error, socket};

#[derive(Debug)]
pub(super) struct Builder {
    jobs: Jobs,
    waiting: VecDeque<WorkId>,
    building: usize,
    pause: Option<Pause>,
}

/// What the link at the head of the queue is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    /// Its device to be opened, or a completion queue to be made.
    Resources,
    /// The locked memory of links that are being destroyed.
    Memory,
}

/// The outcome of a step in a link's life.
#[derive(Debug)]
pub(super) enum Step {
    Built(QueuePair),
    Activated,
    Stopped,
    Failed(Error),
}

impl Builder {
    pub(super) fn new(registry: &Registry) -> Result<Self, Error> {
        Ok(Self {
            jobs: Jobs::new(registry)?,
            waiting: VecDeque::new(),
            building: 0,
            pause: None,
        })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.jobs.is_idle() && self.waiting.is_empty()
    }

    /// Whether any link is waiting to be built. If so, unused devices and completion queues may be
    /// about to be used.
    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn build(
        &mut self,
        link: WorkId,
        endpoints: &mut Table<Endpoint>,
        devices: &mut Slab<Device>,
    ) {
        self.waiting.push_back(link);
        self.advance(endpoints, devices);
    }

    pub(super) fn activate(&mut self, endpoint: &Endpoint) {
        if let Some(queue_pair) = &endpoint.queue_pair {
            let (link, handle, cm) = (endpoint.work, queue_pair.handle(), Arc::clone(&endpoint.cm));
            self.jobs
                .run(move || Done::Activated(link, handle.activate(&cm)));
        }
    }

    pub(super) fn stop(&mut self, link: WorkId, queue_pair: &QueuePair) {
        let handle = queue_pair.handle();
        self.jobs.run(move || {
            handle.stop();
            drop(handle);
            Done::Stopped(link)
        });
    }

    /// Destroys a queue pair, or something else of a device's, and then gives a reservation back.
    pub(super) fn destroy(
        &mut self,
        object: impl Send + 'static,
        reservation: Option<Reservation>,
    ) {
        self.jobs.destroy(object, reservation);
    }

    /// Takes the jobs that have ended, up to the first that concerns a link that is still there.
    pub(super) fn poll(
        &mut self,
        endpoints: &mut Table<Endpoint>,
        devices: &mut Slab<Device>,
        registry: &Registry,
    ) -> Option<(usize, Step)> {
        while let Some(done) = self.jobs.poll() {
            let outcome = self.handle_done(done, devices, registry);
            match outcome {
                Some((link, step)) if link.find(endpoints).is_some() => {
                    return Some((link.index(), step));
                }
                Some((_, Step::Built(queue_pair))) => {
                    let reservation = queue_pair.reservation();
                    self.destroy(queue_pair, Some(reservation));
                }
                _ => {}
            }
        }
        self.advance(endpoints, devices);
        None
    }

    fn handle_done(
        &mut self,
        done: Done,
        devices: &mut Slab<Device>,
        registry: &Registry,
    ) -> Option<(WorkId, Step)> {
        let mut release = |it: Reservation| {
            devices
                .iter_mut()
                .for_each(|(_, device)| device.release(it))
        };
        let (link, resources) = match done {
            Done::Opened(link, context) => (
                link,
                context.and_then(|it| add_device(it, devices, registry)),
            ),
            Done::Queue(link, capacity, queue) => {
                (link, queue.map(|it| add_queue(it, capacity, devices)))
            }
            Done::Built(link, reservation, result) => {
                self.building -= 1;
                return match result.inspect_err(|_| release(reservation)) {
                    Ok(queue_pair) => Some((link, Step::Built(queue_pair))),
                    Err(Error::LockedMemory { .. }) if self.jobs.is_closing() => {
                        self.waiting.push_front(link);
                        self.pause.get_or_insert(Pause::Memory);
                        None
                    }
                    Err(error) => Some((link, Step::Failed(error))),
                };
            }
            Done::Activated(link, result) => {
                return Some((link, result.map_or_else(Step::Failed, |()| Step::Activated)));
            }
            Done::Stopped(link) => return Some((link, Step::Stopped)),
            Done::Destroyed(reservation) => {
                reservation.into_iter().for_each(release);
                self.pause
                    .take_if(|it| *it == Pause::Memory && !self.jobs.is_closing());
                return None;
            }
        };
        self.pause = None;
        resources.err().map(|error| (link, Step::Failed(error)))
    }

    fn advance(&mut self, endpoints: &mut Table<Endpoint>, devices: &mut Slab<Device>) {
        while let (Some(&link), None, ..AT_ONCE) = (self.waiting.front(), self.pause, self.building)
        {
            let endpoint = link
                .find(endpoints)
                .filter(|it| it.state == State::Connecting);
            match endpoint.is_none_or(|it| self.start(it, devices)) {
                true => drop(self.waiting.pop_front()),
                false => self.pause = Some(Pause::Resources),
            }
        }
    }

    /// Starts to build a link's queue pair. If its device or a completion queue is missing, starts
    /// a job for that instead, and returns false.
    fn start(&mut self, endpoint: &Endpoint, devices: &mut Slab<Device>) -> bool {
        let (link, cm, options) = (
            endpoint.work,
            Arc::clone(&endpoint.cm),
            endpoint.options.clone(),
        );
        let Some((_, device)) = devices.iter_mut().find(|(_, it)| it.context.serves(&cm)) else {
            self.jobs
                .run(move || Done::Opened(link, Context::open(&cm)));
            return false;
        };
        let shape = Shape::new(
            options.ring_size,
            options.grants,
            device.context.capabilities().limits,
        );
        let entries = shape.completions();
        let Some(queue) = device.reserve(entries) else {
            let (context, capacity) = (Arc::clone(&device.context), device.next_capacity(entries));
            self.jobs.run(move || {
                let queue = CompletionQueue::new(&context, capacity, options.completion_vector);
                let queue = queue.map_err(Error::at("create a completion queue"));
                Done::Queue(
                    link,
                    capacity,
                    queue.map_err(|it| it.or_locked_memory(options.ring_size)),
                )
            });
            return false;
        };
        let (reservation, is_server) = (
            Reservation {
                queue: queue.key(),
                entries,
            },
            endpoint.target.is_none(),
        );
        self.building += 1;
        self.jobs.run(move || {
            let built = QueuePair::new(link, &cm, shape, queue, &options).and_then(|queue_pair| {
                let handle = queue_pair.handle();
                if is_server {
                    handle.activate(&cm)?
                }
                handle.offer_options(&cm);
                Ok(queue_pair)
            });
            Done::Built(
                link,
                reservation,
                built.map_err(|it| it.or_locked_memory(options.ring_size)),
            )
        });
        true
    }
}

fn add_device(
    context: Arc<Context>,
    devices: &mut Slab<Device>,
    registry: &Registry,
) -> Result<(), Error> {
    let key = devices.vacant_key();
    let watch =
        |fd, source: Source| socket::watch(registry, fd, source.token(), Interest::READABLE);
    watch(context.completion_fd(), Source::Completions(key))?;
    watch(context.async_fd(), Source::Async(key))?;
    devices.insert(Device::new(context));
    Ok(())
}

/// Drops the queue if its device has failed while the queue was being made.
fn add_queue(queue: Arc<CompletionQueue>, capacity: u32, devices: &mut Slab<Device>) {
    if let Some((_, device)) = devices
        .iter_mut()
        .find(|(_, it)| Arc::ptr_eq(&it.context, queue.context()))
    {
        device.add(queue, capacity);
    }
}
