//! What DNS capture costs, measured by dnsperf against dnsmasq.

use std::{env, fs, path::PathBuf, process::Stdio, thread, time::Duration};

use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Process, Result};

use crate::{
    paired::paired,
    plan::{Build, Plan},
    results::{DIRECT, Metric, RELEASE, Sample, Series},
};

struct Rig {
    name: &'static str,
    client: Host,
    _processes: (Process, Option<Agent>),
    cluster: Cluster,
}

pub fn measure(plan: &Plan) -> Result<Vec<Series>> {
    let tools = env::var_os("RHUMB_TOOLS").map(PathBuf::from).unwrap_or_default();
    let release = Build { name: RELEASE, path: tools.join("previous-optimised/bin/rhumb") };
    if !release.path.exists() {
        return Err("run this through `make bench`, which builds the last release".into());
    }
    let builds = [None, Some(&release)].into_iter().chain(plan.builds.iter().map(Some));
    let rigs = builds.map(|build| Rig::new(plan, build)).collect::<Result<Vec<_>>>()?;
    let run = |rig: &Rig| {
        let [seconds, lost] = rig.dnsperf(plan, "-Q1000", "Average Latency (s):")?;
        let [rate, more_lost] = rig.dnsperf(plan, "-q32", "Queries per second:")?;
        Ok(Sample::from([
            (Metric::Mean, seconds * 1e6),
            (Metric::Rate, rate),
            (Metric::Errors, lost + more_lost),
        ]))
    };
    paired(1, &rigs, |rig| rig.name, run)?;
    paired(plan.rounds, &rigs, |rig| rig.name, run)
}

impl Rig {
    fn new(plan: &Plan, build: Option<&Build>) -> Result<Self> {
        let mut cluster = Cluster::new(KubeProxy::Iptables)?;
        let client = cluster.pod("shop/client")?;
        cluster.publish()?;
        fs::write(cluster.scratch.path().join("queries"), "bar.onprem A\n")?;
        let mut dnsmasq = plan.cpus.backend("dnsmasq");
        dnsmasq.args([
            "--no-daemon",
            "--conf-file=/dev/null",
            "--no-resolv",
            "--host-record=bar.onprem,10.0.121.215",
        ]);
        let nameserver = cluster.onprem.spawn(dnsmasq.stderr(Stdio::null()))?;
        let flags = ["--workers=1", "--external-domain=onprem"];
        let start = |build: &Build| {
            Agent::start(plan.cpus.proxy(1, &build.path), &cluster, &[&client], &flags)
        };
        let agent = build.map(start).transpose()?;

        let ask = |_| {
            thread::sleep(Duration::from_millis(100));
            client.look_up("bar.onprem", &cluster.onprem).ok()
        };
        let told = (0..20).find_map(ask).ok_or("dnsmasq does not answer")?;
        let wanted = if agent.is_some() { "241.0.121.215" } else { "10.0.121.215" };
        if told.to_string() != wanted {
            return Err(format!("the pod was told {told}, not {wanted}").into());
        }
        let name = build.map_or(DIRECT, |build| build.name);
        Ok(Self { name, client, _processes: (nameserver, agent), cluster })
    }

    /// The number after `label`, and how many lookups were lost.
    fn dnsperf(&self, plan: &Plan, flag: &str, label: &str) -> Result<[f64; 2]> {
        let mut command = plan.cpus.load("dnsperf");
        command.arg(format!("-s{}", self.cluster.onprem.addresses[0]));
        command.arg(format!("-l{}", plan.length.as_secs_f64())).args([flag, "-t1", "-d"]);
        let output =
            self.client.output(command.arg(self.cluster.scratch.path().join("queries")))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let number =
            |label: &str| text.split_once(label)?.1.split_whitespace().next()?.parse().ok();
        let failure =
            || format!("dnsperf failed:\n{text}{}", String::from_utf8_lossy(&output.stderr));
        Ok(number(label).zip(number("Queries lost:")).ok_or_else(failure)?.into())
    }
}
