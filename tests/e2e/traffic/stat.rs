//! `stat`, and the series behind it.

use std::{io::Write, time::Duration};

use rhumb_sandbox::Shop;

use super::{lines, shop};
use crate::{
    mesh::{Layout, Mesh},
    operator::Operator,
    support::{becomes, carries, eventually, metric},
};

const HTTP: [&str; 3] = ["/name", "/http/calls", "/http/failures"];

#[test]
fn one_command_names_the_failing_caller_route_and_pod() {
    let (shop, agent, _pool) = shop();
    let operator = Operator(&shop.cluster, &agent);
    (0..5).for_each(|round| shop.call_everything(round < 3).unwrap());
    let rows = |args: &[&str]| lines(&operator.json(&[&["stat"], args].concat())["rows"], &HTTP);
    let failing = &shop.front[1].0.name;

    becomes(|| rows(&["--from=deploy/traefik"]), ["shop/deploy/front 40 3"]);
    let said = operator.words(&["stat"]);
    let wanted = format!(
        "3 of 5 failed from ingress/deploy/traefik to shop/deploy/front:8000, Service shop/front \
        route GET /checkout pod {failing} with 503"
    );
    assert!(said.ends_with(&wanted), "{said}");
    assert_eq!(
        rows(&["route", "--to=svc/front"]),
        ["GET / 10 0", "GET /checkout 10 3", "GET /products/* 20 0"]
    );
    assert_eq!(
        rows(&["pod", "--to=deploy/front", "-n", "shop"]),
        [format!("{} 20 0", shop.front[0].0.name), format!("{failing} 20 3")]
    );
    assert_eq!(rows(&["service", "--from=shop/deploy/front"]), ["shop/api 20 0"]);
    assert_eq!(rows(&["caller", "--to", failing]), ["ingress/deploy/traefik 20 3"]);
    assert_eq!(rows(&["--from=deploy/nobody"]), [""; 0]);
    assert_eq!(operator.ask(&["stat", "--from=deploy/a/b/c"]).0, 2);

    // Each checkout takes its server 12 ms.
    let routes = operator.json(&["stat", "route", "--to=svc/front"]);
    let checkout =
        routes["rows"].as_array().unwrap().iter().find(|row| row["name"] == "GET /checkout");
    let percentiles = ["p50Seconds", "p95Seconds", "p99Seconds"]
        .map(|key| checkout.unwrap()["http"][key].as_f64().unwrap());
    assert!(percentiles[0] > 0.01 && percentiles.is_sorted(), "{percentiles:?}");

    for args in
        [&["stat"][..], &["stat", "route"], &["stat", "pod"], &["edges"], &["top", "--once"]]
    {
        let text = operator.ask(args).1;
        assert!(
            text.lines().all(|line| line.chars().count() <= 80) && !text.contains("4111"),
            "{text}"
        );
    }
}

#[test]
fn series_name_workloads_and_never_a_pod_or_a_path() {
    let (shop, agent, _pool) = shop();
    (0..2).for_each(|_| shop.call_everything(true).unwrap());
    let series = r#"rhumb_responses_total{caller="ingress/deploy/traefik",callee="shop/deploy/front",service="shop/front",target_port="8000",mtls="true",route="",status="503",grpc_status="",error="",result="failure"}"#;
    becomes(|| metric(&agent, &shop.cluster, series), 2);
    let page = agent.get(&shop.cluster, "/metrics").unwrap().1;
    let with_caller = Vec::from_iter(page.lines().filter(|line| line.contains("caller=")));
    assert!(
        with_caller.iter().all(|line| !line.contains("5568c4b894") && !line.contains("checkout"))
    );
    // A call to a pod's own address is no call to a Service, so the released series leave it out.
    assert_eq!(metric(&agent, &shop.cluster, "rhumb_requests_total"), 8);
}

#[test]
fn a_tcp_connection_counts_with_its_bytes_while_it_is_open() {
    let mesh = Mesh::start(Layout::TwoNodes);
    let (client, server) = mesh.open("\0hello");
    carries(&server, &client, [7; 3000]);
    let flow = |name: &str| {
        mesh.metric(0, &format!(r#"rhumb_{name}{{caller="shop/pod/test",callee="default/pod/app",service="default/app",target_port="7000",mtls="true""#))
    };
    let all = || {
        ["flows_total", "flows_open", "flow_sent_bytes_total", "flow_received_bytes_total"]
            .map(flow)
    };
    becomes(all, [1, 1, 6, 3000]);
    drop((client, server));
    becomes(all, [1, 0, 6, 3000]);
}

#[test]
fn top_says_that_a_pod_is_hung_and_stat_counts_the_calls_that_gave_up() {
    let (shop, agent, _pool) = shop();
    let operator = Operator(&shop.cluster, &agent);
    let (pod, server) = &shop.front[0];
    server.behave(Duration::from_secs(600), 200);
    let call = || {
        let mut stream = shop.traefik.connect((pod.addresses[0], Shop::HTTP_PORT)).unwrap();
        stream.write_all(b"GET /cart HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
        stream
    };
    let (_waiting, impatient) = (call(), call());
    eventually("both wait", || {
        operator.words(&["top", "--once"]).contains("2 calls still waiting")
    });
    drop(impatient);
    let failures = || lines(&operator.json(&["stat"])["failures"], &["/route", "/pod", "/results"]);
    becomes(failures, [format!(r#"GET /cart {} {{"abandoned":1}}"#, pod.name)]);
    let said = operator.words(&["top", "--once"]);
    assert!(
        said.contains("HUNG: no answer for")
            && said.contains("1 call still waiting, 1 call gave up"),
        "{said}"
    );
}
