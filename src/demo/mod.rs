//! `rhumb demo`: shows the overlap and the balancer, with and without rhumb.
//!
//! It runs the real agent in a sealed network from `rhumb-sandbox`, so it needs no root and no cluster.

mod shop;

use std::{
    env,
    io::{Write, stdout},
    net::SocketAddr,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{anyhow, ensure};
use rhumb_capture::{can_cloak, nft::Nftables};
use rhumb_sandbox::{Agent, Answer, CELLS, EXCLUDED, KubeProxy, Overlap, Transport, WEB, seal};
use serde_json::{Value, json};

use crate::dashboard::PortFlag;

const SLOW: Duration = Duration::from_millis(50);
const CONNECTIONS: usize = 50;
const REQUESTS_EACH: usize = 40;
const NAMES: [(&str, [u8; 4]); 2] =
    [("bar.onprem", CELLS[0].address), ("foo.default.svc.cluster.local", CELLS[0].address)];

const INTRODUCTION: &str = "\
A sealed network, built just now, with real kernel rules and the real agent.
Its kube-proxy is a stand-in that copies the rules of iptables mode.

  pod shop/test ── node ── router ── on-prem host, at 10.0.121.215 to .217
  Service range 10.0.0.0/16, in which Service foo was given 10.0.121.215
  bar.onprem resolves to 10.0.121.215 too
";

const NO_CLOAK: &str = "\
One address is still refused. Getting past that takes the cloak, which this
kernel allows only to real root, as on a node. Run the demo with sudo to see it.";

/// Show the problem and the fix in a sealed network. Needs no root and no cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:
  rhumb demo
  rhumb demo --shell
  rhumb demo --dashboard")]
pub struct Args {
    /// Then open a shell in the enrolled pod
    #[arg(long)]
    shell: bool,
    /// In place of that, serve the dashboard of a small shop that has a fault
    #[arg(long, conflicts_with_all = ["shell", "output"])]
    dashboard: bool,
    #[command(flatten)]
    port: PortFlag,
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text", conflicts_with = "shell")]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

/// What the pod saw.
struct Observed {
    cells: [Answer; 4],
    /// Who answered at each of the names.
    names: Vec<Answer>,
    /// The requests that each of `web`'s backends got.
    requests: Vec<u64>,
    mean: Duration,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let listener = args.dashboard.then(|| args.port.listen()).transpose()?;
    seal().map_err(|error| anyhow!(error))?;
    if let Some(listener) = listener {
        return shop::run(listener);
    }
    if matches!(args.output, Output::Text) {
        writeln!(stdout(), "{INTRODUCTION}")?;
    }
    let network = Overlap::new(KubeProxy::Iptables).map_err(|error| anyhow!(error))?;
    let Overlap { cluster, client, web, .. } = &network;
    cluster.onprem.serve_names(&NAMES).map_err(|error| anyhow!(error))?;
    web[0].1.behave(SLOW, 200);

    let without = observe(&network)?;
    let flags = ["--exclude-cidr", EXCLUDED, "--cloak", "--log-connections"];
    let agent = Agent::start(Command::new(env::current_exe()?), cluster, &[client], &flags);
    let agent = agent.map_err(|error| anyhow!(error))?;
    let with = observe(&network)?;

    let cloaked = can_cloak(&Nftables::open()?);
    match args.output {
        Output::Text => table(&without, &with, cloaked)?,
        Output::Json => {
            let all = json!({"without": without.json(), "with": with.json(), "cloaked": cloaked});
            writeln!(stdout(), "{all:#}")?;
        }
    }
    let expected = &with.cells[..if cloaked { 4 } else { 3 }];
    let reached = expected.iter().all(|answer| answer.to_string() == "on-prem")
        && with.names.iter().map(Answer::to_string).eq(["on-prem", "foo"]);
    ensure!(
        reached,
        "the pod did not reach the right host every time. The agent logged:\n{}",
        agent.log()
    );
    if args.shell { shell(&network) } else { Ok(()) }
}

fn table(without: &Observed, with: &Observed, cloaked: bool) -> anyhow::Result<()> {
    let mut out = stdout();
    writeln!(
        out,
        "{:<52}{:<15}with rhumb",
        "Who answers when the pod dials the on-prem host?", "without rhumb"
    )?;
    for (cell, (before, after)) in CELLS.iter().zip(without.cells.iter().zip(&with.cells)) {
        let target = SocketAddr::from((cell.address, cell.port));
        writeln!(out, "  {target:<19}{:<31}{before:<15}{after}", cell.what)?;
    }
    writeln!(out, "\nWho answers when the pod dials a name?")?;
    for ((name, _), (before, after)) in NAMES.iter().zip(without.names.iter().zip(&with.names)) {
        writeln!(out, "  {name:<50}{before:<15}{after}")?;
    }
    let total = CONNECTIONS * REQUESTS_EACH;
    writeln!(out, "\nWhere do {total} requests to Service web go?")?;
    for (i, counts) in without.requests.iter().zip(&with.requests).enumerate() {
        let name = format!(
            "web-{i}{}",
            if i == 0 { format!(", {} ms slower", SLOW.as_millis()) } else { String::new() }
        );
        let [before, after] = [counts.0, counts.1]
            .map(|count| format!("{:.1}%", 100.0 * *count as f64 / total as f64));
        writeln!(out, "  {name:<50}{before:<15}{after}")?;
    }
    let [before, after] =
        [without.mean, with.mean].map(|mean| format!("{:.1} ms", mean.as_secs_f64() * 1e3));
    writeln!(out, "  {:<50}{before:<15}{after}", "mean latency")?;
    writeln!(out, "\nThe agent ran with --exclude-cidr 10.0.121.0/24 --cloak.")?;
    if !cloaked {
        writeln!(out, "{NO_CLOAK}")?;
    }
    Ok(())
}

impl Observed {
    fn json(&self) -> Value {
        let addresses = CELLS.iter().zip(&self.cells).map(|(cell, answer)| {
            let target = SocketAddr::from((cell.address, cell.port));
            json!({"target": target, "what": cell.what, "answer": answer.to_string()})
        });
        let names = (NAMES.iter().zip(&self.names))
            .map(|((name, _), answer)| json!({"target": name, "answer": answer.to_string()}));
        json!({
            "addresses": Vec::from_iter(addresses),
            "names": Vec::from_iter(names),
            "requests": self.requests,
            "meanLatencyMs": self.mean.as_secs_f64() * 1e3,
        })
    }
}

fn observe(Overlap { cluster, client, web, .. }: &Overlap) -> anyhow::Result<Observed> {
    let cells = client.ask_cells(Transport::Tcp, 0);
    let fetch = |(name, _): &(&str, _)| {
        Ok(client.ask(Transport::Tcp, (client.look_up(name, &cluster.onprem)?, 80)))
    };
    let names = NAMES
        .iter()
        .map(fetch)
        .collect::<rhumb_sandbox::Result<_>>()
        .map_err(|error| anyhow!(error))?;
    let session = || {
        let mut connection = client.http(WEB)?;
        let start = Instant::now();
        (0..REQUESTS_EACH).try_for_each(|_| connection.get("/").map(drop)).map(|()| start.elapsed())
    };
    let waited = thread::scope(|scope| {
        // Clients arrive one after another, as they do in life.
        let start = |_| {
            thread::sleep(Duration::from_millis(15));
            scope.spawn(session)
        };
        let sessions: Vec<_> = (0..CONNECTIONS).map(start).collect();
        let ends = sessions
            .into_iter()
            .map(|session| Ok(session.join().map_err(|_| anyhow!("a client panicked"))??));
        ends.sum::<anyhow::Result<Duration>>()
    })?;
    let requests = web.iter().map(|(_, server)| server.take_requests()).collect();
    Ok(Observed { cells, names, requests, mean: waited / (CONNECTIONS * REQUESTS_EACH) as u32 })
}

fn shell(Overlap { cluster, client, .. }: &Overlap) -> anyhow::Result<()> {
    writeln!(
        stdout(),
        "\nThis shell is in the pod shop/test. Leave it to end the demo. Try:\n  \
         curl 10.0.121.215   # the on-prem host\n  \
         curl 242.0.121.215  # foo\n  \
         curl 10.0.1.1       # web\n  \
         dig @10.1.0.2 foo.default.svc.cluster.local\n  \
         $RHUMB explain --manifests $MANIFESTS --exclude-cidr 10.0.121.0/24 10.0.121.215:80"
    )?;
    let mut command = Command::new(env::var_os("SHELL").unwrap_or("/bin/sh".into()));
    // A proxy on the real network cannot be reached from here.
    command
        .env("RHUMB", env::current_exe()?)
        .env("MANIFESTS", cluster.manifests())
        .env("no_proxy", "*");
    client.spawn(&mut command).map_err(|error| anyhow!(error))?.0.wait()?;
    Ok(())
}
