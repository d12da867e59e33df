//! The engine, against RabbitMQ wherever that can produce the case, and otherwise against the
//! scripted server on a paused clock.

mod round_trip;
