//! What no broker may send: from well-formed frames at the wrong time down to noise.

use amqp_codec::method::{
    BasicAck, BasicCancel, BasicCancelOk, BasicConsume, BasicConsumeOk, BasicDeliver, BasicGetOk,
    BasicNack, BasicPublish, BasicQosOk, BasicReturn, ChannelClose, ChannelCloseOk, ChannelFlow,
    ChannelOpenOk, ConnectionBlocked, ConnectionCloseOk, ConnectionOpenOk, ConnectionTune,
    ConnectionUpdateSecretOk, TxCommitOk,
};
use amqp_codec::{
    ContentHeader, FRAME_END, FrameHead, FrameKind, Method, Payload, Properties, ReplyCode,
};

use super::outbox::Outbox;
use crate::Dice;
use crate::ledger::{body, body_size};

pub fn tell(outbox: &mut Outbox, dice: &mut Dice) {
    let channel = dice.pick(&[1, 1, 1, 2, 2, 3, 0, u16::MAX]);
    match dice.below(16) {
        0..6 => outbox.method(channel, plain_method(dice)),
        6..11 => {
            outbox.method(channel, content_method(dice));
            outbox.content(channel, Properties::default(), &body(body_size(dice)));
        }
        11 => outbox.method(channel, content_method(dice)),
        12 => {
            let header = ContentHeader { body_size: number(dice), ..ContentHeader::default() };
            outbox.frame(channel, Payload::Header(header));
        }
        13 | 14 => {
            use FrameKind::{Body, Header, Heartbeat, Method};
            let (kind, payload) = (dice.pick(&[Method, Header, Body, Heartbeat]), noise(dice));
            let size = if dice.one_in(8) { number(dice) as u32 } else { payload.len() as u32 };
            let head = FrameHead { kind, channel, size }.to_bytes();
            outbox.raw(channel, [&head[..], &payload, &[FRAME_END]].concat()[..].into());
        }
        _ => outbox.raw(channel, noise(dice)[..].into()),
    }
}

fn plain_method(dice: &mut Dice) -> Method<'static> {
    let (delivery_tag, flag, consumer_tag) = (number(dice), dice.one_in(2), consumer(dice).into());
    let cause = dice.pick(&[BasicPublish::ID, BasicConsume::ID]);
    let (channel_max, heartbeat) = (delivery_tag as u16, u16::from(flag));
    dice.pick(&[
        BasicAck { delivery_tag, multiple: flag }.into(),
        BasicNack { delivery_tag, multiple: flag, requeue: flag }.into(),
        BasicCancel { consumer_tag, nowait: flag }.into(),
        BasicCancelOk { consumer_tag }.into(),
        BasicConsumeOk { consumer_tag }.into(),
        BasicQosOk {}.into(),
        ChannelClose { code: ReplyCode::NOT_FOUND, text: "\u{1b}[2J".into(), cause }.into(),
        ChannelCloseOk {}.into(),
        ChannelFlow { active: flag }.into(),
        ChannelOpenOk {}.into(),
        ConnectionBlocked { reason: b"\xff".into() }.into(),
        ConnectionCloseOk {}.into(),
        ConnectionOpenOk {}.into(),
        ConnectionTune { channel_max, frame_max: delivery_tag as u32, heartbeat }.into(),
        ConnectionUpdateSecretOk {}.into(),
        TxCommitOk {}.into(),
    ])
}

fn content_method(dice: &mut Dice) -> Method<'static> {
    let (delivery_tag, consumer_tag) = (number(dice), consumer(dice).into());
    let (exchange, routing_key) = ("orders".into(), dice.pick(&["bound", "unbound"]).into());
    dice.pick(&[
        BasicDeliver { consumer_tag, delivery_tag, ..BasicDeliver::default() }.into(),
        BasicGetOk { delivery_tag, ..BasicGetOk::default() }.into(),
        BasicReturn { exchange, routing_key, ..BasicReturn::default() }.into(),
    ])
}

fn consumer(dice: &mut Dice) -> &'static str {
    dice.pick(&["bk.1", "bk.1", "bk.2", "bk.3", ""])
}

/// Small, or next to a power of two.
fn number(dice: &mut Dice) -> u64 {
    let near = dice.below(16) as u64;
    match dice.one_in(3) {
        true => 1_u64.unbounded_shl(dice.below(65) as u32).wrapping_add(near).wrapping_sub(8),
        false => near,
    }
}

fn noise(dice: &mut Dice) -> Vec<u8> {
    (0..dice.below(48)).map(|_| dice.byte()).collect()
}
