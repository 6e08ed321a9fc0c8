//! What the network does to a connection: refusal, silence, forgetting, and running out of ports.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{Service, twin};
use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};

use super::{MESHED, SETUPS, Setup, in_setups};
use crate::support::{APP, Rig, accept, carries, ending, eventually, run};

#[test]
fn a_connect_that_fails_does_so_as_with_no_mesh() {
    let seen = in_setups(SETUPS, 1, &["main"], |stage| {
        stage.cluster.services[0].endpoints.clear();
        stage.publish();
        let silent =
            "table inet t { chain c { type filter hook input priority 0; tcp dport 2 drop; }; }";
        run(&stage.cluster.onprem, "nft", &[silent]);
        let outside = stage.cluster.onprem.addresses[0];
        [(outside, 1).into(), (outside, 2).into(), stage.service(0)]
            .map(|target: SocketAddr| stage.client.connect(target).unwrap_err().kind())
    });
    let (refused, silent) = (ErrorKind::ConnectionRefused, ErrorKind::TimedOut);
    assert_eq!(seen, [[refused, silent, refused]; 3]);
}

/// One test, since each part waits for the agent's first keepalive probe, up to 30 s after the last byte.
#[test]
fn idle_streams_outlast_a_firewalls_memory_and_abandoned_ones_are_freed() {
    const FORGOTTEN_AFTER: &str = "35";
    const ABANDONED: usize = 200;
    in_setups(MESHED, 1, &["main"; 3], |stage| {
        let (node, backend) = (&stage.cluster.node, &stage.backends[0]);
        let strict = "table inet t { chain c { type filter hook forward priority 0; ct state invalid drop; }; }";
        run(node, "nft", &[strict]);
        for host in [node, &stage.client, backend] {
            host.sysctl("netfilter/nf_conntrack_tcp_loose", "0").unwrap();
            for state in ["established", "close_wait", "fin_wait"] {
                host.sysctl(
                    &format!("netfilter/nf_conntrack_tcp_timeout_{state}"),
                    FORGOTTEN_AFTER,
                )
                .unwrap();
            }
            host.sysctl("ipv4/tcp_fin_timeout", "1").unwrap();
            host.sysctl("ipv4/tcp_keepalive_probes", "1").unwrap();
        }
        let listeners = [0, 1, 2].map(|n| stage.listen(0, n));
        let pair = |n: usize| {
            let (client, server) = (stage.connect(n), accept(&listeners[n]));
            server.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
            (client, server)
        };
        let used = |n| {
            let (client, server) = pair(n);
            carries(&client, &server, "\0");
            (client, server)
        };
        let sockets = || {
            let all = stage.agent().process.descriptors().unwrap();
            all.iter().filter(|target| target.starts_with("socket")).count()
        };
        let baseline = sockets();

        let never_closed: Vec<_> = (0..ABANDONED)
            .map(|n| (n, used(2)))
            .map(|(n, (a, b))| if n % 2 == 0 { a } else { b })
            .collect();
        assert!(sockets() > baseline + ABANDONED);

        let (silent, idle, client_shut, server_shut) = (pair(0), used(0), used(0), used(0));
        client_shut.0.shutdown(Shutdown::Write).unwrap();
        server_shut.1.shutdown(Shutdown::Write).unwrap();
        assert_eq!((ending(&client_shut.1), ending(&server_shut.0)), (None, None));
        let (mut bereft, _vanished) = used(1);
        let start = Instant::now();
        let cut =
            "table inet t { chain c { type filter hook input priority 0; tcp dport 7001 drop; }; }";
        run(backend, "nft", &[cut]);

        bereft.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        assert_eq!(bereft.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        thread::sleep(Duration::from_secs(38).saturating_sub(start.elapsed()));
        for (client, server) in [silent, idle] {
            carries(&client, &server, "\0still here");
            carries(&server, &client, "so am I");
        }
        carries(&client_shut.1, &client_shut.0, "the rest");
        carries(&server_shut.0, &server_shut.1, "the rest");
        drop((client_shut, server_shut, _vanished));
        let start = Instant::now();
        while sockets() > baseline {
            let left = || [&stage.client, backend].map(|pod| run(pod, "ss", &["-Htnop"])).concat();
            assert!(
                start.elapsed() < Duration::from_secs(90),
                "{} too many:\n{:.3000}",
                sockets() - baseline,
                left()
            );
            thread::sleep(Duration::from_millis(100));
        }
        drop(never_closed);
    });
}

#[test]
fn running_out_of_ports_is_named_and_not_held_against_the_endpoint() {
    let rig = Rig::new(1, "tcp");
    rig.serve(|_, stream| drop(io::copy(&mut &stream, &mut &stream)));
    // The client names its own ports, so that only the agent runs out.
    rig.client.ephemeral_ports(4).unwrap();
    let connect = |port: u16| {
        let socket = rig.client.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        socket.bind(&SocketAddr::from(([0; 4], port)).into()).unwrap();
        socket.connect(&SocketAddr::from(APP).into()).map(|()| TcpStream::from(socket))
    };
    let echoes = |port| {
        let client = connect(port).unwrap();
        carries(&client, &client, "echo");
        client
    };
    let _held = [2000, 2001, 2002, 2003].map(echoes);
    for port in 2004..2024 {
        let error = connect(port).map_or_else(|error| Some(error.kind()), |client| ending(&client));
        assert_eq!(error, Some(ErrorKind::ConnectionReset));
    }
    eventually("the cause is logged", || rig.agent.log().contains("no ephemeral port left"));
    rig.client.ephemeral_ports(100).unwrap();
    echoes(2024);
}

/// The kernel gives one source port to several connections, if their destinations differ. Redirected to one
/// listener of the agent's, they would all have the same addresses.
#[test]
fn connections_that_share_a_source_port_all_arrive() {
    const PORTS: u16 = 8;
    const SERVICES: usize = 6;
    in_setups(SETUPS, 1, &["main"; SERVICES], |stage| {
        stage.client.ephemeral_ports(PORTS).unwrap();
        let mut open = Vec::new();
        for (n, family) in (0..SERVICES).flat_map(|n| [(n, 0), (n, 1)]) {
            let line = stage.line(n, family);
            for _ in 0..PORTS / 2 {
                let (client, server) = (line.connect(), accept(&line.listener));
                carries(&client, &server, "\0");
                open.push((client, server));
            }
        }
        for (n, (client, server)) in open.iter().enumerate() {
            carries(client, server, n.to_string());
            carries(server, client, n.to_string());
        }
    });
}

/// A connection that the receiving agent has not accepted yet is at risk from the next one's SYN too.
#[test]
fn connections_that_share_a_source_port_all_arrive_at_an_agent_that_is_slow_to_accept() {
    const PORTS: u16 = 8;
    const SERVICES: usize = 6;
    in_setups([Setup::Both], 1, &["main"; SERVICES], |stage| {
        stage.client.ephemeral_ports(PORTS).unwrap();
        let agent = Pid::from_child(&stage.agent().process.0);
        // The agent then makes all of its connects before it accepts the first.
        kill_process(agent, Signal::STOP).unwrap();
        let mut clients = Vec::new();
        for (n, family) in (0..SERVICES).flat_map(|n| [(n, 0), (n, 1)]) {
            let Service { cluster_ip, port, .. } = stage.cluster.services[n];
            for _ in 0..PORTS / 2 {
                let mut client = stage.client.connect((twin(cluster_ip)[family], port)).unwrap();
                client.write_all(b"\0").unwrap();
                clients.push(client);
            }
        }
        let _listeners: Vec<_> = (0..SERVICES)
            .map(|n| stage.serve((0, n), |stream| drop(io::copy(&mut &stream, &mut &stream))))
            .collect();
        kill_process(agent, Signal::CONT).unwrap();
        for mut client in &clients {
            client.read_exact(&mut [0]).unwrap();
        }
        // Each of these is a SYN that went to another connection's socket.
        let counters = stage.backends[0].output(Command::new("nstat").arg("-as")).unwrap();
        let counters = String::from_utf8(counters.stdout).unwrap();
        assert!(counters.contains("TcpPassiveOpens"), "{counters}");
        for name in ["EmbryonicRsts", "SYNChallenge"] {
            assert!(!counters.contains(name), "{counters}");
        }
    });
}
