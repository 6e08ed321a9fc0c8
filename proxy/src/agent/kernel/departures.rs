//! How pods leave the mesh, and how the agent leaves its pods.

use std::path::PathBuf;

use rhumb_destination::Name;

use super::{Kernel, Member, Wanted};
use crate::plan::Planner;

impl Kernel {
    /// Restores the pods that an earlier agent enrolled and this one has not. It waits while any
    /// pod has failed, since that one's rules would look abandoned too.
    pub(in crate::agent) fn release_abandoned(&mut self, named: &[PathBuf]) {
        self.owes_release = !self.failures.is_empty();
        if self.owes_release {
            return;
        }
        for (path, netns) in rhumb_capture::abandoned(&self.site.host_netns, named) {
            if self.members.values().all(|member| member.caller.netns.id() != netns.id()) {
                let error = rhumb_capture::restore(&netns, &self.site.host_netns)
                    .err()
                    .map(|error| error.to_string());
                tracing::info!(
                    ?path,
                    error,
                    "removing an earlier agent's rules from a pod that is not enrolled"
                );
            }
        }
    }

    /// Gives every pod's new connections back to kube-proxy.
    pub(in crate::agent) fn drain(&mut self) {
        self.look_around();
        // With no successor, lookups would be refused or would mislead, so they are served to the last,
        // and so is mTLS.
        if self.superseded {
            self.release_dns();
            self.close();
        }
        for (pod, member) in &mut self.members {
            if let Err(error) = member.drain() {
                tracing::warn!(%pod, %error, "cannot remove the live table");
            }
        }
    }

    /// Captures no more lookups. Those under way are still answered.
    pub(in crate::agent) fn release_dns(&mut self) {
        for (pod, member) in &mut self.members {
            if let Err(error) = member.release_dns() {
                tracing::warn!(%pod, %error, "cannot end the capture of DNS");
            }
        }
    }

    /// Takes no more mTLS.
    pub(in crate::agent) fn close(&mut self) {
        for member in self.members.values_mut().chain(&mut self.leaving) {
            if let Err(error) = member.close() {
                tracing::warn!(pod = %member.caller.name, %error, "cannot stop accepting mTLS");
            }
        }
    }

    pub(in crate::agent) fn has_lookups(&self) -> bool {
        self.site.dns.is_serving()
    }

    /// Whether the pods' own connections have ended.
    pub(in crate::agent) fn is_quiet(&self) -> bool {
        self.members.values().chain(&self.leaving).all(|member| member.serving.is_drained())
    }

    /// Whether those that they accepted have too.
    pub(in crate::agent) fn is_drained(&self) -> bool {
        self.members.values().chain(&self.leaving).all(Member::is_drained)
    }

    /// A member whose address no longer tells where it is, is still where it was.
    pub(in crate::agent) fn recall(&self, wanted: &mut Wanted) {
        wanted.lost.retain(|name| {
            let member = self.members.get(name).filter(|member| member.is_current());
            wanted.found.extend(member.map(|member| (name.clone(), member.path.clone())));
            member.is_none()
        });
    }

    /// Lets go of the members that are no longer wanted, or not in that namespace or that way.
    pub(super) fn dismiss(&mut self, planner: &Planner<'_>, wanted: &Wanted) {
        let is_unwanted = |name: &Name, member: &mut Member| {
            wanted.found.get(name) != Some(&member.path)
                || wanted.observed.contains(name) != member.witness.is_observed
                || !member.is_current()
        };
        for (pod, mut member) in self.members.extract_if(.., is_unwanted) {
            let error = member.leave(planner, &self.site).err().map(|error| error.to_string());
            let what =
                if member.witness.is_observed { "no longer observing" } else { "leaving the mesh" };
            tracing::info!(%pod, error, "{what}");
            self.leaving.push(member);
        }
        self.see_off();
        for member in &mut self.leaving {
            // If the pod is back, what outlives the agent is the new member's to write.
            member.defer(self.superseded || wanted.found.contains_key(&member.caller.name));
            if let Err(error) = member.linger(planner, &self.site) {
                tracing::warn!(pod = %member.caller.name, %error, "cannot keep its aliases");
            }
        }
    }

    /// Finishes with the former members that have no connection or alias left, or no namespace.
    fn see_off(&mut self) {
        for member in self
            .leaving
            .extract_if(.., |member| {
                (member.is_drained() && !member.holds_aliases()) || !member.is_current()
            })
            .collect::<Vec<_>>()
        {
            let (pod, id) = (member.caller.name.clone(), member.caller.netns.id());
            let is_back = self
                .members
                .values()
                .chain(&self.leaving)
                .any(|other| other.caller.netns.id() == id);
            if !(is_back || self.superseded)
                && let Err(error) =
                    rhumb_capture::restore(&member.caller.netns, &self.site.host_netns)
            {
                tracing::warn!(%pod, %error, "cannot remove the base table");
            }
        }
    }
}
