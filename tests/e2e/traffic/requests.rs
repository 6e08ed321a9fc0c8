//! How each request ends, in the metrics and in `tap --requests`.

use serde_json::Value;

use super::lines;
use crate::{
    operator::Operator,
    routes::rig::{ECHO, Rig, V1, Version, in_every_setup, route, to, under},
    support::becomes,
};

fn routes() -> [String; 1] {
    let rule = |name: &str, more: &str| {
        format!("{{name: {name}, {}, {}, {more}}}", under(&format!("/{name}")), to("v1"))
    };
    let rules = [
        rule("slow", "timeouts: {request: 100ms}"),
        rule("again", "retry: {codes: [503], attempts: 2}"),
        rule("plain", ""),
    ];
    [route("echo", &rules.join(", "))]
}

/// The requests that a tap has printed as JSON.
fn tapped(printed: &str, pointers: &[&str]) -> Vec<String> {
    let events = printed.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines(&events.collect(), pointers)
}

#[test]
fn a_request_counts_once_by_its_route_and_by_what_its_client_got() {
    in_every_setup(&routes(), |rig, version| {
        let ends = [
            (
                "/slow",
                "hang",
                r#"route="default/echo:slow",status="504",grpc_status="",error="timeout",result="failure""#,
            ),
            (
                "/again",
                "503,200",
                r#"route="default/echo:again",status="200",grpc_status="",error="",result="success""#,
            ),
            (
                "/plain",
                "404",
                r#"route="default/echo:plain",status="404",grpc_status="",error="",result="success""#,
            ),
            (
                "/plain",
                "500",
                r#"route="default/echo:plain",status="500",grpc_status="",error="",result="failure""#,
            ),
            ("/plain", "drop", r#"error="reset",result="failure""#),
            (
                "/other",
                "200",
                r#"route="",status="404",grpc_status="",error="no_route",result="failure""#,
            ),
        ];
        let count =
            || (ends.map(|(.., series)| rig.metric(series)), rig.metric("rhumb_responses_total"));
        let (each, all) = count();
        for (path, script, _) in ends {
            rig.client(version, ECHO).get_with(path, &[&format!("script: {script}")]);
        }
        becomes(count, (each.map(|before| before + 1), all + 6));
    });
}

#[test]
fn a_grpc_call_counts_by_its_own_status() {
    let rig = Rig::start(true, &[]);
    let mut client = rig.client(Version::Http2, V1);
    for script in ["200", "grpc-14", "grpc-14", "grpc-5"] {
        client.call("/shop.Cart/Add", &[&format!("script: {script}")]);
    }
    let series = [(0, "success"), (14, "failure"), (5, "success")].map(|(code, result)| {
        format!(r#"status="200",grpc_status="{code}",error="",result="{result}""#)
    });
    becomes(|| series.each_ref().map(|series| rig.metric(series)), [1, 2, 1]);
    let said = Operator(&rig.cluster, &rig.agent).words(&["stat"]);
    assert!(
        said.ends_with("route POST /shop.Cart/Add pod default/v1 with gRPC UNAVAILABLE"),
        "{said}"
    );
}

#[test]
fn tap_shows_each_request_and_no_header_or_query_unless_asked() {
    in_every_setup(&routes(), |rig, version| {
        let operator = Operator(&rig.cluster, &rig.agent);
        let tap = |args: &[&str]| operator.tap(&[&["--requests"], args].concat());
        let json = |args: &[&str]| tap(&[args, &["-o", "json"]].concat());
        let (text, all) = (tap(&[]), json(&[]));
        let asked = json(&["--show-query", "--show-header=X-Request-Id", "--route=echo:again"]);
        let filtered = [
            (json(&["--errors"]), "/slow"),
            (json(&["--status=5xx"]), "/slow"),
            (json(&["--method=post"]), "/plain"),
            (json(&["--path=/ag"]), "/again"),
            (json(&["--from=shop/remote"]), "/plain"),
        ];
        let secrets = ["authorization: swordfish", "x-request-id: r1", "script: 503,200"];
        rig.client(version, ECHO).get_with("/again?card=4111", &secrets);
        rig.client(version, ECHO).get_with("/slow", &["script: hang"]);
        rig.client_in(&rig.remote, version, ECHO).send("POST /plain", &[], b"x");

        becomes(
            || {
                tapped(
                    &all.1(),
                    &["/path", "/method", "/from", "/route", "/pod", "/status", "/retries"],
                )
            },
            [
                "/again GET default/local default/echo:again default/v1 200 1",
                "/plain POST shop/remote default/echo:plain default/v1 200 0",
                "/slow GET default/local default/echo:slow default/v1 504 0",
            ],
        );
        becomes(
            || tapped(&asked.1(), &["/query", "/headers"]),
            [r#"card=4111 {"x-request-id":"r1"}"#],
        );
        filtered.iter().for_each(|(tap, path)| becomes(|| tapped(&tap.1(), &["/path"]), [*path]));
        becomes(|| ["/again", "/slow", "/plain"].map(|path| text.1().contains(path)), [true; 3]);
        for printed in [text.1(), all.1()] {
            assert!(
                ["card", "swordfish", "request-id"].iter().all(|secret| !printed.contains(secret)),
                "{printed}"
            );
        }
    });
}
