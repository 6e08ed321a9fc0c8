//! What `rhumb check` makes of the agents' own word on their state.
//!
//! It runs in the command and not in the agent, on the [`Status`] that each agent has returned.

use std::collections::BTreeSet;

use rhumb_destination::check::{
    Finding, Level,
    Level::{Fail, Warn},
    pluralize,
};

use super::types::{STALE_PROBLEM, Status};

/// How old a snapshot may be, for an agent of a release that does not say itself when it is stale.
const STALE_SECONDS: u64 = 60;

/// Checks each node's status, or the reason why it has none.
pub fn check_agents(agents: &[(String, Result<Status, String>)]) -> Vec<Finding> {
    let mut found = Vec::new();
    let mut add = |level, check, message: &str, fix: &str, items: Vec<String>| {
        if !items.is_empty() {
            found.push(Finding::new(level, check, message).about(items).fix(fix));
        }
    };
    let statuses = || agents.iter().filter_map(|(_, status)| status.as_ref().ok());
    let by_node = |items: &dyn Fn(&Status) -> Vec<String>| {
        let named =
            |s: &Status| Vec::from_iter(items(s).iter().map(|item| format!("{}: {item}", s.node)));
        statuses().flat_map(named).collect::<Vec<_>>()
    };
    let distinct = |items: &dyn Fn(&Status) -> Vec<String>| {
        Vec::from_iter(statuses().flat_map(items).collect::<BTreeSet<_>>())
    };
    let silent =
        agents.iter().filter_map(|(node, s)| Some(format!("{node}: {}", s.as_ref().err()?)));
    add(Warn, "status", "these agents could not be asked", "rhumb status", silent.collect());
    let errors = by_node(&|s| Vec::from_iter(s.fault.clone()));
    add(Fail, "status", "these agents say that they are not ready", "rhumb status", errors);
    add(
        Fail,
        "snapshot",
        "these agents get no updates, so they route by an old copy of the cluster's state",
        "see the destination service's log, and that the nodes can reach it",
        by_node(&|s| {
            let stale = s.synced_seconds_ago.filter(|age| *age > STALE_SECONDS || s.is_stale());
            Vec::from_iter(stale.map(|age| format!("synced {age} s ago")))
        }),
    );
    let mut problems = distinct(&|s| s.problems.clone());
    problems.retain(|problem| problem != STALE_PROBLEM);
    add(Warn, "status", "agents report these problems", "rhumb status names the nodes", problems);
    add(
        Warn,
        "rules",
        "something has changed rhumb's rules on these nodes; they were restored",
        "the agent's log says when; stop other programs from changing nftables tables named rhumb_*",
        by_node(&|s| {
            Vec::from_iter((s.repairs > 0).then(|| pluralize(s.repairs as usize, "time")))
        }),
    );
    add(
        Warn,
        "masquerade",
        "these nftables chains masquerade before rhumb does, and are left alone",
        "turn them off, or they decide the source address of what they match",
        by_node(&|s| if s.decides_sources { s.earlier_masquerades.clone() } else { Vec::new() }),
    );
    add(
        Fail,
        "certificate",
        "these pods' certificates have expired",
        "see the destination service's log for why it does not sign",
        distinct(&|s| {
            let expired = s.pods.iter().filter(|pod| pod.certificate_seconds_left == Some(0));
            expired.map(|pod| pod.name.clone()).collect()
        }),
    );
    add(
        Warn,
        "observed",
        "enrolling the observed pods would change where these calls go",
        "if that is what you want, label their namespaces rhumb.dev/mesh=enabled",
        distinct(&|s| {
            let flows = s.findings.iter().filter(|finding| finding.kind == "flow");
            flows.map(|finding| format!("{}: {}", finding.pod, finding.message)).collect()
        }),
    );
    let is_well = |s: &&Status| {
        s.fault.is_none() && !s.is_stale() && s.synced_seconds_ago <= Some(STALE_SECONDS)
    };
    let pods = statuses().filter(is_well).flat_map(|s| &s.pods);
    let certified = pods.filter(|pod| pod.certificate_seconds_left > Some(0)).count();
    if let count @ 1.. = statuses().filter(is_well).count() {
        let (agents, certificates) =
            (pluralize(count, "agent"), pluralize(certified, "valid pod certificate"));
        let message = format!("{agents} answered: synced, rules in place, {certificates}");
        found.insert(0, Finding::new(Level::Ok, "status", message));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::types::PodStatus;

    #[test]
    fn each_fault_that_an_agent_reports_becomes_a_finding() {
        let well = Status { node: "a".into(), synced_seconds_ago: Some(2), ..Status::default() };
        let chains = || vec!["ip nat IP-MASQ-AGENT".into()];
        let expired = PodStatus { certificate_seconds_left: Some(0), ..PodStatus::default() };
        for (status, wanted) in [
            (Ok(Status { earlier_masquerades: chains(), ..well.clone() }), (Level::Ok, "status")),
            (
                Ok(Status { earlier_masquerades: chains(), decides_sources: true, ..well.clone() }),
                (Warn, "masquerade"),
            ),
            (Ok(Status { synced_seconds_ago: Some(90), ..well.clone() }), (Fail, "snapshot")),
            (Ok(Status { fault: Some("not synced".into()), ..well.clone() }), (Fail, "status")),
            (Ok(Status { repairs: 1, ..well.clone() }), (Warn, "rules")),
            (Ok(Status { pods: vec![expired], ..well.clone() }), (Fail, "certificate")),
            (Err("silent".into()), (Warn, "status")),
        ] {
            let worst = check_agents(&[("a".into(), status)]).into_iter().max_by_key(|f| f.level);
            assert_eq!(worst.map(|finding| (finding.level, finding.check)), Some(wanted));
        }
    }
}
