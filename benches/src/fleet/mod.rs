//! Load from many hosts at once, driven from one.

mod agent;
mod controller;
mod flow;
mod messages;
mod results;
mod scenario;

pub(crate) use agent::Agent;
pub(crate) use controller::Run;
