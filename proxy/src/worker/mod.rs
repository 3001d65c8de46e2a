//! The threads that drive the engine. Nothing on the request path is shared between two of them.

mod event_loop;
mod handle;
mod reporting;
mod streams;

pub(crate) use handle::Handle;
