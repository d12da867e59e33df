//! Bodies that wait in an object store while a reference travels.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::path::Path;
use object_store::{GetResultPayload, ObjectStore, ObjectStoreExt};

use super::BodyError;

/// Where large bodies wait. See [`BrokerBuilder::claim_check`](crate::BrokerBuilder::claim_check).
///
/// The kit deletes nothing, since it cannot know which queues, retries and DLQs still hold a
/// reference. Give the prefix an expiry rule in the store.
#[derive(Clone)]
pub struct ClaimCheck {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    pub(super) threshold: usize,
}

impl ClaimCheck {
    /// Keeps bodies in `store`, directly under `prefix`. No message can name any other object.
    pub fn new(store: Arc<dyn ObjectStore>, prefix: impl Into<Path>) -> Self {
        Self { store, prefix: prefix.into(), threshold: 1 << 20 }
    }

    /// Bodies of more bytes than this, after any compression, go to the store. Default: 1 MiB.
    #[must_use]
    pub fn threshold(self, threshold: usize) -> Self {
        Self { threshold, ..self }
    }

    /// Stores `body`, and gives its reference: the object's name, without the prefix.
    pub(super) async fn deposit(&self, body: Bytes) -> Result<Bytes, amqp_engine::Error> {
        // Keyed by the operating system, so that one name says nothing about another.
        let random = RandomState::new();
        let name = format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1));
        match self.store.put(&self.path_of(&name), body.into()).await {
            Ok(_) => Ok(name.into()),
            Err(cause) => Err(amqp_engine::Error::Unreachable {
                address: super::seal::STORE.into(),
                cause: Arc::new(io::Error::other(cause)),
            }),
        }
    }

    pub(super) async fn claim(&self, reference: &[u8], limit: usize) -> Result<Bytes, BodyError> {
        let path = self.path_of(plain_name(reference).ok_or(BodyError::BadReference)?);
        let failed = |cause| match cause {
            object_store::Error::NotFound { .. } => BodyError::Missing(path.to_string()),
            cause => BodyError::Store(cause.into()),
        };
        let object = self.store.get(&path).await.map_err(failed)?;
        let size = usize::try_from(object.meta.size).ok().filter(|size| *size <= limit);
        let size = size.ok_or(BodyError::TooLarge { limit })?;
        // A file is read up to that size, and as a stream would cost a thread switch for each 8 KiB.
        if !matches!(object.payload, GetResultPayload::Stream(_)) {
            return object.bytes().await.map_err(failed);
        }
        let mut body = Vec::with_capacity(size);
        let mut chunks = object.into_stream();
        while let Some(chunk) = chunks.try_next().await.map_err(failed)? {
            if body.len() + chunk.len() > limit {
                return Err(BodyError::TooLarge { limit });
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    fn path_of(&self, name: &str) -> Path {
        self.prefix.clone().join(name)
    }
}

/// Leaves out the store, whose own `Debug` may show its keys.
impl fmt::Debug for ClaimCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClaimCheck")
            .field("prefix", &self.prefix)
            .field("threshold", &self.threshold)
            .finish_non_exhaustive()
    }
}

/// A reference that cannot lead out of the prefix: it has no dot, slash, colon or escape.
fn plain_name(reference: &[u8]) -> Option<&str> {
    let is_plain = (1..=128).contains(&reference.len())
        && reference.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
    std::str::from_utf8(reference).ok().filter(|_| is_plain)
}
