//! Tells an uninstall from an upgrade, and carries one out.
//!
//! A stopping agent asks here whether to remove its rules. The chart's uninstall hook drives the rest,
//! through `rhumb cleanup`.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams},
};
use rhumb_destination_core::{EnrolmentStatus, Name, STATUS_ANNOTATION};
use tokio::{
    net::lookup_host,
    time::{Instant, sleep, timeout},
};

use super::{
    agents::SELECTOR,
    api::{Api, Error, call},
};

/// How long the agents get to clean up, beyond their pods' grace period.
const AGENT_EXIT_MARGIN: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_secs(2);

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

    /// The nodes that are up and have enrolled pods, but no running agent to remove their rules.
    pub async fn unserved_nodes(&self, daemon_set: &Name) -> Result<Vec<String>, Error> {
        // Once the agents have been told to stop, a node with none may as well be one that is done.
        if self.is_uninstalling(daemon_set).await? {
            return Ok(Vec::new());
        }
        let is_running = |pod: &Pod| {
            let containers = pod.status.iter().flat_map(|status| &status.container_statuses);
            containers.flatten().flat_map(|container| &container.state).any(|s| s.running.is_some())
        };
        let served = self.agents_nodes(daemon_set, is_running).await?;
        let is_enrolled = |status: &String| {
            !matches!(
                status.as_str().into(),
                EnrolmentStatus::Observed | EnrolmentStatus::Skipped(_)
            )
        };
        let mut unserved = Vec::new();
        for node in self.ready_nodes().await?.difference(&served) {
            let running = format!("spec.nodeName={node},status.phase=Running");
            let (pods, params) =
                (kube::Api::<Pod>::all(self.0.clone()), ListParams::default().fields(&running));
            let pods = call(pods.list_metadata(&params)).await?;
            if pods
                .iter()
                .any(|pod| pod.annotations().get(STATUS_ANNOTATION).is_some_and(is_enrolled))
            {
                unserved.push(node.clone());
            }
        }
        Ok(unserved)
    }

    /// The nodes that are up and still have an agent's pod. The agent of any other node cannot finish.
    pub async fn unfinished_nodes(&self, daemon_set: &Name) -> Result<Vec<String>, Error> {
        let with_agent = self.agents_nodes(daemon_set, |_| true).await?;
        Ok(self.ready_nodes().await?.intersection(&with_agent).cloned().collect())
    }

    /// Deletes the DaemonSet, waits while its agents clean up, and removes the pods' annotations.
    /// Returns whether every agent finished.
    pub async fn uninstall(&self, daemon_set: &Name) -> Result<bool, Error> {
        let daemon_sets = self.daemon_sets(daemon_set);
        let deleted =
            call(daemon_sets.delete(daemon_set.local(), &DeleteParams::foreground())).await;
        let grace_seconds = match deleted {
            Ok(deleted) => deleted
                .left()
                .and_then(|set| set.spec?.template.spec?.termination_grace_period_seconds),
            Err(Error::Refused(404, _)) => None,
            Err(error) => return Err(error),
        };
        let grace = Duration::from_secs(grace_seconds.unwrap_or(0).unsigned_abs());
        let deadline = Instant::now() + grace + AGENT_EXIT_MARGIN;
        while Instant::now() < deadline && !self.unfinished_nodes(daemon_set).await?.is_empty() {
            sleep(POLL_INTERVAL).await;
        }
        let finished = self.agents_nodes(daemon_set, |_| true).await?.is_empty();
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

    async fn agents_nodes(
        &self,
        daemon_set: &Name,
        counts: impl Fn(&Pod) -> bool,
    ) -> Result<BTreeSet<String>, Error> {
        let pods = kube::Api::<Pod>::namespaced(self.0.clone(), daemon_set.namespace());
        let pods = call(pods.list(&ListParams::default().labels(SELECTOR))).await?;
        Ok(pods.into_iter().filter(counts).filter_map(|pod| pod.spec?.node_name).collect())
    }

    async fn ready_nodes(&self) -> Result<BTreeSet<String>, Error> {
        let is_ready = |node: &Node| {
            let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
            conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
        };
        // From the API server's cache, since this is asked often.
        let (nodes, params) =
            (kube::Api::<Node>::all(self.0.clone()), ListParams::default().match_any());
        Ok(call(nodes.list(&params))
            .await?
            .into_iter()
            .filter(is_ready)
            .map(|node| node.name_any())
            .collect())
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
