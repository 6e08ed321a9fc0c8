//! One pass that brings every table in step with the snapshot.
//!
//! A pass never waits. A pod that is waiting for something is left as it is, and the control loop makes
//! another pass when that has come. A pass writes only the tables that differ from the last.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Instant};

use rhumb_capture::{
    Error, LeaderLock, Netns, SharedSet,
    nft::{Port, Ports},
};
use rhumb_dataplane::{HandoverKey, PeerMap, TrustBundle};
use rhumb_destination::{Inbound, Name, Settings};
use rhumb_policy::IpSet;

use super::{
    leadership::Leadership,
    node::{NodeFirewall, NodePod},
    pods::PodSet,
    teardown,
    teardown::OrphanScan,
};
use crate::{
    discovery::DesiredPods,
    egress::{Egress, NodeState},
    plan::{CommonPlans, Planner, PodPlan, ports::difference},
    pod::{
        context::NodeContext,
        error::Error as PodError,
        inbound::{no_rules, opened},
        managed::{DrainPlan, EnrolmentMode, ManagedPod},
    },
};

pub(crate) struct Reconciler {
    node_name: String,
    pub(crate) context: NodeContext,
    pub(crate) node: NodeFirewall,
    pub(crate) egress: Egress,
    pub(crate) leadership: Leadership,
    pub(crate) pods: PodSet,
    pub(crate) goal: Goal,
    is_first_pass: bool,
    /// The addresses of this agent's pods that accept mTLS.
    neighbours: Ports,
    /// Whether pods with an earlier agent's rules are still to be looked for.
    pub(crate) orphan_scan: OrphanScan,
    /// Why the last pass could not write the node's rules, if it could not.
    pub(crate) node_error: Option<String>,
    /// Why kube-proxy will refuse some of what the pods exclude, if it will.
    cloak_warning: Option<&'static str>,
    /// Why the pods' rules cost more than they should, if they do.
    cost_warning: Option<String>,
}

/// What each pass works towards. Only a stopping agent has any but the first.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    Serve,
    /// Keep the rules in step with the snapshot, but take no new connection.
    Drain(DrainPlan),
    /// Serve, but let every caller in. It is the first step of an uninstall.
    OpenGates,
    /// Take every pod out of the mesh.
    Unenrol,
}

/// What the snapshot wants for one pod.
struct PodIntent {
    plan: PodPlan,
    inbound: Inbound,
}

type Intents<'a> = BTreeMap<&'a Name, PodIntent>;
type Failures = BTreeMap<Name, String>;

impl Goal {
    pub(crate) fn successor(self) -> Option<HandoverKey> {
        match self {
            Self::Drain(plan) => plan.successor,
            _ => None,
        }
    }
}

impl Reconciler {
    /// No flow is touched yet.
    pub(crate) fn new(
        node_name: String,
        node: NodeFirewall,
        egress: Egress,
        lock: Option<LeaderLock>,
        context: NodeContext,
    ) -> Self {
        Self {
            node_name,
            node,
            egress,
            context,
            leadership: Leadership::new(lock),
            pods: PodSet::default(),
            goal: Goal::Serve,
            is_first_pass: true,
            neighbours: Ports::default(),
            orphan_scan: OrphanScan::Done,
            node_error: None,
            cloak_warning: None,
            cost_warning: None,
        }
    }

    /// Finds out which agent leads, and leaves the lasting tables alone if it is another.
    pub(crate) fn refresh_leadership(&mut self) {
        self.leadership.refresh_role();
        let is_standby = !self.leadership.is_leader();
        self.node.set_standby(is_standby);
        self.pods.current.values_mut().for_each(|pod| pod.set_standby(is_standby));
    }

    /// Removes an earlier agent's rules from the pods that this one does not serve.
    pub(crate) fn release_orphans(&mut self, named: &[std::path::PathBuf]) {
        self.orphan_scan = teardown::release_orphans(&self.pods, &self.context, named);
    }

    /// Reads the routes of the pods that have changed theirs, and returns whether any table has to follow.
    pub(crate) fn refresh_networks(&mut self) -> bool {
        let pods = self.pods.current.values_mut();
        pods.fold(false, |any, pod| pod.refresh_network(&self.context) | any)
    }

    /// Call it when another agent has gone.
    pub(crate) fn forget_reset(&mut self) {
        for pod in self.pods.current.values_mut().filter(|pod| pod.is_adopted) {
            self.context.heartbeat.beat();
            pod.has_foreign_resets = true;
            pod.forget_outdated(&self.context);
        }
    }

    /// What the operator should know about this node.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.node
            .platform
            .warnings()
            .chain(self.cloak_warning.map(String::from))
            .chain(self.cost_warning.clone())
            .chain(self.egress.problems())
    }

    /// Brings the egress rules alone up to date, for what changes with no update of the snapshot.
    pub(crate) fn apply_egress(&mut self, planner: &Planner<'_>, now: Instant) {
        let platform = &self.node.platform;
        if !platform.can_enrol() {
            return;
        }
        let facts = NodeState {
            name: &self.node_name,
            addresses: &platform.addresses,
            kube_proxy: platform.data_plane.kube_proxy,
            can_rewrite: platform.can_rewrite,
            is_leader: self.leadership.is_leader(),
            is_off: planner.config.settings.disabled || self.goal == Goal::Unenrol,
        };
        self.egress.apply(planner, facts, now);
    }

    /// Why a pod that should be enrolled is not.
    pub(crate) fn error_of(&self, pod: &Name) -> Option<String> {
        let absent = || {
            (!self.pods.current.contains_key(pod))
                .then(|| "its network namespace was not found".into())
        };
        self.node_error.as_ref().or(self.pods.failures.get(pod)).cloned().or_else(absent)
    }

    /// Whether this agent has failed to enrol a pod that an older agent still serves.
    pub(crate) fn leaves_to_older(&self, pod: &Name) -> bool {
        self.leadership.had_peer_agent() && self.pods.failures.contains_key(pod)
    }

    /// Makes one pass.
    pub(crate) fn reconcile(&mut self, planner: &Planner<'_>, desired: &DesiredPods, now: Instant) {
        self.node_error =
            self.try_reconcile(planner, desired, now).err().map(|error| error.to_string());
        self.is_first_pass = false;
        if let Some(error) = &self.node_error {
            tracing::error!(error, "cannot write the node's rules");
        }
    }

    /// The error is the node's. A pod's own error goes into `failures`, and stops no other pod.
    fn try_reconcile(
        &mut self,
        planner: &Planner<'_>,
        desired: &DesiredPods,
        now: Instant,
    ) -> Result<(), Error> {
        self.refresh_leadership();
        let is_leader = self.leadership.is_leader();
        if let Some(reason) = self.node.platform.why_cannot_enrol() {
            let names = desired.located.keys().chain(&desired.unlocated);
            self.pods.failures = names.map(|name| (name.clone(), reason.clone())).collect();
            self.pods.observed.clone_from(&desired.observed);
            // It needs less of the kernel, and pods outside the mesh rely on it too.
            let has_masquerade = planner.config.settings.masquerade.is_some();
            return if has_masquerade {
                self.node.apply_masquerade(planner, is_leader)
            } else {
                Ok(())
            };
        }
        teardown::remove_unwanted(&mut self.pods, desired, is_leader, planner, &self.context, now);
        // An uninstall removes every pod's tables at its end, so the connections that only those carry can drain too.
        if self.goal != Goal::Unenrol {
            teardown::reap_drained(&mut self.pods, is_leader, &self.context);
        }
        self.node.apply_masquerade(planner, is_leader)?;
        self.publish_trust(&planner.config.settings);

        let mut failures = Failures::new();
        let intents = self.add_pods(planner, desired, &mut failures);
        // This comes before the pods' own rules, so that no alias leaves with the node's address.
        self.egress.set_pods(planner.snapshot, self.pods.for_egress(planner.snapshot, desired));
        self.apply_egress(planner, now);
        if self.is_first_pass {
            self.restore_dns(planner, &intents, &mut failures);
        }
        if let Goal::Drain(plan) = self.goal {
            teardown::drain(&mut self.pods, plan);
        }
        self.apply_inbound(planner, desired, &intents, &mut failures, now);
        self.publish_local_peers();
        // The node must know an alias before a pod sends it. It may refuse the bare address only after
        // the pod has stopped sending that. So its table is written both before and after the pods'.
        self.apply_node(planner, &intents)?;
        self.apply_outbound(planner, &intents, &mut failures);
        for pod in self.pods.current.values_mut().filter(|pod| !pod.lifecycle.is_enrolling()) {
            self.context.heartbeat.beat();
            pod.adopt_kernel_flows(planner, &self.context);
            pod.forget_outdated(&self.context);
        }
        self.apply_node(planner, &intents)?;
        if let Some(error) = self.egress.error() {
            let selected = desired.located.keys().filter(|pod| self.egress.selects(pod));
            failures.extend(selected.map(|pod| (pod.clone(), error.clone())));
        }

        for (pod, error) in
            failures.iter().filter(|(pod, error)| self.pods.failures.get(pod) != Some(error))
        {
            let what = if desired.observed.contains(pod) { "observe" } else { "enrol" };
            tracing::error!(%pod, error, "cannot {what} the pod");
        }
        self.pods.observed.clone_from(&desired.observed);
        self.pods.failures = failures;
        self.pods.note_reached_modes();
        self.cloak_warning =
            self.node.cloak_warning(planner, intents.values().map(|intent| &intent.plan));
        self.cost_warning = self.context.shared_sets.warning(intents.len() * planner.ports.len());
        Ok(())
    }

    /// Gives the pods' renewal tasks the roots to trust.
    fn publish_trust(&self, settings: &Settings) {
        let has_roots = !settings.trust.roots.is_empty();
        let bundle = has_roots.then(|| TrustBundle {
            trust: settings.trust.clone(),
            domain: settings.trust_domain.clone(),
        });
        if *self.context.trust.borrow() != bundle {
            self.context.trust.send_replace(bundle);
        }
    }

    /// Works out what is wanted for each desired pod, and takes on those that are new.
    fn add_pods<'a>(
        &mut self,
        planner: &Planner<'_>,
        desired: &'a DesiredPods,
        failures: &mut Failures,
    ) -> Intents<'a> {
        failures.extend(
            desired.unlocated.iter().map(|name| (name.clone(), PodError::Unlocated.to_string())),
        );
        let selects_pods =
            planner.config.policies.iter().any(|policy| !policy.spec.pod_selector.is_empty());
        let (mut intents, mut common_plans) = (Intents::new(), CommonPlans::default());
        for (name, path) in &desired.located {
            if selects_pods && planner.snapshot.pod(name).is_none() {
                failures.insert(name.clone(), PodError::Unlisted.to_string());
            }
            self.context.heartbeat.beat();
            let mode = desired.mode_of(name);
            let intent = self.intent(planner, name, mode, &mut common_plans);
            if !self.pods.current.contains_key(name)
                && let Err(error) = self.add_pod(name, path, mode, &intent.plan)
            {
                failures.insert(name.clone(), error.to_string());
            }
            intents.insert(name, intent);
        }
        intents
    }

    fn intent(
        &self,
        planner: &Planner<'_>,
        name: &Name,
        mode: EnrolmentMode,
        common_plans: &mut CommonPlans,
    ) -> PodIntent {
        let mut plan = match mode {
            EnrolmentMode::Enrolled => planner.pod(name, common_plans),
            EnrolmentMode::Observed => planner.observed_pod(name),
        };
        // Without the cloak some flows are refused. Without the rest of the plan, they would reach the
        // wrong host.
        if !self.node.platform.can_rewrite {
            plan.cloak = IpSet::default();
        }
        // Another mesh's sidecar decides what reaches its pod.
        if plan.sidecar || plan.observed {
            return PodIntent { plan, inbound: no_rules() };
        }
        let mut inbound = planner.snapshot.inbound(&planner.config.settings, name, &self.node_name);
        if self.goal == Goal::OpenGates {
            inbound = opened(&inbound);
        }
        // A probe comes from whichever of the node's addresses is on the way to the pod, such as a bridge's.
        inbound.node_addresses.extend(&self.node.platform.addresses);
        PodIntent { plan, inbound }
    }

    fn add_pod(
        &mut self,
        name: &Name,
        path: &Path,
        mode: EnrolmentMode,
        plan: &PodPlan,
    ) -> Result<(), PodError> {
        let netns = Netns::open(path)?;
        if let Some(other) =
            self.pods.current.values().find(|other| other.workload.netns.id() == netns.id())
        {
            return Err(PodError::Shared(other.name().clone()));
        }
        let mut pod = ManagedPod::new(name, path, netns, mode, plan, &self.context)?;
        pod.set_standby(!self.leadership.is_leader());
        let what = if mode == EnrolmentMode::Observed { "observing" } else { "enrolling" };
        tracing::info!(pod = %name, addresses = ?pod.addresses(), "{what}");
        self.pods.current.insert(name.clone(), pod);
        Ok(())
    }

    /// Captures the lookups of the pods that an earlier agent has left, without waiting for their certificates.
    ///
    /// Every base table comes first. A rule with a BPF program waits for the kernel to free whatever has just been
    /// replaced, and that would be a wait for each pod.
    fn restore_dns(
        &mut self,
        planner: &Planner<'_>,
        intents: &Intents<'_>,
        failures: &mut Failures,
    ) {
        let mut restored = Vec::new();
        for (name, pod) in &mut self.pods.current {
            self.context.heartbeat.beat();
            let base = intents
                .get(name)
                .map(|intent| pod.restore_base(&intent.plan, planner, &self.context));
            match base {
                Some(Ok(true)) => restored.push(pod),
                Some(Err(error)) => _ = failures.insert(name.clone(), error.to_string()),
                Some(Ok(false)) | None => {}
            }
        }
        for pod in restored {
            self.context.heartbeat.beat();
            if let Err(error) = pod.capture_dns(&self.context) {
                failures.insert(pod.name().clone(), error.to_string());
            }
        }
    }

    fn apply_inbound(
        &mut self,
        planner: &Planner<'_>,
        desired: &DesiredPods,
        intents: &Intents<'_>,
        failures: &mut Failures,
        now: Instant,
    ) {
        let awaiting = self.pods.awaiting_certificates(&desired.held);
        for (name, intent) in intents {
            let Some(pod) = self.pods.current.get_mut(name) else { continue };
            self.context.heartbeat.beat();
            if let Err(error) = pod.apply_inbound(
                &intent.inbound,
                awaiting.contains(name),
                planner,
                &self.context,
                now,
            ) {
                failures.insert((*name).clone(), error.to_string());
            }
        }
        // If a pod has left and come back, its connections from before must obey its present rules.
        for former in &self.pods.terminating {
            match intents.get(former.name()) {
                Some(intent) => former.inbound.authorize_by(&intent.inbound),
                None => former.inbound.authorize_by(&no_rules()),
            }
        }
    }

    /// Tells the workers which of this agent's pods accept mTLS, and then the shared sets.
    fn publish_local_peers(&mut self) {
        let mut local = PeerMap::new();
        for pod in self.pods.current.values() {
            let Some(identity) = pod.identity() else { continue };
            local.extend(pod.addresses().iter().map(|&address| (address, identity.clone())));
        }
        let addresses: Ports = Arc::new(local.keys().copied().map(Port::host).collect());
        // A draining agent's pods still accept mTLS, through its successor.
        if !matches!(self.goal, Goal::Drain(_)) {
            self.context.peers.set_local(local);
        }
        // If there are no shared sets, the rest of this pass writes the pods' own.
        self.context.shared_sets.edit(&difference(
            SharedSet::LocalPeers,
            &self.neighbours,
            &addresses,
        ));
        self.neighbours = addresses;
    }

    fn apply_outbound(
        &mut self,
        planner: &Planner<'_>,
        intents: &Intents<'_>,
        failures: &mut Failures,
    ) {
        for (name, intent) in intents {
            let Some(pod) =
                self.pods.current.get_mut(name).filter(|pod| !pod.lifecycle.is_enrolling())
            else {
                continue;
            };
            self.context.heartbeat.beat();
            let applied = match pod.certificate_error() {
                // This agent would send plaintext where the older one sends mTLS.
                Some(why) if self.leadership.had_peer_agent() => Err(PodError::Uncertified(why)),
                _ => pod.apply_outbound(&intent.plan, &self.neighbours, planner, &self.context),
            };
            if let Err(error) = applied {
                failures.insert((*name).clone(), error.to_string());
            }
        }
    }

    fn apply_node(&mut self, planner: &Planner<'_>, intents: &Intents<'_>) -> Result<(), Error> {
        // After a restart, the earlier agent's node table is the one that matches the pods' tables. It
        // stays until some pod's own rules are to be written.
        let mut pods = self.pods.current.values();
        if pods.clone().all(|pod| pod.lifecycle.is_enrolling()) && pods.any(|pod| pod.is_adopted) {
            return Ok(());
        }
        let enrolled = |name: &Name| {
            let intent = intents.get(name).filter(|intent| !intent.plan.observed)?;
            Some((self.pods.current.get(name)?, intent))
        };
        let current = self.pods.current.keys().filter_map(enrolled).map(|(pod, intent)| {
            // An earlier agent's rules are still in force in this pod, so the node must keep its part of them.
            let (bypassed, inbound) = match pod.is_adopted && pod.lifecycle.is_enrolling() {
                true => (&intent.plan.bypass, intent.inbound.clone()),
                false => (&pod.bypassed, Inbound::clone(&pod.inbound.rules())),
            };
            NodePod {
                addresses: pod.addresses().to_vec(),
                plan: &intent.plan,
                bypassed,
                inbound: Some(inbound),
            }
        });
        let former = self
            .pods
            .terminating
            .iter()
            .filter(|pod| pod.lifecycle.holds_aliases() && enrolled(pod.name()).is_none());
        let former = former.map(|pod| NodePod {
            addresses: pod.addresses().to_vec(),
            plan: &pod.plan,
            bypassed: &pod.bypassed,
            inbound: None,
        });
        let has_old_filters =
            self.pods.current.values().any(|pod| pod.is_adopted && pod.lifecycle.is_enrolling());
        self.node.apply(planner, &current.chain(former).collect::<Vec<_>>(), !has_old_filters)
    }
}
