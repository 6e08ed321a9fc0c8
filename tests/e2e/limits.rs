//! What one pod can take of the agent.

use std::{io::Write, net::TcpStream, process::Command, thread, time::Duration};

use rhumb_sandbox::{Agent, KubeProxy, Overlap, Transport::Tcp, WEB};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::{APP, Rig, abort, descriptors, eventually, metric, overlap, read_head, rhumb};

/// Connections that have each had a reply, until one is refused.
fn flood(network: &Overlap) -> Vec<rhumb_sandbox::HttpClient> {
    let open = |_| {
        let mut client = network.client.http(WEB).ok()?;
        client.get("/").ok().map(|_| client)
    };
    (0..1000).map_while(open).collect()
}

#[test]
fn a_pod_that_opens_too_many_connections_is_refused_alone_and_named() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, plain, .. } = &network;
    let mut few_descriptors = Command::new("prlimit");
    few_descriptors.arg("--nofile=400:400").arg(rhumb().get_program());
    for (program, flag, most) in [
        (rhumb(), "--max-connections-per-pod=50", 50),
        (few_descriptors, "--workers=1", 400 * 3 / 4 / 2 * 4 / 5),
    ] {
        let agent = Agent::start(program, cluster, &[client, plain], &[flag]).unwrap();
        let held = flood(&network);
        assert_eq!(held.len(), most);
        assert!(plain.ask(Tcp, WEB).to_string().starts_with("web-"));
        let limited = |pod| metric(&agent, cluster, &format!("limited_total{{workload=\"{pod}\""));
        assert_eq!((limited("shop/test"), limited("shop/plain")), (1, 0));
        assert!(agent.log().contains("over a limit"));
        drop(held);
        eventually("the pod is served again", || {
            client.ask(Tcp, WEB).to_string().starts_with("web-")
        });
    }
}

#[test]
fn running_out_of_descriptors_neither_spins_nor_kills_the_agent() {
    let network = overlap(KubeProxy::Iptables);
    let mut agent = Agent::start(rhumb(), &network.cluster, &[&network.client], &[]).unwrap();
    let pid = Some(Pid::from_child(&agent.process.0));
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let few = Rlimit { current: Some(descriptors(&agent) as u64 + 10), maximum };
    let plenty = prlimit(pid, Resource::Nofile, few).unwrap();
    let held: Vec<_> = (0..100).filter_map(|_| network.client.connect(WEB).ok()).collect();
    eventually("accepting fails", || agent.log().contains("cannot accept"));
    // Long enough for the rules to be inspected. A loop that spun would use all of it.
    let before = agent.process.cpu().unwrap();
    thread::sleep(Duration::from_secs(3));
    assert!(agent.process.cpu().unwrap() - before < Duration::from_millis(500));
    assert!(agent.log().lines().count() < 20, "{}", agent.log());
    drop(held);
    prlimit(pid, Resource::Nofile, plenty).unwrap();
    eventually("it serves again", || {
        network.client.ask(Tcp, WEB).to_string().starts_with("web-")
            && agent.get(&network.cluster, "/ready").is_ok_and(|(status, _)| status == 200)
    });
    assert!(metric(&agent, &network.cluster, "rhumb_requests_total") > 0);
    assert_eq!(agent.process.0.try_wait().unwrap(), None);
}

#[test]
fn retries_stop_when_their_budget_is_spent() {
    let rig = Rig::new(8, "http");
    rig.serve(|_, stream| {
        read_head(&stream);
        abort(stream);
    });
    let call = |mut client: &TcpStream| {
        let _ = client.write_all(b"GET / HTTP/1.1\r\n\r\n");
        assert_eq!(read_head(client), None);
    };
    // Each call could be sent twice more, and the budget is 1,000 and a fifth of the calls.
    let limited = || rig.metric(r#"workload="shop/test",limit="retries""#);
    // The budget fills again with time, and one caller on a busy machine might not outrun that.
    let caller = || (0..20).for_each(|_| rig.client.connect(APP).iter().for_each(call));
    let is_spent = (0..50).any(|_| {
        thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(caller))));
        limited() > 0
    });
    assert!(is_spent);
    assert!(rig.metric("rhumb_retries_total") >= 1000);
    assert!(rig.metric("rhumb_ejected_endpoints") <= 4);
}

#[test]
fn a_pod_may_hold_only_so_many_long_unfinished_heads() {
    let rig = Rig::new(1, "http");
    let _listener = rig.listen(0);
    let open = |_| {
        let mut client = rig.connect();
        write!(client, "GET / HTTP/1.1\r\nA: {}", "b".repeat(20_000)).map(|()| client).unwrap()
    };
    let _held: Vec<_> = (0..300).map(open).collect();
    eventually("the rest are refused", || rig.metric(r#"limit="header_bytes""#) == 300 - 256);
}
