//! Which messages count as the same.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use crate::{Failure, Message};

/// With a queue's name, this fits an entry of a PostgreSQL index.
const MAX_KEY_BYTES: usize = 1024;

type KeyFunction = dyn Fn(&Message) -> Option<Vec<u8>> + Send + Sync;

#[derive(Clone)]
pub(super) enum Keys {
    MessageId,
    Function(Arc<KeyFunction>),
}

impl Keys {
    pub(super) fn by<K: Into<Vec<u8>>>(
        function: impl Fn(&Message) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        Self::Function(Arc::new(move |message| function(message).map(Into::into)))
    }

    /// A blank key is none: producers that fill in an empty id mean different messages.
    pub(super) fn of<'m>(&self, message: &'m Message) -> Result<Option<Cow<'m, [u8]>>, Failure> {
        let key = match self {
            Self::MessageId => message.id().map(|id| Cow::Borrowed(id.as_bytes())),
            Self::Function(function) => function(message).map(Cow::Owned),
        };
        match key {
            Some(key) if key.len() > MAX_KEY_BYTES => Err(Failure::permanent(format!(
                "the deduplication key has {} bytes, over the limit of {MAX_KEY_BYTES}",
                key.len()
            ))),
            key => Ok(key.filter(|key| !key.trim_ascii().is_empty())),
        }
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::MessageId) { "MessageId" } else { "Function" })
    }
}
