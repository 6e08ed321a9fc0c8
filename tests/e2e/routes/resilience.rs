//! Timeouts and retries.

use std::{io::Write, net::Shutdown, time::Duration};

use super::{
    echo::header,
    rig::{
        ECHO, FRONT, PORTS, RAW, Reply, Rig, VERSIONS, Version, in_every_setup, object, route, to,
        under,
    },
};
use crate::support::{accept, carries, eventually, expect, read_head};

/// The status, and how many attempts the servers saw.
fn outcome(reply: Reply) -> (u16, usize) {
    (reply.status, reply.seen.len())
}

#[test]
fn a_timeout_gets_a_504_before_the_head_and_cuts_the_body_after_it() {
    let rules = [
        format!("{{{}, timeouts: {{request: 400ms}}}}", under("/request")),
        format!("{{{}, timeouts: {{request: 1h, backendRequest: 400ms}}}}", under("/backend")),
        format!("{{{}, timeouts: {{request: 0s}}}}", under("/none")),
    ];
    in_every_setup(&[route("echo", &rules.join(", "))], |rig, version| {
        for (path, why) in [
            ("/request", "the request timeout of 400ms"),
            ("/backend", "the backend request timeout of 400ms"),
        ] {
            let mut client = rig.client(version, ECHO);
            let reply = client.get_with(path, &["script: hang"]);
            assert!(reply.status == 504 && reply.body.as_ref().unwrap().contains(why), "{reply:?}");
            assert_eq!(client.get("/none").status, 200, "the connection goes on");
            let reply = client.get_with(path, &["script: stall"]);
            assert_eq!((reply.status, reply.body), (200, None));
        }
        assert_eq!(
            rig.client(version, ECHO).get_with("/none", &["script: drip"]).body.unwrap().len(),
            50
        );
    });
}

#[test]
fn a_request_has_its_own_timeout_and_not_that_of_the_one_before() {
    let rules = [("/short", "300ms"), ("/long", "1h")]
        .map(|(path, limit)| format!("{{{}, timeouts: {{request: {limit}}}}}", under(path)));
    let rig = Rig::start(false, &[route("echo", &rules.join(", "))]);
    for version in VERSIONS {
        let mut client = rig.client(version, ECHO);
        eventually("a call ends in time", || client.get("/short").status == 200);
        assert_eq!(client.get_with("/long", &["script: drip"]).body.unwrap().len(), 50);
        assert_eq!(client.get_with("/short", &["script: hang"]).status, 504);
    }
}

#[test]
fn a_listed_status_is_retried_with_its_body_on_another_endpoint_after_the_back_off() {
    let rules =
        format!("{{retry: {{codes: [503, 429], attempts: 2, backoff: 60ms}}, {}}}", to("echo"));
    in_every_setup(&[route("front", &rules)], |rig, version| {
        let mut client = rig.client(version, FRONT);
        let body = vec![b'x'; 30_000];
        let reply = client.send("POST /", &["script: 503,429,200"], &body);
        assert_eq!((reply.status, reply.seen.len()), (200, 3));
        for pair in reply.seen.windows(2) {
            assert!(pair[0].pod != pair[1].pod && pair[1].body == body);
            assert!(pair[1].at - pair[0].at >= Duration::from_millis(60));
        }
        let reply = client.get_with("/", &["script: 503"]);
        assert_eq!(
            reply.seen[0].peer, reply.seen[2].peer,
            "a retry keeps the connection for later"
        );
        assert_eq!(outcome(reply), (503, 3));
        assert_eq!(outcome(client.get_with("/", &["script: 500,200"])), (500, 1));
        assert_eq!(outcome(client.send("POST /", &["script: drop,200"], b"a")), (200, 2));
        let large = client.send("POST /", &["script: 503,200"], &vec![b'x'; 1 << 20]);
        assert_eq!(
            (large.seen[0].body.len(), outcome(large)),
            (1 << 20, (503, 1)),
            "it is past the replay buffer"
        );
        assert_eq!(outcome(client.get_with("/", &["script: drop"])), (0, 3));
    });
}

#[test]
fn an_attempt_that_times_out_is_retried_within_the_requests_timeout() {
    let rules = [
        format!(
            "{{{}, timeouts: {{backendRequest: 400ms}}, retry: {{attempts: 1}}}}",
            under("/each")
        ),
        format!(
            "{{{}, timeouts: {{request: 400ms}}, retry: {{codes: [503], attempts: 9, backoff: 1h}}}}",
            under("/all")
        ),
    ];
    let rig = Rig::start(false, &[route("echo", &rules.join(", "))]);
    for version in VERSIONS {
        let mut client = rig.client(version, ECHO);
        assert_eq!(outcome(client.send("POST /each", &["script: hang,200"], b"a")), (200, 2));
        assert_eq!(outcome(client.get_with("/each", &["script: hang"])), (504, 2));
        assert_eq!(outcome(client.get_with("/all", &["script: 503"])), (504, 1));
    }
}

#[test]
fn retries_stop_when_the_budget_is_spent() {
    let rig = Rig::start(
        false,
        &[route("echo", "{retry: {codes: [503], attempts: 1000000, backoff: 0s}}")],
    );
    let reply = rig.client(Version::Http1, ECHO).get_with("/", &["script: 503"]);
    assert!(
        reply.status == 503 && (500..20_000).contains(&reply.seen.len()),
        "{}",
        reply.seen.len()
    );
    assert_eq!(rig.metric(r#"limit="retries""#), 1);
}

#[test]
fn a_services_annotations_work_in_each_spelling_and_a_routes_own_replace_them() {
    let rig = Rig::start(true, &[]);
    let attempts = |script: &str| {
        VERSIONS.map(|version| {
            outcome(rig.client(version, (PORTS, 80)).get_with("/", &[&format!("script: {script}")]))
        })
    };
    assert_eq!(attempts("502,200"), [(502, 1); 2]);
    for (retry, timeout) in [
        ("retry.linkerd.io/", "timeout.linkerd.io/"),
        ("rhumb.dev/retry-", "rhumb.dev/timeout-"),
        ("retry.rhumb.dev/", "timeout.rhumb.dev/"),
    ] {
        rig.annotate(&format!(
            "{retry}http: 'gateway-error, 409', {retry}limit: '2', {timeout}response: 400ms"
        ));
        assert_eq!(attempts("502,409,504,200"), [(504, 3); 2]);
        assert_eq!(
            attempts("hang,200"),
            [(504, 1); 2],
            "as in Linkerd, these timeouts are not retried"
        );
    }
    rig.set_routes(&[route("ports", "{}")]);
    assert_eq!(attempts("502,200"), [(200, 2); 2]);
    let annotations =
        "name: r, annotations: {retry.linkerd.io/timeout: 400ms, timeout.linkerd.io/request: 1h}";
    rig.set_routes(&[object(
        "HTTPRoute",
        annotations,
        "name: ports",
        "{timeouts: {request: 1ms}}",
    )]);
    assert_eq!(attempts("502,200"), [(502, 1); 2]);
    assert_eq!(attempts("hang,200"), [(200, 2); 2]);
}

#[test]
fn an_idle_timeout_spares_a_response_that_keeps_coming() {
    let rig = Rig::start(false, &[]);
    rig.annotate("timeout.linkerd.io/idle: 400ms");
    for version in VERSIONS {
        let send = |script| rig.client(version, (PORTS, 80)).get_with("/", &[script]);
        assert_eq!(send("script: drip").body.map(|body| body.len()), Some(50));
        assert_eq!(send("script: stall").body, None);
        assert!(send("script: hang").body.unwrap().contains("the idle timeout of 400ms"));
    }
}

#[test]
fn grpc_calls_are_retried_by_status_and_end_at_the_clients_own_timeout() {
    let metadata = "name: g, annotations: {retry.linkerd.io/grpc: 'unavailable,internal', retry.linkerd.io/limit: 2}";
    let rig = Rig::start(false, &[object("GRPCRoute", metadata, "name: echo", "{}")]);
    let mut client = rig.client(Version::Http2, ECHO);
    let mut call = |headers: &[&str]| {
        let reply = client.call("/a.B/C", headers);
        (reply.header("grpc-status"), reply.seen)
    };
    let (status, seen) = call(&["script: grpc-14,grpc-13,200", "grpc-timeout: 60S"]);
    let timeouts = Vec::from_iter(seen.iter().map(|seen| header(&seen.headers, "grpc-timeout")));
    assert_eq!((&*status, &*timeouts[0], seen[2].body.len()), ("0", "60S", 5));
    let left: u32 = timeouts[2].strip_suffix('u').unwrap().parse().unwrap();
    assert!((30_000_000..59_950_000).contains(&left), "a retry is told what is left: {timeouts:?}");
    assert_eq!(call(&["script: grpc-5,200"]).0, "5");
    for script in ["script: hang", "script: stall"] {
        assert_eq!(call(&[script, "grpc-timeout: 400m"]).0, "4", "{script}");
    }
    for odd in ["grpc-timeout: 99999999H", "grpc-timeout: soon", "grpc-timeout: m"] {
        assert_eq!(call(&[odd]).0, "0", "{odd}");
    }
}

#[test]
fn a_request_is_not_retried_once_its_client_has_left() {
    let rig =
        Rig::start(false, &[route("raw", "{retry: {codes: [503], attempts: 3, backoff: 300ms}}")]);
    let listener = rig.listen(0);
    let post = "POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\na";
    for leaves_in_back_off in [false, true] {
        let (mut client, retries) =
            (rig.local.connect(RAW).unwrap(), rig.metric("rhumb_retries_total"));
        client.write_all(post.as_bytes()).unwrap();
        let mut server = accept(&listener);
        expect(&server, post);
        if leaves_in_back_off {
            server
                .write_all(b"HTTP/1.1 503 Busy\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
                .unwrap();
            eventually("a retry is planned", || rig.metric("rhumb_retries_total") > retries);
        }
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_head(&server), None);
        drop(server);
        assert_eq!(read_head(&client), None);
        listener.set_nonblocking(true).unwrap();
        assert!(
            listener.incoming().map_while(Result::ok).all(|unused| read_head(&unused).is_none())
        );
        listener.set_nonblocking(false).unwrap();
    }
}

#[test]
fn a_retry_timeout_spares_an_attempt_that_no_other_could_follow() {
    let annotations = "name: r, annotations: {retry.linkerd.io/timeout: 10ms}";
    let rig = Rig::start(false, &[object("HTTPRoute", annotations, "name: echo", "{}")]);
    for version in VERSIONS {
        let reply =
            rig.client(version, ECHO).send("POST /", &["script: late"], &vec![b'x'; 200_000]);
        assert_eq!(reply.status, 200, "{reply:?}");
    }
}

#[test]
fn a_client_is_told_only_once_to_go_on_with_its_body() {
    let rig = Rig::start(false, &[route("raw", "{retry: {codes: [503]}}")]);
    let (listener, mut client) = (rig.listen(0), rig.local.connect(RAW).unwrap());
    let head = "PUT / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n";
    let go_on = "HTTP/1.1 100 Continue\r\n\r\n";
    client.write_all(head.as_bytes()).unwrap();
    let mut server = accept(&listener);
    expect(&server, head);
    carries(&server, &client, go_on);
    carries(&client, &server, "a");
    server.write_all(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n").unwrap();
    expect(&server, format!("{head}a"));
    server.write_all(go_on.as_bytes()).unwrap();
    carries(&server, &client, "HTTP/1.1 204 Done\r\n\r\n");
}
