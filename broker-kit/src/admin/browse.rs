//! Reading dead letters without removing them.

use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};

use super::scan::Scan;
use super::{AdminError, DeadLetter};

/// A pass over a DLQ, from [`QueueAdmin::browse`](super::QueueAdmin::browse). What it has read is
/// hidden from other readers until it is closed or dropped.
#[derive(Debug)]
pub struct Browser(Scan);

impl Browser {
    pub(super) fn new(scan: Scan) -> Self {
        Self(scan)
    }

    /// How many messages the DLQ held at the start, selected or not.
    pub fn depth(&self) -> u64 {
        self.0.depth
    }

    /// The next selected message.
    pub async fn next(&mut self) -> Result<Option<DeadLetter>, AdminError> {
        let Some((letter, acker)) = self.0.next().await? else { return Ok(None) };
        self.0.hold(acker);
        Ok(Some(letter))
    }

    /// Writes each remaining message as a [line of JSON](DeadLetter::to_json), closes, and says how
    /// many there were. `progress` hears how many messages have been examined.
    pub async fn export(
        mut self,
        output: impl AsyncWrite + Unpin,
        mut progress: impl FnMut(u64),
    ) -> Result<u64, AdminError> {
        let (mut output, mut count) = (BufWriter::with_capacity(256 << 10, output), 0);
        while let Some(letter) = self.next().await? {
            output.write_all((letter.to_json() + "\n").as_bytes()).await?;
            count += 1;
            progress(self.0.examined);
        }
        output.flush().await?;
        self.close().await.map(|()| count)
    }

    /// Puts everything back, and waits until it is there.
    pub async fn close(self) -> Result<(), AdminError> {
        self.0.close().await
    }
}
