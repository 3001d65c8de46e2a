//! What a request is and where it should go. Nothing here knows of links.

mod aliases;
mod commands;
pub(crate) mod facade;
mod plan;
mod redirect;
pub(crate) mod replicas;
mod restriction;

pub(crate) use aliases::{Aliases, Translation};
pub(crate) use commands::{Commands, full_name};
pub(crate) use plan::{
    Action, ClientCommand, ClusterAction, NEEDS_PIN, Placement, Situation, plan, stands_alone,
};
pub(crate) use rdmux_protocol::cluster::Redirect;
pub(crate) use redirect::{Hop, Redirects, endless_redirects, leads_elsewhere, learn_from};
pub(crate) use restriction::{Restriction, is_one_of};
