//! Puts the question to the agent that serves the pod.
//!
//! `rhumb explain` does this unless it is given a source of its own, since only the agent can look a
//! name up as the pod would.

use std::{fmt::Write, net::SocketAddr, time::Duration};

use rhumb_destination::{ExplainTarget, Target};
use rhumb_policy::Domain;
use rhumb_proxy::report::Explained;

use super::args::Args;
use crate::terminal::Progress;

pub async fn ask(args: &Args) -> anyhow::Result<Explained> {
    let progress = Progress::new();
    progress.say("looking for the agent");
    let (agents, placement) = args.agents.find(args.from.as_ref()).await?;
    let (mut query, mut target, mut note) = (String::new(), args.target.clone(), None);
    let mut add = |key: &str, value: &dyn ToString| write!(query, "&{key}={}", value.to_string());
    args.from.iter().try_for_each(|pod| add("from", pod))?;
    args.address.iter().try_for_each(|address| add("address", address))?;
    args.nameserver.iter().try_for_each(|address| add("nameserver", address))?;
    if let Some(pod) = &placement {
        if args.nameserver.is_empty() {
            add("dnsPolicy", &pod.dns_policy)?;
            pod.nameservers.iter().try_for_each(|address| add("nameserver", address))?;
        }
        pod.search
            .iter()
            .flat_map(|text| text.parse::<Domain>())
            .try_for_each(|d| add("search", &d))?;
        pod.ndots.iter().try_for_each(|ndots| add("ndots", ndots))?;
        if let (ExplainTarget::Name(name, port, protocol), None) = (&args.target, args.address)
            && let Some((_, address)) = pod.hosts.iter().find(|(host, _)| host == name.as_str())
        {
            let address = SocketAddr::new(*address, *port);
            target = ExplainTarget::Address(Target { address, protocol: *protocol });
            note = Some(format!(
                "{name} is in the pod's hostAliases, so it is never looked up or given an alias"
            ));
        }
    }
    progress.say(&format!("asking the agent at {}", agents[0].name()));
    let page = format!("/explain?target={target}{query}");
    let mut answer: Explained = agents[0].ask(&page, Duration::ZERO).await?;
    answer.explanation.notes.extend(note);
    Ok(answer)
}
