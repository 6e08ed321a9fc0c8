//! Tells an uninstall from an upgrade, and carries one out.
//!
//! A stopping agent asks here whether to remove its rules. The chart's uninstall hook drives the rest,
//! through `rhumb cleanup`.

use std::time::Duration;

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams},
};
use rhumb_destination_core::{Name, STATUS_ANNOTATION};
use tokio::{
    net::lookup_host,
    time::{Instant, sleep, timeout},
};

use super::api::{Api, Error, call};

/// How long the agents get to clean up. One on a dead node never will.
const AGENT_EXIT_TIMEOUT: Duration = Duration::from_secs(90);

impl Api {
    /// Whether the agents' DaemonSet has gone or is going. In an upgrade it stays.
    pub async fn is_uninstalling(&self, daemon_set: &Name) -> Result<bool, Error> {
        match call(self.daemon_sets(daemon_set).get(daemon_set.local())).await {
            Ok(found) => Ok(found.metadata.deletion_timestamp.is_some()),
            Err(Error::Refused(404, _)) => Ok(true),
            // With no hook to order things, the agent's account or role may be deleted first. But
            // the same answers come when its pod is force-deleted, or its role is being replaced.
            Err(Error::Refused(401 | 403, _)) => Ok(is_service_gone(daemon_set.namespace()).await),
            Err(error) => Err(error),
        }
    }

    /// Deletes the DaemonSet, waits while its agents clean up, and removes the pods' annotations.
    /// Returns whether every agent finished.
    pub async fn uninstall(&self, daemon_set: &Name) -> Result<bool, Error> {
        let daemon_sets = self.daemon_sets(daemon_set);
        match call(daemon_sets.delete(daemon_set.local(), &DeleteParams::foreground())).await {
            Ok(_) | Err(Error::Refused(404, _)) => {}
            Err(error) => return Err(error),
        }
        let (deadline, mut finished) = (Instant::now() + AGENT_EXIT_TIMEOUT, false);
        while !finished && Instant::now() < deadline {
            sleep(Duration::from_millis(500)).await;
            finished = call(daemon_sets.get_opt(daemon_set.local())).await?.is_none();
        }
        // A pod that refuses the change does not leave the others annotated.
        let mut result = Ok(());
        let mut params = ListParams::default().limit(500);
        loop {
            let page = call(kube::Api::<Pod>::all(self.0.clone()).list_metadata(&params)).await?;
            for pod in page.iter().filter(|pod| pod.annotations().contains_key(STATUS_ANNOTATION)) {
                let name = Name::new(&pod.namespace().unwrap_or_default(), &pod.name_any());
                result = result.and(self.annotate(&name, None, None, None).await);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return result.map(|()| finished);
            }
        }
    }

    fn daemon_sets(&self, name: &Name) -> kube::Api<DaemonSet> {
        kube::Api::namespaced(self.0.clone(), name.namespace())
    }
}

/// Whether the cluster DNS works, and no longer knows the destination service.
async fn is_service_gone(namespace: &str) -> bool {
    let resolves = async |name: &str| {
        timeout(Duration::from_secs(2), lookup_host((name, 0))).await.map(|found| found.is_ok())
    };
    // The Service may be deleted a moment after the DaemonSet.
    sleep(Duration::from_secs(2)).await;
    let works = async || resolves("kubernetes.default.svc").await == Ok(true);
    works().await
        && resolves(&format!("rhumb-destination.{namespace}.svc")).await == Ok(false)
        && works().await
}
