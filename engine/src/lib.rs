//! A fast low-level AMQP 0-9-1 client for RabbitMQ.
