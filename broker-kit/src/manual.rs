//! The pages of the manual, so that `cargo test` compiles their examples.
//!
//! They are reached through links in this package, which puts them into its archive too.

macro_rules! pages {
    ($($(#[$condition:meta])* $name:ident: $path:literal,)*) => {$(
        $(#[$condition])*
        #[doc = include_str!(concat!("../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    #[cfg(feature = "definitions")]
    topology: "docs/topology.md",
    #[cfg(feature = "admin")]
    cli: "docs/cli.md",
    drills: "docs/drills.md",
    configuration: "docs/configuration.md",
    engine: "docs/engine.md",
    failures: "docs/failures.md",
    guide: "docs/guide.md",
    #[cfg(feature = "http")]
    kubernetes: "docs/kubernetes.md",
    #[cfg(all(feature = "claim-check", feature = "zstd"))]
    large_bodies: "docs/large-bodies.md",
    migrating: "docs/migrating.md",
    #[cfg(all(feature = "postgres", feature = "redis"))]
    deduplication: "docs/deduplication.md",
    middleware: "docs/middleware.md",
    #[cfg(feature = "postgres")]
    outbox: "docs/outbox.md",
    packs: "docs/packs.md",
    #[cfg(feature = "blocking")]
    blocking: "docs/blocking.md",
    queues: "docs/queues.md",
    rpc: "docs/rpc.md",
    #[cfg(all(feature = "axum", feature = "opentelemetry"))]
    telemetry: "docs/telemetry.md",
    #[cfg(feature = "testing")]
    testing: "docs/testing.md",
}
