//! Two agents on one node.

use std::{
    convert::Infallible,
    io::Write,
    net::TcpStream,
    path::Path,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rhumb_sandbox::{
    Agent, CELLS, EXCLUDED, Host, KubeProxy, Overlap, Service, Transport::Tcp, WEB,
};
use serde_json::json;

use crate::{
    pki::{Issuer, Pair, edit_app},
    support::{
        APP, PROXY_EVERY_PORT, Rig, accept, carries, ending, enrol, eventually, listen, metric,
        overlap, read_head, rhumb, run,
    },
};

const FOO: ([u8; 4], u16) = (CELLS[0].address, 80);

#[test]
fn a_new_agent_takes_over_under_load_and_no_request_or_lookup_fails() {
    for mutual in [false, true] {
        let network = overlap(KubeProxy::Iptables);
        let Overlap { cluster, client, web, .. } = &network;
        cluster.onprem.serve_names(&[("bar.onprem", CELLS[0].address)]).unwrap();
        let backends = web.iter().map(|(pod, _)| pod).filter(|_| mutual);
        let pods: Vec<&Host> = backends.chain([client]).collect();
        let issuer = Issuer::new(cluster, "mesh").flag();
        let flags = ["--external-domain=onprem", "--drain-seconds=60", &issuer];
        let start = || Agent::start(rhumb(), cluster, &pods, &flags).unwrap();
        let mut agent = start();
        let (enough, rounds) = (AtomicBool::new(false), AtomicU64::new(0));
        let until_enough = |step: &mut dyn FnMut()| {
            for _ in (0..100_000).take_while(|_| !enough.load(Relaxed)) {
                step();
                rounds.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(1));
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut kept = client.connect(WEB).unwrap();
                until_enough(&mut || {
                    kept.write_all(b"POST / HTTP/1.1\r\n\r\n").unwrap();
                    let head = read_head(&kept).unwrap();
                    let mut body =
                        vec![0; "web-0 \n".len() + client.addresses[0].to_string().len()];
                    std::io::Read::read_exact(&mut kept, &mut body).unwrap();
                    if head.contains("Connection: close") {
                        kept = client.connect(WEB).unwrap();
                    }
                });
            });
            scope.spawn(|| {
                until_enough(&mut || {
                    let answer = client.ask(Tcp, WEB).to_string();
                    assert!(answer.starts_with("web-"), "{answer}");
                });
            });
            scope.spawn(|| {
                until_enough(&mut || {
                    let alias = client.look_up("bar.onprem", &cluster.onprem).unwrap();
                    assert_eq!(client.ask(Tcp, (alias, 80)).to_string(), "on-prem");
                });
            });
            for _ in 0..3 {
                let mut old = std::mem::replace(&mut agent, start());
                old.process.terminate().unwrap();
                assert!(old.process.0.wait().unwrap().success());
            }
            enough.store(true, Relaxed);
        });
        assert!(rounds.load(Relaxed) > 30 && metric(&agent, cluster, "rhumb_requests_total") > 0);
    }
}

#[test]
fn the_older_agent_leaves_the_rules_to_the_newer_until_that_dies() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, .. } = &network;
    let old = enrol(&network, &["--exclude-cidr", EXCLUDED]);
    let new = enrol(&network, &[]);
    eventually("the old one notices", || old.log().contains("taken over"));
    run(client, "nft", &["flush chain inet rhumb_base exclude"]);
    let repairs = |agent| metric(agent, cluster, "rule_repairs_total");
    eventually("the new one repairs", || repairs(&new) > 0);
    assert_eq!((client.ask(Tcp, FOO).to_string(), repairs(&old)), ("foo".into(), 0));
    drop(new);
    eventually("the old one's rules are back", || client.ask(Tcp, FOO).to_string() == "on-prem");
}

#[test]
fn each_agent_answers_its_own_probes_and_the_admin_address_is_handed_over() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, .. } = &network;
    let mut old = enrol(&network, &["--drain-seconds=60"]);
    let _holds_up_the_drain = {
        let mut stream = client.connect(WEB).unwrap();
        stream.write_all(b"plain\n\n").unwrap();
        (read_head(&stream), stream)
    };
    let socket = cluster.scratch.path().join("admin");
    let is_ready = |socket: &Path| rhumb().arg("probe").arg(socket).arg("ready").output().unwrap();
    assert!(String::from_utf8_lossy(&is_ready(&socket).stderr).contains("no agent answers"));
    let mut new = rhumb();
    new.args(["agent", "--node-name=node1", &format!("--admin={}", old.admin), "--admin-socket"]);
    new.arg(&socket).arg("--manifests").arg(cluster.manifests());
    let _new = cluster.node.spawn(new.stderr(std::process::Stdio::null())).unwrap();
    eventually("the new one is ready", || is_ready(&socket).status.success());
    let enrolled = |old: &Agent| {
        let page = old.get(cluster, "/metrics").map(|(_, page)| page).unwrap_or_default();
        page.lines().find_map(|line| line.strip_prefix("rhumb_pods_enrolled ")?.parse().ok())
    };
    assert_eq!(enrolled(&old), Some(1));
    old.process.terminate().unwrap();
    eventually("the new one has the address", || enrolled(&old) == Some(0));
    assert_eq!(old.process.0.try_wait().unwrap(), None);
}

#[test]
fn plain_tcp_runs_to_the_end_of_the_grace_period_and_is_then_reset() {
    let mut rig = Rig::new(1, "tcp");
    let listener = rig.listen(0);
    rig.agent = Agent::start(
        rhumb(),
        &rig.cluster,
        &[&rig.client],
        &["--drain-seconds=5", PROXY_EVERY_PORT],
    )
    .unwrap();
    let (client, server) = (rig.connect(), accept(&listener));
    rig.agent.process.terminate().unwrap();
    eventually("it drains", || rig.agent.log().contains("draining"));
    carries(&client, &server, "still open");
    let reset = Some(std::io::ErrorKind::ConnectionReset);
    assert_eq!((ending(&client), ending(&server)), (reset, reset));
}

#[test]
fn an_agent_with_no_successor_asks_an_http_client_of_a_pods_own_address_to_connect_again() {
    let pair = Pair::new();
    let old = pair.enrol(&["--drain-seconds=2"]);
    let mut client = pair.client.connect(pair.at(APP.1)).unwrap();
    let mut body = vec![0; "app \n".len() + pair.client.addresses[0].to_string().len()];
    pair.server.behave(Duration::from_millis(20), 200);
    old.process.terminate().unwrap();
    for count in 0..250 {
        client.write_all(b"POST / HTTP/1.1\r\n\r\n").unwrap();
        let head = read_head(&client).unwrap_or_else(|| panic!("request {count} was cut"));
        std::io::Read::read_exact(&mut client, &mut body).unwrap();
        if head.contains("Connection: close") {
            return;
        }
    }
    panic!("it was never asked");
}

#[test]
fn an_idle_http2_connection_takes_no_call_once_its_receiver_is_leaving() {
    fn io(stream: TcpStream) -> TokioIo<tokio::net::TcpStream> {
        stream.set_nonblocking(true).unwrap();
        TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap())
    }
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut pair = Pair::new();
    let service = ([10, 0, 2, 3], 7100);
    let grpc = Service { port_name: "grpc".into(), ..Service::new("h2", service, [&pair.app]) };
    pair.cluster.services.push(grpc);
    let node2 = pair.cluster.second_node(&pair.app).unwrap();
    pair.cluster.publish().unwrap();
    edit_app(&pair, |pod| pod["metadata"]["annotations"] = json!({"rhumb.dev/identity": "x"}));
    let listener = listen(&pair.app, service.1);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let reply = service_fn(async |request: Request<Incoming>| {
                let seconds = request.uri().path()[1..].parse().unwrap();
                tokio::time::sleep(Duration::from_secs(seconds)).await;
                Ok::<_, Infallible>(Response::new(Full::<Bytes>::default()))
            });
            let builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            thread::spawn(move || {
                runtime().block_on(async { builder.serve_connection(io(stream), reply).await })
            });
        }
    });
    let flags = ["--workers=1", "--drain-seconds=4", &pair.issuer.flag()];
    let receiver =
        || Agent::start_on(&node2, rhumb(), &pair.cluster, &[&pair.app], &flags).unwrap();
    let old = receiver();
    let _sender = Agent::start(rhumb(), &pair.cluster, &[&pair.client], &flags).unwrap();
    let stream = pair.client.connect(service).unwrap();
    runtime().block_on(async {
        let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), io(stream));
        let (mut sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let call = |seconds: u8| {
            Request::post(format!("http://h2/{seconds}")).body(Full::<Bytes>::default()).unwrap()
        };
        sender.send_request(call(0)).await.unwrap();
        let _new = receiver();
        old.process.terminate().unwrap();
        tokio::time::sleep(Duration::from_secs(3)).await;
        sender.send_request(call(2)).await.unwrap();
    });
}
