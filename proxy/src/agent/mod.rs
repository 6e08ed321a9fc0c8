//! The control loop: updates and new pods in, balancers and kernel rules out.
//!
//! It waits in one place only, for the next event, and handles each event to its end without waiting.
//! Whatever takes time, such as a pod's certificate, is a state of that pod and ends in another event.

mod new_pods;
mod shares;
mod stop;

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use rhumb_dataplane::{ClusterState, FindingLog};
use rhumb_destination::{
    Change, Collision, Feed, Membership, OutboundPolicy, Reports, Settings, Update,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::AbortHandle,
    time::{Interval, MissedTickBehavior, interval, sleep_until},
};

use self::{shares::ShareTimer, stop::Stop};
use crate::{
    admin::{request::AdminRequest, router::Readiness},
    cache::ClusterCache,
    cni::{CniServer, PendingAdd},
    collisions::Collisions,
    discovery::{DesiredPods, PodDiscovery},
    memory,
    metrics::Metrics,
    options::{Error, ExtraOptions, Options},
    pod::managed::ManagedPod,
    progress::{Progress, SyncState},
    reconcile::{
        drift,
        reconciler::{Goal, Reconciler},
    },
    status::StatusView,
};

/// How often the kernel is checked for what changes with no event.
const DRIFT_POLL: Duration = Duration::from_secs(2);
/// How often the CNI configuration is checked.
const CNI_POLL: Duration = Duration::from_millis(500);
/// How often a stopping agent looks at how far it has got.
const SHUTDOWN_POLL: Duration = Duration::from_millis(25);

pub(crate) struct Agent {
    pub(crate) options: Options,
    pub(crate) extra: ExtraOptions,
    /// None until SIGTERM.
    pub(crate) shutdown: Option<Stop>,
    pub(crate) feed: Feed,
    pub(crate) progress: Progress,
    pub(crate) cache: ClusterCache,
    pub(crate) discovery: PodDiscovery,
    pub(crate) reconciler: Reconciler,
    /// When the last pass was made.
    pub(crate) reconciled_at: Instant,
    pub(crate) cni: Option<CniServer>,
    /// CNI ADDs for pods that are not in the snapshot yet.
    pub(crate) unknown_adds: Vec<PendingAdd>,
    /// CNI ADDs for pods that are being enrolled.
    pub(crate) enrolling_adds: Vec<PendingAdd>,
    pub(crate) collisions: Collisions,
    pub(crate) findings: FindingLog,
    /// The policies that the findings were made under.
    pub(crate) findings_policies: Vec<Arc<OutboundPolicy>>,
    pub(crate) metrics: Metrics,
    pub(crate) readiness: watch::Sender<Readiness>,
    /// The task that holds the admin address.
    pub(crate) admin_listener: AbortHandle,
}

/// The events that come from the agent's other threads and tasks.
pub(crate) struct Inbox {
    pub(crate) adds: mpsc::Receiver<PendingAdd>,
    pub(crate) collisions: mpsc::Receiver<Collision>,
    pub(crate) admin: mpsc::Receiver<AdminRequest>,
}

impl Agent {
    /// Runs until SIGTERM or SIGINT, and then until it has shut down or a second one comes.
    pub(crate) async fn run(mut self, mut inbox: Inbox) -> Result<(), Error> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut stop =
            async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        let (mut drift_poll, mut cni_poll) = (every(DRIFT_POLL), every(CNI_POLL));
        let mut shutdown_poll = every(SHUTDOWN_POLL);
        tokio::spawn(self.reconciler.context.heartbeat.clone().keep_beating());
        if self.extra.is_stopping {
            self.start_shutdown();
        }
        let certificate_changed = self.reconciler.context.certificate_changed.clone();
        let routes_changed = self.reconciler.context.routes_changed.clone();
        let gateway_changed = self.reconciler.egress.health_changed();
        let mut share_timer = ShareTimer::new(self.reconciler.context.kernel_news.clone());
        loop {
            // A pass that failed early leaves deadlines in the past. The drift check tries those again.
            let deadline =
                self.reconciler.pods.next_deadline().filter(|at| *at > self.reconciled_at);
            tokio::select! {
                update = self.feed.updates.recv() => self.handle_update(update.ok_or(Error::SourceStopped)?)?,
                Some(add) = inbox.adds.recv() => self.receive_add(add),
                Some(collision) = inbox.collisions.recv() => self.record_collision(collision),
                Some(request) = inbox.admin.recv() => self.handle_admin(request),
                () = certificate_changed.notified() => self.handle_certificate(),
                () = routes_changed.notified() => if self.reconciler.refresh_networks() { self.reconcile() },
                Some(()) = changed(&mut self.extra.dns_relays), if self.progress.has_snapshot() => self.reconcile(),
                () = gateway_changed.notified() => self.refresh_egress(),
                cause = share_timer.due() => share_timer.restart(cause, self.follow_estimates(cause)),
                () = at(deadline) => self.reconcile(),
                _ = drift_poll.tick(), if self.progress.has_snapshot() => self.check_drift(),
                _ = cni_poll.tick(), if self.cni.is_some() => self.check_cni(),
                never = self.findings.receive() => match never {},
                _ = shutdown_poll.tick(), if self.shutdown.is_some() => {
                    if self.advance_shutdown(&mut inbox).is_break() {
                        break;
                    }
                }
                () = stop() => match self.shutdown {
                    None => self.start_shutdown(),
                    Some(_) => break,
                },
            }
            if self.sort_adds() {
                // The replies so far are written by other tasks, which should not wait for this pass.
                tokio::task::yield_now().await;
                // Cilium may have attached its balancer just before it made these pods' networks.
                self.refresh_socket_balancer();
                self.reconcile();
            }
            self.answer_enrolled_adds();
            self.publish_status();
            self.reconciler.pods.start_certificate_timers(Instant::now());
        }
        self.exit()
    }

    fn handle_update(&mut self, update: Update) -> Result<(), Error> {
        match update {
            Update::Fatal(reason) => return Err(Error::Configuration(reason)),
            Update::Age(age) => {
                self.progress.note_age(Instant::now(), age);
                self.metrics.snapshot_age.set(age.as_secs_f64());
            }
            Update::Rejected(reason) => {
                tracing::error!("keeping the last good state: {reason}");
                self.metrics.rejected_updates.inc();
                self.progress.rejected = Some(reason);
            }
            Update::Changes { settings, changes } => self.apply_changes(settings, changes)?,
        }
        Ok(())
    }

    fn apply_changes(&mut self, settings: Settings, changes: Vec<Change>) -> Result<(), Error> {
        tracing::debug!(changes = changes.len(), "update");
        let received = Instant::now();
        let is_first = !self.progress.has_snapshot();
        // An agent that is stopping already has nothing to take over for.
        if is_first && self.shutdown.is_some() {
            return Ok(());
        }
        if is_first {
            self.reconciler.context.rank = self.reconciler.leadership.claim()?;
            self.reconciler.context.heartbeat.expect_long_task();
        }
        let already_waiting = self.reconciler.pods.waiting();
        self.reconciler.context.traffic.note_changes(&self.cache.state.snapshot, &changes);
        // The workers have the new endpoints as soon as this returns, before any rule is written.
        let tables_may_differ = self.cache.apply(&settings, changes);
        let are_sets_shared =
            self.reconciler.context.shared_sets.edit(&self.cache.take_set_edits());
        self.follow_addresses();
        self.discovery.settings = settings;
        let has_lost_collision =
            self.collisions.has_lost_service(&self.cache.state.snapshot, &self.reconciler.pods);
        if tables_may_differ || !are_sets_shared || has_lost_collision || is_first {
            self.refresh_socket_balancer();
            self.reconcile();
        }
        if is_first {
            self.reconciler
                .release_orphans(&Vec::from_iter(self.discovery.named.values().cloned()));
            // A whole snapshot has just been decoded, and its changes dropped.
            memory::release_freed();
        }
        if self.progress.rejected.is_some() {
            self.progress.rejected = None;
            tracing::info!("the configuration is good again");
        }
        self.progress.note_update(received, &self.reconciler.pods.waiting() - &already_waiting);
        Ok(())
    }

    /// Makes one pass over the node's and the pods' rules, and reports the result.
    fn reconcile(&mut self) {
        if let Some(relays) = &mut self.extra.dns_relays {
            self.reconciler.context.dns_relays.clone_from(&relays.borrow_and_update());
        }
        // A relay is at a ClusterIP, and a rule that sent a lookup there would come too late for the balancer.
        if self.cache.has_socket_balancer() {
            self.reconciler.context.dns_relays.clear();
        }
        let cluster = &self.cache.state;
        if let Some(cni) = &mut self.cni {
            let (local, by_policy) =
                (self.cache.local_pods(), !self.reconciler.node.platform.can_enrol());
            let has_changed =
                cni.set_hold_list(self.discovery.hold_list(&cluster.snapshot, local, by_policy));
            if has_changed && self.reconciler.leadership.is_leader() {
                cni.reconcile();
            }
        }
        let recorded = self.cni.iter().flat_map(|cni| cni.installation.recorded_pods()).collect();
        let host_netns = &self.reconciler.context.host_netns;
        let mut desired = self.discovery.desired(
            &cluster.snapshot,
            self.cache.local_pods(),
            recorded,
            host_netns,
        );
        if self.reconciler.goal == Goal::Unenrol {
            desired = DesiredPods::default();
        }
        desired.held = self.held_pods();
        self.reconciler.pods.keep_known_netns(&mut desired);
        self.reconciler.pods.leave_out_sandboxed(&mut desired);
        self.reconciled_at = Instant::now();
        self.reconciler.reconcile(&self.cache.planner(), &desired, self.reconciled_at);

        self.collisions.forget_fixed(cluster, &self.reconciler.pods);
        self.forget_outdated_findings();
        self.cache.report(self.reconciler.warnings(), &self.metrics);
        self.report_to_source();
    }

    /// Follows the gateways' health, and puts back any tunnel or route that has gone.
    fn refresh_egress(&mut self) {
        self.reconciler.refresh_leadership();
        let before = self.reconciler.egress.problems();
        let earlier_error = self.reconciler.egress.error().cloned();
        self.reconciler.apply_egress(&self.cache.planner(), Instant::now());
        // A whole pass marks the selected pods as failed, or as enrolled again.
        if self.reconciler.egress.error() != earlier_error.as_ref() {
            return self.reconcile();
        }
        if self.reconciler.egress.problems() != before {
            self.cache.report(self.reconciler.warnings(), &self.metrics);
            self.report_to_source();
        }
    }

    /// Finds out whether a socket balancer covers the pods, tells the workers, and says whether that has changed.
    fn refresh_socket_balancer(&mut self) -> bool {
        let Reconciler { node, context, .. } = &self.reconciler;
        let ports = self.cache.planner().ports.served();
        let Some(has_one) = node.platform.has_socket_balancer(ports, &context.host_netns) else {
            return false;
        };
        let has_changed = self.cache.set_socket_balancer(has_one);
        if has_changed {
            let what = if has_one { "now replaces" } else { "no longer replaces" };
            tracing::info!("a socket balancer {what} pods' ClusterIPs inside connect()");
        }
        has_changed
    }

    /// A certificate has come, or a first request for one has failed.
    fn handle_certificate(&mut self) {
        // When a hundred pods start together, one pass at the end does for all of them.
        let pods = &self.reconciler.pods;
        let awaiting = pods.awaiting_certificates(&self.held_pods());
        let can_go_on = |pod: &ManagedPod| match pod.lifecycle.awaits_certificate() {
            true => !awaiting.contains(pod.name()),
            false => pod.lacks_mtls(),
        };
        if pods.current.values().any(can_go_on) {
            self.reconcile();
        }
    }

    fn check_drift(&mut self) {
        let aliases = self.cache.state.config.aliases.iter().map(|range| range.service.addr());
        let drift = drift::check(&mut self.reconciler, &Vec::from_iter(aliases));
        self.metrics.repairs.inc_by(drift.repairs);
        if self.refresh_socket_balancer() || drift.needs_reconcile {
            self.discovery.forget_addresses();
            self.reconcile();
        }
        self.reconciler.egress.drop_ended_pods();
        self.refresh_egress();
        if self.reconciler.context.records.quota.take_freed() {
            memory::release_freed();
        }
        self.send_tap_heartbeats();
        // It is repeated until the snapshot shows it, so a report that is lost does no harm.
        self.report_to_source();
    }

    fn handle_admin(&mut self, request: AdminRequest) {
        // A reply that cannot be sent is for a command that has given up.
        match request {
            AdminRequest::Status(reply) => {
                let (findings, left_out) = self.findings.findings();
                let _ = reply.send(self.view().status(findings, left_out, Instant::now()));
            }
            AdminRequest::LookUpPod(pod, reply) => {
                let _ = reply.send(self.view().look_up(pod.as_ref(), Instant::now()));
            }
            AdminRequest::Workloads(reply) => {
                let _ = reply
                    .send(self.reconciler.pods.all().map(|pod| pod.workload.clone()).collect());
            }
            AdminRequest::TapAdded if self.progress.has_snapshot() => {
                self.reconcile();
                self.send_tap_heartbeats();
            }
            AdminRequest::TapAdded => {}
        }
    }

    fn send_tap_heartbeats(&self) {
        self.reconciler.context.taps.heartbeat(self.reconciler.pods.current.keys());
    }

    fn record_collision(&mut self, collision: Collision) {
        let is_new = self.collisions.record(collision, &self.cache.state, &self.reconciler.pods);
        if is_new {
            self.metrics.dns_collisions.inc();
            self.report_to_source();
        }
    }

    /// Forgets the findings that were made under another policy, or where nothing is observed now.
    fn forget_outdated_findings(&mut self) {
        let ClusterState { snapshot, config, .. } = &self.cache.state;
        let is_same_policy = self.findings_policies == config.policies;
        self.findings.retain(|namespace| {
            // A namespace's findings outlive its pods, which may be those of Jobs.
            let label =
                snapshot.namespace(namespace).map(|found| found.membership(&config.settings));
            let has_observed_pod =
                self.reconciler.pods.observed.iter().any(|pod| pod.namespace() == namespace);
            is_same_policy && (label == Some(Membership::Observe) || has_observed_pod)
        });
        self.findings_policies.clone_from(&config.policies);
    }

    /// Asks the source to write the pods' annotations, an Event for each collision, and what is new of the gateways.
    fn report_to_source(&self) {
        let reports = Reports {
            pods: self.view().outdated_annotations(),
            collisions: self.collisions.all().to_vec(),
        };
        let is_empty = reports.pods.is_empty() && reports.collisions.is_empty();
        // A draining agent would have its pods' callers send plaintext, which the pods may refuse.
        let is_draining = matches!(self.reconciler.goal, Goal::Drain(_));
        if self.reconciler.leadership.is_leader() && !is_draining && !is_empty {
            self.feed.reports.send_replace(reports);
        }
        let Some(gateway_updates) = &self.extra.gateway_updates else { return };
        let updates =
            self.reconciler.egress.updates(&self.cache.state.snapshot, &self.options.node);
        if self.reconciler.leadership.is_leader() && !updates.is_empty() {
            gateway_updates.send_replace(updates);
        }
    }

    /// Sets the gauges, then the count of updates, then readiness. Whoever sees a later one of these
    /// change can rely on the earlier ones.
    fn publish_status(&mut self) {
        self.view().set_gauges();
        let was_synced = self.progress.state == SyncState::Synced;
        let finished = self.progress.finish_updates(&self.reconciler.pods.waiting());
        if !was_synced && self.progress.state == SyncState::Synced {
            tracing::info!(services = self.cache.state.snapshot.services().len(), "synced");
        }
        self.metrics.updates.inc_by(finished);
        // An agent that is not ready stays so while a running pod is on its way in, since that can still
        // fail. Otherwise one lucky probe during an upgrade would stop the older agent.
        let (pods, held) = (&self.reconciler.pods, self.held_pods());
        let is_undecided =
            pods.current.keys().any(|pod| pods.is_enrolling(pod) && !held.contains(pod));
        let readiness = match self.shutdown {
            None => self.view().readiness(),
            Some(_) => Err("draining".into()),
        };
        if readiness.is_err() || !is_undecided {
            let is_ready = readiness.is_ok();
            self.reconciler.leadership.set_ready(is_ready);
            let _ = self.readiness.send_replace(readiness);
            let may_lift =
                is_ready || (self.shutdown.is_none() && self.view().has_done_all_it_can());
            if let Some(lifts_taint) =
                self.extra.lifts_taint.as_ref().filter(|was| *was.borrow() != may_lift)
            {
                lifts_taint.send_replace(may_lift);
            }
        }
    }

    fn view(&self) -> StatusView<'_> {
        StatusView {
            node: &self.options.node,
            cache: &self.cache,
            discovery: &self.discovery,
            reconciler: &self.reconciler,
            progress: &self.progress,
            collisions: &self.collisions,
            metrics: &self.metrics,
            cni_error: self.cni.as_ref().and_then(|cni| cni.error.as_ref()),
        }
    }
}

fn every(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// None if the value will never change.
async fn changed<T>(value: &mut Option<watch::Receiver<T>>) -> Option<()> {
    value.as_mut()?.changed().await.ok()
}

/// Ends at `deadline`, or never if there is none.
async fn at(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline.into()).await,
        None => pending().await,
    }
}
