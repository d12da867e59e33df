//! Every scenario, with its targets.

use super::Client::{Amqprs, Blocking, Engine, Kit, Lapin, Raw};
use super::Server::{Rabbitmq, Wire};
use super::target::Goal::{self, *};
use super::{Acks, Client, Group, Load, QueueType, Scenario, Server, Shape, Work, Workload};

const KIB: usize = 1024;

/// The shape that all others vary.
pub const PUBLISH: Shape = Shape {
    workload: Workload::Publish,
    body_size: 256,
    window: 1000,
    prefetch: 200,
    keys: 1,
    queues: 1,
    queue_type: QueueType::Quorum,
    headers: false,
    tls: false,
    packed: false,
    work: Work::Nothing,
    acks: Acks::Each,
};
pub const CONSUME: Shape = Shape { workload: Workload::Consume, ..PUBLISH };
const ROUND_TRIP: Shape = Shape { workload: Workload::RoundTrip, window: 1, ..PUBLISH };
const CALL: Shape = Shape { workload: Workload::Call, ..ROUND_TRIP };
/// The kit's own default window, since a pack holds many items.
const PACKED_PUBLISH: Shape = Shape { packed: true, window: 10_000, ..PUBLISH };
const PACKED_CONSUME: Shape = Shape { packed: true, window: 10_000, ..CONSUME };

pub fn all() -> Vec<Scenario> {
    let in_group =
        |group, rows: Vec<Scenario>| rows.into_iter().map(move |row| Scenario { group, ..row });
    in_group(Group::Main, on_the_wire())
        .chain(in_group(Group::Main, on_rabbitmq()))
        .chain(in_group(Group::Main, packed()))
        .chain(in_group(Group::Untuned, untuned()))
        .chain(in_group(Group::Parts, parts()))
        .chain(in_group(Group::Sweep, [25, 100, 200].map(paced_end_to_end).into()))
        .collect()
}

/// What the peers carry from publisher to handler when nothing holds them back.
pub fn peer_ceiling() -> Scenario {
    row(
        "end-to-end-256b",
        Rabbitmq,
        Shape { workload: Workload::EndToEnd(Load::Unpaced), ..PUBLISH },
    )
    .without(&[Raw, Engine, Kit])
}

#[rustfmt::skip]
fn on_the_wire() -> Vec<Scenario> {
    let paced = Workload::Paced(Load::PerSecond(100_000));
    vec![
        row("publish-256b", Wire, PUBLISH).engine(RateTimesPeer(10.0)).kit(RateTimesPeer(5.0)).blocking(RateTimesPeer(3.0)),
        row("consume-256b", Wire, CONSUME).engine(RateTimesPeer(10.0)).kit(RateTimesPeer(5.0)).blocking(RateTimesPeer(3.0)),
        row("merged-acks-consume-256b", Wire, Shape { acks: Acks::MergedByHand, ..CONSUME }),
        row("round-trip", Wire, ROUND_TRIP).kit(LatencyNearRaw),
        row("paced", Wire, Shape { workload: paced, ..PUBLISH }).kit(P99HalfPeerOrNearRaw),
        row("mixed", Wire, Shape { workload: Workload::Mixed, ..ROUND_TRIP }).without(&[Raw]).kit(P99TimesPeer(0.25)),
        row("publish-64k", Wire, Shape { body_size: 64 * KIB, window: 100, ..PUBLISH }).kit(RateTimesRaw(0.9)),
        row("publish-1m", Wire, Shape { body_size: KIB * KIB, window: 16, ..PUBLISH }).kit(RateTimesRaw(0.9)),
        row("consume-64k", Wire, Shape { body_size: 64 * KIB, prefetch: 100, ..CONSUME }).kit(RateTimesRaw(0.9)),
        row("consume-1m", Wire, Shape { body_size: KIB * KIB, prefetch: 16, ..CONSUME }).kit(RateTimesRaw(0.9)),
        row("tasks-1000", Wire, Shape { workload: Workload::SharedPublisher, ..PUBLISH }).without(&[Raw]).kit(RateTimesPeer(5.0)),
        row("tls-publish-256b", Wire, Shape { tls: true, ..PUBLISH }).kit(RateTimesPeer(5.0)),
        row("headers-publish-256b", Wire, Shape { headers: true, ..PUBLISH }).kit(RateTimesPeer(5.0)),
        row("headers-consume-256b", Wire, Shape { headers: true, ..CONSUME }).kit(RateTimesPeer(5.0)),
        row("yielding-consume-256b", Wire, Shape { work: Work::Yield, ..CONSUME }).without(&[Raw]).kit(RateTimesPeer(3.0)),
        // Raw has one thread, so its rate is one thread's.
        row("cpu-consume-256b", Wire, Shape { work: Work::Compute, ..CONSUME }).kit(RateTimesRaw(1.7)),
        row("idle", Wire, Shape { workload: Workload::Idle, ..PUBLISH }).without(&[Raw]).engine(NoIdleCpu).kit(NoIdleCpu),
    ]
}

#[rustfmt::skip]
fn on_rabbitmq() -> Vec<Scenario> {
    vec![
        row("publish-256b", Rabbitmq, PUBLISH).engine(RateTimesRaw(0.95)).kit(RateTimesRaw(0.95)).kit(CpuTimesPeer(0.25)),
        row("consume-256b", Rabbitmq, CONSUME).engine(RateTimesPeer(1.5)).kit(RateTimesPeer(1.5)).kit(RateTimesRaw(0.95)),
        row("merged-acks-consume-256b", Rabbitmq, Shape { acks: Acks::MergedByHand, ..CONSUME }),
        row("stream-consume-256b", Rabbitmq, Shape { queue_type: QueueType::Stream, ..CONSUME }).without(&[Raw]),
        row("round-trip", Rabbitmq, ROUND_TRIP).kit(LatencyNearRaw),
        // A call that costs 15% more is made 0.87 times as often.
        row("rpc", Rabbitmq, CALL).without(&[Raw, Lapin, Amqprs]).kit(RateTimesEngine(0.87)),
        row("rpc-50-callers", Rabbitmq, Shape { window: 50, ..CALL }).without(&[Raw, Lapin, Amqprs]).kit(RateTimesEngine(0.87)),
    ]
}

#[rustfmt::skip]
fn packed() -> Vec<Scenario> {
    let round_trip = Shape { packed: true, ..ROUND_TRIP };
    vec![
        row("packed-round-trip", Wire, round_trip).without(&[Engine]).kit(LatencyNearRaw),
        row("packed-round-trip", Rabbitmq, round_trip).without(&[Engine]).kit(LatencyNearRaw),
        row("packed-publish-256b", Rabbitmq, PACKED_PUBLISH).without(&[Raw, Engine]).kit(RateTimesPeer(15.0)).kit(RateOver(1e6)),
        row("packed-consume-256b", Rabbitmq, PACKED_CONSUME).without(&[Raw, Engine]).kit(RateTimesPeer(15.0)).kit(RateOver(1e6)),
        paced_end_to_end(50).kit(P99TimesPeer(1.0)),
        paced_end_to_end(500).kit(P99UnderMicros(20_000.0)),
    ]
}

#[rustfmt::skip]
fn parts() -> Vec<Scenario> {
    use Client::{ClaimCheck, Gzip, Inbox, MemoryDedup, Metrics, Middleware, Ordered, Outbox, RedisDedup, Traces, Zstd};
    let beside_kit = |name, server, shape, parts: &[Client]| Scenario { clients: [&[Kit], parts].concat(), ..row(name, server, shape) };
    let end_to_end = Shape { workload: Workload::EndToEnd(Load::Unpaced), ..PUBLISH };
    vec![
        beside_kit("parts-publish-256b", Wire, PUBLISH, &[Metrics]).target(Metrics, RateTimesKit(0.8)),
        beside_kit("parts-consume-256b", Wire, CONSUME, &[Metrics, Traces, Middleware, Ordered, MemoryDedup]).target(Metrics, RateTimesKit(0.8)),
        beside_kit("parts-publish-256b", Rabbitmq, PUBLISH, &[Traces, Outbox]).target(Outbox, RateOver(20_000.0)),
        beside_kit("parts-consume-256b", Rabbitmq, CONSUME, &[RedisDedup, Inbox]).target(RedisDedup, RateTimesKit(0.6)),
        beside_kit("parts-end-to-end-64k", Rabbitmq, Shape { body_size: 64 * KIB, window: 100, ..end_to_end }, &[Gzip, Zstd]),
        beside_kit("parts-end-to-end-1m", Rabbitmq, Shape { body_size: KIB * KIB, window: 16, prefetch: 16, ..end_to_end }, &[Gzip, Zstd, ClaimCheck]),
    ]
}

fn paced_end_to_end(percent: u64) -> Scenario {
    let workload = Workload::EndToEnd(Load::PercentOfPeerCeiling(percent));
    row(&format!("paced-end-to-end-{percent}"), Rabbitmq, Shape { workload, ..PACKED_PUBLISH })
        .without(&[Raw])
}

#[rustfmt::skip]
fn untuned() -> Vec<Scenario> {
    let classic = QueueType::Classic;
    let mut rows = vec![
        row("publish-classic", Rabbitmq, Shape { queue_type: classic, ..PUBLISH }),
        row("consume-classic", Rabbitmq, Shape { queue_type: classic, ..CONSUME }),
        // Classic, because declaring 200 quorum queues takes far longer than the run.
        row("publish-200-queues", Rabbitmq, Shape { queue_type: classic, queues: 200, keys: 200, ..PUBLISH }),
        row("consume-200-queues", Wire, Shape { queues: 200, keys: 200, ..CONSUME }),
        row("packed-publish-16-keys", Rabbitmq, Shape { keys: 16, ..PACKED_PUBLISH }).without(&[Raw, Engine]),
    ];
    for server in [Wire, Rabbitmq] {
        rows.extend([
            row("publish-16b", server, Shape { body_size: 16, ..PUBLISH }),
            row("consume-16b", server, Shape { body_size: 16, ..CONSUME }),
            row("publish-4k", server, Shape { body_size: 4 * KIB, ..PUBLISH }),
            row("consume-4k", server, Shape { body_size: 4 * KIB, ..CONSUME }),
            row("publish-16-keys", server, Shape { keys: 16, ..PUBLISH }),
            row("consume-prefetch-1", server, Shape { prefetch: 1, ..CONSUME }),
            row("consume-prefetch-5000", server, Shape { prefetch: 5000, ..CONSUME }),
            row("failing-consume-256b", server, Shape { work: Work::FailOneInFive, ..CONSUME }).without(&[Raw]),
        ]);
    }
    rows.into_iter().map(|row| row.kit(RateTimesPeer(1.0))).collect()
}

fn row(name: &str, server: Server, shape: Shape) -> Scenario {
    let clients = vec![Raw, Engine, Kit, Lapin, Amqprs];
    Scenario {
        name: name.to_owned(),
        server,
        group: Group::Main,
        shape,
        clients,
        targets: Vec::new(),
    }
}

impl Scenario {
    /// lapin walks all that is unconfirmed at each confirm, so the packs' wide window would slow it.
    pub fn shape_for(&self, client: Client) -> Shape {
        match client {
            Lapin => Shape { window: self.shape.window.min(PUBLISH.window), ..self.shape },
            _ => self.shape,
        }
    }

    fn without(mut self, clients: &[Client]) -> Self {
        self.clients.retain(|client| !clients.contains(client));
        self
    }

    /// The blocking client runs only where it has a target.
    fn blocking(mut self, goal: Goal) -> Self {
        self.clients.insert(self.clients.partition_point(|client| !client.is_peer()), Blocking);
        self.target(Blocking, goal)
    }

    fn engine(self, goal: Goal) -> Self {
        self.target(Engine, goal)
    }

    fn kit(self, goal: Goal) -> Self {
        self.target(Kit, goal)
    }

    fn target(mut self, client: Client, goal: Goal) -> Self {
        self.targets.push((client, goal));
        self
    }
}
