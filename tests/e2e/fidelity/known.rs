//! The differences from no mesh that docs/testing.md lists, other than those that `guards`, `connections`
//! and the conformance suite show. Each test is here so that the list stays true.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    net::SocketAddr,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{CELLS, EXCLUDED, KubeProxy};
use socket2::SockRef;

use super::{
    MESHED, SETUPS,
    applications::python,
    frames::Event,
    guards::{http2, next},
    http1::{GET, OK},
    http2::{reply, request},
    in_setups,
    script::End,
};
use crate::support::{accept, carries, ending, enrol, eventually, expect, overlap, read_head, run};

#[test]
fn a_connect_succeeds_and_is_then_reset_where_nobody_listens() {
    let seen = in_setups(SETUPS, 1, &["main"], |stage| {
        let end = |to: SocketAddr| {
            stage.client.connect(to).and_then(std::io::read_to_string).unwrap_err().kind()
        };
        [stage.service(0), (stage.backends[0].addresses[0], 1).into()].map(end)
    });
    let (refused, reset) = (ErrorKind::ConnectionRefused, ErrorKind::ConnectionReset);
    assert_eq!(seen, [[refused, refused], [reset, refused], [reset, reset]]);
}

#[test]
fn a_server_keeps_an_http1_connection_after_its_client_has_closed_and_sees_another_port() {
    let seen = in_setups(SETUPS, 1, &["http"], |stage| {
        let listener = stage.listen(0, 0);
        let mut client = stage.connect(0);
        client.write_all(GET.as_bytes()).unwrap();
        let mut server = accept(&listener);
        read_head(&server);
        server.write_all(OK.as_bytes()).unwrap();
        expect(&client, OK);
        let has_same_port =
            server.peer_addr().unwrap().port() == client.local_addr().unwrap().port();
        drop(client);
        server.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        (has_same_port, server.read(&mut [0]).is_ok())
    });
    assert_eq!(seen, [(true, true), (false, false), (false, false)]);
}

#[test]
fn a_clients_user_timeout_does_not_see_past_the_agent() {
    let seen = in_setups(SETUPS, 1, &["tcp"], |stage| {
        let listener = stage.listen(0, 0);
        let (mut client, server) = (stage.connect(0), accept(&listener));
        carries(&client, &server, "hello");
        SockRef::from(&client).set_tcp_user_timeout(Some(Duration::from_millis(500))).unwrap();
        run(
            &stage.backends[0],
            "nft",
            &["table inet t { chain c { type filter hook input priority 0; drop; }; }"],
        );
        client.write_all(b"anyone?").unwrap();
        client.set_read_timeout(Some(Duration::from_secs(4))).unwrap();
        client.read(&mut [0]).unwrap_err().kind()
    });
    assert_eq!(seen, [ErrorKind::TimedOut, ErrorKind::WouldBlock, ErrorKind::WouldBlock]);
}

#[test]
fn active_ftp_and_tftp_fail_under_an_overlap_rule_and_passive_ftp_works() {
    let network = overlap(KubeProxy::Iptables);
    let (onprem, folder) =
        (&network.cluster.onprem, network.cluster.scratch.path().to_str().unwrap());
    let host = std::net::Ipv4Addr::from(CELLS[2].address);
    fs::write(format!("{folder}/file"), "content").unwrap();
    let _ftp = onprem
        .spawn(python(&format!("-m pyftpdlib -p 21 -d {folder}")).stderr(Stdio::null()))
        .unwrap();
    let mut tftp = Command::new("dnsmasq");
    tftp.args(["--no-daemon", "-C/dev/null", "--port=0", "--enable-tftp", "--tftp-root", folder]);
    let _tftp = onprem.spawn(tftp.stderr(Stdio::null())).unwrap();
    eventually("both listen", || {
        run(onprem, "ss", &["-Hltun", "sport = 21 or sport = 69"]).contains(":21 ")
    });
    let fetched = || {
        [("ftp", "--ftp-pasv"), ("ftp", "-P-"), ("tftp", "-s")].map(|(scheme, mode)| {
            let mut curl = Command::new("curl");
            curl.args(["-sm5", "--noproxy", "*", mode, &format!("{scheme}://{host}/file")]);
            network.client.output(&mut curl).unwrap().stdout == b"content"
        })
    };
    assert_eq!(fetched(), [true; 3]);
    let _agent = enrol(&network, &["--exclude-cidr", EXCLUDED]);
    assert_eq!(fetched(), [true, false, false]);
}

#[test]
fn a_socket_with_one_of_rhumbs_own_marks_does_not_get_through_where_lookups_are_captured() {
    let network = overlap(KubeProxy::Iptables);
    let to = SocketAddr::new(network.plain.addresses[0], 9);
    let _listener = network.plain.run(|| std::net::TcpListener::bind(to)).unwrap();
    let gets_through = || {
        let open = || socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None);
        let socket = network.client.run(open).unwrap();
        socket.set_mark(0x3000).unwrap();
        socket.connect_timeout(&to.into(), Duration::from_secs(2)).is_ok()
    };
    assert!(gets_through());
    let _agent = enrol(&network, &["--exclude-cidr", EXCLUDED]);
    assert!(!gets_through());
}

#[test]
fn a_pods_own_rule_against_a_services_address_does_not_see_the_call() {
    let seen = in_setups(SETUPS, 1, &["tcp"], |stage| {
        let (_listener, to) = (stage.listen(0, 0), stage.service(0));
        let chain = format!("type filter hook output priority 0; ip daddr {} reject;", to.ip());
        run(&stage.client, "nft", &[&format!("table inet t {{ chain c {{ {chain} }}; }}")]);
        stage.client.connect(to).is_ok()
    });
    assert_eq!(seen, [false, true, true]);
}

#[test]
fn a_control_character_in_an_http2_response_resets_its_stream() {
    let seen = in_setups(SETUPS, 1, &["grpc"], |stage| {
        let listener = stage.listen(0, 0);
        let (client, heard) = http2(stage.connect(0), End::Client);
        let (server, asked) = http2(accept(&listener), End::Server);
        client.send(1, &request("POST", "", true));
        next(&asked);
        server.send(1, &reply(200, "x a\x01", true));
        matches!(next(&heard), Event::Reset(_))
    });
    assert_eq!(seen, [false, true, true]);
}

#[test]
fn a_servers_close_of_an_idle_http1_connection_comes_late() {
    in_setups(MESHED, 1, &["http"], |stage| {
        let (listener, mut client) = (stage.listen(0, 0), stage.connect(0));
        client.write_all(GET.as_bytes()).unwrap();
        let server = accept(&listener);
        read_head(&server);
        carries(&server, &client, OK);
        thread::sleep(Duration::from_secs(1));
        let closed_at = Instant::now();
        drop(server);
        assert_eq!(ending(&client), None);
        assert!(closed_at.elapsed() >= Duration::from_millis(400));
    });
}

#[test]
fn http2_fields_of_one_name_are_brought_together() {
    const HEADERS: u8 = 1;
    let seen = in_setups(SETUPS, 1, &["grpc"], |stage| {
        let listener = stage.listen(0, 0);
        let (client, _heard) = http2(stage.connect(0), End::Client);
        client.send(1, &request("GET", "x-a 1\nx-b 2\nx-a 3", true));
        let mut server = accept(&listener);
        server.read_exact(&mut [0; 24]).unwrap();
        let (mut head, mut payload) = ([0; 9], Vec::new());
        while head[3] != HEADERS {
            server.read_exact(&mut head).unwrap();
            payload.resize(head[2].into(), 0);
            server.read_exact(&mut payload).unwrap();
        }
        let fields = loona_hpack::Decoder::new().decode(&payload).unwrap();
        let values = fields.into_iter().filter(|(name, _)| name.starts_with(b"x-"));
        String::from_utf8(values.flat_map(|(_, value)| value).collect()).unwrap()
    });
    assert_eq!(seen, ["123", "132", "132"]);
}
