//! The compression formats.

use std::fmt;
use std::io::{self, Read};

/// How a publisher compresses bodies. See [`PublisherBuilder::compress`](crate::PublisherBuilder::compress).
///
/// The features `gzip` and `zstd` each give it a constructor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Compression {
    pub(super) codec: Codec,
    pub(super) min_size: usize,
}

impl Compression {
    /// gzip, which every language can read.
    #[cfg(feature = "gzip")]
    pub fn gzip() -> Self {
        Self::with(Codec::Gzip)
    }

    /// Zstandard, which is several times faster.
    #[cfg(feature = "zstd")]
    pub fn zstd() -> Self {
        Self::with(Codec::Zstd)
    }

    /// Leaves bodies of fewer bytes as they are. Default: 1 KiB.
    #[must_use]
    pub fn min_size(self, min_size: usize) -> Self {
        Self { min_size, ..self }
    }

    pub(crate) fn with(codec: Codec) -> Self {
        Self { codec, min_size: 1024 }
    }
}

/// Every build knows both names, so that it can say which feature it lacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Codec {
    Gzip,
    Zstd,
}

impl Codec {
    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        let names = [("gzip", Self::Gzip), ("x-gzip", Self::Gzip), ("zstd", Self::Zstd)];
        let found = names.iter().find(|(known, _)| name.eq_ignore_ascii_case(known.as_bytes()));
        found.map(|(_, codec)| *codec)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }

    pub(crate) fn is_built(self) -> bool {
        (self == Self::Gzip && cfg!(feature = "gzip"))
            || (self == Self::Zstd && cfg!(feature = "zstd"))
    }

    pub(crate) fn not_built(self) -> io::Error {
        io::Error::other(format!("broker-kit was built without its {self} feature"))
    }

    #[allow(unreachable_patterns, unused_variables, reason = "with all features, or with none")]
    pub(super) fn compress(self, body: &[u8]) -> io::Result<Vec<u8>> {
        match self {
            #[cfg(feature = "gzip")]
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
                io::Write::write_all(&mut encoder, body)?;
                encoder.finish()
            }
            #[cfg(feature = "zstd")]
            Self::Zstd => zstd::bulk::compress(body, zstd::DEFAULT_COMPRESSION_LEVEL),
            _ => Err(self.not_built()),
        }
    }

    /// `None` as soon as the result passes `limit`. No size that the body announces is believed.
    pub(super) fn inflate(self, body: &[u8], limit: usize) -> io::Result<Option<Vec<u8>>> {
        let mut inflated = Vec::new();
        let mut decoder = self.decoder(body)?.take(limit as u64);
        decoder.read_to_end(&mut inflated)?;
        // Reading on also verifies the checksum of a body that ends exactly at the limit.
        let is_whole = inflated.len() < limit || decoder.into_inner().read(&mut [0])? == 0;
        Ok(is_whole.then_some(inflated))
    }

    #[allow(unreachable_patterns, unused_variables, reason = "with all features, or with none")]
    fn decoder(self, body: &[u8]) -> io::Result<Box<dyn Read + '_>> {
        match self {
            #[cfg(feature = "gzip")]
            Self::Gzip => Ok(Box::new(flate2::bufread::MultiGzDecoder::new(body))),
            #[cfg(feature = "zstd")]
            Self::Zstd => Ok(Box::new(zstd::Decoder::with_buffer(body)?)),
            _ => Err(self.not_built()),
        }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(all(test, feature = "gzip", feature = "zstd"))]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_exact_and_counts_every_member() {
        for codec in [Codec::Gzip, Codec::Zstd] {
            let twice = codec.compress(&[7; 500]).unwrap().repeat(2);
            assert_eq!(codec.inflate(&twice, 1000).unwrap().unwrap(), [7; 1000]);
            assert_eq!(codec.inflate(&twice, 999).unwrap(), None);
        }
    }

    #[test]
    fn a_body_that_is_cut_short_is_an_error() {
        for codec in [Codec::Gzip, Codec::Zstd] {
            let whole = codec.compress(&[7; 500]).unwrap();
            for len in 1..whole.len() {
                assert!(codec.inflate(&whole[..len], 500).is_err(), "{codec} cut to {len}");
            }
        }
    }
}
