//! `rhumb check`: audits a cluster for address collisions, and for whatever else would stop rhumb.
//!
//! It reads the cluster and prints the findings. `rhumb-destination-check` makes them.

use std::{collections::BTreeSet, io, io::Write, process::ExitCode, time::SystemTime};

use anstyle::{AnsiColor, Style};
use clap::{CommandFactory, Parser};
use rhumb_destination::{
    Settings, check,
    check::{Finding, Host, Inventory, Level, ProxyMode, Report, Scope, pluralize, yaml},
    masquerade::Masquerade,
};

use crate::{
    admin_client::flags::{AgentFlags, NoAgent},
    error::bad_input,
    flags::{ManifestsFlag, PolicyFlags},
    inventory::InventoryFlags,
    runtime::block_on,
    status,
    terminal::{Progress, wrap, wrap_command},
};

/// Without `--all`: the most items under a finding, findings of one kind, and lines of the policy.
const ITEMS: usize = 6;
const ALIKE: usize = 10;
const POLICY_LINES: usize = 24;

/// Find hosts that collide with Services, and print the policy that fixes them
#[derive(clap::Args)]
#[command(
    after_help = "It changes nothing, and works before rhumb is installed. Policy flags are tried
on top of what is in force. The exit code is 1 if it finds a failure.

Examples:
  rhumb check --hosts onprem.txt
  rhumb check bar.onprem:443 10.0.121.0/24 -o json
  rhumb check --hosts onprem.csv --exclude-cidr 10.0.121.0/24
  rhumb check --hosts db.onprem -o policy | kubectl apply -f -

  kubectl get svc,endpointslices,po,no,ns,netpol,ds,deploy,cm -A -o json >dump
  rhumb check --manifests dump --service-cidr 10.0.0.0/16 --hosts onprem.txt

From Kubernetes 1.33, add servicecidrs and ipaddresses to the dump, and once
rhumb is installed, outboundpolicies. docs/check.md lists what else it can read."
)]
pub struct Args {
    #[command(flatten)]
    inventory: InventoryFlags,
    /// kube-proxy's mode, where the cluster's objects do not show it
    #[arg(long, value_name = "MODE")]
    kube_proxy_mode: Option<Mode>,
    /// Leave nothing out of long lists
    #[arg(long)]
    all: bool,
    /// How to print the result; `policy` is only the OutboundPolicy
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    policy: PolicyFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    Iptables,
    Nftables,
    Ipvs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
    Policy,
}

/// The destination service's flags, which hold the chart's values.
#[derive(Parser)]
#[command(no_binary_name = true)]
struct Chart {
    /// Only because a policy flag conflicts with it.
    #[command(flatten)]
    _source: ManifestsFlag,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let report = gather(args)?;
    let (failures, warnings) = (report.count(Level::Fail), report.count(Level::Warn));
    let mut out = anstream::stdout().lock();
    let written = match args.output {
        Output::Text => text(&mut out, &report, args.all),
        Output::Policy => match &report.policy {
            Some(policy) => cautions(&report, args.all).and(write!(out, "{}", yaml(policy))),
            None => writeln!(
                io::stderr(),
                "There is no policy to print. Run check without -o to see why."
            ),
        },
        Output::Json => {
            let mut json = serde_json::to_value(&report)?;
            (json["failures"], json["warnings"]) = (failures.into(), warnings.into());
            writeln!(out, "{json:#}")
        }
    };
    match written {
        // The verdict stands though the reader has seen enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::from(u8::from(failures > 0))),
    }
}

/// Every source of findings is read here. Whatever else is asked adds to `Report::findings`.
fn gather(args: &Args) -> anyhow::Result<Report> {
    let (mut settings, mut hosts) =
        (args.policy.settings()?, args.inventory.hosts(Host::read_with_unparsed)?);
    settings.masquerade = args.policy.masquerade_config.as_deref().map(Masquerade::read);
    if !args.policy.masquerade_config_map.is_empty() {
        settings.masquerade.get_or_insert_default();
    }
    let progress = Progress::new();
    let inventory = args.inventory.inventory(
        Scope::Everything,
        !settings.service_cidrs.is_empty(),
        &progress,
    )?;
    add_chart_values(&mut settings, &inventory)?;
    hosts.extend(inventory.mentioned_hosts(&settings.cluster_domain));
    let hosts = args.inventory.resolve(hosts, &progress);
    let mode = args.kube_proxy_mode.map(|mode| match mode {
        Mode::Iptables => ProxyMode::Iptables,
        Mode::Nftables => ProxyMode::Nftables,
        Mode::Ipvs => ProxyMode::Ipvs,
    });
    let mut report = check::check(&inventory, &settings, mode, &hosts, SystemTime::now());
    let unknown_keys =
        args.policy.masquerade_config.iter().flat_map(|path| Masquerade::warnings(path));
    report
        .findings
        .extend(unknown_keys.map(|warning| Finding::new(Level::Warn, "masquerade", warning)));
    if let Some(agents) = inventory.agents_namespace().map(AgentFlags::in_namespace) {
        let said =
            BTreeSet::from_iter(report.findings.iter().flat_map(|finding| finding.items.clone()));
        report.findings.extend(match block_on(status::gather(&agents, &progress)) {
            Ok(mut statuses) => {
                // The agents see the same mistakes.
                for status in statuses.iter_mut().flat_map(|(_, status)| status) {
                    status.problems.retain(|problem| !said.contains(problem));
                }
                rhumb_proxy::check_agents(&statuses)
            }
            // That is among the findings already.
            Err(error) if error.is::<NoAgent>() => Vec::new(),
            Err(_) => vec![
                Finding::new(
                    Level::Warn,
                    "status",
                    "the agents could not be asked about their rules",
                )
                .fix("`rhumb status` says why, and what to do"),
            ],
        });
    }
    Ok(report)
}

/// Puts the installed chart's values under the user's own flags.
fn add_chart_values(settings: &mut Settings, inventory: &Inventory) -> anyhow::Result<()> {
    let command = Chart::command();
    let is_policy = |word: &&str| {
        let name = word.strip_prefix("--").and_then(|flag| flag.split('=').next());
        command.get_arguments().any(|known| name.is_some() && known.get_long() == name)
    };
    let words = inventory.chart_arguments();
    let chart =
        Chart::try_parse_from(words.iter().copied().filter(is_policy)).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.lines().next().unwrap_or_default().trim_start_matches("error: ");
            bad_input(format!("the destination service's flags are bad: {}", cause.escape_debug()))
        })?;
    let (chart, default) = (chart.policy.settings()?, Settings::default());
    settings.exclude.extend(chart.exclude);
    settings.external_domains.extend(chart.external_domains);
    settings.cluster_networks.extend(chart.cluster_networks);
    settings.shadow_all_services |= chart.shadow_all_services;
    settings.cloak |= chart.cloak;
    settings.keep_pod_address |= chart.keep_pod_address;
    settings.disabled |= chart.disabled;
    if settings.mtls == default.mtls {
        settings.mtls = chart.mtls;
    }
    if settings.service_cidrs.is_empty() {
        settings.service_cidrs = chart.service_cidrs;
    }
    if settings.cluster_domain == default.cluster_domain {
        settings.cluster_domain = chart.cluster_domain;
    }
    if settings.alias_prefixes == default.alias_prefixes {
        settings.alias_prefixes = chart.alias_prefixes;
    }
    if words.iter().any(|word| word.starts_with("--masquerade-config")) {
        settings.masquerade.get_or_insert_default();
    }
    Ok(())
}

/// What applying the policy would cost, for one who pipes it to kubectl.
fn cautions(report: &Report, all: bool) -> io::Result<()> {
    let mut err = anstream::stderr().lock();
    (report.findings.iter())
        .filter(|finding| {
            ["shadowed", "source-address", "cloak", "too-wide", "network-policy-alias"]
                .contains(&finding.check)
        })
        .try_for_each(|finding| paragraph(&mut err, finding, if all { usize::MAX } else { ITEMS }))
}

fn text(out: &mut impl Write, report: &Report, all: bool) -> io::Result<()> {
    let most = |limit| if all { usize::MAX } else { limit };
    for alike in report.findings.chunk_by(|a, b| (a.check, a.level) == (b.check, b.level)) {
        for finding in alike.iter().take(most(ALIKE)) {
            paragraph(out, finding, most(ITEMS))?;
        }
        if let Some(rest @ 1..) = alike.len().checked_sub(most(ALIKE)) {
            let more = format!("{rest} more like that; --all lists them");
            paragraph(out, &Finding::new(alike[0].level, alike[0].check, more), 0)?;
        }
    }
    match report.policy.as_ref().map(yaml) {
        Some(policy) if policy.lines().count() <= most(POLICY_LINES) => {
            writeln!(out, "\nThe policy that fixes this (-o policy prints only it):\n\n{policy}")?;
        }
        Some(_) => writeln!(out, "\nThe policy that fixes this is long; -o policy prints it.\n")?,
        None => {}
    }
    let [failures, warnings] = [(Level::Fail, "failure"), (Level::Warn, "warning")]
        .map(|(level, noun)| pluralize(report.count(level), noun));
    writeln!(out, "{failures}, {warnings}. Nothing was changed.")
}

/// Whether the fix is a command to paste, and not a sentence. A finding about several objects has no one command.
fn is_fixed_by_command(finding: &Finding) -> bool {
    ["install", "network-policy-alias"].contains(&finding.check) && finding.items.is_empty()
}

fn paragraph(out: &mut impl Write, finding: &Finding, most: usize) -> io::Result<()> {
    let (label, style) = match finding.level {
        Level::Ok => ("ok", AnsiColor::Green.on_default()),
        Level::Warn => ("warn", AnsiColor::Yellow.on_default()),
        Level::Fail => ("FAIL", AnsiColor::Red.on_default().bold()),
    };
    // What is well needs no list.
    let most = if finding.level == Level::Ok && most != usize::MAX { 0 } else { most };
    let mut lines = wrap(&finding.message, 6, "");
    for item in finding.items.iter().take(most) {
        lines.extend(wrap(item, 8, "  ").into_iter().map(|line| format!("  {line}")));
    }
    if let Some(rest @ 1..) = finding.items.len().checked_sub(most).filter(|_| most > 0) {
        lines.push(format!("  and {rest} more; --all lists them"));
    }
    match &finding.fix {
        Some(command) if is_fixed_by_command(finding) => {
            lines.extend(wrap_command(command, 8).into_iter().map(|line| format!("  {line}")));
        }
        Some(fix) => lines.extend(wrap(&format!("fix: {fix}"), 6, "     ")),
        None => {}
    }
    for (i, line) in lines.iter().enumerate() {
        let (label, style) = if i == 0 { (label, style) } else { ("", Style::new()) };
        writeln!(out, "{style}{label:<4}{style:#}  {line}")?;
    }
    Ok(())
}
