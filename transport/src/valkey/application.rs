//! The conversation between a reactor that wants a link and the keeper.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::time::{Duration, Instant};

use rdmux_protocol::session::Login;

use super::{Account, Claim, Guard};
use crate::options::Grants;
use crate::{Address, Error, Options, Waker};

/// How long the keeper waits for a reactor that is not being polled, or for a device to give up on a
/// packet. Other applications wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(20);

/// What the keeper tells a reactor to do.
#[derive(Debug)]
pub(crate) enum Order {
    /// Open the link, and give it to its owner.
    Open(Arc<Claim>, Grants),
    /// Open the link, and report that.
    Scout(Arc<Claim>, Grants),
    /// Send these requests on the scout, reset it, and report their replies.
    Ask(Vec<u8>),
    /// Give the scout to its owner.
    Keep,
    /// Close the scout. Further orders follow.
    Discard,
    /// Connect to this address instead. If there is a guard, write nothing that it does not allow.
    Overflow(Arc<Claim>, Address, Option<Box<Guard>>),
    Refuse(Error),
}

/// What a reactor tells the keeper of a scout.
#[derive(Debug)]
pub(crate) enum Report {
    Gateway,
    /// It has reached a Valkey that grants windows of this size.
    Valkey(u32),
    Replies {
        bytes: Vec<u8>,
        /// A string's line ending came in a write of its own.
        is_split: bool,
    },
}

/// Why the keeper has stopped working on an application.
#[derive(Debug)]
pub(super) enum Stop {
    /// The reactor has given up, or the server has not answered in time.
    Abandoned,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The reactor's end. Dropping it withdraws the application.
#[derive(Debug)]
pub(crate) struct Applicant {
    account: Arc<Account>,
    orders: std::sync::Mutex<Receiver<Order>>,
    reports: Sender<Report>,
}

/// The keeper's end.
#[derive(Debug)]
pub(super) struct Application {
    options: Options,
    is_encrypted: bool,
    orders: Sender<Order>,
    reports: Receiver<Report>,
    waker: Waker,
}

impl Applicant {
    /// `waker` is used whenever there is an order. It may be used at once.
    pub(crate) fn apply(
        account: Arc<Account>,
        options: &Options,
        is_encrypted: bool,
        waker: Waker,
    ) -> Self {
        let (order_sender, orders) = mpsc::channel();
        let (reports, report_receiver) = mpsc::channel();
        let application = Application {
            options: options.clone(),
            is_encrypted,
            orders: order_sender,
            reports: report_receiver,
            waker,
        };
        match account.shortcut(options, is_encrypted) {
            Some(order) => application.order(order),
            None => account.enqueue(application),
        }
        Self {
            account,
            orders: orders.into(),
            reports,
        }
    }

    pub(crate) fn poll(&mut self) -> Option<Order> {
        self.orders.get_mut().ok()?.try_recv().ok()
    }

    pub(crate) fn report(&self, report: Report) {
        // A keeper that has stopped listening has sent its refusal.
        let _ = self.reports.send(report);
    }

    /// When the queue that it is in last moved. Waiting in a queue that moves is not timed.
    pub(crate) fn moved_at(&self) -> Instant {
        self.account.moved_at()
    }
}

impl Application {
    pub(super) fn options(&self) -> &Options {
        &self.options
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    pub(super) fn login(&self) -> Option<&Login> {
        self.options.claimant.login.as_ref()
    }

    /// Whether the reactor still wants the link. No report may be due.
    pub(super) fn is_wanted(&self) -> bool {
        !matches!(self.reports.try_recv(), Err(TryRecvError::Disconnected))
    }

    pub(super) fn order(&self, order: Order) {
        if self.orders.send(order).is_ok() {
            self.waker.wake();
        }
    }

    /// Gives an order, and waits for the report on it.
    pub(super) fn await_report(&self, order: Order) -> Result<Report, Stop> {
        self.order(order);
        (self.reports.recv_timeout(PATIENCE)).map_err(|error| match error {
            RecvTimeoutError::Timeout => Error::TimedOut(PATIENCE).into(),
            RecvTimeoutError::Disconnected => Stop::Abandoned,
        })
    }
}
