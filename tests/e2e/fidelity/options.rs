//! The options that a program sets on its own socket, as the network and the server see them.

use std::{
    io::{ErrorKind, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use rhumb_sandbox::{Host, twin};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::{MESHED, SETUPS, Stage, applications::python, http1::OK, in_setups, programs::start};
use crate::support::{accept, carries, read_head, run};

const SECOND_ADDRESS: [u8; 4] = [10, 224, 81, 200];

fn connect(
    stage: &Stage,
    to: SocketAddr,
    set: impl Fn(&Socket) -> std::io::Result<()>,
) -> std::io::Result<TcpStream> {
    let socket = stage.client.run(|| Socket::new(Domain::for_address(to), Type::STREAM, None))?;
    set(&socket)?;
    socket.connect_timeout(&to.into(), Duration::from_secs(3))?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    Ok(socket.into())
}

/// Whether a host has sent a SYN or a long packet that matches, while `work` ran.
fn sends(host: &Host, matching: &str, work: impl FnOnce()) -> bool {
    let rule = ["tcp flags syn", "meta length > 500"]
        .map(|kind| format!("oif eth0 {kind} {matching} counter"))
        .join("; ");
    run(
        host,
        "nft",
        &[&format!(
            "table inet seen {{ chain c {{ type filter hook postrouting priority 300; {rule}; }}; }}"
        )],
    );
    work();
    let counted = run(host, "nft", &["list table inet seen"]);
    run(host, "nft", &["delete table inet seen"]);
    counted.matches("packets 0 ").count() < 2
}

fn serve_callers_address(stage: &Stage, n: usize) {
    stage.serve((0, n), |mut stream| {
        let caller = stream.peer_addr().unwrap();

        let text = format!("{} privileged={} ", caller.ip().to_canonical(), caller.port() < 1024);
        let reply = format!("HTTP/1.1 200 {text}\r\nContent-Length: 0\r\n\r\n");
        while read_head(&stream).is_some() && stream.write_all(reply.as_bytes()).is_ok() {}
    });
}

fn ask(mut client: &TcpStream) -> String {
    client.write_all(format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(500)).as_bytes()).unwrap();
    read_head(client).unwrap()
}

#[test]
fn a_clients_options_hold_on_the_wire_and_are_not_lent_to_another_client() {
    type Set = fn(&Socket, bool) -> std::io::Result<()>;
    let cases: [(&str, &str, Set); 7] = [
        ("ip dscp 46", "ip6 dscp 46", |s, v4| {
            if v4 { s.set_tos_v4(46 << 2) } else { s.set_tclass_v6(46 << 2) }
        }),
        (
            "ip ttl 9",
            "ip6 hoplimit 9",
            |s, v4| if v4 { s.set_ttl_v4(9) } else { s.set_unicast_hops_v6(9) },
        ),
        ("tcp option maxseg size < 700", "tcp option maxseg size < 700", |s, _| s.set_tcp_mss(600)),
        ("meta mark 77", "meta mark 77", |s, _| s.set_mark(77)),
        ("meta mark 0x1001", "meta mark 0x1001", |s, _| s.set_mark(0x1001)),
        ("meta priority 0:5", "meta priority 0:5", |s, _| s.set_priority(5)),
        ("meta mark 78", "meta mark 78", |s, _| s.set_mark(78).and(s.bind_device(Some(b"eth0")))),
    ];
    in_setups(SETUPS, 1, &["http", "tcp"], |stage| {
        for n in 0..2 {
            serve_callers_address(stage, n);
            for (v4, v6, set) in cases {
                for (family, matching) in [v4, v6].into_iter().enumerate() {
                    let service = (
                        twin(stage.cluster.services[n].cluster_ip)[family],
                        stage.service(n).port(),
                    );
                    for to in [service, (stage.backends[0].addresses[family], service.1)] {
                        let call = |set: Set| {
                            _ = ask(&connect(stage, to.into(), |socket| set(socket, family == 0))
                                .expect(matching))
                        };
                        let seen = [set, |_, _| Ok(())]
                            .map(|set| sends(&stage.client, matching, || call(set)));
                        assert_eq!(seen, [true, false], "{matching} to {to:?}, {:?}", stage.setup);
                    }
                }
            }
        }
    });
}

#[test]
fn the_server_sees_the_address_and_the_kind_of_port_that_its_client_chose() {
    let seen = in_setups(SETUPS, 1, &["http"], |stage| {
        let second = IpAddr::from(SECOND_ADDRESS);
        stage.client.add_address("eth0", second).unwrap();
        run(&stage.cluster.node, "ip", &["route", "add", &second.to_string(), "dev", "pod2"]);
        serve_callers_address(stage, 0);
        let call = |set: &dyn Fn(&Socket) -> std::io::Result<()>| {
            ask(&connect(stage, stage.service(0), set).unwrap())
        };
        let bind = |address: IpAddr, port| {
            call(&|socket| socket.bind(&SocketAddr::new(address, port).into()))
        };
        let first = stage.client.addresses[0];
        [bind(first, 0), bind(second, 0), bind(first, 800), bind(first, 0)]
    });
    assert!(seen[0][1].contains("81.200") && seen[0][2].contains("privileged=true"));
    assert!(seen.iter().all(|other| *other == seen[0]), "{seen:#?}");
}

#[test]
fn a_servers_options_hold_for_callers_with_mtls() {
    in_setups(SETUPS, 1, &["main"], |stage| {
        let backend = &stage.backends[0];
        let listener = backend.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        listener.bind_device(Some(b"eth0")).and(listener.set_tos_v4(46 << 2)).unwrap();
        listener.bind(&SocketAddr::from(([0; 4], 7000)).into()).and(listener.listen(9)).unwrap();
        let (client, server) = (stage.connect(0), accept(&listener.into()));
        assert!(sends(backend, "ip dscp 46", || carries(&server, &client, [7; 500])));
    });
}

#[test]
fn a_clients_keepalive_finds_a_server_that_has_vanished() {
    in_setups(SETUPS, 1, &["tcp"], |stage| {
        let listener = stage.listen(0, 0);
        let (mut client, server) = (stage.connect(0), accept(&listener));
        carries(&client, &server, "hello");
        let second = Duration::from_secs(1);
        SockRef::from(&client)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))
            .unwrap();
        std::thread::sleep(2 * second);
        run(
            &stage.backends[0],
            "nft",
            &["table inet t { chain c { type filter hook input priority 0; drop; }; }"],
        );
        // The agent's own keepalive takes at least 100 s.
        client.set_read_timeout(Some(60 * second)).unwrap();
        assert_ne!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    });
}

#[test]
fn a_signed_connection_between_pods_works() {
    let sign = "import socket,struct,sys;s=socket.socket();\
                s.setsockopt(6,14,struct.pack('H2x4s120xBBHi80s',2,socket.inet_aton(sys.argv[1]),0,0,3,0,b'key'));";
    let seen = in_setups(SETUPS, 1, &["main"], |stage| {
        let [client, server] =
            [&stage.client, &stage.backends[0]].map(|pod| pod.addresses[0].to_string());
        let serve = format!("{sign}s.bind(('',7000));s.listen();s.accept()[0].send(b'signed')");
        let _server = start(stage, python("-c").args([&serve, &client]));
        let call = format!("{sign}s.settimeout(10);s.connect((sys.argv[1],7000));print(s.recv(9))");
        String::from_utf8(stage.client.output(python("-c").args([&call, &server])).unwrap().stdout)
            .unwrap()
    });
    assert_eq!(seen, ["b'signed'\n"; 3]);
}

#[test]
fn the_agent_holds_no_port_that_an_application_may_listen_on() {
    in_setups(MESHED, 1, &["http"], |stage| {
        stage.serve((0, 0), |mut stream| {
            while read_head(&stream).is_some() && stream.write_all(OK.as_bytes()).is_ok() {}
        });
        for pod in [&stage.client, &stage.backends[0]] {
            let listening = run(pod, "ss", &["-Hltun"]);
            let ports = listening
                .lines()
                .map(|line| line.split_whitespace().nth(4).unwrap().rsplit(':').next().unwrap());
            assert!(
                ports
                    .map(|port| port.parse().unwrap())
                    .all(|port: u16| port == 7000 || (225..=307).contains(&port)),
                "{listening}"
            );
        }
        // The pool keeps the connection that this request was given, and so its port.
        stage.client.ephemeral_ports(2).unwrap();
        let own = connect(stage, stage.service(0), |socket| {
            socket.bind(&SocketAddr::from(([0; 4], 2000)).into())
        })
        .unwrap();
        ask(&own);
        for port in [20_000, 20_001] {
            stage.client.run(|| TcpListener::bind(("0.0.0.0", port))).unwrap();
        }
    });
}

#[test]
fn options_hold_for_a_client_whose_port_is_in_use_towards_another_service() {
    in_setups(SETUPS, 1, &["tcp", "tcp"], |stage| {
        (0..2).for_each(|n| serve_callers_address(stage, n));
        for (family, field) in ["ip", "ip6"].into_iter().enumerate() {
            // Both flows are redirected to one listener, so the kernel gives the second another source port.
            let local = SocketAddr::new(stage.client.addresses[family], 20_000).into();
            let _open = [0, 1].map(|n| {
                let dscp = 45 + n as u32;
                let set = |socket: &Socket| {
                    socket.set_reuse_address(true)?;
                    [Socket::set_tos_v4, Socket::set_tclass_v6][family](socket, dscp << 2)?;
                    socket.bind(&local)
                };
                let to =
                    (twin(stage.cluster.services[n].cluster_ip)[family], stage.service(n).port());
                let mut client = None;
                let call = || _ = ask(client.insert(connect(stage, to.into(), set).unwrap()));
                assert!(sends(&stage.client, &format!("{field} dscp {dscp}"), call), "{to:?}");
                client
            });
        }
    });
}
