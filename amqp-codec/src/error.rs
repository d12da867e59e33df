//! Why bytes could not be read, or a value could not be sent.

use crate::MAX_NESTING;

/// The input is not valid AMQP 0-9-1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// A field runs past the end of the frame or table that holds it.
    #[error("a field runs past the end of its frame or table")]
    Truncated,
    /// Bytes follow the last field of a frame.
    #[error("bytes follow the last field of a frame")]
    TrailingBytes,
    /// A frame announces more than the decoder's limit.
    #[error("a frame announces {size} bytes, over the limit of {limit}")]
    FrameTooLarge {
        /// The announced payload size.
        size: u32,
        /// The largest payload accepted.
        limit: u32,
    },
    /// The first byte of a frame names no frame type.
    #[error("unknown frame type {0}")]
    UnknownFrameType(u8),
    /// A frame does not end in `0xCE`.
    #[error("a frame ends in {0:#04x} instead of 0xce")]
    BadFrameEnd(u8),
    /// No method has these ids.
    #[error("unknown method {class}.{method}")]
    UnknownMethod {
        /// The class id.
        class: u16,
        /// The method id.
        method: u16,
    },
    /// A content header belongs to a class other than `basic`.
    #[error("a content header of class {0}, which carries no content")]
    UnknownContentClass(u16),
    /// A table or array holds a type that RabbitMQ does not know.
    #[error("unknown field type {0:#04x}")]
    UnknownFieldType(u8),
    /// A table is well formed, but could not be sent on.
    #[error(transparent)]
    Unsendable(#[from] TableFault),
}

impl<I> nom::error::ParseError<I> for DecodeError {
    // The only nom parsers in use are fixed-size numbers and `take`, which fail in one way.
    fn from_error_kind(_: I, _: nom::error::ErrorKind) -> Self {
        Self::Truncated
    }

    fn append(_: I, _: nom::error::ErrorKind, other: Self) -> Self {
        other
    }
}

/// The value cannot be sent. Nothing was written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EncodeError {
    /// A string is longer than its length prefix can say.
    #[error("{field} is {len} bytes long, over the limit of {limit}")]
    TooLong {
        /// The field's name in the protocol.
        field: &'static str,
        /// Its length in bytes.
        len: usize,
        /// The most that the field holds.
        limit: u32,
    },
    /// A table holds something that the broker would close the connection for.
    #[error("{field}: {fault}")]
    Table {
        /// The field's name in the protocol.
        field: &'static str,
        /// What is wrong in it.
        fault: TableFault,
    },
    /// A method, or a message's properties and headers, do not fit one frame.
    #[error("arguments or headers take {size} bytes, over the {limit} that fit one frame")]
    FrameTooLarge {
        /// The payload's size.
        size: usize,
        /// The largest payload that fits.
        limit: usize,
    },
}

/// What makes a [`Table`](crate::Table) or [`Array`](crate::Array) impossible to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TableFault {
    /// A key is over 255 bytes.
    #[error("a key is longer than 255 bytes")]
    KeyTooLong,
    /// A value is 4 GiB or more.
    #[error("a value is 4 GiB or longer")]
    ValueTooLong,
    /// A float is NaN or infinite, which RabbitMQ cannot parse.
    #[error("a number is NaN or infinite")]
    NotFinite,
    /// Tables and arrays nest deeper than [`MAX_NESTING`].
    #[error("tables and arrays nest more than {MAX_NESTING} levels deep")]
    TooDeep,
    /// A nested table or array, taken from elsewhere, cannot be read.
    #[error("a nested table or array is malformed")]
    Malformed,
}
