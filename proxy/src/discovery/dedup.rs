//! Logging why a server does not answer the process's own questions, once and not at every try.

use std::collections::HashMap;

use rdmux_client::Error;
use rdmux_transport::Address;

use crate::upstream::Upstream;

/// The table is emptied at this size. With so many servers failing, most must have gone for good.
const MAX_REMEMBERED: usize = 4096;

/// What was logged last of each server.
#[derive(Debug, Default)]
pub(super) struct ErrorDedup(HashMap<Address, String>);

impl ErrorDedup {
    /// Logs the error, unless it is the one that was logged last for this server. `failing` is the start of the
    /// message, such as "cannot probe", and the server's address follows it.
    pub(super) fn report(&mut self, server: &Upstream, failing: &str, error: &Error) {
        let text = error.to_string();
        let cure = match error {
            Error::Connect(error) => return server.report_failure(error),
            Error::Setup(_) => "Correct the file that --control-login or --sentinel-login names",
            _ if text.starts_with("NOAUTH") || text.starts_with("NOPERM") => {
                "Give a --control-login, or for a sentinel a --sentinel-login, that may run this command"
            }
            _ if text.contains("cluster support disabled") => "Leave out --cluster",
            _ if text.contains("No such master") => {
                "`SENTINEL MASTERS` lists the names for --sentinel"
            }
            _ if text.contains("unknown command 'SENTINEL'") => {
                "With --sentinel, each --upstream is a sentinel"
            }
            _ => "",
        };
        let message = format!(
            "{failing} {}: {}. {cure}",
            server.address,
            text.trim_end_matches(['.', ' '])
        );
        let message = message.trim_end_matches(['.', ' ']);
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        if self
            .0
            .insert(server.address.clone(), message.into())
            .as_deref()
            != Some(message)
        {
            server.note_error(message);
            tracing::error!("{message}");
        }
    }

    pub(super) fn clear(&mut self, server: &Upstream) {
        self.0.remove(&server.address);
    }
}
