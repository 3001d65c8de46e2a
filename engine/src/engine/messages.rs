//! Giving what a feed says to the clients that it concerns.

use super::Clients;
use crate::LinkId;
use crate::context::Context;
use crate::feeds::{Message, News};
use crate::link::{Piece, Role};

/// Takes a piece of a frame on a feed, and delivers the frame once it is whole. After an error the
/// feed must be closed.
pub(super) fn take_piece(
    id: LinkId,
    piece: Piece<'_>,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), String> {
    let owner = match cx.links[id].role() {
        Role::Feed(_, owner) => owner.and_then(|it| clients.parts(it)),
        _ => None,
    };
    if cx.feeds.pass_by(id, piece) {
        if let Some((dispatcher, connection)) = owner {
            dispatcher.continue_message(piece, connection, &mut cx.io);
        }
        return Ok(());
    }
    let frame = cx.feeds.gather(id, piece, &mut cx.io)?;
    // Each subscriber with a feed of its own gets its own copy, so a large message is not held whole.
    if let Some((dispatcher, connection)) = owner
        && cx.links[id].incoming().rest_of_value() >= cx.io.settings.thresholds.splice
        && frame.is_none()
    {
        cx.feeds
            .hand_over(id, connection.id(), &mut cx.io, |start, io| {
                dispatcher.begin_message(start, connection, io)
            });
    }
    let (Some(frame), Some(feed)) = (frame, cx.feeds.get_mut(id)) else {
        return Ok(());
    };
    match feed.handle_frame(&frame) {
        News::Message(heading) => {
            let mut message = Message::new(&frame);
            for listener in feed.listeners(heading) {
                if let Some((dispatcher, connection)) = clients.parts(listener) {
                    dispatcher.handle_message(&mut message, connection, &mut cx.io);
                }
            }
        }
        News::Answer(asker, answer) => {
            if let Some((dispatcher, connection)) = clients.parts(asker) {
                dispatcher.handle_feed_answer(id, answer, &frame, connection, cx);
            }
        }
        News::Ended(topic, listeners) => {
            for listener in listeners {
                if let Some((dispatcher, connection)) = clients.parts(listener) {
                    dispatcher.handle_end_of_subscription(&topic, connection, cx);
                }
            }
        }
        News::Push => {
            if let Role::Feed(_, Some(owner)) = cx.links[id].role()
                && let Some((dispatcher, connection)) = clients.parts(owner)
            {
                dispatcher.handle_push(&frame, connection, cx);
            }
        }
        News::Nothing => {}
    }
    Ok(())
}
