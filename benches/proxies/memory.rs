//! The cases that measure resident memory. Each round has a new process.

use std::{process::Command, thread};

use rhumb_sandbox::{Agent, Cluster, HttpClient, KubeProxy, Process, Result, Service};

use crate::{
    paired::paired,
    plan::{Build, Plan},
    results::{Metric, Sample, Series},
    rig::{Contender, Rig},
    setup::{Mode, PORT, Setup},
};

/// These connections also pay for code and buffers that all share, and are left out.
const FIRST: usize = 200;
const MEASURED: usize = 4000;

pub fn idle_connections(plan: &Plan, mode: Mode) -> Result<Vec<Series>> {
    let contenders = Contender::with_builds(&[Contender::HaProxy, Contender::Nginx], plan);
    paired(plan.slow_rounds(), &contenders, Contender::name, |contender| {
        let rig = Rig::new(plan, *contender, Setup::plain(mode))?;
        let (mut held, mut errors) = (Vec::new(), 0);
        let fails = |client: &mut HttpClient| !matches!(client.get("/"), Ok((200, _)));
        let mut grow = |count| -> Result<u64> {
            for _ in 0..count {
                let mut client = rig.client.http(rig.target)?;
                errors += usize::from(client.get("/")?.0 != 200);
                held.push(client);
            }
            thread::sleep(plan.length / 2);
            rig.proxies().map(Process::resident).sum()
        };
        let (before, after) = (grow(FIRST)?, grow(MEASURED)?);
        if let Some(carried) = rig.carried(mode)?.filter(|carried| *carried < held.len()) {
            return Err(format!("the agent carried {carried} connections of {}", held.len()).into());
        }
        // A proxy that had dropped them would look frugal.
        errors += held.iter_mut().map(fails).filter(|failed| *failed).count();
        let each = after.saturating_sub(before) as f64 / 1024.0 / MEASURED as f64;
        Ok(Sample::from([(Metric::KibEach, each), (Metric::Errors, errors as f64)]))
    })
}

/// The agent has its default flags. It is ready only once every pod is enrolled.
pub fn resident(plan: &Plan, pods: usize) -> Result<Vec<Series>> {
    let measure = |build: &Build| {
        let mut cluster = Cluster::new(KubeProxy::Iptables)?;
        let pods =
            (0..pods).map(|n| cluster.pod(&format!("shop/p{n}"))).collect::<Result<Vec<_>>>()?;
        cluster.services.push(Service::new("app", ([10, 0, 1, 1], PORT), &pods));
        cluster.publish()?;
        let agent = Agent::start(Command::new(&build.path), &cluster, &Vec::from_iter(&pods), &[])?;
        thread::sleep(plan.length * 5);
        let mebibytes = agent.process.resident()? as f64 / f64::from(1 << 20);
        Ok(Sample::from([(Metric::Mib, mebibytes), (Metric::Errors, 0.0)]))
    };
    paired(plan.slow_rounds(), &plan.builds, |build| build.name, measure)
}
