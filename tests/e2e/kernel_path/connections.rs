//! What an open connection lives through.

use std::{io::Write, net::Shutdown};

use rhumb_sandbox::Agent;

use super::{Rig, ask, read_reply};
use crate::{
    enrolment::Node,
    mesh::exits,
    support::{APP, accept, applied, eventually, listen, rhumb, run},
};

#[test]
fn a_connection_outlives_a_killed_agent_and_an_upgrade_and_is_counted_by_the_next() {
    let mut rig = Rig::new(2, "tcp");
    let stream = rig.client.connect(APP).unwrap();
    let first = ask(&stream);
    rig.agent.process.kill().unwrap();
    eventually("its tables have gone", || {
        !run(&rig.client, "nft", &["list tables"]).contains("live")
    });
    assert_eq!(ask(&stream), first);

    let start = || Agent::start(rhumb(), &rig.cluster, &[&rig.client], &[]).unwrap();
    let (mut old, new) = (start(), start());
    old.process.terminate().unwrap();
    exits(&mut old);
    rig.agent = new;
    assert_eq!(ask(&stream), first);
    eventually("it counts as open", || rig.metric("rhumb_open_connections") == 1);
    assert!(rig.call().is_from_kernel);
}

#[test]
fn a_pod_that_leaves_the_mesh_keeps_its_connection_and_then_loses_its_tables() {
    let mut node = Node::new();
    let backend = node.network.cluster.pod("default/app").unwrap();
    super::serve(listen(&backend, APP.1), 0);
    let (cluster, client) = (&mut node.network.cluster, &node.network.client);
    let service = rhumb_sandbox::Service::new("app", APP, [&backend]);
    cluster.services.push(rhumb_sandbox::Service { port_name: "tcp".into(), ..service });
    applied(&node.agent, cluster, || cluster.write_manifests().unwrap());
    let stream = client.connect(APP).unwrap();
    assert!(ask(&stream).is_from_kernel);

    let unlabelled = "{kind: Namespace, metadata: {name: shop}}";
    applied(&node.agent, cluster, || {
        cluster.write_manifest("namespaces.yaml", unlabelled).unwrap()
    });
    // The other pod has no connection, and shows when this one would have been let go.
    eventually("the other pod is let go", || {
        run(&node.network.plain, "nft", &["list tables"]).is_empty()
    });
    assert!(ask(&stream).is_from_kernel);
    let listed = node.agent.get(cluster, "/connections").unwrap().1;
    assert!(listed.contains(r#""service":"default/app","carrier":"kernel""#), "{listed}");
    // The server never hears of the end, so conntrack keeps the flow after the socket has gone.
    super::filter(&backend, "tcp dport 7000 drop");
    client.sysctl("ipv4/tcp_orphan_retries", "1").unwrap();
    drop(stream);
    eventually("this one is let go", || run(client, "nft", &["list tables"]).is_empty());
}

#[test]
fn a_packet_that_conntrack_does_not_translate_cuts_no_connection() {
    let rig = Rig::new(1, "tcp");
    let mut stream = rig.client.connect(APP).unwrap();
    ask(&stream);
    // This treats the next reply as conntrack does one that is out of its window.
    let rule = "tcp sport 7000 tcp flags & psh == psh numgen inc mod 1000 == 0 counter notrack";
    let chain = format!(
        "table inet t {{ chain c {{ type filter hook prerouting priority raw; {rule}; }}; }}"
    );
    run(&rig.client, "nft", &[&chain]);
    stream.write_all(b"ping\n").unwrap();
    assert!(read_reply(&stream).is_from_kernel);
    assert!(run(&rig.client, "nft", &["list table inet t"]).contains("packets 1 "));
}

#[test]
fn conntrack_keeps_a_half_closed_connection_for_an_hour_unless_the_pod_has_chosen_a_time() {
    let mut rig = Rig::new(0, "tcp");
    let (_backend, listener) = rig.add_listener();
    let seconds_left = |rig: &Rig| {
        let (client, _server) = (rig.client.connect(APP).unwrap(), accept(&listener));
        client.shutdown(Shutdown::Write).unwrap();
        let (own, mut seconds) = (format!(" sport={} ", client.local_addr().unwrap().port()), None);
        eventually("the server has acknowledged that", || {
            let flows = run(&rig.client, "cat", &["/proc/thread-self/net/nf_conntrack"]);
            let flow = flows.lines().find(|flow| flow.contains(&own)).unwrap();
            seconds = flow
                .split_once(" CLOSE_WAIT")
                .map(|(start, _)| start.rsplit(' ').next().unwrap().parse::<u32>().unwrap());
            seconds.is_some()
        });
        seconds.unwrap()
    };
    assert!((3500..=3600).contains(&seconds_left(&rig)));

    rig.client.sysctl("netfilter/nf_conntrack_tcp_timeout_close_wait", "500").unwrap();
    rig.agent.process.kill().unwrap();
    rig.agent = Agent::start(rhumb(), &rig.cluster, &[&rig.client], &[]).unwrap();
    assert!((400..=500).contains(&seconds_left(&rig)));
}
