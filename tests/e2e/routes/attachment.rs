//! Which calls a route applies to.

use std::{io::ErrorKind, net::IpAddr};

use rhumb_sandbox::twin;

use super::rig::{
    ECHO, FRONT, PORTS, Rig, V1, V2, VERSIONS, Version, in_every_setup, object, route, to,
};
use crate::{
    mesh::previous_release,
    support::{accept, applied, carries, eventually, expect},
};

/// A rule that marks its responses, and sends to a Service in `default`.
fn marking(mark: &str, service: &str) -> String {
    format!(
        "{{backendRefs: [{{name: {service}, namespace: default, port: 80}}],
          filters: [{{type: ResponseHeaderModifier, responseHeaderModifier: {{set: [{{name: Mark, value: {mark}}}]}}}}]}}"
    )
}

#[test]
fn a_route_follows_the_address_dialled_and_never_the_host_or_a_pods_address() {
    in_every_setup(&[route("v2", &marking("routed", "v2"))], |rig, version| {
        let seen = |address: IpAddr, host: &str| {
            let reply =
                rig.client(version, (address, 80)).get_with("/", &[&format!("host: {host}")]);
            assert_eq!(reply.seen[0].host, host);
            format!("{} {}", reply.who(), reply.header("mark"))
        };
        assert_eq!(seen(V2.0.into(), "v1"), "v2 routed");
        assert_eq!(seen(twin(V2.0)[1], "v2"), "v2 routed");
        assert_eq!(seen(V1.0.into(), "v2"), "v1 ");
        assert_eq!(seen(rig.servers[1].addresses[0], "v2"), "v2 ");
    });
}

#[test]
fn a_shadowed_service_has_its_routes_at_its_alias() {
    let policy = "{apiVersion: rhumb.dev/v1alpha1, kind: OutboundPolicy, metadata: {name: p}, spec: {exclude: [{cidr: 10.0.3.0/24}]}}";
    let rig = Rig::start(false, &[route("front", &marking("routed", "v2")), policy.into()]);
    for version in VERSIONS {
        assert_eq!(rig.client(version, ([242, 0, 3, 4], 80)).get("/").who(), "v2");
    }
}

#[test]
fn a_route_takes_the_ports_that_it_names_or_else_every_http_port() {
    in_every_setup(&[], |rig, version| {
        for (parent, wanted) in [
            ("port: 80", ["v2", "v1", "v1"]),
            ("sectionName: admin", ["v1", "v2", "v1"]),
            ("port: 80, sectionName: admin", ["v1", "v1", "v1"]),
            ("namespace: default", ["v2", "v2", "v1"]),
        ] {
            let rules = format!("{{{}}}", to("v2"));
            rig.set_routes(&[object(
                "HTTPRoute",
                "name: r",
                &format!("name: ports, {parent}"),
                &rules,
            )]);
            assert_eq!(
                [80, 9000, 9001].map(|port| rig.client(version, (PORTS, port)).get("/").who()),
                wanted,
                "{parent}"
            );
        }
    });
}

#[test]
fn what_is_not_http_passes_a_routed_port_whichever_side_speaks_first() {
    let rig = Rig::start(false, &[route("ports", &format!("{{{}}}", to("v2")))]);
    let listener = rig.listen(0);
    for first in [&b"\x16\x03\x01\x02\x00"[..], b"GET key\r\n", b"ruok", b""] {
        let client = rig.local.connect((PORTS, 9002)).unwrap();
        std::io::Write::write_all(&mut &client, first).unwrap();
        let server = accept(&listener);
        expect(&server, first);
        carries(&server, &client, "220 ready\r\n");
        carries(&client, &server, "GET / HTTP/1.1\r\n\r\n");
    }
}

#[test]
fn a_consumers_routes_replace_the_producers_for_its_namespace_alone() {
    let consumer = |rules: &str| {
        object("HTTPRoute", "name: own, namespace: shop", "name: echo, namespace: default", rules)
    };
    in_every_setup(&[], |rig, version| {
        let marks = || {
            [&rig.local, &rig.remote]
                .map(|pod| rig.client_in(pod, version, ECHO).get("/").header("mark"))
        };
        rig.set_routes(&[consumer(&marking("consumer", "v1"))]);
        assert_eq!(marks(), ["", "consumer"]);
        rig.set_routes(&[route("echo", &marking("producer", "v2"))]);
        assert_eq!(marks(), ["producer", "producer"]);
        rig.set_routes(&[
            route("echo", &marking("producer", "v2")),
            consumer("{matches: [{path: {value: /own}}]}"),
        ]);
        assert_eq!(marks(), ["producer", ""]);
        assert_eq!(rig.client_in(&rig.remote, version, ECHO).get("/").status, 404);
    });
}

#[test]
fn a_parent_needs_no_endpoints_and_a_backends_own_routes_do_not_apply() {
    let routes = [route("front", &marking("first", "v1")), route("v1", &marking("second", "v2"))];
    in_every_setup(&routes, |rig, version| {
        let mut client = rig.client(version, FRONT);
        // Long enough for the agent to try the Service's own endpoints, in case a server speaks first.
        std::thread::sleep(std::time::Duration::from_millis(50));
        let reply = client.get("/");
        assert_eq!([reply.who(), reply.header("mark")], ["v1", "first"]);
    });
}

#[test]
fn open_connections_follow_routes_and_backends_as_they_come_and_go() {
    let mut rig = Rig::start(false, &[]);
    let refusal = |rig: &Rig| rig.local.connect(FRONT).err().map(|error| error.kind());
    assert_eq!(refusal(&rig), Some(ErrorKind::ConnectionRefused));
    let mut clients = VERSIONS.map(|version| rig.client(version, V1));
    for (routes, wanted) in
        [(vec![], "v1"), (vec![route("v1", &marking("a", "v2"))], "v2"), (vec![], "v1")]
    {
        rig.set_routes(&routes);
        assert_eq!(clients.each_mut().map(|client| client.get("/").who()), [wanted; 2]);
    }
    drop(clients);
    rig.set_routes(&[route("front", &marking("a", "late"))]);
    assert_eq!(rig.client(Version::Http1, FRONT).get("/").status, 500);
    rig.cluster.services.push(rhumb_sandbox::Service::new(
        "late",
        ([10, 0, 3, 8], 80),
        [&rig.servers[1]],
    ));
    applied(&rig.agent, &rig.cluster, || rig.cluster.publish().unwrap());
    assert_eq!(rig.client(Version::Http1, FRONT).get("/").who(), "v2");
    rig.set_routes(&[]);
    assert_eq!(refusal(&rig), Some(ErrorKind::ConnectionRefused));
}

#[test]
fn a_backend_that_has_been_called_is_followed_when_it_goes_or_moves() {
    // With a destination service, the agent is sent only the Service that has changed, and keeps its rules.
    let mut rig = Rig::start(true, &[route("front", &marking("a", "v2"))]);
    let answers = |rig: &Rig| VERSIONS.map(|version| rig.client(version, FRONT).get("/").who());
    assert_eq!(answers(&rig), ["v2"; 2]);
    // An open connection keeps the old Service's balancer alive.
    let mut held = rig.local.http(V2).unwrap();
    held.get("/").unwrap();
    rig.cluster.services.retain(|service| service.name != "v2");
    applied(&rig.agent, &rig.cluster, || rig.cluster.publish().unwrap());
    assert_eq!(answers(&rig), ["500"; 2]);
    let moved = rhumb_sandbox::Service::new("v2", ([10, 0, 3, 8], 80), [&rig.servers[0]]);
    rig.cluster.services.push(moved);
    applied(&rig.agent, &rig.cluster, || rig.cluster.publish().unwrap());
    assert_eq!(answers(&rig), ["v1"; 2]);
}

#[test]
fn a_grpc_route_comes_before_an_http_route_on_its_port() {
    let grpc = object("GRPCRoute", "name: g", "name: ports, port: 80", &marking("grpc", "v1"));
    in_every_setup(&[route("ports", &marking("http", "v2")), grpc], |rig, version| {
        assert_eq!(
            [80, 9000].map(|port| rig.client(version, (PORTS, port)).get("/a/b").header("mark")),
            ["grpc", "http"]
        );
    });
}

#[test]
fn a_bad_rule_or_route_affects_only_itself_and_is_logged() {
    let bad = "{matches: [{path: {type: RegularExpression, value: '/('}}]}";
    let routes = [
        route("echo", &format!("{bad}, {}", marking("good", "v2"))),
        route("v1", bad),
        object("HTTPRoute", "name: typo", "name: v2, port: eighty", "{}"),
    ];
    let rig = Rig::start(false, &routes);
    assert_eq!(
        [ECHO, V1, V2].map(|to| rig.client(Version::Http1, to).get("/").who()),
        ["v2", "v1", "v2"]
    );
    for wanted in [
        "routes.yaml: HTTPRoute default/echo: Dropped Rule(s): rules[0]: the regular expression",
        "HTTPRoute default/v1 is not accepted",
        "HTTPRoute default/typo is not attached: parentRefs[0]: port",
    ] {
        assert!(rig.agent.log().contains(wanted), "{}", rig.agent.log());
    }
}

#[test]
fn the_previous_releases_agent_ignores_routes_and_goes_on_following_services() {
    let mut rig = Rig::start_with(previous_release(), true, &[route("echo", &marking("a", "v2"))]);
    let replies = Vec::from_iter((0..50).map(|_| rig.client(Version::Http1, ECHO).get("/")));
    assert!(replies.iter().all(|reply| reply.status == 200 && reply.header("mark").is_empty()));
    rig.cluster.services[0].endpoints.truncate(1);
    applied(&rig.agent, &rig.cluster, || rig.cluster.publish().unwrap());
    assert!((0..20).all(|_| rig.client(Version::Http2, ECHO).get("/").who() == "v1"));
}

#[test]
fn with_no_agent_a_call_goes_to_the_services_own_endpoints_with_no_route() {
    let mut rig =
        Rig::start(false, &[route("v1", &marking("a", "v2")), route("front", &marking("a", "v2"))]);
    assert_eq!(rig.client(Version::Http1, V1).get("/").who(), "v2");
    rig.agent.process.kill().unwrap();
    eventually("kube-proxy has the calls", || rig.local.connect(FRONT).is_err());
    assert_eq!(rig.client(Version::Http1, V1).get("/").who(), "v1");
}
