//! Tables and arrays. Both are kept as their wire bytes: sending one is a copy, reading one is
//! done on demand, and an entry that passes through keeps its exact type.

use std::fmt;

use smallvec::SmallVec;

use crate::wire::Field;
use crate::{DecodeError, ShortStr, TableFault, Value};

/// How many levels of tables and arrays may stand inside a table.
pub const MAX_NESTING: usize = 32;

/// A header or two need no allocation.
pub(crate) type Storage = SmallVec<[u8; 64]>;

/// Message headers or method arguments, owned.
///
/// Building never fails. If something that cannot be sent goes in (a key over 255 bytes, NaN),
/// the table remembers it, and the call that tries to send the table gets the error.
///
/// ```
/// use amqp_codec::{Table, Value};
///
/// let headers = Table::new().with("region", "eu").with("attempt", 3);
/// assert_eq!(headers.get("attempt").and_then(Value::as_i64), Some(3));
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Table {
    bytes: Storage,
    fault: Option<TableFault>,
}

impl Table {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The table with `key` set to `value`.
    #[must_use]
    pub fn with<'a>(mut self, key: impl Into<ShortStr<'a>>, value: impl Into<Value<'a>>) -> Self {
        self.insert(key, value);
        self
    }

    /// Sets `key` to `value`, in place of any earlier value. To add many entries, use `extend`.
    pub fn insert<'a>(&mut self, key: impl Into<ShortStr<'a>>, value: impl Into<Value<'a>>) {
        let key = key.into();
        self.remove(key);
        self.append(key, value.into());
    }

    /// Removes `key`, if it is there.
    pub fn remove<'a>(&mut self, key: impl Into<ShortStr<'a>>) {
        let key = key.into();
        self.retain(|other| other != key);
    }

    /// Keeps the entries whose key passes `keep`, byte for byte.
    pub fn retain(&mut self, mut keep: impl FnMut(ShortStr<'_>) -> bool) {
        let (mut start, mut kept) = (0, 0);
        while start < self.bytes.len() {
            let mut rest = &self.bytes[start..];
            let Ok((key, _)) = read_entry(&mut rest) else {
                self.fault = Some(TableFault::Malformed);
                break;
            };
            let end = self.bytes.len() - rest.len();
            if keep(key) {
                if kept != start {
                    self.bytes.copy_within(start..end, kept);
                }
                kept += end - start;
            }
            start = end;
        }
        self.bytes.truncate(kept);
    }

    /// The value of `key`.
    pub fn get<'k>(&self, key: impl Into<ShortStr<'k>>) -> Option<Value<'_>> {
        self.view().get(key)
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.view().is_empty()
    }

    /// The table, borrowed.
    #[inline]
    pub fn view(&self) -> TableRef<'_> {
        TableRef { bytes: &self.bytes, fault: self.fault }
    }

    fn append(&mut self, key: ShortStr<'_>, value: Value<'_>) {
        let len = u8::try_from(key.len()).map_err(|_| TableFault::KeyTooLong);
        match check_member(value).and(len) {
            Ok(len) => {
                self.bytes.push(len);
                self.bytes.extend_from_slice(key.as_bytes());
                value.write(&mut self.bytes);
            }
            Err(fault) => self.fault = self.fault.or(Some(fault)),
        }
    }
}

/// Appends without looking for earlier entries of the same keys.
impl<'a, K: Into<ShortStr<'a>>, V: Into<Value<'a>>> Extend<(K, V)> for Table {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        for (key, value) in entries {
            self.append(key.into(), value.into());
        }
    }
}

impl<'a, K: Into<ShortStr<'a>>, V: Into<Value<'a>>> FromIterator<(K, V)> for Table {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut table = Self::new();
        table.extend(entries);
        table
    }
}

/// A list of values, owned. Like a [`Table`], it remembers a value that cannot be sent.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Array {
    bytes: Storage,
    fault: Option<TableFault>,
}

impl Array {
    /// An empty array.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `value` at the end.
    pub fn push<'a>(&mut self, value: impl Into<Value<'a>>) {
        let value = value.into();
        match check_member(value) {
            Ok(()) => value.write(&mut self.bytes),
            Err(fault) => self.fault = self.fault.or(Some(fault)),
        }
    }

    /// The array, borrowed.
    pub fn view(&self) -> ArrayRef<'_> {
        ArrayRef { bytes: &self.bytes, fault: self.fault }
    }
}

impl<'a, V: Into<Value<'a>>> FromIterator<V> for Array {
    fn from_iter<I: IntoIterator<Item = V>>(values: I) -> Self {
        let mut array = Self::new();
        values.into_iter().for_each(|value| array.push(value));
        array
    }
}

/// What the borrowed forms of [`Table`] and [`Array`] have in common.
macro_rules! view {
    ($(#[$doc:meta])* $view:ident of $owned:ident, $iterator:ident yields $item:ty, by $read:path) => {
        $(#[$doc])*
        ///
        /// Two are equal if their bytes are, so order and integer widths count.
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        pub struct $view<'a> {
            bytes: &'a [u8],
            fault: Option<TableFault>,
        }

        impl<'a> $view<'a> {
            /// The contents in wire order. Bytes that cannot be read end it with an error.
            #[inline]
            pub fn iter(self) -> $iterator<'a> {
                $iterator(self.bytes)
            }

            /// Whether nothing was put in.
            #[inline]
            pub fn is_empty(self) -> bool {
                self.bytes.is_empty() && self.fault.is_none()
            }

            /// The wire bytes, without their length prefix.
            #[inline]
            pub fn as_bytes(self) -> &'a [u8] {
                self.bytes
            }

            /// What went in that cannot be sent, if anything did.
            #[inline]
            pub fn fault(self) -> Option<TableFault> {
                self.fault
            }

            #[inline]
            pub(crate) fn unchecked(bytes: &'a [u8]) -> Self {
                Self { bytes, fault: None }
            }
        }

        impl<'a> From<&'a $owned> for $view<'a> {
            #[inline]
            fn from(owned: &'a $owned) -> Self {
                owned.view()
            }
        }

        impl From<$view<'_>> for $owned {
            fn from(view: $view<'_>) -> Self {
                Self { bytes: Storage::from_slice(view.bytes), fault: view.fault }
            }
        }

        impl fmt::Debug for $owned {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.view().fmt(f)
            }
        }

        impl fmt::Debug for $view<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                // Printing recurses, so the depth is checked first.
                match Value::from(*self).check(MAX_NESTING + 1) {
                    Ok(()) => f.debug_list().entries(self.iter().flatten()).finish(),
                    Err(error) => write!(f, "<{} bytes: {error}>", self.bytes.len()),
                }
            }
        }

        #[doc = concat!("Reads a [`", stringify!($view), "`] from first to last.")]
        #[derive(Debug, Clone)]
        pub struct $iterator<'a>(&'a [u8]);

        impl<'a> Iterator for $iterator<'a> {
            type Item = Result<$item, DecodeError>;

            #[inline]
            fn next(&mut self) -> Option<Self::Item> {
                if self.0.is_empty() {
                    return None;
                }
                Some($read(&mut self.0).inspect_err(|_| self.0 = &[]))
            }
        }
    };
}

view! {
    /// A borrowed [`Table`].
    TableRef of Table, Entries yields (ShortStr<'a>, Value<'a>), by read_entry
}

view! {
    /// A borrowed [`Array`].
    ArrayRef of Array, Items yields Value<'a>, by Value::read
}

impl<'a> TableRef<'a> {
    /// Reads entries (without a length prefix) that did not come from a broker, and checks to
    /// the last level that a broker could parse them.
    pub fn validate(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let table = Self::unchecked(bytes);
        Value::Table(table).check(MAX_NESTING + 1).map(|()| table)
    }

    /// Like [`validate`](Self::validate), past [`MAX_NESTING`] too, which RabbitMQ does not share.
    /// It is for passing on what another publisher wrote.
    pub fn validate_at_any_depth(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let table = Self::unchecked(bytes);
        let mut nested = vec![Value::Table(table)];
        while let Some(outer) = nested.pop() {
            let entries = outer.as_table().unwrap_or_default().iter().map(|entry| Ok(entry?.1));
            for member in entries.chain(outer.as_array().unwrap_or_default().iter()) {
                match member? {
                    inner @ (Value::Table(_) | Value::Array(_)) => nested.push(inner),
                    plain => plain.check(0)?,
                }
            }
        }
        Ok(table)
    }

    /// The first value of `key` among the entries that can be read.
    #[inline]
    pub fn get<'k>(self, key: impl Into<ShortStr<'k>>) -> Option<Value<'a>> {
        let key = key.into();
        self.iter().flatten().find(|entry| entry.0 == key).map(|entry| entry.1)
    }
}

#[inline]
fn read_entry<'a>(input: &mut &'a [u8]) -> Result<(ShortStr<'a>, Value<'a>), DecodeError> {
    Ok((ShortStr::read(input)?, Value::read(input)?))
}

fn check_member(value: Value<'_>) -> Result<(), TableFault> {
    value.check(MAX_NESTING).map_err(|error| match error {
        DecodeError::Unsendable(fault) => fault,
        _ => TableFault::Malformed,
    })
}
