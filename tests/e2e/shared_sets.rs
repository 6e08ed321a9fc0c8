//! The node's one map of Service ports and mTLS pods, and the sets that each pod gets where there can be none.

use std::process::Command;

use nix::libc;
use rhumb_capture::{
    LiveRules, SharedPorts, SharedSet,
    nft::{Nftables, Port, TCP},
};
use rhumb_sandbox::{Agent, Answer, Service, Transport::Tcp, Transport::Udp, twin};
use serde_json::json;

use crate::{
    pki::Pair,
    support::{APP, applied, eventually, metric, rhumb, run},
};

/// Runs a program for which the `bpf` system call fails, as it does in a user namespace.
const WITHOUT_BPF: &str = r#"
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, int(sys.argv[1])), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[2], sys.argv[2:])
"#;

/// Makes a request whose packets have an IPv4 option, or IPv6 extension headers, ahead of the ports.
const WITH_OPTIONS: &str = r#"
import socket, sys
is_ipv6 = ":" in sys.argv[1]
client = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
if is_ipv6:
    client.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_HOPOPTS, bytes([0, 0, 1, 4, 0, 0, 0, 0]))
    client.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_DSTOPTS, bytes([0, 1, 0x1E, 12] + [0] * 12))
else:
    client.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, bytes([1] * 8))
client.settimeout(10)
client.connect((sys.argv[1], int(sys.argv[2])))
client.sendall(b"GET / HTTP/1.1\r\n\r\n")
assert client.recv(100).startswith(b"HTTP/1.1 200")
"#;

fn without_bpf() -> Command {
    let mut command = Command::new("python3");
    command.args(["-c", WITHOUT_BPF, &libc::SYS_bpf.to_string()]).arg(rhumb().get_program());
    command
}

/// Services that kube-proxy's stand-in does not know, and pods on other nodes that accept mTLS.
fn grow_cluster(pair: &Pair, agent: &Agent, count: u32) {
    let objects = (0..count).flat_map(|n| {
        let (name, [.., high, low]) = (format!("more-{n}"), n.to_be_bytes());
        let identity = json!({"rhumb.dev/identity": "spiffe://cluster.local/ns/default/sa/default"});
        [
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
                "spec": {"clusterIP": format!("10.0.{}.{low}", 30 + high), "ports": [{"port": 80}]}}),
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "annotations": identity},
                "spec": {"nodeName": "far"}, "status": {"podIP": format!("10.128.{high}.{low}")}}),
        ]
    });
    let list = json!({"kind": "List", "items": Vec::from_iter(objects)}).to_string();
    applied(agent, &pair.cluster, || pair.cluster.write_manifest("more.json", &list).unwrap());
    assert!(metric(agent, &pair.cluster, "rhumb_mtls_addresses") >= count.into());
}

#[test]
fn a_pods_rules_are_not_touched_when_the_cluster_grows() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    // Handles change whenever a rule is written again.
    let rules = || run(&pair.client, "nft", &["--handle", "list", "ruleset"]);
    let before = rules();
    grow_cluster(&pair, &agent, 1000);
    assert_eq!(rules(), before);
    assert!(!before.contains("10.0.2.2"), "{before}");
}

#[test]
fn with_the_map_or_without_a_first_call_gets_mtls_and_what_is_no_service_is_refused() {
    for (program, has_map) in [(rhumb(), true), (without_bpf(), false)] {
        let mut pair = Pair::new();
        let agent = Agent::start(program, &pair.cluster, &[&pair.client, &pair.app], &[]).unwrap();
        assert_eq!(agent.log().contains("its own copy"), !has_map);
        grow_cluster(&pair, &agent, 300);
        let new = ([10, 0, 2, 9], APP.1);
        pair.cluster.services.push(Service::new("new", new, [&pair.app]));
        applied(&agent, &pair.cluster, || pair.cluster.publish().unwrap());
        let [v4, v6] = twin(new.0);
        let alias = ([242, 0, 2, 9], APP.1);
        for (count, to) in (1..).zip([v4, v6, alias.0.into(), pair.app.addresses[0]]) {
            let proxied = metric(&agent, &pair.cluster, "rhumb_connections_total");
            assert_eq!(pair.client.ask(Tcp, (to, APP.1)).to_string(), "app", "{to}");
            let is_direct = to == pair.app.addresses[0];
            assert_eq!(
                metric(&agent, &pair.cluster, "rhumb_connections_total") - proxied,
                u64::from(!is_direct)
            );
            assert!(pair.handshakes(&agent) >= count.min(2) + u64::from(is_direct), "{to}");
        }
        assert_eq!(pair.client.ask(Udp, alias).to_string(), "app");
        let is_refused = |to: ([u8; 4], u16)| pair.client.connect(to).is_err();
        // Nobody listens at the on-prem host's address, or on the Service's other ports.
        assert!(is_refused(([10, 0, 121, 215], APP.1)) && is_refused((alias.0, APP.1 + 1)));

        pair.cluster.services.pop();
        applied(&agent, &pair.cluster, || pair.cluster.publish().unwrap());
        assert!(is_refused(alias));
        assert_eq!(pair.client.ask(Udp, alias), Answer::Refused);
    }
}

#[test]
fn a_service_is_found_behind_ip_options_and_extension_headers() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    for (count, to) in (1..).zip(twin(APP.0)) {
        run(&pair.client, "python3", &["-c", WITH_OPTIONS, &to.to_string(), &APP.1.to_string()]);
        assert_eq!(metric(&agent, &pair.cluster, "rhumb_connections_total"), count, "{to}");
    }
}

#[test]
fn redirects_stop_when_the_maps_descriptors_close_though_the_table_is_still_there() {
    let pair = Pair::new();
    let (shared, mut nftables) =
        pair.client.run(|| (SharedPorts::new().unwrap(), Nftables::open().unwrap()));
    shared
        .set(SharedSet::Balanced, Port { address: APP.0.into(), protocol: TCP, port: APP.1 }, true)
        .unwrap();
    // Nobody listens there, as after an agent's death.
    let live = LiveRules { listeners: vec![([127, 0, 0, 1], 225).into()], ..LiveRules::default() };
    nftables.apply_ruleset(shared.bind(live.table().into(), &nftables).unwrap()).unwrap();
    assert_eq!(pair.client.ask(Tcp, APP), Answer::Refused);
    drop(shared);
    eventually("kube-proxy has the Service", || pair.client.ask(Tcp, APP).to_string() == "app");
    assert!(run(&pair.client, "nft", &["list tables"]).contains("rhumb_live"));
}
