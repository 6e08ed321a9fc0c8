//! Which calls leave by a gateway, and with which address.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::IpAddr,
    thread,
};

use rhumb_sandbox::{
    Answer, CELLS, KubeProxy, Server,
    Transport::{Tcp, Udp},
    WEB, twin,
};
use serde_json::json;

use super::rig::{ONPREM, Rig, all_seen, is_alive, open, seen, shell, shop, source};
use crate::{
    overlap::{EXTERNAL_ALIAS, SERVICE_ALIAS, assert_alias},
    support::{becomes, eventually, listen, rhumb, run},
};

impl Rig {
    /// Checks every kind of call to every kind of on-prem address, from another node and from the gateway node2.
    pub fn assert_all_calls_leave_by_node2(&self) {
        self.capture();
        for pod in [&self.network.client, &self.local] {
            for (family, address) in source(2).into_iter().enumerate() {
                let wanted = Answer::From("on-prem".into(), address);
                for transport in [Tcp, Udp] {
                    assert_eq!(
                        pod.ask(transport, (twin(ONPREM)[family], 80)),
                        wanted,
                        "{}",
                        pod.name
                    );
                    assert_eq!(
                        pod.ask_cells(transport, family),
                        [(); 4].map(|()| wanted.clone()),
                        "{}",
                        pod.name
                    );
                }
                for host in [ONPREM, CELLS[0].address] {
                    run(pod, "ping", &["-c1", "-W5", &twin(host)[family].to_string()]);
                }
            }
            assert_alias(pod, EXTERNAL_ALIAS, 80, "on-prem");
        }
        assert_eq!(self.captured(), source(2).into());
    }

    /// Sends more than fits a packet each way, by TCP and by ping.
    pub fn assert_bulk_passes(&self, host: [u8; 4]) {
        let (pod, listener) = (&self.network.client, listen(&self.network.cluster.onprem, 7000));
        for address in twin(host) {
            let (client, server, _) = open(pod, &listener, address);
            for (mut from, mut to) in [(&client, &server), (&server, &client)] {
                to.set_read_timeout(client.read_timeout().unwrap()).unwrap();
                thread::scope(|scope| {
                    scope.spawn(move || from.write_all(&[7; 300_000]).unwrap());
                    to.read_exact(&mut vec![0; 300_000]).unwrap();
                });
            }
            // The first pings only teach each end the path's MTU.
            // In IPv6 a pod learns the MTU of an excluded address, but fragments by that of its alias.
            let is_aliased_in_pod = address.is_ipv6() && host != ONPREM;
            for size in [1440, 3000].into_iter().skip(is_aliased_in_pod.into()) {
                shell(
                    pod,
                    &format!(
                        "for try in $(seq 10); do ping -c1 -W2 -s{size} {address} && exit; done; exit 1"
                    ),
                );
            }
        }
    }
}

#[test]
fn every_call_of_a_selected_pod_has_the_gateways_address_past_either_kube_proxy() {
    for mode in [KubeProxy::Iptables, KubeProxy::Nftables] {
        let rig = Rig::idle(mode, &["--cloak"]);
        // WireGuard's tools set this, and the check of a packet's source is then made with its mark.
        (1..=2)
            .for_each(|node| rig.node(node).sysctl("ipv4/conf/all/src_valid_mark", "1").unwrap());
        let rig = rig.started(&[shop(&["node2"])]);
        rig.assert_all_calls_leave_by_node2();
        assert_eq!(seen(&rig.other, Tcp, ONPREM.into()), rig.other.addresses[0]);
        assert_eq!(seen(&rig.other, Tcp, CELLS[0].address.into()), rig.node(1).addresses[0]);
        assert_eq!(
            seen(&rig.network.plain, Tcp, ONPREM.into()),
            rig.network.plain.addresses[0],
            "not enrolled"
        );
    }
}

#[test]
fn with_no_source_ranges_the_gateways_own_address_is_used_and_masquerade_changes_nothing() {
    let mut policy = shop(&["node2"]);
    policy["spec"]["gateway"]["sourceCIDRs"] = json!([]);
    let rig = Rig::start(&[policy]);
    for node in [1, 2] {
        shell(
            rig.node(node),
            "nft 'table inet cni { chain c { type nat hook postrouting priority 100; oif != lo masquerade; }; }'",
        );
    }
    for (pod, family) in [(&rig.network.client, 0), (&rig.network.client, 1), (&rig.local, 0)] {
        assert_eq!(seen(pod, Tcp, twin(ONPREM)[family]), rig.node(2).addresses[family]);
    }
    assert_eq!(
        rig.other_local.ask(Tcp, (ONPREM, 80)),
        Answer::Dropped,
        "it would borrow the address"
    );
    assert!(rig.metric(2, "rhumb_egress_unselected_packets_total") > 0);
    assert_eq!(
        seen(rig.node(2), Tcp, ONPREM.into()),
        rig.node(2).addresses[0],
        "the node keeps its own address"
    );
}

#[test]
fn a_policy_for_everything_takes_no_call_that_stays_in_the_cluster() {
    let mut policy = shop(&["node2"]);
    policy["spec"]["to"] = json!(["0.0.0.0/0", "::/0"]);
    let rig = Rig::start(&[policy]);
    let client = &rig.network.client;
    for host in [rig.node(1), rig.node(3), &rig.local] {
        Server::start(host, "inside", &host.addresses, &[80]).unwrap();
    }
    for (family, own) in client.addresses.into_iter().enumerate() {
        let inside = [rig.node(1), rig.node(3), &rig.local, &rig.network.web[0].0]
            .map(|host| host.addresses[family]);
        for (to, transport) in
            inside.into_iter().chain([twin(WEB.0)[family]]).flat_map(|to| [(to, Tcp), (to, Udp)])
        {
            assert!(
                matches!(client.ask(transport, (to, 80)), Answer::From(_, from) if from == own),
                "{to}"
            );
        }
    }
    assert_alias(client, SERVICE_ALIAS, 80, "foo");
    assert_eq!(rig.metric(1, "rhumb_egress_flows_total"), 0);

    Server::start(client, "test", &client.addresses, &[80]).unwrap();
    assert_eq!(rig.network.cluster.onprem.ask(Tcp, (client.addresses[0], 80)).to_string(), "test");
    assert_eq!(seen(client, Tcp, ONPREM.into()), source(2)[0]);
}

#[test]
fn a_services_endpoint_outside_the_cluster_is_reached_through_the_gateway() {
    let mut rig = Rig::idle(KubeProxy::Iptables, &[]);
    let cluster = &mut rig.network.cluster;
    cluster.services.push(rhumb_sandbox::Service::new(
        "legacy",
        ([10, 0, 3, 3], 80),
        [&cluster.onprem],
    ));
    cluster.publish().unwrap();
    let rig = rig.started(&[shop(&["node2"])]);
    for transport in [Tcp, Udp] {
        assert_eq!(seen(&rig.network.client, transport, [10, 0, 3, 3].into()), source(2)[0]);
    }
}

#[test]
fn large_packets_pass_the_tunnel_and_a_narrow_path_behind_it() {
    let rig = Rig::start(&[shop(&["node2"])]);
    rig.capture();
    rig.assert_bulk_passes(ONPREM);
    shell(
        rig.network.cluster.router(),
        "ip route replace 10.0.121.0/24 via 10.1.0.2 mtu lock 1300; ip route replace fd00::/96 via fd00:1::2 mtu lock 1300",
    );
    rig.assert_bulk_passes(CELLS[0].address);
    for (host, mtu) in [(ONPREM, "mtu 1450"), (CELLS[0].address, "mtu 1300")] {
        for address in twin(host) {
            let learnt = run(&rig.network.client, "ip", &["route", "get", &address.to_string()]);
            assert!(learnt.contains(mtu), "{learnt}");
        }
    }
    assert_eq!(rig.captured(), source(2).into());
}

#[test]
fn tcp_needs_no_icmp_from_the_tunnel() {
    let rig = Rig::start(&[shop(&["node2"])]);
    let onprem = &rig.network.cluster.onprem;
    shell(
        onprem,
        "nft 'table ip wall { chain c { type filter hook input priority 0; ip protocol icmp drop; }; }'",
    );
    let (mut client, mut server, _) =
        open(&rig.network.client, &listen(onprem, 7000), ONPREM.into());
    thread::spawn(move || server.write_all(&[7; 300_000]));
    client.read_exact(&mut vec![0; 300_000]).unwrap();
}

#[test]
fn open_connections_keep_their_path_as_the_policy_comes_changes_and_goes() {
    let mut rig = Rig::start(&[]);
    let listener = listen(&rig.network.cluster.onprem, 7000);
    let connect = |rig: &Rig| {
        // A slow gateway may have missed the first probes.
        eventually("a call gets through", || rig.network.client.connect((ONPREM, 80)).is_ok());
        [ONPREM, CELLS[0].address].map(|to| open(&rig.network.client, &listener, to.into()))
    };
    let before = connect(&rig);
    rig.set(&[shop(&["node2"])]);
    let first = connect(&rig);
    rig.set(&[shop(&["node3"])]);
    let second = connect(&rig);
    rig.set(&[]);
    let after = connect(&rig);
    (1..=3).for_each(|node| rig.start_agent(node));

    let direct = [rig.network.client.addresses[0], rig.node(1).addresses[0]];
    for (connections, sources) in [
        (&before, direct),
        (&first, [source(2)[0]; 2]),
        (&second, [source(3)[0]; 2]),
        (&after, direct),
    ] {
        connections.iter().for_each(is_alive);
        assert_eq!(connections.each_ref().map(|connection| connection.2), sources);
    }
    drop((first, second));
    for node in 1..=3 {
        becomes(|| rig.egress_state(node), "");
    }
    before.iter().for_each(is_alive);
}

#[test]
fn the_most_specific_range_decides_and_each_policy_has_its_own_address() {
    let narrow = |name: &str, namespace: &str, range: &str| {
        let mut policy = shop(&["node2"]);
        policy["metadata"]["name"] = json!(name);
        policy["spec"]["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"] =
            json!(namespace);
        policy["spec"]["to"] = json!([range]);
        policy["spec"]["gateway"]["sourceCIDRs"] = json!(["10.224.90.40"]);
        policy
    };
    let rig = Rig::idle(KubeProxy::Iptables, &[]);
    let second = twin([10, 224, 90, 40]);
    rig.network.cluster.add_node_address(rig.node(2), second).unwrap();
    let rig = rig.started(&[
        shop(&["node2"]),
        narrow("wins", "shop", "10.1.0.2"),
        narrow("loses", "shop", "10.0.0.0/8"),
        narrow("theirs", "other", "10.0.121.0/24"),
    ]);
    for pod in [&rig.network.client, &rig.local] {
        assert_eq!(seen(pod, Tcp, ONPREM.into()), second[0]);
        assert_eq!(seen(pod, Tcp, CELLS[0].address.into()), source(2)[0]);
    }
    assert_eq!(seen(&rig.other, Tcp, CELLS[0].address.into()), second[0]);
}

#[test]
fn a_next_hop_gets_the_selected_calls_and_one_that_is_on_no_link_refuses_them() {
    let rig = Rig::start(&[]);
    let firewall = rig.node(1).guest("firewall", twin([10, 224, 90, 30])).unwrap();
    // It stands in for the hosts behind it, and has a link of its own only because the sandbox has no switch.
    rig.node(1).sysctl("ipv4/conf/firewall/rp_filter", "2").unwrap();
    twin(ONPREM).into_iter().for_each(|address| firewall.add_address("lo", address).unwrap());
    Server::start(&firewall, "firewall", &twin(ONPREM), &[80]).unwrap();
    let by = |hop: IpAddr| {
        let mut policy = shop(&[]);
        policy["spec"].as_object_mut().unwrap().remove("gateway");
        policy["spec"]["nextHop"] = json!(hop);
        rig.set(&[policy]);
        twin(ONPREM).map(|to| rig.network.client.ask(Tcp, (to, 80)).to_string())
    };
    assert_eq!(by(firewall.addresses[1]), ["refused", "firewall"]);
    assert_eq!(by(firewall.addresses[0]), ["firewall", "refused"]);
    assert!(rig.problems(1).contains("no IPv6 nextHop"), "{}", rig.problems(1));
    assert_eq!(rig.other.ask(Tcp, (ONPREM, 80)).to_string(), "on-prem");

    shell(rig.node(1), "ip rule del priority 102");
    assert_ne!(rig.network.client.ask(Udp, (ONPREM, 80)).to_string(), "on-prem");
    assert_eq!(by([10, 9, 9, 9].into()), ["refused", "refused"]);
    assert!(rig.problems(1).contains("must be on one of this node's links"), "{}", rig.problems(1));
}

#[test]
fn the_kill_switch_ends_every_policy() {
    let mut rig = Rig::start(&[shop(&["node2"])]);
    assert_eq!(all_seen(&rig.network.client), BTreeSet::from([source(2)[0]]));
    rig.flags.push("--disabled");
    for node in 1..=3 {
        rig.agents[node - 1] = None;
        rig.start_agent(node);
    }
    for pod in [&rig.network.client, &rig.local] {
        assert_eq!(all_seen(pod), BTreeSet::from([pod.addresses[0]]));
    }
    for node in 1..=3 {
        becomes(|| rig.egress_state(node), "");
    }
}

#[test]
fn cleanup_leaves_no_link_route_or_rule() {
    let mut rig = Rig::start(&[shop(&["node2", "node3"])]);
    assert_eq!(all_seen(&rig.network.client), BTreeSet::from([source(2)[0], source(3)[0]]));
    let _open =
        open(&rig.network.client, &listen(&rig.network.cluster.onprem, 7000), ONPREM.into());
    for node in 1..=3 {
        rig.agents[node - 1] = None;
        assert!(rig.egress_state(node).contains("rhumb-eg"));
        let mut cleanup = rhumb();
        let scratch = rig.network.cluster.scratch.path();
        cleanup.arg("cleanup").arg("--cni-bin-dir").arg(scratch).arg("--cni-conf-dir").arg(scratch);
        let output = rig.node(node).output(&mut cleanup).unwrap();
        assert!(
            String::from_utf8_lossy(&output.stdout).contains("removed rhumb_egress"),
            "{output:?}"
        );
        assert_eq!(rig.egress_state(node), "");
    }
}
