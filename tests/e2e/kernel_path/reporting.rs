//! What the metrics and the commands say of connections that never met the agent.

use std::{io::Write, sync::atomic::Ordering::Relaxed, thread};

use serde_json::json;

use super::{Rig, ask};
use crate::{
    operator::Operator,
    support::{APP, accept, becomes, carries, eventually, listen},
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
    let backend = rig.cluster.pod("default/app").unwrap();
    let listener = listen(&backend, APP.1);
    rig.cluster.services[0].endpoints.push(backend.addresses);
    rig.publish();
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
