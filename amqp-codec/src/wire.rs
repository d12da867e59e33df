//! The primitive field types, each with its one way on and off the wire.

use bytes::{BufMut, BytesMut};
use nom::Input;

use crate::{DecodeError, EncodeError, LongStr, ReplyCode, Secret, ShortStr, TableRef};

/// A type that a method or property can hold.
pub(crate) trait Field<'a>: Sized {
    /// Reads one value and moves `input` past it.
    fn read(input: &mut &'a [u8]) -> Result<Self, DecodeError>;

    /// Appends the value; `field` names it in an error.
    fn write(&self, field: &'static str, out: &mut BytesMut) -> Result<(), EncodeError>;
}

/// Runs a nom parser and moves `input` past what it took.
#[inline]
pub(crate) fn parse<'a, T>(
    input: &mut &'a [u8],
    parser: impl FnOnce(&'a [u8]) -> nom::IResult<&'a [u8], T, DecodeError>,
) -> Result<T, DecodeError> {
    match parser(input) {
        Ok((rest, value)) => {
            *input = rest;
            Ok(value)
        }
        Err(nom::Err::Error(error) | nom::Err::Failure(error)) => Err(error),
        Err(nom::Err::Incomplete(_)) => Err(DecodeError::Truncated),
    }
}

/// nom's own `take` and unsigned numbers go through a function that is not inlined across crates,
/// which cost a tenth of the time to decode a delivery.
#[inline]
fn take<'a>(
    count: usize,
) -> impl FnOnce(&'a [u8]) -> nom::IResult<&'a [u8], &'a [u8], DecodeError> {
    move |input| match input.slice_index(count) {
        Ok(end) => Ok(input.take_split(end)),
        Err(needed) => Err(nom::Err::Incomplete(needed)),
    }
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl Field<'_> for $integer {
            #[inline]
            fn read(input: &mut &[u8]) -> Result<Self, DecodeError> {
                let bytes = parse(input, take(size_of::<Self>()))?;
                bytes.try_into().map(Self::from_be_bytes).or(Err(DecodeError::Truncated))
            }

            #[inline]
            fn write(&self, _: &'static str, out: &mut BytesMut) -> Result<(), EncodeError> {
                out.extend_from_slice(&self.to_be_bytes());
                Ok(())
            }
        }
    )*};
}

integer_fields!(u8, u16, u32, u64);

impl Field<'_> for ReplyCode {
    fn read(input: &mut &[u8]) -> Result<Self, DecodeError> {
        u16::read(input).map(Self)
    }

    fn write(&self, field: &'static str, out: &mut BytesMut) -> Result<(), EncodeError> {
        self.0.write(field, out)
    }
}

impl<'a> Field<'a> for ShortStr<'a> {
    #[inline]
    fn read(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let len = u8::read(input)?;
        parse(input, take(len.into())).map(Self::from)
    }

    #[inline]
    fn write(&self, field: &'static str, out: &mut BytesMut) -> Result<(), EncodeError> {
        let len = u8::try_from(self.len()).map_err(|_| too_long(field, self.len(), 255))?;
        out.extend_from_slice(&[len]);
        out.extend_from_slice(self.as_bytes());
        Ok(())
    }
}

impl<'a> Field<'a> for LongStr<'a> {
    #[inline]
    fn read(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let len = u32::read(input)?;
        parse(input, take(len as usize)).map(Self::from)
    }

    #[inline]
    fn write(&self, field: &'static str, out: &mut BytesMut) -> Result<(), EncodeError> {
        out.put_u32(u32::try_from(self.len()).map_err(|_| too_long(field, self.len(), u32::MAX))?);
        out.extend_from_slice(self.as_bytes());
        Ok(())
    }
}

impl<'a> Field<'a> for Secret<'a> {
    fn read(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        LongStr::read(input).map(|bytes| Self::new(bytes.as_bytes()))
    }

    fn write(&self, field: &'static str, out: &mut BytesMut) -> Result<(), EncodeError> {
        LongStr::from(self.expose()).write(field, out)
    }
}

impl<'a> Field<'a> for TableRef<'a> {
    #[inline]
    fn read(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        LongStr::read(input).map(|bytes| Self::unchecked(bytes.as_bytes()))
    }

    #[inline]
    fn write(&self, field: &'static str, out: &mut BytesMut) -> Result<(), EncodeError> {
        match self.fault() {
            Some(fault) => Err(EncodeError::Table { field, fault }),
            None => LongStr::from(self.as_bytes()).write(field, out),
        }
    }
}

fn too_long(field: &'static str, len: usize, limit: u32) -> EncodeError {
    EncodeError::TooLong { field, len, limit }
}
