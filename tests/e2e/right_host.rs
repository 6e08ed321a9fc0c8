//! The right host, where something other than the pod's own call decides which address is dialled.

use std::{
    io::copy,
    net::{Shutdown, TcpListener},
    thread,
};

use rhumb_sandbox::{Agent, Answer, CELLS, Host, KubeProxy, Service, Transport::Tcp, twin};
use serde_json::{Value, json};

use crate::{
    names::{DOMAIN, EXCLUSION, FOO, NAMESERVER, company, resolving, short},
    support::{applied, enrol, metric, overlap, rhumb, run},
};

#[test]
fn an_endpoint_whose_address_is_a_cluster_ip_is_the_host_and_not_that_service() {
    for rule in [&[][..], &DOMAIN, &EXCLUSION] {
        let mut network = overlap(KubeProxy::Iptables);
        let outside = Service {
            endpoints: vec![twin(CELLS[0].address)],
            ..Service::new("legacy", ([10, 0, 1, 2], 80), [])
        };
        network.cluster.services.push(outside);
        let foo = network.cluster.services.remove(0);
        network.cluster.publish().unwrap();
        let agent = enrol(&network, rule);
        assert_eq!(network.client.ask(Tcp, ([10, 0, 1, 2], 80)).to_string(), "on-prem");
        // Only now is a Service given the address.
        network.cluster.services.push(foo);
        applied(&agent, &network.cluster, || network.cluster.publish().unwrap());
        for (to, from) in twin([10, 0, 1, 2]).into_iter().zip(network.client.addresses) {
            assert_eq!(network.client.ask(Tcp, (to, 80)), Answer::From("on-prem".into(), from));
        }
    }
}

#[test]
fn the_same_holds_for_a_pod_on_its_nodes_network() {
    let mut network = overlap(KubeProxy::Iptables);
    let endpoints = vec![twin(CELLS[0].address)];
    network
        .cluster
        .services
        .push(Service { endpoints, ..Service::new("legacy", ([10, 0, 1, 2], 80), []) });
    let cluster = &network.cluster;
    cluster.publish().unwrap();
    let text = std::fs::read_to_string(cluster.manifests().join("cluster.json")).unwrap();
    let mut list: Value = serde_json::from_str(&text).unwrap();
    let items = list["items"].as_array_mut().unwrap();
    let slice = items.iter_mut().find(|item| item["metadata"]["name"] == "legacy-0").unwrap();
    slice["endpoints"][0]["targetRef"] =
        json!({"kind": "Pod", "name": "legacy", "uid": "legacy-1"});
    let foo = items.remove(
        items
            .iter()
            .position(|item| item["kind"] == "Service" && item["metadata"]["name"] == "foo")
            .unwrap(),
    );
    cluster.write_manifest("cluster.json", &list.to_string()).unwrap();

    let agent = enrol(&network, &[]);
    applied(&agent, cluster, || cluster.write_manifest("foo.json", &foo.to_string()).unwrap());
    assert_eq!(network.client.ask(Tcp, ([10, 0, 1, 2], 80)).to_string(), "on-prem");
}

#[test]
fn an_alias_prefix_in_a_special_range_is_refused_before_any_rule_is_written() {
    let network = overlap(KubeProxy::Iptables);
    for flag in ["--external-alias-prefix=127.0.0.0/8", "--service-alias-prefix=fe80::/64"] {
        let agent = Agent::start(rhumb(), &network.cluster, &[&network.client], &[flag]);
        assert!(agent.unwrap_err().to_string().contains("overlaps the l"));
    }
    assert!(!run(&network.cluster.node, "nft", &["list tables"]).contains("rhumb"));
}

/// Redirects a pod's TCP as Linkerd and Istio do. It sends every port of foo's ClusterIP straight to foo's
/// pod, and passes on the rest of 10.0.0.0/8. For any other address Linkerd waits ten seconds to detect a
/// protocol, and this hangs up.
fn start_sidecar(pod: &Host, backend: std::net::IpAddr) {
    let listener = pod.run(|| TcpListener::bind("127.0.0.1:4140")).unwrap();
    let rules = "table ip sidecar { chain out { type nat hook output priority -100; meta mark 7 return; oif lo return; meta l4proto tcp redirect to :4140; }; }";
    run(pod, "nft", &[rules]);
    let relay = |(mut from, mut to): (std::net::TcpStream, std::net::TcpStream)| {
        thread::spawn(move || (copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
    };
    pod.run(|| {
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut target =
                    socket2::SockRef::from(&client).original_dst_v4().unwrap().as_socket().unwrap();
                if target.ip() == std::net::IpAddr::from([10, 0, 121, 215]) {
                    target.set_ip(backend);
                }
                if !target.ip().to_string().starts_with("10.") {
                    continue;
                }
                let server =
                    socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)
                        .unwrap();
                if server.set_mark(7).and_then(|()| server.connect(&target.into())).is_err() {
                    continue;
                }
                relay((client.try_clone().unwrap(), server.try_clone().unwrap().into()));
                relay((server.into(), client));
            }
        })
    });
}

#[test]
fn a_pod_with_a_sidecar_gets_names_mended_and_nothing_else() {
    let (mut network, _server) = company();
    let pod = network.cluster.pod("shop/meshed").unwrap();
    let manifest = "{kind: Pod, metadata: {name: meshed, namespace: shop}, spec: {initContainers: [{name: linkerd-proxy}]}}";
    network.cluster.write_manifest("meshed.yaml", manifest).unwrap();
    start_sidecar(&pod, [10, 224, 81, 4].into());
    let both = || {
        let conf = format!("nameserver {NAMESERVER}");
        let answers = resolving(
            &network,
            &pod,
            &conf,
            &["curl", "-4sS", "bar.onprem", FOO, "web.default.svc.cluster.local"],
        );
        answers.lines().map(|line| line[..3].to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(both(), ["foo", "foo", "web"]);
    for rule in [DOMAIN, EXCLUSION] {
        let agent = Agent::start(rhumb(), &network.cluster, &[&pod], &rule).unwrap();
        assert_eq!(both(), ["on-", "foo", "web"]);
        assert_eq!(short(&pod, "+tcp bar.onprem"), "241.0.121.215");
        assert_eq!(metric(&agent, &network.cluster, "connections_total"), 0);
        // A host that collides with nothing is still the sidecar's.
        assert_eq!(short(&pod, "db.onprem"), "10.0.121.216");
        assert_eq!(
            pod.ask(Tcp, (CELLS[2].address, 80)),
            Answer::From("on-prem".into(), pod.addresses[0])
        );
        let other_port = pod.ask(Tcp, (CELLS[1].address, CELLS[1].port)).to_string();
        assert_eq!(other_port == "on-prem", rule == EXCLUSION, "{other_port}");
    }
}

#[test]
fn explain_says_what_really_happens_beside_a_sidecar() {
    let network = overlap(KubeProxy::Iptables);
    let manifest = "{kind: Pod, metadata: {name: meshed, namespace: shop}, spec: {containers: [{name: istio-proxy}]}}";
    network.cluster.write_manifest("meshed.yaml", manifest).unwrap();
    let explain = |target: &str| {
        let mut command = rhumb();
        command.args(["explain", "--from=shop/meshed", "-ojson", target]).args(EXCLUSION);
        let output = command.arg("--manifests").arg(network.cluster.manifests()).output().unwrap();
        let json: Value = serde_json::from_slice(&output.stdout).unwrap();
        ["class", "path", "serviceAlias", "encryption"]
            .map(|field| json[field].as_str().unwrap_or_default().to_owned())
    };
    assert_eq!(explain("foo.default:80"), ["service", "sidecar", "", "sidecar"]);
    assert_eq!(explain("241.0.121.215:80"), ["external", "past-kube-proxy", "", ""]);
    assert_eq!(explain("10.0.121.215:8080"), ["external", "past-kube-proxy", "", ""]);
    assert_eq!(explain("10.0.121.216:80"), ["external", "sidecar", "", ""]);
}
