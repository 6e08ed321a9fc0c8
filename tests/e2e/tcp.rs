//! Streams that are not HTTP.

use std::{
    collections::BTreeSet,
    io::{ErrorKind::ConnectionReset, Write},
    net::{Shutdown, TcpStream},
    thread,
};

use crate::support::{
    APP, Rig, abort, accept, carries, descriptors, ending, eventually, expect, run,
};

fn pair(rig: &Rig, listener: &std::net::TcpListener) -> (TcpStream, TcpStream) {
    let (client, server) = (rig.connect(), accept(listener));
    carries(&client, &server, "\0hello");
    (client, server)
}

#[test]
fn a_server_that_greets_first_is_heard_whatever_its_port_is_called() {
    for port_name in ["main", "http", "tcp"] {
        let rig = Rig::new(1, port_name);
        let listener = rig.listen(0);
        let (client, server) = (rig.connect(), accept(&listener));
        carries(&server, &client, "220 ready\r\n");
        carries(&client, &server, "GET / HTTP/1.1\r\nnot http at all");
        assert_eq!(rig.metric(r#"protocol="tcp""#), 1);
    }
}

#[test]
fn bulk_data_arrives_whole_in_both_directions_at_once() {
    let rig = Rig::new(1, "main");
    let (client, server) = pair(&rig, &rig.listen(0));
    let mut data = vec![0; 32 << 20];
    fastrand::Rng::with_seed(3).fill(&mut data);
    thread::scope(|scope| {
        scope.spawn(|| carries(&client, &server, &data));
        carries(&server, &client, &data[1..]);
    });
    carries(&client, &server, "small again");
}

#[test]
fn a_half_closed_stream_still_carries_the_other_way_and_is_then_freed() {
    let rig = Rig::new(1, "main");
    let (listener, baseline) = (rig.listen(0), descriptors(&rig.agent));
    for client_first in [true, false] {
        let (client, server) = pair(&rig, &listener);
        let (first, second) = if client_first { (client, server) } else { (server, client) };
        first.shutdown(Shutdown::Write).unwrap();
        assert_eq!(ending(&second), None);
        carries(&second, &first, "after the pause");
        drop(second);
        assert_eq!(ending(&first), None);
    }
    let (client, server) = pair(&rig, &listener);
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(ending(&server), None);
    abort(client);
    eventually("descriptors return to their baseline", || descriptors(&rig.agent) <= baseline);
}

#[test]
fn an_abort_reaches_the_other_side_as_a_reset_after_its_last_words() {
    let rig = Rig::new(1, "main");
    let listener = rig.listen(0);
    for client_aborts in [true, false] {
        let (client, server) = pair(&rig, &listener);
        let (mut aborting, other) = if client_aborts { (client, server) } else { (server, client) };
        aborting.write_all(b"last words").unwrap();
        abort(aborting);
        expect(&other, "last words");
        assert_eq!(ending(&other), Some(ConnectionReset));
    }
}

#[test]
fn a_killed_agent_resets_its_streams_and_services_fall_back_to_kube_proxy() {
    let mut rig = Rig::new(1, "main");
    let listener = rig.listen(0);
    let (client, server) = pair(&rig, &listener);
    rig.agent.process.kill().unwrap();
    assert_eq!((ending(&client), ending(&server)), (Some(ConnectionReset), Some(ConnectionReset)));
    pair(&rig, &listener);
}

#[test]
fn a_small_port_range_is_shared_between_endpoints() {
    let rig = Rig::new(4, "tcp");
    rig.client.ephemeral_ports(200).unwrap();
    rig.serve(|_, stream| drop(std::io::copy(&mut &stream, &mut &stream)));
    let clients: Vec<_> = (0..200).map(|_| rig.client.connect(APP).unwrap()).collect();
    clients.iter().for_each(|client| carries(client, client, "echo"));
}

#[test]
fn connections_that_open_together_do_not_send_their_keepalives_together() {
    let rig = Rig::new(1, "tcp");
    let listener = rig.listen(0);
    let _held: Vec<_> = (0..100).map(|_| pair(&rig, &listener)).collect();
    for side in ["src", "not src"] {
        eventually("the timers are spread", || {
            let sockets = run(&rig.client, "ss", &["-Htno", side, "127.0.0.1"]);
            let timers = sockets.split("timer:(keepalive,").skip(1);
            let seconds = timers.filter_map(|timer| timer.split_once("sec").map(|(n, _)| n));
            seconds.collect::<BTreeSet<_>>().len() > 5
        });
    }
}

#[test]
fn a_complete_stream_is_delivered_to_a_slow_reader_after_its_sender_has_gone() {
    let rig = Rig::new(1, "main");
    let (client, server) = pair(&rig, &rig.listen(0));
    // More than the client's socket holds, and the rest fits into the agent's.
    let data = vec![7; 200_000];
    (&server).write_all(&data).unwrap();
    server.shutdown(Shutdown::Write).unwrap();
    eventually("the agent has read the end", || {
        run(&rig.client, "ss", &["-Htn", "state", "fin-wait-1"]).contains("127.0.0.1")
    });
    // What keepalive meets once the sender's kernel has forgotten the connection.
    abort(server);
    eventually("the agent has closed both sockets", || rig.metric("open_connections") == 0);
    expect(&client, &data);
    assert_eq!(ending(&client), None);
}

#[test]
fn urgent_data_neither_stalls_nor_cuts_a_stream() {
    let rig = Rig::new(1, "main");
    let listener = rig.listen(0);
    for size in [10, 100_000] {
        let (mut client, server) = pair(&rig, &listener);
        let before = vec![7; size];
        client.write_all(&before).unwrap();
        socket2::SockRef::from(&client).send_out_of_band(b"!").unwrap();
        client.write_all(b"after").unwrap();
        if size > 10 {
            client.shutdown(Shutdown::Write).unwrap();
        }
        expect(&server, [&before[..], b"after"].concat());
    }
}
