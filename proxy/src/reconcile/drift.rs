//! Notices what changes with no event: tables that someone edited, addresses, namespaces that have gone,
//! kube-proxy's mode, and the other agent. The control loop calls [`check`] every two seconds.

use std::net::IpAddr;

use super::{reconciler::Reconciler, teardown::OrphanScan};

/// What a check found.
#[derive(Default)]
pub(crate) struct Drift {
    /// How many tables were put back.
    pub(crate) repairs: u64,
    /// Whether the reconciler should make a pass.
    pub(crate) needs_reconcile: bool,
}

/// `service_aliases` has an address from each range of those.
pub(crate) fn check(reconciler: &mut Reconciler, service_aliases: &[IpAddr]) -> Drift {
    reconciler.refresh_leadership();
    // While another agent ran, its pods could not be told from abandoned ones.
    let peer_has_gone = reconciler.leadership.refresh_peer();
    if peer_has_gone {
        reconciler.forget_reset();
    }
    let is_scan_due =
        reconciler.orphan_scan == OrphanScan::Pending && reconciler.leadership.is_leader();
    if peer_has_gone || is_scan_due {
        reconciler.release_orphans(&[]);
    }

    let mut drift = Drift { needs_reconcile: reconciler.refresh_networks(), repairs: 0 };
    let Reconciler { context, node, egress, pods, node_error, .. } = reconciler;
    drift.needs_reconcile |= node.refresh_platform(&context.host_netns);
    drift.needs_reconcile |=
        node.platform.refresh_host_routing(pods, egress, service_aliases, &context.host_netns);
    // Whatever failed is tried again.
    drift.needs_reconcile |= node_error.is_some() || !pods.failures.is_empty();
    // A terminating pod's last connection may have ended.
    drift.needs_reconcile |= pods.terminating.iter().any(|pod| !pod.lifecycle.holds_aliases());
    drift.needs_reconcile |= pods.all().any(|pod| pod.needs_reconcile(context));
    drift.note_repairs("node", node.repair());
    drift.note_repairs("node", egress.repair());

    for (name, _) in pods.current.extract_if(.., |_, pod| !pod.is_current()) {
        tracing::info!(pod = %name, "the pod's network namespace has gone");
        drift.needs_reconcile = true;
    }
    for (name, pod) in &mut pods.current {
        context.heartbeat.beat();
        drift.note_repairs(name.as_str(), pod.repair());
        if let Ok(addresses) = pod.workload.netns.addresses(&context.host_netns)
            && addresses != *pod.addresses()
        {
            pod.workload.addresses.store(addresses.into());
            drift.needs_reconcile = true;
        }
        drift.needs_reconcile |= pod.inspect_own_network(context);
    }
    drift
}

impl Drift {
    fn note_repairs<E>(&mut self, place: &str, repaired: Result<Vec<String>, E>) {
        let Ok(tables) = repaired else {
            self.needs_reconcile = true;
            return;
        };
        for table in tables {
            tracing::warn!(place, table, "someone changed rhumb's rules; they are restored");
            self.repairs += 1;
        }
    }
}
