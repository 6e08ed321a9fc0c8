//! `rhumb cleanup --daemon-set`: the chart's uninstall hook.
//!
//! It names the connections that will end, has every agent clean its node, and fails unless they all have.

use std::{
    io::{Write, stdout},
    time::Duration,
};

use anyhow::ensure;
use rhumb_destination::{Name, check::pluralize, kube::Api};
use rhumb_proxy::report::{Carrier, Connections};

use crate::{
    admin_client::{
        conn::{Agent, advise},
        fan_out::ask_all,
    },
    error::bad_input,
    terminal::{Progress, escaped, warn},
};

const CLEANUP: &str = "/opt/cni/bin/rhumb cleanup";

pub async fn run(daemon_set: &Name, is_dry_run: bool) -> anyhow::Result<()> {
    let api = crate::kubeconfig::access().await.map_err(bad_input)?.api()?;
    name_connections(&api, daemon_set.namespace()).await?;
    let unserved = api.unserved_nodes(daemon_set).await?.join(", ");
    ensure!(
        unserved.is_empty(),
        "no agent is running on {unserved}, so the pods there would keep rhumb's rules. Nothing has \
         been changed. Get the agent running, or else uninstall with --no-hooks and then run \
         `{CLEANUP}` there"
    );
    if is_dry_run {
        return Ok(());
    }
    let unfinished = api.uninstall_nodes(daemon_set).await?;
    let [down, up] = [false, true].map(|state| {
        let nodes = unfinished.iter().filter(|(_, is_up)| **is_up == state);
        nodes.map(|(node, _)| node.as_str()).collect::<Vec<_>>().join(", ")
    });
    if !down.is_empty() {
        warn(&format!("down, and so not cleaned: {down}. Run `{CLEANUP}` on each that comes back"));
    }
    ensure!(
        up.is_empty(),
        "rhumb's rules may still be on {up}, since no agent there has said otherwise. Run \
         `{CLEANUP}` there, and then uninstall again"
    );
    Ok(())
}

async fn name_connections(api: &Api, namespace: &str) -> anyhow::Result<()> {
    let pods = api.agents(Some(namespace), None).await.map_err(|error| advise(error, namespace))?;
    let agents: Vec<_> = pods.into_iter().map(|pod| Agent::PortForward(api.clone(), pod)).collect();
    let page = ("/connections", Duration::ZERO);
    let mut all = Vec::new();
    for (node, answer) in ask_all::<Vec<Connections>>(&agents, page, &Progress::new()).await {
        match answer {
            Ok(connections) => all.extend(connections),
            Err(error) => warn(&format!("the connections on {node} are not listed: {error}")),
        }
    }
    let mut out = stdout().lock();
    if all.is_empty() {
        writeln!(out, "No open connection has to be ended.")?;
    } else {
        writeln!(out, "Uninstalling ends these connections, unless they end first:")?;
    }
    for Connections { pod, target, service, carrier, count, .. } in all {
        let service = service.map(|service| format!(" ({service})")).unwrap_or_default();
        let how = match carrier {
            Carrier::Http2 => "HTTP/2, whose streams end if they outlast the drain",
            Carrier::Kernel => "translated in the kernel",
            _ => "relayed as TCP",
        };
        let count = pluralize(count, "connection");
        writeln!(out, "  {}", escaped(&format!("{pod} to {target}{service}: {count}, {how}")))?;
    }
    Ok(())
}
