//! The background thread that runs the connections.

use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::{Broker, BrokerBuilder, Error, threads};

/// A broker and its thread. Dropping it shuts both down.
#[derive(Debug)]
pub(super) struct Runtime {
    pub(super) broker: Broker,
    pub(super) handle: Handle,
    thread: Option<(oneshot::Sender<Broker>, JoinHandle<()>)>,
}

impl Runtime {
    pub(super) fn connect(settings: BrokerBuilder) -> Result<Self, Error> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::Thread(cause.into()))?;
        let handle = runtime.handle().clone();
        let (end, ended) = oneshot::channel::<Broker>();
        let thread = threads::start("broker-kit-io", move || {
            runtime.block_on(async {
                if let Ok(broker) = ended.await {
                    broker.shutdown().await;
                }
            });
            // A name lookup cannot be cancelled, and must not hold up the program's end.
            runtime.shutdown_background();
        })?;
        let broker = threads::wait_on(&handle, settings.connect())?;
        Ok(Self { broker, handle, thread: Some((end, thread)) })
    }

    #[inline]
    pub(super) fn wait<F: Future>(&self, future: F) -> F::Output {
        threads::wait_on(&self.handle, future)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let Some((end, thread)) = self.thread.take() else { return };
        let _ = end.send(self.broker.clone());
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}
