//! Who may use a gateway.

use std::{
    collections::BTreeSet,
    io::Write,
    net::{Ipv4Addr, UdpSocket},
};

use rhumb_sandbox::{
    Answer, CELLS, Host, KubeProxy,
    Transport::{Tcp, Udp},
};
use serde_json::json;

use super::rig::{ONPREM, Rig, open, seen, shell, shop, source};
use crate::support::{becomes, eventually, listen, run};

#[test]
fn the_nodes_filters_see_the_pod_and_the_real_host() {
    let rig = Rig::start(&[shop(&["node2"])]);
    for (node, pod) in [(1, &rig.network.client), (2, &rig.local)] {
        let from = pod.addresses[0];
        shell(rig.node(node), &format!(
            "nft 'table ip network_policy {{ chain c {{ type filter hook forward priority 0; ct state established accept
              ip saddr {from} ip daddr 10.0.121.215 meta mark 0 accept; ip saddr {from} reject; }}; }}'"
        ));
        assert_eq!(seen(pod, Tcp, CELLS[0].address.into()), source(2)[0]);
        for host in [ONPREM, CELLS[2].address] {
            assert_eq!(pod.ask(Tcp, (host, 80)), Answer::Refused);
        }
        assert_eq!(rig.metric(node, "rhumb_egress_flows_total"), 1);
    }
}

#[test]
fn another_programs_mark_that_looks_like_rhumbs_is_left_alone() {
    let rig = Rig::start(&[shop(&["node2"])]);
    // Cilium has a pod's identity in the upper half of the mark.
    for mark in [0x7123_0a00, 0x7723_0a00] {
        shell(rig.node(1), &format!(
            "nft 'table ip m{mark} {{ chain c {{ type filter hook postrouting priority 0; meta mark {mark} ct state new counter; }}; }}'
            ping -c 1 -m {mark} 10.224.90.1"
        ));
        assert!(shell(rig.node(1), &format!("nft list table ip m{mark}")).contains("packets 1 "));
    }
}

#[test]
fn no_mark_of_rhumbs_is_one_that_ciliums_routing_rules_take() {
    let policies = Vec::from_iter((0..40).map(|number| {
        let mut policy = shop(&["node2"]);
        policy["metadata"]["name"] = json!(format!("shop{number}"));
        policy["spec"]["to"] = json!([format!("10.1.{number}.0/24")]);
        policy
    }));
    let rig = Rig::start(&policies);
    for node in [1, 2] {
        let routes = shell(rig.node(node), "ip route add local default dev lo table 2004
            for magic in 2 a b d e; do ip rule add priority 9 fwmark 0x${magic}00/0xf00 table 2004; done
            for mark in $(ip rule list priority 102 | grep -o '0x7[0-9a-f]*'); do ip -o route get 10.1.0.2 mark $mark; done");
        assert_eq!(routes.matches("dev rhumb-eg").count(), policies.len(), "{routes}");
    }
    assert_eq!(seen(&rig.network.client, Tcp, ONPREM.into()), source(2)[0]);
}

/// A frame for node2's tunnel with a UDP datagram in it, as node1 would send it.
fn frame(rig: &Rig, to: [u8; 4], source_port: u8) -> Vec<u8> {
    frame_with(rig, to, [0x900 + u16::from(source_port), 9], &[])
}

fn frame_with(rig: &Rig, to: [u8; 4], ports: [u16; 2], data: &[u8]) -> Vec<u8> {
    let length = 8 + data.len() as u8;
    let link = shell(rig.node(2), "ip -j -d link show type vxlan");
    let link = &serde_json::from_str::<serde_json::Value>(&link).unwrap()[0];
    let vni = link["linkinfo"]["info_data"]["id"].as_u64().unwrap() as u32;
    let mac = Vec::from_iter(
        link["address"]
            .as_str()
            .unwrap()
            .split(':')
            .map(|byte| u8::from_str_radix(byte, 16).unwrap()),
    );
    let mut ip =
        [&[0x45, 0, 0, 20 + length, 0, 0, 0, 0, 64, 17, 0, 0, 10, 224, 90, 11][..], &to].concat();
    let sum: u32 = ip.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    [
        &[8, 0, 0, 0][..],
        &(vni << 8).to_be_bytes(),
        &mac,
        &[2, 0, 0, 0, 0, 1, 8, 0],
        &ip,
        ports.map(u16::to_be_bytes).as_flattened(),
        &[0, length, 0, 0],
        data,
    ]
    .concat()
}

#[test]
fn no_other_pod_or_host_gets_a_call_out_with_the_gateways_address() {
    let rig = Rig::start(&[shop(&["node2"])]);
    let cluster = &rig.network.cluster;
    shell(
        rig.node(1),
        "nft 'table ip cni { chain c { type nat hook postrouting priority 100; oif eth0 masquerade; }; }'",
    );
    rig.capture();
    let send = |from: &Host, frame: &[u8]| {
        // The node's own rules refuse it as it is sent.
        let _ = from
            .run(|| UdpSocket::bind("0.0.0.0:0"))
            .unwrap()
            .send_to(frame, (rig.node(2).addresses[0], 8473));
    };
    let senders = [
        &rig.other,
        &rig.network.plain,
        &rig.other_local,
        rig.node(1),
        rig.node(2),
        rig.node(3),
        cluster.router(),
    ];
    for (number, from) in (1..).zip(senders) {
        send(from, &frame(&rig, ONPREM, number));
    }
    // A host that routes through the gateway, and a program on the gateway that binds its address.
    shell(
        cluster.router(),
        "ip rule add iif lo to 10.1.0.2 table 7; ip route add default via 10.224.90.12 table 7",
    );
    cluster.router().ask(Udp, (ONPREM, 80));
    let bound = rig.node(2).run(|| UdpSocket::bind((source(2)[0], 0))).unwrap();
    assert!(bound.send_to(b"borrowed", (Ipv4Addr::from(ONPREM), 9)).is_err());
    assert_eq!(rig.metric(2, "rhumb_egress_served_flows_total"), 0);
    assert_eq!(rig.captured(), BTreeSet::new());

    // A node with no agent has no guard, and gets in only if it knows the MAC address, and only to the policy's hosts.
    let mut rig = rig;
    rig.agents[2] = None;
    shell(rig.node(3), "nft delete table inet rhumb_egress");
    let send = |frame: &[u8]| {
        rig.node(3)
            .run(|| UdpSocket::bind("0.0.0.0:0"))
            .unwrap()
            .send_to(frame, (rig.node(2).addresses[0], 8473))
            .unwrap()
    };
    let mut guessed = frame(&rig, ONPREM, 20);
    guessed[13] ^= 1;
    let mut broadcast = frame(&rig, ONPREM, 21);
    broadcast[8..14].fill(0xff);
    let nested = frame_with(&rig, [10, 224, 90, 12], [9, 8473], &frame(&rig, ONPREM, 24));
    for frame in
        [guessed, broadcast, nested, frame(&rig, [10, 2, 0, 2], 22), frame(&rig, ONPREM, 23)]
    {
        send(&frame);
    }
    becomes(|| rig.captured(), BTreeSet::from([source(2)[0]]));
    assert_eq!(
        rig.metric(2, "rhumb_egress_served_flows_total"),
        1,
        "only the last frame is a true one"
    );
}

#[test]
fn a_packet_that_conntrack_cannot_place_does_not_leave_with_the_pods_address() {
    let rig = Rig::start(&[shop(&["node2"])]);
    let listener = listen(&rig.network.cluster.onprem, 7000);
    rig.capture();
    for (node, pod) in [(1, &rig.network.client), (2, &rig.local)] {
        let (mut client, _server, _) = open(pod, &listener, ONPREM.into());
        rig.node(node).sysctl("netfilter/nf_conntrack_tcp_loose", "0").unwrap();
        run(rig.node(node), "conntrack", &["-D", "-p", "tcp", "--dport", "7000"]);
        client.write_all(b"in mid-stream").unwrap();
        assert_eq!(seen(pod, Tcp, ONPREM.into()), source(2)[0]);
    }
    assert_eq!(rig.captured(), [source(2)[0]].into());
}

#[test]
fn a_pod_that_is_deleted_by_force_keeps_its_way_out_until_it_has_gone() {
    let mut policy = shop(&["node2"]);
    policy["spec"]["podSelector"] = json!({"matchLabels": {"app": "short"}});
    let mut rig = Rig::idle(KubeProxy::Iptables, &[]);
    let cluster = &mut rig.network.cluster;
    let without = std::fs::read_to_string(cluster.manifests().join("cluster.json")).unwrap();
    let pod = cluster.pod("shop/short").unwrap();
    cluster.publish().unwrap();
    cluster
        .write_manifest(
            "shop.yaml",
            "{kind: Namespace, metadata: {name: shop, labels: {rhumb.dev/mesh: enabled}}}",
        )
        .unwrap();
    let folder = cluster.scratch.path().join("netns");
    std::fs::create_dir(&folder).unwrap();
    for (name, pod) in [("short", &pod), ("plain", &rig.network.plain)] {
        std::os::unix::fs::symlink(pod.path(), folder.join(name)).unwrap();
    }
    let mut rig = rig.started(&[policy]);
    rig.flags.push(format!("--netns-dir={}", folder.display()).leak());
    rig.start_agent(1);
    assert_eq!(seen(&pod, Tcp, ONPREM.into()), source(2)[0]);
    assert_eq!(seen(&rig.network.client, Tcp, ONPREM.into()), rig.network.client.addresses[0]);

    rig.applied(|| rig.network.cluster.write_manifest("cluster.json", &without).unwrap());
    assert_eq!(seen(&pod, Udp, ONPREM.into()), source(2)[0]);
    // Its address is now free for a pod that no policy selects, which gets none of its flows either.
    std::fs::remove_file(folder.join("short")).unwrap();
    eventually("its flows are forgotten", || {
        !shell(rig.node(1), "conntrack -L -p udp --dport 80").contains("dport=80")
    });
    assert_eq!(seen(&pod, Tcp, ONPREM.into()), pod.addresses[0]);
}

#[test]
fn the_ports_in_use_and_their_exhaustion_are_counted() {
    let mut policy = shop(&["node2"]);
    policy["spec"]["namespaceSelector"] = json!({});
    let rig = Rig::start(&[policy]);
    // NAT keeps a port under 512 under 512, so there are only 511 of these.
    let send_from = |pod: &Host| {
        for port in 1..=220 {
            pod.run(|| UdpSocket::bind(("0.0.0.0", port)))
                .unwrap()
                .send_to(b"", (Ipv4Addr::from(ONPREM), 9))
                .unwrap();
        }
    };
    let in_use = || rig.metric(2, "rhumb_egress_ports_in_use{source=\"10.224.90.33\"}");
    send_from(&rig.network.client);
    becomes(in_use, 220);
    assert_eq!(rig.metric(2, "rhumb_egress_port_failures_total"), 0);
    [&rig.local, &rig.other_local].into_iter().for_each(send_from);
    becomes(|| in_use() + rig.metric(2, "rhumb_egress_port_failures_total"), 660);
    assert!((480..=511).contains(&in_use()), "{}", in_use());
}
