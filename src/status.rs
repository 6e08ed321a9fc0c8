//! `rhumb status`: prints what each agent says of itself and its pods.
//!
//! `rhumb check` gathers the same statuses through this module.

use std::{io, io::Write, time::Duration};

use anstyle::{AnsiColor, Style};
use anyhow::ensure;
use rhumb_destination::{EnrolmentStatus, check::pluralize};
use rhumb_proxy::report::{PodStatus, Status};
use serde_json::json;

use crate::{
    admin_client::{
        fan_out::ask_all,
        flags::{AgentFlags, object_name},
    },
    flags::Output,
    runtime::block_on,
    terminal::{Progress, wrap},
};

/// Without `--all`, the most rows of one kind under a node.
const LISTED: usize = 10;

/// Show each agent's state, its pods, and what observe mode has found
#[derive(clap::Args)]
#[command(after_help = "The exit code is 1 if an agent is not ready, is stale or does not answer.

Examples:
  rhumb status
  rhumb status -n shop --all
  rhumb status --node aks-3 -o json
  rhumb status --agent 127.0.0.1:9440")]
pub struct Args {
    /// Show only this namespace's pods and findings
    #[arg(short, long, value_name = "NS", value_parser = object_name)]
    namespace: Option<String>,
    /// List every pod and finding
    #[arg(long)]
    all: bool,
    /// How to print it
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    agents: AgentFlags,
}

/// Each agent's name, and its status or why there is none. An error is one that they all share.
pub async fn gather(
    flags: &AgentFlags,
    progress: &Progress,
) -> anyhow::Result<Vec<(String, Result<Status, String>)>> {
    progress.say("looking for the agents");
    let (agents, _) = flags.find(None).await?;
    let mut all = ask_all::<Status>(&agents, ("/status", Duration::ZERO), progress).await;
    let failure = |answer: &anyhow::Result<_>| answer.as_ref().err().map(ToString::to_string);
    let first = all.first().and_then(|(_, answer)| failure(answer));
    if first.is_some() && all.iter().all(|(_, answer)| failure(answer) == first) {
        all.swap_remove(0).1?;
    }
    Ok(all.into_iter().map(|(name, answer)| (name, answer.map_err(|e| e.to_string()))).collect())
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut all = block_on(async { gather(&args.agents, &Progress::new()).await })?;
    if let Some(namespace) = &args.namespace {
        let is_there = |pod: &str| pod.split('/').next() == Some(namespace);
        for status in all.iter_mut().flat_map(|(_, status)| status) {
            status.pods.retain(|pod| is_there(&pod.name));
            status.findings.retain(|finding| is_there(&finding.pod));
        }
    }
    let mut out = anstream::stdout().lock();
    match args.output {
        Output::Text => {
            for (i, (name, status)) in all.iter().enumerate() {
                write!(out, "{}", if i == 0 { "" } else { "\n" })?;
                text(&mut out, name, status, args.all)?;
            }
        }
        Output::Json => {
            let agents = all.iter().map(|(node, status)| match status {
                Ok(status) => json!(status),
                Err(error) => json!({"node": node, "error": error}),
            });
            writeln!(out, "{:#}", json!({"agents": agents.collect::<Vec<_>>()}))?;
        }
    }
    let unwell = all.iter().filter(|(_, s)| s.as_ref().ok().is_none_or(|s| s.fault.is_some()));
    let count = unwell.count();
    ensure!(count == 0, "{count} of {} not ready", pluralize(all.len(), "agent"));
    let count =
        all.iter().flat_map(|(_, status)| status).filter(|status| status.is_stale()).count();
    ensure!(count == 0, "{count} of {} with no updates", pluralize(all.len(), "agent"));
    Ok(())
}

fn text(
    out: &mut impl Write,
    name: &str,
    status: &Result<Status, String>,
    all: bool,
) -> io::Result<()> {
    let (bold, plain) = (Style::new().bold(), Style::new());
    let [red, green, yellow] =
        [AnsiColor::Red, AnsiColor::Green, AnsiColor::Yellow].map(AnsiColor::on_default);
    let (name, word, style) = match status {
        Ok(status @ Status { fault: None, .. }) if status.is_stale() => {
            (status.node.as_str(), "STALE", red)
        }
        Ok(status @ Status { fault: None, .. }) => (status.node.as_str(), "ready", green),
        Ok(status) => (status.node.as_str(), "NOT READY", red),
        Err(_) => (name, "NO ANSWER", red),
    };
    let about = status.as_ref().map_or(String::new(), |status| {
        let synced =
            status.synced_seconds_ago.map_or("not synced".into(), |s| format!("synced {s} s ago"));
        format!(", {synced}, {}, rhumb {}", pluralize(status.services, "Service"), status.version)
    });
    let escaped = crate::terminal::escaped;
    writeln!(out, "{bold}{}{bold:#}  {style}{word}{style:#}{}", escaped(name), escaped(&about))?;
    let mut rows = |label: &str, style: Style, mut texts: Vec<String>| {
        if !all && texts.len() > LISTED {
            let rest = texts.split_off(LISTED - 1).len();
            texts.push(format!("and {rest} more; --all lists them"));
        }
        let lines = texts.iter().flat_map(|text| wrap(text, 12, "  "));
        lines.enumerate().try_for_each(|(i, line)| {
            writeln!(out, "  {style}{:<9}{style:#} {line}", if i == 0 { label } else { "" })
        })
    };
    let status = match status {
        Ok(status) => status,
        Err(error) => return rows("error", red, vec![error.clone()]),
    };
    rows("fault", red, Vec::from_iter(status.fault.clone()))?;
    let disabled = status.disabled.then(|| "the kill switch is on, so no pod is enrolled".into());
    rows("problem", yellow, disabled.into_iter().chain(status.problems.clone()).collect())?;
    let policies = Some(status.policies.join(", ")).filter(|names| !names.is_empty());
    rows("policy", plain, vec![policies.unwrap_or("none".into())])?;
    let listed = status.pods.iter().filter(|pod| all || needs_attention(pod));
    rows("pods", plain, [summary(&status.pods)].into_iter().chain(listed.map(describe)).collect())?;
    let earlier = status.earlier_masquerades.iter().filter(|_| status.decides_sources);
    rows(
        "nat",
        yellow,
        earlier.map(|chain| format!("{chain} masquerades before rhumb does")).collect(),
    )?;
    rows("collides", yellow, status.collisions.clone())?;
    let findings = status.findings.iter().map(|finding| {
        let times =
            if finding.count == 1 { "once".into() } else { format!("{} times", finding.count) };
        format!("{}: {} ({times})", finding.pod, finding.message)
    });
    let left_out = (status.findings_left_out > 0).then(|| {
        format!(
            "{} more findings were not kept; `rhumb tap` shows them live",
            status.findings_left_out
        )
    });
    rows("observed", yellow, findings.chain(left_out).collect())
}

fn needs_attention(pod: &PodStatus) -> bool {
    use EnrolmentStatus::{BesideSidecar, ByName, Enrolled, Observed};
    !matches!(pod.enrolment(), Enrolled | BesideSidecar | ByName | Observed)
}

fn summary(pods: &[PodStatus]) -> String {
    let with_mtls = pods.iter().filter(|pod| pod.identity.is_some()).count();
    let counts = ["enrolled", "observed", "degraded", "failed", "skipped"]
        .map(|word| (pods.iter().filter(|pod| pod.enrolment().label() == word).count(), word));
    let counts =
        counts.into_iter().chain([(with_mtls, "with mTLS")]).filter(|(count, _)| *count > 0);
    let parts: Vec<_> = counts.map(|(count, word)| format!("{count} {word}")).collect();
    if parts.is_empty() { "none enrolled or observed".into() } else { parts.join(", ") }
}

fn describe(pod: &PodStatus) -> String {
    let dns = if pod.captures_dns { ", DNS captured" } else { "" };
    let left = pod.certificate_seconds_left.map(|s| format!(", certificate has {} min", s / 60));
    format!("{}: {}{dns}{}", pod.name, pod.status, left.unwrap_or_default())
}
