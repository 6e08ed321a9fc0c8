//! How soon an agent starts, enrols a pod and follows an endpoint, in a cluster of many Services.

use std::{
    fs,
    os::unix::fs::symlink,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rhumb_destination::{Name, Namespace, Object, Pod, PodDetails};
use rhumb_fixtures::objects::{ENDPOINTS, deployment, name, pod_address, service, slice};
use rhumb_policy::MtlsMode;
use rhumb_sandbox::{Cluster, Host, KubeProxy, Result, Server, Transport};

use crate::{
    Plan,
    measure::{milliseconds, peak_mebibytes, quantile, resident_mebibytes, time_until},
    report::Row,
    rig::Rig,
};

const CHANGES: usize = 500;
const ENROLMENTS: usize = 20;
const PROBED_IP: [u8; 4] = [10, 0, 250, 1];

pub fn measure(plan: &Plan) -> Result<Vec<Row>> {
    let services = plan.size(10_000);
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

    cluster.publish()?;
    let rig = Rig::new(cluster, MtlsMode::Off)?;
    let put = |objects: Vec<Object>| rig.put(objects);
    let probed = Name::new("default", "probed");
    let lead_to = |backend: &Host| slice(&probed, [backend.addresses[0]].into_iter());
    put((0..services).flat_map(deployment).collect())?;
    put(vec![service(&probed, PROBED_IP.into()), lead_to(&backends[0]), local(&pods[0])])?;
    put(vec![Object::Namespace(Arc::new(Namespace {
        name: "shop".into(),
        ..Namespace::default()
    }))])?;

    let start = Instant::now();
    let agent =
        rig.agent(Command::new(&plan.rhumb), [], &["--netns-dir", &folder.to_string_lossy()])?;
    let ready = milliseconds(start.elapsed());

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

    Ok(vec![
        Row::new("The agent's resident memory, MiB", resident_mebibytes(&agent.process)?),
        Row::new("Its peak, MiB", peak_mebibytes(&agent.process)?).at_most(80.0),
        Row::new("Start to ready, ms", ready),
        Row::new("Label to enrolled pod, median ms", quantile(&mut enrolments, 0.5)),
        Row::new("Endpoint change to effect, median ms", quantile(&mut effects, 0.5)),
        Row::new("The same, p99 ms", quantile(&mut effects, 0.99)).at_most(100.0),
        Row::new("CPU for one endpoint change, µs", one_endpoint),
        Row::new("CPU for one new Service, with 21 pods, µs", one_service),
    ])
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
