//! Upgrades from the last release and rolls back to it, with its binary as it was built from git.

use std::{
    io::{Read, Write},
    process::Command,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use rhumb_sandbox::{Answer, Host, Server, Service, Transport::Tcp};

use crate::{
    authorization::policy,
    mesh::{Layout, Mesh, exits, previous_release},
    pki::edit_pod,
    support::{Stop, accept, carries, eventually, expect, read_head, rhumb, run},
};

const WEB: ([u8; 4], u16) = ([10, 0, 2, 3], 80);
const CONTESTED: [u8; 4] = [10, 0, 121, 215];
const POLICY: [&str; 2] = ["--exclude-cidr=10.0.121.0/24", "--external-domain=onprem"];

/// The tables that outlive an agent.
fn lasting_tables(host: &Host) -> Vec<String> {
    let all = run(host, "nft", &["list tables"]);
    let names = all.lines().filter_map(|line| line.strip_prefix("table inet "));
    let lasting = ["rhumb_base", "rhumb_inbound", "rhumb_delivery", "rhumb_node"];
    let mut names: Vec<_> = names.filter(|name| lasting.contains(name)).map(String::from).collect();
    names.sort();
    names
}

#[test]
fn an_upgrade_from_the_last_release_and_a_rollback_lose_no_request_and_open_no_gate() {
    let mut mesh = Mesh::new(Layout::TwoNodes);
    mesh.flags = vec!["--drain-seconds=10"];
    let stranger = mesh.cluster.pod("other/plain").unwrap();
    let [_app, _onprem] =
        [(&mesh.app, mesh.app.addresses[0]), (&mesh.cluster.onprem, CONTESTED.into())]
            .map(|(host, address)| Server::start(host, &host.name, &[address], &[80]).unwrap());
    mesh.cluster.services.push(Service::new("web", WEB, [&mesh.app]));
    mesh.cluster.services.push(Service::new("foo", (CONTESTED, 80), [&mesh.app]));
    mesh.cluster.publish().unwrap();
    mesh.cluster.write_manifest("policy.yaml", &policy("allow: {namespaces: [shop]}")).unwrap();
    // An API server would keep this while the destination service is replaced.
    let announced = serde_json::json!({"rhumb.dev/identity": "x"});
    edit_pod(&mesh.cluster, "app", |pod| pod["metadata"]["annotations"] = announced);
    let names = &[("bar.onprem", CONTESTED), ("foo.default.svc.cluster.local", CONTESTED)];
    let nameserver = mesh.cluster.pod("system/dns").unwrap();
    nameserver.serve_names(names).unwrap();
    mesh.start_destination(previous_release(), &POLICY);
    mesh.start_agents(previous_release);
    let (client, app) = (mesh.client.clone(), mesh.app.addresses[0]);
    assert!(matches!(client.ask(Tcp, WEB), Answer::From(..)));
    let tables = |mesh: &Mesh| [&*mesh.client, &mesh.app, mesh.node(0)].map(lasting_tables);
    let before = tables(&mesh);

    let (enough, rounds) = (AtomicBool::new(false), AtomicU64::new(0));
    let until_enough = |step: &mut dyn FnMut()| {
        let _stop = Stop(&enough);
        for _ in (0..100_000).take_while(|_| !enough.load(Relaxed)) {
            step();
            rounds.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(5));
        }
    };
    thread::scope(|scope| {
        let _stop = Stop(&enough);
        scope.spawn(|| {
            let mut kept = client.connect(WEB).unwrap();
            let mut body = vec![0; format!("default/app {}\n", client.addresses[0]).len()];
            until_enough(&mut || {
                kept.write_all(b"POST / HTTP/1.1\r\n\r\n").unwrap();
                let head = read_head(&kept).unwrap();
                kept.read_exact(&mut body).unwrap();
                if head.contains("Connection: close") {
                    kept = client.connect(WEB).unwrap();
                }
            });
        });
        scope.spawn(|| {
            until_enough(&mut || {
                for ((name, _), owner) in names.iter().zip(["on-prem", "default/app"]) {
                    let address = client.look_up(name, &nameserver).unwrap();
                    assert_eq!(client.ask(Tcp, (address, 80)).to_string(), owner);
                }
                assert_eq!(stranger.ask(Tcp, (app, 80)), Answer::Refused);
            });
        });
        // Each pair of releases talks to each other, with either as the caller and either as the service.
        let releases: [fn() -> Command; 2] = [rhumb, previous_release];
        for release in releases {
            mesh.upgrade(&[0], release);
            mesh.start_destination(release(), &POLICY);
            mesh.wait_for_mtls();
            mesh.upgrade(&[1], release);
            let so_far = rounds.load(Relaxed);
            eventually("the load goes on", || {
                enough.load(Relaxed) || rounds.load(Relaxed) > so_far + 20
            });
            assert_eq!(tables(&mesh), before);
        }
    });
    assert!(mesh.metric(0, "rhumb_requests_total") > 0 && mesh.metric(1, "handshakes_total") > 0);
}

#[test]
fn a_slow_request_to_an_agent_of_the_last_release_ends_here_and_its_client_then_moves() {
    let mut mesh = Mesh::new(Layout::TwoNodes);
    mesh.start_destination(rhumb(), &[]);
    mesh.agents = vec![mesh.start_agent(0, rhumb()), mesh.start_agent(1, previous_release())];
    mesh.wait_for_mtls();
    let request = "POST / HTTP/1.1\r\n\r\n";
    let (mut client, server) = mesh.open(request);
    let mut old = mesh.surge(&[0], rhumb).remove(0);
    old.process.terminate().unwrap();
    // Long enough that it would move with its server's connection, if that could.
    thread::sleep(Duration::from_secs(4));
    carries(&server, &client, "HTTP/1.1 204 No Content\r\n\r\n");
    exits(&mut old);
    client.write_all(request.as_bytes()).unwrap();
    expect(&accept(&mesh.listener), request);
}
