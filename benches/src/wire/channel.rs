//! One channel: its publishes, its consumers and their acks.

use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail, ensure};
use bytes::BufMut;

use super::{Backlog, Shared, Tally};
use crate::message::{BULK_SIZE, ID_SIZE};
use crate::protocol::content::{BodyCheck, Encoded, Header};
use crate::protocol::frame::{BODY, Encode, Fields, Frame, HEADER, METHOD, PREFIX, method};
use crate::protocol::ledger::{Cover, Ledger};
use crate::protocol::socket::Socket;
use crate::scenario::Workload;

/// What a prefetch of 0 means on a quorum queue.
const UNLIMITED_PREFETCH: u16 = 2000;
/// Larger bodies are written from where they lie.
const LARGEST_COPIED: usize = 2048;
const LARGE_WRITE_SIZE: usize = 256 * 1024;
/// Small deliveries are written once this much has gathered, so that a client can start on the
/// first of a prefetch window while the rest follow. At 64 KiB, `raw` loses a quarter of its rate.
const WRITE_SIZE: usize = 20_000;

pub(super) struct Channel<'a> {
    id: u16,
    shared: &'a Shared,
    expecting: Expecting,
    last_id: [u8; ID_SIZE],
    confirming: bool,
    received: u64,
    confirmed: u64,
    prefetch: u16,
    /// Cancelled consumers stay, since their deliveries can still be acked.
    consumers: Vec<Consumer>,
    /// For each delivery, the index of its consumer.
    unacked: Ledger<u32>,
}

enum Expecting {
    Method,
    Header(Kind),
    Body(Kind, BodyCheck),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ordinary,
    Bulk,
    RetryCopy,
}

struct Consumer {
    tag: Vec<u8>,
    cancelled: bool,
    credit: u64,
    backlog: Backlog,
    delivery: Encoded,
}

impl<'a> Channel<'a> {
    pub(super) fn new(id: u16, shared: &'a Shared) -> Self {
        Self {
            id,
            shared,
            expecting: Expecting::Method,
            last_id: [0; ID_SIZE],
            confirming: false,
            received: 0,
            confirmed: 0,
            prefetch: 0,
            consumers: Vec::new(),
            unacked: Ledger::default(),
        }
    }

    #[inline]
    pub(super) fn handle(
        &mut self,
        frame: Frame<'_>,
        out: &mut Vec<u8>,
        tally: &mut Tally,
    ) -> Result<()> {
        match (frame.kind, &mut self.expecting) {
            (METHOD, Expecting::Method) => self.method(frame.payload, out, tally)?,
            (HEADER, &mut Expecting::Header(kind)) => self.header(kind, frame.payload)?,
            (BODY, Expecting::Body(kind, body)) => {
                if body.feed(frame.payload.0)? {
                    match kind {
                        Kind::Ordinary => tally.published += 1,
                        Kind::Bulk => tally.bulk += 1,
                        Kind::RetryCopy => tally.retried += 1,
                    }
                    self.received += 1;
                    self.expecting = Expecting::Method;
                }
            }
            (kind, _) => bail!("a frame of type {kind} is out of sequence"),
        }
        Ok(())
    }

    /// Confirms everything that has arrived, with one ack.
    pub(super) fn confirm(&mut self, out: &mut Vec<u8>) {
        if self.confirmed < self.received {
            self.confirmed = self.received;
            out.put_ack_through(self.id, self.confirmed);
        }
    }

    /// Delivers as much as each consumer's prefetch allows.
    pub(super) fn deliver(&mut self, out: &mut Vec<u8>, socket: &mut Socket) -> Result<()> {
        for (index, consumer) in (0..).zip(&mut self.consumers) {
            let count = consumer.claim();
            let Encoded { head, body_frames } = &consumer.delivery;
            let tag_at = PREFIX + 4 + 1 + consumer.tag.len();
            let mut put_head = |out: &mut Vec<u8>| {
                let tag = self.unacked.push(index);
                let start = out.len();
                out.extend_from_slice(head);
                out[start + tag_at..][..8].copy_from_slice(&tag.to_be_bytes());
                Encoded::set_id(&mut out[start..], u64::from(self.id) << 48 | tag);
            };
            if body_frames.len() > LARGEST_COPIED {
                let mut heads = Vec::new();
                (0..count).for_each(|_| put_head(&mut heads));
                let per_write = LARGE_WRITE_SIZE.div_ceil(body_frames.len());
                for heads in heads.chunks(per_write * head.len()) {
                    let messages = heads.chunks(head.len()).flat_map(|head| [head, body_frames]);
                    let parts = [&out[..]].into_iter().chain(messages).map(IoSlice::new);
                    socket.write_parts(&mut parts.collect::<Vec<_>>())?;
                    out.clear();
                }
                continue;
            }
            for _ in 0..count {
                put_head(out);
                out.extend_from_slice(body_frames);
                if out.len() >= WRITE_SIZE {
                    socket.write(out)?;
                    out.clear();
                }
            }
        }
        Ok(())
    }

    pub(super) fn close(mut self, tally: &mut Tally) -> Result<()> {
        ensure!(matches!(self.expecting, Expecting::Method), "a message was left half written");
        self.settle(Cover::Through(0), Fate::Requeued, tally)
    }

    #[inline]
    fn method(
        &mut self,
        mut fields: Fields<'_>,
        out: &mut Vec<u8>,
        tally: &mut Tally,
    ) -> Result<()> {
        match fields.u32()? {
            method::PUBLISH => {
                let (_, exchange, _key) = (fields.u16()?, fields.short()?, fields.short()?);
                ensure!(fields.u8()? == 1, "a publish is not mandatory");
                ensure!(self.confirming, "a publish asks for no confirm");
                let kind =
                    if exchange.ends_with(b".dlx") { Kind::RetryCopy } else { Kind::Ordinary };
                self.expecting = Expecting::Header(kind);
                Ok(())
            }
            method::ACK => {
                let cover = Cover::new(fields.u64()?, fields.u8()? & 1 != 0);
                self.settle(cover, Fate::Acked, tally)
            }
            method::NACK => {
                let (tag, flags) = (fields.u64()?, fields.u8()?);
                self.settle(Cover::new(tag, flags & 1 != 0), Fate::refused(flags >> 1), tally)
            }
            method::REJECT => {
                self.settle(Cover::Only(fields.u64()?), Fate::refused(fields.u8()?), tally)
            }
            request => self.answer(request, fields, out),
        }
    }

    #[inline]
    fn header(&mut self, mut kind: Kind, fields: Fields<'_>) -> Result<()> {
        let shape = &self.shared.plan.shape;
        let header = Header::check(fields)?;
        if shape.workload == Workload::Mixed && header.body_size == BULK_SIZE {
            kind = Kind::Bulk;
        } else {
            ensure!(header.body_size == shape.body_size, "a body has {} bytes", header.body_size);
        }
        if kind != Kind::RetryCopy {
            header.check_table_size(shape)?;
        }
        ensure!(header.id != self.last_id, "two messages in a row have the same id");
        self.last_id = header.id;
        self.expecting = Expecting::Body(kind, BodyCheck::new(header.body_size));
        Ok(())
    }

    fn settle(&mut self, cover: Cover, fate: Fate, tally: &mut Tally) -> Result<()> {
        let before = self.unacked.outstanding();
        self.unacked.settle(cover, |index| {
            let consumer = &mut self.consumers[index as usize];
            consumer.credit += 1;
            if fate == Fate::Requeued {
                consumer.backlog.fetch_add(1, Relaxed);
            }
        })?;
        let counter = if fate == Fate::Acked { &mut tally.acked } else { &mut tally.refused };
        *counter += (before - self.unacked.outstanding()) as u64;
        Ok(())
    }

    #[cold]
    fn answer(&mut self, request: u32, mut fields: Fields<'_>, out: &mut Vec<u8>) -> Result<()> {
        let mut reply = Vec::new();
        let no_wait = match request {
            method::CONFIRM_SELECT => {
                self.confirming = true;
                fields.u8()? & 0x01
            }
            method::QOS => {
                (_, self.prefetch) = (fields.u32()?, fields.u16()?);
                0
            }
            method::EXCHANGE_DECLARE => {
                let _ = (fields.u16()?, fields.short()?, fields.short()?);
                fields.u8()? & 0x10
            }
            method::QUEUE_DECLARE => {
                fields.u16()?;
                reply.put_short(fields.short()?);
                reply.put_u64(0); // no messages and no consumers
                fields.u8()? & 0x10
            }
            method::QUEUE_BIND | method::EXCHANGE_BIND => {
                let _ = (fields.u16()?, fields.short()?, fields.short()?, fields.short()?);
                fields.u8()? & 0x01
            }
            method::CONSUME => {
                let (_, queue, tag, flags) =
                    (fields.u16()?, fields.short()?, fields.short()?, fields.u8()?);
                ensure!(flags & 0x02 == 0, "a consumer does not mean to ack");
                reply.put_short(self.subscribe(queue, tag));
                flags & 0x08
            }
            method::CANCEL => {
                let tag = fields.short()?;
                for consumer in &mut self.consumers {
                    consumer.cancelled |= consumer.tag == tag;
                }
                reply.put_short(tag);
                fields.u8()? & 0x01
            }
            other => bail!("method {other:#010x} is not served"),
        };
        if no_wait == 0 {
            out.put_method(self.id, method::reply_to(request), |out| out.put_slice(&reply));
        }
        Ok(())
    }

    /// Returns the consumer's tag.
    fn subscribe(&mut self, queue: &[u8], tag: &[u8]) -> Vec<u8> {
        let tag = match tag {
            [] => format!("amq.ctag-{}", self.consumers.len()).into_bytes(),
            chosen => chosen.to_vec(),
        };
        let mut head = Vec::new();
        head.put_method(self.id, method::DELIVER, |out| {
            out.put_short(&tag);
            out.put_u64(0);
            out.put_u8(0);
            out.put_short("bench");
            out.put_short("key.000");
        });
        self.consumers.push(Consumer {
            tag: tag.clone(),
            cancelled: false,
            credit: if self.prefetch == 0 { UNLIMITED_PREFETCH } else { self.prefetch }.into(),
            backlog: self.shared.backlog(queue),
            delivery: Encoded::new(head, self.id, &self.shared.plan.shape),
        });
        tag
    }
}

impl Consumer {
    /// Takes from the queue as many messages as may be delivered now.
    fn claim(&mut self) -> u64 {
        if self.cancelled || self.credit == 0 {
            return 0;
        }
        let take = |waiting: u64| Some(waiting.saturating_sub(self.credit));
        let (Ok(waiting) | Err(waiting)) = self.backlog.fetch_update(Relaxed, Relaxed, take);
        let count = waiting.min(self.credit);
        self.credit -= count;
        count
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Acked,
    Requeued,
    Discarded,
}

impl Fate {
    fn refused(requeue_bit: u8) -> Self {
        if requeue_bit & 1 == 0 { Self::Discarded } else { Self::Requeued }
    }
}
