//! The kit's blocking API with its default settings: one publishing thread, or a pool of handlers.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};
use broker_kit::blocking::{Broker, Receipt};
use broker_kit::{Exchange, Message};

use crate::message;
use crate::scenario::Workload;
use crate::workload::consume::Handler;
use crate::workload::meter::{Meter, Sample};
use crate::workload::{Job, forever};

pub fn run(job: &'static Job) -> Result<Sample> {
    let meter = forever(Meter::default());
    let settings = broker_kit::Broker::builder().node(super::engine::options(job)?);
    let broker = Broker::connect_with(settings)?;
    match job.shape.workload {
        Workload::Publish => publish(&broker, job, meter)?,
        Workload::Consume => consume(&broker, job, meter)?,
        other => bail!("the blocking client has no {other:?} workload"),
    }
    let report = broker.shutdown();
    ensure!(report.is_clean(), "{report}");
    meter.sample()
}

fn publish(broker: &Broker, job: &Job, meter: &Meter) -> Result<()> {
    let publisher = broker.publisher(Exchange::direct(&job.names.exchange)).start()?;
    let body = message::body(job.shape.body_size);
    let mut receipts = VecDeque::with_capacity(job.shape.window);
    meter.start();
    for index in 0..job.count {
        if receipts.len() == job.shape.window {
            receipts.pop_front().map_or(Ok(()), Receipt::wait)?;
        }
        receipts.push_back(publisher.send(job.names.key(index), body)?);
    }
    receipts.into_iter().try_for_each(Receipt::wait)?;
    meter.stop(job.count);
    Ok(())
}

fn consume(broker: &Broker, job: &'static Job, meter: &'static Meter) -> Result<()> {
    let handler = forever(Handler::new(job, meter));
    handler.expect(job.count);
    let handle = move |message: Message| {
        handler.done(handler.check(message.body(), || None));
        Ok(())
    };
    broker.worker(&job.names.queues[0]).prefetch(job.shape.prefetch).start(handle)?;
    broker.wait(handler.finished())
}
