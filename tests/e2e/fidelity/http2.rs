//! HTTP/2, stream by stream: RFC 9113.

use super::{
    compare,
    frames::{
        DATA,
        Event::{self, *},
        PADDED, PRIORITY,
        Step::{self, *},
        play,
    },
    script::{
        End::{self, Client, Server},
        Text,
    },
};

const NO_ERROR: u32 = 0;
const INTERNAL_ERROR: u32 = 2;
pub const CANCEL: u32 = 8;
const CONNECT_ERROR: u32 = 10;
const ENHANCE_YOUR_CALM: u32 = 11;
const HTTP_1_1_REQUIRED: u32 = 13;

const GRPC: &str = "content-type application/grpc\n";

type Case = (&'static str, Vec<Vec<Step>>);

pub fn request(method: &str, fields: &str, ends: bool) -> Event {
    Fields(format!(":method {method}\n:scheme http\n:authority app\n:path /\n{fields}"), ends)
}

pub fn reply(status: u16, fields: &str, ends: bool) -> Event {
    Fields(format!(":status {status}\n{fields}"), ends)
}

fn data(bytes: impl AsRef<[u8]>) -> Event {
    Data(Text(bytes.as_ref().into()))
}

/// One end sends an event on a stream, and the other waits for one.
fn pass(from: End, stream: usize, event: Event) -> Vec<Step> {
    let bytes = if let Data(Text(bytes)) = &event { bytes.len() } else { 0 };
    let to = if from == Client { Server } else { Client };
    vec![Send(from, stream, event), Take(to, stream, bytes)]
}

fn up(event: Event) -> Vec<Step> {
    pass(Client, 0, event)
}

fn down(event: Event) -> Vec<Step> {
    pass(Server, 0, event)
}

/// The same steps, while an earlier request waits for its reply. The agent then gathers the client's frames.
fn beside_a_waiting_request(steps: &[Step]) -> Vec<Step> {
    let mut steps = steps.to_vec();
    for Send(_, n, _) | Take(_, n, _) | Frame(_, n, ..) | GoAway(n, _) in &mut steps {
        *n += 1;
    }
    [up(request("GET", "", true)), steps, down(reply(204, "", true))].concat()
}

/// Plays each case, and then a request that shows that the connection is still good.
#[track_caller]
fn check(cases: Vec<Case>) {
    let cases = cases.into_iter().flat_map(|(name, steps)| {
        let mut script = steps.concat();
        let opened = |step: &Step| if let Send(_, n, _) = step { n + 1 } else { 0 };
        let next = script.iter().map(opened).max().unwrap();
        script.extend(pass(Client, next, request("DELETE", "", true)));
        script.extend(pass(Server, next, reply(202, "", true)));
        let beside = beside_a_waiting_request(&script);
        [(name, script), (&*format!("{name}, beside a waiting request").leak(), beside)]
    });
    compare(&cases.collect::<Vec<_>>(), &["main", "grpc"], play);
}

#[test]
fn fields_and_bodies_pass_as_with_no_mesh() {
    let (get, post) = (|| up(request("GET", "", true)), || up(request("POST", "", false)));
    let ok = || down(reply(200, "", true));
    let asks = |name, head: &str| (name, vec![up(Fields(head.into(), true)), ok()]);
    let both = |name, fields: &str| {
        (name, vec![up(request("GET", fields, true)), down(reply(200, fields, true))])
    };
    let trailer = |text: &str| Fields(text.into(), true);
    let large = format!("a {}\n", "b".repeat(64 << 10));
    check(vec![
        both("repeated, empty and odd fields", "cookie b\nx é\ncookie a\ny \nx \"\t\"\n"),
        both("a 64 KiB field", &large),
        both("200 fields", &(0..200).map(|n| format!("f{n} v\n")).collect::<String>()),
        asks("OPTIONS *", ":method OPTIONS\n:scheme http\n:authority app\n:path *"),
        asks(
            "an odd path",
            ":method m-Search\n:scheme http\n:authority App:80\n:path //a/../%7e{|}?",
        ),
        asks("a list as the authority", ":method GET\n:scheme http\n:authority a:1,b:2\n:path /"),
        asks("an escape in the authority", ":method GET\n:scheme http\n:authority a%3A1\n:path /"),
        asks("a path as the authority", ":method GET\n:scheme http\n:authority x/y\n:path /"),
        asks(
            "a query that is no URI",
            ":method GET\n:scheme http\n:authority app\n:path /a b<`?q=\"<>#f",
        ),
        asks("https and no authority", ":method GET\n:scheme https\n:path /\nhost app"),
        asks(
            "control characters",
            ":method GET\n:scheme http\n:authority a,b:1:2\n:path /\nx a\x01\x7f\nuser-agent \x02",
        ),
        asks(
            "the field that carries those",
            ":method GET\n:scheme http\n:authority app\n:path /\nrhumb-escaped 0401",
        ),
        asks(
            "a long path that is no URI",
            &format!(":method GET\n:scheme http\n:authority app\n:path /{}", "<".repeat(40_000)),
        ),
        asks("a path in UTF-8", ":method GET\n:scheme http\n:authority app\n:path /é?é"),
        asks("the scheme https", ":method GET\n:scheme https\n:authority [fd00::1]:1\n:path /"),
        asks("a host and no authority", ":method GET\n:scheme http\n:path /\nhost app"),
        asks("a host that differs", ":method GET\n:scheme http\n:authority app\n:path /\nhost b"),
        ("a POST with no body", vec![up(request("POST", "", true)), ok()]),
        ("a POST whose body is empty", vec![post(), up(Done), ok()]),
        ("a GET with a body", vec![up(request("GET", "", false)), up(data("a")), up(Done), ok()]),
        (
            "declared lengths",
            vec![
                up(request("PUT", "content-length 1", false)),
                up(data("a")),
                up(Done),
                down(reply(200, "content-length 60000", false)),
                down(data([7; 60_000])),
                down(Done),
            ],
        ),
        ("HEAD", vec![up(request("HEAD", "", true)), down(reply(200, "content-length 9", true))]),
        (
            "HEAD, ended by an empty frame",
            vec![
                up(request("HEAD", "", true)),
                down(reply(200, "content-length 9", false)),
                down(Done),
            ],
        ),
        (
            "more tiny frames at once than the agent queues",
            vec![
                post(),
                (0..600).map(|n| Send(Client, 0, data([n as u8]))).collect(),
                vec![Take(Server, 0, 600)],
                up(Done),
                ok(),
            ],
        ),
        ("204", vec![get(), down(reply(204, "", true))]),
        ("304", vec![get(), down(reply(304, "content-length 9", true))]),
        ("an odd status", vec![get(), down(reply(999, "", true))]),
        (
            "trailers both ways",
            vec![
                post(),
                up(data("a")),
                up(trailer("sum 1")),
                down(reply(200, "", false)),
                down(trailer(&large)),
            ],
        ),
        (
            "trailers after a declared length",
            vec![
                get(),
                down(reply(200, "content-length 1", false)),
                down(data("a")),
                down(trailer("sum 1")),
            ],
        ),
        (
            "a gRPC status and nothing else",
            vec![
                up(request("POST", &format!("{GRPC}te trailers\ngrpc-timeout 1S"), true)),
                down(reply(200, &format!("{GRPC}grpc-status 14\ngrpc-message mine"), true)),
            ],
        ),
        (
            "padding, priorities and unknown frames",
            vec![
                post(),
                vec![
                    Frame(Client, 0, PRIORITY, 0, vec![0, 0, 0, 0, 9]),
                    Frame(Client, 0, 0x42, 0, vec![1]),
                ],
                vec![Frame(Client, 0, DATA, PADDED, vec![2, b'a', 0, 0]), Take(Server, 0, 1)],
                up(Done),
                vec![Frame(Server, 0, 0x42, 0, vec![1])],
                ok(),
            ],
        ),
        (
            "replies out of order",
            vec![
                get(),
                pass(Client, 1, request("GET", "", true)),
                pass(Server, 1, reply(201, "", true)),
                ok(),
            ],
        ),
        ("an upload that outlasts its reply", vec![post(), ok(), up(data("a")), up(Done)]),
    ]);
}

#[test]
fn resets_and_goaway_pass_as_with_no_mesh() {
    let (get, post) = (|| up(request("GET", "", true)), || up(request("POST", GRPC, false)));
    let begun = || down(reply(200, GRPC, false));
    let mut cases = vec![
        ("a client cancels its wait", vec![get(), up(Reset(CANCEL))]),
        ("a client cancels its upload", vec![post(), up(data("a")), up(Reset(CANCEL))]),
        ("a client cancels its download", vec![get(), begun(), down(data("a")), up(Reset(CANCEL))]),
        ("a client cancels a call both ways", vec![post(), begun(), up(Reset(CANCEL))]),
        (
            "an early reply that stops the upload",
            vec![
                post(),
                down(reply(413, "", false)),
                down(data("no")),
                down(Done),
                down(Reset(NO_ERROR)),
            ],
        ),
        (
            "an early reply and its reset together",
            vec![
                post(),
                [reply(413, "", false), data("no"), Done, Reset(NO_ERROR)]
                    .map(|event| Send(Server, 0, event))
                    .into(),
                vec![Take(Client, 0, 2); 4],
            ],
        ),
        (
            "a reset leaves the other streams alone",
            vec![
                get(),
                pass(Client, 1, request("GET", "", true)),
                down(Reset(INTERNAL_ERROR)),
                pass(Server, 1, reply(200, "", true)),
            ],
        ),
        (
            "GOAWAY lets a stream finish",
            vec![post(), vec![GoAway(0, NO_ERROR)], up(data("a")), up(Done), begun(), down(Done)],
        ),
    ];
    for (name, code) in [
        ("INTERNAL_ERROR", INTERNAL_ERROR),
        ("CANCEL", CANCEL),
        ("ENHANCE_YOUR_CALM", ENHANCE_YOUR_CALM),
        ("HTTP_1_1_REQUIRED", HTTP_1_1_REQUIRED),
        ("an unknown code", 0x4242),
    ] {
        let [unanswered, answered] =
            ["in place of a reply", "in a reply"].map(|when| &*format!("{name} {when}").leak());
        cases.push((unanswered, vec![post(), down(Reset(code))]));
        cases.push((answered, vec![get(), begun(), down(data("a")), down(Reset(code))]));
    }
    check(cases);
}

#[test]
fn a_stream_that_is_cut_never_looks_complete() {
    let (get, post) = (|| up(request("GET", "", true)), || up(request("POST", "", false)));
    check(vec![
        (
            "a reply",
            vec![get(), down(reply(200, "", false)), down(data("a")), down(Reset(NO_ERROR))],
        ),
        ("an upload", vec![post(), up(data("a")), up(Reset(NO_ERROR))]),
        ("an upload, after its reply", vec![post(), down(reply(200, "", true)), up(Reset(CANCEL))]),
        ("an upload, in its reply", vec![post(), down(reply(200, "", false)), up(Reset(NO_ERROR))]),
    ]);
}

#[test]
fn interim_replies_pass_as_with_no_mesh() {
    let ok = || down(reply(200, "", true));
    let hints = || down(reply(103, "link </a>", false));
    let expects = up(request("PUT", "expect 100-continue", false));
    check(vec![
        ("100", vec![expects, down(reply(100, "", false)), up(data("a")), up(Done), ok()]),
        ("103", vec![up(request("GET", "", true)), hints(), hints(), ok()]),
    ]);
}

fn connect() -> Vec<Step> {
    up(Fields(":method CONNECT\n:authority db:5432".into(), false))
}

fn tunnel() -> Vec<Step> {
    [connect(), down(reply(200, "", false)), up(data("a")), down(data("b"))].concat()
}

#[test]
fn tunnels_pass_as_with_no_mesh() {
    check(vec![
        ("ended by the client", vec![tunnel(), up(Done), down(data("c")), down(Done)]),
        ("ended by the server", vec![tunnel(), down(Done), up(data("c")), up(Done)]),
        ("refused", vec![connect(), down(reply(403, "", true))]),
    ]);
}

#[test]
fn a_tunnel_that_is_reset_never_looks_complete() {
    check(vec![
        ("by the client", vec![tunnel(), up(Reset(CANCEL))]),
        ("by the server", vec![tunnel(), down(Reset(CONNECT_ERROR))]),
    ]);
}
