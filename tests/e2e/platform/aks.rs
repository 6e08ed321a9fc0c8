//! Stand-ins for what AKS runs on each node: LocalDNS, and ip-masq-agent's rules.

use std::{fs, net::IpAddr, process::Stdio};

use rhumb_sandbox::{Answer, Overlap, Process, Service, Transport::Tcp};
use serde_json::json;

use super::shell;
use crate::{
    names::{DOMAIN, EXCLUSION, FOO, company, nameserver, short},
    support::{enrol, eventually, rhumb},
};

/// For the node and pods with `dnsPolicy: Default`, and for other pods.
const LOCAL_DNS: [&str; 2] = ["169.254.10.10", "169.254.10.11"];

/// A node with LocalDNS, whose queries skip conntrack, and with the chain that ip-masq-agent writes.
fn aks() -> (Overlap, [Process; 2]) {
    let (network, upstream) = company();
    let script = format!(
        "ip link add localdns up type bridge
        for address in {}; do
          ip address add $address/32 dev localdns
          for chain in OUTPUT PREROUTING; do for protocol in tcp udp; do
            iptables-nft -t raw -A $chain -p $protocol -d $address --dport 53 -j NOTRACK
          done; done
        done
        iptables-nft -t nat -N IP-MASQ-AGENT
        iptables-nft -t nat -A POSTROUTING -m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT
        iptables-nft -t nat -A IP-MASQ-AGENT -d 10.224.80.0/21 -j RETURN
        iptables-nft -t nat -A IP-MASQ-AGENT -j MASQUERADE",
        LOCAL_DNS.join(" ")
    );
    shell(&network.cluster.node, &script);
    let local = nameserver(&network, &network.cluster.node, "server=/#/10.1.0.2\n");
    (network, [upstream, local])
}

#[track_caller]
fn assert_reached(Overlap { client, .. }: &Overlap, wanted: [&str; 2]) {
    for question in
        LOCAL_DNS.iter().flat_map(|at| ["+notcp", "+tcp"].map(|way| format!("@{at} {way}")))
    {
        let who = |name| {
            let address = short(client, &format!("{question} {name}")).parse::<IpAddr>();
            address.map(|address| client.ask(Tcp, (address, 80)).to_string()).unwrap_or_default()
        };
        assert_eq!(["bar.onprem", FOO].map(who), wanted, "{question}");
    }
}

#[test]
fn both_owners_are_reached_through_local_dns_with_an_agent_and_without() {
    for (rule, nameserver) in
        [DOMAIN, EXCLUSION].into_iter().flat_map(|rule| LOCAL_DNS.map(|at| (rule, at)))
    {
        let (mut network, _nameservers) = aks();
        assert_reached(&network, ["foo", "foo"]);
        let replica = network.cluster.pod("system/destination").unwrap();
        network.cluster.services.push(Service::new(
            "destination",
            ([10, 0, 0, 53], 8053),
            [&replica],
        ));
        network.cluster.publish().unwrap();
        let mut command = rhumb();
        command.args([
            "destination",
            "--listen=0.0.0.0:8443",
            "--service=default/destination",
            "--mtls=strict",
        ]);
        command
            .arg(format!("--dns=[::]:8053={nameserver}"))
            .args(rule)
            .arg("--manifests")
            .arg(network.cluster.manifests());
        let _destination = replica.spawn(command.stderr(Stdio::null())).unwrap();
        let agent =
            enrol(&network, &["--destination", &format!("http://{}:8443", replica.addresses[0])]);
        assert_reached(&network, ["on-prem", "foo"]);

        let relayed = || short(&network.client, "+time=1 -p 8053 @10.0.0.53 far.onprem");
        eventually("the service knows that the pod is enrolled", || relayed() == "10.1.0.2");
        drop(agent);
        for way in ["+notcp", "+tcp"] {
            let address: IpAddr =
                short(&network.client, &format!("@{nameserver} {way} bar.onprem")).parse().unwrap();
            assert_eq!(network.client.ask(Tcp, (address, 80)).to_string(), "on-prem");
        }
    }
}

#[test]
fn the_two_config_maps_of_ip_masq_agent_are_merged_and_its_chain_goes_on_deciding() {
    let (network, _nameservers) = aks();
    let Overlap { cluster, client, .. } = &network;
    let map = |name: &str, key: &str, text: &str| json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": {key: text}});
    let maps = [
        map(
            "azure-ip-masq-agent-config",
            "ip-masq-agent",
            "nonMasqueradeCIDRs: [10.1.0.0/24]\nmasqLinkLocal: false",
        ),
        map(
            "azure-ip-masq-agent-config-reconciled",
            "ip-masq-agent-reconciled",
            "MasqLinkLocal: true\nNonMasqueradeCIDRs: [10.224.80.0/21]",
        ),
    ];
    let file = cluster.scratch.path().join("maps.json");
    fs::write(&file, json!({"kind": "List", "items": maps}).to_string()).unwrap();
    shell(&cluster.node, "iptables-nft -t nat -I IP-MASQ-AGENT -d 10.1.0.0/24 -j RETURN");
    let seen = || [[10, 1, 0, 2], [10, 0, 121, 216]].map(|address| client.ask(Tcp, (address, 80)));
    let [pod, node] =
        [client, &cluster.node].map(|host| Answer::From("on-prem".into(), host.addresses[0]));
    assert_eq!(seen(), [pod.clone(), node.clone()]);

    let flags = [
        "--masquerade-config",
        file.to_str().unwrap(),
        "--keep-pod-address",
        EXCLUSION[0],
        EXCLUSION[1],
    ];
    let _agent = enrol(&network, &flags);
    assert_eq!(seen(), [pod.clone(), node.clone()]);
    assert_reached(&network, ["on-prem", "foo"]);
    // rhumb's own reading of the two is the same.
    shell(&cluster.node, "iptables-nft -t nat -F IP-MASQ-AGENT");
    assert_eq!(seen(), [pod, node]);
}
