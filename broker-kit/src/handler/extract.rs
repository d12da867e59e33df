//! A handler's arguments.

use std::ops::{Deref, DerefMut};

use serde::de::DeserializeOwned;

use crate::{Bytes, Context, Failure, Message};

/// What a handler can take as an argument. `S` is the worker's [state](crate::WorkerBuilder::state).
///
/// Implement it to decode other formats. A body that does not decode should fail
/// [permanently](Failure::permanent).
pub trait FromMessage<S = ()>: Sized {
    /// Makes the argument. On an error, the handler does not run.
    fn from_message(message: &Message, state: &S) -> Result<Self, Failure>;
}

/// A JSON body, to publish or to take as a handler's argument.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S> FromMessage<S> for Json<T> {
    fn from_message(message: &Message, _: &S) -> Result<Self, Failure> {
        let body = message.body();
        // Some producers on Windows begin with a byte order mark, which RFC 8259 lets us ignore.
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        serde_json::from_slice(text).map(Json).map_err(|cause| undecodable(message, "JSON", cause))
    }
}

impl<T> Deref for Json<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Json<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// A clone of the worker's [state](crate::WorkerBuilder::state), as a handler's argument.
#[derive(Debug, Clone, Copy)]
pub struct State<S>(pub S);

impl<S: Clone> FromMessage<S> for State<S> {
    fn from_message(_: &Message, state: &S) -> Result<Self, Failure> {
        Ok(Self(state.clone()))
    }
}

impl<S> FromMessage<S> for String {
    fn from_message(message: &Message, _: &S) -> Result<Self, Failure> {
        std::str::from_utf8(message.body())
            .map(Into::into)
            .map_err(|cause| undecodable(message, "text", cause))
    }
}

impl<S> FromMessage<S> for Bytes {
    #[inline]
    fn from_message(message: &Message, _: &S) -> Result<Self, Failure> {
        Ok(message.body().clone())
    }
}

impl<S> FromMessage<S> for Vec<u8> {
    fn from_message(message: &Message, _: &S) -> Result<Self, Failure> {
        Ok(message.body().to_vec())
    }
}

impl<S> FromMessage<S> for Message {
    #[inline]
    fn from_message(message: &Message, _: &S) -> Result<Self, Failure> {
        Ok(message.clone())
    }
}

impl<S> FromMessage<S> for Context {
    #[inline]
    fn from_message(message: &Message, _: &S) -> Result<Self, Failure> {
        Ok(Self(message.clone()))
    }
}

fn undecodable(
    message: &Message,
    format: &str,
    cause: impl std::error::Error + Send + Sync + 'static,
) -> Failure {
    let what = match message.properties().content_encoding {
        // Most likely a compression that this build cannot undo.
        Some(encoding) => {
            format!("cannot decode the body, whose encoding is {encoding}, as {format}")
        }
        None => format!("cannot decode the body as {format}"),
    };
    Failure::permanent(anyhow::Error::new(cause).context(what))
}
