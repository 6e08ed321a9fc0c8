//! `rhumb stat`: rates, errors and latencies of the last minutes, and where calls have failed.
//!
//! It asks every agent for its `/calls` page. `rhumb_traffic::stat` adds them up.

use std::{fmt::Write as _, io::Write, str::FromStr};

use anstyle::Style;
use rhumb_destination::{check::pluralize, short_kind};
use rhumb_traffic::{
    Resource,
    pages::CallsPage,
    stat::{Failure, Figures, GroupBy, Row, failures, rows},
};
use serde_json::json;

use crate::{
    admin_client::{
        calls::CallFlags,
        fan_out::{Gathered, gather},
        flags::AgentFlags,
    },
    columns::{Columns, bytes, percent, rate, terminal_size, time},
    error::bad_input,
    flags::Output,
    terminal::wrap,
};

/// How many groups of failed calls are described, without `--all`.
const LISTED_FAILURES: usize = 3;

/// Show rates, errors and latencies by workload, Service, route, pod or caller
#[derive(clap::Args)]
#[command(
    after_help = "The agents keep the last ten minutes, so it answers at once. Below the table it
names the caller, route and pod of the calls that have failed most.

Examples:
  rhumb stat
  rhumb stat deploy/api -n shop
  rhumb stat route --to svc/api
  rhumb stat pod --from deploy/traefik --seconds 300
  rhumb stat caller --to sts/db -o json"
)]
pub struct Args {
    /// What each row is: workload, service, route, pod or caller. Or one resource, as for --to
    #[arg(value_name = "BY", default_value = "workload")]
    subject: Subject,
    #[command(flatten)]
    calls: CallFlags,
    /// How far back to look
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(5..=600))]
    seconds: u32,
    /// Describe every group of failed calls
    #[arg(long)]
    all: bool,
    /// How to print it
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    agents: AgentFlags,
}

#[derive(Clone)]
struct Subject {
    by: GroupBy,
    only: Option<Resource>,
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(kind) = text.rsplit('/').nth(1) {
            let only: Resource = text.parse()?;
            let by = match short_kind(kind) {
                Some("svc") => GroupBy::Service,
                Some("pod") => GroupBy::Pod,
                _ if only.only_pod().is_some() => GroupBy::Pod,
                _ => GroupBy::Workload,
            };
            return Ok(Self { by, only: Some(only) });
        }
        let by = match short_kind(text).unwrap_or(text.trim_end_matches('s')) {
            "workload" | "deploy" => GroupBy::Workload,
            "svc" => GroupBy::Service,
            "route" => GroupBy::Route,
            "pod" => GroupBy::Pod,
            "caller" => GroupBy::Caller,
            _ => return Err("expected workload, service, route, pod or caller, or a resource such as deploy/api".into()),
        };
        Ok(Self { by, only: None })
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let Subject { by, only } = args.subject.clone();
    if let Some((only, to)) = only.as_ref().zip(args.calls.to.as_ref()) {
        return Err(bad_input(format!(
            "both name who is called; for its calls to {to}, give `--from {only} --to {to}`"
        )));
    }
    let calls = CallFlags { to: only.or(args.calls.to.clone()), ..args.calls.clone() };
    let page = calls.page("/calls", &[("seconds", args.seconds.to_string())]);
    let Gathered { nodes, pages, .. } = gather::<CallsPage>(&args.agents, &page)?;
    let seconds = pages.iter().map(|page| page.seconds).fold(0.0, f64::max);
    let (rows, failures, mut out) = (rows(&pages, by), failures(&pages), anstream::stdout().lock());
    if args.output == Output::Json {
        let json = json!({"seconds": seconds, "nodes": nodes, "rows": rows, "failures": failures});
        return Ok(writeln!(out, "{json:#}")?);
    }
    let period = format!("the last {seconds:.0} s, on {}", pluralize(nodes.len(), "node"));
    let tables = [requests(&rows, by), connections(&rows, by)];
    let tables = Vec::from_iter(tables.iter().filter_map(|table| table.text(terminal_size().0)));
    if tables.is_empty() {
        return Ok(writeln!(out, "No such call in {period}.\n`rhumb edges` looks further back.")?);
    }
    write!(out, "In {period}:\n{}", tables.join("\n"))?;
    Ok(write!(
        out,
        "{}",
        describe(&failures, if args.all { usize::MAX } else { LISTED_FAILURES })?
    )?)
}

fn title(by: GroupBy) -> &'static str {
    match by {
        GroupBy::Workload => "WORKLOAD",
        GroupBy::Service => "SERVICE",
        GroupBy::Route => "SERVICE AND ROUTES",
        GroupBy::Pod => "POD",
        GroupBy::Caller => "CALLER",
    }
}

fn requests(rows: &[Row], by: GroupBy) -> Columns {
    let mut table = Columns::new(&[title(by)], &["REQ/S", "ERRORS", "P50", "P95", "P99", "MTLS"]);
    let mut listed = Vec::from_iter(rows.iter().filter_map(|row| Some((row, row.http.as_ref()?))));
    listed.sort_by_key(|(row, _)| &row.parent);
    let mut last_parent = None;
    for (Row { name, parent, .. }, figures) in listed {
        if let Some(parent) =
            parent.as_ref().filter(|parent| last_parent.replace(*parent) != Some(parent))
        {
            table.push(false, vec![parent.clone()]);
        }
        let indent = if parent.is_some() { "  " } else { "" };
        let [p50, p95, p99] =
            [figures.p50_seconds, figures.p95_seconds, figures.p99_seconds].map(time);
        let (calls, errors) = (rate(figures.calls_per_second), percent(figures.error_ratio));
        table.push(
            figures.failures > 0,
            vec![format!("{indent}{name}"), calls, errors, p50, p95, p99, mtls(figures)],
        );
    }
    table
}

fn connections(rows: &[Row], by: GroupBy) -> Columns {
    let mut table =
        Columns::new(&[title(by)], &["CONN/S", "ERRORS", "OPEN", "SENT/S", "RECV/S", "MTLS"]);
    for (name, figures) in rows.iter().filter_map(|row| Some((&row.name, row.tcp.as_ref()?))) {
        let [sent, received] = [figures.sent_bytes_per_second, figures.received_bytes_per_second]
            .map(|rate| if rate > 0.0 { bytes(rate) } else { "-".into() });
        let (calls, errors) = (rate(figures.calls_per_second), percent(figures.error_ratio));
        let open = figures.open_connections.to_string();
        table.push(
            figures.failures > 0,
            vec![name.clone(), calls, errors, open, sent, received, mtls(figures)],
        );
    }
    table
}

fn mtls(figures: &Figures) -> String {
    match figures.mtls_ratio {
        None => "-",
        Some(..=0.0) => "no",
        Some(1.0..) => "yes",
        Some(_) => "some",
    }
    .into()
}

/// Every name is whole here, where the table may have had to cut it.
fn describe(failures: &[Failure], most: usize) -> Result<String, std::fmt::Error> {
    let (mut text, bold) = (String::new(), Style::new().bold());
    for failure in failures.iter().take(most) {
        let Failure { from, to, service, port, route, pod, calls, failures, results } = failure;
        writeln!(text, "\n{bold}{failures} of {calls} failed{bold:#}")?;
        let results = results.iter().map(|(result, count)| match results.len() {
            1 => result.clone(),
            _ => format!("{result} ({count})"),
        });
        let service =
            service.as_ref().map(|service| format!(", Service {service}")).unwrap_or_default();
        for (label, value) in [
            ("from", Some(from.clone())),
            ("to", Some(format!("{to}:{port}{service}"))),
            ("route", route.clone()),
            ("pod", pod.clone()),
            ("with", Some(Vec::from_iter(results).join("; "))),
        ] {
            for (index, line) in value.iter().flat_map(|value| wrap(value, 9, "")).enumerate() {
                writeln!(text, "  {:<7}{line}", if index == 0 { label } else { "" })?;
            }
        }
    }
    if let left_out @ 1.. = failures.len().saturating_sub(most) {
        writeln!(
            text,
            "\nand {} of failed calls; --all describes them",
            pluralize(left_out, "more group")
        )?;
    }
    Ok(text)
}
