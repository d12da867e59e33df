//! Putting exported dead letters into a DLQ.

use amqp_engine::{Properties, Publish, Table};
use tokio::io::AsyncRead;

use super::feed::{next_line, report_lines};
use super::lines::Lines;
use super::pipeline::{UnderWay, Verbatim};
use super::{AdminError, DeadLetter, FeedReport, Outcome, QueueAdmin};
use crate::worker::{Step, set_hazards_aside};

/// Room for RabbitMQ's largest body, 512 MiB, in base64.
const MAX_LINE_BYTES: usize = 768 << 20;

/// Reads an export to its end without sending anything, and says how many messages it holds.
pub async fn check_export(input: impl AsyncRead + Unpin) -> Result<u64, AdminError> {
    let (mut lines, mut count) = (Lines::new(input, MAX_LINE_BYTES), 0);
    while let Some((number, line)) = lines.next().await? {
        parse(number, line)?;
        count += 1;
    }
    Ok(count)
}

impl QueueAdmin {
    /// Adds the messages of an [export](super::Browser::export) to the DLQ, and tells `observe` of
    /// each outcome. It stops at a line that cannot be read; [`check_export`] finds one beforehand.
    ///
    /// Bodies, properties and headers arrive as they were. Only `expiration`, `user_id` and `CC`,
    /// which the broker would act on, move into headers, as they do in a worker's own copies.
    pub async fn import(
        &self,
        input: impl AsyncRead + Unpin,
        observe: impl FnMut(Outcome<'_>),
    ) -> Result<FeedReport, AdminError> {
        self.dead_letters().await?;
        let (exchange, routing_key) =
            (self.exchange().await?, &self.layout.routing_key(Step::Dead, 0));
        let (copies, mut lines) = (&Verbatim::new(&self.broker), Lines::new(input, MAX_LINE_BYTES));
        let send = |under_way: UnderWay<_, _>| async move {
            while let Some(((number, line), room)) = next_line(&mut lines, &under_way).await? {
                let letter = parse(number, line)?;
                let headers = self.imported_headers(&letter);
                let mut copy = Publish::new(exchange, routing_key, letter.body());
                copy.properties = Properties {
                    headers: Some(headers.view()),
                    expiration: None,
                    user_id: None,
                    ..letter.properties()
                };
                room.send((number, copies.send(copy).await));
            }
            Ok(())
        };
        Ok(report_lines(send, observe).await)
    }

    fn imported_headers(&self, letter: &DeadLetter) -> Table {
        let original = letter.properties();
        let mut headers = Table::from(original.headers.unwrap_or_default());
        headers.retain(|key| key != "CC" && key != "BCC");
        set_hazards_aside(&original, &mut headers);
        if !letter.record().has_route() {
            self.layout.names().record_route(&mut headers, letter.exchange(), letter.routing_key());
        }
        headers
    }
}

fn parse(number: u64, line: &str) -> Result<DeadLetter, AdminError> {
    DeadLetter::from_json(line).map_err(|problem| AdminError::Line { number, problem })
}
