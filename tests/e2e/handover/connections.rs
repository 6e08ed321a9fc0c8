//! Every kind of connection, in every state, lives through upgrades.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    process::{Command, Stdio},
    time::Duration,
};

use rhumb_sandbox::{Agent, Host, Service, raise_descriptor_limit};

use super::transfer::Transfer;
use crate::{
    mesh::{Layout, Mesh, exits},
    names::{DOMAIN, company},
    support::{
        APP, Rig, abort, accept, carries, ending, enrol, eventually, expect, read_head, rhumb, run,
    },
};

const GET: &str = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
/// More than all the buffers on the way hold.
const LONG_BODY: &str = "Content-Length: 99000000000\r\n\r\n";

/// Checks a connection once the upgrades are over.
type Check = Box<dyn FnOnce(&Mesh)>;

#[test]
fn plaintext_connections_live_through_three_upgrades() {
    lives_through(Layout::Plaintext, [&[0], &[0], &[0]]);
}

#[test]
fn mtls_connections_within_a_node_live_through_three_upgrades() {
    lives_through(Layout::OneNode, [&[0], &[0], &[0]]);
}

#[test]
fn mtls_connections_live_through_an_upgrade_of_either_end_and_of_both_at_once() {
    lives_through(Layout::TwoNodes, [&[0], &[1], &[0, 1]]);
}

fn lives_through(layout: Layout, upgrades: [&[usize]; 3]) {
    let mut mesh = Mesh::start(layout);
    let checks: Vec<_> = tcp(&mesh).into_iter().chain(http1(&mesh)).collect();
    for nodes in upgrades {
        mesh.upgrade(nodes, rhumb);
    }
    assert_eq!(mesh.metric(0, "rhumb_open_connections"), checks.len() as u64);
    checks.into_iter().for_each(|check| check(&mesh));
    assert_eq!(mesh.metric(0, "handshakes_total") > 0, layout != Layout::Plaintext);
}

fn tcp(mesh: &Mesh) -> Vec<Check> {
    let mut checks: Vec<Check> = Vec::new();
    // Idle, and with neither side having spoken yet.
    for first in ["\0", ""] {
        let (client, server) = mesh.open(first);
        checks.push(Box::new(move |_| talks_and_ends(&server, &client)));
    }
    // One side has ended its stream, and does not read what the other sends.
    for is_client_first in [true, false] {
        let (client, server) = mesh.open("\0");
        let (first, second) = if is_client_first { (client, server) } else { (server, client) };
        first.shutdown(Shutdown::Write).unwrap();
        assert_eq!(ending(&second), None);
        let transfer = Transfer::stalled(&second, &first);
        checks.push(Box::new(|_| transfer.finish()));
    }
    for start in [Transfer::flowing, Transfer::stalled] {
        let (client, server) = mesh.open("\0");
        let transfers = [start(&client, &server), start(&server, &client)];
        checks.push(Box::new(|_| transfers.into_iter().for_each(Transfer::finish)));
    }
    checks
}

fn http1(mesh: &Mesh) -> Vec<Check> {
    let mut checks: Vec<Check> = Vec::new();
    // A long poll. These come first, since each needs a new connection to the server.
    let (client, server) = mesh.open(GET);
    checks.push(Box::new(move |_| {
        carries(&server, &client, OK);
        carries(&client, &server, GET);
    }));

    let (client, server) =
        mesh.open("GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    carries(&server, &client, "HTTP/1.1 101 \r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    checks.push(Box::new(move |_| talks_and_ends(&client, &server)));

    let (client, server) = mesh.open(&format!("PUT / HTTP/1.1\r\n{LONG_BODY}"));
    let upload = Transfer::flowing(&client, &server);
    checks.push(Box::new(|_| upload.finish()));

    let (client, server) = mesh.open(GET);
    carries(&server, &client, format!("HTTP/1.1 200 OK\r\n{LONG_BODY}"));
    let download = Transfer::stalled(&server, &client);
    checks.push(Box::new(|_| download.finish()));

    // Between two requests, and part of the way through a head. The next request is still balanced by itself.
    for sent in [0, 9] {
        let (mut client, server) = mesh.open(GET);
        carries(&server, &client, OK);
        client.write_all(&GET.as_bytes()[..sent]).unwrap();
        checks.push(Box::new(move |mesh| {
            let (before, _kept) = (mesh.metric(0, "rhumb_requests_total"), server);
            client.write_all(&GET.as_bytes()[sent..]).unwrap();
            let server = accept(&mesh.listener);
            expect(&server, GET);
            carries(&server, &client, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
            assert_eq!(mesh.metric(0, "rhumb_requests_total"), before + 1);
        }));
    }
    checks
}

fn talks_and_ends(first: &TcpStream, second: &TcpStream) {
    for (from, to) in [(first, second), (second, first)] {
        carries(from, to, "still here");
        from.shutdown(Shutdown::Write).unwrap();
        assert_eq!(ending(to), None);
    }
}

#[test]
fn a_reset_is_still_a_reset_after_a_hand_over() {
    let mut mesh = Mesh::start(Layout::OneNode);
    let [first, second] = [(); 2].map(|()| mesh.open("\0"));
    mesh.upgrade(&[0], rhumb);
    let reset = Some(std::io::ErrorKind::ConnectionReset);
    carries(&first.0, &first.1, "moved");
    abort(first.0);
    assert_eq!(ending(&first.1), reset);
    mesh.agents.clear();
    assert_eq!((ending(&second.0), ending(&second.1)), (reset, reset));
}

#[test]
fn a_grpc_stream_moves_with_its_servers_agent_and_ends_as_unavailable_with_its_clients() {
    let mut mesh = Mesh::new(Layout::TwoNodes);
    mesh.flags = vec!["--drain-seconds=1"];
    mesh.cluster.services[0].port = 7100;
    mesh.cluster.services.push(Service::new("other", APP, [&mesh.app]));
    mesh.cluster.services[0].cluster_ip = [10, 0, 2, 3].into();
    mesh.cluster.publish().unwrap();
    mesh.start_destination(rhumb(), &[]);
    mesh.start_agents(rhumb);
    let rpc = |pod: &Host, arguments: &str| {
        let mut command = Command::new("/usr/bin/python3");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/fidelity/apps/rpc.py"));
        pod.spawn(command.args(arguments.split(' ')).stdout(Stdio::piped())).unwrap()
    };
    let _server = rpc(&mesh.app, "serve [::]:7100");
    eventually("it listens", || !run(&mesh.app, "ss", &["-Hltn", "sport = 7100"]).is_empty());
    let mut client = rpc(&mesh.client, "hold 10.0.2.3:7100 quiet");
    let mut lines = BufReader::new(client.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "held");
    mesh.upgrade(&[1], rhumb);
    assert_eq!(mesh.metric(1, "adopted_connections_total"), 1);
    assert_eq!(client.0.try_wait().unwrap(), None);
    mesh.upgrade(&[0], rhumb);
    assert_eq!(lines.next().unwrap(), "UNAVAILABLE");
}

#[test]
fn a_thousand_connections_move_though_there_is_no_time_to_drain() {
    raise_descriptor_limit(8192).unwrap();
    let mut mesh = Mesh::new(Layout::Plaintext);
    mesh.flags = vec!["--drain-seconds=0"];
    mesh.start_destination(rhumb(), &[]);
    mesh.start_agents(rhumb);
    let all: Vec<_> = (0..1000).map(|_| mesh.open("\0")).collect();
    mesh.upgrade(&[0], rhumb);
    assert_eq!(mesh.metric(0, "adopted_connections_total"), 1000);
    for (mut client, server) in all {
        client.write_all(b"!").unwrap();
        expect(&server, "!");
    }
}

#[test]
fn a_pod_keeps_its_endpoint_under_session_affinity() {
    let mut rig = Rig::new(8, "http");
    rig.cluster.services[0].spec = serde_json::json!({"sessionAffinity": "ClientIP"});
    rig.publish();
    rig.serve(|backend, mut stream| {
        while read_head(&stream).is_some() {
            write!(stream, "HTTP/1.1 200 OK\r\nBackend: {backend}\r\nContent-Length: 0\r\n\r\n")
                .unwrap();
        }
    });
    let mut client = rig.connect();
    let mut ask = || {
        client.write_all(GET.as_bytes()).unwrap();
        read_head(&client).unwrap()
    };
    let first = ask();
    for _ in 0..3 {
        let new = Agent::start(rhumb(), &rig.cluster, &[&rig.client], &[]).unwrap();
        let mut old = std::mem::replace(&mut rig.agent, new);
        old.process.terminate().unwrap();
        exits(&mut old);
        assert_eq!(ask(), first);
    }
}

/// A reset from the agent's side leaves a conntrack entry that the next connection from that port inherits, and
/// the entry names the listener that the first was redirected to.
#[test]
fn a_port_can_be_used_again_at_once_after_a_reset_whichever_agent_took_its_last_connection() {
    let mut mesh = Mesh::start(Layout::OneNode);
    // For a privileged port the agent takes one too, always the same, so the inbound connection's repeats as well.
    let open = |mesh: &Mesh| {
        let new = || socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None);
        let socket = mesh.client.run(new).unwrap();
        eventually("the port is free", || {
            socket.bind(&SocketAddr::from(([0; 4], 700)).into()).is_ok()
        });
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        socket.connect(&SocketAddr::from(APP).into()).unwrap();
        let (client, server) = (TcpStream::from(socket), accept(&mesh.listener));
        carries(&server, &client, "hello");
        (client, server)
    };
    let (client, server) = open(&mesh);
    mesh.upgrade(&[0], rhumb);
    abort(server);
    assert_eq!(ending(&client), Some(std::io::ErrorKind::ConnectionReset));
    drop(client);
    let before_crash = open(&mesh);
    mesh.agents.clear();
    drop(before_crash);
    mesh.start_agents(rhumb);
    open(&mesh);
}

#[test]
fn a_connection_to_a_nameserver_moves_in_the_middle_of_a_query() {
    const QUERY: &[u8] = b"\0\x1c\0\x01\x01\0\0\x01\0\0\0\0\0\0\x03bar\x06onprem\0\0\x01\0\x01";
    let (network, _server) = company();
    let mut agent = enrol(&network, &DOMAIN);
    let mut client = network.client.connect(([10, 1, 0, 2], 53)).unwrap();
    for _ in 0..3 {
        client.write_all(&QUERY[..9]).unwrap();
        let mut old = std::mem::replace(&mut agent, enrol(&network, &DOMAIN));
        old.process.terminate().unwrap();
        exits(&mut old);
        client.write_all(&QUERY[9..]).unwrap();
        let mut reply = [0; QUERY.len() + 16];
        client.read_exact(&mut reply).unwrap();
        assert!(reply.ends_with(&[241, 0, 121, 215]), "{reply:?}");
    }
}
