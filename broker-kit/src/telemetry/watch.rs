//! Following one publish, or one run of a handler, that has a span or is being timed.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use amqp_engine::{Publish, Table};
use tokio::time::Instant;
use tracing::Span;
use tracing::span::Entered;

use super::metrics::{Meter, Stopwatch};
use super::spans;
use crate::{Failure, Message, PublishError, Receipt};

struct Watch {
    span: Span,
    stopwatch: Option<Stopwatch>,
}

impl Watch {
    #[inline]
    fn begin(meter: &Meter, start: Instant, span: impl FnOnce() -> Span) -> Option<Box<Self>> {
        let is_timed = meter.picks();
        if !is_timed && !spans::may_be_wanted() {
            return None;
        }
        Self::open(is_timed.then(|| meter.stopwatch(start)).flatten(), span)
    }

    #[inline(never)]
    fn open(stopwatch: Option<Stopwatch>, span: impl FnOnce() -> Span) -> Option<Box<Self>> {
        let span = if spans::may_be_wanted() { span() } else { Span::none() };
        (stopwatch.is_some() || !span.is_disabled()).then(|| Box::new(Self { span, stopwatch }))
    }
}

pub(crate) struct PublishWatch(Box<Watch>);

impl PublishWatch {
    #[inline]
    pub(crate) fn begin(meter: &Meter, publish: &Publish<'_>, start: Instant) -> Option<Self> {
        Watch::begin(meter, start, || spans::publish(publish)).map(Self)
    }

    /// The headers to send instead of the message's own, if there is trace context to add.
    #[cfg_attr(not(feature = "opentelemetry"), allow(unused_variables))]
    pub(crate) fn headers(&self, publish: &Publish<'_>) -> Option<Table> {
        #[cfg(feature = "opentelemetry")]
        if !self.0.span.is_disabled() {
            return super::trace_context::headers_with(&self.0.span, &publish.properties);
        }
        None
    }

    /// Goes on until the outcome.
    pub(crate) fn follow(
        self,
        sent: Result<Receipt, PublishError>,
    ) -> Result<Receipt, PublishError> {
        let Watch { span, stopwatch } = *self.0;
        let receipt = sent.inspect_err(|error| spans::record_error(&span, error))?;
        // By a task, since the caller may look at the receipt much later, or never.
        if let Some(stopwatch) = stopwatch
            && let Some(settled) = receipt.shadow()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move {
                settled.await;
                stopwatch.stop();
            });
        }
        Ok(match span.is_disabled() {
            true => receipt,
            false => Receipt::traced(TracedReceipt { receipt, span }),
        })
    }
}

/// Keeps a publish's span open until the outcome is seen.
#[derive(Debug)]
pub(crate) struct TracedReceipt {
    receipt: Receipt,
    span: Span,
}

impl Future for TracedReceipt {
    type Output = Result<(), PublishError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = ready!(Pin::new(&mut self.receipt).poll(cx));
        let span = std::mem::replace(&mut self.span, Span::none());
        Poll::Ready(outcome.inspect_err(|error| spans::record_error(&span, error)))
    }
}

pub(crate) struct RunWatch(Box<Watch>);

impl RunWatch {
    #[inline]
    pub(crate) fn begin<'a>(
        meter: &Meter,
        messages: impl ExactSizeIterator<Item = &'a Message> + Clone,
        start: Instant,
    ) -> Option<Self> {
        Watch::begin(meter, start, || spans::handle(messages)).map(Self)
    }

    pub(crate) fn enter(&self) -> Entered<'_> {
        self.0.span.enter()
    }

    pub(crate) fn end(self, failure: Option<&Failure>) {
        let Watch { span, stopwatch } = *self.0;
        stopwatch.into_iter().for_each(Stopwatch::stop);
        failure.into_iter().for_each(|failure| spans::record_error(&span, failure));
    }
}
