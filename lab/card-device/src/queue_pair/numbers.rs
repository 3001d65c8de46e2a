//! This process's queue pairs, by number.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rustix::io::Result;

use super::QueuePair;
use crate::per_process::PerProcess;
use crate::port::fresh_number;
use crate::settings::SETTINGS;
use crate::threads::lock;

/// Numbers below this are special on a real card.
const FIRST: u32 = 16;

/// A number with no queue pair is reserved for one that is being made or destroyed.
static PAIRS: PerProcess<Mutex<BTreeMap<u32, Option<Arc<QueuePair>>>>> = PerProcess::new();

/// Gives `create` a free number, and lists what it makes.
pub(super) fn assign(create: impl FnOnce(u32) -> Result<Arc<QueuePair>>) -> Result<Arc<QueuePair>> {
    let mut pairs = lock(&PAIRS);
    let mut number = FIRST
        + if SETTINGS.reuses_numbers {
            0
        } else {
            fresh_number() % (1 << 23)
        };
    while pairs.contains_key(&number) {
        number += 1;
    }
    pairs.insert(number, None);
    drop(pairs);
    let result = create(number);
    match &result {
        Ok(pair) => drop(lock(&PAIRS).insert(number, Some(Arc::clone(pair)))),
        Err(_) => release(number),
    }
    result
}

/// Makes a queue pair impossible to find. Its number stays reserved.
pub(super) fn hide(number: u32) {
    let _hidden = lock(&PAIRS).insert(number, None);
}

pub(super) fn release(number: u32) {
    lock(&PAIRS).remove(&number);
}

pub(super) fn find(number: u32) -> Option<Arc<QueuePair>> {
    lock(&PAIRS).get(&number)?.clone()
}

/// Finds a queue pair and counts an event against it in one step, so that it cannot be destroyed in between.
pub(super) fn take_event(serial: u32) -> Option<Arc<QueuePair>> {
    let pairs = lock(&PAIRS);
    let pair = pairs
        .values()
        .flatten()
        .find(|pair| pair.serial() == serial)?;
    pair.unacknowledged.add();
    Some(Arc::clone(pair))
}
