//! `rhumb agent --supervise`.

use std::{fs, process::Command};

use nix::{
    sys::{
        ptrace,
        signal::{Signal, kill},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::Pid,
};
use rhumb_sandbox::Agent;

use crate::{
    mesh::{Layout, Mesh, exits},
    support::{carries, eventually, rhumb},
};

const CONTESTED: [u8; 4] = [10, 0, 121, 215];

fn supervised() -> Mesh {
    let mut mesh = Mesh::new(Layout::Plaintext);
    mesh.cluster.onprem.serve_names(&[("bar.onprem", CONTESTED)]).unwrap();
    mesh.flags.push("--supervise");
    mesh.start_destination(rhumb(), &["--external-domain=onprem"]);
    mesh.start_agents(rhumb);
    mesh
}

/// The ids of the processes or threads in a folder of `/proc` whose status has this line.
fn with_status(folder: &str, line: &str) -> Vec<Pid> {
    let matching = fs::read_dir(folder).unwrap().flatten().filter(|entry| {
        let status = fs::read_to_string(entry.path().join("status")).unwrap_or_default();
        status.lines().any(|found| found == line)
    });
    matching
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .collect()
}

pub fn children(supervisor: &Agent) -> Vec<Pid> {
    with_status("/proc", &format!("PPid:\t{}", supervisor.process.0.id()))
}

/// Waits until an agent other than `old` serves the pod.
#[track_caller]
fn is_replaced(mesh: &Mesh, old: Pid) {
    eventually("there is another", || children(&mesh.agents[0]).iter().any(|child| *child != old));
    eventually("it is ready", || {
        matches!(mesh.agents[0].get(&mesh.cluster, "/ready"), Ok((200, _)))
    });
    let alias = mesh.client.look_up("bar.onprem", &mesh.cluster.onprem).unwrap();
    assert_eq!(alias.to_string(), "241.0.121.215");
    let (client, server) = mesh.open("\0");
    carries(&server, &client, "balanced");
    assert_eq!(mesh.metric(0, "rhumb_open_connections"), 1);
}

#[test]
fn a_killed_agent_is_restarted_and_serves_its_last_snapshot_with_no_destination_service() {
    let mut mesh = supervised();
    // A change since the first snapshot, which must be kept too.
    mesh.cluster.services.push(rhumb_sandbox::Service::new(
        "late",
        ([10, 0, 2, 9], 80),
        [&mesh.app],
    ));
    mesh.cluster.publish().unwrap();
    eventually("the agent has it", || mesh.metric(0, "rhumb_services ") == 2);
    mesh.destination = None;
    for _ in 0..3 {
        let child = children(&mesh.agents[0])[0];
        kill(child, Signal::SIGKILL).unwrap();
        is_replaced(&mesh, child);
        assert_eq!(mesh.metric(0, "rhumb_services "), 2);
    }
    mesh.cluster.services.pop();
    mesh.cluster.publish().unwrap();
    mesh.start_destination(rhumb(), &["--external-domain=onprem"]);
    eventually("it catches up", || mesh.metric(0, "rhumb_services ") == 1);
}

#[test]
fn a_frozen_agent_is_replaced() {
    let mesh = supervised();
    let child = children(&mesh.agents[0])[0];
    kill(child, Signal::SIGSTOP).unwrap();
    is_replaced(&mesh, child);
}

#[test]
fn a_stuck_worker_or_control_loop_fails_the_liveness_probe_and_is_replaced() {
    let mut mesh = supervised();
    for (thread, name) in [("worker-1", "worker-1"), ("rhumb", "the control loop")] {
        let freeze = |process: Pid| {
            let threads =
                with_status(&format!("/proc/{process}/task"), &format!("Name:\t{thread}"));
            ptrace::seize(threads[0], ptrace::Options::empty()).unwrap();
            ptrace::interrupt(threads[0]).unwrap();
            waitpid(threads[0], Some(WaitPidFlag::__WALL)).unwrap();
            threads[0]
        };
        let child = children(&mesh.agents[0])[0];
        let frozen = freeze(child);
        // A thread that is traced stays until its tracer has seen it die.
        waitpid(frozen, Some(WaitPidFlag::__WALL)).unwrap();
        is_replaced(&mesh, child);
        assert!(mesh.agents[0].log().contains(&format!("{name} is stuck")));

        let flag = mesh.flags.pop().unwrap();
        let alone = mesh.start_agent(0, rhumb());
        mesh.flags.push(flag);
        assert_eq!(alone.get(&mesh.cluster, "/live").unwrap().0, 200);
        let frozen = freeze(Pid::from_raw(alone.process.0.id() as i32));
        let stuck = (503, format!("{name} is stuck\n"));
        eventually("/live says so", || alone.get(&mesh.cluster, "/live").unwrap() == stuck);
        ptrace::detach(frozen, None).unwrap();
        eventually("it is live again", || alone.get(&mesh.cluster, "/live").unwrap().0 == 200);
    }
}

#[test]
fn a_supervisor_passes_sigterm_on_takes_its_agent_with_it_and_gives_up_on_bad_flags() {
    let mut mesh = supervised();
    let (client, server) = mesh.open("\0");
    let mut old = mesh.surge(&[0], rhumb).remove(0);
    old.process.terminate().unwrap();
    exits(&mut old);
    carries(&client, &server, "moved");

    let start = |flag: &str| {
        let mut command: Command = rhumb();
        command.args(["agent", "--supervise", "--node-name=node1", flag, "--manifests"]);
        mesh.cluster.node.output(command.arg(mesh.cluster.manifests())).unwrap().status.code()
    };
    assert_eq!(start("--pod=shop/test=/nowhere"), Some(2));
    assert_eq!(start("--admin=192.0.2.1:9440"), Some(1));

    mesh.agents.clear();
    assert_eq!(crate::support::ending(&client), Some(std::io::ErrorKind::ConnectionReset));
}
