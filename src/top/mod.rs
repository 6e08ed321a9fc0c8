//! `rhumb top`: shows the traffic to each Service and endpoint, live.
//!
//! It follows the `/top` page of each agent, and [`table`] adds up their readings.

mod table;

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::bail;
use rhumb_destination::check::pluralize;
use rhumb_proxy::report::Reading;
use serde_json::json;
use table::Table;
use tokio::time::{Instant, timeout_at};

use crate::{
    admin_client::{
        conn::Agent,
        fan_out::{answered, ask_all, follow},
        flags::{AgentFlags, object_name},
    },
    columns::terminal_size,
    flags::Output,
    runtime::block_on,
    terminal::Progress,
};

/// How long the other nodes' readings are waited for, once one has come.
const GATHER: Duration = Duration::from_millis(250);

/// Show the Services that enrolled pods call, with each endpoint's rate, errors, latency and cost
#[derive(clap::Args)]
#[command(
    after_help = "A call is an HTTP request, a TCP connection or a failed connect. LATENCY is the
mean time to a reply's first bytes. COST is the balancer's peak EWMA of that,
raised by calls in flight and by failures; the cheaper endpoint is preferred.
Pods that are called by their own addresses are listed by workload.

On a terminal the table is live until Ctrl-C. Otherwise it is printed once.

Examples:
  rhumb top
  rhumb top -n shop --node aks-3
  rhumb top --seconds 10 -o json"
)]
pub struct Args {
    /// Only this namespace's Services
    #[arg(short, long, value_name = "NS", value_parser = object_name)]
    namespace: Option<String>,
    /// How long each reading covers
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..=60))]
    seconds: u64,
    /// Print one table, even on a terminal
    #[arg(long)]
    once: bool,
    /// How to print it
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    agents: AgentFlags,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let only = args.namespace.as_ref().map(|name| format!("&namespace={name}")).unwrap_or_default();
    let page = format!("/top?milliseconds={}{only}", args.seconds * 1000);
    let page = (page.as_str(), Duration::from_secs(args.seconds));
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    block_on(async {
        let (agents, _) = args.agents.find(None).await?;
        if args.output == Output::Text && stdout().is_terminal() && !args.once && !is_dumb {
            return live(agents, page).await;
        }
        let readings = ask_all::<Reading>(&agents, page, &Progress::new()).await;
        let (nodes, readings): (Vec<_>, Vec<_>) = answered(readings)?.into_iter().unzip();
        let (table, mut out) = (Table::new(&readings), anstream::stdout().lock());
        match args.output {
            Output::Text => writeln!(out, "{}", table.lines(80, usize::MAX).join("\n"))?,
            Output::Json => {
                let json = json!({"seconds": args.seconds, "nodes": nodes, "services": table.services, "direct": table.direct});
                writeln!(out, "{json:#}")?;
            }
        }
        Ok(())
    })
}

/// Draws over the last table. No mode of the terminal is changed, so there is none to restore.
async fn live(agents: Vec<Agent>, page: (&str, Duration)) -> anyhow::Result<()> {
    let count = agents.len();
    let (mut readings, mut latest) = (follow::<Reading>(agents, page).await?, BTreeMap::new());
    // Scrolls what was on the screen away, so that it is kept.
    write!(stdout(), "{}\x1b[Hmeasuring", "\n".repeat(terminal_size().1))?;
    stdout().flush()?;
    while let Some(first) = readings.recv().await {
        let (mut next, deadline) = (Some(first), Instant::now() + GATHER);
        while let Some((node, reading)) = next {
            latest.insert(node, reading);
            next = timeout_at(deadline, readings.recv()).await.ok().flatten();
        }
        let (width, height) = terminal_size();
        let (heard, seconds) = (latest.values().flatten(), page.1.as_secs());
        let nodes = format!("{} of {}", heard.clone().count(), pluralize(count, "node"));
        let mut lines = vec![format!("{nodes}, the last {seconds} s. Ctrl-C quits.")];
        lines.extend(Table::new(heard).lines(width, height.saturating_sub(2)));
        let mut text = lines.join("\x1b[K\n");
        if anstream::AutoStream::choice(&stdout()) == anstream::ColorChoice::Never {
            let plain = lines.iter().map(|line| anstream::adapter::strip_str(line).to_string());
            text = plain.collect::<Vec<_>>().join("\x1b[K\n");
        }
        write!(stdout(), "\x1b[H{text}\x1b[K\n\x1b[J")?;
        stdout().flush()?;
    }
    bail!("no agent is left to ask")
}
