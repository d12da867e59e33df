//! One node of three fails. The service knows all three.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::run::Run;

pub fn leader_killed(run: &mut Run) -> Result<()> {
    let (cluster, service) = (run.cluster()?, run.begin()?);
    run.let_queues_settle();
    for _ in 0..run.pick(1, 3) {
        let leader = cluster.node(cluster.leader(&run.queue()));
        run.expect_flow_through(|run| {
            run.books.say(format!("kill -9 of the leader, {}", leader.address()));
            leader.kill();
            Ok(())
        })?;
        leader.start();
        cluster.wait_until_whole();
    }
    run.finish(service)
}

pub fn rolling_restart(run: &mut Run) -> Result<()> {
    let (cluster, service) = (run.cluster()?, run.begin()?);
    for node in cluster.nodes() {
        run.expect_flow_through(|run| {
            run.books.say(format!("restarting {}", node.address()));
            node.stop();
            node.start();
            cluster.wait_until_whole();
            run.flow_for(Duration::from_secs(2))
        })?;
    }
    run.finish(service)
}

/// Each node in turn is cut off from its peers and not from its clients, starting with the leader.
/// So each of the service's connections finds itself on the wrong side at least once.
pub fn partition(run: &mut Run) -> Result<()> {
    let (cluster, service) = (run.cluster()?, run.begin()?);
    let leader = cluster.leader(&run.queue());
    for node in (0..3).map(|step| (leader + step) % 3) {
        run.expect_flow_through(|run| {
            run.books.say(format!("cutting off {}", cluster.node(node).address()));
            cluster.partition(node);
            sleep(Duration::from_secs(run.pick(3, 8)));
            run.books.say("healing");
            cluster.heal(node);
            run.flow_for(Duration::from_secs(run.pick(1, 3)))
        })?;
    }
    run.finish(service)
}
