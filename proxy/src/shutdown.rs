//! What the agent does between SIGTERM and its exit.
//!
//! It hands new connections back to kube-proxy or to its successor, and lets the open ones end. The
//! exclusions stay in force after it has gone, unless rhumb is being uninstalled.

use std::time::Duration;

use rhumb_destination::kube::Access;
use tokio::{
    sync::watch,
    task::AbortHandle,
    time::{Instant, sleep},
};

use crate::{
    admin::router::Readiness,
    options::{Error, Options},
    pod::managed::ManagedPod,
    reconcile::{reconciler::Reconciler, teardown},
};

/// How long the lookups that are under way at the very end may hold it up.
const LAST_LOOKUPS_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_POLL: Duration = Duration::from_millis(20);

/// What is left of the agent once its control loop has ended.
pub(crate) struct Shutdown {
    pub(crate) options: Options,
    /// The cluster that the flags name, if they name one.
    pub(crate) cluster: Option<Access>,
    pub(crate) reconciler: Reconciler,
    pub(crate) readiness: watch::Sender<Readiness>,
    /// The task that holds the admin address.
    pub(crate) admin_listener: AbortHandle,
}

impl Shutdown {
    /// Drains unless `hurry` comes first, and cleans up the node if this is an uninstall.
    pub(crate) async fn run(mut self, hurry: impl Future<Output = ()>) -> Result<(), Error> {
        let is_uninstalling = self.is_uninstalling().await;
        // The plugin goes first, or it would hold new pods for an agent that is not coming back.
        let unchained = match &self.options.cni {
            Some(cni) if is_uninstalling => {
                cni.uninstall().map(drop).map_err(|error| Error::Cni(cni.binaries.clone(), error))
            }
            _ => Ok(()),
        };
        tokio::select! { () = self.drain() => {}, () = hurry => {} }
        if is_uninstalling {
            // `cleanup` refuses to run while an agent's own tables are on the node.
            drop(self.reconciler);
            let tables = rhumb_capture::cleanup(&[])?.len();
            tracing::info!(tables, "uninstalled from this node");
        }
        unchained
    }

    /// In doubt, the rules stay: they are what keeps flows from the wrong host.
    async fn is_uninstalling(&self) -> bool {
        let Some(daemon_set) = &self.options.daemon_set else { return false };
        let request = async {
            let access = match &self.cluster {
                Some(named) => named.clone(),
                None => Access::infer().await?,
            };
            access.api()?.is_uninstalling(daemon_set).await
        };
        request
            .await
            .inspect_err(|error| tracing::warn!(%error, "cannot tell whether this is an uninstall, so rhumb's rules stay on this node"))
            .unwrap_or(false)
    }

    async fn drain(&mut self) {
        tracing::info!("draining");
        let _ = self.readiness.send_replace(Err("draining".into()));
        self.reconciler.refresh_leadership();
        let Reconciler { pods, leadership, context, .. } = &mut self.reconciler;
        // With no successor, lookups would be refused or would mislead, and mTLS callers would be
        // refused. So both are then served to the last.
        let has_successor = !leadership.is_leader();
        if has_successor {
            teardown::release_dns(pods);
            teardown::stop_accepting(pods);
        }
        teardown::drain(pods);
        if has_successor {
            self.admin_listener.abort();
        }
        let deadline = Instant::now() + self.options.drain;
        wait_until(deadline, || pods.all().all(ManagedPod::outbound_drained)).await;
        teardown::stop_accepting(pods);
        wait_until(deadline, || pods.all().all(ManagedPod::all_drained)).await;
        teardown::release_dns(pods);
        wait_until(Instant::now() + LAST_LOOKUPS_TIMEOUT, || !context.workers.is_serving_dns())
            .await;
    }
}

async fn wait_until(deadline: Instant, is_done: impl Fn() -> bool) {
    while Instant::now() < deadline && !is_done() {
        sleep(DRAIN_POLL).await;
    }
}
