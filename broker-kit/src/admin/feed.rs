//! Publishing a file or a stream.

use amqp_engine::PublishLimits;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::lines::Lines;
use super::pipeline::{Room, UnderWay, pipeline};
use super::{AdminError, require_exchange};
use crate::{Broker, Error, Exchange, Outgoing, Packing, PublishError, Publisher, Table};

/// Publishes lines of text, or one whole input, to an exchange that exists.
#[derive(Debug, Clone)]
#[must_use]
pub struct Feed {
    broker: Broker,
    exchange: String,
    routing_key: String,
    headers: Table,
    content_type: Option<String>,
    packs: bool,
}

/// What became of the message on one line.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Outcome<'a> {
    /// The line's number, from 1.
    pub line: u64,
    /// Why it was not confirmed and routed, if it was not.
    pub error: Option<&'a PublishError>,
}

/// What publishing or importing an input did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct FeedReport {
    /// Messages that were confirmed and routed.
    pub confirmed: u64,
    /// Messages that were not.
    pub failed: u64,
    /// Why the end of the input was not reached, if it was not. Nothing after the last line with
    /// an [`Outcome`] was sent.
    pub cut_short: Option<AdminError>,
}

impl FeedReport {
    /// Whether all of the input was confirmed and routed.
    pub fn is_complete(&self) -> bool {
        self.failed == 0 && self.cut_short.is_none()
    }

    fn count(
        &mut self,
        line: u64,
        result: &Result<(), PublishError>,
        observe: &mut impl FnMut(Outcome<'_>),
    ) {
        *(if result.is_ok() { &mut self.confirmed } else { &mut self.failed }) += 1;
        observe(Outcome { line, error: result.as_ref().err() });
    }
}

impl Feed {
    /// To `exchange`, which is empty for the default one, with `routing_key`.
    pub fn new(
        broker: &Broker,
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
    ) -> Self {
        Self {
            broker: broker.clone(),
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            headers: Table::new(),
            content_type: None,
            packs: false,
        }
    }

    /// Gives every message these headers.
    pub fn headers(self, headers: Table) -> Self {
        Self { headers, ..self }
    }

    /// Default: `text/plain` for lines, and `application/octet-stream` for a whole input.
    pub fn content_type(self, content_type: impl Into<String>) -> Self {
        Self { content_type: Some(content_type.into()), ..self }
    }

    /// Lets lines travel in [packs](Packing).
    pub fn packed(self) -> Self {
        Self { packs: true, ..self }
    }

    /// Publishes each line as it is read, and tells `observe` of each outcome. Line ends, blank
    /// lines and a byte order mark are left out. It stops at a line that is not UTF-8 text.
    pub async fn lines(
        &self,
        input: impl AsyncRead + Unpin,
        observe: impl FnMut(Outcome<'_>),
    ) -> Result<FeedReport, AdminError> {
        let publisher = &self.publisher().await?;
        let mut lines = Lines::new(input, PublishLimits::default().body_size);
        let send = |under_way: UnderWay<_, _>| async move {
            while let Some(((number, line), room)) = next_line(&mut lines, &under_way).await? {
                room.send((number, publisher.send(&self.routing_key, self.message(line)).await));
            }
            Ok(())
        };
        Ok(report_lines(send, observe).await)
    }

    /// Publishes all of `input`, byte for byte, as one message: line 1.
    pub async fn whole(
        &self,
        input: impl AsyncRead + Unpin,
        mut observe: impl FnMut(Outcome<'_>),
    ) -> Result<FeedReport, AdminError> {
        let publisher = self.publisher().await?;
        let (limit, mut body) = (PublishLimits::default().body_size, Vec::new());
        if input.take(limit as u64 + 1).read_to_end(&mut body).await? > limit {
            return Err(Error::setting(
                "input",
                format!("one message holds up to {} MiB", limit >> 20),
            )
            .into());
        }
        let mut report = FeedReport::default();
        report.count(
            1,
            &publisher.publish(&self.routing_key, self.message(body)).await,
            &mut observe,
        );
        Ok(report)
    }

    async fn publisher(&self) -> Result<Publisher, AdminError> {
        require_exchange(&self.broker, &self.exchange).await?;
        let mut publisher = self.broker.publisher(Exchange::direct(&self.exchange)).attach();
        if self.packs {
            // The exchange may be of any type, and so may route by any of them.
            let names =
                self.headers.view().iter().flatten().map(|(name, _)| name.to_string_lossy());
            publisher = publisher.packing(names.fold(Packing::ordered(), Packing::routed_header));
        }
        Ok(publisher.await?)
    }

    fn message<'a>(&'a self, body: impl Into<Outgoing<'a>>) -> Outgoing<'a> {
        let mut message = body.into();
        if !self.headers.is_empty() {
            message = message.headers(&self.headers);
        }
        self.content_type.iter().fold(message, |message, given| message.content_type(given))
    }
}

/// Runs `send`, which publishes lines, and counts their outcomes.
pub(super) async fn report_lines<R, F>(
    send: impl FnOnce(UnderWay<u64, R>) -> F,
    mut observe: impl FnMut(Outcome<'_>),
) -> FeedReport
where
    R: Future<Output = Result<(), PublishError>>,
    F: Future<Output = Result<(), AdminError>>,
{
    let mut report = FeedReport::default();
    let sent = pipeline(send, |line, result| report.count(line, &result, &mut observe)).await;
    FeedReport { cut_short: sent.err(), ..report }
}

/// The next line with the room to send it, unless the broker takes nothing.
pub(super) async fn next_line<'l, 'u, R>(
    lines: &'l mut Lines<impl AsyncRead + Unpin>,
    under_way: &'u UnderWay<u64, R>,
) -> Result<Option<((u64, &'l str), Room<'u, u64, R>)>, AdminError> {
    let line = tokio::select! {
        biased;
        line = lines.next() => line?,
        () = under_way.given_up() => return Err(AdminError::GaveUp),
    };
    match line {
        Some(line) => Ok(Some((line, under_way.room().await.ok_or(AdminError::GaveUp)?))),
        None => Ok(None),
    }
}
