//! The codec against bytes that it did not write.

mod captured;
mod limits;
mod malformed;
mod methods;
mod round_trip;
mod support;
mod values;
