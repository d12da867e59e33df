//! The drills, by what fails.

mod broker;
mod cluster;
mod network;
mod service;
mod volume;

use std::time::Duration;

use anyhow::Result;

use self::InQuickSet::{AlsoPacked, No, Yes};
use crate::run::Run;
use crate::stage::Brokers::{self, Cluster, Node};

/// For drills that wait until silence is noticed, which at the default of 30 s takes a minute.
const SHORT_HEARTBEAT: Duration = Duration::from_secs(2);

pub struct Drill {
    pub name: &'static str,
    pub brokers: Brokers,
    pub quick: InQuickSet,
    pub run: fn(&mut Run) -> Result<()>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InQuickSet {
    No,
    Yes,
    AlsoPacked,
}

/// Those that share their brokers stand together.
pub static DRILLS: &[Drill] = &[
    drill("broker-kill", Node, Yes, broker::kill),
    drill("broker-restart", Node, Yes, broker::restart),
    drill("outage", Node, No, broker::outage),
    drill("connections-closed", Node, AlsoPacked, broker::connections_closed),
    drill("broker-frozen", Node, Yes, broker::frozen),
    drill("memory-alarm", Node, AlsoPacked, broker::memory_alarm),
    drill("disk-alarm", Node, No, broker::disk_alarm),
    drill("queue-deleted", Node, Yes, broker::queue_deleted),
    drill("ladder-deleted", Node, No, broker::ladder_deleted),
    drill("service-sigterm", Node, AlsoPacked, service::rolling_restart),
    drill("service-kill", Node, AlsoPacked, service::kill),
    drill("poison", Node, AlsoPacked, service::poison),
    drill("proxy-tcp", Node, No, network::damaged_tcp),
    drill("proxy-tls", Node, Yes, network::damaged_tls),
    drill("silent-stall", Node, No, network::silent_stall),
    drill("fast-publisher", Node, Yes, volume::fast_publisher),
    drill("leader-killed", Cluster, Yes, cluster::leader_killed),
    drill("rolling-restart", Cluster, No, cluster::rolling_restart),
    drill("partition", Cluster, Yes, cluster::partition),
    drill("ten-million", Node, No, volume::ten_million),
];

const fn drill(
    name: &'static str,
    brokers: Brokers,
    quick: InQuickSet,
    run: fn(&mut Run) -> Result<()>,
) -> Drill {
    Drill { name, brokers, quick, run }
}
