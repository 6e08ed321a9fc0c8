//! The real agent, running on the sandbox's node.
//!
//! Tests, benchmarks and the demo start it as a process, and read its log and its admin pages.

use std::{
    fs::{self, File},
    net::{SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use crate::{Cluster, Host, Process, Result, timeout::scaled_timeout};

const STARTUP: Duration = Duration::from_secs(30);

/// A running `rhumb agent`.
#[derive(Debug)]
pub struct Agent {
    /// The process.
    pub process: Process,
    /// Its admin address, on the node.
    pub admin: SocketAddr,
    log: PathBuf,
}

impl Agent {
    /// Runs `rhumb` as the agent of these pods, with more `flags`, and waits until it is ready.
    pub fn start(
        rhumb: Command,
        cluster: &Cluster,
        pods: &[&Host],
        flags: &[&str],
    ) -> Result<Self> {
        Self::start_on(&cluster.node, rhumb, cluster, pods, flags)
    }

    /// Starts an agent on `node`, and waits until it is ready. Its admin address is on that node.
    pub fn start_on(
        node: &Host,
        rhumb: Command,
        cluster: &Cluster,
        pods: &[&Host],
        flags: &[&str],
    ) -> Result<Self> {
        let mut agent = Self::spawn_on(node, rhumb, cluster, pods, flags)?;
        let start = Instant::now();
        while !node
            .http(agent.admin)
            .and_then(|mut client| client.get("/ready"))
            .is_ok_and(|(status, _)| status == 200)
        {
            if agent.process.0.try_wait()?.is_some() || start.elapsed() > scaled_timeout(STARTUP) {
                return Err(format!("the agent did not become ready:\n{}", agent.log()).into());
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(agent)
    }

    /// Like [`Self::start_on`], with no wait.
    pub fn spawn_on(
        node: &Host,
        mut rhumb: Command,
        cluster: &Cluster,
        pods: &[&Host],
        flags: &[&str],
    ) -> Result<Self> {
        let admin = node.run(|| TcpListener::bind("127.0.0.1:0")?.local_addr())?;
        let log = cluster.scratch.path().join(format!("agent-{}-{}.log", node.name, admin.port()));
        rhumb.args(["agent", "--node-name", &node.name, "--admin", &admin.to_string()]).args(flags);
        if !flags.contains(&"--destination") {
            rhumb.arg("--manifests").arg(cluster.manifests());
        }
        rhumb.args(pods.iter().map(|pod| format!("--pod={}={}", pod.name, pod.path().display())));
        // In a group of its own, so that Ctrl-C in the demo's shell does not stop it.
        rhumb
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .process_group(0);
        Ok(Self { process: node.spawn(&mut rhumb)?, admin, log })
    }

    /// The status and body of a page of its admin address.
    pub fn get(&self, cluster: &Cluster, path: &str) -> Result<(u16, String)> {
        Ok(cluster.node.http(self.admin)?.get(path)?)
    }

    /// What it has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}

/// The sum of the series, in a page of metrics, whose lines pass a test.
pub fn sum_of_series(page: &str, is_wanted: impl Fn(&str) -> bool) -> Result<f64> {
    let lines = page.lines().filter(|line| !line.starts_with('#') && is_wanted(line));
    lines.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
}
