//! The message that every client sends and expects.

use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use bytes::Bytes;

pub const CONTENT_TYPE: &str = "application/octet-stream";
pub const PERSISTENT: u8 = 2;
pub const ID_SIZE: usize = 32;

/// The size of the large messages in the mixed workload, and of the largest anywhere.
pub const BULK_SIZE: usize = 1 << 20;

pub const HEADERS: [(&str, &str); 10] = [
    ("accept-language", "en-GB"),
    ("causation-id", "7c9e6679-7425-40de-944b-e07fc1f90ae7"),
    ("environment", "production"),
    ("event-type", "orders.order.created"),
    ("region", "eu-west-1"),
    ("schema-version", "3"),
    ("source", "checkout"),
    ("tenant", "tenant-0042"),
    ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
    ("user-agent", "checkout/2.14.0"),
];

/// The one of [`HEADERS`] that handlers read.
pub const READ_HEADER: (&str, &str) = HEADERS[7];

/// What a peer adds to the copy of a failed message, as a retrying service would.
pub const RETRY_HEADERS: [(&str, &str); 6] = [
    ("attempt", "1"),
    ("original-exchange", "bench"),
    ("original-routing-key", "key.000"),
    ("error", FAILURE),
    ("first-failure", "1800000000"),
    ("last-failure", "1800000000"),
];
pub const FAILURE: &str = "the database is busy";
pub const RETRY_KEY: &str = "retry.5s";

/// A body's first bytes are free for a time stamp. The rest is a fixed pattern.
const STAMP_SIZE: usize = 8;

/// The period is prime, so that a frame lost, repeated or moved cannot go unnoticed.
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..BULK_SIZE).map(|at| (at % 251) as u8).collect());

pub fn body(size: usize) -> &'static [u8] {
    &PATTERN[..size]
}

pub fn stamped_body(size: usize, stamp: u64) -> Bytes {
    let mut body = body(size).to_vec();
    body[..STAMP_SIZE].copy_from_slice(&stamp.to_be_bytes());
    body.into()
}

pub fn stamp(body: &[u8]) -> Option<u64> {
    body.first_chunk().copied().map(u64::from_be_bytes)
}

/// Checks a piece of a body that starts `offset` bytes into it.
#[inline]
pub fn check_piece(piece: &[u8], offset: usize) -> Result<()> {
    let skip = STAMP_SIZE.saturating_sub(offset).min(piece.len());
    let expected = PATTERN.get(offset + skip..offset + piece.len());
    ensure!(expected == Some(&piece[skip..]), "a body is damaged");
    Ok(())
}

#[inline]
pub fn check_body(body: &[u8], size: usize) -> Result<()> {
    ensure!(body.len() == size, "a body has {} bytes, not {size}", body.len());
    check_piece(body, 0)
}

/// A message id: unique to the run and the message.
pub struct Id([u8; ID_SIZE]);

impl Id {
    #[inline]
    pub fn new(index: u64) -> Self {
        let mut id = [0; ID_SIZE];
        id[..16].copy_from_slice(&letters(timestamp()));
        id[16..].copy_from_slice(&letters(index));
        Self(id)
    }

    pub fn as_bytes(&self) -> &[u8; ID_SIZE] {
        &self.0
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("ids are ASCII")
    }
}

/// Sixteen letters, one for each four bits.
#[inline]
fn letters(value: u64) -> [u8; 16] {
    const NIBBLES: u64 = 0x0f0f_0f0f_0f0f_0f0f;
    const LETTERS: u64 = u64::from_be_bytes([b'a'; 8]);
    let spread = |half: u64| u128::from((half & NIBBLES) + LETTERS);
    (spread(value >> 4) << 64 | spread(value)).to_le_bytes()
}

/// Seconds since 1970 when the process first asked, so that no client pays for a clock it can avoid.
#[inline]
pub fn timestamp() -> u64 {
    static START: LazyLock<u64> =
        LazyLock::new(|| SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |t| t.as_secs()));
    *START
}
