//! Reading lines of text as editors and shells save them.

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

use super::AdminError;

/// The lines that are not blank, without a byte order mark and without their LF, CRLF or CR.
pub(super) struct Lines<R> {
    input: BufReader<R>,
    line: Vec<u8>,
    max_bytes: usize,
    number: u64,
    after_cr: bool,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub(super) fn new(input: R, max_bytes: usize) -> Self {
        let input = BufReader::with_capacity(256 << 10, input);
        Self { input, line: Vec::new(), max_bytes, number: 0, after_cr: false }
    }

    /// The next line, with its number.
    pub(super) async fn next(&mut self) -> Result<Option<(u64, &str)>, AdminError> {
        loop {
            self.number += 1;
            let has_end = self.read_line().await?;
            // Joined files have one on later lines too.
            if self.line.starts_with("\u{feff}".as_bytes()) {
                self.line.drain(..3);
            }
            if !self.line.trim_ascii().is_empty() {
                break;
            }
            if !has_end {
                return Ok(None);
            }
        }
        // UTF-16 without a byte order mark is valid UTF-8, but full of NULs.
        match std::str::from_utf8(&self.line) {
            Ok(text) if !text.contains('\0') => Ok(Some((self.number, text))),
            _ => Err(self.problem(
                "it is not UTF-8 text; convert the input, as with `iconv -f UTF-16 -t UTF-8`",
            )),
        }
    }

    /// Says whether a line break ended it.
    async fn read_line(&mut self) -> Result<bool, AdminError> {
        self.line.clear();
        loop {
            let available = self.input.fill_buf().await?;
            let Some(&first) = available.first() else { return Ok(false) };
            if std::mem::take(&mut self.after_cr) && first == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = available.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let taken = end.unwrap_or(available.len());
            self.line.extend_from_slice(&available[..taken]);
            self.after_cr = available.get(taken) == Some(&b'\r');
            self.input.consume(taken + usize::from(end.is_some()));
            if self.line.len() > self.max_bytes {
                return Err(self.problem(&format!("it is over {} MiB long", self.max_bytes >> 20)));
            }
            if end.is_some() {
                return Ok(true);
            }
        }
    }

    fn problem(&self, problem: &str) -> AdminError {
        AdminError::Line { number: self.number, problem: problem.into() }
    }
}
