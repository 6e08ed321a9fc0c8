//! `rhumb tap`: prints pods' connections and lookups as they happen.
//!
//! It follows the `/tap` page of each agent, and merges their lines.

use std::{
    collections::BTreeMap,
    io,
    io::{IsTerminal, Write},
    net::SocketAddr,
    num::NonZero,
    time::{Duration, SystemTime},
};

use anstyle::{AnsiColor, Style};
use anyhow::bail;
use rhumb_destination::{Name, check::pluralize};
use rhumb_proxy::report::{Decision, Event, Lookup};
use tokio::time::{Instant, timeout_at};

use crate::{
    admin_client::{
        fan_out::follow,
        flags::{AgentFlags, object_name},
    },
    flags::Output,
    runtime::block_on,
    terminal::{escaped, warn, wrap},
};

/// Stream each new outbound flow, the name that was looked up, and what rhumb decided
#[derive(clap::Args)]
#[command(
    after_help = "It shows flows that stay in the kernel too, and answers that get an alias. For an
observed pod it shows what would happen. Times are in UTC.

Examples:
  rhumb tap --from shop/test
  rhumb tap -n shop --class external
  rhumb tap --node aks-3 --seconds 60 -o json | jq .name"
)]
pub struct Args {
    /// Only this pod's flows
    #[arg(long, value_name = "NS/POD", conflicts_with = "namespace")]
    from: Option<Name>,
    /// Only those of this namespace's pods
    #[arg(short, long, value_name = "NS", value_parser = object_name)]
    namespace: Option<String>,
    /// Only flows of this class, and no lookups
    #[arg(long, value_parser = ["service", "endpoint", "external"])]
    class: Option<String>,
    /// Stop after this many flows
    #[arg(long, value_name = "N")]
    count: Option<NonZero<u64>>,
    /// Stop after this long
    #[arg(long, value_name = "SECONDS")]
    seconds: Option<NonZero<u32>>,
    /// How to print them; JSON is one object on each line
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    agents: AgentFlags,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(async {
        let page = match (&args.from, &args.namespace) {
            (Some(pod), _) => format!("/tap?from={pod}"),
            (_, Some(namespace)) => format!("/tap?namespace={namespace}"),
            _ => "/tap".into(),
        };
        let (agents, _) = args.agents.find(args.from.as_ref()).await?;
        let mut events = follow::<Event>(agents, (&page, Duration::ZERO)).await?;
        let seconds = args.seconds.map_or(u32::MAX, NonZero::get);
        let deadline = Instant::now() + Duration::from_secs(seconds.into());
        let (mut flows, mut tapped) = (0, BTreeMap::new());
        while args.count.is_none_or(|count| flows < count.get()) {
            let Ok(next) = timeout_at(deadline, events.recv()).await else { break };
            let Some((node, event)) = next else { bail!("no agent is left to tap") };
            match &event {
                None => {
                    tapped.remove(&node);
                    warn(&format!("lost the agent at {node}; connecting again"));
                }
                Some(Event::Pulse { pods, lost }) => {
                    let is_first = tapped.insert(node.clone(), *pods).is_none();
                    let advice =
                        if *pods == 0 { "; only enrolled and observed pods can be" } else { "" };
                    if is_first {
                        warn(&format!("tapping {} at {node}{advice}", pluralize(*pods, "pod")));
                    }
                    if *lost > 0 {
                        warn(&format!("{lost} events at {node} came too fast, and were lost"));
                    }
                }
                Some(event @ Event::Flow(Decision { class, .. }))
                    if args.class.as_ref().is_none_or(|only| only == class) =>
                {
                    flows += 1;
                    print(args.output, &node, event)?;
                }
                Some(event @ Event::Lookup(_)) if args.class.is_none() => {
                    print(args.output, &node, event)?
                }
                Some(_) => {}
            }
        }
        Ok(())
    })
}

fn print(output: Output, node: &str, event: &Event) -> anyhow::Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut out = anstream::stdout().lock();
    let (label, style, what, why) = match (output, event) {
        (Output::Text, Event::Flow(flow)) => {
            let colour = if flow.class == "external" { AnsiColor::Cyan } else { AnsiColor::Green };
            let colour = if flow.path == "refused" { AnsiColor::Red } else { colour };
            (flow.class.to_uppercase(), colour.on_default(), dialled(flow), decided(flow))
        }
        (Output::Text, Event::Lookup(lookup @ Lookup { from, name, address, .. })) => {
            let style = lookup
                .collides_with
                .as_ref()
                .map_or(Style::new(), |_| AnsiColor::Yellow.on_default());
            ("DNS".into(), style, format!("{from}: {name} is {address}"), told(lookup))
        }
        _ => {
            let mut json = serde_json::to_value(event)?;
            json.as_object_mut()
                .into_iter()
                .for_each(|all| all.retain(|_, value| !value.is_null()));
            (json["node"], json["unixMilliseconds"]) =
                (node.into(), (now.as_millis() as u64).into());
            return Ok(writeln!(out, "{json}")?);
        }
    };
    // In a pipe each event is one line, for grep.
    let text = match io::stdout().is_terminal() {
        true => {
            [wrap(&what, 18, "  "), wrap(&why, 18, "  ")].concat().join(&format!("\n{:18}", ""))
        }
        false => escaped(&format!("{what}; {why}")),
    };
    let (s, label) = (now.as_secs(), escaped(&label));
    let time = format!("{:02}:{:02}:{:02}", s / 3600 % 24, s / 60 % 60, s % 60);
    Ok(writeln!(out, "{time} {style}{label:<8}{style:#} {text}")?)
}

fn dialled(Decision { from, name, target, protocol, .. }: &Decision) -> String {
    let protocol = if protocol == "tcp" { String::new() } else { format!("/{protocol}") };
    match name.as_ref().zip(target.parse::<SocketAddr>().ok()) {
        Some((name, to)) => format!("{from} -> {name}:{}{protocol} ({})", to.port(), to.ip()),
        None => format!("{from} -> {target}{protocol}"),
    }
}

fn decided(flow: &Decision) -> String {
    let path = match flow.path.as_str() {
        "kube-proxy" => "left to kube-proxy",
        "past-kube-proxy" => "sent past kube-proxy",
        "as-dialled" => "sent as dialled",
        "sidecar" => "left to its sidecar",
        other => other,
    };
    let parts = [
        Some(if flow.observed { format!("would be {path}") } else { path.into() }),
        flow.service.as_ref().map(|service| format!("Service {service}")),
        flow.pod.as_ref().map(|pod| format!("pod {pod}")),
        flow.shadows.as_ref().map(|service| format!("shadows {service}")),
        flow.rule.clone(),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn told(lookup: &Lookup) -> String {
    match (&lookup.alias, &lookup.collides_with) {
        (Some(alias), _) if lookup.observed => format!("the pod would be told {alias}"),
        (Some(alias), _) => format!("the pod is told {alias}"),
        (None, service) => format!("collides with Service {}", service.as_deref().unwrap_or("?")),
    }
}
