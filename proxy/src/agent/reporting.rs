//! What the agent says of itself: annotations, events, gauges, readiness and its status.

use std::{collections::BTreeSet, time::SystemTime};

use rhumb_destination::{Collision, DnsRewrite, Membership, Name, PodReport, Reports, Resolver};

use super::{Agent, Kernel, Known};
use crate::{
    admin::{Inquiry, Standing},
    report::{PodStatus, Source, Status},
};

/// The most collisions that are reported for one address, and in all.
const NAMES_PER_ADDRESS: usize = 8;
const MOST_COLLISIONS: usize = 256;

impl Agent {
    pub(super) async fn answer(&mut self, inquiry: Inquiry) {
        match inquiry {
            Inquiry::Status(reply) => drop(reply.send(self.status())),
            Inquiry::Standing(pod, reply) => {
                let member = pod.as_ref().and_then(|pod| self.kernel.members.get(pod));
                let in_force = pod.is_none() || member.is_some_and(|m| !m.witness.is_observed);
                drop(reply.send(self.age().map(|synced_seconds_ago| Standing {
                    source: Source {
                        node: self.options.node.clone(),
                        synced_seconds_ago,
                        in_force,
                    },
                    caller: member.map(|member| member.caller.clone()),
                })));
            }
            Inquiry::Tapped if self.synced => {
                self.sync().await;
                self.journal.pulse(self.kernel.members.keys());
            }
            Inquiry::Tapped => {}
        }
    }

    fn age(&self) -> Option<u64> {
        let (heard, age) = self.heard;
        self.synced.then(|| (heard.elapsed() + age).as_secs())
    }

    fn status(&self) -> Status {
        let Known { snapshot, config } = &*self.view.known.borrow();
        let Kernel { members, failures, .. } = &self.kernel;
        let local = self.view.local_pods(snapshot).map(|pod| &pod.name);
        let names: BTreeSet<_> = local.chain(members.keys()).chain(failures.keys()).collect();
        let pods = names.into_iter().filter_map(|name| {
            let member = members.get(name);
            let held = member.and_then(|member| member.caller.record.credentials.load_full());
            Some(PodStatus {
                name: name.to_string(),
                status: self.status_of(name)?,
                captures_dns: member.is_some_and(|member| member.captures_dns()),
                identity: member.and_then(|m| m.reception.identity()).map(|id| id.to_string()),
                certificate_seconds_left: held.map(|held| {
                    held.expires.duration_since(SystemTime::now()).unwrap_or_default().as_secs()
                }),
            })
        });
        let problems = config.problems.iter().map(ToString::to_string);
        let rejected =
            self.rejected.iter().map(|why| format!("keeping the last good state: {why}"));
        let (findings, findings_left_out) = self.journal.findings();
        Status {
            node: self.options.node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            fault: self.readiness.borrow().clone().err(),
            synced_seconds_ago: self.age(),
            disabled: config.settings.disabled,
            services: snapshot.services().len(),
            policies: (config.policies.iter())
                .map(|policy| match policy.name.as_str() {
                    "" => "the chart's values or flags".into(),
                    _ => policy.origin(),
                })
                .collect(),
            problems: problems.chain(rejected).chain(self.kernel.warnings()).collect(),
            repairs: self.metrics.repairs.get(),
            decides_sources: config.settings.masquerade.is_some()
                || config.settings.keep_pod_address
                || config.policies.iter().any(|policy| policy.spec.keep_pod_address),
            earlier_masquerades: Vec::new(),
            pods: pods.collect(),
            collisions: self
                .collisions
                .iter()
                .filter(|c| self.stands(c))
                .map(ToString::to_string)
                .collect(),
            findings,
            findings_left_out,
        }
    }

    /// Whether some enrolled pod would still meet a collision that was noticed earlier.
    fn stands(&self, Collision { name, address, .. }: &Collision) -> bool {
        let Known { snapshot, config } = &*self.view.known.borrow();
        let mut enrolled = self.kernel.members.keys().filter(|p| !self.kernel.observed.contains(p));
        enrolled.any(|pod| {
            let resolver = Resolver { snapshot, config, pod: Some(pod) };
            matches!(resolver.classify_record(name.as_str(), *address), DnsRewrite::Collision(_))
        })
    }

    /// What a pod's status annotation should say.
    fn status_of(&self, name: &Name) -> Option<String> {
        let snapshot = &self.view.known.borrow().snapshot;
        let (pod, member) = (snapshot.pod(name), self.kernel.members.get(name));
        let labelled = pod.filter(|pod| self.roll.membership(snapshot, pod) != Membership::Out);
        if labelled.is_some_and(|pod| pod.host_network) {
            return Some("skipped: it uses the node's network".into());
        }
        if member.is_none() && !self.kernel.failures.contains_key(name) {
            return None;
        }
        if self.kernel.observed.contains(name) {
            let fault =
                self.kernel.failures.get(name).or(member.and_then(|m| m.lookout.fault.as_ref()));
            return Some(
                fault.map_or("observed".into(), |why| format!("degraded: not observed: {why}")),
            );
        }
        let shortfall = self.kernel.unsupported.map(|plane| plane.to_string());
        Some(match (self.fault_of(name), shortfall.or(member.and_then(|m| m.reception.fault()))) {
            (Some(fault), _) => format!("failed: {fault}"),
            (None, Some(why)) => format!("degraded: {why}"),
            (None, None) if pod.is_some_and(|pod| pod.sidecar) => {
                "enrolled: names only, beside its sidecar".into()
            }
            (None, None) => "enrolled".into(),
        })
    }

    /// Asks for each annotation that does not say what is true.
    pub(super) fn report(&self) {
        let snapshot = &self.view.known.borrow().snapshot;
        // Taking its identity away would have its callers send plaintext.
        let own =
            self.view.local_pods(snapshot).filter(|pod| !self.kernel.leaves_to_older(&pod.name));
        let outdated = own.filter_map(|pod| {
            let identity = self.kernel.members.get(&pod.name).and_then(|m| m.reception.identity());
            let status = self.status_of(&pod.name);
            (pod.status.as_deref() != status.as_deref() || pod.accepts_mtls != identity.is_some())
                .then(|| PodReport { name: pod.name.clone(), uid: pod.uid, status, identity })
        });
        let outdated: Vec<_> = outdated.collect();
        if !(self.kernel.superseded || (outdated.is_empty() && self.collisions.is_empty())) {
            self.feed
                .reports
                .send_replace(Reports { pods: outdated, collisions: self.collisions.clone() });
        }
    }

    /// Forgets the findings that were made under another policy, or where nothing is observed now.
    pub(super) fn review_findings(&mut self) {
        let Known { snapshot, config } = &*self.view.known.borrow();
        let is_current = self.judged_by == config.policies;
        self.journal.keep(|name| {
            // A namespace's findings outlive its pods, which may be those of Jobs.
            let namespace = snapshot.namespace(name).map(|n| n.membership(&config.settings));
            is_current
                && (namespace == Some(Membership::Observe)
                    || self.kernel.observed.iter().any(|pod| pod.namespace() == name))
        });
        self.judged_by.clone_from(&config.policies);
    }

    /// Why a pod that should be enrolled is not.
    pub(super) fn fault_of(&self, pod: &Name) -> Option<String> {
        let absent = (!self.kernel.members.contains_key(pod))
            .then(|| "its network namespace was not found".into());
        self.node_fault.clone().or_else(|| self.kernel.failures.get(pod).cloned()).or(absent)
    }

    /// Tells the operator of a collision, once.
    pub(super) fn notice(&mut self, collision: Collision) {
        if self.collisions.contains(&collision) {
            return;
        }
        if !self.has_room_for(&collision) {
            self.review_collisions();
        }
        if self.has_room_for(&collision) {
            tracing::warn!("{collision}");
            self.metrics.dns_collisions.inc();
            self.collisions.push(collision);
            self.report();
        }
    }

    fn has_room_for(&self, collision: &Collision) -> bool {
        // A wildcard record can give one ClusterIP endless names.
        let alike = self.collisions.iter().filter(|told| told.address == collision.address).count();
        alike < NAMES_PER_ADDRESS && self.collisions.len() < MOST_COLLISIONS
    }

    /// Forgets the collisions that a policy or a Service's going has put right.
    pub(super) fn review_collisions(&mut self) {
        // With no pod to judge by, nothing is known to be right, and each Job would tell it anew.
        if self.kernel.members.keys().any(|pod| !self.kernel.observed.contains(pod)) {
            self.collisions = self.collisions.iter().filter(|c| self.stands(c)).cloned().collect();
        }
    }

    /// Sets the gauges, and then readiness.
    pub(super) fn publish(&self) {
        let Kernel { members, failures, observed, unsupported, .. } = &self.kernel;
        let working = members.keys().filter(|pod| !failures.contains_key(pod));
        let watched = working.clone().filter(|pod| observed.contains(pod)).count();
        self.metrics.pods_enrolled.set((working.count() - watched) as i64);
        self.metrics.pods_observed.set(watched as i64);
        // A pod that cannot be observed has lost nothing, and must not hold up an upgrade.
        let mut failures = failures.iter().filter(|(pod, _)| !observed.contains(pod));
        self.metrics.pods_failed.set(failures.clone().count() as i64);
        let door_fault = self.door.as_ref().and_then(|door| door.fault.as_ref());
        let others = [self.rejected.is_some(), unsupported.is_some(), door_fault.is_some()];
        self.metrics.config_problems.set(
            self.view.known.borrow().config.problems.len() as i64
                + others.map(i64::from).iter().sum::<i64>(),
        );
        let _ = self.readiness.send_replace(
            match (self.node_fault.as_ref().or(door_fault), failures.next()) {
                _ if !self.synced => Err("not synced".into()),
                (Some(error), _) => Err(error.clone()),
                (_, Some((pod, error))) => Err(format!("pod {pod} is not enrolled: {error}")),
                _ => Ok(()),
            },
        );
    }
}
