//! Strict mode and AuthorizationPolicy, at the receiving pod.

use std::{
    fs::{self, File},
    io::ErrorKind::ConnectionReset,
    net::{SocketAddr, TcpListener},
    thread,
};

use rhumb_sandbox::{Answer, Host, Transport::Tcp, raise_descriptor_limit};

use crate::{
    pki::Pair,
    support::{APP, accept, carries, ending, eventually, listen, rhumb, run},
};

const PORTS: [u16; 2] = [APP.1, APP.1 + 1];

pub const STRICT: &str =
    "{kind: Namespace, metadata: {name: default, labels: {rhumb.dev/mtls: strict}}}";

/// Whether a host is answered on each of the application's ports, in both families.
fn reach(pair: &Pair, from: &Host) -> [bool; 2] {
    PORTS.map(|port| {
        let [v4, v6] =
            pair.app.addresses.map(|to| matches!(from.ask(Tcp, (to, port)), Answer::From(..)));
        assert_eq!(v4, v6, "{} to port {port}", from.name);
        v4
    })
}

pub fn policy(spec: &str) -> String {
    format!(
        "{{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {{name: p, namespace: default}}, spec: {{{spec}}}}}"
    )
}

#[test]
fn strict_mode_lets_in_only_mtls_the_node_and_exempt_ports_even_with_no_agent() {
    let pair = Pair::new();
    let agent = pair.enrol(&["--mtls=strict"]);
    let all = || [&pair.client, &pair.cluster.node, &pair.plain].map(|from| reach(&pair, from));
    assert_eq!(all(), [[true; 2], [true; 2], [false; 2]]);
    assert_eq!(pair.cluster.node.ask(Tcp, pair.at(9)), Answer::Refused);
    eventually("it is logged", || pair.refusals(&agent, "plaintext") == 4);
    assert!(agent.log().contains("the mode is strict"));
    let exempt = "{apiVersion: v1, kind: Namespace, metadata: {name: default, annotations: {rhumb.dev/plaintext-ports: '7001'}}}";
    pair.write(&agent, exempt);
    assert_eq!(all(), [[true; 2], [true; 2], [false, true]]);
    drop(agent);
    assert_eq!(all(), [[false, true], [true; 2], [false, true]]);
}

#[test]
fn a_client_that_the_node_masquerades_is_not_taken_for_a_probe() {
    let pair = Pair::new();
    let node_port = SocketAddr::new(pair.cluster.node.addresses[0], 30000);
    let rules = format!(
        "table ip ports {{ chain d {{ type nat hook prerouting priority -100; tcp dport 30000 dnat to {}; }};
         chain s {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}; }}",
        pair.at(APP.1)
    );
    run(&pair.cluster.node, "nft", &[&rules]);
    assert_eq!(pair.cluster.onprem.ask(Tcp, node_port), Answer::From("app".into(), node_port.ip()));
    let agent = pair.enrol(&[]);
    let open = |from: &Host, to| {
        let mut client = from.http(to).unwrap();
        client.get("/").map(|_| client).unwrap()
    };
    let (mut outsider, mut probe) =
        (open(&pair.cluster.onprem, node_port), open(&pair.cluster.node, pair.at(APP.1)));
    pair.write(&agent, STRICT);
    assert_eq!(outsider.get("/").unwrap_err().kind(), ConnectionReset);
    assert_eq!(probe.get("/").unwrap().0, 200);

    assert_eq!(pair.cluster.onprem.ask(Tcp, node_port), Answer::Refused);
    eventually("it is counted", || pair.refusals(&agent, "plaintext") == 1);
    assert!(agent.log().contains("plaintext on port 7000"));
    assert_eq!(pair.client.ask(Tcp, APP).to_string(), "app");
}

#[test]
fn a_policy_allows_its_callers_on_its_ports_and_holds_with_no_agent() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    let [v4, v6] = pair.plain.addresses;
    let both = || [&pair.client, &pair.plain].map(|from| reach(&pair, from));
    for (spec, wanted) in [
        ("allow: {serviceAccounts: [shop/default]}".to_owned(), [[true; 2], [false; 2]]),
        ("allow: {serviceAccounts: [shop/admin]}".into(), [[false; 2], [false; 2]]),
        ("ports: [7001], allow: {namespaces: [shop, other]}".into(), [[true; 2], [true, false]]),
        ("podSelector: {matchLabels: {app: x}}, allow: {}".into(), [[true; 2], [true; 2]]),
        (format!("ports: [7000], allow: {{cidrs: ['{v4}', '{v6}']}}"), [[false, true], [true; 2]]),
        ("ports: [7000], allow: {namespaces: [shop]}".into(), [[true; 2], [false, true]]),
    ] {
        pair.write(&agent, &policy(&spec));
        assert_eq!(both(), wanted, "{spec}");
    }
    assert!(
        agent.log().contains("shop/default on port 7000: AuthorizationPolicy default/p does not")
    );
    drop(agent);
    assert_eq!(both(), [[false, true]; 2]);
}

#[test]
fn audit_only_reports_and_enforcing_closes_what_it_forbids() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    pair.write(&agent, &policy("mode: audit, ports: [7000], allow: {}"));
    let open = |port| [&pair.client, &pair.plain].map(|from| from.http(pair.at(port)).unwrap());
    let [mut forbidden, mut kept] = PORTS.map(open);
    forbidden
        .iter_mut()
        .chain(&mut kept)
        .for_each(|client| assert_eq!(client.get("/").unwrap().0, 200));
    eventually("both are audited", || pair.refusals(&agent, "audit") == 2);
    pair.write(&agent, &policy("ports: [7000], allow: {}"));
    for client in &mut forbidden {
        eventually("it is closed", || {
            client.get("/").is_err_and(|error| error.kind() == ConnectionReset)
        });
    }
    kept.iter_mut().for_each(|client| assert_eq!(client.get("/").unwrap().0, 200));

    // What the agent has delivered looks like plaintext to the application, and must be left alone.
    pair.write(&agent, &policy("allow: {namespaces: [shop]}"));
    let [mutual, plaintext] = &mut kept;
    assert!(mutual.get("/").is_ok() && plaintext.get("/").is_err());
}

#[test]
fn a_stricter_rule_leaves_the_pods_own_calls_open() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    let targets = pair.app.addresses.map(|address| SocketAddr::new(address, APP.1));
    let mut calls = [APP.into(), targets[0], targets[1]].map(|to| pair.client.http(to).unwrap());
    let strict = "{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {rhumb.dev/mtls: strict}}}";
    for stricter in [strict, &policy("allow: {}").replace("default", "shop")] {
        calls.iter_mut().for_each(|call| assert_eq!(call.get("/").unwrap().0, 200));
        pair.write(&agent, stricter);
        assert!(
            run(&pair.client, "nft", &["list table inet rhumb_inbound"]).contains("chain gate")
        );
    }
    calls.iter_mut().for_each(|call| assert_eq!(call.get("/").unwrap().0, 200));
}

#[test]
fn a_rule_change_spares_the_mtls_connections_that_are_delivered_during_it() {
    raise_descriptor_limit(2000).unwrap();
    let pair = Pair::new();
    let agent = pair.enrol(&["--mtls=strict"]);
    // The two ends of an IPv4 delivery to this listener are listed at different times.
    let listener = listen(&pair.app, 7100);
    thread::scope(|scope| {
        let changing = scope.spawn(|| {
            for port in 8000..8040 {
                pair.write(&agent, &policy(&format!("ports: [{port}], allow: {{}}")));
            }
        });
        let open = |_| (pair.client.connect(pair.at(7100)).unwrap(), accept(&listener));
        while !changing.is_finished() {
            let held: Vec<_> = (0..200).map(open).collect();
            held.iter().for_each(|(client, server)| carries(server, client, "\0"));
        }
    });
    assert!(!agent.log().contains("now forbidden"), "{}", agent.log());
}

#[test]
fn a_policy_closes_a_connection_from_before_the_pod_left_and_came_back() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    let listener = pair.app.run(|| TcpListener::bind("0.0.0.0:7100")).unwrap();
    let (client, server) = (pair.client.connect(pair.at(7100)).unwrap(), accept(&listener));
    let observed = "{apiVersion: v1, kind: Namespace, metadata: {name: default, labels: {rhumb.dev/mesh: observe}}}";
    for yaml in [observed, &policy("allow: {namespaces: [shop]}")] {
        pair.write(&agent, yaml);
        carries(&client, &server, "\0");
    }
    assert_eq!(pair.handshakes(&agent), 1);
    pair.write(&agent, &policy("allow: {}"));
    assert_eq!(ending(&client), Some(ConnectionReset));
}

#[test]
fn a_policy_refuses_an_mtls_caller_that_the_node_masquerades() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    pair.write(&agent, &policy("allow: {}"));
    assert!(!matches!(pair.client.ask(Tcp, pair.at(APP.1)), Answer::From(..)));
    let rules = "table ip masq { chain s { type nat hook postrouting priority 100;
        tcp dport 7000 masquerade; }; }";
    run(&pair.cluster.node, "nft", &[rules]);
    assert!(!matches!(pair.plain.ask(Tcp, pair.at(APP.1)), Answer::From(..)));
    let answer = pair.client.ask(Tcp, pair.at(APP.1));
    assert!(!matches!(answer, Answer::From(..)), "{answer:?}");
}

#[test]
fn strict_mode_holds_in_a_pod_that_the_next_agent_cannot_enrol() {
    let pair = Pair::new();
    drop(pair.enrol(&["--mtls=strict"]));
    assert_eq!(pair.plain.ask(Tcp, pair.at(APP.1)), Answer::Refused);
    // The pod has no loopback address for the agent's listener.
    run(&pair.app, "ip", &["address", "delete", "127.0.0.1/8", "dev", "lo"]);

    let log = pair.cluster.scratch.path().join("next.log");
    let mut next = rhumb();
    next.args(["agent", "--node-name=node1", "--admin=127.0.0.1:0", "--mtls=strict"]);
    next.arg(pair.issuer.flag()).arg("--manifests").arg(pair.cluster.manifests());
    next.arg(format!("--pod=default/app={}", pair.app.path().display()));
    let _next = pair.cluster.node.spawn(next.stderr(File::create(&log).unwrap())).unwrap();
    let read = || fs::read_to_string(&log).unwrap();
    eventually("it has synced", || read().contains("synced"));
    assert_eq!(pair.plain.ask(Tcp, pair.at(APP.1)), Answer::Refused, "{}", read());
}

#[test]
fn a_forbidden_connection_is_closed_though_its_listener_has_gone() {
    let pair = Pair::new();
    let open = |port: u16| {
        let listener = listen(&pair.app, port);
        (pair.plain.connect(pair.at(port)).unwrap(), accept(&listener))
    };
    let from_before_enrolment = open(9000);
    let agent = pair.enrol(&[]);
    let connections = [from_before_enrolment, open(9001), open(50_051)];
    pair.write(&agent, STRICT);
    for (client, _server) in &connections {
        assert_eq!(ending(client), Some(ConnectionReset));
    }
}
