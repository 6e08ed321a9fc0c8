//! Agents that are told to stop by a stand-in for the API server: in an uninstall, and when their pod is deleted.

use std::{
    fs,
    io::{ErrorKind::ConnectionReset, Write},
    net::TcpListener,
    thread,
    time::Duration,
};

use nix::sys::signal::{Signal, kill};
use rhumb_sandbox::{Answer, Server, Service, Transport::Tcp};

use crate::{
    mesh::{Layout, Mesh, exits},
    supervise::children,
    support::{accept, carries, ending, eventually, listen, read_head, rhumb, run},
};

const WEB: ([u8; 4], u16) = ([10, 0, 2, 3], 80);

/// A mesh in strict mode, whose agents are told that their DaemonSet is there, or else gone.
fn with_daemon_set(layout: Layout, is_there: bool) -> Mesh {
    let mut mesh = Mesh::new(layout);
    let listener = mesh.cluster.node.run(|| TcpListener::bind("0.0.0.0:6443")).unwrap();
    let (status, body) = match is_there {
        true => (200, r#"{"metadata": {"name": "agent"}}"#),
        false => (404, r#"{"kind": "Status", "code": 404}"#),
    };
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            read_head(&stream);
            let _ = write!(
                stream,
                "HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    let path = mesh.cluster.scratch.path().join("kubeconfig");
    let cluster = "clusters: [{name: c, cluster: {server: 'http://10.224.90.11:6443'}}]";
    fs::write(
        &path,
        format!(
            "{{current-context: c, {cluster}, contexts: [{{name: c, context: {{cluster: c}}}}]}}"
        ),
    )
    .unwrap();
    let kubeconfig = format!("--kubeconfig={}", path.display()).leak();
    mesh.flags = vec!["--daemon-set=rhumb-system/agent", kubeconfig, "--drain-seconds=3"];
    mesh.cluster.services.push(Service::new("web", WEB, [&mesh.app]));
    mesh.cluster.publish().unwrap();
    Server::start(&mesh.app, "web", &mesh.app.addresses, &[80]).unwrap();
    mesh.start_destination(rhumb(), &[]);
    mesh.start_agents(rhumb);
    mesh
}

/// Makes calls until `is_done`, and fails if one does.
#[track_caller]
fn calls_until(mesh: &mut Mesh, mut is_done: impl FnMut(&mut Mesh) -> bool) {
    for _ in 0..3000 {
        assert_eq!(mesh.client.ask(Tcp, WEB).to_string(), "web");
        if is_done(mesh) {
            return;
        }
        thread::sleep(Duration::from_millis(20));
    }
    panic!("it never happened");
}

fn for_seconds(seconds: u64) -> impl FnMut(&mut Mesh) -> bool {
    let start = std::time::Instant::now();
    move |_| start.elapsed().as_secs() >= seconds
}

#[test]
fn an_uninstall_fails_no_call_in_strict_mode_whichever_node_hears_of_it_first() {
    for first in 0..2 {
        let mut mesh = with_daemon_set(Layout::TwoNodes, false);
        let (client, server) = mesh.open("\0");
        let (_, listed) = mesh.agents[0].get(&mesh.cluster, "/connections").unwrap();
        let named = r#"[{"pod":"shop/test","target":"10.0.2.2:7000","service":"default/app","carrier":"tcp","count":1}]"#;
        assert_eq!(listed.trim_end(), named);

        mesh.agents[first].process.terminate().unwrap();
        // Longer than the agent would take by itself.
        calls_until(&mut mesh, for_seconds(7));
        carries(&client, &server, "still open");
        mesh.agents[1 - first].process.terminate().unwrap();
        calls_until(&mut mesh, |mesh| {
            mesh.agents.iter_mut().all(|agent| agent.process.0.try_wait().unwrap().is_some())
        });
        mesh.agents.iter_mut().for_each(exits);
        assert_eq!(mesh.client.ask(Tcp, WEB).to_string(), "web");
        assert_eq!(ending(&client), Some(ConnectionReset));
        for host in [&*mesh.client, &mesh.app, mesh.node(0), mesh.node(1)] {
            assert!(!run(host, "nft", &["list tables"]).contains("rhumb"), "{}", host.name);
        }
    }
}

#[test]
fn an_agent_whose_pod_is_deleted_serves_until_its_replacement_has_started() {
    let mut mesh = with_daemon_set(Layout::OneNode, true);
    let (client, server) = mesh.open("\0");
    mesh.agents[0].process.terminate().unwrap();
    eventually("it is not ready", || mesh.agents[0].get(&mesh.cluster, "/ready").unwrap().0 == 503);
    calls_until(&mut mesh, for_seconds(4));
    let mut old = mesh.surge(&[0], rhumb).remove(0);
    calls_until(&mut mesh, |_| old.process.0.try_wait().unwrap().is_some());
    carries(&client, &server, "moved");
    assert_eq!(mesh.cluster.onprem.ask(Tcp, (mesh.app.addresses[0], 80)), Answer::Refused);
}

#[test]
fn a_connection_through_an_exclusion_is_named_and_gets_the_whole_drain_time() {
    let mut mesh = with_daemon_set(Layout::Plaintext, false);
    mesh.flags[2] = "--drain-seconds=60";
    mesh.agents.clear();
    mesh.start_destination(rhumb(), &["--exclude-cidr=10.0.121.0/24"]);
    mesh.flags.push("--alias-grace-seconds=0");
    mesh.start_agents(rhumb);
    let listener = listen(&mesh.cluster.onprem, 80);
    let (client, server) =
        (mesh.client.connect(([10, 0, 121, 215], 80)).unwrap(), accept(&listener));
    let (_, listed) = mesh.agents[0].get(&mesh.cluster, "/connections").unwrap();
    assert!(listed.contains(r#""10.0.121.215:80","service":null,"carrier":"kernel""#), "{listed}");
    mesh.agents[0].process.terminate().unwrap();
    eventually("it unenrols", || mesh.agents[0].log().contains("leaving the mesh"));
    thread::sleep(Duration::from_secs(6));
    carries(&client, &server, "still translated");
    drop((client, server));
    exits(&mut mesh.agents[0]);
}

#[test]
fn an_agent_that_is_killed_in_an_uninstall_is_started_again_to_clean_its_node() {
    let mut mesh = with_daemon_set(Layout::OneNode, false);
    mesh.agents.clear();
    mesh.flags.push("--supervise");
    mesh.start_agents(rhumb);
    mesh.agents[0].process.terminate().unwrap();
    eventually("it has begun", || mesh.agents[0].log().contains("uninstalling"));
    kill(children(&mesh.agents[0])[0], Signal::SIGKILL).unwrap();
    exits(&mut mesh.agents[0]);
    for host in [&*mesh.client, &mesh.app, mesh.node(0)] {
        assert!(!run(host, "nft", &["list tables"]).contains("rhumb"), "{}", host.name);
    }
}
