//! The threads that serve a node's tasks, one run at a time.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rdmux_protocol::cluster::Redirect;

use super::batch::{Action, Answer, Task};
use super::node::Node;
use super::router::{Router, SlotMap, neighbour};
use super::transfer::{Reply, Transfer};
use crate::decode::decode_reply;
use crate::inbox::Inbox;
use crate::wire::{INTERRUPT_CHECK, Wire, os_error};
use crate::{Error, Frame, Result};

/// How long the replies to cancelled reads are waited for, to save their link. Valkey leaks at each close.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

/// How often the slot map is asked for while slots move or a node is silent, and while a node cannot be reached.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
const URGENT_SURVEY_INTERVAL: Duration = Duration::from_millis(100);

/// Queues tasks of one batch at their nodes.
pub(super) fn dispatch(router: &Arc<Router>, tasks: Vec<Task>) {
    for (node, tasks) in router.route(tasks) {
        node.push(tasks);
        call(router, &node);
    }
}

/// Sees to it that a worker takes the node's next run. That one calls the next.
fn call(router: &Arc<Router>, node: &Arc<Node>) {
    if !node.call_worker() {
        return;
    }
    let worker = Worker {
        router: Arc::clone(router),
        node: Arc::clone(node),
    };
    let thread = thread::Builder::new().name("rdmux-bulk".into());
    if let Err(error) = thread.spawn(move || worker.work()) {
        for task in node.forget_worker().into_iter().flatten() {
            task.finish(node.address(), Err(os_error("start a thread", &error)));
        }
    }
}

struct Worker {
    router: Arc<Router>,
    node: Arc<Node>,
}

/// Tasks and their outcomes.
type Finished = Vec<(Task, Result<Answer>)>;

impl Worker {
    fn work(&self) {
        while let Some(run) = self.node.await_run() {
            call(&self.router, &self.node);
            let mut finished = Vec::new();
            self.serve(run, &mut finished);
            // The caller hears only now, so that its next batch finds this worker and its link free.
            self.node.note_free_worker();
            let mut has_failed = false;
            for (task, outcome) in finished {
                has_failed |= matches!(outcome, Err(Error::Lost(_) | Error::Timeout(_)));
                task.finish(self.node.address(), outcome);
            }
            // A node that has been replaced may still take connections, as through a gateway.
            if has_failed {
                self.router
                    .survey(self.node.address(), URGENT_SURVEY_INTERVAL);
            }
        }
    }

    fn serve(&self, mut run: Vec<Task>, finished: &mut Finished) {
        dispatch(&self.router, self.router.take_strays(&mut run, &self.node));
        let Some(first) = run.first().filter(|it| !it.is_cancelled()) else {
            return;
        };
        if matches!(first.action(), Action::Probe) {
            let map = self.node.links().lend(SlotMap::probe);
            let outcome = map.map(|map| map.map(|it| self.router.install(it)));
            return end(run, outcome.map(|_| Answer::Done), finished);
        } else if let Some(timeout) = self.router.timeout().filter(|&it| first.age() > it) {
            return end(run, Err(Error::Timeout(timeout)), finished);
        }
        let Some(mut transfer) = Transfer::new(&run) else {
            return;
        };
        let mut has_link = false;
        let result = self.node.links().lend(|connection| {
            connection.lend(|wire, inbox| {
                has_link = true;
                self.drive(&mut transfer, first, wire, inbox)
            })
        });
        let replies = transfer.into_replies();
        match result {
            Err(error) if !has_link => self.handle_no_link(run, &error, finished),
            result => {
                let unanswered = run.split_off(replies.len());
                if let Err(error) = result {
                    end(unanswered, Err(error), finished);
                }
                self.handle_replies(run.into_iter().zip(replies), finished);
            }
        }
    }

    fn drive(
        &self,
        transfer: &mut Transfer<'_>,
        task: &Task,
        wire: &mut Wire,
        inbox: &mut Inbox,
    ) -> Result<()> {
        let started_at = Instant::now();
        let (mut heard_at, mut cancelled_at) = (started_at, None);
        // The batch may have been cancelled while the link opened.
        if task.is_cancelled() {
            return Ok(());
        }
        while !transfer.advance(inbox, wire)? {
            let timeout = self.router.timeout().unwrap_or(Duration::MAX);
            let left = timeout
                .checked_sub(started_at.elapsed())
                .ok_or(Error::Timeout(timeout))?;
            // Only a close makes the server drop a write that it has not carried out.
            let is_write = matches!(task.action(), Action::Set { .. } | Action::Delete);
            if task.is_cancelled()
                && (is_write
                    || cancelled_at.get_or_insert_with(Instant::now).elapsed() > DRAIN_PATIENCE)
            {
                return Err(Error::Interrupted);
            }
            if wire.poll(Some(left.min(INTERRUPT_CHECK)))? {
                heard_at = wire.reactor().now();
            } else if heard_at.elapsed() > SURVEY_INTERVAL {
                self.router.survey(self.node.address(), SURVEY_INTERVAL);
                if self.router.has_replaced(task, &self.node) {
                    return Err(Error::Lost(
                        "the node is silent, and the cluster has replaced it".into(),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Nothing has been sent, so the tasks can go to a node that has taken over. Otherwise they fail, and so do those
    /// that wait, which would each meet the same delay.
    fn handle_no_link(&self, run: Vec<Task>, error: &Error, finished: &mut Finished) {
        let waiting = self.node.drain();
        self.router
            .survey(self.node.address(), URGENT_SURVEY_INTERVAL);
        for mut tasks in waiting.into_iter().chain([run]) {
            dispatch(
                &self.router,
                self.router.take_strays(&mut tasks, &self.node),
            );
            end(tasks, Err(error.clone()), finished);
        }
    }

    fn handle_replies(
        &self,
        replies: impl Iterator<Item = (Task, Reply)>,
        finished: &mut Finished,
    ) {
        let (mut redirected, mut pause) = (Vec::new(), Duration::ZERO);
        for (mut task, reply) in replies {
            match reply {
                Reply::Value(answer) => finished.push((task, Ok(answer))),
                Reply::Other(reply) => match self.follow(&mut task, &reply) {
                    Some(own) => {
                        pause = pause.max(own);
                        redirected.push(task);
                    }
                    None => {
                        let outcome = interpret(task.action(), reply);
                        finished.push((task, outcome));
                    }
                },
            }
        }
        let has_moved = redirected.iter().any(|it| it.importer().is_none());
        thread::sleep(pause);
        dispatch(&self.router, redirected);
        if has_moved {
            self.router.survey(self.node.address(), SURVEY_INTERVAL);
        }
    }

    /// If a reply is a redirect to follow, notes it, and returns the pause before the next try.
    fn follow(&self, task: &mut Task, reply: &[u8]) -> Option<Duration> {
        let redirect @ Redirect::To {
            slot,
            host,
            port,
            is_lasting,
        } = Redirect::parse(reply)?
        else {
            return None;
        };
        let to = neighbour(self.node.address(), host, port)?;
        if is_lasting {
            self.router.move_slot(slot, &to);
        }
        task.follow(redirect, (!is_lasting).then_some(to))
    }
}

fn end(tasks: Vec<Task>, outcome: Result<Answer>, finished: &mut Finished) {
    finished.extend(tasks.into_iter().map(|task| (task, outcome.clone())));
}

fn interpret(action: &Action, reply: Bytes) -> Result<Answer> {
    match (action, decode_reply(reply)?) {
        (Action::Get { .. }, Frame::Null) => Ok(Answer::Missing),
        (Action::Set { .. }, Frame::SimpleString { .. }) => Ok(Answer::Done),
        (Action::Exists | Action::Delete, Frame::Number { data, .. }) => Ok(if data == 0 {
            Answer::Missing
        } else {
            Answer::Done
        }),
        _ => Err(Error::Reply("it is not of the command's type".into())),
    }
}
