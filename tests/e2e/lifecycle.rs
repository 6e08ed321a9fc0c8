//! Starting, stopping, repairing and cleaning up.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    process::Command,
    thread,
    time::Duration,
};

use rhumb_sandbox::{
    Agent, CELLS, EXCLUDED, Host, KubeProxy, Overlap, Service, Transport::Tcp, WEB,
};
use socket2::{Domain, SockRef, Socket, Type};

use crate::{
    mesh::{Layout, Mesh},
    support::{
        APP, Rig, accept, enrol, eventually, expect, metric, overlap, read_head, rhumb, run,
    },
};

const FOO: ([u8; 4], u16) = (CELLS[0].address, 80);

#[test]
fn enrolment_cuts_no_open_connection_and_moves_no_busy_udp_flow() {
    let network = overlap(KubeProxy::Iptables);
    let mut connections = [FOO, WEB].map(|target| network.client.http(target).unwrap());
    let before = connections.each_mut().map(|connection| connection.get("/").unwrap());
    let udp = network.client.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    udp.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    udp.connect(SocketAddr::from(FOO)).unwrap();
    let _agent = thread::scope(|scope| {
        let (done, is_done) = std::sync::mpsc::channel::<()>();
        scope.spawn(move || {
            let mut last_round = false;
            for _ in 0..10_000 {
                let mut reply = [0; 64];
                udp.send(b"?").and_then(|_| udp.recv(&mut reply)).unwrap();
                assert!(reply.starts_with(b"foo "));
                if last_round {
                    break;
                }
                last_round = is_done.recv_timeout(Duration::from_millis(5)).is_ok();
            }
        });
        let agent = enrol(&network, &["--exclude-cidr", EXCLUDED]);
        let _ = done.send(());
        agent
    });
    assert_eq!(connections.each_mut().map(|connection| connection.get("/").unwrap()), before);
    assert_eq!(network.client.ask(Tcp, FOO).to_string(), "on-prem");
}

/// When a pod's last table goes, conntrack stops there, and its entries stay as they are for days.
#[test]
fn a_connection_that_ended_while_its_pods_were_out_of_the_mesh_leaves_no_way_round_the_rules() {
    let mut mesh = Mesh::new(Layout::TwoNodes);
    let stranger = mesh.cluster.pod("other/plain").unwrap();
    let connect = |from: &Host| -> io::Result<TcpStream> {
        let socket = from.run(|| Socket::new(Domain::IPV4, Type::STREAM, None))?;
        socket.bind(&SocketAddr::from(([0; 4], 20_000)).into())?;
        socket.connect_timeout(&SocketAddr::from(APP).into(), Duration::from_secs(10))?;
        socket.set_linger(Some(Duration::ZERO))?;
        Ok(socket.into())
    };
    let in_both = |rules| [&*mesh.client, &mesh.app].map(|pod| run(pod, "nft", &[rules]));
    in_both(
        "add table inet earlier { chain out { type nat hook output priority -100; ct state established accept; }; }",
    );
    let open =
        [&*mesh.client, &stranger].map(|from| (connect(from).unwrap(), accept(&mesh.listener)));
    in_both("delete table inet earlier");
    for (_, server) in &open {
        SockRef::from(server).set_linger(Some(Duration::ZERO)).unwrap();
    }
    drop(open);

    mesh.start_destination(rhumb(), &[]);
    mesh.start_agents(rhumb);
    let refusal = connect(&stranger).map(drop).map_err(|error| error.kind());
    let call = connect(&mesh.client).map_err(|error| error.kind());
    assert_eq!((refusal, call.as_ref().err()), (Err(io::ErrorKind::ConnectionRefused), None));
    call.as_ref().unwrap().write_all(b"hello").unwrap();
    expect(&accept(&mesh.listener), "hello");
    assert_eq!(mesh.metric(0, "rhumb_open_connections"), 1);
}

#[test]
fn flushed_or_edited_rules_are_restored_and_logged() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, .. } = &network;
    let agent = enrol(&network, &["--exclude-cidr", EXCLUDED]);
    let edits = [
        (client, "flush ruleset"),
        (client, "flush set inet rhumb_base bypass_v4"),
        (&cluster.node, "flush chain inet rhumb_node unalias"),
        (&cluster.node, "flush chain inet rhumb_node guard_rules"),
        (&cluster.node, "add table inet rhumb_node { flags dormant; }"),
    ];
    for (host, edit) in edits {
        let repairs = || metric(&agent, cluster, "rule_repairs_total");
        let before = repairs();
        run(host, "nft", &[edit]);
        eventually(edit, || repairs() > before);
        assert_eq!(client.ask(Tcp, FOO).to_string(), "on-prem", "{edit}");
    }
    assert!(agent.log().contains("restored"));
}

#[test]
fn cleanup_leaves_every_ruleset_as_it_was() {
    let Overlap { cluster, client, plain, .. } = &overlap(KubeProxy::Nftables);
    let rulesets = || {
        [&cluster.node, client, plain].map(|host| {
            run(
                host,
                "sh",
                &[
                    "-c",
                    "nft list ruleset; ip rule; ip -6 rule; ip route show table all | grep -w lo",
                ],
            )
        })
    };
    let before = rulesets();
    let agent =
        Agent::start(rhumb(), cluster, &[client, plain], &["--exclude-cidr", EXCLUDED, "--cloak"])
            .unwrap();
    // One pod is found by its process, and the other has to be named.
    let _process = client.spawn(Command::new("sleep").arg("60")).unwrap();
    let cleanup = || {
        let cni = ["bin", "conf"]
            .map(|dir| format!("--cni-{dir}-dir={}", cluster.scratch.path().display()));
        cluster
            .node
            .output(
                rhumb()
                    .arg("cleanup")
                    .args(cni)
                    .args([&format!("--pod=shop/plain={}", plain.path().display())]),
            )
            .unwrap()
    };
    assert!(String::from_utf8_lossy(&cleanup().stderr).contains("stop it first"));
    drop(agent);
    assert_eq!(String::from_utf8_lossy(&cleanup().stdout).lines().count(), 3);
    assert_eq!(rulesets(), before);
    assert_eq!(client.ask(Tcp, FOO).to_string(), "foo");
    assert_eq!(cleanup().stdout, b"nothing to remove\n");
}

#[test]
fn the_next_agent_restores_a_pod_that_it_does_not_enrol() {
    let network = overlap(KubeProxy::Iptables);
    let _process = network.client.spawn(Command::new("sleep").arg("60")).unwrap();
    drop(enrol(&network, &["--exclude-cidr", EXCLUDED]));
    let _agent =
        Agent::start(rhumb(), &network.cluster, &[], &["--exclude-cidr", EXCLUDED]).unwrap();
    eventually("the pod reaches foo again", || network.client.ask(Tcp, FOO).to_string() == "foo");
}

#[test]
fn a_draining_agents_close_replaces_the_servers_keep_alive() {
    let rig = Rig::new(1, "http");
    rig.serve(|_, mut stream| {
        while read_head(&stream).is_some() {
            let reply = "HTTP/1.1 200 OK\r\nconnection: Keep-Alive\r\nConnection: x\r\nContent-Length: 2\r\n\r\nok";
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    let (mut client, mut head) = (rig.connect(), String::new());
    let mut is_closing = || {
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        head = read_head(&client).unwrap();
        expect(&client, "ok");
        head.contains("close")
    };
    assert!(!is_closing());
    rig.agent.process.terminate().unwrap();
    eventually("a reply announces the close", is_closing);
    // Python's client reads only the first of these fields.
    assert_eq!(
        head,
        "HTTP/1.1 200 OK\r\nConnection: close\r\nConnection: x\r\nContent-Length: 2\r\n\r\n"
    );
}

#[test]
fn sigterm_asks_http_clients_to_connect_again_and_exits_cleanly() {
    let network = overlap(KubeProxy::Iptables);
    let mut agent = enrol(&network, &[]);
    let mut client = network.client.connect(WEB).unwrap();
    let mut closing = || {
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        read_head(&client).unwrap().contains("Connection: close")
    };
    assert!(!closing());
    agent.process.terminate().unwrap();
    eventually("a reply announces the close", closing);
    assert!(network.client.ask(Tcp, WEB).to_string().starts_with("web-"));
    assert!(agent.process.0.wait().unwrap().success());
}

#[test]
fn a_large_cluster_is_enrolled_whole() {
    let mut network = overlap(KubeProxy::Iptables);
    let service = |i: u16| {
        Service::new(
            &format!("s{i}"),
            ([10, 0, 10 + (i / 250) as u8, (i % 250) as u8], 80),
            [&network.web[0].0],
        )
    };
    let many: Vec<_> = (0..2500).map(service).collect();
    network.cluster.services.extend(many);
    network.cluster.publish().unwrap();
    let agent = enrol(&network, &[]);
    assert_eq!(network.client.ask(Tcp, ([10, 0, 19, 249], 80)).to_string(), "web-0");
    assert_eq!(
        metric(&agent, &network.cluster, r#"rhumb_requests_total{service="default/s2499""#),
        1
    );
}

#[test]
fn json_logs_have_a_line_with_each_connections_reason() {
    let network = overlap(KubeProxy::Iptables);
    let agent = enrol(&network, &["--log-format=json", "--log-connections"]);
    network.client.ask(Tcp, WEB);
    eventually("the line is logged", || {
        agent.log().contains("connection closed") && agent.log().ends_with('\n')
    });
    let lines: Vec<serde_json::Value> =
        agent.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let line = lines.iter().find(|line| line["message"] == "connection closed").unwrap();
    let fields = ["pod", "class", "reason", "service", "protocol"]
        .map(|field| line[field].as_str().unwrap());
    assert_eq!(
        fields,
        ["shop/test", "service", "a ClusterIP and one of its ports", "default/web", "http1"]
    );
    assert_eq!(agent.get(&network.cluster, "/live").unwrap().0, 200);
}

#[test]
fn a_stopping_agent_asks_the_cluster_that_it_was_given_about_its_daemon_set() {
    use std::io::Write;

    let network = overlap(KubeProxy::Iptables);
    // Each API server gives one answer. In the default cluster the DaemonSet is gone.
    let kubeconfig = |name: &str, status: u16, body: &'static str| {
        let listener =
            network.cluster.node.run(|| std::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (path, address) =
            (network.cluster.scratch.path().join(name), listener.local_addr().unwrap());
        let text = format!(
            "{{current-context: c, clusters: [{{name: c, cluster: {{server: 'http://{address}'}}}}], \
             contexts: [{{name: c, context: {{cluster: c}}}}]}}"
        );
        std::fs::write(&path, text).unwrap();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                read_head(&stream);
                write!(
                    stream,
                    "HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                )
                .unwrap();
            }
        });
        path
    };
    let mut command = rhumb();
    command.env("KUBECONFIG", kubeconfig("default", 404, r#"{"kind": "Status", "code": 404}"#));
    let given = kubeconfig("given", 200, r#"{"metadata": {"name": "agent"}}"#);
    let flags = ["--daemon-set=rhumb-system/agent", "--kubeconfig", given.to_str().unwrap()];
    let mut agent = Agent::start(command, &network.cluster, &[&network.client], &flags).unwrap();
    let _replacement = {
        agent.process.terminate().unwrap();
        eventually("it has asked", || agent.log().contains("waiting for a replacement"));
        enrol(&network, &[])
    };
    agent.process.0.wait().unwrap();
    assert!(!agent.log().contains("cannot tell"), "{}", agent.log());
    assert!(run(&network.cluster.node, "nft", &["list tables"]).contains("rhumb_node"));
}
