//! AMQP 0-9-1, as RabbitMQ speaks it: bytes to frames and back, with no I/O and no state.
//!
//! Decoding borrows from the input and allocates nothing; header tables are read on demand.
//! Encoding appends to the caller's buffer, and leaves it as it was if the frame cannot be sent.
//!
//! ```
//! use amqp_codec::{Frame, FrameMax, Method, Payload, method::BasicAck};
//!
//! let ack = Method::from(BasicAck { delivery_tag: 7, multiple: true });
//! let frame = Frame { channel: 1, payload: Payload::Method(ack) };
//!
//! let mut wire = bytes::BytesMut::new();
//! frame.encode(FrameMax::DEFAULT, &mut wire)?;
//! assert_eq!(Frame::decode(&wire, 1 << 20)?, Some((frame, wire.len())));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Limits
//!
//! | what | limit |
//! |---|---|
//! | a name, routing key, string property or table key | 255 bytes |
//! | an outgoing frame | the [`FrameMax`] given to the encoder |
//! | an incoming frame | the limit given to the decoder, checked on the frame's first seven bytes |
//! | tables and arrays inside one another | [`MAX_NESTING`] levels when built or validated; reading on demand does not recurse |

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations, missing_docs, unnameable_types, unreachable_pub)]

mod error;
mod frame;
pub mod method;
mod properties;
mod reply_code;
mod string;
mod table;
mod value;
mod wire;

pub use error::{DecodeError, EncodeError, TableFault};
pub use frame::{
    FRAME_END, Frame, FrameHead, FrameKind, FrameMax, PROTOCOL_HEADER, Payload, encode_body,
};
pub use method::Method;
pub use properties::{ContentHeader, DeliveryMode, Properties};
pub use reply_code::ReplyCode;
pub use string::{LongStr, Secret, ShortStr};
pub use table::{Array, ArrayRef, Entries, Items, MAX_NESTING, Table, TableRef};
pub use value::{Decimal, Value};
