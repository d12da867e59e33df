//! Publishes at the broker: their order, returns and confirms.

use amqp_codec::ReplyCode;
use amqp_codec::method::{BasicAck, BasicNack, BasicPublish, BasicReturn};
use amqp_engine::ChannelMode;

use super::channel::{Channel, Context};
use super::inbound::Command;
use crate::ledger::{Ledger, Place, Route, body, check};

#[derive(Default)]
pub struct Publishes {
    sequence: u64,
    /// Sequence numbers and ids.
    unconfirmed: Vec<(u64, usize)>,
    /// Nothing from before this place may arrive any more.
    passed: Option<Place>,
}

/// A message that a closing channel discards has left the client all the same.
pub fn note_unread(command: &Command, ledger: &mut Ledger) {
    if command.header().is_some() {
        arrive(command, ledger);
    }
}

fn arrive(command: &Command, ledger: &mut Ledger) -> usize {
    let id = command.header().and_then(|header| header.properties.timestamp).expect("an id");
    let published = &mut ledger.publishes[id as usize];
    assert!(command.body == body(published.size), "{published:?} was altered");
    assert!(!published.reported_not_sent, "{published:?} arrived");
    published.arrived = true;
    id as usize
}

impl Channel {
    pub(super) fn publish(
        &mut self,
        method: BasicPublish<'_>,
        command: &Command,
        cx: &mut Context<'_>,
    ) {
        let id = arrive(command, cx.ledger);
        let published = &cx.ledger.publishes[id];
        let (route, place) = (published.route, published.place.expect("a log has taken it"));
        self.pass(place, cx.ledger);
        self.publishes.passed = Some(Place { index: place.index + 1, ..place });
        let life = &mut cx.ledger.lives[self.life];
        if life.arrivals.is_empty() {
            cx.ledger.publishers.push(self.life);
        }
        life.arrivals.push(place);
        let earlier = &cx.ledger.lives[..self.life];
        if earlier.iter().any(|life| life.arrivals.last() == Some(&place)) {
            cx.ledger.count("sent again");
        }

        if route == Route::Missing {
            return self.close(ReplyCode::NOT_FOUND, BasicPublish::ID, cx);
        }
        if route == Route::Returned {
            let BasicPublish { exchange, routing_key, .. } = method;
            let (code, text) = (ReplyCode::NO_ROUTE, "NO_ROUTE".into());
            cx.outbox.method(self.number, BasicReturn { code, text, exchange, routing_key });
            let header = command.header().expect("it has arrived");
            cx.outbox.content(self.number, header.properties, &command.body);
        }
        if self.mode == ChannelMode::Confirmed {
            self.publishes.sequence += 1;
            self.publishes.unconfirmed.push((self.publishes.sequence, id));
        }
    }

    /// Publishes and calls arrive in the order in which they were made.
    pub(super) fn pass(&mut self, place: Place, ledger: &Ledger) {
        let passed = self.publishes.passed.replace(place);
        let is_in_order = passed.is_none_or(|passed| passed.log != place.log || passed <= place);
        check!(ledger, is_in_order, "{place:?} arrived after {passed:?}");
    }

    /// Answers any one publish, or all up to it. Says whether there was one.
    pub(super) fn confirm(&mut self, cx: &mut Context<'_>) -> bool {
        let unconfirmed = &mut self.publishes.unconfirmed;
        let Some(last) = cx.dice.index(unconfirmed.len()) else { return false };
        let (delivery_tag, multiple) = (unconfirmed[last].0, cx.dice.one_in(2));
        let answered: Vec<_> = unconfirmed.drain(if multiple { 0 } else { last }..=last).collect();

        let publishes = &mut cx.ledger.publishes;
        let is_nack = cx.dice.one_in(4)
            && answered.iter().all(|&(_, id)| publishes[id].route == Route::Queue);
        for (_, id) in answered {
            publishes[id].nacked |= is_nack;
            publishes[id].acked |= !is_nack;
        }
        match is_nack {
            true => {
                cx.outbox.method(self.number, BasicNack { delivery_tag, multiple, requeue: false })
            }
            false => cx.outbox.method(self.number, BasicAck { delivery_tag, multiple }),
        }
        true
    }
}
