//! The content header: a message's size and properties.

use bytes::BytesMut;

use crate::wire::Field;
use crate::{DecodeError, EncodeError, ShortStr, TableRef, Value};

/// The frame between a message's method and its body.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    /// The sum of the body frames that follow.
    pub body_size: u64,
    /// The message's properties.
    pub properties: Properties<'a>,
}

impl<'a> ContentHeader<'a> {
    /// Where the properties start in the frame's payload.
    pub const PROPERTIES_OFFSET: usize = 12;

    const BASIC_CLASS: u16 = 60;

    /// Reads a header frame's payload.
    #[inline]
    pub fn decode(mut payload: &'a [u8]) -> Result<Self, DecodeError> {
        let class = u16::read(&mut payload)?;
        if class != Self::BASIC_CLASS {
            return Err(DecodeError::UnknownContentClass(class));
        }
        let _weight = u16::read(&mut payload)?;
        Ok(Self { body_size: Field::read(&mut payload)?, properties: Properties::decode(payload)? })
    }

    #[inline]
    pub(crate) fn write(
        body_size: u64,
        properties: &Properties<'_>,
        out: &mut BytesMut,
    ) -> Result<(), EncodeError> {
        let mut fixed = [0; Self::PROPERTIES_OFFSET];
        fixed[..2].copy_from_slice(&Self::BASIC_CLASS.to_be_bytes());
        fixed[4..].copy_from_slice(&body_size.to_be_bytes());
        out.extend_from_slice(&fixed);
        properties.encode(out)
    }
}

/// Whether a classic queue writes the message to disk. Unknown values survive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeliveryMode(pub u8);

impl DeliveryMode {
    /// Lost when the broker restarts.
    pub const TRANSIENT: Self = Self(1);
    /// Kept across a restart, in a durable queue.
    pub const PERSISTENT: Self = Self(2);
}

impl Field<'_> for DeliveryMode {
    #[inline]
    fn read(input: &mut &[u8]) -> Result<Self, DecodeError> {
        u8::read(input).map(Self)
    }

    #[inline]
    fn write(&self, field: &'static str, out: &mut BytesMut) -> Result<(), EncodeError> {
        self.0.write(field, out)
    }
}

macro_rules! properties {
    ($($(#[$doc:meta])* $flag:literal $name:ident: $type:ty,)*) => {
        /// A message's properties, borrowed.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub struct Properties<'a> {
            $($(#[$doc])* pub $name: Option<$type>,)*
        }

        impl<'a> Properties<'a> {
            /// Reads the flags and the properties that they announce.
            ///
            /// Unused flags and trailing bytes are ignored: a broker may pass them on from
            /// another publisher, and they must not cost the reader its connection.
            #[inline]
            pub fn decode(mut input: &'a [u8]) -> Result<Self, DecodeError> {
                let flags = u16::read(&mut input)?;
                Ok(Self {
                    $($name: match flags & $flag {
                        0 => None,
                        _ => Some(Field::read(&mut input)?),
                    },)*
                })
            }

            /// Appends the flags and the properties that are present, or nothing on an error.
            #[inline]
            pub fn encode(&self, out: &mut BytesMut) -> Result<(), EncodeError> {
                let start = out.len();
                let flags: u16 = $(self.$name.map_or(0, |_| $flag))|*;
                out.extend_from_slice(&flags.to_be_bytes());
                $(if let Some(value) = &self.$name {
                    value.write(stringify!($name), out).inspect_err(|_| out.truncate(start))?;
                })*
                Ok(())
            }
        }
    };
}

properties! {
    /// The body's MIME type.
    0x8000 content_type: ShortStr<'a>,
    /// How the body is compressed or encoded.
    0x4000 content_encoding: ShortStr<'a>,
    /// Application headers.
    0x2000 headers: TableRef<'a>,
    /// Persistent or transient.
    0x1000 delivery_mode: DeliveryMode,
    /// Higher goes first, on a queue with priorities.
    0x0800 priority: u8,
    /// Ties a reply or an event to its cause.
    0x0400 correlation_id: ShortStr<'a>,
    /// Where a reply should go.
    0x0200 reply_to: ShortStr<'a>,
    /// Time to live in a queue, as decimal milliseconds.
    0x0100 expiration: ShortStr<'a>,
    /// The message's identity.
    0x0080 message_id: ShortStr<'a>,
    /// Seconds since 1970.
    0x0040 timestamp: u64,
    /// The protocol's `type`: the application's name for this kind of message.
    0x0020 kind: ShortStr<'a>,
    /// The publishing user, which the broker verifies.
    0x0010 user_id: ShortStr<'a>,
    /// The publishing application.
    0x0008 app_id: ShortStr<'a>,
    /// Reserved.
    0x0004 cluster_id: ShortStr<'a>,
}

impl<'a> Properties<'a> {
    /// Whether these encoded properties have a `content_encoding`, by their flags alone.
    #[doc(hidden)] // A shortcut for the engine.
    #[inline]
    pub fn announces_content_encoding(mut encoded: &[u8]) -> bool {
        u16::read(&mut encoded).is_ok_and(|flags| flags & 0x4000 != 0)
    }

    /// The value of one header.
    #[inline]
    pub fn header(&self, key: &str) -> Option<Value<'a>> {
        self.headers?.get(key)
    }
}
