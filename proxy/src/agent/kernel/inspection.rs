//! Notices what changes with no event: rules, addresses, namespaces and the other agent.

use rhumb_capture::{Unsupported, kube_proxy_uses_iptables};

use super::{Kernel, member};

impl Kernel {
    /// Finds out which agent leads. If a newer one has died, this one does again.
    pub(in crate::agent) fn look_around(&mut self) {
        let superseded = self.leader_lock.is_superseded();
        if std::mem::replace(&mut self.superseded, superseded) != superseded {
            match superseded {
                true => tracing::info!("a newer agent has taken over"),
                false => tracing::info!("the other agent has gone; this one keeps the rules"),
            }
        }
        self.node.set_standby(superseded);
        self.members.values_mut().for_each(|member| member.defer(superseded));
    }

    /// Looks for what changes with no event. Returns how many tables were put back, and whether
    /// [`Self::sync`] has work to do.
    pub(in crate::agent) fn inspect(&mut self) -> (u64, bool) {
        self.look_around();
        let has_peer_agent = self.leader_lock.has_peer_agent();
        let is_alone_now =
            std::mem::replace(&mut self.had_company, has_peer_agent) && !has_peer_agent;
        if is_alone_now || (self.owes_release && !self.superseded) {
            self.release_abandoned(&[]);
        }
        let iptables = kube_proxy_uses_iptables(&self.node);
        let mut stale = std::mem::replace(&mut self.iptables, iptables) != iptables
            || !self.failures.is_empty();
        stale |= std::mem::replace(&mut self.unsupported, Unsupported::detect(&self.node))
            != self.unsupported;
        stale |= self.leaving.iter().any(|member| !member.holds_aliases());
        stale |= self.members.values().chain(&self.leaving).any(|m| m.reception.is_stale());
        if let Ok(addresses) = self.site.host_netns.addresses(&self.site.host_netns) {
            stale |= std::mem::replace(&mut self.addresses, addresses) != self.addresses;
        }
        // A tap has ended.
        stale |= self.members.iter().any(|(pod, member)| {
            member.lookout.hears_outbound
                && !(member.witness.is_observed || self.site.journal.is_tapped(pod))
        });
        let mut repairs = 0;
        let mut repaired = |place: &str, result: Result<Vec<String>, member::Error>| {
            for table in result.as_deref().unwrap_or_default() {
                tracing::warn!(place, table, "someone changed rhumb's rules; they are restored");
                repairs += 1;
            }
            result.is_err()
        };
        stale |= repaired("node", self.node.repair().map_err(Into::into));
        self.members.retain(|pod, member| {
            if !member.is_current() {
                tracing::info!(%pod, "the pod's network namespace has gone");
                stale = true;
                return false;
            }
            stale |= repaired(pod.as_str(), member.repair());
            if let Ok(addresses) = member.caller.netns.addresses(&self.site.host_netns) {
                stale |= member.caller.addresses.swap(addresses.into()) != member.addresses();
            }
            true
        });
        (repairs, stale)
    }
}
