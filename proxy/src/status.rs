//! What the agent says of itself: its pods' annotations, its gauges, its readiness and its `/status` page.
//!
//! All of it is derived from the control loop's state, and none of it changes that.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant, SystemTime},
};

use rhumb_dataplane::{ClusterState, Finding};
use rhumb_destination::{EnrolmentStatus, Name, Pod, PodReport};

use crate::{
    admin::{
        request::PodLookup,
        router::Readiness,
        types::{PodStatus, STALE_PROBLEM, Source, Status},
    },
    cache::ClusterCache,
    collisions::Collisions,
    discovery::PodDiscovery,
    metrics::Metrics,
    pod::managed::{EnrolmentMode, ManagedPod},
    progress::{Progress, SyncState},
    reconcile::reconciler::{Goal, Reconciler},
};

/// An agent gives up a silent replica after 15 s, and then tries another.
const STALE_AFTER: Duration = Duration::from_secs(30);
/// `rhumb check` lists them all.
const MAX_MISTAKES: usize = 100;

/// The control loop's state, borrowed for reporting.
pub(crate) struct StatusView<'a> {
    pub(crate) node: &'a str,
    pub(crate) cache: &'a ClusterCache,
    pub(crate) discovery: &'a PodDiscovery,
    pub(crate) reconciler: &'a Reconciler,
    pub(crate) progress: &'a Progress,
    pub(crate) collisions: &'a Collisions,
    pub(crate) metrics: &'a Metrics,
    /// Why new pods are not being held, if they are not.
    pub(crate) cni_error: Option<&'a String>,
}

impl StatusView<'_> {
    /// The agent is ready when it is synced, and every pod that should be enrolled is.
    pub(crate) fn readiness(&self) -> Readiness {
        if let Some(reason) = self.reconciler.node.platform.why_cannot_enrol() {
            return Err(reason);
        }
        if self.progress.state != SyncState::Synced {
            return Err("not synced".into());
        }
        if let Some(error) = self.reconciler.node_error.as_ref().or(self.cni_error) {
            return Err(error.clone());
        }
        match self.failed_pods().next() {
            Some((pod, error)) => Err(format!("pod {pod} is not enrolled: {error}")),
            None => Ok(()),
        }
    }

    /// Whether it will never be ready, and yet holds back the pods that must not run outside the mesh.
    pub(crate) fn has_done_all_it_can(&self) -> bool {
        !self.reconciler.node.platform.can_enrol()
            && self.progress.state == SyncState::Synced
            && self.cni_error.is_none()
    }

    pub(crate) fn set_gauges(&self) {
        let Self { metrics, reconciler, .. } = self;
        let count =
            |mode| reconciler.pods.reached.values().filter(|of| **of == mode).count() as i64;
        metrics.services.set(self.cache.state.snapshot.services().len() as i64);
        metrics.mtls_addresses.set(self.cache.announced() as i64);
        metrics.pods_enrolled.set(count(EnrolmentMode::Enrolled));
        metrics.pods_observed.set(count(EnrolmentMode::Observed));
        metrics.pods_failed.set(self.failed_pods().count() as i64);
        let others = [
            self.progress.rejected.is_some(),
            reconciler.node.platform.warnings().next().is_some(),
            self.cni_error.is_some(),
        ];
        let problems = self.cache.state.config.problems.len()
            + others.into_iter().filter(|is_wrong| *is_wrong).count();
        metrics.config_problems.set(problems as i64);
    }

    /// The pods whose annotations do not say what is true.
    pub(crate) fn outdated_annotations(&self) -> Vec<PodReport> {
        let pods = &self.reconciler.pods;
        // An older agent may still serve these with mTLS. Taking their identity out of the annotation
        // would have their callers send plaintext.
        let is_settled =
            |pod: &Name| !pods.is_enrolling(pod) && !self.reconciler.leaves_to_older(pod);
        let outdated =
            self.cache.local_pods().filter(|pod| is_settled(&pod.name)).filter_map(|pod| {
                let identity = pods.current.get(&pod.name).and_then(ManagedPod::identity);
                // Once its gates are open, its callers may as well send plaintext.
                let is_open = self.reconciler.goal == Goal::OpenGates
                    && self.reconciler.error_of(&pod.name).is_none();
                let identity = identity.filter(|_| !is_open);
                let status = self.status_of(&pod.name);
                let is_outdated = pod.enrolment() != status
                    || pod.accepts_mtls != identity.is_some()
                    || self.has_old_exclusions(pod);
                is_outdated.then(|| PodReport {
                    name: pod.name.clone(),
                    uid: pod.uid,
                    status: status.map(|status| status.to_string()),
                    identity,
                })
            });
        outdated.collect()
    }

    /// Whether the pod's rules are for other exclusions than its annotation says. The destination service goes by
    /// that when it answers the pod's lookups, and writes it at each report.
    fn has_old_exclusions(&self, pod: &Pod) -> bool {
        let reconciler = self.reconciler;
        !reconciler.context.dns_relays.is_empty()
            && reconciler.error_of(&pod.name).is_none()
            && self
                .cache
                .state
                .policies
                .get(&pod.name)
                .is_some_and(|policy| pod.applied_exclusions() != policy.digest.as_deref())
    }

    /// The answer to `explain`'s question about a pod. None before the first snapshot.
    pub(crate) fn look_up(&self, name: Option<&Name>, now: Instant) -> Option<PodLookup> {
        let pod = name.and_then(|name| self.reconciler.pods.current.get(name));
        let source = Source {
            node: self.node.into(),
            synced_seconds_ago: self.progress.age(now)?.as_secs(),
            in_force: name.is_none()
                || pod.is_some_and(|pod| {
                    pod.mode == EnrolmentMode::Enrolled && !pod.lifecycle.is_enrolling()
                }),
        };
        let kernel_ports = pod.map(ManagedPod::kernel_ports).unwrap_or_default();
        Some(PodLookup { source, workload: pod.map(|pod| pod.workload.clone()), kernel_ports })
    }

    /// The `/status` page, less what the admin thread reads from the kernel itself.
    pub(crate) fn status(
        &self,
        findings: Vec<Finding>,
        findings_left_out: u64,
        now: Instant,
    ) -> Status {
        let cluster @ ClusterState { snapshot, config, .. } = &self.cache.state;
        let pods = &self.reconciler.pods;
        let local = self.cache.local_pods().map(|pod| &pod.name);
        let names: BTreeSet<_> = local
            .chain(pods.current.keys())
            .chain(pods.failures.keys())
            .chain(self.discovery.named.keys())
            .collect();
        let problems = config.problems.iter().map(ToString::to_string);
        let rejected =
            self.progress.rejected.iter().map(|why| format!("keeping the last good state: {why}"));
        let stale = (self.progress.has_snapshot() && self.progress.reported_age() >= STALE_AFTER)
            .then(|| STALE_PROBLEM.into());
        let mistakes = snapshot
            .mistakes(&config.settings, self.cache.local_pods())
            .into_iter()
            .take(MAX_MISTAKES);
        let policies = config.policies.iter().map(|policy| match policy.name.as_str() {
            "" => "the chart's values or flags".into(),
            _ => policy.origin(),
        });
        Status {
            node: self.node.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            fault: self.readiness().err(),
            synced_seconds_ago: self.progress.age(now).map(|age| age.as_secs()),
            disabled: config.settings.disabled,
            services: snapshot.services().len(),
            policies: policies
                .chain(snapshot.egress_policies().map(|policy| policy.origin()))
                .collect(),
            problems: (stale.into_iter().chain(problems).chain(rejected))
                .chain(self.reconciler.warnings())
                .chain(mistakes)
                .collect(),
            repairs: self.metrics.repairs.get(),
            decides_sources: config.settings.masquerade.is_some()
                || config.settings.keep_pod_address
                || config.policies.iter().any(|policy| policy.spec.keep_pod_address),
            earlier_masquerades: Vec::new(),
            pods: names.into_iter().filter_map(|name| self.pod_status(name)).collect(),
            collisions: self.collisions.current(cluster, pods).map(ToString::to_string).collect(),
            findings,
            findings_left_out,
        }
    }

    fn pod_status(&self, name: &Name) -> Option<PodStatus> {
        let pod = self.reconciler.pods.current.get(name);
        let credentials = pod.and_then(|pod| pod.workload.tls.credentials.load_full());
        let time_left = credentials
            .map(|held| held.expires.duration_since(SystemTime::now()).unwrap_or_default());
        Some(PodStatus {
            name: name.to_string(),
            status: self.status_of(name)?.to_string(),
            captures_dns: pod.is_some_and(ManagedPod::captures_dns),
            identity: pod.and_then(ManagedPod::identity).map(|identity| identity.to_string()),
            certificate_seconds_left: time_left.map(|left| left.as_secs()),
        })
    }

    /// None for a pod that is not in the mesh, or not yet.
    fn status_of(&self, name: &Name) -> Option<EnrolmentStatus> {
        let snapshot = &self.cache.state.snapshot;
        let pods = &self.reconciler.pods;
        let (listed, managed) = (snapshot.pod(name), pods.current.get(name));
        if let Some(why) = listed.and_then(|pod| self.discovery.skip_reason(snapshot, pod)) {
            return Some(EnrolmentStatus::Skipped(why));
        }
        if pods.sandboxed.contains_key(name) {
            return Some(EnrolmentStatus::Skipped(
                "its runtime has its own network stack, which rhumb's rules do not see".into(),
            ));
        }
        let failure = pods.failures.get(name);
        if failure.is_none() && (managed.is_none() || pods.is_enrolling(name)) {
            let was_observed = pods.reached.get(name) == Some(&EnrolmentMode::Observed);
            return was_observed.then_some(EnrolmentStatus::Observed);
        }
        if pods.observed.contains(name) {
            return Some(match failure.or(managed.and_then(|pod| pod.flow_log.error())) {
                Some(why) => EnrolmentStatus::Degraded(format!("not observed: {why}")),
                None => EnrolmentStatus::Observed,
            });
        }
        if let Some(error) = self.reconciler.error_of(name) {
            return Some(EnrolmentStatus::Failed(error));
        }
        let unsupported = self.reconciler.node.platform.unsupported().map(String::from);
        let unsupported =
            unsupported.filter(|_| managed.is_some_and(|pod| pod.plan.has_overlap_rule));
        let no_egress = self
            .reconciler
            .node
            .platform
            .why_no_egress()
            .filter(|_| self.reconciler.egress.selects(name));
        let unsupported = unsupported.or(no_egress.map(String::from));
        let aliases = self.cache.state.config.aliases.iter().map(|range| range.external);
        let own_rules = || managed?.own_network.warning(aliases);
        Some(match unsupported.or_else(|| managed?.certificate_error()).or_else(own_rules) {
            Some(why) => EnrolmentStatus::Degraded(why),
            None if snapshot.has_other_mesh(name) => EnrolmentStatus::BesideSidecar,
            None if snapshot.has_socket_balancer(name) => EnrolmentStatus::ByName,
            None => EnrolmentStatus::Enrolled,
        })
    }

    /// A pod that cannot be observed is not among these: it has lost nothing, and must not hold up an upgrade.
    fn failed_pods(&self) -> impl Iterator<Item = (&Name, &String)> {
        let pods = &self.reconciler.pods;
        pods.failures.iter().filter(|(pod, _)| !pods.observed.contains(pod))
    }
}
