//! Lets go of a pod, because it has left the mesh or because the agent is stopping. Neither cuts a connection.

use std::time::Instant;

use rhumb_capture::LiveRules;
use rhumb_dataplane::HandoverKey;
use rhumb_policy::IpSet;

use super::{ManagedPod, conntrack_only};
use crate::{
    plan::Planner,
    pod::{context::NodeContext, error::Error, inbound::no_rules},
};

/// What a stopping agent still does for its pods.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DrainPlan {
    /// The agent that open connections move to.
    pub(crate) successor: Option<HandoverKey>,
    pub(crate) accepts_mtls: bool,
    pub(crate) captures_dns: bool,
}

impl ManagedPod {
    /// Takes the pod out of the mesh: ends its exclusions, its DNS capture and its redirects.
    ///
    /// Conntrack and NAT stay on, for the connections that are open.
    pub(crate) fn unenrol(
        &mut self,
        planner: &Planner<'_>,
        node: &NodeContext,
        now: Instant,
    ) -> Result<(), Error> {
        let last_alias_at = self.workload.last_alias_at.load_full();
        self.lifecycle.leave(now, last_alias_at.map(|given| *given + node.alias_grace));
        let stopped = self.stop_kernel_path().and(self.traffic.stop(&mut self.nftables));
        let mut restore = || {
            self.nftables.apply(conntrack_only(node).table())?;
            self.bypassed = IpSet::default();
            self.forget_outdated(node);
            self.release_dns(None)?;
            self.reconcile_terminating(planner, node, now)
        };
        let restored = restore();
        // Only now: idle listeners close soon after, and would refuse what was still redirected.
        if !self.carries_aliases() {
            self.outbound.drain();
        }
        restored.and(stopped.map_err(Error::from))
    }

    /// For a pod that has left: keeps its Service aliases up to date while it may hold one, and accepts
    /// mTLS until its callers know better.
    pub(crate) fn reconcile_terminating(
        &mut self,
        planner: &Planner<'_>,
        node: &NodeContext,
        now: Instant,
    ) -> Result<(), Error> {
        self.lifecycle.advance(now, self.facts(planner));
        if self.lifecycle.holds_aliases() {
            let listeners = if self.carries_aliases() { &self.outbound.listeners[..] } else { &[] };
            let live = planner.live(&self.plan, self.live_id, listeners, None);
            self.apply_owned(self.network.live(live, self.plan.has_socket_balancer), node)?;
        } else {
            self.remove_live_table()?;
            if self.plan.has_socket_balancer {
                self.outbound.drain();
            }
        }
        // If the pod is enrolled again, its new `ManagedPod` is the one to log its flows.
        self.apply_flow_log(&no_rules(), false, node);
        let written = self.inbound.write_tables(&no_rules(), &mut self.nftables);
        self.follow_mtls_state(written, node)
    }

    /// For a stopping agent: gives new connections to its successor or to kube-proxy, and has the open ones
    /// move or end.
    pub(crate) fn drain(&mut self, plan: DrainPlan) -> Result<(), Error> {
        self.lifecycle.drain();
        let mut result = Ok(());
        // The redirects go first, since idle listeners close soon after they are told.
        if self.lifecycle.is_draining() {
            result = self.stop_kernel_path().map_err(Error::from).and(self.remove_live_table());
        }
        if !plan.accepts_mtls {
            self.lifecycle.close();
            result = result.and(self.inbound.stop_accepting(&mut self.nftables));
        }
        if !plan.captures_dns {
            result = result.and(self.release_dns(plan.successor));
        }
        match plan.successor {
            Some(successor) => self.outbound.hand_over(successor),
            None => self.outbound.drain(),
        }
        self.inbound.set_successor(plan.successor);
        self.inbound.set_phase(self.lifecycle.inbound_phase());
        result
    }

    /// Whether the connections that it made have all ended.
    pub(crate) fn outbound_drained(&self) -> bool {
        self.outbound.is_drained()
    }

    /// Whether the connections that it made, and those that it accepted, have all ended.
    pub(crate) fn all_drained(&self) -> bool {
        self.outbound.is_drained() && self.inbound.is_drained()
    }

    /// Whether the agent must go on proxying for a pod that has left. Under a socket balancer, nothing else can
    /// take a call to a Service alias.
    fn carries_aliases(&self) -> bool {
        self.plan.has_socket_balancer && self.lifecycle.holds_aliases()
    }

    fn remove_live_table(&mut self) -> Result<(), Error> {
        let name = LiveRules { id: self.live_id, ..LiveRules::default() }.name();
        if self.nftables.manages(&name) {
            self.nftables.remove(&name)?;
        }
        Ok(())
    }
}
