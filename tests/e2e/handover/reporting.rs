//! What is counted, and by which agent, while a node has two.

use std::io::{BufRead, BufReader, Write};

use crate::{
    mesh::{Layout, Mesh, exits},
    names::{DOMAIN, company, short},
    support::{enrol, eventually, metric, rhumb},
};

#[test]
fn the_newer_agent_takes_udp_lookups_before_the_older_is_stopped() {
    let (network, _server) = company();
    let agents = [(); 3].map(|()| enrol(&network, &DOMAIN));
    assert_eq!(short(&network.client, "+notcp bar.onprem"), "241.0.121.215");
    assert_eq!(
        agents.map(|agent| metric(&agent, &network.cluster, "dns_queries_total")),
        [0, 0, 1]
    );
}

/// The server's agent is of the last release, so the connections cannot move.
#[test]
fn a_draining_agents_connections_and_requests_are_in_its_successors_metrics_and_top() {
    let mut mesh = Mesh::new(Layout::TwoNodes);
    mesh.start_destination(rhumb(), &[]);
    mesh.agents =
        vec![mesh.start_agent(0, rhumb()), mesh.start_agent(1, crate::mesh::previous_release())];
    mesh.wait_for_mtls();
    let (relayed, (client, server)) = (mesh.open("\0"), mesh.open("GET / HTTP/1.1\r\n\r\n"));
    let mut old = mesh.surge(&[0], rhumb).remove(0);
    old.process.terminate().unwrap();
    eventually("both are open", || mesh.metric(0, "rhumb_open_connections") == 2);

    let mut top = mesh.cluster.node.connect(mesh.agents[0].admin).unwrap();
    top.write_all(b"GET /top?milliseconds=100 HTTP/1.0\r\n\r\n").unwrap();
    let line = BufReader::new(top).lines().map(Result::unwrap).find(|line| line.starts_with('{'));
    assert!(line.as_ref().unwrap().contains(r#""inFlight":2"#), "{line:?}");

    drop((relayed, client, server));
    exits(&mut old);
    eventually("none is open", || mesh.metric(0, "rhumb_open_connections") == 0);
}
