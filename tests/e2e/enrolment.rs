//! The CNI plugin and the destination service, with no Kubernetes. `make test-cluster` has it.

use std::{
    fs,
    io::Write,
    os::unix::fs::symlink,
    path::PathBuf,
    process::{Command, Stdio},
};

use rhumb_sandbox::{
    Agent, CELLS, Cluster, EXCLUDED, Host, KubeProxy, Overlap, Transport::Tcp, WEB,
};
use serde_json::{Value, json};

use crate::support::{applied, enrol, eventually, metric, overlap, rhumb, run};

const FOO: ([u8; 4], u16) = (CELLS[0].address, 80);
const POLICY: [&str; 2] = ["--exclude-cidr", EXCLUDED];
pub const MAIN_CNI: &str =
    r#"{"name": "main", "cniVersion": "1.0.0", "plugins": [{"type": "ptp", "z": 1, "a": 2}]}"#;

/// A node whose namespace `shop` is labelled, with the folders that a runtime would have.
pub struct Node {
    pub network: Overlap,
    pub agent: Agent,
}

type Start = fn(&Host, Command, &Cluster, &[&Host], &[&str]) -> rhumb_sandbox::Result<Agent>;

impl Node {
    pub fn new() -> Self {
        Self::with_agent(overlap(KubeProxy::Iptables), Agent::start_on)
    }

    pub fn with_agent(network: Overlap, start: Start) -> Self {
        let Overlap { cluster, client, plain, .. } = &network;
        let [netns, bin, conf] =
            ["netns", "bin", "conf"].map(|name| cluster.scratch.path().join(name));
        [&netns, &bin, &conf].iter().for_each(|folder| fs::create_dir(folder).unwrap());
        symlink(client.path(), netns.join("a")).unwrap();
        symlink(plain.path(), netns.join("b")).unwrap();
        fs::write(conf.join("10-main.conflist"), MAIN_CNI).unwrap();
        let labelled = "{kind: Namespace, metadata: {name: shop, labels: {rhumb.dev/mesh: enabled}}}\n---\n{kind: Namespace, metadata: {name: default}}";
        cluster.write_manifest("namespaces.yaml", labelled).unwrap();
        Self { agent: Self::start_with(start, &network, &POLICY), network }
    }

    fn start_agent(network: &Overlap, more: &[&str]) -> Agent {
        Self::start_with(Agent::start_on, network, more)
    }

    fn start_with(start: Start, Overlap { cluster, .. }: &Overlap, more: &[&str]) -> Agent {
        let flags =
            [("netns", "netns"), ("cni-bin", "bin"), ("cni-conf", "conf")].map(|(flag, name)| {
                format!("--{flag}-dir={}", cluster.scratch.path().join(name).display())
            });
        start(
            &cluster.node,
            rhumb(),
            cluster,
            &[],
            &[&flags.each_ref().map(String::as_str), more].concat(),
        )
        .unwrap()
    }

    pub fn at(&self, path: &str) -> PathBuf {
        self.network.cluster.scratch.path().join(path)
    }

    /// Runs the installed plugin as a runtime does, and returns whether it succeeded and its output.
    pub fn plugin(&self, command: &str, pod: &Host, input: &str) -> (bool, Value) {
        let (namespace, name) = pod.name.split_once('/').unwrap();
        let mut plugin = Command::new(self.at("bin/rhumb"));
        plugin
            .env("CNI_COMMAND", command)
            .env("CNI_NETNS", pod.path())
            .env("CNI_CONTAINERID", name);
        plugin.env(
            "CNI_ARGS",
            format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={name}-1"),
        );
        let mut plugin = plugin.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        plugin.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = plugin.wait_with_output().unwrap();
        (output.status.success(), serde_json::from_slice(&output.stdout).unwrap_or_default())
    }
}

fn destination(Overlap { cluster, .. }: &Overlap, more: &[&str]) -> rhumb_sandbox::Process {
    let mut command = rhumb();
    command.arg("destination").args(POLICY).args(more).arg("--manifests").arg(cluster.manifests());
    cluster.node.spawn(command.stderr(Stdio::null())).unwrap()
}

#[test]
fn the_plugin_enrols_a_pod_before_the_api_shows_its_address_and_holds_only_labelled_pods() {
    let mut node = Node::new();
    assert_eq!(node.network.plain.ask(Tcp, FOO).to_string(), "on-prem", "found by its address");
    let new = node.network.cluster.pod("shop/new").unwrap();
    let pending =
        "{kind: Pod, metadata: {name: new, namespace: shop, uid: new-1}, spec: {nodeName: node1}}";
    let Overlap { cluster, web, .. } = &node.network;
    let publish = |text: &str| {
        applied(&node.agent, cluster, || cluster.write_manifest("new.yaml", text).unwrap())
    };
    publish(&pending.replace("new-1", "new-0"));
    assert!(!node.plugin("ADD", &new, "{}").0, "it is not its predecessor");
    publish(&pending.replace("nodeName: node1", ""));
    assert_eq!(new.ask(Tcp, FOO).to_string(), "foo");

    publish(pending);
    let previous = json!({"cniVersion": "0.4.0", "ips": [{"address": "10.224.81.10/32"}]});
    let input = json!({"cniVersion": "0.4.0", "prevResult": previous}).to_string();
    assert_eq!(node.plugin("ADD", &new, &input), (true, previous.clone()));
    assert_eq!(new.ask(Tcp, FOO).to_string(), "on-prem");
    assert_eq!(node.plugin("ADD", &web[0].0, &input), (true, previous.clone()));
    assert_eq!(run(&web[0].0, "nft", &["list ruleset"]), "");

    node.agent.process.kill().unwrap();
    let (started, error) = node.plugin("ADD", &new, &input);
    assert!(!started && error["code"] == 11 && error["cniVersion"] == "0.4.0", "{error}");
    assert_eq!(node.plugin("ADD", &node.network.web[0].0, &input), (true, previous));
    node.agent = Node::start_agent(&node.network, &POLICY);
    assert_eq!(new.ask(Tcp, FOO).to_string(), "on-prem", "the next agent knows it too");
    assert!(run(&new, "nft", &["list tables"]).contains("rhumb_live"));
    assert_eq!(node.plugin("DEL", &new, &input), (true, Value::Null));
    assert_eq!(node.plugin("ADD", &new, "{").1["code"], 6);
    assert!(
        node.plugin("VERSION", &new, "").1["supportedVersions"]
            .as_array()
            .unwrap()
            .contains(&"1.0.0".into())
    );
}

#[test]
fn one_pods_wait_for_a_certificate_delays_no_endpoint_removal_and_no_other_pod() {
    // The wait lasts two seconds, which a busy machine can miss. An agent that blocks always does.
    assert!((0..3).any(|_| changes_overtake_a_certificate()));
}

/// Whether endpoints are removed, and a new pod is let start, while another pod still waits.
fn changes_overtake_a_certificate() -> bool {
    let mut node = Node::new();
    let set_mode = |node: &Node, mode: &str| {
        let text = format!(
            "{{kind: Namespace, metadata: {{name: late, labels: {{rhumb.dev/mtls: '{mode}'}}}}}}"
        );
        node.network.cluster.write_manifest("late.yaml", &text).unwrap();
    };
    set_mode(&node, "off");
    // The signer leaves a request unanswered for as long as it waits to hear of the pod.
    let unlisted = node.network.cluster.second_node(&node.network.web[4].0).unwrap();
    let flag = format!("--pod=late/unlisted={}", unlisted.path().display());
    node.agent.process.kill().unwrap();
    node.agent = Node::start_agent(&node.network, &[&flag]);
    let new = node.network.cluster.pod("shop/new").unwrap();

    set_mode(&node, "permissive");
    // The second removal cannot have come in the same update as the mode.
    for left in [1, 0] {
        let endpoints = &mut node.network.cluster.services[2].endpoints;
        *endpoints = vec![node.network.web[left].0.addresses];
        node.network.cluster.publish().unwrap();
        let goes_there = |_| node.network.client.ask(Tcp, WEB).to_string() == format!("web-{left}");
        eventually("the other endpoint is removed", || (0..5).all(goes_there));
    }
    assert!(node.plugin("ADD", &new, "{}").0);
    let status = || node.agent.get(&node.network.cluster, "/status").unwrap().1;
    let has_waited_in_vain = || status().contains("it has no certificate");
    let is_still_waiting = !has_waited_in_vain();
    eventually("the wait ends", has_waited_in_vain);
    is_still_waiting
}

#[test]
fn the_kill_switch_releases_labelled_pods_and_holds_no_new_one() {
    let mut node = Node::new();
    node.agent.process.kill().unwrap();
    let enabled = destination(&node.network, &[]);
    node.agent = Node::start_agent(&node.network, &["--destination", "http://127.0.0.1:8443"]);
    assert_eq!(node.network.plain.ask(Tcp, FOO).to_string(), "on-prem");
    drop(enabled);
    let _disabled = destination(&node.network, &["--disabled"]);
    eventually("it is released", || node.network.plain.ask(Tcp, FOO).to_string() == "foo");
    node.agent.process.kill().unwrap();
    let input = json!({"cniVersion": "1.0.0", "prevResult": {}}).to_string();
    assert!(node.plugin("ADD", &node.network.plain, &input).0);
}

#[test]
fn the_plugin_follows_the_main_configuration_and_cleanup_takes_it_out() {
    let mut node = Node::new();
    let plugins = |file: &str| {
        serde_json::from_slice::<Value>(&fs::read(node.at(file)).unwrap()).unwrap()["plugins"]
            .to_string()
    };
    let chained = r#"[{"type":"ptp","z":1,"a":2},{"type":"rhumb"}]"#;
    assert_eq!(plugins("conf/10-main.conflist"), chained);
    fs::write(node.at("conf/05-new.conflist"), &MAIN_CNI[..20]).unwrap();
    eventually("the fault is counted", || {
        metric(&node.agent, &node.network.cluster, "config_problems") == 1
    });
    fs::write(node.at("conf/05-new.conflist"), MAIN_CNI).unwrap();
    eventually("the entry is in the new first file", || plugins("conf/05-new.conflist") == chained);

    fs::remove_file(node.at("bin/rhumb")).unwrap();
    eventually("the binary is back", || node.at("bin/rhumb").exists());

    node.agent.process.kill().unwrap();
    let flags = ["bin", "conf"].map(|dir| format!("--cni-{dir}-dir={}", node.at(dir).display()));
    assert!(
        node.network
            .cluster
            .node
            .output(rhumb().arg("cleanup").args(flags))
            .unwrap()
            .status
            .success()
    );
    assert_eq!(fs::read_dir(node.at("bin")).unwrap().count(), 0);
    for file in fs::read_dir(node.at("conf")).unwrap() {
        let left: Value = serde_json::from_slice(&fs::read(file.unwrap().path()).unwrap()).unwrap();
        assert_eq!(left, serde_json::from_str::<Value>(MAIN_CNI).unwrap());
    }
}

#[test]
fn a_pod_that_cannot_be_found_or_judged_is_named_by_readiness() {
    let node = Node::new();
    // After a reboot, a pod that has not started again still shows its old address.
    let stale = "{kind: Pod, metadata: {name: a-stale}, spec: {nodeName: node1}, status: {podIP: 10.224.81.3}}";
    let cluster = &node.network.cluster;
    let write =
        |file, text| applied(&node.agent, cluster, || cluster.write_manifest(file, text).unwrap());
    write("stale.yaml", stale);
    assert_eq!(node.network.plain.ask(Tcp, FOO).to_string(), "on-prem", "a member stays one");
    write("namespaces.yaml", "{kind: Namespace, metadata: {name: shop}}");
    write(
        "namespaces.yaml",
        "{kind: Namespace, metadata: {name: shop, labels: {rhumb.dev/mesh: enabled}}}",
    );
    eventually("it is unready", || {
        node.agent.get(cluster, "/ready").unwrap().1.contains("shop/plain is not enrolled")
    });

    let mut network = overlap(KubeProxy::Iptables);
    let unlisted = network.cluster.pod("shop/unlisted").unwrap();
    let agent = Agent::start(rhumb(), &network.cluster, &[&unlisted], &[]).unwrap();
    let policy = "{apiVersion: rhumb.dev/v1alpha1, kind: OutboundPolicy, metadata: {name: p},
        spec: {podSelector: {matchLabels: {a: b}}, exclude: [{cidr: 10.0.121.0/24}]}}";
    network.cluster.write_manifest("policy.yaml", policy).unwrap();
    eventually("it is unready", || {
        agent.get(&network.cluster, "/ready").unwrap().1.contains("podSelector")
    });
}

#[test]
fn an_agent_takes_its_policy_from_the_destination_service_and_outlives_it() {
    let mut network = overlap(KubeProxy::Iptables);
    let start = |network: &Overlap| destination(network, &[]);
    let (destination, source) = (start(&network), ["--destination", "http://127.0.0.1:8443"]);
    let agent = enrol(&network, &source);
    let explain = |more: &[&str]| {
        network
            .cluster
            .node
            .output(rhumb().args(["explain", "10.0.121.215:80"]).args(source).args(more))
            .unwrap()
    };
    assert!(String::from_utf8_lossy(&explain(&[]).stdout).contains("shadows  default/foo:80"));
    assert_eq!(
        [explain(&["--cloak"]), explain(&["--from", "a/b"])].map(|output| output.status.code()),
        [Some(2); 2]
    );

    drop(destination);
    eventually("the agent notices", || agent.log().contains("the last snapshot stands"));
    assert_eq!(network.client.ask(Tcp, FOO).to_string(), "on-prem");
    assert!(network.client.ask(Tcp, WEB).to_string().starts_with("web-"));
    network.cluster.services[2].endpoints.truncate(1);
    network.cluster.publish().unwrap();
    let _destination = start(&network);
    eventually("it follows again", || {
        (0..20).all(|_| network.client.ask(Tcp, WEB).to_string() == "web-0")
    });
}
