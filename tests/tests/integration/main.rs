//! The integration tests, a module for each topic. They form one binary so that they link once and
//! share one broker, [`broker_kit_tests::RabbitMq::shared`].

mod engine;
mod launcher;
mod proxy;
