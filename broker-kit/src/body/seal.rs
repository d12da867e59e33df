//! The publisher's side: compressing a body, and leaving a large one in the store.

use std::sync::Arc;

use amqp_engine::{Body, Error, Publish};
use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use super::encoding::{self, Encoding};
use super::{Bodies, Compression, INLINE_BYTES};

const SEALING: &str = "compressing or storing the body";

/// What errors call the claim check's store.
#[cfg(any(feature = "claim-check", feature = "postgres"))]
pub(super) const STORE: &str = "the claim-check store";

pub(crate) struct Sealer {
    bodies: Arc<Bodies>,
    compression: Option<Compression>,
    /// No smaller body is touched.
    min_size: usize,
}

/// What travels in place of a body and its `content_encoding`.
pub(crate) struct Sealed {
    body: Bytes,
    encoding: Vec<u8>,
}

impl Sealer {
    pub(crate) fn new(bodies: Arc<Bodies>, compression: Option<Compression>) -> Self {
        let min_size = compression.map_or(usize::MAX, |compression| compression.min_size);
        #[cfg(feature = "claim-check")]
        let min_size = bodies.claim_check.iter().map(|it| it.threshold).fold(min_size, usize::min);
        Self { bodies, compression, min_size }
    }

    #[inline]
    pub(crate) fn may_seal(&self, publish: &Publish<'_>) -> bool {
        publish.body.len() >= self.min_size
    }

    /// Whether a transient `error` comes from sealing, and so says nothing of the broker.
    #[cfg(feature = "postgres")]
    pub(crate) fn is_cause_of(error: &Error) -> bool {
        match error {
            Error::Timeout(what) => *what == SEALING,
            Error::Unreachable { address, .. } => **address == *STORE,
            _ => false,
        }
    }

    /// `None` if the body is to travel as it is.
    pub(crate) async fn seal_by(
        &self,
        deadline: Instant,
        publish: &Publish<'_>,
    ) -> Result<Option<Sealed>, Error> {
        if !self.may_seal(publish) || Encoding::of(&publish.properties).is_reference {
            return Ok(None);
        }
        let sealed = timeout_at(deadline, self.seal(publish)).await;
        sealed.unwrap_or(Err(Error::Timeout(SEALING)))
    }

    async fn seal(&self, publish: &Publish<'_>) -> Result<Option<Sealed>, Error> {
        // It would pass the broker, and then be refused by every worker with these settings.
        let (size, limit) = (publish.body.len(), self.bodies.max_inflated_size);
        if size > limit {
            return Err(Error::BodyTooLarge { size, limit });
        }

        let compressed = self.compress(publish).await?;
        #[cfg(feature = "claim-check")]
        if let Some(store) = &self.bodies.claim_check {
            let so_far = Sealed::apply(compressed.as_ref(), publish);
            // A worker must see a pack's body to know how many messages it has been given.
            if so_far.body.len() > store.threshold && !crate::pack::is_pack(&so_far.properties) {
                let encoding =
                    encoding::wrap(encoding::CLAIM_CHECK, so_far.properties.content_encoding);
                let body = store.deposit(so_far.body.to_bytes()).await?;
                return Ok(Some(Sealed { body, encoding }));
            }
        }
        Ok(compressed)
    }

    async fn compress(&self, publish: &Publish<'_>) -> Result<Option<Sealed>, Error> {
        let (size, inner) = (publish.body.len(), publish.properties.content_encoding);
        let is_compressed = Encoding::of(&publish.properties).codec.is_some();
        let Some(Compression { codec, .. }) =
            self.compression.filter(|compression| size >= compression.min_size && !is_compressed)
        else {
            return Ok(None);
        };
        let compressed = if size <= INLINE_BYTES {
            codec.compress(&publish.body)
        } else {
            let body = publish.body.to_bytes();
            self.bodies.off_runtime(move || codec.compress(&body)).await
        };
        let mut body = compressed.map_err(|cause| Error::InvalidMessage(Arc::new(cause)))?;
        // The limit on bytes in flight counts its length, not what was reserved for it.
        body.shrink_to_fit();
        let encoding = encoding::wrap(codec.name(), inner);
        Ok((body.len() < size).then(|| Sealed { body: body.into(), encoding }))
    }
}

impl Sealed {
    /// `publish` with the sealed body, if there is one.
    pub(crate) fn apply<'a>(sealed: Option<&'a Self>, publish: &Publish<'a>) -> Publish<'a> {
        let mut publish = publish.clone();
        if let Some(Self { body, encoding }) = sealed {
            publish.body = Body::Shared(body.clone());
            publish.properties.content_encoding = Some(encoding.into());
        }
        publish
    }
}
