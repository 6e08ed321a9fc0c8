//! A cluster whose objects keep being replaced.

use std::{net::Ipv4Addr, sync::Arc, thread};

use rhumb_destination::{
    Change, Name, Object, Pod, Settings, Update,
    grpc::{SnapshotStore, serve},
};
use rhumb_fixtures::objects::{name, pod_address, service, slice};
use rhumb_sandbox::{Agent, Cluster, KubeProxy, Server, Transport::Tcp, seal};

use crate::support::{eventually, metric, rhumb};

const ROUNDS: u32 = 50;
const PODS_EACH: u32 = 1000;
/// What the allocator may keep. A leak of 170 bytes for a pod and its slice is more.
const MEMORY_SLACK: u64 = 4 << 20;

#[test]
fn memory_and_metric_series_level_off_as_50_000_pods_come_and_go() {
    seal().unwrap();
    let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
    let (client, backend) = (cluster.pod("shop/test").unwrap(), cluster.pod("default/a").unwrap());
    let _server = Server::start(&backend, &backend.name, &backend.addresses, &[80]).unwrap();

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let bind = || runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:8443"));
    let hub = SnapshotStore::default();
    let serving = serve(cluster.node.run(bind).unwrap(), hub.clone(), None);
    thread::spawn(move || runtime.block_on(serving));
    let service_cidrs = vec!["10.0.0.0/16".parse().unwrap()];
    let settings = Settings { service_cidrs, ..Settings::default() };
    let apply =
        |changes| hub.apply(Update::Changes { settings: settings.clone(), changes }).unwrap();
    apply(Vec::new());
    let flags = ["--destination", "http://127.0.0.1:8443", "--workers=1"];
    let agent = Agent::start(rhumb(), &cluster, &[&client], &flags).unwrap();

    let page = || agent.get(&cluster, "/metrics").unwrap().1;
    let has_services = |count| {
        eventually("the agent follows", || metric(&agent, &cluster, "rhumb_services ") == count);
    };
    // Each round's Service is called, so that it has series of its own.
    let round = |round: u32| {
        let called = Name::new("default", &format!("called-{round}"));
        let address = Ipv4Addr::from(0x0a00_0101 + round);
        let mut objects: Vec<_> =
            (round * PODS_EACH..(round + 1) * PODS_EACH).flat_map(pod_and_slice).collect();
        objects.push(slice(&called, [backend.addresses[0]].into_iter()));
        objects.push(service(&called, address.into()));
        let deletions = objects.iter().map(|object| Change::Delete(object.key())).collect();
        apply(objects.into_iter().map(Change::Put).collect());
        has_services(1);
        eventually("it answers", || client.ask(Tcp, (address, 80)).to_string() == backend.name);
        eventually("it has series", || page().contains(called.local()));
        // Those by caller outlast their Service, and have a cap and an expiry of their own.
        let lines = page().lines().filter(|line| !line.contains("caller=")).count();
        apply(deletions);
        has_services(0);
        (lines, agent.process.resident().unwrap())
    };
    let (lines, memory): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();

    // The least of the last rounds against the most of the first half: only steady growth fails.
    let (half, last) = (ROUNDS as usize / 2, ROUNDS as usize - 3);
    assert!(lines[last..].iter().min() <= lines[..half].iter().max(), "{lines:?}");
    let allowed = memory[..half].iter().max().unwrap() + MEMORY_SLACK;
    assert!(memory[last..].iter().any(|&bytes| bytes <= allowed), "{memory:?}");
}

fn pod_and_slice(n: u32) -> [Object; 2] {
    let (name, address) = (name(n), pod_address(n, 0));
    let (uid, addresses) = (name.as_str().into(), [address].into());
    let slice = slice(&name, [address].into_iter());
    [Object::Pod(Arc::new(Pod { name, uid, addresses, ..Pod::default() })), slice]
}
