//! The reply to a request that changes something in several places, when it has not done so in all.

use super::Merger;
use crate::io::may_have_run;
use crate::resp::{error_line, error_text, is_error};

/// How many of the places that were missed an error names.
const MAX_NAMED: usize = 8;

#[derive(Debug)]
pub(crate) struct Effect {
    pub(crate) merger: Merger,
    /// What each part is for: a node's address, or a slot.
    pub(crate) places: Vec<String>,
    /// The addresses of the nodes that were not asked, since the cluster finds that they are down.
    pub(crate) missed: Vec<String>,
}

impl Effect {
    pub(super) fn apply(&self, parts: &[&[u8]], rng: &mut fastrand::Rng) -> Vec<u8> {
        let failures = (parts.iter().zip(&self.places)).filter(|(part, _)| is_error(part));
        let first = failures.clone().next().map(|(part, _)| error_text(part));
        // If no part has succeeded, the first error can stand for all, unless it denies what another leaves open.
        let is_denial = parts.first().is_some_and(|it| !may_have_run(it));
        let has_failed_whole = parts.iter().all(|it| is_error(it))
            && !(is_denial && parts.iter().any(|it| may_have_run(it)));
        if first.is_none() && self.missed.is_empty() || has_failed_whole {
            return self.merger.apply(parts, rng);
        }
        let places: Vec<_> = (failures.map(|(_, place)| place).chain(&self.missed)).collect();
        let mut named = (places.iter().take(MAX_NAMED).map(|it| it.as_str()))
            .collect::<Vec<_>>()
            .join(", ");
        if places.len() > MAX_NAMED {
            named += &format!(" and {} more", places.len() - MAX_NAMED);
        }
        // Libraries choose their exception by an error's first word.
        let (kind, cause) = match &first {
            Some(error) => (error.split(' ').next().unwrap_or_default(), &error[..]),
            None => (
                "ERR",
                "the cluster finds that node down. Repeat the command when it is back, or CLUSTER FORGET it",
            ),
        };
        error_line(&format!(
            "{kind} rdmux has run this command in part, and it has not succeeded on {named}: {cause}"
        ))
    }
}
