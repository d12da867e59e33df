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

/// The leader is cut off from its peers, and not from its clients.
pub fn partition(run: &mut Run) -> Result<()> {
    let (cluster, service) = (run.cluster()?, run.begin()?);
    let leader = cluster.leader(&run.queue());
    run.expect_flow_through(|run| {
        run.books.say(format!("cutting off the leader, {}", cluster.node(leader).address()));
        cluster.partition(leader);
        sleep(Duration::from_secs(run.pick(3, 10)));
        run.books.say("healing");
        cluster.heal(leader);
        Ok(())
    })?;
    run.finish(service)
}
