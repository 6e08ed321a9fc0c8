//! Gateways and agents that come and go.

use std::{
    collections::BTreeSet,
    io::Write,
    net::UdpSocket,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use rhumb_sandbox::{
    Answer, CELLS,
    Transport::{Tcp, Udp},
    twin,
};

use super::rig::{ONPREM, Rig, all_seen, is_alive, open, seen, shell, shop, source};
use crate::{
    platform::status_of,
    support::{Stop, becomes, eventually, listen},
};

fn sources(nodes: &[usize]) -> BTreeSet<std::net::IpAddr> {
    nodes.iter().map(|node| source(*node)[0]).collect()
}

fn set_link(rig: &Rig, node: usize, loses_all: bool) {
    let script = match loses_all {
        true => format!(
            "nft 'table inet cut{node} {{ chain c {{ type filter hook prerouting priority 0; iifname node{node} drop; }}; }}'"
        ),
        false => format!("nft delete table inet cut{node}"),
    };
    shell(rig.network.cluster.router(), &script);
}

#[test]
fn gateways_share_the_flows_and_the_loss_of_one_touches_only_its_own() {
    let rig = Rig::start(&[shop(&["node2", "node3"])]);
    let (client, listener) = (&rig.network.client, listen(&rig.network.cluster.onprem, 7000));
    rig.capture();
    becomes(|| all_seen(client), sources(&[2, 3]));
    becomes(|| all_seen(&rig.local), sources(&[2, 3]));
    let connections = Vec::from_iter((0..30).map(|_| open(client, &listener, ONPREM.into())));
    let ask = |socket: &UdpSocket| {
        let mut reply = [0; 64];
        let length = socket
            .send_to(b"who?", (std::net::Ipv4Addr::from(ONPREM), 80))
            .and_then(|_| socket.recv(&mut reply));
        String::from_utf8_lossy(&reply[..length.unwrap_or(0)]).into_owned()
    };
    let sockets = (0..40).map(|_| client.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
    let steady = sockets.into_iter().find(|socket| ask(socket).contains("90.34")).unwrap();
    steady.set_read_timeout(Some(Duration::from_millis(100))).unwrap();

    set_link(&rig, 3, true);
    rig.wait_for_paths(2);
    assert_eq!(all_seen(client), sources(&[2]));
    eventually("a UDP flow that never rests moves too", || ask(&steady).contains("90.33"));
    connections.iter().filter(|connection| connection.2 == source(2)[0]).for_each(is_alive);
    assert!(rig.problems(1).contains("gateway node3 does not answer"), "{}", rig.problems(1));

    set_link(&rig, 3, false);
    rig.wait_for_paths(4);
    assert_eq!(all_seen(client), sources(&[2, 3]));
    connections.iter().for_each(is_alive);
    assert_eq!(rig.captured(), sources(&[2, 3]));
}

#[test]
fn a_cordoned_gateway_drains_and_is_still_better_than_none() {
    let rig = Rig::start(&[shop(&["node2", "node3"])]);
    let (client, listener) = (&rig.network.client, listen(&rig.network.cluster.onprem, 7000));
    let connections = Vec::from_iter((0..30).map(|_| open(client, &listener, ONPREM.into())));
    rig.applied(|| rig.write_nodes(&["node2"]));
    assert_eq!([all_seen(client), all_seen(&rig.local)], [sources(&[3]), sources(&[3])]);
    assert!(connections.iter().any(|connection| connection.2 == source(2)[0]));
    connections.iter().for_each(is_alive);
    set_link(&rig, 3, true);
    rig.wait_for_paths(2);
    assert_eq!(all_seen(client), sources(&[2]));
}

#[test]
fn a_table_that_cannot_be_written_fails_only_the_selected_pods() {
    let rig = Rig::start(&[]);
    let (commands, mut typed) = std::io::pipe().unwrap();
    let owner = rig.node(1).spawn(Command::new("nft").arg("-i").stdin(commands)).unwrap();
    writeln!(typed, "add table inet rhumb_egress {{ flags owner; }}").unwrap();
    eventually("another program owns the table", || rig.egress_state(1).contains("rhumb_egress"));
    rig.set(&[shop(&["node2"])]);
    let status = |pod| status_of(&rig.network, rig.agents[0].as_ref().unwrap(), pod);
    assert!(status("shop/test").starts_with("failed"), "{}", status("shop/test"));
    assert_eq!(status("other/app"), "enrolled");
    assert!(rig.problems(1).contains("EgressPolicies"), "{}", rig.problems(1));

    drop(owner);
    becomes(|| status("shop/test"), "enrolled");
    // No probe could pass without the table, so the gateway may have been given up meanwhile.
    rig.wait_for_paths(2);
    assert_eq!(seen(&rig.network.client, Tcp, ONPREM.into()), source(2)[0]);
    assert!(!rig.problems(1).contains("EgressPolicies"));
}

#[test]
fn with_no_gateway_a_call_is_refused_and_counted() {
    let rig = Rig::start(&[shop(&["absent"])]);
    rig.capture();
    let is_refused = |counted| {
        for (to, transport) in [ONPREM, CELLS[0].address]
            .into_iter()
            .flat_map(twin)
            .flat_map(|to| [(to, Tcp), (to, Udp)])
        {
            assert_eq!(rig.network.client.ask(transport, (to, 80)), Answer::Refused, "{to}");
        }
        assert_eq!(rig.metric(1, "rhumb_egress_refused_total{policy=\"shop\"}"), counted);
    };
    is_refused(8);
    assert!(rig.problems(1).contains("selects no node"), "{}", rig.problems(1));

    set_link(&rig, 3, true);
    rig.set(&[shop(&["node3"])]);
    rig.wait_for_paths(0);
    is_refused(16);

    // It is alive, but has no address in sourceCIDRs.
    set_link(&rig, 3, false);
    rig.wait_for_paths(2);
    shell(
        rig.node(3),
        &format!("ip address del {} dev lo; ip address del {} dev lo", source(3)[0], source(3)[1]),
    );
    rig.wait_for_paths(0);
    is_refused(24);
    assert!(
        rig.problems(3).contains("no IPv4 or IPv6 address in sourceCIDRs"),
        "{}",
        rig.problems(3)
    );
    assert_eq!(rig.captured(), BTreeSet::new());
}

#[test]
fn no_packet_has_another_address_while_agents_and_gateways_change_under_a_flood() {
    let mut rig = Rig::start(&[shop(&["node2"])]);
    rig.capture();
    let is_done = AtomicBool::new(false);
    let pods = [&rig.network.client, &rig.local]
        .map(|pod| rhumb_capture::Netns::open(&pod.path()).unwrap());
    thread::scope(|scope| {
        let _stop = Stop(&is_done);
        for pod in &pods {
            scope.spawn(|| {
                pod.enter_sticky().unwrap();
                for to in [ONPREM, CELLS[0].address]
                    .into_iter()
                    .cycle()
                    .take(200_000)
                    .take_while(|_| !is_done.load(Relaxed))
                {
                    let _ = UdpSocket::bind("0.0.0.0:0")
                        .unwrap()
                        .send_to(b"new flow", (std::net::Ipv4Addr::from(to), 9));
                    thread::sleep(Duration::from_micros(300));
                }
            });
        }
        for gateways in [&["node3"][..], &["absent"], &["node2", "node3"], &["node1"], &["node2"]] {
            rig.set(&[shop(gateways)]);
        }
        for node in [1, 2] {
            rig.start_agent(node);
        }
        rig.agents = [None, None, None];
        for pod in [&rig.network.client, &rig.local] {
            assert_eq!(seen(pod, Tcp, CELLS[0].address.into()), source(2)[0]);
        }
        rig.start_agent(1);
        assert_eq!(
            seen(&rig.network.client, Tcp, ONPREM.into()),
            source(2)[0],
            "a gateway needs no agent"
        );
    });
    assert!(rig.captured().is_subset(&sources(&[2, 3])), "{:?}", rig.captured());
}

#[test]
fn a_deleted_link_route_or_rule_leaks_nothing_and_is_put_back() {
    let rig = Rig::start(&[shop(&["node2"])]);
    rig.capture();
    let link = "$(ip -o link | grep -o 'rhumb-eg[0-9a-f]*')";
    let damages = [
        format!("ip link del {link}"),
        format!("ip link set {link} down; ip link set {link} up"),
        "ip rule del priority 102".into(),
    ];
    for (node, damage) in
        [1, 2].into_iter().flat_map(|node| damages.iter().map(move |damage| (node, damage)))
    {
        shell(rig.node(node), damage);
        eventually(damage, || {
            matches!(rig.network.client.ask(Udp, (ONPREM, 80)), Answer::From(..))
        });
    }
    assert_eq!(rig.captured(), sources(&[2]));
    shell(rig.node(1), "nft delete table inet rhumb_egress");
    becomes(
        || rig.network.client.ask(Tcp, (ONPREM, 80)),
        Answer::From("on-prem".into(), source(2)[0]),
    );
}
