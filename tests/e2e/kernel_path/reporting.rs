//! What the metrics and the commands say of connections that never met the agent.

use std::{io::Write, sync::atomic::Ordering::Relaxed, thread};

use rhumb_sandbox::Agent;
use serde_json::json;

use super::{Rig, ask};
use crate::{
    operator::Operator,
    support::{APP, accept, becomes, carries, eventually, rhumb, run},
};

#[test]
fn every_connection_is_counted_once_whether_or_not_it_is_sampled() {
    let rig = Rig::new(2, "tcp");
    let counts = rig.spread(300);
    let open = [(); 3].map(|()| rig.client.connect(APP).unwrap());
    let series = r#"rhumb_connections_total{service="default/app",port="7000",family="ipv4",protocol="tcp"}"#;
    becomes(|| [series, "rhumb_open_connections"].map(|series| rig.metric(series)), [303, 3]);

    let operator = Operator(&rig.cluster, &rig.agent);
    let edges = operator.json(&["edges"])["edges"].as_array().unwrap().clone();
    let total = |name: &str| edges.iter().map(|edge| edge[name].as_u64().unwrap()).sum::<u64>();
    assert_eq!((edges.len(), total("openConnections")), (counts.len(), 3), "{edges:?}");
    assert_eq!(rig.metric("rhumb_flows_total"), 303);
    assert!(operator.words(&["edges", "--to=svc/app"]).contains("app-1"));
    drop(open);
    becomes(|| rig.metric("rhumb_open_connections"), 0);
}

#[test]
fn the_bytes_are_those_of_the_streams() {
    let mut rig = Rig::new(0, "tcp");
    let (_backend, listener) = rig.add_listener();
    for address in rhumb_sandbox::twin(APP.0) {
        let (client, server) = (rig.client.connect((address, APP.1)).unwrap(), accept(&listener));
        carries(&client, &server, [1; 100]);
        carries(&server, &client, vec![2; 1 << 20]);
    }
    // A busy machine may send a few segments twice.
    let [sent, received] =
        ["sent", "received"].map(|way| rig.metric(&format!("flow_{way}_bytes_total")));
    assert!(
        (200..=600).contains(&sent) && (2 << 20..(2 << 20) + (256 << 10)).contains(&received),
        "{sent} {received}"
    );
}

#[test]
fn a_long_connection_is_counted_to_its_end_by_conntrack_and_by_the_next_agent_too() {
    let mut rig = Rig::new(1, "tcp");
    let stream = rig.client.connect(APP).unwrap();
    let is_long = |rig: &Rig| {
        run(&rig.client, "cat", &["/proc/thread-self/net/nf_conntrack"]).contains("mark=288")
    };
    eventually("it is marked as long", || {
        (0..50).all(|_| ask(&stream).is_from_kernel) && is_long(&rig)
    });
    let sent_by = |rig: &Rig, calls| {
        let before = rig.metric("flow_sent_bytes_total");
        (0..calls).for_each(|_| _ = ask(&stream));
        rig.metric("flow_sent_bytes_total") - before
    };
    // Each call sends five bytes. A busy machine may send a few twice.
    assert!((5000..5100).contains(&sent_by(&rig, 1000)));

    rig.agent.process.kill().unwrap();
    rig.agent = Agent::start(rhumb(), &rig.cluster, &[&rig.client], &[]).unwrap();
    (0..1000).for_each(|_| _ = ask(&stream));
    drop(stream);
    assert!((5000..5100).contains(&rig.metric("flow_sent_bytes_total")));
}

#[test]
fn top_has_the_calls_and_the_latency_and_names_an_endpoint_that_hangs() {
    let rig = Rig::new(1, "tcp");
    let operator = Operator(&rig.cluster, &rig.agent);
    rig.backends[0].delay_millis.store(20, Relaxed);
    let top = thread::scope(|scope| {
        let top = scope.spawn(|| operator.json(&["top"]));
        while !top.is_finished() {
            ask(&rig.client.connect(APP).unwrap());
        }
        top.join().unwrap()
    });
    let service = &top["services"][0];
    assert_eq!(
        (&service["name"], &service["errorRatio"]),
        (&json!("default/app:7000"), &json!(0.0))
    );
    let figure = |name: &str| service[name].as_f64().unwrap();
    assert!(
        figure("latencySeconds") > 0.01 && (1.0..=60.0).contains(&figure("callsPerSecond")),
        "{service}"
    );

    rig.backends[0].delay_millis.store(60_000, Relaxed);
    let mut waiting = Vec::new();
    eventually("it is seen to hang", || {
        waiting.push_mut(rig.client.connect(APP).unwrap()).write_all(b"ping\n").unwrap();
        operator.words(&["top", "--once"]).contains("still waiting")
    });
}

#[test]
fn explain_gives_the_kernels_shares() {
    let rig = Rig::new(2, "tcp");
    let said =
        Operator(&rig.cluster, &rig.agent).words(&["explain", "10.0.2.2:7000", "--from=shop/test"]);
    let [first, second] = [0, 1].map(|i| rig.backends[i].pod.addresses[0]);
    let note = format!("with no proxy: 50.0% to {first}:7000, 50.0% to {second}:7000");
    assert!(said.contains(&note), "{said}");
}
