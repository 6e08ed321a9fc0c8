//! What rhumb asks of a kernel, and what it does on one that lacks something.

use std::{
    env, fs, fs::Permissions, net::IpAddr, os::unix::fs::PermissionsExt, process::Command, thread,
    time::Duration,
};

use rhumb_sandbox::{
    Agent, CELLS, Cluster, EXCLUDED, Host, KubeProxy, Overlap, Server, Transport::Tcp, seal, twin,
};
use serde_json::json;

use super::{enrol_all, shell, status_of, status_page};
use crate::{
    enrolment::Node,
    own_network::guest,
    support::{applied, enrol, eventually, overlap, rhumb, run},
};

#[test]
fn no_rule_uses_an_expression_that_azure_linux_lacks() {
    let network = overlap(KubeProxy::Nftables);
    let masquerade = network.cluster.scratch.path().join("ip-masq");
    fs::write(&masquerade, "nonMasqueradeCIDRs: [10.224.0.0/16]").unwrap();
    let flags = [
        "--exclude-cidr",
        EXCLUDED,
        "--cloak",
        "--mtls=strict",
        "--masquerade-config",
        masquerade.to_str().unwrap(),
    ];
    let agent = enrol_all(&network, rhumb(), &flags);
    let server = &network.web[0].0;
    assert_eq!(network.client.ask(Tcp, (server.addresses[0], 80)).to_string(), "web-0");
    assert_eq!(status_page(&network, &agent)["problems"], json!([]));
    let rules =
        [&network.cluster.node, server].map(|host| run(host, "nft", &["list ruleset"])).concat();
    for table in
        ["masquerade", "node", "base", "inbound", "delivery", "live_dns", "live_mtls", "live_log"]
    {
        assert!(rules.contains(&format!("table inet rhumb_{table}")), "{table}");
    }
    assert!(!rules.contains("fib ") && !rules.contains("socket "), "{rules}");
}

#[test]
fn a_guests_calls_follow_the_routes_that_its_pod_has_now() {
    let network = overlap(KubeProxy::Iptables);
    let pod = &network.client;
    let (guest, vpn) =
        (guest(pod, [10, 99, 0, 2]), pod.guest("vpn", twin([10, 98, 0, 2])).unwrap());
    let contested = twin(CELLS[0].address);
    contested.iter().for_each(|address| vpn.add_address("lo", *address).unwrap());
    Server::start(&vpn, "vpn", &contested, &[80]).unwrap();
    let _agent = enrol(&network, &["--exclude-cidr", EXCLUDED]);
    let becomes = |script: &str, wanted: &str| {
        for (family, to) in contested.into_iter().enumerate() {
            let ip = format!("ip {}", ["-4", "-6"][family]);
            let hop = format!("via {} dev vpn", vpn.addresses[family]);
            let script = script
                .replace("ip ", &format!("{ip} "))
                .replace("VPN", &hop)
                .replace("TO", &to.to_string());
            shell(pod, &script.replace("GUEST", &guest.addresses[family].to_string()));
            eventually(&script, || guest.ask(Tcp, (to, 80)).to_string() == wanted);
        }
    };
    // An alias follows the pod's routes too.
    shell(
        pod,
        "ip rule add pref 10 to 241.0.0.0/8 table main; ip -6 rule add pref 10 to fd72::/16 table main",
    );
    becomes("ip route add TO VPN", "vpn");
    becomes("ip route del TO", "on-prem");
    becomes("ip route add default VPN table 7; ip rule add pref 100 from GUEST table 7", "vpn");
    becomes("ip route add throw TO table 7", "on-prem");
    // As wg-quick has it.
    let wireguard =
        "ip route del TO table 7; ip rule del pref 100; ip rule add pref 200 not fwmark 7 table 7
        ip rule add pref 199 table main suppress_prefixlength 0";
    becomes(wireguard, "vpn");
    becomes("ip rule add pref 198 to TO table main", "on-prem");
}

#[test]
fn a_pod_with_more_routes_than_are_read_is_enrolled_all_the_same() {
    let network = overlap(KubeProxy::Iptables);
    let routes = "for a in $(seq 20); do for b in $(seq 250); do echo route add 172.16.$a.$b dev eth0; done; done | ip -batch -";
    shell(&network.web[0].0, routes);
    let guest = guest(&network.client, [10, 99, 0, 2]);
    shell(&network.client, "for n in $(seq 40); do ip rule add from 172.17.$n.0/24 table 7; done");
    let agent = enrol_all(&network, rhumb(), &["--mtls=strict", "--exclude-cidr", EXCLUDED]);
    assert_eq!(guest.ask(Tcp, (CELLS[0].address, 80)).to_string(), "on-prem");
    assert_eq!(status_of(&network, &agent, "default/web-0"), "enrolled");
    let call = |address: IpAddr| network.client.ask(Tcp, (address, 80)).to_string();
    assert_eq!(network.web[0].0.addresses.map(call), ["web-0"; 2]);
}

/// Asking for a link by a name that does not exist can have the kernel run `modprobe`, and the agent asks often.
#[test]
#[ignore = "changes how the whole kernel loads modules"]
fn an_idle_agent_has_the_kernel_load_no_module() {
    const SETTING: &str = "/proc/sys/kernel/modprobe";
    assert!(env::var_os("WITHOUT").is_some(), "this is only for tests/kernels/guest");
    let network = overlap(KubeProxy::Iptables);
    let agent = enrol(&network, &["--exclude-cidr", EXCLUDED]);
    let (script, log) = (
        network.cluster.scratch.path().join("modprobe"),
        network.cluster.scratch.path().join("asked"),
    );
    fs::write(&script, format!("#!/bin/sh\necho \"$@\" >>{}\n", log.display())).unwrap();
    fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
    let usual = fs::read(SETTING).unwrap();
    fs::write(SETTING, script.to_str().unwrap()).unwrap();
    thread::sleep(Duration::from_secs(5));
    assert_eq!(status_of(&network, &agent, "shop/test"), "enrolled");
    network.client.output(Command::new("ip").args(["link", "add", "type", "control"])).unwrap();
    fs::write(SETTING, usual).unwrap();
    let asked = fs::read_to_string(log).unwrap();
    assert!(asked.lines().all(|line| line.contains("control")), "{asked}");
}

/// The stand-in for kube-proxy would need some of the modules too.
fn without_kube_proxy() -> Overlap {
    seal().unwrap();
    let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
    let [client, plain] = ["shop/test", "shop/plain"].map(|name| cluster.pod(name).unwrap());
    cluster.write_manifests().unwrap();
    Overlap { cluster, client, plain, web: Vec::new() }
}

/// The modules that this guest was started without.
fn absent() -> Vec<String> {
    env::var("WITHOUT").unwrap().split(' ').map(String::from).collect()
}

#[test]
#[ignore = "needs a kernel without some optional module"]
fn a_missing_optional_module_is_named_and_pods_are_enrolled() {
    let network = overlap(KubeProxy::Iptables);
    let agent = enrol_all(&network, rhumb(), &["--exclude-cidr", EXCLUDED, "--mtls=strict"]);
    let problems = status_page(&network, &agent)["problems"].to_string();
    for module in absent() {
        assert!(
            problems.contains(&module) || agent.log().contains(&module),
            "{module}: {problems}"
        );
    }
    let Overlap { client, plain, web, .. } = &network;
    assert_eq!(client.ask(Tcp, (CELLS[0].address, 80)).to_string(), "on-prem");
    let call = |pod: &Host| pod.ask(Tcp, (web[0].0.addresses[0], 80)).to_string();
    assert_eq!([client, plain].map(call), ["web-0", "refused"]);
    assert!(client.ask(Tcp, rhumb_sandbox::WEB).to_string().starts_with("web"));
}

#[test]
#[ignore = "needs a kernel without some required module"]
fn a_missing_required_module_is_named_and_only_protected_pods_are_held() {
    let mut node = Node::with_agent(without_kube_proxy(), Agent::spawn_on);
    let (cluster, agent) = (&node.network.cluster, &node.agent);
    eventually("the plugin is installed", || agent.log().contains("put the CNI plugin"));
    let (code, reason) = agent.get(cluster, "/ready").unwrap();
    assert!(code == 503 && absent().iter().all(|module| reason.contains(module)), "{reason}");
    assert_eq!(status_of(&node.network, agent, "shop/test"), format!("failed: {}", reason.trim()));

    let starts = |node: &Node| {
        [&node.network.client, &node.network.plain].map(|pod| node.plugin("ADD", pod, "{}").0)
    };
    let write = |file: &str, text: &str| {
        applied(agent, cluster, || cluster.write_manifest(file, text).unwrap())
    };
    let namespace = |mode| {
        format!(
            "{{kind: Namespace, metadata: {{name: shop, labels: {{rhumb.dev/mesh: enabled, rhumb.dev/mtls: {mode}}}}}}}"
        )
    };
    let policy = |mode| {
        format!(
            "{{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {{name: p, namespace: shop}},
              spec: {{podSelector: {{matchLabels: {{app: test}}}}, mode: {mode}, allow: {{}}}}}}"
        )
    };
    assert_eq!(starts(&node), [true, true]);
    write("namespaces.yaml", &namespace("strict"));
    assert_eq!(starts(&node), [false, false]);
    assert!(
        node.plugin("ADD", &node.network.client, "{}").1["msg"]
            .as_str()
            .unwrap()
            .contains(reason.trim())
    );
    write("namespaces.yaml", &namespace("permissive"));
    write("policy.yaml", &policy("audit"));
    assert_eq!(starts(&node), [true, true]);
    write("policy.yaml", &policy("enforce"));
    assert_eq!(starts(&node), [false, true]);
    node.agent.process.kill().unwrap();
    assert_eq!(starts(&node), [false, true], "the hold list says the same");
}
