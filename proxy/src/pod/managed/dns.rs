//! Starts and ends the capture of a pod's lookups.

use rhumb_capture::{DnsRules, refuses_lookups};
use rhumb_dataplane::HandoverKey;

use super::ManagedPod;
use crate::{
    plan::{Planner, PodPlan},
    pod::{context::NodeContext, error::Error},
};

impl ManagedPod {
    /// For an agent that has just started: writes the base table at once, without waiting for the pod's certificate.
    /// Returns whether lookups can then be captured, which is safe only where an earlier agent has left rules for
    /// the aliases.
    pub(crate) fn restore_base(
        &mut self,
        plan: &PodPlan,
        planner: &Planner<'_>,
        node: &NodeContext,
    ) -> Result<bool, Error> {
        let had_overlap_rule = refuses_lookups(&self.nftables) || !node.refuse_lookups;
        let is_restored = self.is_adopted && had_overlap_rule && plan.has_overlap_rule;
        if is_restored {
            self.plan.sidecar = plan.sidecar;
            // An exclusion may have ended since, and a Service's name must not lead to an address that is still excluded.
            self.apply_base(plan, planner, node)?;
        }
        Ok(is_restored)
    }

    pub(crate) fn capture_dns(&mut self, node: &NodeContext) -> Result<(), Error> {
        self.ensure_loopback_rule(node)?;
        let dns = match &self.dns {
            Some(dns) => dns,
            None => {
                let serve = || node.workers.serve_dns(self.workload.clone(), self.observer.clone());
                let dns = self.workload.netns.run_in(&node.host_netns, serve)?;
                self.dns.insert(dns.map_err(Error::Dns)?)
            }
        };
        let rules = DnsRules { sidecar: self.plan.sidecar, ..dns.rules.clone() };
        self.apply_owned(self.network.dns(rules, node.rank), node)
    }

    /// Captures no more lookups. Those under way are still answered.
    pub(super) fn release_dns(&mut self, successor: Option<HandoverKey>) -> Result<(), Error> {
        let Some(dns) = self.dns.take() else { return Ok(()) };
        self.nftables.remove(&dns.rules.name())?;
        if let Some(successor) = successor {
            dns.hand_over(successor);
        }
        Ok(())
    }
}
