//! Asking a server whether it is a primary.

use rdmux_client::{Connection, Error, Resp3Frame};

use super::ballot::Role;
use super::frames::{field, items};

/// A connection, and the question that its login may ask.
#[derive(Debug)]
pub(crate) struct RoleCheck {
    connection: Connection,
    /// Remembered, since each refusal would be counted in the server's `ACL LOG`.
    is_role_refused: bool,
}

impl RoleCheck {
    pub(crate) fn new(connection: Connection) -> Self {
        Self {
            connection,
            is_role_refused: false,
        }
    }

    pub(crate) fn overflow_address(&self) -> Option<rdmux_transport::Address> {
        self.connection.overflow_address()
    }

    /// `ROLE` is among the `@dangerous` commands, and may have been renamed. `HELLO` says the same,
    /// and no ACL can deny it.
    pub(crate) fn is_primary(&mut self) -> Result<bool, Error> {
        if !self.is_role_refused {
            match self.connection.call(["ROLE"]) {
                Err(Error::Server(refusal)) if !refusal.starts_with("NOAUTH") => {
                    self.is_role_refused = true;
                }
                reply => return is_master(items(Some(&reply?)).first()),
            }
        }
        let hello = self.connection.call(["HELLO", "2"])?;
        is_master(field(Some(&hello), "role"))
    }
}

/// The role that the outcome of connecting and of [`RoleCheck::is_primary`] shows.
pub(crate) fn role_in(answer: &Result<bool, Error>) -> Role {
    match answer {
        Ok(true) => Role::Primary,
        Ok(false) => Role::Replica,
        // The server is there, and will not tell this login its role.
        Err(Error::Setup(_) | Error::Server(_) | Error::Reply(_)) => Role::Withheld,
        Err(_) => Role::Unreachable,
    }
}

fn is_master(role: Option<&rdmux_client::Frame>) -> Result<bool, Error> {
    let role = role.and_then(Resp3Frame::as_str);
    Ok(role.ok_or_else(|| Error::Reply("it names no role".into()))? == "master")
}
