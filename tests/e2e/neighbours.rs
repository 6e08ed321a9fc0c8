//! A pod that takes all that it can of the agent, beside one that takes little.

use std::{net::UdpSocket, process::Command, sync::atomic::Ordering::Relaxed};

use rhumb_fixtures::{traffic, traffic::Running};
use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Service, raise_descriptor_limit, seal};

use crate::support::{APP, descriptors, eventually, metric, rhumb};

/// The quiet pod's Service.
const OTHER: ([u8; 4], u16) = ([10, 0, 2, 3], 7000);

/// `shop/greedy` calls [`APP`], and `shop/quiet` calls [`OTHER`], through one worker.
struct Neighbours {
    greedy: Host,
    quiet: Host,
    _servers: [Running; 2],
    agent: Agent,
    backends: [Host; 2],
    cluster: Cluster,
}

impl Neighbours {
    fn new(limit: u32, has_mtls: bool, server: fn(u16) -> Running) -> Self {
        seal().unwrap();
        raise_descriptor_limit(8192).unwrap();
        let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
        let pods = ["shop/greedy", "shop/quiet", "default/app", "default/other"];
        let [greedy, quiet, app, other] = pods.map(|name| cluster.pod(name).unwrap());
        [&greedy, &app].into_iter().for_each(|pod| pod.limit_tcp_buffers().unwrap());
        cluster.services =
            vec![Service::new("app", APP, [&app]), Service::new("other", OTHER, [&other])];
        cluster.publish().unwrap();
        let mut limited = Command::new("prlimit");
        limited.arg(format!("--nofile={limit}:{limit}")).arg(rhumb().get_program());
        let enrolled = &[&greedy, &quiet, &app, &other][..if has_mtls { 4 } else { 2 }];
        let flags = ["--workers=1", "--external-domain=onprem"];
        let agent = Agent::start(limited, &cluster, enrolled, &flags).unwrap();
        let _servers = [app.run(|| server(APP.1)), other.run(|| traffic::http1_server(OTHER.1))];
        Self { greedy, quiet, _servers, agent, backends: [app, other], cluster }
    }

    /// A series of the greedy pod's. `more` is its further labels.
    fn metric(&self, name: &str, more: &str) -> usize {
        metric(&self.agent, &self.cluster, &format!("rhumb_{name}{{workload=\"shop/greedy\"{more}"))
            as usize
    }

    /// Returns once each has stalled or failed.
    fn stall(&self, count: usize, start: fn(usize, std::net::SocketAddr) -> Running) -> Running {
        let load = self.greedy.run(|| start(count, APP.into()));
        eventually("all have begun", || load.answered() + load.failed() >= count);
        load
    }

    #[track_caller]
    fn others_are_served(&self) {
        let mut open: Vec<_> = (0..20).map(|_| self.quiet.http(OTHER).unwrap()).collect();
        open.iter_mut().for_each(|client| assert_eq!(client.get("/").unwrap().0, 200));
        assert_eq!(self.agent.get(&self.cluster, "/live").unwrap().0, 200);
        assert_eq!(metric(&self.agent, &self.cluster, "limited_total{workload=\"shop/quiet\""), 0);
    }
}

#[test]
fn a_quiet_pods_call_waits_for_little_of_a_busy_pods_downloads() {
    let pods = Neighbours::new(4096, true, traffic::http1_server);
    let load = pods.greedy.run(|| traffic::downloads(64, APP.into()));
    eventually("all have begun", || load.answered() >= 64);
    let mut client = pods.quiet.http(OTHER).unwrap();
    let call = |_| {
        let before = load.counts.bytes.load(Relaxed);
        client.get("/").unwrap();
        load.counts.bytes.load(Relaxed) - before
    };
    let mut overtaken_by: Vec<_> = (0..41).map(call).collect();
    overtaken_by.sort_unstable();
    // If each download had a turn at each of the call's four hops, that would be over 16 MiB.
    assert!(overtaken_by[20] < 4 << 20, "{overtaken_by:?}");
    assert!(overtaken_by[40] > 0);
}

#[test]
fn stalled_downloads_count_by_their_real_descriptors_and_only_their_pod_is_refused() {
    let pods = Neighbours::new(1024, false, traffic::http1_server);
    let idle = descriptors(&pods.agent);
    // With a pipe each, these would take every descriptor.
    let first = pods.stall(240, traffic::stalled_downloads);
    assert_eq!(first.failed(), 0);
    eventually("all that is open is counted, but for the worker's spare pipes", || {
        let uncounted =
            descriptors(&pods.agent).checked_sub(idle + pods.metric("pod_descriptors", ""));
        uncounted.is_some_and(|count| count <= 20) && pods.metric("pod_buffered_bytes", "") > 0
    });
    pods.others_are_served();

    let second = pods.stall(240, traffic::stalled_downloads);
    assert!(second.failed() >= 150 && pods.metric("limited_total", "") >= second.failed());
    pods.others_are_served();
    drop((first, second));
    eventually("nothing is left", || {
        pods.metric("pod_descriptors", "") + pods.metric("pod_buffered_bytes", "") == 0
    });
}

#[test]
fn lookups_to_a_silent_nameserver_take_only_their_own_pods_descriptors() {
    let pods = Neighbours::new(1024, false, traffic::http1_server);
    let _silent = pods.backends[0].run(|| UdpSocket::bind("0.0.0.0:53")).unwrap();
    let resolver = pods.greedy.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    eventually("the oldest lookups are dropped", || {
        for _ in 0..200 {
            resolver.send_to(&[0; 12], (pods.backends[0].addresses[0], 53)).unwrap();
        }
        pods.metric("limited_total", ",limit=\"lookups\"") > 500
    });
    assert!((500..700).contains(&pods.metric("pod_descriptors", "")));
    pods.others_are_served();
}

#[test]
fn pooled_connections_are_given_up_before_a_new_one_is_refused() {
    let pods = Neighbours::new(1024, false, traffic::http1_server);
    let idle = descriptors(&pods.agent);
    let mut clients: Vec<_> = (0..280).map(|_| pods.greedy.http(APP).unwrap()).collect();
    clients.iter_mut().for_each(|client| assert_eq!(client.get("/").unwrap().0, 200));
    // Their connections to the server go to the pool, and are of no use to a stream that is not HTTP.
    drop(clients);
    let stream = |_| {
        let mut stream = pods.greedy.connect(APP).unwrap();
        std::io::Write::write_all(&mut stream, b"\x01\r\n\r\n").unwrap();
        crate::support::expect(&stream, "HTTP/1.1 200");
        stream
    };
    eventually("the clients have gone", || pods.metric("pod_descriptors", "") <= 280);
    let _open: Vec<_> = (0..280).map(stream).collect();
    assert_eq!(pods.metric("limited_total", ""), 0);
    assert!(descriptors(&pods.agent) - idle < 2 * 280 + 20);
}

#[test]
fn stalled_streams_take_no_more_memory_than_their_limit_and_it_is_given_back() {
    let pods = Neighbours::new(4096, false, traffic::http2_server);
    let resident = || pods.agent.process.resident().unwrap() >> 20;
    let idle = resident();
    let load = pods.greedy.run(|| traffic::stalled_streams(1400, APP.into()));
    let mut peak = 0;
    // In steps, since an unoptimised agent on a busy machine takes long to read so much.
    for step in 1..=14 {
        eventually("more have begun", || {
            peak = peak.max(resident());
            load.answered() + load.failed() >= 100 * step
        });
    }
    eventually("the limit is reached", || {
        pods.metric("limited_total", ",limit=\"stream_bytes\"") > 0
    });
    let grown = peak.max(resident()) - idle;
    assert!((200..320).contains(&grown), "{grown} MiB");
    pods.others_are_served();
    drop(load);
    eventually("the memory is given back", || resident() < idle + 40);
}
