//! A hand-over that goes wrong, or that is not to a real successor.

use std::{
    io::{ErrorKind::ConnectionReset, Read, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    thread,
    time::Duration,
};

use rhumb_sandbox::Host;
use rustix::process::{Pid, Signal, kill_process};

use super::transfer::Transfer;
use crate::{
    authorization::policy,
    mesh::{Layout, Mesh, exits},
    support::{carries, ending, eventually, rhumb, run, signal},
};

/// The abstract names that agents listen on in a host.
fn listeners(host: &Host) -> Vec<String> {
    let all = run(host, "ss", &["-Hxl"]);
    let names = all.split_whitespace().filter_map(|word| word.strip_prefix('@'));
    names.filter(|name| name.starts_with("rhumb-handover")).map(String::from).collect()
}

#[test]
fn connections_stay_with_the_old_agent_while_its_successor_is_frozen_and_move_when_it_thaws() {
    let mut mesh = Mesh::start(Layout::OneNode);
    let (client, server) = mesh.open("\0");
    let upload = Transfer::flowing(&client, &server);
    let mut old = mesh.surge(&[0], rhumb).remove(0);
    signal(&mesh.agents[0], Signal::STOP);
    old.process.terminate().unwrap();
    eventually("it tries", || old.log().contains("handing connections over"));
    for _ in 0..40 {
        carries(&server, &client, "still carried");
        thread::sleep(Duration::from_millis(100));
    }
    signal(&mesh.agents[0], Signal::CONT);
    exits(&mut old);
    carries(&server, &client, "moved");
    upload.finish();
}

#[test]
fn a_paused_connection_goes_on_in_the_old_agent_if_the_successor_dies() {
    let mut mesh = Mesh::start(Layout::TwoNodes);
    let (client, server) = mesh.open("\0");
    let download = Transfer::flowing(&server, &client);
    let mut old = mesh.surge(&[0], rhumb).remove(0);
    // The old agent ends its TLS session, and cannot send the connection until its peer has too.
    signal(&mesh.agents[1], Signal::STOP);
    old.process.terminate().unwrap();
    eventually("it has a channel", || run(&mesh.client, "ss", &["-Hx"]).contains("rhumb-handover"));
    mesh.agents[0].process.kill().unwrap();
    signal(&mesh.agents[1], Signal::CONT);
    carries(&client, &server, "still carried");
    mesh.agents[0] = mesh.start_agent(0, rhumb());
    exits(&mut old);
    carries(&client, &server, "moved to the next");
    download.finish();
}

#[test]
fn a_newer_agent_that_is_stopped_gives_its_connections_back_to_the_older() {
    let mut mesh = Mesh::start(Layout::OneNode);
    let mut newer = mesh.start_agent(0, rhumb());
    let (client, server) = mesh.open("\0");
    assert_eq!(mesh.metric(0, "rhumb_open_connections"), 0);
    newer.process.terminate().unwrap();
    exits(&mut newer);
    carries(&server, &client, "moved");
    mesh.upgrade(&[0], rhumb);
    carries(&client, &server, "moved again");
}

/// The impostor can write the node's nftables, as a host-network pod with NET_ADMIN can, and so claims to be the
/// successor with a key that it knows. It listens on the node under every name that the key gives.
#[test]
fn a_process_on_the_node_that_cannot_enter_the_pod_is_given_nothing() {
    let mut mesh = Mesh::new(Layout::Plaintext);
    mesh.flags = vec!["--drain-seconds=3"];
    mesh.start_destination(rhumb(), &[]);
    mesh.start_agents(rhumb);
    let (client, server) = mesh.open("\0");
    let own = listeners(&mesh.client);
    let (real, node) = (mesh.start_agent(0, rhumb()), &mesh.cluster.node);
    let names: Vec<_> =
        listeners(&mesh.client).into_iter().filter(|name| !own.contains(name)).collect();
    let marker = run(node, "nft", &["list table inet rhumb_agent_lead_2"]);
    let comment = marker.lines().find(|line| line.contains("hand-over key")).unwrap().to_owned();
    drop(real);
    for table in ["rhumb_agent_lead_9", "rhumb_ready_9"] {
        run(node, "nft", &[&format!("table inet {table} {{ {comment}; }}")]);
    }
    let listen = |host: &Host, name: &String| {
        let (address, mut listener) = (SocketAddr::from_abstract_name(name).unwrap(), None);
        eventually("the name is free", || {
            listener = host.run(|| UnixListener::bind_addr(&address)).ok();
            listener.is_some()
        });
        listener.inspect(|listener| listener.set_nonblocking(true).unwrap()).unwrap()
    };
    // The pod's own processes can listen in the right place, but cannot read the key.
    let [on_node, in_pod] = [node, &mesh.client]
        .map(|host| Vec::from_iter(names.iter().map(|name| listen(host, name))));
    let accept = |all: &[UnixListener]| all.iter().find_map(|listener| listener.accept().ok());
    mesh.agents[0].process.terminate().unwrap();
    let mut called = None;
    eventually("the agent calls", || {
        called = accept(&in_pod);
        called.is_some()
    });
    let (mut channel, mut proof) = (called.unwrap().0, [0; 32]);
    channel.read_exact(&mut proof).unwrap();
    channel.write_all(&proof).unwrap();
    assert_eq!(channel.read(&mut [0]).unwrap(), 0, "it was offered a connection");
    assert_eq!((ending(&client), ending(&server)), (Some(ConnectionReset), Some(ConnectionReset)));
    assert!(accept(&on_node).is_none());
    exits(&mut mesh.agents[0]);
    assert!(mesh.agents[0].log().contains("connections_handed_over=0"));
}

#[test]
fn an_agent_says_nothing_to_a_caller_with_no_proof() {
    let mesh = Mesh::start(Layout::OneNode);
    for (host, count) in [(&mesh.app, 2), (&mesh.cluster.node, 1)] {
        let names = listeners(host);
        assert_eq!(names.len(), count);
        for address in names.iter().map(|name| SocketAddr::from_abstract_name(name).unwrap()) {
            let mut channel = host.run(|| UnixStream::connect_addr(&address)).unwrap();
            channel.write_all(&[7; 32]).unwrap();
            assert_eq!(channel.read(&mut [0]).unwrap(), 0);
        }
    }
}

#[test]
fn a_draining_agent_closes_what_a_new_policy_forbids_and_so_does_a_successor() {
    for has_successor in [false, true] {
        let mut mesh = Mesh::start(Layout::TwoNodes);
        let (client, server) = mesh.open("\0");
        if has_successor {
            mesh.upgrade(&[1], rhumb);
        } else {
            mesh.agents[1].process.terminate().unwrap();
            eventually("it drains", || mesh.agents[1].log().contains("draining"));
        }
        carries(&client, &server, "allowed");
        let forbids = policy("allow: {namespaces: [other]}");
        mesh.cluster.write_manifest("policy.yaml", &forbids).unwrap();
        server.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        assert_eq!(ending(&server), Some(ConnectionReset));
    }
}

#[test]
fn agents_that_start_together_all_start() {
    let mut mesh = Mesh::new(Layout::Plaintext);
    mesh.start_destination(rhumb(), &[]);
    for _ in 0..3 {
        // Their first snapshots are sent together, when the service thaws.
        let destination = Pid::from_child(&mesh.destination.as_ref().unwrap().0);
        kill_process(destination, Signal::STOP).unwrap();
        let all_started = std::sync::Barrier::new(8);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let started = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                        mesh.start_agent(0, rhumb())
                    }));
                    all_started.wait();
                    assert!(started.is_ok());
                });
            }
            thread::sleep(Duration::from_millis(700));
            kill_process(destination, Signal::CONT).unwrap();
        });
    }
}
