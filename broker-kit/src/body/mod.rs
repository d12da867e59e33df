//! Bodies that do not travel as they are: compressed, or left in a store.
//!
//! `content_encoding` lists what was done to a body, outermost first, as Spring AMQP writes it:
//! `claim-check, gzip, UTF-8`. A publisher [seals](Sealer) a body, and a worker
//! [opens](Bodies::open) it for each run of the handler. The delivery itself never changes, so a
//! retry or DLQ copy is as small as the original.

#[cfg(feature = "claim-check")]
mod claim_check;
mod codec;
mod encoding;
mod seal;

use std::io;
use std::num::NonZero;
use std::sync::Arc;

use amqp_engine::{Message, Properties};
use bytes::{Bytes, BytesMut};
use tokio::sync::Semaphore;

#[cfg(feature = "claim-check")]
pub use self::claim_check::ClaimCheck;
pub(crate) use self::codec::Codec;
pub use self::codec::Compression;
use self::encoding::Encoding;
pub(crate) use self::seal::{Sealed, Sealer};
use crate::{BoxError, Failure, Unpacker};

/// This much is compressed or inflated on the runtime's own thread, in about a millisecond at worst.
const INLINE_BYTES: usize = 32 << 10;

/// A broker's rules for bodies, which its publishers and workers share.
#[derive(Debug)]
pub(crate) struct Bodies {
    pub(crate) max_inflated_size: usize,
    #[cfg(feature = "claim-check")]
    pub(crate) claim_check: Option<ClaimCheck>,
    /// One for each core. More would be no faster, and each may be inflating a bomb up to the cap.
    threads: Arc<Semaphore>,
}

impl Bodies {
    /// Whether [`open`](Self::open) has anything to do.
    #[inline]
    pub(crate) fn is_sealed(message: &Message) -> bool {
        message.has_content_encoding() && Encoding::of(&message.properties()).is_sealed()
    }

    /// Whether `message` is a batch that was compressed whole, as Spring AMQP can do.
    #[inline]
    pub(crate) fn is_compressed_pack(message: &Message) -> bool {
        message.has_content_encoding()
            && matches!(
                Encoding::of(&message.properties()),
                Encoding { is_reference: false, codec: Some(_), .. }
            )
            && Unpacker::is_pack(message)
    }

    /// The message as it was before it was sealed.
    pub(crate) async fn open(&self, message: &Message) -> Result<Message, BodyError> {
        let properties = message.properties();
        let encoding = Encoding::of(&properties);
        let mut body = match encoding.is_reference {
            true => self.claim(message.body()).await?,
            false => message.body().clone(),
        };
        let content_encoding = match encoding.codec {
            // Left to the handler, which can tell by `content_encoding`.
            Some(codec) if !codec.is_built() && !Unpacker::is_pack(message) => encoding.stored,
            Some(codec) => {
                body = self.inflate(codec, body).await?;
                encoding.inflated
            }
            None => encoding.stored,
        };
        let properties = Properties { content_encoding, ..properties };
        message.with_content(&properties, body, &mut BytesMut::new()).map_err(BodyError::Headers)
    }

    async fn inflate(&self, codec: Codec, body: Bytes) -> Result<Bytes, BodyError> {
        let limit = self.max_inflated_size;
        let corrupt = |cause| BodyError::Corrupt { codec, cause };
        // Only trying shows whether a small body stays small.
        if body.len() <= INLINE_BYTES
            && let Some(small) = codec.inflate(&body, limit.min(INLINE_BYTES)).map_err(corrupt)?
        {
            return Ok(small.into());
        }
        let inflated = self.off_runtime(move || codec.inflate(&body, limit)).await;
        inflated.map_err(corrupt)?.map(Bytes::from).ok_or(BodyError::TooLarge { limit })
    }

    async fn off_runtime<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        // The thread holds it, since the work goes on if this future is dropped.
        let permit = self.threads.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        })
        .await?
    }

    #[cfg_attr(not(feature = "claim-check"), allow(unused_variables))]
    async fn claim(&self, reference: &[u8]) -> Result<Bytes, BodyError> {
        #[cfg(feature = "claim-check")]
        if let Some(store) = &self.claim_check {
            return store.claim(reference, self.max_inflated_size).await;
        }
        Err(BodyError::NoStore)
    }
}

impl Default for Bodies {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            max_inflated_size: 64 << 20,
            #[cfg(feature = "claim-check")]
            claim_check: None,
            threads: Arc::new(Semaphore::new(cores)),
        }
    }
}

/// Why a received body cannot be given to a handler.
#[derive(Debug, thiserror::Error)]
#[cfg_attr(not(feature = "claim-check"), allow(dead_code))]
pub(crate) enum BodyError {
    #[error("the body would take over {limit} bytes, the max_inflated_size")]
    TooLarge { limit: usize },
    #[error("cannot inflate the body as {codec}: {cause}")]
    Corrupt { codec: Codec, cause: io::Error },
    #[error("the message's headers cannot be read: {0}")]
    Headers(amqp_engine::Error),
    #[error("the body is a claim check, and this service has no store set to claim it from")]
    NoStore,
    #[error("the claim check is not the name of an object in the store")]
    BadReference,
    #[error("the claim-check store has no object {0}")]
    Missing(String),
    #[error("cannot read the claim-check store: {0}")]
    Store(BoxError),
}

impl BodyError {
    pub(crate) fn into_failure(self) -> Failure {
        match self {
            Self::Store(_) => Failure::transient(self),
            _ => Failure::permanent(self),
        }
    }
}
