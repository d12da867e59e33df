//! A slot's loop: for a handler of single messages, and for one of batches.

use std::future::poll_fn;
use std::iter;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::Shared;
use super::pool::Job;
use super::slot::Slot;
use super::ticket::Ticket;
use crate::middleware::Service;
use crate::{BatchItem, Failure, FailureKind, FromMessage, Message};

/// What a worker's slots do, without end.
pub(super) trait Runner: Clone + Send + 'static {
    fn run(self, slot: Slot) -> impl Future<Output = ()> + Send;
}

/// One slot's task. A handler's own panic is caught sooner; this catches one in the user's code
/// around it, such as a destructor, and the message is then redelivered.
pub(super) async fn run_slot(runner: impl Runner, worker: Arc<Shared>, index: usize) {
    loop {
        let run = runner.clone().run(Slot::new(worker.clone(), index));
        let _ = AssertUnwindSafe(run).catch_unwind().await;
    }
}

#[derive(Clone)]
pub(super) struct OneByOne<S>(pub(super) S);

impl<S: Service> Runner for OneByOne<S> {
    async fn run(self, mut slot: Slot) {
        let mut spare = None;
        loop {
            slot.be_fair().await;
            let job = poll_fn(|cx| {
                let mut job = None;
                let _ = slot.poll_jobs(1, |next| job = Some(next), cx);
                job.map_or_else(
                    || {
                        // An idle slot must not keep a read buffer from being used again.
                        spare = None;
                        Poll::Pending
                    },
                    Poll::Ready,
                )
            })
            .await;

            if job.is_compressed_pack() {
                slot.inflate_pack(job, Vec::new()).await;
                continue;
            }

            let (mut message, mut ticket) = slot.open(job, spare.take());
            loop {
                let (service, input) = (self.0.clone(), &message);
                let handling = async move {
                    if input.is_sealed() {
                        input.open().await?;
                    }
                    service.run(input.clone()).await?;
                    input.confirm_publishes().await
                };
                let watch = slot.watch(iter::once(input));
                let Err(failure) = slot.guard(handling, Some(input), watch).await else {
                    break slot.succeed(ticket);
                };
                let failure = slot.classify(failure);
                match Box::pin(slot.fail(&message, ticket, failure)).await {
                    Some(again) => (message, ticket) = again,
                    None => break,
                }
            }
            // A slot that is about to yield must not keep a body that is acked already.
            spare = Some(message).filter(|_| !slot.was_heavy());
        }
    }
}

pub(super) struct InBatches<F, T, S> {
    pub(super) handler: F,
    pub(super) state: S,
    pub(super) max: usize,
    pub(super) item: PhantomData<fn(T)>,
}

impl<F: Clone, T, S: Clone> Clone for InBatches<F, T, S> {
    fn clone(&self) -> Self {
        Self {
            handler: self.handler.clone(),
            state: self.state.clone(),
            max: self.max,
            item: PhantomData,
        }
    }
}

type Batch = Vec<(Message, Ticket)>;

impl<F, Fut, T, S> Runner for InBatches<F, T, S>
where
    F: FnOnce(Vec<BatchItem<T>>) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
    T: FromMessage<S> + Send + 'static,
    S: Clone + Send + 'static,
{
    async fn run(self, mut slot: Slot) {
        loop {
            slot.be_fair().await;
            let mut jobs = Vec::new();
            poll_fn(|cx| slot.poll_jobs(self.max, |job| jobs.push(job), cx)).await;
            if let Some(index) = jobs.iter().position(Job::is_compressed_pack) {
                let behind = jobs.split_off(index + 1);
                let pack = jobs.remove(index);
                slot.inflate_pack(pack, behind).await;
            }
            if jobs.is_empty() {
                continue;
            }

            let mut batches =
                vec![jobs.into_iter().map(|job| slot.open(job, None)).collect::<Batch>()];
            while let Some(batch) = batches.pop() {
                let again = self.clone().handle(&mut slot, batch).await;
                batches.extend(again.into_iter().rev());
                slot.restart_clock();
            }
        }
    }
}

impl<F, Fut, T, S> InBatches<F, T, S>
where
    F: FnOnce(Vec<BatchItem<T>>) -> Fut,
    Fut: Future<Output = Result<(), Failure>>,
    T: FromMessage<S>,
{
    /// Runs the handler once, and gives the batches that need another run, in order.
    async fn handle(self, slot: &mut Slot, batch: Batch) -> Vec<Batch> {
        let Self { handler, state, .. } = self;
        let messages = &batch;
        let handling = async move {
            let sealed = messages.iter().map(|(message, _)| message).filter(|it| it.is_sealed());
            join_all(sealed.map(open_or_fail).collect::<Vec<_>>()).await;
            let items: Vec<_> = messages
                .iter()
                .filter(|(message, _)| !message.has_leftovers())
                .filter_map(|(message, _)| BatchItem::extract(message, &state))
                .collect();
            if items.is_empty() { Ok(()) } else { handler(items).await }
        };
        let watch = slot.watch(batch.iter().map(|(message, _)| message));
        let shared =
            slot.guard(handling, None, watch).await.err().map(|failure| slot.classify(failure));

        // One bad message must not take its neighbours to the DLQ, so each half is tried alone.
        let is_splittable = batch.len() > 1 && matches!(shared, Some((FailureKind::Permanent, _)));
        let (mut suspects, mut retries) = (Vec::new(), Vec::new());
        for (message, ticket) in batch {
            let own = message.has_leftovers().then(|| message.take_failure()).flatten();
            let result = match (own, &shared) {
                (Some(failure), _) => Err(slot.classify(failure)),
                (None, None) => {
                    message.confirm_publishes().await.map_err(|failure| slot.classify(failure))
                }
                (None, Some(_)) if is_splittable => {
                    suspects.push((message.next_try(0), ticket));
                    continue;
                }
                (None, Some((kind, failure))) => Err((*kind, failure.to_string().into())),
            };
            match result {
                Ok(()) => slot.succeed(ticket),
                Err(failure) => retries.extend(slot.pass_on(&message, ticket, failure)),
            }
        }
        let retries = slot.wait_in_place(retries).await;
        let second_half = suspects.split_off(suspects.len() / 2);
        [retries, suspects, second_half].into_iter().filter(|batch| !batch.is_empty()).collect()
    }
}

/// A body that does not open fails alone.
async fn open_or_fail(message: &Message) {
    if let Err(failure) = message.open().await {
        message.leave_failure(failure);
    }
}
