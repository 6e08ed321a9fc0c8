//! A busy pod and a quiet one. Both, and both of their servers, are on one worker, and all calls have mTLS.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant},
};

use rhumb_fixtures::{traffic, traffic::Running};
use rhumb_policy::MtlsMode;
use rhumb_sandbox::{Agent, Host, Result};

use crate::{
    Plan,
    measure::{milliseconds, quantile},
    report::Row,
    rig::{PORT, Rig, cluster, service_address},
};

const WARM_UP: Duration = Duration::from_secs(2);
const LENGTH: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(2);
/// So many clients keep a worker busy, and hardly queue.
const FEW_CLIENTS: usize = 32;

struct Stage {
    _servers: [Running; 2],
    agent: Agent,
    /// The busy pod, and then the quiet one.
    clients: Vec<Host>,
    _hosts: [Host; 2],
    _rig: Rig,
}

pub fn downloads(plan: &Plan) -> Result<Vec<Row>> {
    let stage = Stage::new(plan)?;
    let load = stage.load(traffic::downloads, plan.size(64) as usize);
    let (before, start) = (load.counts.bytes.load(Relaxed), Instant::now());
    let mut rows = stage.quiet_calls()?;
    let bytes = load.counts.bytes.load(Relaxed) - before;
    rows.push(Row::new(
        "The busy pod's downloads, MiB a second",
        (bytes >> 20) as f64 / start.elapsed().as_secs_f64(),
    ));
    Ok(rows)
}

pub fn handshakes(plan: &Plan) -> Result<Vec<Row>> {
    let stage = Stage::new(plan)?;
    let _load = stage.load(traffic::reconnecting, plan.size(500) as usize);
    stage.quiet_calls()
}

pub fn overload(plan: &Plan) -> Result<Vec<Row>> {
    let stage = Stage::new(plan)?;
    let run = |clients| {
        let load = stage.load(traffic::reconnecting, clients);
        let (before, cpu) = (load.answered(), stage.agent.process.cpu()?);
        thread::sleep(2 * LENGTH);
        let per_second = |amount: f64| amount / (2 * LENGTH).as_secs_f64();
        let busy = per_second((stage.agent.process.cpu()? - cpu).as_secs_f64());
        Result::Ok((per_second((load.answered() - before) as f64), load.failed() as f64, busy))
    };
    let (few, ..) = run(FEW_CLIENTS)?;
    let (many, failed, busy) = run(plan.size(1000) as usize)?;
    Ok(vec![
        Row::new("Requests a second", many),
        Row::new("Against the rate of 32 clients", many / few).at_least(0.7),
        Row::new("Failed requests", failed).at_most(0.0),
        Row::new("The share of the worker that the two pods get", busy),
    ])
}

impl Stage {
    fn new(plan: &Plan) -> Result<Self> {
        let (cluster, clients, hosts) = cluster(2, ["busy", "quiet"])?;
        for pod in clients.iter().chain(&hosts) {
            // So that one run does not leave the next short of ports.
            pod.sysctl("ipv4/tcp_max_tw_buckets", "1000")?;
        }
        let rig = Rig::new(cluster, MtlsMode::Strict)?;
        let agent = rig.agent(
            plan.cpus.proxy(1, &plan.rhumb),
            clients.iter().chain(&hosts),
            &["--workers=1"],
        )?;
        plan.cpus.become_load()?;
        let _servers = hosts.each_ref().map(|host| host.run(|| traffic::http1_server(PORT)));
        Ok(Self { _servers, agent, clients, _hosts: hosts, _rig: rig })
    }

    fn load(&self, start: fn(usize, SocketAddr) -> Running, clients: usize) -> Running {
        let load = self.clients[0].run(|| start(clients, service_address(0).into()));
        thread::sleep(WARM_UP);
        load
    }

    fn quiet_calls(&self) -> Result<Vec<Row>> {
        let (quiet, target) = (&self.clients[1], service_address(1));
        let mut client = quiet.http(target)?;
        client.get("/")?;
        let mut open = sample(|| Ok(client.get("/").map(drop)?))?;
        let mut new = sample(|| {
            let mut stream = quiet.connect(target)?;
            stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
            Ok(stream.read_exact(&mut [0])?)
        })?;
        Ok(vec![
            Row::new("A quiet pod's call, median ms", quantile(&mut open, 0.5)).at_most(5.0),
            Row::new("The same, p99 ms", quantile(&mut open, 0.99)).at_most(20.0),
            Row::new("With a new connection and handshake, median ms", quantile(&mut new, 0.5)),
            Row::new("The same, p99 ms", quantile(&mut new, 0.99)),
        ])
    }
}

/// The milliseconds that each of a run of calls takes.
fn sample(mut call: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    let (mut times, end) = (Vec::new(), Instant::now() + LENGTH);
    while Instant::now() < end {
        let start = Instant::now();
        call()?;
        times.push(milliseconds(start.elapsed()));
        thread::sleep(PAUSE);
    }
    Ok(times)
}
