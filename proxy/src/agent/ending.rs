//! What the agent does between SIGTERM and its exit.

use std::time::Duration;

use rhumb_destination::kube::Access;
use tokio::time::{Instant, sleep};

use super::{Agent, Error};

/// How long the lookups that are under way at the very end may hold it up.
const LAST_LOOKUPS: Duration = Duration::from_secs(2);

impl Agent {
    /// Drains unless `hurry` comes first, and cleans up the node if this is an uninstall.
    pub(super) async fn end(mut self, hurry: impl Future<Output = ()>) -> Result<(), Error> {
        let uninstalling = self.is_uninstalling().await;
        let cni = self.options.cni.as_ref().filter(|_| uninstalling);
        let unchained =
            cni.map(|cni| cni.uninstall().map_err(|error| Error::Cni(cni.binaries.clone(), error)));
        tokio::select! { () = self.drain() => {}, () = hurry => {} }
        if uninstalling {
            drop(self.kernel);
            tracing::info!(
                tables = rhumb_capture::cleanup(&[])?.len(),
                "uninstalled from this node"
            );
        }
        unchained.transpose().map(drop)
    }

    /// In doubt, the rules stay: they are what keeps flows from the wrong host.
    async fn is_uninstalling(&self) -> bool {
        let Some(daemon_set) = &self.options.daemon_set else { return false };
        let asked = async { Access::infer().await?.api()?.is_uninstalling(daemon_set).await };
        asked
            .await
            .inspect_err(|error| tracing::warn!(%error, "cannot tell whether this is an uninstall"))
            .unwrap_or(false)
    }

    /// Gives Services back to kube-proxy, and lets open connections end. Exclusions stay in force.
    async fn drain(&mut self) {
        tracing::info!("draining");
        let _ = self.readiness.send_replace(Err("draining".into()));
        self.kernel.drain();
        if self.kernel.superseded {
            self.listening.abort();
        }
        let start = Instant::now();
        wait(self.options.drain, || self.kernel.is_quiet()).await;
        self.kernel.close();
        wait(self.options.drain.saturating_sub(start.elapsed()), || self.kernel.is_drained()).await;
        self.kernel.release_dns();
        wait(LAST_LOOKUPS, || !self.kernel.has_lookups()).await;
    }
}

async fn wait(at_most: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while start.elapsed() < at_most && !is_done() {
        sleep(Duration::from_millis(20)).await;
    }
}
