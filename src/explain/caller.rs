//! Finds the pod that `--from` means. For a workload, one of its pods stands for all.

use std::time::Duration;

use rhumb_destination::Name;
use rhumb_traffic::Resource;

use crate::{admin_client::flags::AgentFlags, error::bad_input, terminal::warn};

/// The pods of a resource, by the snapshot of the first agent. That agent's own come first.
pub async fn ask_agent(agents: &AgentFlags, of: &Resource) -> anyhow::Result<Vec<Name>> {
    let (agents, _) = agents.find(None).await?;
    let names: Vec<String> = agents[0].ask(&format!("/pods?of={of}"), Duration::ZERO).await?;
    Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
}

/// Picks one of the resource's `pods`.
pub fn choose(of: &Resource, pods: &[Name]) -> anyhow::Result<Name> {
    // A namespace may be called `deploy`.
    if let Some(pod) = pods.iter().find(|pod| pod.as_str() == of.to_string()) {
        return Ok(pod.clone());
    }
    let first = pods.first().ok_or_else(|| bad_input(format!("--from: {of} has no pod")))?;
    if let Some(other) = pods.iter().find(|pod| pod.namespace() != first.namespace()) {
        let (one, other) = (first.namespace(), other.namespace());
        return Err(bad_input(format!("--from: both {one} and {other} have {of}; choose with -n")));
    }
    warn(&format!("for {of}, this explains its pod {first}"));
    Ok(first.clone())
}
