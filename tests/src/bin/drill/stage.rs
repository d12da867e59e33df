//! The brokers, which drills share so that each is started once.

use anyhow::Result;
use broker_kit_tests::launcher::Builder;
use broker_kit_tests::{Cluster, RabbitMq};

#[derive(Default)]
pub struct Stage {
    node: Option<RabbitMq>,
    cluster: Option<Cluster>,
}

/// What a drill runs against.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Brokers {
    Node,
    Cluster,
}

#[derive(Clone, Copy)]
pub enum Site<'a> {
    Node(&'a RabbitMq),
    Cluster(&'a Cluster),
}

impl Stage {
    pub fn site(&mut self, brokers: Brokers) -> Result<Site<'_>> {
        Ok(match brokers {
            Brokers::Node => {
                self.cluster = None;
                let node = self.node.take().map_or_else(|| builder().tls().launch(), Ok)?;
                Site::Node(self.node.insert(node))
            }
            Brokers::Cluster => {
                self.node = None;
                let cluster = self.cluster.take().map_or_else(|| builder().launch_cluster(), Ok)?;
                Site::Cluster(self.cluster.insert(cluster))
            }
        })
    }
}

impl<'a> Site<'a> {
    pub fn nodes(self) -> &'a [RabbitMq] {
        match self {
            Self::Node(node) => std::slice::from_ref(node),
            Self::Cluster(cluster) => cluster.nodes(),
        }
    }

    pub fn urls(self) -> Vec<String> {
        self.nodes().iter().map(RabbitMq::url).collect()
    }
}

/// When a delay ends while the work queue is away, RabbitMQ holds the message and tries again
/// three minutes later. Nothing is lost, but a drill would have to wait for it.
fn builder() -> Builder {
    RabbitMq::builder().private().setting("dead_letter_worker_publisher_confirm_timeout", 5000)
}
