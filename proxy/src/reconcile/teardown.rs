//! How pods leave the mesh, and how a stopping agent leaves its pods.
//!
//! Neither cuts a connection. A pod that leaves is kept as terminating until its connections have ended,
//! and only then loses the table that keeps their NAT working.

use std::{path::PathBuf, time::Instant};

use rhumb_destination::Name;

use super::pods::PodSet;
use crate::{
    discovery::DesiredPods,
    plan::Planner,
    pod::{
        context::NodeContext,
        managed::{DrainPlan, EnrolmentMode, ManagedPod},
    },
};

/// Whether pods with an earlier agent's rules are still to be looked for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OrphanScan {
    Pending,
    Done,
}

/// Restores the pods that an earlier agent enrolled and this one has not. `named` are namespaces to
/// look at beside those that can be found on the node.
pub(crate) fn release_orphans(pods: &PodSet, node: &NodeContext, named: &[PathBuf]) -> OrphanScan {
    // The rules of a pod that has failed to enrol would look abandoned too.
    if !pods.failures.is_empty() {
        return OrphanScan::Pending;
    }
    for (path, netns) in rhumb_capture::abandoned(&node.host_netns, named) {
        if pods.current.values().all(|pod| pod.workload.netns.id() != netns.id()) {
            let error = rhumb_capture::restore(&netns, &node.host_netns)
                .err()
                .map(|error| error.to_string());
            tracing::info!(
                ?path,
                error,
                "removing an earlier agent's rules from a pod that is not enrolled"
            );
        }
    }
    OrphanScan::Done
}

/// Unenrols the pods that are no longer desired, or not in that namespace or that mode, and looks after
/// those that left earlier.
pub(crate) fn remove_unwanted(
    pods: &mut PodSet,
    desired: &DesiredPods,
    is_leader: bool,
    planner: &Planner<'_>,
    node: &NodeContext,
    now: Instant,
) {
    let is_unwanted = |name: &Name, pod: &mut ManagedPod| {
        desired.located.get(name) != Some(&pod.path)
            || desired.mode_of(name) != pod.mode
            || !pod.is_current()
    };
    for (name, mut pod) in pods.current.extract_if(.., is_unwanted) {
        node.heartbeat.beat();
        let error = pod.unenrol(planner, node, now).err().map(|error| error.to_string());
        let what = match pod.mode {
            EnrolmentMode::Observed => "no longer observing",
            EnrolmentMode::Enrolled => "leaving the mesh",
        };
        tracing::info!(pod = %name, error, "{what}");
        pods.terminating.push(pod);
    }
    for pod in &mut pods.terminating {
        // If the pod is back, its lasting tables are its new `ManagedPod`'s to write.
        pod.set_standby(!is_leader || desired.located.contains_key(pod.name()));
        if pod.is_current()
            && let Err(error) = pod.reconcile_terminating(planner, node, now)
        {
            tracing::warn!(pod = %pod.name(), %error, "cannot keep its aliases");
        }
    }
}

/// Finishes with the terminating pods that have no connection or alias left, or no namespace.
pub(crate) fn reap_drained(pods: &mut PodSet, is_leader: bool, node: &NodeContext) {
    let is_finished = |pod: &mut ManagedPod| {
        !pod.is_current()
            || (pod.all_drained()
                && !pod.lifecycle.holds_aliases()
                && !pod.has_kernel_connections(node))
    };
    let finished: Vec<_> = pods.terminating.extract_if(.., is_finished).collect();
    for pod in finished {
        let netns = &pod.workload.netns;
        let is_still_served = pods.all().any(|other| other.workload.netns.id() == netns.id());
        if is_leader
            && !is_still_served
            && let Err(error) = rhumb_capture::restore(netns, &node.host_netns)
        {
            tracing::warn!(pod = %pod.name(), %error, "cannot remove the base table");
        }
    }
}

/// Has every pod do as a stopping agent's plan says. One pod's error stops no other.
pub(crate) fn drain(pods: &mut PodSet, plan: DrainPlan) {
    for pod in pods.current.values_mut().chain(&mut pods.terminating) {
        if let Err(error) = pod.drain(plan) {
            tracing::warn!(pod = %pod.name(), %error, "cannot stop taking its traffic");
        }
    }
}
