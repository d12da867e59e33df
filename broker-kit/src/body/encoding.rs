//! Reading and writing `content_encoding`.

use amqp_engine::{Properties, ShortStr};

use super::Codec;

pub(super) const CLAIM_CHECK: &str = "claim-check";

/// What the kit can undo of a `content_encoding`: a claim check, then one compression.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Encoding<'a> {
    pub(super) is_reference: bool,
    /// What is left once the body is claimed.
    pub(super) stored: Option<ShortStr<'a>>,
    pub(super) codec: Option<Codec>,
    /// What is left once it is inflated too, such as a character set.
    pub(super) inflated: Option<ShortStr<'a>>,
}

impl<'a> Encoding<'a> {
    pub(super) fn of(properties: &Properties<'a>) -> Self {
        let whole = properties.content_encoding;
        let (outermost, rest) = peel(whole);
        let is_reference = outermost.eq_ignore_ascii_case(CLAIM_CHECK.as_bytes());
        let stored = if is_reference { rest } else { whole };
        let (name, inflated) = peel(stored);
        Self { is_reference, stored, codec: Codec::named(name), inflated }
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.is_reference || self.codec.is_some_and(Codec::is_built)
    }
}

/// The `content_encoding` of a body that had `inner`, and was then treated with `outer`.
pub(super) fn wrap(outer: &str, inner: Option<ShortStr<'_>>) -> Vec<u8> {
    match inner.filter(|inner| !inner.is_empty()) {
        Some(inner) => [outer.as_bytes(), b", ", inner.as_bytes()].concat(),
        None => outer.into(),
    }
}

/// The first name, and the others. Spring AMQP before 2.2 joins them with a colon.
fn peel(names: Option<ShortStr<'_>>) -> (&[u8], Option<ShortStr<'_>>) {
    let names = names.unwrap_or_default().as_bytes();
    let mut parts = names.splitn(2, |byte| b",:".contains(byte)).map(<[u8]>::trim_ascii);
    let first = parts.next().unwrap_or_default();
    (first, parts.next().filter(|rest| !rest.is_empty()).map(Into::into))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_outermost_first_in_any_case() {
        for (text, is_reference, codec, inflated) in [
            ("gzip", false, Some(Codec::Gzip), None),
            (" X-GZip ", false, Some(Codec::Gzip), None),
            ("gzip:UTF-8", false, Some(Codec::Gzip), Some("UTF-8")),
            ("gzip, gzip", false, Some(Codec::Gzip), Some("gzip")),
            ("Claim-Check,zstd, UTF-8", true, Some(Codec::Zstd), Some("UTF-8")),
            ("claim-check, claim-check", true, None, None),
            ("UTF-8", false, None, None),
            ("", false, None, None),
        ] {
            let properties =
                Properties { content_encoding: Some(text.into()), ..Properties::default() };
            let read = Encoding::of(&properties);
            let expected = (is_reference, codec, inflated.map(ShortStr::from));
            assert_eq!((read.is_reference, read.codec, read.inflated), expected, "{text:?}");
        }
    }
}
