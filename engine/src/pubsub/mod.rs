//! Subscriptions of clients that are not pinned, which go on [feeds](crate::links::feed). The proxy writes each
//! client's confirmations itself, since no one server knows the client's count.

mod message;
mod request;
mod subscriber;

pub(crate) use message::Message;
pub(crate) use subscriber::{Ending, Subscriber};

use crate::context::Context;
use crate::driver::LinkId;
use crate::links::feed::Feed;

/// Does something with a feed, unless it has ended.
fn with_feed(id: LinkId, cx: &mut Context, action: impl FnOnce(&mut Feed)) {
    if let Some(link) = cx.links.get_mut(id) {
        link.with_feed(&mut cx.io, action);
    }
}
