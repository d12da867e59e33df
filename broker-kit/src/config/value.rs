//! The types of settings, and how each is read from text.

use std::fmt;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use crate::body::Codec;
use crate::{Compression, ConnectOptions, Packing, WhenFull};

/// A value as it was written.
pub(super) enum Raw {
    Text(String),
    List(Vec<String>),
}

impl Raw {
    fn untrimmed(&self) -> Result<&str, String> {
        match self {
            Self::Text(text) => Ok(text),
            Self::List(_) => Err("it takes one value, not a list".into()),
        }
    }

    fn text(&self) -> Result<&str, String> {
        self.untrimmed().map(str::trim)
    }

    /// The text, to compare with the names of choices.
    fn word(&self) -> Result<String, String> {
        Ok(self.text()?.to_ascii_lowercase().replace('-', "_"))
    }

    fn joined(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::List(items) => items.join(","),
        }
    }
}

pub(super) trait Setting: Sized {
    /// An error says what is expected, and never quotes the value.
    fn parse(value: &Raw) -> Result<Self, String>;
}

impl Setting for String {
    fn parse(value: &Raw) -> Result<Self, String> {
        value.text().map(Into::into)
    }
}

impl Setting for PathBuf {
    fn parse(value: &Raw) -> Result<Self, String> {
        value.text().map(Into::into)
    }
}

macro_rules! counts {
    ($($type:ty),*) => {$(
        impl Setting for $type {
            fn parse(value: &Raw) -> Result<Self, String> {
                let expected = |_| format!("it takes a whole number from 1 to {}", Self::MAX);
                value.text()?.parse().map_err(expected)
            }
        }
    )*};
}

counts!(NonZeroU16, NonZeroU32, NonZeroUsize);

/// A duration of more than zero.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Period(pub(super) Duration);

impl Setting for Period {
    fn parse(value: &Raw) -> Result<Self, String> {
        let span = duration(value.text()?);
        span.map(Self).ok_or("it takes a duration above zero with a unit, as in 30s or 5min".into())
    }
}

/// The delays of a retry ladder.
#[derive(Debug, Clone)]
pub(crate) struct Ladder(pub(super) Vec<Duration>);

impl Setting for Ladder {
    fn parse(value: &Raw) -> Result<Self, String> {
        let text = value.joined();
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(Vec::new()));
        }
        let steps = text.split(',').map(str::trim).filter(|step| !step.is_empty());
        let delays: Option<_> = steps.map(duration).collect();
        delays.map(Self).ok_or("it takes delays with units, as in 5s,30s,2min, or none".into())
    }
}

/// `5M` is refused: it would be read as months, and is surely meant as minutes.
fn duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|span| !span.is_zero() && !text.contains('M'))
}

/// A number of bytes, more than zero.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Size(pub(super) usize);

impl Setting for Size {
    fn parse(value: &Raw) -> Result<Self, String> {
        let size = value.text()?.parse::<bytesize::ByteSize>().ok();
        let bytes = size.and_then(|size| usize::try_from(size.0).ok()).filter(|bytes| *bytes > 0);
        bytes.map(Self).ok_or("it takes a size above zero, as in 65536 or 16MiB".into())
    }
}

#[derive(Clone)]
pub(crate) struct Secret(pub(super) String);

impl Setting for Secret {
    /// Spaces may be part of it. A line end is how `echo` or an editor stored it.
    fn parse(value: &Raw) -> Result<Self, String> {
        Ok(Self(value.untrimmed()?.trim_end_matches(['\r', '\n']).to_owned()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// The broker's nodes, or what is wrong with their URLs. That is told later, because a file's
/// parser would quote the line, password and all.
#[derive(Debug, Clone)]
pub(crate) struct Nodes(pub(super) Result<Vec<ConnectOptions>, String>);

impl Setting for Nodes {
    fn parse(value: &Raw) -> Result<Self, String> {
        // A password may hold a comma, so only one before a scheme or a space parts two URLs.
        let text = value.joined().replace(",amqp", " amqp");
        let urls = text.split_whitespace().map(|url| url.trim_end_matches(','));
        let nodes = urls.filter(|url| !url.is_empty()).map(str::parse).collect::<Result<_, _>>();
        Ok(Self(nodes.map_err(|cause| match cause {
            amqp_engine::Error::InvalidOptions(problem) => problem.to_string(),
            cause => cause.to_string(),
        })))
    }
}

impl Setting for WhenFull {
    fn parse(value: &Raw) -> Result<Self, String> {
        match &*value.word()? {
            "wait" => Ok(Self::Wait),
            "fail" => Ok(Self::Fail),
            _ => Err("it takes wait or fail".into()),
        }
    }
}

impl Setting for Option<Packing> {
    fn parse(value: &Raw) -> Result<Self, String> {
        match &*value.word()? {
            "none" => Ok(None),
            "ordered" => Ok(Some(Packing::ordered())),
            "ordered_by_key" => Ok(Some(Packing::ordered_by_key())),
            _ => Err("it takes none, ordered or ordered_by_key".into()),
        }
    }
}

impl Setting for Option<Compression> {
    fn parse(value: &Raw) -> Result<Self, String> {
        let word = value.word()?;
        match Codec::named(word.as_bytes()) {
            Some(codec) if codec.is_built() => Ok(Some(Compression::with(codec))),
            Some(codec) => Err(codec.not_built().to_string()),
            None if word == "none" => Ok(None),
            None => Err("it takes none, gzip or zstd".into()),
        }
    }
}
