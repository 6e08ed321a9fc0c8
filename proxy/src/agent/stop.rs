//! The control loop's part in a shutdown.
//!
//! [`Shutdown`] makes the decisions. This module gathers its facts, and does what each stage calls for.

use std::{
    ops::ControlFlow,
    time::{Duration, Instant},
};

use rhumb_capture::{Successor, cni::CniAddReply};
use rhumb_destination::{Name, kube::Access};
use tokio::sync::watch;

use super::{Agent, Inbox};
use crate::{
    options::Error,
    pod::{managed::ManagedPod, translated::translated},
    reconcile::reconciler::Goal,
    shutdown::{Cause, Facts, Shutdown, UNINSTALL_ALIAS_GRACE},
};

/// How often an uninstall reads the pods' conntrack tables.
const TRANSLATED_POLL: Duration = Duration::from_secs(1);
/// How often the API server is asked whether rhumb is being uninstalled.
const CAUSE_POLL: Duration = Duration::from_secs(2);

/// A shutdown that is under way.
pub(crate) struct Stop {
    shutdown: Shutdown,
    cause: watch::Receiver<Option<Cause>>,
    /// When conntrack was last read, and whether it had a connection that rhumb's rules translate.
    translated: Option<(Instant, bool)>,
}

impl Agent {
    pub(super) fn start_shutdown(&mut self) {
        let (answer, cause) = watch::channel(None);
        let (daemon_set, cluster) = (self.options.daemon_set.clone(), self.extra.cluster.clone());
        tokio::spawn(follow_cause(daemon_set, cluster, answer));
        let shutdown = Shutdown::new(Instant::now(), self.options.drain);
        self.shutdown = Some(Stop { shutdown, cause, translated: None });
        tracing::info!("stopping");
    }

    /// Breaks once the agent can exit.
    pub(super) fn advance_shutdown(&mut self, inbox: &mut Inbox) -> ControlFlow<()> {
        let Some(Stop { shutdown, cause, translated: last_read }) = &mut self.shutdown else {
            return ControlFlow::Continue(());
        };
        let reconciler = &mut self.reconciler;
        let pods = &reconciler.pods;
        // Such a connection needs no agent, but it does need the rules that an uninstall removes.
        if reconciler.goal == Goal::Unenrol
            && last_read.is_none_or(|(at, _)| at.elapsed() >= TRANSLATED_POLL)
        {
            let (cluster, host_netns) = (&self.cache.state, &reconciler.context.host_netns);
            let has_any =
                |pod: &ManagedPod| !translated(&pod.workload, cluster, host_netns).is_empty();
            let has_any = pods.all().any(has_any);
            *last_read = Some((Instant::now(), has_any));
        }
        let facts = Facts {
            cause: *cause.borrow(),
            successor: reconciler.leadership.successor(),
            moved: reconciler.context.handover.sent.get(),
            announced: self.cache.announced(),
            has_pods: pods.all().next().is_some(),
            has_outbound: !pods.all().all(ManagedPod::outbound_drained),
            has_connections: !pods.all().all(ManagedPod::all_drained)
                || reconciler.context.workers.is_closing()
                || matches!(last_read, Some((_, true))),
            has_statuses: self.cache.local_pods().any(|pod| pod.status.is_some()),
            holds_aliases: pods.all().any(|pod| pod.lifecycle.holds_aliases()),
            has_peer_agent: reconciler.leadership.had_peer_agent(),
            has_lookups: reconciler.context.workers.is_serving_dns(),
        };
        // Such a successor would take the copy for the network's own configuration, and never update it.
        if facts.successor == Successor::WithoutHandover
            && let Some(Err(error)) = self.cni.as_ref().map(|cni| cni.installation.keep_copy(false))
        {
            tracing::warn!(%error, "cannot remove the copy of the network configuration");
        }
        let was_replaced = shutdown.is_replaced();
        shutdown.advance(Instant::now(), facts);
        if shutdown.is_done() {
            return ControlFlow::Break(());
        }
        let goal = shutdown.goal();
        if shutdown.is_replaced() && !was_replaced {
            self.make_way(inbox);
        }
        if goal != self.reconciler.goal {
            self.pursue(goal);
        }
        ControlFlow::Continue(())
    }

    /// Cleans up the node if this is an uninstall.
    pub(super) fn exit(self) -> Result<(), Error> {
        let moved = self.reconciler.context.handover.sent.get();
        tracing::info!(connections_handed_over = moved, "stopped");
        if !self.shutdown.is_some_and(|stop| stop.shutdown.is_uninstalling()) {
            return Ok(());
        }
        self.reconciler.context.heartbeat.expect_long_task();
        let unchained = match &self.options.cni {
            Some(cni) => cni.uninstall().map_err(|error| Error::Cni(cni.binaries.clone(), error)),
            None => Ok(Vec::new()),
        };
        // A pod that was named on the command line may have no mount or process to be found by.
        let named = self.discovery.named.into_values().filter(|path| path.exists());
        // `cleanup` refuses to run while an agent's own tables are on the node.
        drop(self.reconciler);
        let tables = rhumb_capture::cleanup(&Vec::from_iter(named))?.len();
        tracing::info!(tables, "uninstalled from this node");
        unchained.map(drop)
    }

    /// Leaves the lead and the admin address to the successor. Commands that follow this agent then look for it.
    fn make_way(&mut self, inbox: &mut Inbox) {
        self.reconciler.leadership.resign();
        self.admin_listener.abort();
        inbox.admin.close();
        self.reconciler.context.taps.close_all();
    }

    fn pursue(&mut self, goal: Goal) {
        match (self.reconciler.goal, goal) {
            (Goal::Serve, Goal::Drain(_)) => tracing::info!("draining"),
            (_, Goal::OpenGates) => tracing::info!("uninstalling: letting every caller in"),
            (_, Goal::Unenrol) => {
                tracing::info!("uninstalling: taking every pod out of the mesh");
                let grace = &mut self.reconciler.context.alias_grace;
                *grace = UNINSTALL_ALIAS_GRACE.min(*grace);
                self.remove_plugin();
            }
            _ => {}
        }
        if let Some(new) =
            goal.successor().filter(|new| Some(*new) != self.reconciler.goal.successor())
        {
            tracing::info!("handing connections over");
            // This fails only if a worker has stopped, which the watchdog reports.
            let context = &self.reconciler.context;
            let _ = context.workers.report_traffic_to(new, context.traffic.history());
        }
        self.reconciler.goal = goal;
        if self.progress.has_snapshot() {
            self.reconcile();
        }
    }

    /// The plugin would hold new pods for an agent that is not coming back.
    fn remove_plugin(&mut self) {
        let Some(mut cni) = self.cni.take() else { return };
        cni.release();
        for add in self.unknown_adds.drain(..).chain(self.enrolling_adds.drain(..)) {
            add.answer(CniAddReply::Start);
        }
        // It is done again at the exit, which reports any error.
        tokio::task::spawn_blocking(move || cni.installation.uninstall());
    }
}

/// In doubt it is no uninstall, and the rules stay: they are what keeps flows from the wrong host. It asks again and
/// again, since an uninstall may come later, or the API server may answer only then.
async fn follow_cause(
    daemon_set: Option<Name>,
    cluster: Option<Access>,
    cause: watch::Sender<Option<Cause>>,
) {
    let Some(daemon_set) = daemon_set else {
        cause.send_replace(Some(Cause::Manual));
        return;
    };
    let ask = async || {
        let access = match cluster.clone() {
            Some(named) => named,
            None => Access::infer().await?,
        };
        access.api()?.is_uninstalling(&daemon_set).await
    };
    loop {
        match ask().await {
            Ok(true) => break,
            _ if cause.borrow().is_some() => {}
            Ok(false) => tracing::info!("waiting for a replacement"),
            Err(error) => {
                tracing::warn!(%error, "cannot tell whether this is an uninstall, so rhumb's rules stay on this node");
            }
        }
        cause.send_replace(Some(Cause::Replacement));
        tokio::time::sleep(CAUSE_POLL).await;
    }
    cause.send_replace(Some(Cause::Uninstall));
}
