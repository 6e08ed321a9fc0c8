//! Which rule takes a request, which backend gets it, and what the agent answers where there is none.

use std::collections::{BTreeMap, BTreeSet};

use super::rig::{
    Client, ECHO, FRONT, Reply, Rig, Version, in_every_setup, object, route, to, under,
};
use crate::support::{eventually, run};

/// Rules that each send one list of matches to a Service.
fn sending(rules: &[(&str, &str)]) -> String {
    Vec::from_iter(
        rules.iter().map(|(matches, service)| format!("{{matches: [{matches}], {}}}", to(service))),
    )
    .join(", ")
}

#[track_caller]
fn expect_each(mut client: Client<'_>, cases: &[(&str, &[&str], &str)]) {
    for (line, headers, wanted) in cases {
        assert_eq!(client.send(line, headers, b"").who(), *wanted, "{line} {headers:?}");
    }
}

fn tally(count: usize, mut send: impl FnMut() -> Reply) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    (0..count).for_each(|_| *counts.entry(send().who()).or_default() += 1);
    counts
}

#[track_caller]
fn expect_shares(counts: &BTreeMap<String, usize>, wanted: &[(&str, usize)]) {
    let is_near = |(who, count): &(&str, usize)| {
        counts.get(*who).is_some_and(|got| got.abs_diff(*count) <= 4)
    };
    assert!(counts.len() == wanted.len() && wanted.iter().all(is_near), "{counts:?}");
}

#[test]
fn with_no_route_every_endpoint_answers_and_with_one_rule_only_its_backend() {
    in_every_setup(&[route("front", &format!("{{name: only, {}}}", to("v1")))], |rig, version| {
        let (mut plain, mut routed) = (rig.client(version, ECHO), rig.client(version, FRONT));
        // An endpoint whose first reply happens to be slow gets few requests for a while.
        let mut answered = BTreeSet::new();
        eventually("both answer", || {
            answered.extend(tally(20, || plain.get("/")).into_keys());
            answered.len() > 1
        });
        assert_eq!(Vec::from_iter(answered), ["v1", "v2"]);
        expect_shares(&tally(20, || routed.get("/any")), &[("v1", 20)]);
    });
}

#[test]
fn paths_match_exactly_or_by_whole_segments_or_by_an_expression() {
    let rules = sending(&[
        ("{path: {value: /}}, {headers: [{name: Edition, value: old}]}", "v1"),
        (
            "{path: {type: PathPrefix, value: /new/}}, {headers: [{name: edition, value: new}]}",
            "v2",
        ),
        ("{path: {type: Exact, value: /new/kept}}", "v1"),
        ("{path: {type: RegularExpression, value: '/users/\\d+'}}", "copy"),
        ("{method: DELETE}", "copy"),
        ("{headers: [{name: Host, type: RegularExpression, value: '.*\\.test'}]}", "copy"),
    ]);
    in_every_setup(&[route("echo", &rules)], |rig, version| {
        expect_each(
            rig.client(version, ECHO),
            &[
                ("GET /", &[], "v1"),
                ("GET /any", &["edition: old"], "v1"),
                ("GET /", &["Edition: new"], "v2"),
                ("GET /", &["edition: NEW"], "v1"),
                ("GET /new", &[], "v2"),
                ("GET /new/", &[], "v2"),
                ("GET /new/a?b=c", &["edition: old"], "v2"),
                ("GET /newer", &[], "v1"),
                ("GET /a/new", &[], "v1"),
                ("GET /new/kept?a", &[], "v1"),
                ("GET /new/kept/", &[], "v2"),
                ("GET /users/17", &[], "copy"),
                ("GET /users/17/a", &[], "v1"),
                ("DELETE /a", &["edition: new"], "copy"),
                ("DELETE /new", &[], "v2"),
                ("GET /", &["host: shop.test"], "copy"),
            ],
        );
    });
}

#[test]
fn query_parameters_match_whole_values_and_rank_below_paths_and_headers() {
    let fruit = |name: &str| format!("queryParams: [{{name: fruit, value: {name}}}]");
    let (fig, plum, lime) = (fruit("fig"), fruit("plum"), fruit("'key lime'"));
    let rules = sending(&[
        (&format!("{{{fig}}}"), "v1"),
        (&format!("{{{plum}}}"), "v2"),
        (&format!("{{{fig}, headers: [{{name: ripe, value: very}}]}}"), "v2"),
        (
            &format!(
                "{{{lime}, path: {{value: /a}}}}, {{{lime}, path: {{value: /b}}, headers: [{{name: ripe, value: very}}]}}"
            ),
            "v1",
        ),
        ("{path: {value: /c}}", "v1"),
    ]);
    in_every_setup(&[route("echo", &rules)], |rig, version| {
        expect_each(
            rig.client(version, ECHO),
            &[
                ("GET /?fruit=fig", &[], "v1"),
                ("GET /?size=2&fruit=plum", &[], "v2"),
                ("GET /?fruit=plum&fruit=fig", &[], "v2"),
                ("GET /?fruit=fig", &["ripe: very"], "v2"),
                ("GET /a?fruit=key%20lime", &[], "v1"),
                ("GET /b?fruit=key+lime", &["ripe: very"], "v1"),
                ("GET /c?fruit=plum", &[], "v1"),
                ("GET /b?fruit=key+lime", &[], "404"),
                ("GET /?fruit=figplum", &[], "404"),
                ("GET /?Fruit=fig", &[], "404"),
                ("GET /", &[], "404"),
            ],
        );
    });
}

#[test]
fn backends_share_requests_by_weight_on_one_connection() {
    let split = "{backendRefs: [{name: v1, port: 80, weight: 70}, {name: v2, port: 80, weight: 30}, {name: copy, port: 80, weight: 0}]}";
    in_every_setup(
        &[route("echo", split), object("GRPCRoute", "name: g", "name: front", split)],
        |rig, version| {
            let mut client = rig.client(version, ECHO);
            expect_shares(&tally(200, || client.get("/")), &[("v1", 140), ("v2", 60)]);
            let mut client = rig.client(Version::Http2, FRONT);
            expect_shares(&tally(200, || client.call("/a.B/C", &[])), &[("v1", 140), ("v2", 60)]);
        },
    );
}

#[test]
fn a_grpc_route_matches_by_service_then_method_then_headers() {
    let rules = sending(&[
        ("{method: {service: shop.Cart}}", "v1"),
        ("{method: {service: shop.Cart, method: Add}}, {method: {method: Ping}}", "v2"),
        ("{method: {service: shop.Cart}, headers: [{name: beta, value: '1'}]}", "copy"),
        ("{method: {type: RegularExpression, service: 'x\\..*', method: '^Get.*$'}}", "copy"),
    ]);
    in_every_setup(&[object("GRPCRoute", "name: g", "name: echo", &rules)], |rig, version| {
        expect_each(
            rig.client(version, ECHO),
            &[
                ("POST /shop.Cart/List", &[], "v1"),
                ("POST /shop.Cart/Add", &["beta: 1"], "v2"),
                ("POST /shop.Cart/List", &["beta: 1"], "copy"),
                ("POST /shop.Cart/Ping", &[], "v1"),
                ("POST /other/Ping", &[], "v2"),
                ("POST /x.Y/GetAll", &[], "copy"),
                ("POST /shop.Carts/List", &[], "404"),
            ],
        );
    });
}

#[test]
fn the_agent_answers_where_no_backend_can_and_says_why() {
    let rules = [
        format!("{{{}, {}}}", under("/missing"), to("nowhere")),
        format!("{{{}, backendRefs: [{{name: v1, port: 81}}]}}", under("/port")),
        format!("{{{}, backendRefs: [{{name: v1, port: 80, kind: Bucket}}]}}", under("/kind")),
        format!("{{{}, backendRefs: [{{name: v1, port: 80, weight: 0}}]}}", under("/zero")),
        format!(
            "{{{}, filters: [{{type: ExtensionRef, extensionRef: {{group: a, kind: Guard, name: b}}}}], {}}}",
            under("/guarded"),
            to("v1")
        ),
        format!("{{{}, {}}}", under("/empty"), to("front")),
        format!("{{{}, backendRefs: [{{name: raw, port: 7000}}]}}", under("/closed")),
        format!(
            "{{{}, backendRefs: [{{name: v1, port: 80, weight: 2}}, {{name: nowhere, port: 80}}, {{name: front, port: 80}}]}}",
            under("/mixed")
        ),
    ];
    in_every_setup(&[route("echo", &rules.join(", "))], |rig, version| {
        let mut client = rig.client(version, ECHO);
        for (path, status, grpc_status, why) in [
            ("/other", 404, "12", "no rule of the routes for default/echo:80 matches"),
            (
                "/missing",
                500,
                "14",
                "HTTPRoute default/echo rules[0]: the backend default/nowhere does not exist",
            ),
            ("/port", 500, "14", "has no TCP port 81"),
            ("/kind", 500, "14", "is a Bucket, not a Service"),
            ("/zero", 500, "14", "every backend has a weight of 0"),
            ("/guarded", 500, "14", "no filter of the kind \"Guard\""),
            ("/empty", 503, "14", "default/front:80 has no ready endpoint"),
            ("/closed", 503, "14", "default/raw:7000: cannot connect to"),
        ] {
            let (reply, head) = (client.get(path), client.send(&format!("HEAD {path}"), &[], b""));
            assert!(
                reply.status == status && reply.body.as_ref().unwrap().contains(why),
                "{reply:?}"
            );
            assert!(head.status == status && head.header("rhumb-error").contains(why), "{head:?}");
            let call = rig.client(Version::Http2, ECHO).call(path, &[]);
            assert!(
                call.header("grpc-status") == grpc_status
                    && call.header("grpc-message").contains(why),
                "{call:?}"
            );
        }
        expect_shares(
            &tally(100, || client.get("/mixed")),
            &[("500", 25), ("503", 25), ("v1", 50)],
        );
        assert!(rig.metric(r#"default/echo",port="80",family="ipv4",reason="no_match""#) >= 3);
    });
}

#[test]
fn a_real_grpc_client_reads_the_agents_statuses_and_their_reasons() {
    let rules = "{matches: [{method: {method: Gone}}], backendRefs: [{name: nowhere, port: 80}]},
        {matches: [{method: {method: Slow}}]}";
    let rig = Rig::start(
        false,
        &[object(
            "GRPCRoute",
            "name: g, annotations: {timeout.linkerd.io/request: 200ms}",
            "name: echo",
            rules,
        )],
    );
    let script = "
import grpc
channel = grpc.insecure_channel('10.0.3.1:80')
for name in 'Other', 'Gone', 'Slow':
    try:
        channel.unary_unary('/a.B/' + name)(b'', metadata=[('script', 'hang')])
    except grpc.RpcError as error:
        print(error.code().name, error.details())";
    let wanted =
        "UNIMPLEMENTED rhumb: no rule of the routes for default/echo:80 matches the request
UNAVAILABLE rhumb: GRPCRoute default/g rules[0]: the backend default/nowhere does not exist
DEADLINE_EXCEEDED rhumb: GRPCRoute default/g rules[1]: the request timeout of 200ms ran out\n";
    assert_eq!(run(&rig.local, "/usr/bin/python3", &["-c", script]), wanted);
}
