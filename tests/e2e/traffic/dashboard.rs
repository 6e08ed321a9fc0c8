//! The dashboard, in Chromium and by bare requests. The scripts are in `tests/browser`.

use std::{
    fs::{self, File},
    io::Write,
    thread,
    time::Duration,
};

use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Server, seal};

use super::shop;
use crate::{
    operator::Operator,
    support::{becomes, eventually, read_head, rhumb, run},
};

const URL: &str = "http://127.0.0.1:9442/";

fn browse(host: &Host, script: &str) {
    run(host, "timeout", &["300", "node", &format!("tests/browser/{script}"), URL]);
}

#[test]
fn the_demos_map_works_by_mouse_and_keyboard_in_light_and_dark() {
    seal().unwrap();
    let laptop = Cluster::new(KubeProxy::Iptables).unwrap();
    let log = laptop.scratch.path().join("demo");
    let mut command = rhumb();
    let mut demo = laptop
        .node
        .spawn(command.args(["demo", "--dashboard"]).stdout(File::create(&log).unwrap()))
        .unwrap();
    eventually("it serves", || fs::read_to_string(&log).unwrap().contains(URL));
    browse(&laptop.node, "shop.js");
    demo.terminate().unwrap();
    assert!(demo.0.wait().unwrap().success());
}

#[test]
fn the_map_stays_readable_with_200_workloads() {
    seal().unwrap();
    let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
    // Half are in one namespace, and the rest in ten. Every fifth is enrolled, and calls the next five.
    let pods = Vec::from_iter((0..200).map(|i| {
        let namespace = if i < 100 { "big".into() } else { format!("team-{}", i / 10 % 10) };
        let name = format!("{}-{i}", ["cart", "inventory-reservation-worker", "auth"][i % 3]);
        cluster.workload_pod(&namespace, "Deployment", &name, "x2k4q").unwrap()
    }));
    cluster.publish().unwrap();
    let servers = Vec::from_iter(
        pods.iter().map(|pod| Server::start(pod, "app", &pod.addresses[..1], &[80]).unwrap()),
    );
    servers[45].behave(Duration::ZERO, 500);
    let enrolled = Vec::from_iter(pods.iter().step_by(5));
    let agent = Agent::start(rhumb(), &cluster, &enrolled, &["--mtls=permissive"]).unwrap();
    let operator = Operator(&cluster, &agent);
    for (from, offset) in
        (0..200).step_by(5).flat_map(|from| (1..=5).map(move |offset| (from, offset)))
    {
        pods[from].http((pods[(from + offset) % 200].addresses[0], 80)).unwrap().get("/").unwrap();
    }
    becomes(|| operator.json(&["edges"])["edges"].as_array().unwrap().len(), 200);
    let (_dashboard, printed) = operator.start(&["dashboard"]);
    eventually("it serves", || printed().contains(URL));
    // The map shows the last minute, so the failures go on for as long as the browser looks.
    thread::scope(|scope| {
        let browser = scope.spawn(|| browse(&cluster.node, "large.js"));
        while !browser.is_finished() {
            pods[40].http((pods[45].addresses[0], 80)).unwrap().get("/").unwrap();
            thread::sleep(Duration::from_millis(500));
        }
    });
}

#[test]
fn it_listens_on_loopback_and_answers_only_its_own_page() {
    let (shop, agent, _pool) = shop();
    let (node, operator) = (&shop.cluster.node, Operator(&shop.cluster, &agent));
    let (_dashboard, printed) = operator.start(&["dashboard"]);
    eventually("it serves", || printed().contains(URL));
    assert!(node.connect((node.addresses[0], 9442)).is_err());
    for (request, status) in [
        ("GET /api/edges HTTP/1.1\r\nHost: localhost:9442", 200),
        ("GET /api/edges HTTP/1.1\r\nHost: 127.0.0.1:9442\r\nOrigin: http://127.0.0.1:9442", 200),
        ("GET /api/edges HTTP/1.1\r\nHost: 127.0.0.1:9442\r\nOrigin: http://127.0.0.1:8000", 403),
        ("GET /api/edges HTTP/1.1\r\nHost: 127.0.0.1:9442\r\nSec-Fetch-Site: same-site", 403),
        ("GET / HTTP/1.1\r\nHost: localhost.example:9442", 403),
        ("GET / HTTP/1.0", 403),
        ("POST /api/edges HTTP/1.1\r\nHost: localhost", 405),
        ("GET /../Cargo.toml HTTP/1.1\r\nHost: localhost", 404),
        ("GET /api/explain?pod=%00&target=%0a HTTP/1.1\r\nHost: localhost", 400),
    ] {
        let mut stream = node.connect(([127, 0, 0, 1], 9442)).unwrap();
        write!(stream, "{request}\r\n\r\n").unwrap();
        let head = read_head(&stream).unwrap();
        assert!(
            head[9..].starts_with(&status.to_string()) && head.contains("default-src 'none'"),
            "{request}: {head}"
        );
    }
    let (code, text) = operator.ask(&["dashboard"]);
    assert!(code != 0 && text.contains("--port"), "{text}");
}
