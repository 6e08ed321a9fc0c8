//! HTTP/1 requests that are relayed as TCP on other ports. Each is routed, and so is whatever follows it.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread::sleep,
    time::Duration,
};

use super::rig::{FRONT, RAW, Rig, route, under};
use crate::{
    mesh::exits,
    support::{accept, carries, ending, expect, read_head},
};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
const TO_SECOND: &str = "GET /second HTTP/1.1\r\n\r\n";

/// Requests under `/first` go to the first listener, those under `/second` to the other, and no others match.
fn two_servers(has_mtls: bool) -> (Rig, [TcpListener; 2]) {
    let rules = format!(
        "{{matches: [{{path: {{value: /first}}}}, {{method: CONNECT}}], backendRefs: [{{name: raw, port: 7000}}]}},
        {{{}, backendRefs: [{{name: raw2, port: 7000}}]}}",
        under("/second")
    );
    let rig = Rig::start(has_mtls, &[route("raw", &rules), route("front", &rules)]);
    let listeners = [0, 1].map(|server| rig.listen(server));
    (rig, listeners)
}

/// Both ends of a new connection whose first request has reached `listener` as `arrives`.
#[track_caller]
fn open(rig: &Rig, listener: &TcpListener, request: &str, arrives: &str) -> (TcpStream, TcpStream) {
    let mut client = rig.local.connect(FRONT).unwrap();
    client.write_all(request.as_bytes()).unwrap();
    let server = accept(listener);
    expect(&server, arrives);
    (client, server)
}

/// Checks that the client's next request goes to the second server.
#[track_caller]
fn next_is_routed(mut client: &TcpStream, second: &TcpListener) {
    client.write_all(TO_SECOND.as_bytes()).unwrap();
    let server = accept(second);
    expect(&server, TO_SECOND);
    carries(&server, client, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
}

/// Checks that the client's next request ends the connection, and does not reach the server.
#[track_caller]
fn next_is_not_relayed(mut client: &TcpStream, mut server: TcpStream) {
    client.write_all(TO_SECOND.as_bytes()).unwrap();
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
    drop(server);
    assert_eq!(read_head(client), None);
}

#[test]
fn an_unusual_request_is_routed_and_so_is_the_next_on_its_connection() {
    for has_mtls in [false, true] {
        let (rig, [first, second]) = two_servers(has_mtls);
        let same = |request| (request, request);
        let kept_alive = "HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 1\r\n\r\na";
        for ((request, arrives), response) in [
            (same("GET /first HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n"), kept_alive),
            (same("GET /first HTTP/1.1\r\nAuthorization: NTLM abc\r\n\r\n"), OK),
            (
                same(
                    "POST /first HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
                ),
                OK,
            ),
            (same("POST /first HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 1\r\n\r\na"), OK),
            (same("GET /first HTTP/1.1\r\nUpgrade: websocket\r\n\r\n"), OK),
            (
                same("CONNECT a:443 HTTP/1.1\r\n\r\n"),
                "HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n",
            ),
            (("GET /first HTTP/1.1\nA: b\n\n", "GET /first HTTP/1.1\r\nA: b\r\n\r\n"), OK),
            (
                (
                    "GET /first HTTP/1.1\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n",
                    "GET /first HTTP/1.1\r\n\r\n",
                ),
                OK,
            ),
        ] {
            println!("{request:?}");
            let (client, server) = open(&rig, &first, request, arrives);
            carries(&server, &client, response);
            next_is_routed(&client, &second);
            // Nothing more has come, and once it is shut the pool cannot give it to the next case.
            server.shutdown(std::net::Shutdown::Write).unwrap();
            assert_eq!(read_head(&server), None);
        }
    }
}

#[test]
fn a_tunnel_is_routed_by_its_first_request_and_then_carries_anything() {
    let (rig, [first, _]) = two_servers(false);
    for (request, response) in [
        (
            "GET /first HTTP/1.1\r\nUpgrade: websocket\r\n\r\n",
            "HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\nhello",
        ),
        ("CONNECT a:443 HTTP/1.1\r\n\r\n", OK),
    ] {
        let (client, server) = open(&rig, &first, request, request);
        carries(&server, &client, response);
        carries(&client, &server, TO_SECOND);
        carries(&server, &client, b"\x81\x00");
    }
}

#[test]
fn after_a_response_with_no_clear_end_nothing_more_reaches_its_server() {
    let (rig, [first, _]) = two_servers(false);
    for (request, response) in [
        ("GET /first HTTP/1.0\r\n\r\n", OK),
        ("GET /first HTTP/1.1\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\nuntil the close"),
        (
            "GET /first HTTP/1.1\r\n\r\n",
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
        ),
        ("GET /first HTTP/1.1\r\n\r\n", "HTTP/1.1 200 OK\nContent-Length: 0\n\n"),
        (
            "GET /first HTTP/1.1\r\n\r\n",
            "HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        ),
        ("GET /first HTTP/1.1\r\n\r\n", "HTTP/1.1 101 Unasked\r\n\r\n"),
        ("GET /first HTTP/1.1\r\n\r\n", &format!("{OK}{OK}")),
    ] {
        println!("{response:?}");
        let (client, server) = open(&rig, &first, request, request);
        carries(&server, &client, response);
        next_is_not_relayed(&client, server);
    }
    let (client, server) =
        open(&rig, &first, "GET /first HTTP/1.1\r\n\r\n", "GET /first HTTP/1.1\r\n\r\n");
    carries(&server, &client, OK);
    carries(&server, &client, "HTTP/1.1 408 Between requests\r\n\r\n");
    next_is_not_relayed(&client, server);

    let bad_chunk = "POST /first HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\n";
    let (_client, server) = open(&rig, &first, &format!("{bad_chunk}\r\n{TO_SECOND}"), bad_chunk);
    assert_eq!((&server).read(&mut [0]).unwrap(), 0);
}

#[test]
fn an_upload_goes_on_after_an_early_response_and_the_next_request_is_routed() {
    let (rig, [first, second]) = two_servers(false);
    let head = "POST /first HTTP/1.1\r\nContent-Length: 200000\r\n\r\n";
    let (client, server) = open(&rig, &first, head, head);
    carries(&server, &client, "HTTP/1.1 200 OK\r\n\r\nwith no clear end");
    carries(&client, &server, vec![b'x'; 200_000]);
    next_is_not_relayed(&client, server);

    let (client, server) = open(&rig, &first, head, head);
    carries(&server, &client, OK);
    carries(&client, &server, vec![b'x'; 200_000]);
    next_is_routed(&client, &second);
}

#[test]
fn a_request_that_comes_late_or_in_pieces_or_malformed_does_not_pass_for_tcp() {
    let (rig, [first, second]) = two_servers(false);
    let mut client = rig.local.connect(RAW).unwrap();
    client.set_nodelay(true).unwrap();
    // The agent dials the Service's own endpoint for a silent client, in case the server speaks first.
    let unused = accept(&first);
    for piece in ["G", "ET /sec", "ond HTTP/1", ".1\r\n\r\n"] {
        sleep(Duration::from_millis(30));
        client.write_all(piece.as_bytes()).unwrap();
    }
    expect(&accept(&second), TO_SECOND);
    assert_eq!(read_head(&unused), None);

    for bad in [
        "GET /first a HTTP/1.1\r\n\r\n",
        "GET /first HTTP/1.1\r\nA: b\r\n c\r\n\r\n",
        "PUT /first HTTP/1.1\r\nContent-Length: +1\r\n\r\na",
        "PUT /first HTTP/1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ] {
        let mut client = rig.local.connect(FRONT).unwrap();
        write!(client, "{bad}{TO_SECOND}").unwrap();
        let head = read_head(&client).unwrap();
        assert!(head.starts_with("HTTP/1.1 400") && head.contains("cannot be routed"), "{head}");
        assert_eq!(ending(&client), None);
    }
}

#[test]
fn a_request_with_two_lengths_is_refused_however_its_lines_end() {
    let (rig, _servers) = two_servers(false);
    for other in ["Content-Length: 30", "Transfer-Encoding: chunked"] {
        for end in ["\r\n", "\n"] {
            let mut client = rig.local.connect(FRONT).unwrap();
            let head = ["POST /first HTTP/1.1", "Content-Length: 0", other, "", ""].join(end);
            write!(client, "{head}{TO_SECOND}").unwrap();
            let why = "rhumb: the request cannot be routed: it has conflicting Content-Length";
            let reply = read_head(&client).unwrap();
            assert!(reply.starts_with("HTTP/1.1 400"), "{head:?}");
            assert!(reply.contains(&format!("rhumb-error: {why}")), "{reply}");
            expect(&client, why);
        }
    }
    assert_eq!(rig.metric(r#"reason="bad_request""#), 4);
}

#[test]
fn a_head_past_the_limit_gets_431_whether_or_not_it_ends() {
    let (rig, _servers) = two_servers(false);
    for end in ["\r\n\r\n", ""] {
        let mut client = rig.local.connect(FRONT).unwrap();
        write!(client, "GET /first HTTP/1.1\r\nA: {}{end}", "a".repeat(256 << 10)).unwrap();
        assert!(read_head(&client).unwrap().starts_with("HTTP/1.1 431"), "{end:?}");
    }
}

#[test]
fn the_agents_own_reply_never_takes_a_body_for_the_next_request() {
    let (rig, [_, second]) = two_servers(false);
    let head = format!("POST /none HTTP/1.1\r\nContent-Length: {}\r\n\r\n", TO_SECOND.len());
    let mut client = rig.local.connect(FRONT).unwrap();
    client.write_all(format!("{head}{TO_SECOND}HEAD /none HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
    let why = "rhumb: no rule of the routes for default/front:80 matches the request\n";
    assert!(read_head(&client).unwrap().starts_with("HTTP/1.1 404"));
    expect(&client, why);
    assert!(read_head(&client).unwrap().starts_with("HTTP/1.1 404"));
    next_is_routed(&client, &second);

    let mut client = rig.local.connect(FRONT).unwrap();
    client.write_all(head.as_bytes()).unwrap();
    assert!(read_head(&client).unwrap().contains("connection: close"));
    client.write_all(TO_SECOND.as_bytes()).unwrap();
    expect(&client, why);
    assert_eq!(read_head(&client), None);
}

#[test]
fn a_connection_that_ntlm_has_authenticated_stays_with_its_client_alone() {
    let split = "{backendRefs: [{name: v1, port: 80}, {name: v2, port: 80}]}";
    let rig = Rig::start(false, &[route("front", split)]);
    let mut client = rig.client(super::rig::Version::Http1, FRONT);
    let own = client.get_with("/", &["authorization: NTLM abc"]).seen[0].peer;
    assert!((0..20).all(|_| client.send("POST /", &[], b"a").seen[0].peer == own));
    drop(client);
    assert!(
        (0..20).all(|_| rig.client(super::rig::Version::Http1, FRONT).get("/").seen[0].peer != own)
    );
}

#[test]
fn routes_still_hold_on_the_connections_that_move_to_the_next_agent() {
    let (mut rig, [first, second]) = two_servers(false);
    let request = "GET /first HTTP/1.1\r\n\r\n";
    let (downloading, sender) = open(&rig, &first, request, request);
    carries(&sender, &downloading, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na");
    let (idle, server) = open(&rig, &first, request, request);
    carries(&server, &idle, OK);
    let silent = rig.local.connect(FRONT).unwrap();

    let next = rig.second_agent();
    let mut old = std::mem::replace(&mut rig.agent, next);
    old.process.terminate().unwrap();
    exits(&mut old);
    next_is_routed(&idle, &second);
    next_is_routed(&silent, &second);
    carries(&sender, &downloading, "b");
    next_is_not_relayed(&downloading, sender);
}
