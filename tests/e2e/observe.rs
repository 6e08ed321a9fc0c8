//! Observe mode: nothing changes for the pod, and rhumb says what it would have done.

use std::{
    io::Write,
    net::TcpListener,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use rhumb_sandbox::{
    Agent, CELLS, EXCLUDED, KubeProxy, Overlap,
    Transport::{Tcp, Udp},
    WEB,
};
use serde_json::Value;

use crate::{
    support::{Stop, applied, enrol, eventually, metric, overlap, run},
    tools::{NAMES, ask, json},
};

const FOO: ([u8; 4], u16) = (CELLS[0].address, 80);
const FOO_NAME: &str = "foo.default.svc.cluster.local";

fn label(network: &Overlap, value: &str) {
    let namespace = format!(
        "{{kind: Namespace, metadata: {{name: shop, labels: {{rhumb.dev/mesh: {value}, rhumb.dev/mtls: strict}}}}}}"
    );
    network.cluster.write_manifest("shop.yaml", &namespace).unwrap();
}

fn observed(flags: &[&str]) -> (Overlap, Agent) {
    let network = overlap(KubeProxy::Iptables);
    network.cluster.onprem.serve_names(NAMES).unwrap();
    label(&network, "observe");
    let agent = enrol(&network, flags);
    (network, agent)
}

fn look_up(network: &Overlap, name: &str) -> String {
    network.client.look_up(name, &network.cluster.onprem).unwrap().to_string()
}

fn findings(network: &Overlap, agent: &Agent) -> Vec<String> {
    let status = json(network, agent, &["status"]);
    let line = |f: &Value| format!("{} {}", f["count"], f["message"].as_str().unwrap());
    status["agents"][0]["findings"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn an_observed_pod_fares_as_one_with_no_mesh_even_when_the_agent_is_killed() {
    let (network, mut agent) = observed(&["--exclude-cidr", EXCLUDED, "--external-domain=onprem"]);
    let Overlap { cluster, client, plain, .. } = &network;
    let _server = rhumb_sandbox::Server::start(client, "test", &client.addresses, &[80]).unwrap();
    let is_untouched = || {
        for (transport, family) in [(Tcp, 0), (Udp, 0), (Tcp, 1)] {
            let cells =
                |pod: &rhumb_sandbox::Host| pod.ask_cells(transport, family).map(|a| a.to_string());
            assert_eq!(cells(client), cells(plain));
        }
        assert_eq!(
            ["bar.onprem", FOO_NAME].map(|name| look_up(&network, name)),
            ["10.0.121.215"; 2]
        );
        assert_eq!(
            plain.ask(Tcp, (client.addresses[0], 80)).to_string(),
            "test",
            "strict mode is not applied"
        );
        assert!(client.ask(Tcp, WEB).to_string().starts_with("web-"));
    };
    is_untouched();
    for (series, wanted) in [
        ("pods_observed", 1),
        ("pods_enrolled", 0),
        ("dns_queries", 2),
        ("dns_aliased", 0),
        ("rhumb_connections_total", 0),
        ("signer_issued", 0),
    ] {
        assert_eq!(metric(&agent, cluster, series), wanted, "{series}");
    }
    agent.process.kill().unwrap();
    is_untouched();
}

#[test]
fn what_would_change_is_logged_once_and_counted_each_time() {
    let (network, agent) = observed(&[]);
    look_up(&network, "bar.onprem");
    assert!(
        findings(&network, &agent)[0].starts_with(
            "1 bar.onprem resolves to 10.0.121.215, so it reaches Service default/foo"
        )
    );

    let policy = "{apiVersion: rhumb.dev/v1alpha1, kind: OutboundPolicy, metadata: {name: p}, spec: {externalDomains: [onprem]}}";
    applied(&agent, &network.cluster, || network.cluster.write_manifest("p.yaml", policy).unwrap());
    // The Service's own name leads where it would anyway.
    look_up(&network, FOO_NAME);
    assert_eq!(network.client.ask(Tcp, FOO).to_string(), "foo");
    assert_eq!(findings(&network, &agent), [""; 0]);
    for _ in 0..3 {
        look_up(&network, "bar.onprem");
        assert_eq!(network.client.ask(Tcp, FOO).to_string(), "foo");
    }
    let wanted = [
        "3 bar.onprem:80/tcp (10.0.121.215) goes to Service default/foo now, and would leave the cluster, past kube-proxy; \
        the host would see the node's address, unless keepPodAddress is set",
        "3 bar.onprem resolves to 10.0.121.215, and would get the alias 241.0.121.215",
    ];
    eventually("both are found", || findings(&network, &agent) == wanted);
    assert_eq!(agent.log().matches("observed: bar.onprem").count(), 2);
    assert_eq!(metric(&agent, &network.cluster, "observed_total{kind=\"flow\"}"), 3);
    let text = ask(&network, &agent, &["status"]).1;
    assert!(text.contains("1 observed") && text.contains("(3 times)"), "{text}");
    assert!(text.lines().all(|line| line.len() <= 80), "{text}");
}

#[test]
fn moving_between_observe_and_enabled_cuts_no_connection_and_keeps_aliases() {
    let (network, agent) = observed(&["--exclude-cidr", EXCLUDED, "--external-domain=onprem"]);
    let Overlap { cluster, client, .. } = &network;
    let mut open = Vec::new();
    for (value, owner) in [
        ("observe", "foo"),
        ("enabled", "on-prem"),
        ("observe", "foo"),
        ("enabled", "on-prem"),
        ("observe", "foo"),
    ] {
        label(&network, value);
        let wanted = u64::from(value == "observe");
        eventually("the label counts", || {
            // Lookups and calls succeed at every moment of the change.
            look_up(&network, "bar.onprem");
            assert!(client.ask(Tcp, WEB).to_string().starts_with("web-"));
            metric(&agent, cluster, "pods_observed") == wanted
        });
        open.push((client.http(FOO).unwrap(), owner));
        for (connection, owner) in &mut open {
            assert!(connection.get("/").unwrap().1.starts_with(*owner), "{value}");
        }
        if value == "enabled" {
            assert_eq!(look_up(&network, FOO_NAME), "242.0.121.215");
        }
    }
    assert_eq!(look_up(&network, "bar.onprem"), "10.0.121.215");
    assert_eq!(client.ask(Tcp, ([241, 0, 121, 215], 80)).to_string(), "on-prem");
    assert_eq!(client.ask(Tcp, ([242, 0, 121, 215], 80)).to_string(), "foo");
}

#[test]
fn a_pod_whose_label_goes_keeps_nothing_of_having_been_observed() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, .. } = &network;
    let folder = cluster.scratch.path().join("netns");
    std::fs::create_dir(&folder).unwrap();
    std::os::unix::fs::symlink(client.path(), folder.join("a")).unwrap();
    let state = || run(client, "sh", &["-c", "nft list ruleset; ip rule; ss -Hlntu"]);
    let before = state();
    label(&network, "observe");
    // shop/plain has no namespace in the folder, and the agent is ready all the same.
    let flags = ["--netns-dir", folder.to_str().unwrap()];
    let agent = Agent::start(crate::support::rhumb(), cluster, &[], &flags).unwrap();
    let pods = &json(&network, &agent, &["status"])["agents"][0]["pods"];
    assert!(pods[0]["status"].as_str().unwrap().starts_with("degraded: not observed"), "{pods}");
    assert_eq!(pods[1]["status"], "observed");
    let mut held = client.connect(FOO).unwrap();
    label(&network, "none");
    eventually("nothing is left", || state() == before);
    held.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    crate::support::expect(&held, "HTTP/1.1 200");
}

#[test]
fn an_agent_that_starts_disabled_or_observing_releases_what_a_killed_one_left() {
    let network = overlap(KubeProxy::Iptables);
    network.cluster.onprem.serve_names(NAMES).unwrap();
    for (value, flag) in [("enabled", "--disabled"), ("observe", "--workers=1")] {
        label(&network, "enabled");
        enrol(&network, &["--exclude-cidr", EXCLUDED]).process.kill().unwrap();
        assert_eq!(network.client.ask(Tcp, FOO).to_string(), "on-prem");
        label(&network, value);
        let mut agent = enrol(&network, &["--exclude-cidr", EXCLUDED, flag]);
        assert_eq!(metric(&agent, &network.cluster, "pods_enrolled"), 0);
        agent.process.kill().unwrap();
        assert_eq!(network.client.ask(Tcp, FOO).to_string(), "foo");
        assert_eq!(look_up(&network, FOO_NAME), "10.0.121.215");
        let rules = run(&network.client, "nft", &["list", "ruleset"]);
        assert_eq!(rules.is_empty(), flag == "--disabled", "{rules}");
        let listener =
            network.client.run(|| TcpListener::bind((network.client.addresses[0], 0))).unwrap();
        assert!(
            network.plain.connect(listener.local_addr().unwrap()).is_ok(),
            "strict mode has ended"
        );
    }
}

#[test]
fn busy_clients_lose_no_lookup_or_call_while_the_label_changes() {
    let (network, agent) = observed(&["--exclude-cidr", EXCLUDED, "--external-domain=onprem"]);
    let Overlap { cluster, client, .. } = &network;
    let stop = AtomicBool::new(false);
    let repeat = |attempt: &dyn Fn() -> Option<String>| {
        let attempts = (0..20_000).take_while(|_| !stop.load(Relaxed));
        let outcomes: Vec<_> = attempts.map(|_| attempt()).collect();
        assert!(outcomes.len() >= 6, "it was not busy");
        outcomes.into_iter().flatten().take(10).collect::<Vec<_>>()
    };
    let lookup =
        || client.look_up("bar.onprem", &cluster.onprem).err().map(|e| format!("lookup: {e}"));
    let call =
        || Some(client.ask(Tcp, WEB).to_string()).filter(|answer| !answer.starts_with("web-"));
    thread::scope(|scope| {
        let stop = Stop(&stop);
        let clients = [scope.spawn(|| repeat(&lookup)), scope.spawn(|| repeat(&call))];
        for value in ["enabled", "observe"].repeat(3) {
            label(&network, value);
            let wanted = u64::from(value == "observe");
            eventually("the label counts", || metric(&agent, cluster, "pods_observed") == wanted);
        }
        drop(stop);
        assert_eq!(
            clients.map(|client| client.join().unwrap()).concat(),
            [""; 0],
            "{}",
            agent.log()
        );
    });
}
