//! A full node in a large cluster with mTLS: what its rules cost, and how soon it is served again after a crash.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, UdpSocket},
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rhumb_destination::{Object, Pod};
use rhumb_fixtures::{
    objects::{name, pod_address, service, slice},
    traffic,
};
use rhumb_policy::{Identity, MtlsMode};
use rhumb_sandbox::{Host, Result};

use crate::{
    Plan,
    measure::{kernel_mebibytes, milliseconds, quantile, resident_mebibytes, time_until},
    policies::policy,
    report::Row,
    rig::{PORT, Rig, cluster, is_answered, service_address},
};

const RESTARTS: usize = 3;
const PROBE_TIMEOUT: Duration = Duration::from_millis(50);
const NAMESERVER: &str = "10.1.0.2:53";
const CHANGES: u32 = 100;
/// Long enough for the kernel to free what it has been told to.
const SETTLE: Duration = Duration::from_secs(3);
/// A Service alias that is not shadowed is refused unless an agent serves the pod.
const ALIAS: ([u8; 4], u16) = ([242, 0, 250, 1], PORT);

pub fn measure(plan: &Plan) -> Result<Vec<Row>> {
    let (cluster, clients, [server]) = cluster(plan.size(110) - 1, ["app"])?;
    let _serving = server.run(|| traffic::http1_server(PORT));
    let rig = Rig::new(cluster, MtlsMode::Permissive)?;
    let services = plan.size(10_000);
    rig.put((0..services).flat_map(|n| deployment(n, 0)))?;
    rig.put([policy("on-prem", 0..10, None)])?;
    let start = || rig.agent(Command::new(&plan.rhumb), clients.iter().chain([&server]), &[]);

    thread::sleep(SETTLE);
    let before = kernel_mebibytes()?;
    let mut agent = start()?;
    until_all_answered(&clients, is_served, || Ok(()))?;
    thread::sleep(SETTLE);
    let (kernel, resident) = (kernel_mebibytes()? - before, resident_mebibytes(&agent.process)?);

    // A pod is replaced by one at another address. This also counts what the agent does meanwhile on its own.
    let cpu = agent.process.cpu()?;
    for n in 0..CHANGES {
        rig.put(deployment(n, 1))?;
        thread::sleep(Duration::from_millis(20));
    }
    let change = milliseconds(agent.process.cpu()? - cpu) / f64::from(CHANGES);

    let [mut fallbacks, mut exits, mut restarts, mut readies] = [const { Vec::new() }; 4];
    for _ in 0..RESTARTS {
        let killed_at = Instant::now();
        let killed = || Ok(agent.process.0.kill()?);
        fallbacks.push(until_all_answered(&clients, has_fallen_back, killed)?);
        agent.process.0.wait()?;
        exits.push(milliseconds(killed_at.elapsed()));
        // `start` returns only when the agent is ready, which is after it serves.
        let started_at = Instant::now();
        let served = thread::scope(|scope| {
            let served = scope.spawn(|| until_all_answered(&clients, is_served, || Ok(())));
            agent = start()?;
            readies.push(milliseconds(started_at.elapsed()));
            served.join().map_err(|_| "a client panicked")?
        });
        restarts.push(served?);
        if rig.metric(&agent, "rhumb_handshakes_total")? < 2.0 * clients.len() as f64 {
            return Err("some pod's first call had no mTLS".into());
        }
    }
    Ok(vec![
        Row::new(
            "Every pod served with mTLS after a restart, s",
            quantile(&mut restarts, 0.5) / 1e3,
        )
        .at_most(3.0),
        Row::new("The agent is ready, s", quantile(&mut readies, 0.5) / 1e3),
        Row::new("Kernel memory, MiB", kernel).at_most(64.0),
        Row::new("The agent's resident memory, MiB", resident),
        Row::new("CPU for one remote pod's change, ms", change).at_most(5.0),
        Row::new(
            "Services and DNS fall back after SIGKILL, s",
            quantile(&mut fallbacks, 0.5) / 1e3,
        )
        .at_most(1.0),
        Row::new("The kernel has removed all of its tables, s", quantile(&mut exits, 0.5) / 1e3),
    ])
}

fn is_served(pod: &Host) -> bool {
    is_answered(pod, ALIAS)
}

/// Whether the dead agent gets neither the pod's calls nor its lookups.
fn has_fallen_back(pod: &Host) -> bool {
    // A call or a lookup from before the fallback waits in the dead agent's socket, so each is soon given up.
    let call = || {
        let mut stream = pod.connect(service_address(0))?;
        stream.set_read_timeout(Some(PROBE_TIMEOUT))?;
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
        stream.read_exact(&mut [0])
    };
    // This rig has no relay, so the pod's lasting rules refuse a lookup as it is sent.
    let look_up = || pod.run(|| UdpSocket::bind("0.0.0.0:0")?.send_to(&[0; 12], NAMESERVER));
    call().is_ok() && look_up().is_err()
}

/// The milliseconds from the start of `change` until each of the pods has had an answer.
fn until_all_answered(
    pods: &[Host],
    probe: impl Fn(&Host) -> bool,
    change: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    let mut waiting = Vec::from_iter(pods);
    time_until(change, || {
        // One pod at a time, so that asking takes little of the machine.
        while waiting.pop_if(|pod| probe(pod)).is_some() {}
        Ok(waiting.is_empty())
    })
}

/// A Service and its two pods, which run on other nodes and accept mTLS. `version` moves the second pod.
fn deployment(n: u32, version: u32) -> Vec<Object> {
    let addresses = [pod_address(n, 0), pod_address(n, 1 + version)];
    let pods = addresses.iter().enumerate().map(|(i, &address)| {
        Object::Pod(Arc::new(Pod {
            name: format!("{}-{i}", name(n)).as_str().into(),
            addresses: [address].into(),
            identity: Identity::new(name(n).namespace(), "default").ok(),
            accepts_mtls: true,
            ..Pod::default()
        }))
    });
    let cluster_ip = Ipv4Addr::from(0x0a00_0100 + n).into();
    pods.chain([service(&name(n), cluster_ip), slice(&name(n), addresses.into_iter())]).collect()
}
