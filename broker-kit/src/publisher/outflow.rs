//! The path of a publish: rate, defaults, packing, and the log that holds it until its confirm.

use std::ops::Deref;
use std::sync::Arc;

use amqp_engine::{Error as AmqpError, Publish, PublishLog, Table};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::id::Ids;
use super::packer::Packer;
use super::timestamp::unix_time_at;
use super::{Outgoing, Receipt, Settings, WhenFull, keep_attached};
use crate::body::{Sealed, Sealer};
use crate::broker::Core;
use crate::rate::Rate;
use crate::telemetry::{Meter, PublishWatch};
use crate::{Error, PublishError, PublishStats, Topology, after, secs};

/// One channel's worth of publishing, to any exchange.
pub(crate) struct Outflow {
    log: PublishLog,
    packer: Option<Packer>,
    ids: Ids,
    rate: Option<Rate>,
    sealer: Sealer,
    meter: Meter,
    settings: Settings,
    attached: Notify,
    released: Notify,
    #[cfg(feature = "testing")]
    recorder: Option<Arc<crate::testing::Recorder>>,
}

/// The users' hold on an [`Outflow`]. Without it, what is in flight finishes and the channel closes.
pub(crate) struct Lease(Arc<Outflow>);

impl Outflow {
    pub(crate) fn start(
        core: &Arc<Core>,
        settings: Settings,
        topology: Topology,
    ) -> Result<Lease, Error> {
        let packer = settings.packing.clone().map(|packing| Packer::new(packing, settings.limits));
        let outflow = Arc::new(Self {
            log: packer
                .as_ref()
                .map_or_else(|| PublishLog::new(settings.limits), |packer| packer.log().clone()),
            packer,
            ids: Ids::new(),
            rate: settings.rate.map(Rate::per_second),
            sealer: Sealer::new(core.bodies.clone(), settings.compression),
            meter: Meter::for_publisher(settings.exchange.as_deref()),
            settings,
            attached: Notify::new(),
            released: Notify::new(),
            #[cfg(feature = "testing")]
            recorder: core.recorder.clone(),
        });
        core.add_outflow(&outflow)?;
        tokio::spawn(outflow.clone().run(core.clone(), topology));
        Ok(Lease(outflow))
    }

    /// Spares the first publishes the wait for a channel, unless none is to be had soon.
    pub(super) async fn ready(&self, core: &Core) {
        tokio::select! {
            _ = timeout(secs(5), self.attached.notified()) => {}
            () = core.publishing.troubled() => {}
        }
    }

    #[inline]
    pub(crate) async fn send(
        &self,
        exchange: &str,
        routing_key: &str,
        message: Outgoing<'_>,
    ) -> Result<Receipt, PublishError> {
        let now = Instant::now();
        let deadline = after(now, message.timeout.unwrap_or(self.settings.timeout));
        let when_full = self.settings.when_full;
        if let Some(rate) = &self.rate {
            wait_for_turn(rate, now, deadline, when_full).await.map_err(PublishError::NotSent)?;
        }

        let id;
        let mut publish =
            message.to_publish(exchange, routing_key).map_err(PublishError::NotSent)?;
        if publish.properties.message_id.is_none() {
            id = self.ids.next();
            publish.properties.message_id = Some((&id).into());
        }
        publish.properties.timestamp.get_or_insert_with(|| unix_time_at(now));
        publish.deadline = Some(deadline.into_std());

        #[cfg(feature = "testing")]
        if let Some(recorder) = &self.recorder {
            return recorder.record(&publish);
        }
        let watch = PublishWatch::begin(&self.meter, &publish, now);
        if watch.is_some() || self.sealer.may_seal(&publish) {
            return Box::pin(self.send_with_extras(&publish, deadline, watch)).await;
        }
        self.append(&publish, deadline).await
    }

    /// Kept apart and boxed, so that other messages do not pay for its size.
    async fn send_with_extras(
        &self,
        publish: &Publish<'_>,
        deadline: Instant,
        watch: Option<PublishWatch>,
    ) -> Result<Receipt, PublishError> {
        let headers = watch.as_ref().and_then(|watch| watch.headers(publish));
        let sent = async {
            let sealed =
                self.sealer.seal_by(deadline, publish).await.map_err(PublishError::NotSent)?;
            let mut publish = Sealed::apply(sealed.as_ref(), publish);
            publish.properties.headers =
                headers.as_ref().map(Table::view).or(publish.properties.headers);
            self.append(&publish, deadline).await
        };
        match watch {
            Some(watch) => watch.follow(sent.await),
            None => sent.await,
        }
    }

    #[inline]
    async fn append(
        &self,
        publish: &Publish<'_>,
        deadline: Instant,
    ) -> Result<Receipt, PublishError> {
        let when_full = self.settings.when_full;
        match (&self.packer, when_full) {
            (Some(packer), _) => packer.add(publish, deadline, when_full).await,
            (None, WhenFull::Wait) => self.log.append(publish).await.map(Receipt::whole),
            (None, WhenFull::Fail) => {
                // A loop that never waits must still let the connection's task run.
                tokio::task::coop::consume_budget().await;
                self.log.try_append(publish).map(Receipt::whole)
            }
        }
    }

    pub(crate) async fn flush(&self) {
        if let Some(packer) = &self.packer {
            packer.flush().await;
        }
        self.log.drained_to(0).await;
    }

    /// Takes no more, and waits for what is in flight. Says how many publishes `deadline` cut off.
    pub(crate) async fn finish(&self, deadline: Instant) -> u64 {
        if let Some(packer) = &self.packer {
            packer.close();
        }
        self.log.close();
        let _ = timeout_at(deadline, self.flush()).await;
        let failed_before = self.stats().failed;
        self.log.abort(&AmqpError::Closed);
        self.flush().await;
        self.stats().failed - failed_before
    }

    pub(crate) fn stats(&self) -> PublishStats {
        self.packer.as_ref().map_or_else(|| self.log.stats(), Packer::stats)
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn meter(&self) -> &Meter {
        &self.meter
    }

    async fn run(self: Arc<Self>, core: Arc<Core>, topology: Topology) {
        let pack = async {
            match &self.packer {
                Some(packer) => packer.run().await,
                None => std::future::pending().await,
            }
        };
        let replies = self.settings.replies.as_deref();
        let outlive_users = async {
            self.released.notified().await;
            self.flush().await;
        };
        tokio::select! {
            () = keep_attached(&core.publishing, &self.log, &topology, replies, || self.attached.notify_one()) => {}
            () = outlive_users => {}
            never = self.log.keep_deadlines() => match never {},
            never = pack => match never {},
        }
        core.report_publisher(&self);
        self.meter.retire();
    }
}

impl Deref for Lease {
    type Target = Outflow;

    #[inline]
    fn deref(&self) -> &Outflow {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.released.notify_one();
    }
}

async fn wait_for_turn(
    rate: &Rate,
    now: Instant,
    deadline: Instant,
    when_full: WhenFull,
) -> Result<(), AmqpError> {
    let turn = match when_full {
        WhenFull::Wait => {
            rate.book(now, deadline).ok_or(AmqpError::Timeout("waiting for the rate limit"))?
        }
        WhenFull::Fail => rate.book(now, now).ok_or(AmqpError::Full)?,
    };
    if turn > now {
        sleep_until(turn).await;
    }
    Ok(())
}
