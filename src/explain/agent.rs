//! Puts the question to the agent that serves the pod.
//!
//! `rhumb explain` does this unless it is given a source of its own, since only the agent can look a
//! name up as the pod would.

use std::{
    fmt::Write,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use rhumb_destination::{ExplainTarget, Name, ROUTED_NOTE, RouteExplanation, Target};
use rhumb_policy::Domain;
use rhumb_proxy::report::Explained;

use super::{args::Args, route};
use crate::{
    admin_client::{conn::Agent, flags::AgentFlags},
    terminal::Progress,
};

/// What is asked about a connection.
pub struct Question<'a> {
    pub from: Option<&'a Name>,
    pub target: &'a ExplainTarget,
    pub address: Option<IpAddr>,
    pub nameservers: &'a [IpAddr],
}

/// Also returns the agent that has answered.
pub async fn ask_about_connection(
    flags: &AgentFlags,
    question: Question<'_>,
    progress: &Progress,
) -> anyhow::Result<(Explained, Agent)> {
    progress.say("looking for the agent");
    let (mut agents, placement) = flags.find(question.from).await?;
    let (mut query, mut target, mut note) = (String::new(), question.target.clone(), None);
    let mut add = |key: &str, value: &dyn ToString| write!(query, "&{key}={}", value.to_string());
    question.from.iter().try_for_each(|pod| add("from", pod))?;
    question.address.iter().try_for_each(|address| add("address", address))?;
    question.nameservers.iter().try_for_each(|address| add("nameserver", address))?;
    if let Some(pod) = &placement {
        if question.nameservers.is_empty() {
            add("dnsPolicy", &pod.dns_policy)?;
            pod.nameservers.iter().try_for_each(|address| add("nameserver", address))?;
        }
        pod.search
            .iter()
            .flat_map(|text| text.parse::<Domain>())
            .try_for_each(|d| add("search", &d))?;
        pod.ndots.iter().try_for_each(|ndots| add("ndots", ndots))?;
        if let (ExplainTarget::Name(name, port, protocol), None) =
            (question.target, question.address)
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
    Ok((answer, agents.swap_remove(0)))
}

pub async fn ask(args: &Args) -> anyhow::Result<(Explained, Option<RouteExplanation>)> {
    let (from, target) = (args.from.as_ref(), &args.target.connection);
    let question = Question { from, target, address: args.address, nameservers: &args.nameserver };
    let (answer, agent) = ask_about_connection(&args.agents, question, &Progress::new()).await?;
    let Some(question) = route::question(args, &answer.explanation) else {
        return Ok((answer, None));
    };
    // An agent of an earlier release has no routes, and no page for them.
    if !answer.explanation.notes.iter().any(|note| note.starts_with(ROUTED_NOTE)) {
        return Ok((answer, Some(RouteExplanation::default())));
    }
    let mut page = form_urlencoded::Serializer::for_suffix("/route?".to_owned(), "/route?".len());
    let page = page.append_pair("question", &serde_json::to_string(&question)?).finish();
    Ok((answer, Some(agent.ask(&page, Duration::ZERO).await?)))
}
