//! Queue kinds, order, streams, calls, the blocking API and the test kit, against RabbitMQ.

mod blocking;
mod ordered;
mod queues;
mod rpc;
mod streams;
mod support;
mod testing;
