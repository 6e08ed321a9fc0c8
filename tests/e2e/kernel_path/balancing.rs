//! Where the kernel sends a connection.

use std::{
    io::{ErrorKind, Read},
    net::{SocketAddr, TcpStream},
    sync::atomic::Ordering::Relaxed,
    thread,
    time::Duration,
};

use rhumb_sandbox::{Agent, Host, Service, raise_descriptor_limit, scaled_timeout, twin};
use rustix::process::Signal;
use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::{Reply, Rig, ask, filter, serve};
use crate::support::{APP, abort, accept, becomes, ending, eventually, listen, rhumb, run, signal};

const DROP_AND_COUNT: &str = "tcp dport 7000 counter drop";

/// Starts a call every 5 ms, without waiting for the earlier ones.
fn call_steadily(rig: &Rig, calls: usize) -> Vec<Reply> {
    thread::scope(|scope| {
        let start = |n: usize| {
            thread::sleep(Duration::from_millis(5));
            let target = (twin(APP.0)[n % 2], APP.1).into();
            scope.spawn(move || {
                ask(&rig
                    .client
                    .run(|| TcpStream::connect_timeout(&target, Duration::from_secs(20)))
                    .unwrap())
            })
        };
        Vec::from_iter((0..calls).map(start)).into_iter().map(|call| call.join().unwrap()).collect()
    })
}

#[test]
fn a_backend_that_is_much_slower_gets_few_connections() {
    let rig = Rig::new(5, "tcp");
    rig.backends[2].delay_millis.store(200, Relaxed);
    rig.spread(100);
    let counts = rig.spread(1000);
    assert!(counts[2] < 20, "{counts:?}");
}

#[test]
fn a_backend_that_hangs_up_without_a_word_is_ejected() {
    let mut rig = Rig::new(2, "tcp");
    let broken = rig.cluster.pod("default/broken").unwrap();
    let listener = listen(&broken, APP.1);
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|mut stream| drop(stream.read(&mut [0; 9])))
    });
    rig.cluster.services[0].endpoints.push(broken.addresses);
    rig.publish();
    let is_answered = || {
        let mut stream = rig.client.connect(APP).unwrap();
        std::io::Write::write_all(&mut stream, b"ping\n").unwrap();
        stream.read(&mut [0]).is_ok_and(|count| count == 1)
    };
    eventually("it is ejected", || {
        (0..20).for_each(|_| _ = is_answered());
        rig.metric("ejected_endpoints") == 1
    });
    eventually("it gets no calls", || (0..200).all(|_| is_answered()));
}

#[test]
fn a_dead_endpoint_fails_no_connect_while_another_lives() {
    thread::scope(|scope| {
        for verdict in ["reject with tcp reset", "reject with icmpx host-unreachable", "drop"] {
            scope.spawn(move || {
                let rig = Rig::new(3, "tcp");
                // As a NetworkPolicy would, the first refuses only this pod.
                let [v4, v6] = rig.client.addresses;
                filter(&rig.backends[0].pod, &format!("ip saddr {v4} tcp dport 7000 {verdict}; ip6 saddr {v6} tcp dport 7000 {verdict}"));
                filter(&rig.backends[1].pod, &format!("tcp dport 7000 {verdict}"));
                assert!(call_steadily(&rig, 60).iter().all(|reply| reply.backend == 2), "{verdict}");
                assert!(rig.metric("connect_failures_total") > 0, "{verdict}");
                eventually("the kernel has the live one again", || rig.call().is_from_kernel);

                filter(&rig.backends[0].pod, "");
                eventually("it has the one that is back too", || {
                    rig.call() == Reply { backend: 0, is_from_kernel: true }
                });
            });
        }
    });
}

#[test]
fn a_lone_endpoints_refusal_reaches_the_caller_and_so_does_the_refusal_of_them_all() {
    let rig = Rig::new(1, "tcp");
    filter(&rig.backends[0].pod, "tcp dport 7000 reject with tcp reset");
    for _ in 0..3 {
        assert_eq!(rig.client.connect(APP).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    eventually("each is counted", || rig.metric("connect_failures_total") == 3);
    filter(&rig.backends[0].pod, "");
    assert!(rig.call().is_from_kernel);

    let rig = Rig::new(5, "tcp");
    rig.backends
        .iter()
        .for_each(|backend| filter(&backend.pod, "tcp dport 7000 reject with tcp reset"));
    let connect = || TcpStream::connect_timeout(&APP.into(), Duration::from_secs(20));
    let ended = rig.client.run(connect).and_then(|mut stream| stream.read(&mut [0]));
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_refused_connect_reaches_another_endpoint_with_its_second_syn_and_needs_no_agent_for_that() {
    let rig = Rig::new(5, "tcp");
    rig.backends[..4]
        .iter()
        .for_each(|backend| filter(&backend.pod, "tcp dport 7000 reject with tcp reset"));
    signal(&rig.agent, Signal::STOP);
    // A SYN that waited for its usual second would be too late.
    let connect = |n: usize| {
        TcpStream::connect_timeout(
            &(twin(APP.0)[n % 2], APP.1).into(),
            scaled_timeout(Duration::from_millis(500)),
        )
    };
    let streams = rig.client.run(|| Vec::from_iter((0..20).map(connect)));
    signal(&rig.agent, Signal::CONT);
    assert!(streams.into_iter().all(|stream| ask(&stream.unwrap()).backend == 4));
}

#[test]
fn a_silent_endpoint_is_found_out_though_its_callers_give_up_before_their_second_syn() {
    let rig = Rig::new(2, "tcp");
    filter(&rig.backends[0].pod, "tcp dport 7000 drop");
    let connects = || {
        rig.client
            .run(|| TcpStream::connect_timeout(&APP.into(), Duration::from_millis(300)))
            .is_ok()
    };
    eventually("every connect succeeds", || (0..50).all(|_| connects()));
    assert!(rig.metric("connect_failures_total") > 0);
}

#[test]
fn a_connection_that_inherits_a_dead_endpoint_from_its_ports_last_one_moves_on() {
    let mut rig = Rig::new(1, "tcp");
    let doomed = rig.cluster.pod("default/doomed").unwrap();
    let listener = listen(&doomed, APP.1);
    listener.set_nonblocking(true).unwrap();
    rig.cluster.services[0].endpoints.push(doomed.addresses);
    rig.publish();
    let mut ends = None;
    eventually("a call reaches it", || {
        let client = rig.client.connect(APP).unwrap();
        ends = listener
            .accept()
            .ok()
            .filter(|(_, from)| from.port() == client.local_addr().unwrap().port())
            .map(|(server, _)| (client, server));
        ends.is_some()
    });
    let (client, server) = ends.unwrap();
    let own = client.local_addr().unwrap();
    filter(&doomed, "tcp dport 7000 reject with tcp reset");
    abort(server);
    assert_eq!(ending(&client), Some(ErrorKind::ConnectionReset));
    drop(client);

    let again = rig.client.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
    again.bind(&own.into()).unwrap();
    again.connect(&SocketAddr::from(APP).into()).unwrap();
    assert_eq!(ask(&again.into()).backend, 0);
}

#[test]
fn a_syn_that_is_lost_once_still_reaches_a_lone_endpoint() {
    let rig = Rig::new(1, "tcp");
    for backend in &rig.backends {
        filter(&backend.pod, "tcp flags syn numgen inc mod 2 == 0 drop");
    }
    let stream = rig.client.run(|| TcpStream::connect(SocketAddr::from(APP))).unwrap();
    thread::sleep(Duration::from_millis(500));
    assert!(ask(&stream).is_from_kernel);
    assert_eq!(rig.metric("connect_failures_total"), 0);
}

#[test]
fn client_ip_affinity_holds_through_a_restart_and_moves_only_when_its_endpoint_dies() {
    let mut rig = Rig::with(5, "tcp", &[], |cluster| {
        cluster.services[0].spec = json!({"sessionAffinity": "ClientIP"});
    });
    let kept = rig.call().backend;
    eventually("the kernel has the proxy's choice", || rig.call().is_from_kernel);
    for _ in 0..3 {
        assert_eq!(rig.spread(50)[kept], 50);
        rig.agent.process.kill().unwrap();
        rig.agent = Agent::start(rhumb(), &rig.cluster, &[&rig.client], &[]).unwrap();
    }
    filter(&rig.backends[kept].pod, "tcp dport 7000 reject with tcp reset");
    let next = ask(&rig.client.run(|| TcpStream::connect(SocketAddr::from(APP))).unwrap()).backend;
    filter(&rig.backends[kept].pod, "");
    eventually("the kernel has the port again", || {
        let reply = rig.call();
        assert_eq!(reply.backend, next);
        reply.is_from_kernel
    });
    assert_eq!(rig.spread(50)[next], 50);
}

#[test]
fn an_endpoint_that_joins_warms_up_and_one_that_leaves_gets_nothing() {
    // The pod has made no call yet, and may open a whole pool with its first.
    let mut rig = Rig::with(2, "tcp", &[], |cluster| cluster.services[0].endpoints.truncate(1));
    let ask_share = |rig: &Rig| {
        let said = crate::operator::Operator(&rig.cluster, &rig.agent).words(&[
            "explain",
            "10.0.2.2:7000",
            "--from=shop/test",
        ]);
        let (before, _) =
            said.split_once(&format!("% to {}:", rig.backends[1].pod.addresses[0])).unwrap();
        before.rsplit(' ').next().unwrap().parse::<f32>().unwrap()
    };
    rig.cluster.services[0].endpoints.push(rig.backends[1].pod.addresses);
    rig.publish();
    assert!(ask_share(&rig) < 30.0);
    eventually("it has warmed up", || ask_share(&rig) > 40.0);
    assert!(rig.spread(100)[1] > 0);

    rig.cluster.services[0].endpoints.remove(0);
    rig.publish();
    assert_eq!(rig.spread(50), [0, 50]);
}

#[test]
fn only_the_nodes_own_endpoints_are_used_under_a_local_traffic_policy() {
    let rig = Rig::new(2, "tcp");
    let [here, there] = [0, 1].map(|i| rig.backends[i].pod.addresses[0]);
    rig.write(&format!(
        "{{kind: Service, metadata: {{name: near}},
          spec: {{clusterIP: 10.0.3.3, internalTrafficPolicy: Local, ports: [{{name: tcp, port: 7000}}]}}}}\n---
{{kind: EndpointSlice, metadata: {{name: near, labels: {{kubernetes.io/service-name: near}}}},
          ports: [{{name: tcp, port: 7000}}],
          endpoints: [{{addresses: [{here}], nodeName: node1}}, {{addresses: [{there}], nodeName: node2}}]}}"
    ));
    for _ in 0..30 {
        let reply = ask(&rig.client.connect(([10, 0, 3, 3], 7000)).unwrap());
        assert_eq!(reply, Reply { backend: 0, is_from_kernel: true });
    }
}

#[test]
fn a_pod_can_call_itself_through_its_service() {
    let mut rig = Rig::new(0, "tcp");
    serve(listen(&rig.client, APP.1), 0);
    rig.cluster.services[0].endpoints.push(rig.client.addresses);
    rig.publish();
    for address in twin(APP.0) {
        assert!(ask(&rig.client.connect((address, APP.1)).unwrap()).is_from_kernel);
    }
    eventually("each is counted once", || rig.metric("rhumb_connections_total") == 2);
    assert!(
        run(&rig.cluster.node, "cat", &["/proc/thread-self/net/nf_conntrack"])
            .matches("7000")
            .count()
            == 0
    );
}

/// Starts so many connects, and waits for none.
fn start_connects(rig: &Rig, count: usize) -> Vec<Socket> {
    let start = |_| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        socket.connect(&SocketAddr::from(APP).into()).unwrap_err();
        socket
    };
    rig.client.run(|| Vec::from_iter((0..count).map(start)))
}

/// How many packets a host has dropped by [`DROP_AND_COUNT`].
fn dropped(host: &Host) -> usize {
    let listed = run(host, "nft", &["list table inet t"]);
    listed.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn connects_leave_a_silent_endpoint_though_the_log_of_their_repeats_has_overflowed() {
    raise_descriptor_limit(8192).unwrap();
    let rig = Rig::new(2, "tcp");
    let silent = &rig.backends[0].pod;
    filter(silent, DROP_AND_COUNT);
    signal(&rig.agent, Signal::STOP);
    let sockets = start_connects(&rig, 800);
    let first_syns = dropped(silent).min(450);
    eventually("each is repeated", || dropped(silent) >= 2 * first_syns);
    signal(&rig.agent, Signal::CONT);
    eventually("all are connected", || sockets.iter().all(|socket| socket.peer_addr().is_ok()));
}

#[test]
fn a_connect_to_a_lone_silent_endpoint_fails_once_and_moves_to_its_replacement() {
    let mut rig = Rig::with(2, "tcp", &[], |cluster| cluster.services[0].endpoints.truncate(1));
    filter(&rig.backends[0].pod, DROP_AND_COUNT);
    let socket = start_connects(&rig, 1).remove(0);
    eventually("it has sent a third SYN", || dropped(&rig.backends[0].pod) >= 3);
    eventually("it counts as failed", || rig.metric("connect_failures_total") > 0);
    rig.cluster.services[0].endpoints = vec![rig.backends[1].pod.addresses];
    rig.publish();
    eventually("it is connected", || socket.peer_addr().is_ok());
    socket.set_nonblocking(false).unwrap();
    assert_eq!(ask(&socket.into()).backend, 1);
    assert_eq!(rig.metric("connect_failures_total"), 1);
    becomes(|| rig.metric("rhumb_connections_total"), 2);
}

#[test]
fn a_refusal_counts_for_the_service_that_was_dialled_though_another_has_the_same_endpoint() {
    let primary = ([10, 0, 3, 3], APP.1);
    let rig = Rig::with(2, "tcp", &[], |cluster| {
        let all = cluster.services[0].clone();
        let (cluster_ip, endpoints) = (primary.0.into(), all.endpoints[..1].to_vec());
        cluster.services.push(Service { name: "primary".into(), cluster_ip, endpoints, ..all });
    });
    rig.spread(5);
    filter(&rig.backends[0].pod, "tcp dport 7000 reject with tcp reset");
    for address in twin(primary.0) {
        assert!(rig.client.connect((address, primary.1)).is_err());
    }
    let failures = r#"connect_failures_total{service="default/primary""#;
    eventually("both are counted", || rig.metric(failures) == 2);
    assert_eq!(rig.metric("connect_failures_total"), 2);
}

#[test]
fn a_connection_does_not_inherit_an_endpoint_that_has_left_from_its_ports_last_one() {
    let mut rig = Rig::new(1, "tcp");
    let leaver = rig.cluster.pod("default/leaver").unwrap();
    let listener = listen(&leaver, APP.1);
    rig.cluster.services[0].endpoints = vec![leaver.addresses];
    rig.publish();
    let (client, server) = (rig.client.connect(APP).unwrap(), accept(&listener));
    let own = client.local_addr().unwrap();
    rig.cluster.services[0].endpoints = vec![rig.backends[0].pod.addresses];
    rig.publish();
    abort(server);
    ending(&client);
    drop(client);
    serve(listener, 9);

    let again = rig.client.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
    again.bind(&own.into()).unwrap();
    again.connect(&SocketAddr::from(APP).into()).unwrap();
    assert_eq!(ask(&again.into()).backend, 0);
    assert_eq!(rig.metric("connect_failures_total"), 0);
}
