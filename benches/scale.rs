//! The agent at 1,000 and 10,000 Services. `make bench-scale` runs it; docs/performance.md has the method.

use std::{
    fs,
    os::unix::fs::symlink,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rhumb_destination::{
    Change, Name, Namespace, Object, Pod, PodDetails, Settings, Update,
    grpc::{SnapshotStore, serve},
};
use rhumb_fixtures::objects::{ENDPOINTS, deployment, name, pod_address, service, slice};
use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Result, Server, Transport, seal};

const CHANGES: usize = 500;
const ENROLMENTS: usize = 20;
const PROBED_IP: [u8; 4] = [10, 0, 250, 1];
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);

const ROWS: [&str; 8] = [
    "Agent's resident memory, MiB",
    "Its peak, MiB",
    "Start to ready, ms",
    "Label to enrolled pod, median ms",
    "Endpoint change to effect, median ms",
    "The same, p99 ms",
    "Agent's CPU for one endpoint change, µs",
    "Agent's CPU for one new Service, with 21 pods, µs",
];

fn main() -> Result<()> {
    seal()?;
    let (small, large) = (measure(1_000)?, measure(10_000)?);
    println!("| | 1,000 Services | 10,000 Services | Ratio |\n|---|--:|--:|--:|");
    for (row, (small, large)) in ROWS.iter().zip(small.into_iter().zip(large)) {
        println!("| {row} | {small:.1} | {large:.1} | {:.1} |", large / small);
    }
    let [_, peak, .., p99, _, _] = large;
    if peak <= 80.0 && p99 < 100.0 {
        Ok(())
    } else {
        Err("over 80 MiB, or over 100 ms at p99".into())
    }
}

fn measure(services: u32) -> Result<[f64; ROWS.len()]> {
    let mut cluster = Cluster::new(KubeProxy::Iptables)?;
    let backends = [cluster.pod("default/a")?, cluster.pod("default/b")?];
    for backend in &backends {
        Server::start(backend, &backend.name, &backend.addresses, &[80])?;
    }
    let pods =
        (0..=ENROLMENTS).map(|n| cluster.pod(&format!("shop/p{n}"))).collect::<Result<Vec<_>>>()?;
    let folder = cluster.scratch.path().join("netns");
    fs::create_dir(&folder)?;
    pods.iter()
        .enumerate()
        .try_for_each(|(n, pod)| symlink(pod.path(), folder.join(n.to_string())))?;

    let hub = start_hub(&cluster.node)?;
    let settings = Settings { service_cidrs: vec!["10.0.0.0/16".parse()?], ..Settings::default() };
    let put = |objects: Vec<Object>| {
        hub.apply(Update::Changes {
            settings: settings.clone(),
            changes: objects.into_iter().map(Change::Put).collect(),
        })
    };
    let probed = Name::new("default", "probed");
    let lead_to = |backend: &Host| slice(&probed, [backend.addresses[0]].into_iter());
    put((0..services).flat_map(deployment).collect())?;
    put(vec![service(&probed, PROBED_IP.into()), lead_to(&backends[0]), local(&pods[0])])?;
    put(vec![Object::Namespace(Arc::new(Namespace {
        name: "shop".into(),
        ..Namespace::default()
    }))])?;

    let flags =
        ["--destination", "http://127.0.0.1:8443", "--netns-dir", &folder.to_string_lossy()];
    let start = Instant::now();
    let agent = Agent::start(Command::new(env!("CARGO_BIN_EXE_rhumb")), &cluster, &[], &flags)?;
    let ready = milliseconds(start);

    let mut client = pods[0].http((PROBED_IP, 80))?;
    let mut effects = Vec::new();
    for backend in backends.iter().cycle().skip(1).take(CHANGES) {
        let change = || put(vec![lead_to(backend)]);
        effects.push(time_until(change, || Ok(client.get("/")?.1.starts_with(&backend.name)))?);
    }
    let cpu_of = |count: u32, change: &dyn Fn(u32) -> Vec<Object>| {
        let before = agent.process.cpu()?;
        for n in 0..count {
            put(change(n))?;
            thread::sleep(Duration::from_millis(if count > 100 { 2 } else { 100 }));
        }
        Result::Ok((agent.process.cpu()? - before).as_secs_f64() * 1e6 / f64::from(count))
    };
    let one_endpoint =
        cpu_of(1000, &|n| vec![slice(&name(n), (1..ENDPOINTS).map(|i| pod_address(n, i)))])?;

    let mut enrolments = Vec::new();
    for pod in &pods[1..] {
        // The node refuses an alias until the pod is enrolled.
        let answered = || {
            Ok(pod.ask(Transport::Tcp, ([242, 0, 250, 1], 80)).to_string().starts_with("default/"))
        };
        enrolments.push(time_until(|| put(vec![local(pod)]), answered)?);
    }
    let one_service = cpu_of(20, &|n| deployment(services + n))?;

    let status = fs::read_to_string(format!("/proc/{}/status", agent.process.0.id()))?;
    let mebibytes = |field: &str| {
        let value = status.split_once(field).and_then(|(_, rest)| rest.split_whitespace().next());
        Result::Ok(value.ok_or("no such field")?.parse::<f64>()? / 1024.0)
    };
    let [enrol, effect, p99] =
        [quantile(&mut enrolments, 0.5), quantile(&mut effects, 0.5), quantile(&mut effects, 0.99)];
    Ok([
        mebibytes("VmRSS:")?,
        mebibytes("VmHWM:")?,
        ready,
        enrol,
        effect,
        p99,
        one_endpoint,
        one_service,
    ])
}

/// The real gRPC server, on the node, with this process in place of the API server's watches.
fn start_hub(node: &Host) -> Result<SnapshotStore> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener =
        node.run(|| runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:8443")))?;
    let hub = SnapshotStore::default();
    let serving = serve(listener, hub.clone(), None);
    thread::spawn(move || runtime.block_on(serving));
    Ok(hub)
}

fn time_until(
    change: impl FnOnce() -> std::result::Result<(), String>,
    mut done: impl FnMut() -> Result<bool>,
) -> Result<f64> {
    let start = Instant::now();
    change()?;
    while !done()? {
        if start.elapsed() > CHANGE_TIMEOUT {
            return Err("a change had no effect".into());
        }
        thread::sleep(Duration::from_micros(200));
    }
    Ok(milliseconds(start))
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

fn quantile(values: &mut [f64], fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * fraction) as usize]
}

/// A labelled pod on this node.
fn local(pod: &Host) -> Object {
    let labels = [("rhumb.dev/mesh".into(), "enabled".into())].into();
    let (name, addresses) = (pod.name.as_str().into(), pod.addresses.into());
    Object::Pod(Arc::new(Pod {
        name,
        addresses,
        details: Some(Box::new(PodDetails {
            node: "node1".into(),
            labels,
            ..PodDetails::default()
        })),
        ..Pod::default()
    }))
}
