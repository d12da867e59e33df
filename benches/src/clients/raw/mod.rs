//! A blocking socket, pre-encoded bytes and merged acks: the limit that any client has.

mod link;
mod publish;

use anyhow::{Result, bail, ensure};
use bytes::BufMut;

use self::link::{CHANNEL, Link};
use crate::message::{self, READ_HEADER};
use crate::protocol::content::{BodyCheck, Header};
use crate::protocol::frame::{BODY, Encode, FRAME_MAX, Fields, HEADER, METHOD, method};
use crate::scenario::{ACK_BATCH, Work, Workload};
use crate::workload::Job;
use crate::workload::consume::compute;
use crate::workload::meter::{Meter, Sample};

pub(super) fn run(job: &Job) -> Result<Sample> {
    let meter = Meter::default();
    let mut link = Link::open(job)?;
    match (job.shape.workload, job.shape.work) {
        (Workload::Publish | Workload::RoundTrip | Workload::Paced(_), _) => {
            publish::run(&mut link, job, &meter)?;
        }
        (Workload::Consume, Work::Nothing | Work::Compute) => consume(&mut link, job, &meter)?,
        _ => bail!("the raw client cannot do this work"),
    }
    link.close()?;
    meter.sample()
}

fn consume(link: &mut Link, job: &Job, meter: &Meter) -> Result<()> {
    let shape = &job.shape;
    // An ack follows a read that leaves a quarter of the prefetch unacked, or interrupts it at half.
    // Large bodies are acked sooner, since a server that is given much credit at once runs cold.
    let per_read = (FRAME_MAX / shape.body_size.max(1)) as u64;
    let ack_batch = u64::from(shape.prefetch / 4).min(per_read).clamp(1, ACK_BATCH);
    subscribe(link, job)?;

    let (mut received, mut acked) = (0, 0);
    let mut body = BodyCheck::default();
    while acked < job.count {
        link.fill()?;
        meter.start();
        while let Some(frame) = link.inbox.next_frame()? {
            match frame.kind {
                METHOD => link::expect(method::DELIVER, frame.payload).map(drop)?,
                HEADER => {
                    let header = Header::check(frame.payload)?;
                    ensure!(header.body_size == shape.body_size, "a body has the wrong size");
                    if shape.headers {
                        ensure!(
                            header.read_header()? == Some(READ_HEADER.1.as_bytes()),
                            "wrong header"
                        );
                    }
                    body = BodyCheck::new(header.body_size);
                }
                BODY if body.feed(frame.payload.0)? => {
                    if shape.work == Work::Compute {
                        compute();
                    }
                    received += 1;
                    if received - acked >= 2 * ack_batch || received == job.count {
                        link.ack_through(received)?;
                        acked = received;
                    }
                }
                _ => {}
            }
        }
        if received - acked >= ack_batch {
            link.ack_through(received)?;
            acked = received;
        }
    }
    meter.stop(received);
    unsubscribe(link, job)
}

/// Reads and removes `messages` from the job's queue, and counts the whole items in them.
/// A message is one item, or a pack of items that each follow their length.
pub fn count_items(job: &Job, messages: u64) -> Result<u64> {
    let mut link = Link::open(job)?;
    subscribe(&mut link, job)?;
    let (mut received, mut items) = (0, 0);
    let (mut size, mut body) = (0, Vec::new());
    while received < messages {
        link.fill()?;
        while let Some(mut frame) = link.inbox.next_frame()? {
            match frame.kind {
                HEADER => (_, size) = (frame.payload.u32()?, frame.payload.u64()? as usize),
                BODY => body.extend_from_slice(frame.payload.0),
                _ => {}
            }
            if frame.kind == BODY && body.len() == size {
                items += whole_items(&body, job.shape.body_size)?;
                received += 1;
                body.clear();
                link.ack_through(received)?;
            }
        }
    }
    unsubscribe(&mut link, job)?;
    link.close()?;
    Ok(items)
}

fn whole_items(body: &[u8], item_size: usize) -> Result<u64> {
    if body.len() == item_size {
        return message::check_body(body, item_size).map(|()| 1);
    }
    let (mut pack, mut items) = (Fields(body), 0);
    while !pack.0.is_empty() {
        message::check_body(pack.long()?, item_size)?;
        items += 1;
    }
    Ok(items)
}

/// Consumes every queue of the job, under the queue's name.
fn subscribe(link: &mut Link, job: &Job) -> Result<()> {
    const NO_WAIT: u8 = 0x08;
    link.call(CHANNEL, method::QOS, |out| {
        out.put_u32(0);
        out.put_u16(job.shape.prefetch);
        out.put_u8(0);
    })?;
    job.names.queues.iter().try_for_each(|queue| {
        link.send(CHANNEL, method::CONSUME, |out| {
            out.put_u16(0);
            out.put_short(queue);
            out.put_short(queue);
            out.put_u8(NO_WAIT);
            out.put_u32(0);
        })
    })
}

/// The answer to a cancel shows that the broker has taken in the acks before it.
fn unsubscribe(link: &mut Link, job: &Job) -> Result<()> {
    job.names.queues.iter().try_for_each(|queue| {
        link.call(CHANNEL, method::CANCEL, |out| {
            out.put_short(queue);
            out.put_u8(0);
        })
    })
}
