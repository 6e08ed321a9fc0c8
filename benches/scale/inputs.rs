//! The command line, reading large files.

use std::{
    fs,
    net::Ipv4Addr,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{Process, Result};
use serde_json::json;

use crate::{Plan, measure::peak_mebibytes, report::Row};

const POLICY: &str = "---\napiVersion: rhumb.dev/v1alpha1\nkind: OutboundPolicy\n";
const SERVICE_RANGE: &str = "--service-cidr=10.0.0.0/12";

struct Run {
    seconds: f64,
    peak_mebibytes: f64,
}

pub fn policies(plan: &Plan) -> Result<Vec<Row>> {
    let entry = |n: u32| format!("  - cidr: {}/32\n", Ipv4Addr::from(0x0a00_0100 + 2 * n));
    let policy = |n: u32, entries: String| {
        format!("{POLICY}metadata:\n  name: p{n}\nspec:\n  exclude:\n{entries}")
    };
    let many: String = (0..plan.size(1000)).map(|n| policy(n, entry(n))).collect();
    let large = policy(0, (0..plan.size(50_000)).map(entry).collect());
    Ok(vec![
        Row::new("`explain` with the many policies, s", explain(plan, "a.yaml", &many, 0)?.seconds)
            .at_most(0.5),
        Row::new("`explain` with the large one, s", explain(plan, "a.yaml", &large, 0)?.seconds)
            .at_most(0.5),
    ])
}

pub fn large_files(plan: &Plan) -> Result<Vec<Row>> {
    let bytes = plan.size(20_000_000) as usize;
    let pod = |n: u32| {
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"namespace": "shop", "name": format!("p{n}"), "uid": format!("u{n}"), "labels": {"app": "p"}},
            "spec": {"nodeName": "node1", "containers": [{"name": "app", "image": "app", "ports": [{"containerPort": 80}]}]},
            "status": {"phase": "Running", "podIPs": [{"ip": Ipv4Addr::from(0x0a80_0000 + n)}]},
        })
        .to_string()
    };
    let pods: Vec<_> = (0..(bytes / pod(10_000).len()) as u32).map(pod).collect();
    let dump = format!(r#"{{"apiVersion":"v1","items":[{}],"kind":"List"}}"#, pods.join(","));
    let zeros =
        format!(r#"{{"apiVersion":"v1","items":[{}0],"kind":"List"}}"#, "0,".repeat(bytes / 2));
    let empty = explain(plan, "a.json", r#"{"kind":"List","items":[]}"#, 0)?.peak_mebibytes;
    let growth = |run: Run| (run.peak_mebibytes - empty) * f64::from(1 << 20) / bytes as f64;

    let folder = tempfile::tempdir()?;
    let (hosts, manifests) = (folder.path().join("hosts.txt"), folder.path().join("a.json"));
    fs::write(&hosts, "10.1.0.1 ".repeat(bytes / 9))?;
    fs::write(&manifests, r#"{"kind":"List","items":[]}"#)?;
    let line = run(command(plan, "check", &manifests).arg("--hosts").arg(hosts), 2)?;
    Ok(vec![
        Row::new(
            "A JSON dump of pods: bytes of memory for each byte",
            growth(explain(plan, "a.json", &dump, 0)?),
        )
        .at_most(10.0),
        Row::new(
            "One that is cut short: the same",
            growth(explain(plan, "a.json", &dump[..dump.len() - 1000], 2)?),
        )
        .at_most(10.0),
        Row::new("A JSON list of zeros: the same", growth(explain(plan, "a.json", &zeros, 2)?))
            .at_most(10.0),
        Row::new("One line in a list of hosts: time to be refused, s", line.seconds).at_most(0.5),
    ])
}

fn explain(plan: &Plan, name: &str, text: &str, exit_code: i32) -> Result<Run> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join(name);
    fs::write(&file, text)?;
    run(command(plan, "explain", &file).arg("10.0.1.0:80"), exit_code)
}

fn command(plan: &Plan, subcommand: &str, manifests: &Path) -> Command {
    let mut command = Command::new(&plan.rhumb);
    command.args([subcommand, SERVICE_RANGE, "--manifests"]).arg(manifests);
    command
}

fn run(command: &mut Command, exit_code: i32) -> Result<Run> {
    let (start, mut peak) = (Instant::now(), 0.0);
    let mut process = Process(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
    loop {
        // It cannot be read once the process has ended.
        peak = peak_mebibytes(&process).unwrap_or(peak);
        match process.0.try_wait()? {
            None => thread::sleep(Duration::from_micros(200)),
            Some(status) if status.code() == Some(exit_code) => {
                return Ok(Run { seconds: start.elapsed().as_secs_f64(), peak_mebibytes: peak });
            }
            Some(status) => return Err(format!("{command:?} ended with {status}").into()),
        }
    }
}
