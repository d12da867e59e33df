//! Strings as the wire has them: bytes, which are usually UTF-8 but need not be.

use std::borrow::Cow;
use std::fmt;

macro_rules! wire_string {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// `Display` and `Debug` escape control characters, so another party's text is safe to log.
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name<'a>(&'a [u8]);

        impl<'a> $name<'a> {
            /// The bytes, unchanged.
            #[inline]
            pub fn as_bytes(self) -> &'a [u8] {
                self.0
            }

            /// The text, if the bytes are UTF-8.
            #[inline]
            pub fn to_str(self) -> Option<&'a str> {
                std::str::from_utf8(self.0).ok()
            }

            /// The text, with U+FFFD for whatever is not UTF-8.
            pub fn to_string_lossy(self) -> Cow<'a, str> {
                String::from_utf8_lossy(self.0)
            }

            /// The length in bytes.
            #[inline]
            pub fn len(self) -> usize {
                self.0.len()
            }

            /// Whether there are no bytes.
            #[inline]
            pub fn is_empty(self) -> bool {
                self.0.is_empty()
            }
        }

        impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for $name<'a> {
            #[inline]
            fn from(bytes: &'a T) -> Self {
                Self(bytes.as_ref())
            }
        }

        impl<T: AsRef<[u8]> + ?Sized> PartialEq<&T> for $name<'_> {
            #[inline]
            fn eq(&self, other: &&T) -> bool {
                self.0 == other.as_ref()
            }
        }

        impl fmt::Display for $name<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write_escaped(self.0, f)
            }
        }

        impl fmt::Debug for $name<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "\"{self}\"")
            }
        }
    };
}

wire_string! {
    /// A name, routing key or property. Encoding fails if it is over 255 bytes.
    ShortStr
}

wire_string! {
    /// A string with a 32-bit length.
    LongStr
}

/// A password or token, which `Debug` leaves out.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Secret<'a>(&'a [u8]);

impl<'a> Secret<'a> {
    /// Marks the bytes as secret.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// The bytes.
    pub fn expose(self) -> &'a [u8] {
        self.0
    }
}

impl fmt::Debug for Secret<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

fn write_escaped(bytes: &[u8], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character.is_control() {
                true => write!(f, "{}", character.escape_default())?,
                false => write!(f, "{character}")?,
            }
        }
        write!(f, "{}", chunk.invalid().escape_ascii())?;
    }
    Ok(())
}
