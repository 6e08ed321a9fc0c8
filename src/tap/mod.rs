//! `rhumb tap`: prints pods' connections and lookups, or their HTTP requests, as they happen.
//!
//! It follows the `/tap` or the `/requests` page of each agent, and merges their lines. [`flows`] and [`requests`]
//! put each into words, and [`line`] prints them.

mod flows;
mod line;
mod requests;

use std::{collections::BTreeSet, num::NonZero, time::Duration};

use anyhow::bail;
use rhumb_destination::check::pluralize;
use rhumb_traffic::Resource;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout_at};

use self::{
    line::{Heard, print_json},
    requests::RequestFlags,
};
use crate::{
    admin_client::{calls::CallFlags, fan_out::follow, flags::AgentFlags},
    error::bad_input,
    flags::Output,
    runtime::block_on,
    terminal::warn,
};

/// Stream each new outbound flow and what rhumb decided, or each HTTP request
#[derive(clap::Args)]
#[command(
    after_help = "It shows flows that stay in the kernel too, and answers that get an alias. For an
observed pod it shows what would happen. Times are in UTC.

With --requests it shows each HTTP request as it ends, and no header or query
unless asked.

Examples:
  rhumb tap --from shop/test
  rhumb tap -n shop --class external
  rhumb tap --requests --from deploy/traefik --errors
  rhumb tap --requests --to svc/api --path /checkout --show-header x-request-id
  rhumb tap --node aks-3 --seconds 60 -o json | jq .name"
)]
pub struct Args {
    #[command(flatten)]
    calls: CallFlags,
    /// Show HTTP requests in place of flows
    #[arg(long, conflicts_with = "class")]
    requests: bool,
    /// Only flows of this class, and no lookups
    #[arg(long, value_parser = ["service", "endpoint", "external"])]
    class: Option<String>,
    /// Stop after this many flows or requests
    #[arg(long, value_name = "N")]
    count: Option<NonZero<u64>>,
    /// Stop after this long
    #[arg(long, value_name = "SECONDS")]
    seconds: Option<NonZero<u32>>,
    /// How to print them; JSON is one object on each line
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    request: RequestFlags,
    #[command(flatten)]
    agents: AgentFlags,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if args.requests {
        return block_on(stream(
            args,
            &args.calls.page("/requests", &args.request.query()),
            requests::hear,
        ));
    }
    if args.calls.to.is_some() {
        return Err(bad_input("--to selects requests, so give --requests too"));
    }
    block_on(stream(args, &args.calls.page("/tap", &[]), |event| {
        flows::hear(event, args.class.as_deref())
    }))
}

async fn stream<T>(args: &Args, page: &str, hear: impl Fn(&T) -> Heard) -> anyhow::Result<()>
where
    T: DeserializeOwned + Serialize + Send + 'static,
{
    let pod = args.calls.filter().from.as_ref().and_then(Resource::only_pod);
    let (agents, _) = args.agents.find(pod.as_ref()).await?;
    let (count, mut events) = (agents.len(), follow::<T>(agents, (page, Duration::ZERO)).await?);
    let seconds = args.seconds.map_or(u32::MAX, NonZero::get);
    let deadline = Instant::now() + Duration::from_secs(seconds.into());
    let (mut calls, mut tapped, mut tapped_pods) = (0, BTreeSet::new(), 0);
    while args.count.is_none_or(|count| calls < count.get()) {
        let Ok(next) = timeout_at(deadline, events.recv()).await else { break };
        let Some((node, event)) = next else { bail!("no agent is left to tap") };
        let Some(event) = event else {
            tapped.remove(&node);
            warn(&format!("lost the agent at {node}; connecting again"));
            continue;
        };
        let line = match hear(&event) {
            Heard::Call(line) => {
                calls += 1;
                line
            }
            Heard::Lookup(line) => line,
            Heard::Pulse { pods, lost } => {
                if tapped.insert(node.clone()) {
                    tapped_pods += pods;
                    let is_futile = tapped_pods == 0 && tapped.len() == count;
                    let advice =
                        if is_futile { "; only enrolled and observed pods can be" } else { "" };
                    warn(&format!("tapping {} at {node}{advice}", pluralize(pods, "pod")));
                }
                if lost > 0 {
                    warn(&format!("{lost} events at {node} came too fast, and were lost"));
                }
                continue;
            }
            Heard::Nothing => continue,
        };
        match args.output {
            Output::Text => line.print()?,
            Output::Json => print_json(&node, &event)?,
        }
    }
    Ok(())
}
