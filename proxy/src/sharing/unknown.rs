//! Commands that the table does not know, such as a module's. The server is asked about each.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rdmux_protocol::command::{Behaviour, Table};
use rdmux_protocol::resp::Arguments;

use super::Sharing;
use super::dispatch::{Delay, Step};
use super::identity::{Identity, command};
use super::link::Purpose;

/// How long an answer holds. A command that is missing may soon be loaded.
const PRESENT_FOR: Duration = Duration::from_secs(60);
const MISSING_FOR: Duration = Duration::from_secs(1);

const MAX_VERDICTS: usize = 1024;
const MAX_NAME: usize = 128;

/// What the server has said of each name. They are kept for each pool, since a user may be refused
/// an answer that another gets.
#[derive(Debug, Default)]
pub(super) struct Verdicts(HashMap<Box<[u8]>, (Verdict, Instant)>);

/// What the server described, and what the command does if it described nothing.
type Verdict = (Table, Behaviour);

impl Verdicts {
    pub(super) fn expire(&mut self, now: Instant) {
        self.0.retain(|_, (_, until)| *until > now);
    }
}

impl Sharing {
    /// The table's word, as amended by the operator and by the server.
    #[inline]
    pub(super) fn classify(&self, key: usize, request: &[u8]) -> Behaviour {
        use Behaviour::*;
        let behaviour = Behaviour::of(request);
        let overrides = &self.io.settings.sharing.overrides;
        if !overrides.is_empty() && matches!(behaviour, Read | Write | Script | Unknown) {
            let name = Arguments::new(request).next().unwrap_or_default();
            let named = overrides
                .iter()
                .find(|(listed, _)| name.eq_ignore_ascii_case(listed.as_bytes()));
            if let Some(&(_, behaviour)) = named {
                return behaviour;
            }
        }
        if !matches!(behaviour, Unknown | UnknownClient) {
            return behaviour;
        }
        let mut buffer = [0; MAX_NAME];
        let verdicts = &self.pools[self.clients[key].pool].verdicts;
        match full_name(behaviour, request, &mut buffer) {
            Some(name) => match verdicts.0.get(name) {
                None => behaviour,
                Some(((table, otherwise), _)) => match table.find(request).behaviour() {
                    Unknown if *otherwise == Pin && Table::is_shareable_module_command(request) => {
                        Write
                    }
                    Unknown | UnknownClient => *otherwise,
                    described => described,
                },
            },
            // No server has such a command.
            None => Read,
        }
    }

    pub(super) fn dispatch_unknown(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Result<Step, Delay> {
        let mut buffer = [0; MAX_NAME];
        let name = full_name(behaviour, request, &mut buffer).unwrap_or_default();
        let pool = match self.io.settings.control_login.clone() {
            None => self.clients[key].pool,
            login => self.visit_pool(
                key,
                Identity {
                    login,
                    ..Identity::default()
                },
            ),
        };
        let link = match self.lane(key, pool, self.main_lane(key)) {
            // The control login is no concern of the client's.
            Err(Delay::Refused(refusal)) if self.clients[key].other_pool.is_some() => {
                tracing::warn!("cannot ask about a command with --control-login: {refusal:?}");
                self.handle_description(key, name.into(), b"-");
                return Ok(Step::Again);
            }
            // The client's transaction has a link already, on which the server can judge the command.
            Err(Delay::Refused(_)) if self.clients[key].is_midway() => return self.try_pin(key),
            result => result?,
        };
        let question = command(&[b"COMMAND", b"INFO", name]);
        self.send(
            key,
            link,
            &question,
            Purpose::Describe(Box::new(name.into())),
        );
        self.clients[key].is_suspended = true;
        Err(Delay::Later)
    }

    pub(super) fn handle_description(&mut self, key: usize, name: Box<[u8]>, reply: &[u8]) {
        let mut table = Table::default();
        table.learn(&[&name], reply);
        let (behaviour, time) = match Behaviour::from_info(reply) {
            None => ((table, Behaviour::Read), MISSING_FOR),
            // If the server will not say, the command may do anything.
            Some(_) => ((table, Behaviour::Pin), PRESENT_FOR),
        };
        self.leave_other_pool(key);
        let client = &mut self.clients[key];
        client.is_suspended = false;
        let verdicts = &mut self.pools[client.pool].verdicts.0;
        if verdicts.len() >= MAX_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(name, (behaviour, self.io.reactor.now() + time));
    }
}

/// The name as `COMMAND INFO` takes it, such as `json.get` or `client|foo`.
fn full_name<'a>(behaviour: Behaviour, request: &[u8], buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let mut arguments = Arguments::new(request);
    let (prefix, name): (&[u8], _) = match behaviour {
        Behaviour::UnknownClient => (b"client|", arguments.nth(1)?),
        _ => (b"", arguments.next()?),
    };
    let full = buffer.get_mut(..prefix.len() + name.len())?;
    full[..prefix.len()].copy_from_slice(prefix);
    full[prefix.len()..].copy_from_slice(name);
    full.make_ascii_lowercase();
    Some(full)
}
