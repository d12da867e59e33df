//! The values in a table or array, with the type tags of RabbitMQ's errata.

use nom::number::complete::{be_f32, be_f64, be_i8, be_i16, be_i32, be_i64};

use crate::table::Storage;
use crate::wire::{Field, parse};
use crate::{Array, ArrayRef, DecodeError, LongStr, Table, TableFault, TableRef};

/// One value of a [`Table`] or [`Array`]. It can express no type that RabbitMQ rejects.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value<'a> {
    /// Tag `t`.
    Bool(bool),
    /// Tag `b`.
    I8(i8),
    /// Tag `B`.
    U8(u8),
    /// Tag `s`.
    I16(i16),
    /// Tag `u`.
    U16(u16),
    /// Tag `I`.
    I32(i32),
    /// Tag `i`.
    U32(u32),
    /// Tag `l`; `L` is read as this too.
    I64(i64),
    /// Tag `f`. Only finite numbers can be sent.
    F32(f32),
    /// Tag `d`. Only finite numbers can be sent.
    F64(f64),
    /// Tag `D`.
    Decimal(Decimal),
    /// Tag `S`.
    String(LongStr<'a>),
    /// Tag `x`.
    Bytes(&'a [u8]),
    /// Tag `T`: seconds since 1970.
    Timestamp(u64),
    /// Tag `F`.
    Table(TableRef<'a>),
    /// Tag `A`.
    Array(ArrayRef<'a>),
    /// Tag `V`.
    Void,
}

/// The number `value` / 10^`scale`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decimal {
    /// Digits after the point.
    pub scale: u8,
    /// All the digits.
    pub value: i32,
}

impl<'a> Value<'a> {
    /// The number, if this is an integer of any width.
    pub fn as_i64(self) -> Option<i64> {
        match self {
            Self::I8(n) => Some(n.into()),
            Self::U8(n) => Some(n.into()),
            Self::I16(n) => Some(n.into()),
            Self::U16(n) => Some(n.into()),
            Self::I32(n) => Some(n.into()),
            Self::U32(n) => Some(n.into()),
            Self::I64(n) => Some(n),
            _ => None,
        }
    }

    /// The truth value, if this is one.
    pub fn as_bool(self) -> Option<bool> {
        match self {
            Self::Bool(truth) => Some(truth),
            _ => None,
        }
    }

    /// The bytes of a string or a byte array (a stream queue turns one into the other).
    pub fn as_bytes(self) -> Option<&'a [u8]> {
        match self {
            Self::String(string) => Some(string.as_bytes()),
            Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The text of a string or a byte array, if it is UTF-8.
    pub fn as_str(self) -> Option<&'a str> {
        std::str::from_utf8(self.as_bytes()?).ok()
    }

    /// The table, if this is one.
    pub fn as_table(self) -> Option<TableRef<'a>> {
        match self {
            Self::Table(table) => Some(table),
            _ => None,
        }
    }

    /// The array, if this is one.
    pub fn as_array(self) -> Option<ArrayRef<'a>> {
        match self {
            Self::Array(array) => Some(array),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn read(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Ok(match u8::read(input)? {
            b't' => Self::Bool(u8::read(input)? != 0),
            b'b' => Self::I8(parse(input, be_i8)?),
            b'B' => Self::U8(Field::read(input)?),
            b's' => Self::I16(parse(input, be_i16)?),
            b'u' => Self::U16(Field::read(input)?),
            b'I' => Self::I32(parse(input, be_i32)?),
            b'i' => Self::U32(Field::read(input)?),
            b'l' | b'L' => Self::I64(parse(input, be_i64)?),
            b'f' => Self::F32(parse(input, be_f32)?),
            b'd' => Self::F64(parse(input, be_f64)?),
            b'D' => {
                Self::Decimal(Decimal { scale: Field::read(input)?, value: parse(input, be_i32)? })
            }
            b'S' => Self::String(Field::read(input)?),
            b'x' => Self::Bytes(LongStr::read(input)?.as_bytes()),
            b'T' => Self::Timestamp(Field::read(input)?),
            b'F' => Self::Table(Field::read(input)?),
            b'A' => Self::Array(ArrayRef::unchecked(LongStr::read(input)?.as_bytes())),
            b'V' => Self::Void,
            tag => return Err(DecodeError::UnknownFieldType(tag)),
        })
    }

    /// Appends a value that has passed [`check`](Self::check).
    #[inline]
    pub(crate) fn write(self, out: &mut Storage) {
        let mut put = |tag: u8, head: &[u8], rest: &[u8]| {
            out.push(tag);
            out.extend_from_slice(head);
            out.extend_from_slice(rest);
        };
        let len = |bytes: &[u8]| (bytes.len() as u32).to_be_bytes();
        match self {
            Self::Bool(truth) => put(b't', &[truth.into()], &[]),
            Self::I8(n) => put(b'b', &n.to_be_bytes(), &[]),
            Self::U8(n) => put(b'B', &[n], &[]),
            Self::I16(n) => put(b's', &n.to_be_bytes(), &[]),
            Self::U16(n) => put(b'u', &n.to_be_bytes(), &[]),
            Self::I32(n) => put(b'I', &n.to_be_bytes(), &[]),
            Self::U32(n) => put(b'i', &n.to_be_bytes(), &[]),
            Self::I64(n) => put(b'l', &n.to_be_bytes(), &[]),
            Self::F32(n) => put(b'f', &n.to_be_bytes(), &[]),
            Self::F64(n) => put(b'd', &n.to_be_bytes(), &[]),
            Self::Decimal(n) => put(b'D', &[n.scale], &n.value.to_be_bytes()),
            Self::String(string) => put(b'S', &len(string.as_bytes()), string.as_bytes()),
            Self::Bytes(bytes) => put(b'x', &len(bytes), bytes),
            Self::Timestamp(seconds) => put(b'T', &seconds.to_be_bytes(), &[]),
            Self::Table(table) => put(b'F', &len(table.as_bytes()), table.as_bytes()),
            Self::Array(array) => put(b'A', &len(array.as_bytes()), array.as_bytes()),
            Self::Void => put(b'V', &[], &[]),
        }
    }

    /// Whether RabbitMQ can parse this value, with `levels` more levels of nesting allowed.
    pub(crate) fn check(self, levels: usize) -> Result<(), DecodeError> {
        let fits = |bytes: &[u8]| match u32::try_from(bytes.len()) {
            Ok(_) => Ok(()),
            Err(_) => Err(DecodeError::from(TableFault::ValueTooLong)),
        };
        let descend = |bytes: &[u8], fault: Option<TableFault>| {
            fits(bytes)?;
            let levels = fault.map_or(levels.checked_sub(1).ok_or(TableFault::TooDeep), Err);
            levels.map_err(DecodeError::from)
        };
        match self {
            Self::F32(n) if !n.is_finite() => Err(TableFault::NotFinite.into()),
            Self::F64(n) if !n.is_finite() => Err(TableFault::NotFinite.into()),
            Self::String(string) => fits(string.as_bytes()),
            Self::Bytes(bytes) => fits(bytes),
            Self::Table(table) => {
                let levels = descend(table.as_bytes(), table.fault())?;
                table.iter().try_for_each(|entry| entry?.1.check(levels))
            }
            Self::Array(array) => {
                let levels = descend(array.as_bytes(), array.fault())?;
                array.iter().try_for_each(|item| item?.check(levels))
            }
            _ => Ok(()),
        }
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident,)*) => {$(
        impl<'a> From<$source> for Value<'a> {
            #[inline]
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from! {
    bool => Bool,
    i8 => I8,
    u8 => U8,
    i16 => I16,
    u16 => U16,
    i32 => I32,
    u32 => U32,
    i64 => I64,
    f32 => F32,
    f64 => F64,
    Decimal => Decimal,
    &'a str => String,
    &'a String => String,
    LongStr<'a> => String,
    &'a [u8] => Bytes,
    TableRef<'a> => Table,
    &'a Table => Table,
    ArrayRef<'a> => Array,
    &'a Array => Array,
}

impl<'a> From<crate::ShortStr<'a>> for Value<'a> {
    fn from(string: crate::ShortStr<'a>) -> Self {
        Self::String(string.as_bytes().into())
    }
}
