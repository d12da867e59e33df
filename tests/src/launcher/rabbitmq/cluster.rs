//! Three private nodes on loopback.

use std::time::{Duration, Instant};

use super::RabbitMq;
use crate::wait_until_within;

const SETTLE_LIMIT: Duration = Duration::from_secs(120);

/// A cluster of three nodes, numbered from 0. Kill, stop and start them through [`Cluster::node`].
#[derive(Debug)]
pub struct Cluster {
    nodes: Vec<RabbitMq>,
}

impl Cluster {
    /// Starts a cluster with RabbitMQ's defaults, except that a minority pauses in a partition.
    pub fn launch() -> anyhow::Result<Self> {
        RabbitMq::builder().launch_cluster()
    }

    pub(super) fn once_formed(nodes: Vec<RabbitMq>) -> Self {
        let cluster = Self { nodes };
        cluster.wait_until_whole();
        cluster
    }

    /// One node.
    pub fn node(&self, index: usize) -> &RabbitMq {
        &self.nodes[index]
    }

    /// All nodes, running or not.
    pub fn nodes(&self) -> &[RabbitMq] {
        &self.nodes
    }

    /// The URL of each node.
    pub fn urls(&self) -> Vec<String> {
        self.nodes.iter().map(RabbitMq::url).collect()
    }

    /// The node that leads a quorum queue in `/` and is not cut off. Waits out an election.
    pub fn leader(&self, queue: &str) -> usize {
        let mut leader = None;
        wait_until_within(SETTLE_LIMIT, &format!("{queue} has a leader"), || {
            leader = self.nodes.iter().position(|node| node.is_running() && leads(node, queue));
            leader.is_some()
        });
        leader.expect("the wait ended")
    }

    /// Cuts one node off from the others, while clients can still reach it. It expects a wrong
    /// cookie of its peers from now on, so no firewall is involved, and they notice at once.
    pub fn partition(&self, index: usize) {
        self.for_peers_of(index, "erlang:set_cookie(Peer, partitioned)");
        wait_until_within(SETTLE_LIMIT, "the node is cut off", || {
            self.for_peers_of(index, "erlang:disconnect_node(Peer)");
            self.node(index).eval("nodes()") == "[]"
        });
    }

    /// Ends a partition. Returns an instant at which the node accepts AMQP connections, once the
    /// cluster is whole.
    pub fn heal(&self, index: usize) -> Instant {
        self.for_peers_of(
            index,
            "erlang:set_cookie(Peer, erlang:get_cookie()), net_adm:ping(Peer)",
        );
        let accepting = crate::launcher::must(self.node(index).server.wait_until_ready());
        self.wait_until_whole();
        accepting
    }

    /// Waits until every running node serves and sees all the other running ones.
    pub fn wait_until_whole(&self) {
        wait_until_within(SETTLE_LIMIT, "the cluster is whole", || {
            let expected = self.running().count().to_string();
            let serving = "length([N || N <- [node() | nodes()], rabbit:is_running(N)])";
            self.running().all(|node| node.eval(serving) == expected)
        });
    }

    fn running(&self) -> impl Iterator<Item = &RabbitMq> {
        self.nodes.iter().filter(|node| node.is_running())
    }

    fn for_peers_of(&self, index: usize, expressions: &str) {
        let names: Vec<_> = self.nodes.iter().map(|node| format!("'{}'", node.name)).collect();
        let peers = format!("[{}] -- [node()]", names.join(", "));
        self.node(index).eval(&format!("[begin {expressions} end || Peer <- {peers}]"));
    }
}

fn leads(node: &RabbitMq, queue: &str) -> bool {
    // A node that is cut off believes for a while that it still leads.
    if node.eval("rabbit:is_running() andalso nodes() /= []") != "true" {
        return false;
    }
    let role = "{Name, _} = amqqueue:get_pid(Queue), [element(2, Row) || Row <- ets:lookup(ra_state, Name)]";
    node.eval_queue("/", queue, role).is_some_and(|role| role == ["leader"])
}
