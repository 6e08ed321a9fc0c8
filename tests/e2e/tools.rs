//! `status`, `tap`, `top` and `explain`, asking a real agent. `make test-cluster` has the API server.

use std::{
    net::UdpSocket,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use rhumb_sandbox::{
    Agent, EXCLUDED, KubeProxy, Overlap, Process,
    Transport::{Tcp, Udp},
    WEB,
};
use serde_json::{Value, json};

use crate::{
    names::company,
    operator::Operator,
    support::{enrol, eventually, overlap, rhumb, run},
};

pub const NAMES: &[(&str, [u8; 4])] = &[
    ("bar.onprem", [10, 0, 121, 215]),
    ("foo.default.svc.cluster.local", [10, 0, 121, 215]),
    ("far.example", [10, 1, 0, 2]),
];

/// The exit code, and all that it printed.
pub fn ask(network: &Overlap, agent: &Agent, args: &[&str]) -> (i32, String) {
    Operator(&network.cluster, agent).ask(args)
}

pub fn json(network: &Overlap, agent: &Agent, args: &[&str]) -> Value {
    Operator(&network.cluster, agent).json(args)
}

fn tap(network: &Overlap, agent: &Agent, args: &[&str]) -> (Process, impl Fn() -> String + use<>) {
    Operator(&network.cluster, agent).tap(args)
}

#[test]
fn tap_names_each_flow_and_leaves_no_rule_behind() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, web, .. } = &network;
    cluster.onprem.serve_names(NAMES).unwrap();
    let agent = enrol(&network, &["--external-domain=onprem"]);
    let is_logging = || {
        // The one rule that always logs copies DNS answers, for the names of hosts.
        run(client, "nft", &["list", "ruleset"]).matches(" log ").count() > 1
    };
    assert!(!is_logging());
    let (text, lines) = (tap(&network, &agent, &[]), tap(&network, &agent, &["-o", "json"]));
    let other = tap(&network, &agent, &["-n", "other"]);
    assert!(is_logging());
    for name in ["bar.onprem", "far.example"] {
        let address = client.look_up(name, &cluster.onprem).unwrap();
        assert_eq!(client.ask(Tcp, (address, 80)).to_string(), "on-prem");
    }
    client.ask(Udp, (cluster.onprem.addresses[1], 80));
    client.ask(Tcp, (web[0].0.addresses[0], 80));
    client.ask(Tcp, WEB);
    eventually("the last flow is shown", || {
        [text.1(), lines.1()]
            .iter()
            .all(|t| t.contains("default/web\"") || t.contains("default/web\n"))
    });
    let shown = text.1();
    let shown: Vec<_> = shown.lines().skip(1).map(|line| &line[9..]).collect();
    assert_eq!(
        shown,
        [
            "DNS      shop/test: bar.onprem is 10.0.121.215; the pod is told 241.0.121.215",
            "EXTERNAL shop/test -> bar.onprem:80 (241.0.121.215); sent past kube-proxy, shadows default/foo",
            "EXTERNAL shop/test -> far.example:80 (10.1.0.2); sent as dialled",
            "EXTERNAL shop/test -> [fd00:1::2]:80/udp; sent as dialled",
            &format!(
                "ENDPOINT shop/test -> {}:80; sent as dialled, pod default/web-0",
                web[0].0.addresses[0]
            ),
            "SERVICE  shop/test -> 10.0.1.1:80; balanced, Service default/web",
        ]
    );
    let flow: Value = serde_json::from_str(lines.1().lines().nth(2).unwrap()).unwrap();
    assert_eq!([&flow["event"], &flow["name"], &flow["class"]], ["flow", "bar.onprem", "external"]);
    assert!(!other.1().contains("shop/test"));
    drop((text, lines));
    eventually("the kernel stops logging", || !is_logging());
}

#[test]
fn a_tap_learns_names_where_there_is_no_rule_and_shows_odd_ones_as_text() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, .. } = &network;
    let agent = enrol(&network, &[]);
    let captures =
        || json(&network, &agent, &["status"])["agents"][0]["pods"][0]["capturesDns"] == true;
    assert!(!captures());
    let (mut process, printed) = tap(&network, &agent, &["--count=1", "--from=shop/test"]);
    let server = cluster.onprem.run(|| UdpSocket::bind("10.1.0.2:53")).unwrap();
    let socket = client.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    [&server, &socket]
        .iter()
        .for_each(|s| s.set_read_timeout(Some(Duration::from_secs(10))).unwrap());
    let question = b"\x06a\x1b[2J\n\x00\x00\x01\x00\x01";
    socket
        .send_to(&[b"\0\x01\x01\0\0\x01\0\0\0\0\0\0", &question[..]].concat(), "10.1.0.2:53")
        .unwrap();
    let (_, from) = server.recv_from(&mut [0; 512]).unwrap();
    let record = b"\xc0\x0c\0\x01\0\x01\0\0\0\x1e\0\x04\x0a\x01\0\x02";
    server
        .send_to(&[b"\0\x01\x81\x80\0\x01\0\x01\0\0\0\0", &question[..], record].concat(), from)
        .unwrap();
    socket.recv(&mut [0; 512]).unwrap();
    client.ask(Tcp, ([10, 1, 0, 2], 80));
    eventually("the tap ends", || process.0.try_wait().unwrap().is_some_and(|end| end.success()));
    assert!(printed().contains(r"shop/test -> a\x1b[2j\n:80 (10.1.0.2)"), "{:?}", printed());
    eventually("the capture ends with the tap", || !captures());
}

#[test]
fn a_tap_follows_its_node_from_one_agent_to_the_next() {
    let network = overlap(KubeProxy::Iptables);
    let mut old = enrol(&network, &[]);
    let (_tap, printed) = tap(&network, &old, &[]);
    let mut new = rhumb();
    new.args(["agent", "--node-name=node1", &format!("--admin={}", old.admin), "--manifests"]);
    new.arg(network.cluster.manifests())
        .arg(format!("--pod=shop/test={}", network.client.path().display()));
    let _new = network.cluster.node.spawn(new.stderr(std::process::Stdio::null())).unwrap();
    eventually("the new agent leads", || old.log().contains("a newer agent has taken over"));
    old.process.terminate().unwrap();
    old.process.0.wait().unwrap();
    eventually("the tap is back", || printed().matches("tapping 1 pod").count() == 2);
    network.client.ask(Tcp, WEB);
    eventually("it shows flows", || printed().contains("Service default/web"));
}

#[test]
fn top_tells_a_slow_endpoint_and_a_failing_one_from_the_rest() {
    let network = overlap(KubeProxy::Iptables);
    let agent = enrol(&network, &[]);
    assert!(
        ask(&network, &agent, &["top", "--seconds=1"]).1.starts_with("No enrolled pod has called")
    );
    network.web.iter().for_each(|(_, server)| server.behave(Duration::from_millis(20), 503));
    let (mut connection, enough) = (network.client.http(WEB).unwrap(), AtomicBool::new(false));
    let mut during_load = |args: &[&str]| {
        enough.store(false, Relaxed);
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..20_000)
                    .take_while(|_| !enough.load(Relaxed))
                    .for_each(|_| drop(connection.get("/")))
            });
            let printed = ask(&network, &agent, args).1;
            enough.store(true, Relaxed);
            printed
        })
    };
    let all: Value = serde_json::from_str(&during_load(&["top", "-o", "json"])).unwrap();
    let service = &all["services"][0];
    assert_eq!((&service["name"], &service["errorRatio"]), (&json!("default/web:80"), &json!(1.0)));
    let figure = |row: &Value, name: &str| row[name].as_f64().unwrap();
    assert!(figure(service, "latencySeconds") >= 0.02, "{service}");
    assert!((0.1..=60.0).contains(&figure(service, "callsPerSecond")), "{service}");

    network.web[1..].iter().for_each(|(_, server)| server.behave(Duration::from_millis(1), 200));
    eventually("the others have recovered", || {
        let all: Value = serde_json::from_str(&during_load(&["top", "-o", "json"])).unwrap();
        let rows = all["services"][0]["endpoints"].as_array().unwrap();
        assert_eq!(rows[0]["pod"], "default/web-0");
        rows[1..].iter().any(|row| {
            row["errorRatio"] == 0.0 && figure(row, "costSeconds") < figure(&rows[0], "costSeconds")
        })
    });
    let text = during_load(&["top", "--seconds=1"]);
    assert!(text.lines().count() == 7 && text.lines().all(|line| line.len() < 80), "{text}");
    assert_eq!(
        json(&network, &agent, &["top", "--seconds=1", "-n", "shop"])["services"],
        json!([])
    );
}

#[test]
fn explain_resolves_as_the_pod_would_through_its_search_list_and_cnames() {
    let (network, _server) = company();
    let agent = enrol(&network, &["--external-domain=onprem", "--exclude-cidr", EXCLUDED]);
    let asked = |target| ["explain", target, "--from=shop/test", "--nameserver=10.1.0.2"];
    let answer = json(&network, &agent, &asked("by-name.default:80"));
    assert_eq!(
        answer["resolution"]["names"],
        json!(["by-name.default.svc.cluster.local", "bar.onprem"])
    );
    assert_eq!(
        [&answer["dns"], &answer["class"], &answer["source"]["node"]],
        ["241.0.121.215", "external", "node1"]
    );
    let answer = json(&network, &agent, &asked("foo.default:80"));
    assert_eq!([&answer["dns"], &answer["service"]], ["242.0.121.215", "default/foo"]);
    // The lookup is made inside the pod, so the node need not be able to make one.
    run(
        &network.cluster.node,
        "nft",
        &[
            "add table inet t; add chain inet t c { type filter hook output priority 0; }; add rule inet t c udp dport 53 drop",
        ],
    );
    let text = ask(&network, &agent, &asked("bar.onprem:80")).1;
    assert!(text.contains("lookup   bar.onprem is 10.0.121.215, says 10.1.0.2\n"), "{text}");
    assert!(
        text.lines().last().unwrap().starts_with("  source   agent on node node1, synced "),
        "{text}"
    );

    for (args, wanted) in [
        (&asked("absent:80")[..], "tried as absent.shop.svc.cluster.local,"),
        (&["explain", "10.0.1.1:80", "--from=shop/absent"], "no pod shop/absent on node node1"),
        (&["explain", "10.0.1.1:80", "--cloak"], "an agent goes by its own source and policy"),
    ] {
        let (code, text) = ask(&network, &agent, args);
        assert!(code == 2 && text.contains(wanted), "{text}");
    }
    let outsider = json(&network, &agent, &["explain", "[fd00::121:215]:80", "--from=shop/plain"]);
    assert_eq!(outsider["source"]["inForce"], false);
}

#[test]
fn what_reveals_traffic_is_served_only_to_the_node_itself() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, plain, .. } = &network;
    let socket = cluster.scratch.path().join("admin");
    let mut agent = rhumb();
    agent.args(["agent", "--node-name=node1", "--admin=[::]:9440", "--admin-socket"]).arg(&socket);
    let _agent = cluster
        .node
        .spawn(
            agent.arg("--manifests").arg(cluster.manifests()).stderr(std::process::Stdio::null()),
        )
        .unwrap();
    let get = |from: &rhumb_sandbox::Host, to: std::net::IpAddr, page| {
        from.http((to, 9440)).and_then(|mut c| c.get(page)).map(|(status, _)| status).ok()
    };
    eventually("it is ready", || get(&cluster.node, [127, 0, 0, 1].into(), "/ready") == Some(200));
    for address in cluster.node.addresses {
        assert_eq!(get(plain, address, "/metrics"), Some(200));
        for page in ["/status", "/tap", "/top", "/explain?target=10.0.1.1:80"] {
            assert_eq!(get(plain, address, page), Some(403), "{page}");
        }
    }
    for address in ["127.0.0.1:9440", "[::1]:9440", socket.to_str().unwrap()] {
        let output = cluster.node.output(rhumb().args(["status", "--agent", address])).unwrap();
        assert!(output.stdout.starts_with(b"node1  ready"), "{output:?}");
    }
    let output = cluster.node.output(rhumb().args(["status", "--agent=127.0.0.1:9"])).unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("no agent answers at 127.0.0.1:9"));
}

#[test]
fn status_reads_the_nodes_chains_even_after_a_lookup_from_inside_a_pod() {
    let (network, _server) = company();
    let agent = enrol(&network, &["--keep-pod-address"]);
    let table = "table inet cni { chain early { type nat hook postrouting priority 100; oif != lo masquerade; }; }";
    run(&network.cluster.node, "nft", &[table]);
    for _ in 0..3 {
        let explain = ["explain", "foo.default:80", "--from=shop/test", "--nameserver=10.1.0.2"];
        assert_eq!(json(&network, &agent, &explain)["class"], "service");
        let chains = &json(&network, &agent, &["status"])["agents"][0]["earlierMasquerades"];
        assert_eq!(*chains, json!(["inet cni early"]));
    }
}

#[test]
fn status_names_the_foreign_chains_that_masquerade_first() {
    let network = overlap(KubeProxy::Iptables);
    let agent = enrol(&network, &["--keep-pod-address"]);
    let node = &network.cluster.node;
    let script = "iptables-nft -t nat -N IP-MASQ-AGENT; iptables-nft -t nat -N KUBE-POSTROUTING
        for chain in IP-MASQ-AGENT KUBE-POSTROUTING; do
            iptables-nft -t nat -A $chain ! -o lo -j MASQUERADE; iptables-nft -t nat -A POSTROUTING -j $chain
        done
        nft 'table inet cni { chain early { type nat hook postrouting priority 100; oif != lo masquerade; }
            chain late { type nat hook postrouting priority 120; oif != lo masquerade; }
        }'";
    run(node, "sh", &["-ec", script]);
    let chains = &json(&network, &agent, &["status"])["agents"][0]["earlierMasquerades"];
    assert_eq!(*chains, json!(["inet cni early", "ip nat IP-MASQ-AGENT"]));
    assert!(
        ask(&network, &agent, &["status"]).1.contains("ip nat IP-MASQ-AGENT masquerades before")
    );
}
