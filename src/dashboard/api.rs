//! The JSON that the page reads. It serves only the page that it is built with, and may change.

use std::{collections::BTreeSet, time::Duration};

use rhumb_destination::{ExplainTarget, Name};
use rhumb_traffic::{
    graph,
    pages::{CallsPage, EdgesPage},
    stat::{GroupBy, failures, rows},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    admin_client::{calls::CallFlags, fan_out::ask_all, flags::AgentFlags},
    error::bad_input,
    explain,
    terminal::Progress,
};

/// Every edge and every workload that has a pod.
pub async fn edges(agents: &AgentFlags) -> anyhow::Result<Value> {
    let (pages, problems) = gather::<EdgesPage>(agents, "/edges?fresh=false").await?;
    let mut edges = graph::edges(&pages);
    edges.retain(|edge| !edge.is_own_node);
    let workloads =
        pages.iter().flat_map(|page| &page.workloads).filter(|workload| workload.has_pod);
    let workloads = BTreeSet::from_iter(workloads.map(|workload| &workload.name));
    Ok(json!({"nodes": pages.len(), "problems": problems, "workloads": workloads, "edges": edges}))
}

/// The routes and the pods of the calls from one party to another.
pub async fn calls(agents: &AgentFlags, from: &str, to: &str) -> anyhow::Result<Value> {
    // The name that stands for many hosts is no resource, and is picked out below.
    let flags = CallFlags { from: from.parse().ok(), to: to.parse().ok(), namespace: None };
    let (mut pages, _) =
        gather::<CallsPage>(agents, &flags.page("/calls", &[("fresh", "false".into())])).await?;
    for page in &mut pages {
        page.calls.retain(|(call, _)| call.link.from == from && call.link.to == to);
    }
    Ok(
        json!({"routes": rows(&pages, GroupBy::Route), "pods": rows(&pages, GroupBy::Pod), "failures": failures(&pages)}),
    )
}

/// What `rhumb explain` prints.
pub async fn explain(
    agents: &AgentFlags,
    pod: &str,
    target: &str,
    address: &str,
) -> anyhow::Result<Value> {
    let pod: Name = pod.parse().map_err(bad_input)?;
    let target: ExplainTarget = target.parse().map_err(bad_input)?;
    let text = explain::describe(agents, &pod, &target, address.parse().ok()).await?;
    Ok(json!({"text": anstream::adapter::strip_str(&text).to_string()}))
}

/// The agents' pages, and why any is missing. If all are, that is an error.
async fn gather<T: DeserializeOwned>(
    agents: &AgentFlags,
    page: &str,
) -> anyhow::Result<(Vec<T>, Vec<String>)> {
    let (agents, _) = agents.find(None).await?;
    let (mut pages, mut failures) = (Vec::new(), Vec::new());
    for (node, answer) in ask_all(&agents, (page, Duration::ZERO), &Progress::hidden()).await {
        match answer {
            Ok(page) => pages.push(page),
            Err(error) => failures.push((node, error)),
        }
    }
    if pages.is_empty() && !failures.is_empty() {
        return Err(failures.swap_remove(0).1);
    }
    Ok((
        pages,
        failures.iter().map(|(node, error)| format!("{node} is left out: {error}")).collect(),
    ))
}
