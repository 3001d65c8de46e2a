//! Giving what a feed says to the clients that it concerns.

use super::Clients;
use crate::context::Context;
use crate::driver::LinkId;
use crate::links::Piece;
use crate::links::feed::News;
use crate::pubsub::Message;

/// Takes a piece of a frame on a feed, and delivers the frame once it is whole. After an error the
/// feed must be closed.
pub(super) fn take_piece(
    id: LinkId,
    piece: Piece<'_>,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), String> {
    let link = &mut cx.links[id];
    let owner = link.role().owner().and_then(|it| clients.dispatcher(it));
    let rest = link.incoming().rest_of_value();
    let Some(feed) = link.feed_mut() else {
        return Ok(());
    };
    if feed.pass_by(piece) {
        if let Some(dispatcher) = owner {
            dispatcher.continue_message(piece, &mut cx.io);
        }
        return Ok(());
    }
    let Some(frame) = feed.gather(piece, &cx.io)? else {
        // Each subscriber with a feed of its own gets its own copy, so a large message is not held whole.
        if let Some(dispatcher) = owner.filter(|_| rest >= cx.io.settings.thresholds.splice) {
            feed.hand_over(dispatcher.connection().id(), |start| {
                dispatcher.begin_message(start, &mut cx.io)
            });
        }
        return Ok(());
    };
    match feed.handle_frame(&frame) {
        News::Message(heading) => {
            let mut message = Message::new(&frame);
            for listener in feed.listeners(heading) {
                if let Some(dispatcher) = clients.dispatcher(listener) {
                    dispatcher.handle_message(&mut message, &mut cx.io);
                }
            }
        }
        News::Answer(asker, answer) => {
            if let Some(dispatcher) = clients.dispatcher(asker) {
                dispatcher.handle_feed_answer(id, answer, &frame, cx);
            }
        }
        News::Ended(topic, listeners) => {
            for listener in listeners {
                if let Some(dispatcher) = clients.dispatcher(listener) {
                    dispatcher.handle_end_of_subscription(&topic, cx);
                }
            }
        }
        News::Push => {
            if let Some(dispatcher) = owner {
                dispatcher.handle_push(&frame, cx);
            }
        }
        News::Nothing => {}
    }
    Ok(())
}
