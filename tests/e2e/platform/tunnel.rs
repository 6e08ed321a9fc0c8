//! A pod network on 6to4: pods have IPv6 addresses made from their node's IPv4 one, and a tunnel joins the nodes.

use std::{net::IpAddr, process::Stdio};

use rhumb_sandbox::{
    Agent, Answer, CELLS, EXCLUDED, Host, KubeProxy, Service, Transport::Tcp, twin,
};
use serde_json::json;

use super::shell;
use crate::{
    pki::Issuer,
    support::{APP, accept, carries, eventually, listen, overlap, rhumb, sum},
};

/// Gives a node its end of the tunnel, and one pod.
fn pod_on(node: &Host, name: &str) -> Host {
    let IpAddr::V4(address) = node.addresses[0] else { unreachable!() };
    let prefix = format!("2002:{:x}:{:x}", address.to_bits() >> 16, address.to_bits() & 0xffff);
    let addresses =
        [[192, 168, address.octets()[3], 2].into(), format!("{prefix}::2").parse().unwrap()];
    let mut pod = node.guest("pod", addresses).unwrap();
    shell(
        node,
        &format!(
            "ip tunnel add 6to4 mode sit remote any local {address} ttl 64; ip link set 6to4 up
            ip address add {prefix}::1/16 dev 6to4"
        ),
    );
    shell(&pod, "ip -4 address flush eth0");
    pod.name = name.into();
    pod
}

#[test]
#[ignore = "needs sit"]
fn mtls_and_the_overlap_fix_work_on_a_6to4_pod_network() {
    let mut cluster = overlap(KubeProxy::Iptables).cluster;
    let node2 = cluster.node.guest("node2", twin([10, 224, 90, 12])).unwrap();
    let (client, app) = (pod_on(&cluster.node, "far/client"), pod_on(&node2, "default/app"));
    cluster.services.push(Service::new("app", APP, [&app]));
    cluster.publish().unwrap();
    let pods = [(&client, "node1"), (&app, "node2")].map(|(pod, node)| {
        let (namespace, name) = pod.name.split_once('/').unwrap();
        json!({"kind": "Pod", "metadata": {"namespace": namespace, "name": name, "uid": name}, "spec": {"nodeName": node},
               "status": {"phase": "Running", "podIP": pod.addresses[1]}})
    });
    cluster
        .write_manifest("pods.json", &json!({"kind": "List", "items": pods}).to_string())
        .unwrap();
    let (listener, service) = (listen(&app, APP.1), (twin(APP.0)[1], APP.1));
    let exchange = || {
        let (stream, bulk) = (client.connect(service).unwrap(), vec![7; 200_000]);
        let server = accept(&listener);
        assert_eq!(server.peer_addr().unwrap().ip(), client.addresses[1]);
        // The pods' links are wider than the tunnel.
        carries(&stream, &server, &bulk);
        carries(&server, &stream, &bulk);
    };
    let contested = || client.ask(Tcp, (twin(CELLS[0].address)[1], 80));
    assert_eq!(contested().to_string(), "foo");

    let mut destination = rhumb();
    destination.args([
        "destination",
        "--listen=0.0.0.0:8443",
        "--mtls=strict",
        "--exclude-cidr",
        EXCLUDED,
    ]);
    destination
        .arg(Issuer::new(&cluster, "mesh").flag())
        .arg("--manifests")
        .arg(cluster.manifests());
    let _destination = cluster.node.spawn(destination.stderr(Stdio::null())).unwrap();
    let agents = [(&cluster.node, &client), (&node2, &app)].map(|(node, pod)| {
        Agent::start_on(
            node,
            rhumb(),
            &cluster,
            &[pod],
            &["--destination", "http://10.224.90.11:8443"],
        )
        .unwrap()
    });
    let metric = |series| sum(&agents[0].get(&cluster, "/metrics").unwrap().1, series);
    eventually("both pods are announced", || metric("rhumb_mtls_addresses") == 2);
    exchange();
    assert_eq!(metric("side=\"client\",resumed"), 1);
    assert_eq!(contested(), Answer::From("on-prem".into(), cluster.node.addresses[1]));
    assert_ne!(
        shell(&node2, "ip -s -j link show 6to4 | grep -o '\"bytes\":[0-9]*'").lines().next(),
        Some("\"bytes\":0")
    );
}
