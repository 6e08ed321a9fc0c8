//! Where pooling or a limit makes the mesh differ on purpose, and what must hold there.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::{Arc, Mutex, mpsc},
};

use super::{
    MESHED, Setup, Stage,
    frames::{Event, Heard, Wire, answer, encode},
    http1::{GET, OK},
    http2::{CANCEL, reply, request},
    in_setups,
    script::{End, PATIENCE, Text},
};
use crate::support::{accept, eventually, expect, metric, read_head, run};

const OTHER: &str = "GET /other HTTP/1.1\r\n\r\n";
const OTHERS_REPLY: &str = "HTTP/1.1 200 Other\r\nContent-Length: 0\r\n\r\n";

/// One client has this exchange and leaves, while another keeps asking. The other must get its own
/// replies, on connections that the first has not used. Returns what the first was sent.
fn shares_nothing(stage: &Stage, n: usize, request: &str, reply: &'static str) -> String {
    let connections = Arc::new(Mutex::new(Vec::<Arc<Mutex<String>>>::new()));
    let all = connections.clone();
    stage.serve((0, n), move |mut stream| {
        let heard = Arc::<Mutex<String>>::default();
        all.lock().unwrap().push(heard.clone());
        while let Some(head) = read_head(&stream) {
            *heard.lock().unwrap() += &head;
            let is_first = head.contains("/first");
            let reply = if head.ends_with(OTHER) {
                OTHERS_REPLY
            } else if is_first {
                reply
            } else {
                ""
            };
            let _ = stream.write_all(reply.as_bytes());
        }
    });
    let mut other = stage.connect(n);
    let mut ask = || {
        for _ in 0..3 {
            other.write_all(OTHER.as_bytes()).unwrap();
            expect(&other, OTHERS_REPLY);
        }
    };
    ask();
    let mut first = stage.connect(n);
    first.write_all(request.as_bytes()).unwrap();
    let told = read_head(&first).unwrap_or_default();
    ask();
    drop(first);
    ask();
    for heard in connections.lock().unwrap().iter() {
        if let Some((_, after)) = heard.lock().unwrap().split_once("/first") {
            assert!(!after.contains("/other"), "{request:?} {reply:?} is followed by {after:?}");
        }
    }
    told
}

#[test]
fn a_request_that_could_be_read_as_two_is_refused_or_gets_a_connection_to_itself() {
    let fields = [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 40",
        "Content-Length: 5\r\nContent-Length: 31",
        "Content-Length: 5, 31",
        "Content-Length: +31",
        "Content-Length: 18446744073709551647",
        "Content-Length : 31",
        "Content-Length: 31\r\nTransfer-Encoding : chunked",
        "Content-Length: 31\r\nTransfer-Encoding:\r\n chunked",
        "Content-Length: 31\r\nA: b\rTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked, identity",
        "Transfer-Encoding: xchunked",
    ];
    in_setups(MESHED, 1, &fields.map(|_| "http"), |stage| {
        for (n, fields) in fields.iter().enumerate() {
            let request = format!(
                "POST /first HTTP/1.1\r\n{fields}\r\n\r\n0\r\n\r\nGET /smuggled HTTP/1.1\r\n\r\n"
            );
            let told = shares_nothing(stage, n, &request, OK);
            let refused = told.starts_with("HTTP/1.1 400");
            assert!(refused || (n >= 3 && OK.starts_with(&told)), "{fields:?}: {told:?}");
        }
    });
}

#[test]
fn a_connection_with_a_login_or_a_doubtful_reply_is_shared_with_nobody() {
    const ASK: &str = "GET /first HTTP/1.1\r\n\r\n";
    let cases = [
        ("GET /first HTTP/1.1\r\nAuthorization: NTLM a\r\n\r\n", OK),
        ("GET /first HTTP/1.1\r\nAuthorization: Negotiate a\r\n\r\n", OK),
        ("HEAD /first HTTP/1.1\r\n\r\n", OK),
        ("POST /first HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf", OK),
        (ASK, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"),
        (ASK, "HTTP/1.1 204 OK\r\n\r\nHTTP/1.1 200 Extra\r\nContent-Length: 0\r\n\r\n"),
        (ASK, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nContent-Length: 9\r\n\r\n"),
        (
            ASK,
            "HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        ),
        (ASK, "HTTP/1.1 200 OK\r\nConnection: a, Close\r\nContent-Length: 0\r\n\r\n"),
    ];
    in_setups(MESHED, 1, &cases.map(|_| "http"), |stage| {
        for (n, (request, reply)) in cases.iter().enumerate() {
            let told = shares_nothing(stage, n, request, reply);
            assert!(!told.is_empty() && reply.starts_with(&told), "{reply:?}: {told:?}");
        }
    });
}

#[test]
fn a_head_past_the_limit_gets_a_431_that_names_it() {
    in_setups(MESHED, 1, &["http"], |stage| {
        stage.serve((0, 0), |mut stream| {
            while read_head(&stream).is_some() && stream.write_all(OK.as_bytes()).is_ok() {}
        });
        let mut client = stage.connect(0);
        client.write_all(GET.as_bytes()).unwrap();
        expect(&client, OK);
        let head = format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "b".repeat(300 << 10));
        client.write_all(head.as_bytes()).unwrap();
        let mut told = String::new();
        let end = client.read_to_string(&mut told);
        assert!(told.starts_with("HTTP/1.1 431") && told.contains("256 KiB"), "{told} {end:?}");
    });
}

pub fn http2(stream: TcpStream, end: End) -> (Wire, mpsc::Receiver<Heard>) {
    let (sender, heard) = mpsc::channel();
    (Wire::open(stream, end, sender), heard)
}

pub fn next(heard: &mpsc::Receiver<Heard>) -> Event {
    heard.recv_timeout(PATIENCE).unwrap().2
}

#[test]
fn a_header_list_past_the_limit_gets_a_431_and_the_connection_goes_on() {
    in_setups(MESHED, 1, &["grpc"], |stage| {
        stage.serve((0, 0), |stream| answer(stream, || ()));
        let (wire, heard) = http2(stage.connect(0), End::Client);
        let fields = format!("a {}\n", "b".repeat(1000)).repeat(260);
        wire.send(1, &request("GET", &fields, true));
        assert_eq!(next(&heard), reply(431, "", true));
        wire.send(3, &request("GET", "", true));
        let mut events = std::iter::repeat_with(|| heard.recv_timeout(PATIENCE).unwrap());
        assert_eq!(events.find(|(_, id, _)| *id == 3).unwrap().2, reply(200, "", false));
    });
}

#[test]
fn a_burst_of_resets_neither_grows_the_agent_nor_harms_another_clients_stream() {
    in_setups(MESHED, 1, &["grpc"], |stage| {
        stage.serve((0, 0), |stream| answer(stream, || ()));
        let (bystander, heard) = http2(stage.connect(0), End::Client);
        bystander.send(1, &request("POST", "", false));
        let before = stage.agent().process.resident().unwrap();
        let (wire, answers) = http2(stage.connect(0), End::Client);
        let get = request("GET", "", true);
        for id in (1..20_000).step_by(2) {
            wire.send(id, &get);
            wire.send(id, &Event::Reset(CANCEL));
        }
        // Either this is answered or the agent has hung up. Both come after the burst.
        wire.send(20_001, &get);
        while answers.recv_timeout(6 * PATIENCE).is_ok_and(|(_, id, _)| id != 20_001) {}
        bystander.send(1, &Event::Done);
        assert_eq!(next(&heard), reply(200, "", false));
        let grown = stage.agent().process.resident().unwrap().saturating_sub(before);
        assert!(grown < 32 << 20, "{grown}");
    });
}

#[test]
fn when_a_connection_is_lost_its_streams_are_reset_at_the_other_end() {
    in_setups(MESHED, 1, &["grpc"; 2], |stage| {
        for lost in [End::Client, End::Server] {
            let listener = stage.listen(0, lost as usize);
            let client = http2(stage.connect(lost as usize), End::Client);
            client.0.send(1, &request("POST", "", false));
            let server = http2(accept(&listener), End::Server);
            next(&server.1);
            server.0.send(1, &reply(200, "", false));
            next(&client.1);
            let (lost, other) =
                if lost == End::Client { (client, server) } else { (server, client) };
            lost.0.close();
            assert!(matches!(next(&other.1), Event::Reset(1..)));
        }
    });
}

#[test]
fn small_header_blocks_that_stand_for_large_ones_count_against_the_pods_limit() {
    const ENHANCE_YOUR_CALM: u32 = 0xb;
    in_setups([Setup::Client], 1, &["grpc"], |stage| {
        let listener = stage.listen(0, 0);
        let mut client = stage.connect(0);
        let (_wire, heard) = http2(client.try_clone().unwrap(), End::Client);
        client.set_read_timeout(Some(24 * PATIENCE)).unwrap();
        let mut stalled_server = accept(&listener);
        stalled_server.write_all(&encode(4, 0, 0, &[])).unwrap();
        let peak = || {
            let status =
                std::fs::read_to_string(format!("/proc/{}/status", stage.agent().process.0.id()))
                    .unwrap();
            status
                .split_once("VmHWM:")
                .unwrap()
                .1
                .split_whitespace()
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        let before = peak();
        // GET, http, `/`, and an authority that must be escaped. Then a 4,000-byte field that enters the table.
        let target = b"\x82\x86\x84\x01\x03x/y";
        let first = [&target[..], b"\x40\x01x\x7f\xa1\x1e", &[b'a'; 4000]].concat();
        let later = [&target[..], &[0xbe; 60]].concat();
        let blocks = std::iter::once(&first).chain(std::iter::repeat_n(&later, 4000));
        let frames = blocks.zip((1..).step_by(2)).flat_map(|(block, id)| encode(1, 5, id, block));
        client.write_all(&frames.collect::<Vec<_>>()).unwrap();
        // They stand for 960 MB.
        assert!(heard.iter().any(|(_, _, event)| event == Event::Reset(ENHANCE_YOUR_CALM)));
        let grown = peak() - before;
        assert!(grown < 700 << 10, "{grown} KiB");
    });
}

#[test]
fn trailers_that_a_client_does_not_read_count_against_its_pod_until_it_leaves() {
    in_setups([Setup::Client], 1, &["grpc"], |stage| {
        stage.client.limit_tcp_buffers().unwrap();
        let listener = stage.listen(0, 0);
        let mut client = stage.connect(0);
        let gets = (1..200).step_by(2).flat_map(|id| encode(1, 5, id, b"\x82\x86\x84\x01\x03app"));
        let preface =
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".iter().copied().chain(encode(4, 0, 0, &[]));
        client.write_all(&Vec::from_iter(preface.chain(gets))).unwrap();
        let (server, heard) = http2(accept(&listener), End::Server);
        let trailers = Event::Fields(format!("a {}\n", "b".repeat(1000)).repeat(100), true);
        for (_, id, _) in heard.iter().take(100) {
            server.send(id, &reply(200, "", false));
            server.send(id, &trailers);
        }
        let buffered = || metric(stage.agent(), &stage.cluster, "pod_buffered_bytes");
        eventually("they are counted", || buffered() > 9_000_000);
        drop(client);
        eventually("they are let go", || buffered() == 0);
    });
}

#[test]
fn an_upload_that_waits_for_its_connection_counts_against_its_pod_and_arrives_whole() {
    in_setups([Setup::Client], 1, &["grpc"], |stage| {
        let listener = stage.listen(0, 0);
        let (client, _answers) = http2(stage.connect(0), End::Client);
        let (_first, heard) = http2(accept(&listener), End::Server);
        // These fill the first connection, and the server's pod drops the SYN of the next.
        (1..200).step_by(2).for_each(|id| client.send(id, &request("POST", "", false)));
        (0..100).for_each(|_| drop(next(&heard)));
        let rule = "table inet held { chain input { type filter hook input priority 0; tcp flags syn drop; }; }";
        run(&stage.backends[0], "nft", &[rule]);
        client.send(201, &request("POST", "", false));
        client.send(201, &Event::Data(Text(vec![7; 60_000])));
        client.send(201, &Event::Done);
        let buffered = || metric(stage.agent(), &stage.cluster, "pod_buffered_bytes");
        eventually("it is counted", || buffered() > 60_000);

        run(&stage.backends[0], "nft", &["delete table inet held"]);
        let (_second, heard) = http2(accept(&listener), End::Server);
        let events = std::iter::repeat_with(|| next(&heard)).skip(1);
        let data = events
            .map_while(|event| if let Event::Data(Text(data)) = event { Some(data) } else { None });
        assert_eq!(data.flatten().collect::<Vec<_>>(), vec![7; 60_000]);
    });
}
