//! Where requests go.

use std::{collections::BTreeSet, io::Write, net::SocketAddr, sync::Arc, time::Duration};

use rhumb_sandbox::{Agent, Answer, KubeProxy, Overlap, Server, Transport::Tcp, WEB, twin};

use crate::support::{
    APP, Rig, applied, enrol, eventually, metric, overlap, read_head, rhumb, run,
};

fn requests(network: &Overlap) -> Vec<u64> {
    network.web.iter().map(|(_, server)| server.take_requests()).collect()
}

fn a_bad_backend_gets_under_one_percent(delay: Duration, status: u16) {
    let network = overlap(KubeProxy::Iptables);
    network.web[2].1.behave(delay, status);
    let _agent = enrol(&network, &[]);
    let report = run(&network.client, "h2load", &["--h1", "-c4", "-n10000", "http://10.0.1.1/"]);
    let requests = requests(&network);
    assert_eq!(requests.iter().sum::<u64>(), 10_000, "{report}");
    assert!(requests[2] < 100, "{requests:?}");
}

#[test]
fn a_backend_50_ms_slower_gets_under_one_percent() {
    a_bad_backend_gets_under_one_percent(Duration::from_millis(50), 200);
}

#[test]
fn a_backend_that_answers_503_at_once_gets_under_one_percent() {
    a_bad_backend_gets_under_one_percent(Duration::ZERO, 503);
}

#[test]
fn one_connections_requests_are_spread_over_pooled_connections_from_the_pods_address() {
    let network = overlap(KubeProxy::Iptables);
    let agent = enrol(&network, &[]);
    for family in [0, 1] {
        let mut client = network.client.http(SocketAddr::new(twin(WEB.0)[family], 80)).unwrap();
        for _ in 0..500 {
            let (_, body) = client.get("/").unwrap();
            assert!(body.ends_with(&format!(" {}\n", network.client.addresses[family])), "{body}");
        }
        assert!(requests(&network).iter().all(|count| *count > 0));
    }
    assert!(network.web.iter().map(|(_, server)| server.take_connections()).sum::<u64>() < 30);
    assert_eq!(
        metric(&agent, &network.cluster, r#"rhumb_requests_total{service="default/web",port="80""#),
        1000
    );
}

#[test]
fn a_failed_connect_is_tried_again_on_another_endpoint() {
    for port_name in ["main", "http", "tcp"] {
        let rig = Rig::new(3, port_name);
        // The first refuses, and the second never answers.
        run(
            &rig.backends[1],
            "nft",
            &[
                "table inet t { chain c { type filter hook input priority 0; tcp dport 7000 drop; }; }",
            ],
        );
        Server::start(&rig.backends[2], "last", &rig.backends[2].addresses, &[APP.1]).unwrap();
        for _ in 0..20 {
            assert_eq!(rig.client.ask(Tcp, APP).to_string(), "last", "{port_name}");
        }
        assert!((1..10).contains(&rig.metric("connect_failures_total")));
    }
}

#[test]
fn one_callers_blocked_connects_condemn_no_endpoint_for_the_others() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, plain, web } = &network;
    let block = format!(
        "table inet t {{ chain c {{ type filter hook input priority 0; ip saddr {} reject; }}; }}",
        client.addresses[0]
    );
    run(&web[0].0, "nft", &[&block]);
    let agent = Agent::start(rhumb(), cluster, &[client, plain], &[]).unwrap();
    for (pod, reaches_it) in [(client, false), (plain, true)] {
        let mut connection = pod.http(WEB).unwrap();
        (0..200).for_each(|_| assert_eq!(connection.get("/").unwrap().0, 200));
        assert_eq!(requests(&network)[0] > 0, reaches_it);
    }
    assert!(metric(&agent, cluster, "connect_failures_total") > 0);
}

#[test]
fn an_open_connection_follows_the_endpoints_and_a_service_with_none_refuses() {
    let mut rig = Rig::new(2, "http");
    let start = |i: usize| {
        Server::start(&rig.backends[i], &i.to_string(), &rig.backends[i].addresses, &[APP.1])
            .unwrap()
    };
    let _servers: [Arc<Server>; 2] = [start(0), start(1)];
    let mut client = rig.client.http(APP).unwrap();
    for only in [0, 1, 0] {
        rig.cluster.services[0].endpoints = vec![rig.backends[only].addresses];
        rig.publish();
        (0..20).for_each(|_| assert!(client.get("/").unwrap().1.starts_with(&only.to_string())));
    }
    rig.cluster.services[0].endpoints.clear();
    rig.publish();
    assert_eq!(rig.client.ask(Tcp, APP), Answer::Refused);
    // The client keeps its own connection for as long as it likes, as it would with no mesh.
    drop(client);
    eventually("pooled connections to removed endpoints close", || {
        run(&rig.backends[0], "ss", &["-Htn"]).is_empty()
    });
}

#[test]
fn client_ip_affinity_keeps_a_pod_on_one_backend() {
    let mut network = overlap(KubeProxy::Iptables);
    let agent = enrol(&network, &["--workers=2"]);
    network.cluster.services[2].spec = serde_json::json!({"sessionAffinity": "ClientIP"});
    applied(&agent, &network.cluster, || network.cluster.publish().unwrap());
    (0..100).for_each(|_| drop(network.client.ask(Tcp, WEB)));
    assert!(requests(&network).contains(&100));
}

/// A Service at `APP`'s port whose slices hold these addresses and pod UIDs.
fn slices(rig: &Rig, slices: &[&[(String, &str)]]) {
    let mut text = "{kind: Service, metadata: {name: many}, spec: {clusterIP: 10.0.3.3, ports: [{port: 7000}]}}".to_owned();
    for (i, slice) in slices.iter().enumerate() {
        let endpoints: String = slice
            .iter()
            .map(|(ip, uid)| format!("{{addresses: [{ip}], targetRef: {{uid: {uid}}}}},"))
            .collect();
        text += &format!(
            "\n---\n{{kind: EndpointSlice, metadata: {{name: many-{i}, labels: {{kubernetes.io/service-name: many}}}},
              ports: [{{port: 7000}}], endpoints: [{endpoints}]}}"
        );
    }
    applied(&rig.agent, &rig.cluster, || rig.cluster.write_manifest("many.yaml", &text).unwrap());
}

#[test]
fn deleting_one_of_two_slices_leaves_exactly_the_others_addresses_and_fails_no_request() {
    let rig = Rig::new(0, "main");
    // 150 addresses, of which the 76th is in both slices. The company's host has them all.
    let all: Vec<_> = (1..=150).map(|n| (format!("10.0.200.{n}"), "u")).collect();
    run(&rig.cluster.onprem, "ip", &["route", "add", "local", "10.0.200.0/24", "dev", "lo"]);
    let listener = rig.cluster.onprem.run(|| std::net::TcpListener::bind("0.0.0.0:7000")).unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let own = stream.local_addr().unwrap().ip().to_string();
            let reply = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{own}", own.len());
            std::thread::spawn(move || {
                while read_head(&stream).is_some() && stream.write_all(reply.as_bytes()).is_ok() {}
            });
        }
    });
    slices(&rig, &[&all[..76], &all[75..]]);
    let mut client = rig.client.http(([10, 0, 3, 3], 7000)).unwrap();
    let mut reached =
        |count| (0..count).map(|_| client.get("/").unwrap().1).collect::<BTreeSet<_>>();
    std::thread::scope(|scope| {
        let edit = scope.spawn(|| slices(&rig, &[&all[..76]]));
        while !edit.is_finished() {
            reached(10);
        }
    });
    assert_eq!(reached(3000), all[..76].iter().map(|(address, _)| address.clone()).collect());
}

#[test]
fn a_pod_that_takes_over_an_address_gets_none_of_the_last_ones_connections() {
    let rig = Rig::new(1, "main");
    let address = rig.backends[0].addresses[0];
    let server = Server::start(&rig.backends[0], "a", &[address], &[7000]).unwrap();
    slices(&rig, &[&[(address.to_string(), "x")]]);
    let mut client = rig.client.http(([10, 0, 3, 3], 7000)).unwrap();
    client.get("/").unwrap();
    slices(&rig, &[&[(address.to_string(), "y")]]);
    client.get("/").unwrap();
    assert_eq!(server.take_connections(), 2);
}
