//! The macro that turns the method table into types, a decoder and an encoder.

/// Each row reads `class method "name" Type { fields }`. A field is `name: Type`, a reserved
/// `_: Type`, or one byte of flags `[first second]`.
macro_rules! methods {
    ($($class:literal $id:literal $label:literal $name:ident $(<$a:lifetime>)? { $($fields:tt)* })*) => {
        /// Any method.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
pub enum Method<'a> {
            $(#[doc = concat!("`", $label, "`")] $name($name $(<$a>)?),)*
        }

        impl<'a> Method<'a> {
            /// Reads a method frame's payload.
            #[inline]
            pub fn decode(mut payload: &'a [u8]) -> Result<Self, DecodeError> {
                let input = &mut payload;
                let method = match (u16::read(input)?, u16::read(input)?) {
                    $(($class, $id) => Self::$name($name::read(input)?),)*
                    (class, method) => return Err(DecodeError::UnknownMethod { class, method }),
                };
                if payload.is_empty() { Ok(method) } else { Err(DecodeError::TrailingBytes) }
            }

            /// Appends the method to `out` as a frame, or nothing on an error.
            pub fn encode(&self, channel: u16, max: FrameMax, out: &mut BytesMut) -> Result<(), EncodeError> {
                match self {
                    $(Self::$name(method) => method.encode(channel, max, out),)*
                }
            }

            /// The class and method ids.
            pub fn id(&self) -> MethodId {
                match self {
                    $(Self::$name(_) => $name::ID,)*
                }
            }
        }

        impl MethodId {
            /// The method's name in the protocol, if there is such a method.
            pub fn name(self) -> Option<&'static str> {
                match (self.class, self.method) {
                    $(($class, $id) => Some($label),)*
                    _ => None,
                }
            }
        }

        $(
            impl<'a> From<$name $(<$a>)?> for Method<'a> {
                #[inline]
                fn from(method: $name $(<$a>)?) -> Self {
                    Self::$name(method)
                }
            }

            method!([$class $id $label $name $($a)?] [this input out] [] [] [] $($fields)*);
        )*
    };
}

/// Takes one method's fields one at a time, gathering members, reads and writes.
macro_rules! method {
    ($row:tt [$this:ident $input:ident $out:ident] [$($members:tt)*] [$($reads:tt)*] [$($writes:tt)*]
     _: $type:ty $(, $($rest:tt)*)?) => {
        method!($row [$this $input $out]
            [$($members)*]
            [$($reads)* <$type>::read($input)?;]
            [$($writes)* <$type>::default().write("reserved", $out)?;]
            $($($rest)*)?);
    };
    ($row:tt [$this:ident $input:ident $out:ident] [$($members:tt)*] [$($reads:tt)*] [$($writes:tt)*]
     $field:ident: $type:ty $(, $($rest:tt)*)?) => {
        method!($row [$this $input $out]
            [$($members)* $field: $type,]
            [$($reads)* let $field = Field::read($input)?;]
            [$($writes)* $this.$field.write(stringify!($field), $out)?;]
            $($($rest)*)?);
    };
    ($row:tt [$this:ident $input:ident $out:ident] [$($members:tt)*] [$($reads:tt)*] [$($writes:tt)*]
     [$($flag:ident)+] $(, $($rest:tt)*)?) => {
        method!($row [$this $input $out]
            [$($members)* $($flag: bool,)+]
            [$($reads)* let [$($flag),+] = unpack_flags(u8::read($input)?);]
            [$($writes)* pack_flags([$($this.$flag),+]).write("flags", $out)?;]
            $($($rest)*)?);
    };
    ([$class:literal $id:literal $label:literal $name:ident $($a:lifetime)?] [$this:ident $input:ident $out:ident]
     [$($field:ident: $type:ty,)*] [$($reads:tt)*] [$($writes:tt)*]) => {
        #[doc = concat!("`", $label, "` (", $class, ".", $id, ").")]
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub struct $name $(<$a>)? {
            $(#[doc = concat!("The `", stringify!($field), "` field.")] pub $field: $type,)*
        }

        #[allow(unused_variables, reason = "some methods have no fields")]
        impl $(<$a>)? $name $(<$a>)? {
            /// The class and method ids.
            pub const ID: MethodId = MethodId { class: $class, method: $id };

            /// Appends the method to `out` as a frame, or nothing on an error.
            #[inline]
            pub fn encode(&self, channel: u16, max: FrameMax, out: &mut BytesMut) -> Result<(), EncodeError> {
                let $this = self;
                write_frame(FrameKind::Method, channel, max, out, |$out| {
                    $out.extend_from_slice(&Self::ID.to_bytes());
                    $($writes)*
                    Ok(())
                })
            }

            #[inline]
            fn read($input: &mut &$($a)? [u8]) -> Result<Self, DecodeError> {
                $($reads)*
                Ok(Self { $($field),* })
            }
        }
    };
}

pub(super) use {method, methods};

#[inline]
pub(super) fn unpack_flags<const N: usize>(byte: u8) -> [bool; N] {
    std::array::from_fn(|bit| byte >> bit & 1 == 1)
}

#[inline]
pub(super) fn pack_flags<const N: usize>(flags: [bool; N]) -> u8 {
    flags.iter().rev().fold(0, |byte, &flag| byte << 1 | u8::from(flag))
}
