//! Which calls take the kernel path, and which stay in the proxy.

use std::{
    io::{Read, Write},
    net::Shutdown,
    thread,
    time::Duration,
};

use rhumb_sandbox::{Agent, EXCLUDED, Service, twin};

use super::{Rig, ask, filter, serve};
use crate::{
    pki::Issuer,
    support::{APP, accept, carries, eventually, listen, rhumb, run},
};

#[test]
fn the_first_call_to_a_declared_port_stays_in_the_kernel_in_both_families() {
    let rig = Rig::new(2, "tcp");
    for address in twin(APP.0) {
        assert!(ask(&rig.client.connect((address, APP.1)).unwrap()).is_from_kernel);
    }
    assert!(rig.spread(200).iter().all(|count| *count > 20));
    let listed = run(&rig.client, "nft", &["list ruleset"]);
    assert!(listed.contains(&format!("{}:7000", rig.backends[0].pod.addresses[0])), "{listed}");
}

#[test]
fn a_shadowed_service_takes_it_by_its_alias_and_its_address_still_leads_out() {
    let shadowed = ([10, 0, 121, 215], APP.1);
    let rig = Rig::with(1, "tcp", &["--exclude-cidr", EXCLUDED], |cluster| {
        cluster.services[0].cluster_ip = shadowed.0.into();
    });
    serve(listen(&rig.cluster.onprem, APP.1), 9);
    let by_alias = ask(&rig.client.connect(([242, 0, 121, 215], APP.1)).unwrap());
    assert!(by_alias.is_from_kernel && by_alias.backend == 0);
    let outside = rig.client.connect(shadowed).unwrap();
    (&outside).write_all(b"\n").unwrap();
    crate::support::expect(&outside, "9 ");
}

#[test]
fn a_port_that_declares_nothing_is_learnt_and_one_request_of_http_takes_it_back() {
    let rig = Rig::new(1, "main");
    assert!((0..3).all(|_| !rig.call().is_from_kernel));
    eventually("the port is learnt", || rig.call().is_from_kernel);

    eventually("a sample finds HTTP", || {
        let stream = rig.client.connect(APP).unwrap();
        (&stream).write_all(b"GET / HTTP/1.1\r\n").unwrap();
        !rig.call().is_from_kernel
    });
    assert!((0..20).all(|_| !rig.call().is_from_kernel));
}

#[test]
fn a_port_whose_server_greets_as_http2_does_is_never_learnt() {
    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    let mut rig = Rig::new(0, "main");
    let (_backend, listener) = rig.add_listener();
    // These are checks that the port is open, as `nc -z` makes.
    for _ in 0..8 {
        let client = rig.client.connect(APP).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let mut server = accept(&listener);
        assert_ne!(server.peer_addr().unwrap().port(), client.local_addr().unwrap().port());
        thread::sleep(Duration::from_millis(50));
        server.write_all(&SETTINGS).unwrap();
        (&client).read_exact(&mut [0; 9]).unwrap();
        thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn a_port_that_is_declared_as_http_or_has_a_timeout_is_never_learnt() {
    let rig = Rig::new(1, "http");
    assert!((0..20).all(|_| !rig.call().is_from_kernel));

    let rig = Rig::new(1, "main");
    rig.write(&format!(
        "{{kind: Service, metadata: {{name: timed, annotations: {{rhumb.dev/timeout-request: 1s}}}},
          spec: {{clusterIP: 10.0.3.3, ports: [{{port: 7000}}]}}}}\n---
{{kind: EndpointSlice, metadata: {{name: timed, labels: {{kubernetes.io/service-name: timed}}}},
          ports: [{{port: 7000}}], endpoints: [{{addresses: [{}]}}]}}",
        rig.backends[0].pod.addresses[0]
    ));
    assert!(
        (0..20).all(|_| !ask(&rig.client.connect(([10, 0, 3, 3], 7000)).unwrap()).is_from_kernel)
    );
}

#[test]
fn an_annotation_or_a_flag_keeps_a_port_in_the_proxy() {
    let rig = Rig::new(1, "tcp");
    for (ports, is_from_kernel) in [("7000", false), ("80", true), ("1-65535", false)] {
        rig.write(&format!(
            "{{kind: Namespace, metadata: {{name: default, annotations: {{rhumb.dev/proxied-ports: '{ports}'}}}}}}"
        ));
        assert!((0..5).all(|_| rig.call().is_from_kernel == is_from_kernel), "{ports}");
    }
    let rig = Rig::with(1, "tcp", &["--proxied-ports=80,6000-7000"], |_| {});
    assert!((0..5).all(|_| !rig.call().is_from_kernel));
    assert!(!run(&rig.client, "nft", &["list tables"]).contains("kernel_path"));
}

#[test]
fn a_skipped_port_is_left_to_kube_proxy() {
    let rig = Rig::new(1, "tcp");
    rig.write("{kind: Namespace, metadata: {name: shop, annotations: {rhumb.dev/skip-outbound-ports: '7000'}}}");
    assert!(rig.client.connect(APP).is_err());
    rig.cluster.run_kube_proxy(&rig.cluster.node).unwrap();
    assert_eq!(rig.call().backend, 0);
}

#[test]
fn a_port_goes_to_the_proxy_as_soon_as_one_endpoint_takes_mtls() {
    let mut rig = Rig::new(2, "tcp");
    rig.agent.process.kill().unwrap();
    let flags = ["--mtls=permissive", &Issuer::new(&rig.cluster, "mesh").flag()];
    rig.cluster.services[0].endpoints.remove(1);
    rig.cluster.write_manifests().unwrap();
    rig.agent =
        Agent::start(rhumb(), &rig.cluster, &[&rig.client, &rig.backends[1].pod], &flags).unwrap();
    assert_eq!(rig.spread(5), [5, 0]);

    rig.cluster.services[0].endpoints.push(rig.backends[1].pod.addresses);
    rig.publish();
    let replies = Vec::from_iter((0..40).map(|_| rig.call()));
    assert!(replies.iter().all(|reply| !reply.is_from_kernel));
    let with_mtls = replies.iter().filter(|reply| reply.backend == 1).count() as u64;
    assert!(with_mtls > 0 && rig.metric("handshakes_total{") == 2 * with_mtls, "{replies:?}");
}

#[test]
fn an_endpoint_in_the_service_range_stays_in_the_proxy_since_an_exclusion_may_apply_to_it() {
    let rig = Rig::with(0, "tcp", &["--exclude-cidr", EXCLUDED], |cluster| {
        cluster.services[0].endpoints = vec![twin([10, 0, 121, 216])];
    });
    let listener = listen(&rig.cluster.onprem, APP.1);
    let (client, server) = (rig.client.connect(APP).unwrap(), accept(&listener));
    carries(&client, &server, "hello");
    // Only the exclusion gives it the node's address.
    assert_eq!(server.peer_addr().unwrap().ip().to_canonical(), rig.cluster.node.addresses[0]);
}

#[test]
fn a_pod_whose_firewall_allows_only_the_proxys_flows_keeps_the_proxy() {
    let rig = Rig::new(1, "tcp");
    filter(&rig.client, "policy drop; iif lo accept; ct state established accept");
    eventually("the agent sees the firewall", || !rig.call().is_from_kernel);
    filter(&rig.client, "");
    eventually("it sees that it has gone", || rig.call().is_from_kernel);
}

#[test]
fn in_a_large_cluster_a_pod_has_its_own_namespaces_ports_and_those_that_it_has_called() {
    let rig = Rig::with(1, "tcp", &[], |cluster| {
        let app = cluster.services[0].clone();
        let copy =
            |name: String, n| Service { name, cluster_ip: [10, 0, 3, n].into(), ..app.clone() };
        cluster.services.extend((1..100).map(|n| copy(format!("bank/s{n}"), n)));
        cluster.services.push(copy("shop/near".into(), 200));
    });
    assert!(ask(&rig.client.connect(([10, 0, 3, 200], APP.1)).unwrap()).is_from_kernel);
    assert!(!rig.call().is_from_kernel);
    eventually("the port is written", || rig.call().is_from_kernel);
    assert_eq!(run(&rig.client, "nft", &["list ruleset"]).matches("chain port_").count(), 3);
}

#[test]
fn ports_that_cannot_all_fit_do_not_take_turns() {
    let rig = Rig::with(0, "tcp", &[], |cluster| {
        cluster.services[0].endpoints = Vec::from_iter((1..=250).map(|n| twin([10, 1, 9, n])));
        let app = cluster.services.remove(0);
        let copy =
            |n| Service { name: format!("s{n}"), cluster_ip: [10, 0, 3, n].into(), ..app.clone() };
        cluster.services.extend((1..=5).map(copy));
    });
    run(&rig.cluster.onprem, "ip", &["route", "add", "local", "10.1.9.0/24", "dev", "lo"]);
    let onprem = rig.cluster.onprem.addresses[0].to_string();
    run(rig.cluster.router(), "ip", &["route", "add", "10.1.9.0/24", "via", &onprem]);
    serve(listen(&rig.cluster.onprem, APP.1), 0);
    for _ in 0..30 {
        let in_kernel = [1, 2, 3, 4, 5]
            .map(|n| ask(&rig.client.connect(([10, 0, 3, n], APP.1)).unwrap()).is_from_kernel);
        assert_eq!(in_kernel, [true, true, true, true, false]);
        thread::sleep(Duration::from_millis(50));
    }
}

#[test]
#[ignore = "needs a kernel without some module of the kernel path"]
fn a_missing_kernel_path_module_is_named_and_the_proxy_carries_the_calls() {
    let rig = Rig::new(2, "tcp");
    assert!((0..10).all(|_| !rig.call().is_from_kernel));
    let module = std::env::var("WITHOUT").unwrap();
    assert!(rig.agent.log().contains(&module), "{}", rig.agent.log());
}
