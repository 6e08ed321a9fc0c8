//! A pod that stalls as much in the agent as it can.

use std::{process::Command, thread, time::Duration};

use rhumb_fixtures::{traffic, traffic::Running};
use rhumb_policy::MtlsMode;
use rhumb_sandbox::{Host, Result};

use crate::{
    Plan,
    measure::{peak_mebibytes, resident_mebibytes, time_until},
    report::Row,
    rig::{PORT, Rig, cluster, is_answered, service_address},
};

/// How long stalled transfers are given to fill every buffer on their way.
const FILL: Duration = Duration::from_secs(3);
const PROBES: usize = 50;

pub fn descriptors(plan: &Plan) -> Result<Vec<Row>> {
    let (cluster, pods, [server]) = cluster(2, ["app"])?;
    [&pods[0], &server].into_iter().try_for_each(Host::limit_tcp_buffers)?;
    let _serving = server.run(|| traffic::http1_server(PORT));
    let rig = Rig::new(cluster, MtlsMode::Off)?;
    let mut limited = Command::new("prlimit");
    limited.arg(format!("--nofile={0}:{0}", plan.size(4096))).arg(&plan.rhumb);
    let agent = rig.agent(limited, &pods, &["--workers=2"])?;
    let stall = |count| {
        stalled(count, || {
            pods[0].run(|| traffic::stalled_downloads(count, service_address(0).into()))
        })
    };
    let others_failed = || {
        let is_live = || agent.get(&rig.cluster, "/live").is_ok_and(|(status, _)| status == 200);
        (0..PROBES).filter(|_| !is_answered(&pods[1], service_address(0)) || !is_live()).count()
            as f64
    };
    let first = stall(plan.size(1100) as usize)?;
    let failed_beside_first = others_failed();
    let second = stall(plan.size(1100) as usize)?;
    Ok(vec![
        Row::new("Downloads that are refused", first.failed() as f64),
        Row::new("Another pod's calls and `/live` that fail, of 50", failed_beside_first)
            .at_most(0.0),
        Row::new("With as many again: downloads that are refused", second.failed() as f64)
            .at_least(1.0),
        Row::new("Another pod's calls and `/live` that fail then", others_failed()).at_most(0.0),
    ])
}

pub fn streams(plan: &Plan) -> Result<Vec<Row>> {
    let (cluster, pods, [server]) = cluster(1, ["app"])?;
    let _serving = server.run(|| traffic::http2_server(PORT));
    let rig = Rig::new(cluster, MtlsMode::Off)?;
    let agent = rig.agent(Command::new(&plan.rhumb), &pods, &[])?;
    let count = plan.size(2400) as usize;
    for _ in 0..3 {
        stalled(count, || {
            pods[0].run(|| traffic::stalled_streams(count, service_address(0).into()))
        })?;
    }
    thread::sleep(Duration::from_secs(15));
    Ok(vec![
        Row::new("The agent's peak memory, MiB", peak_mebibytes(&agent.process)?).at_most(340.0),
        Row::new("Its memory 15 s later, MiB", resident_mebibytes(&agent.process)?).at_most(100.0),
    ])
}

/// Returns once each of `count` transfers has stalled or failed.
fn stalled(count: usize, start: impl FnOnce() -> Running) -> Result<Running> {
    let load = start();
    time_until(|| Ok(()), || Ok(load.answered() + load.failed() >= count))?;
    thread::sleep(FILL);
    Ok(load)
}
