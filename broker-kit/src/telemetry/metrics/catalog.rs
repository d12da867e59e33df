//! Every metric. Dashboards and alerts depend on these names.

use metrics::{describe_counter, describe_gauge, describe_histogram};

macro_rules! catalog {
    ($($describe:ident { $($constant:ident = $name:literal, $help:literal;)* })*) => {
        $($(pub(crate) const $constant: &str = concat!("broker_kit_", $name);)*)*

        pub(super) fn describe() {
            $($($describe!($constant, $help);)*)*
        }
    };
}

catalog! {
    describe_counter {
        PUBLISHED = "published_total", "Messages that a publisher took";
        CONFIRMED = "confirmed_total", "Messages that the broker confirmed and routed";
        PUBLISH_FAILED = "publish_failed_total", "Messages that were taken and then not confirmed";
        CONSUMED = "consumed_total", "Messages given to a handler; each retry counts again";
        HANDLED = "handled_total", "Messages that a handler finished";
        RETRIED = "retried_total", "Failures that were given another try";
        DEAD_LETTERED = "dead_lettered_total", "Messages that a worker gave up on";
        DUPLICATES = "duplicates_total", "Messages that deduplication kept from the handler";
        RECONNECTS = "reconnects_total", "Connections opened in place of a lost one";
    }
    describe_gauge {
        PUBLISHES_IN_FLIGHT = "publishes_in_flight", "Messages that await their confirms";
        HANDLERS_IN_FLIGHT = "handlers_in_flight", "Handlers that are running";
        PARKED = "parked", "Failed messages that are held until the broker takes their copies";
        QUEUE_DEPTH = "queue_depth", "Messages that are ready in a work queue";
        DLQ_DEPTH = "dlq_depth", "Messages that are ready in a work queue's DLQ";
        DISCONNECTED = "disconnected", "Connections that are down";
        BLOCKED = "blocked", "Connections that a broker alarm blocks";
    }
    describe_histogram {
        CONFIRM_DURATION = "confirm_duration_seconds", "From a publish to its outcome, sampled";
        HANDLER_DURATION = "handler_duration_seconds", "One run of a handler, sampled";
    }
}
