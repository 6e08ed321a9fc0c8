//! Tells an uninstall from an upgrade, and carries one out.
//!
//! A stopping agent asks here whether to remove its rules. The chart's uninstall hook drives the rest,
//! through `rhumb cleanup`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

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
const PAGE_PODS: u32 = 250;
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
        let unserved = &self.ready_nodes().await? - &served;
        let annotated = self.annotated_pods().await?.into_iter();
        let enrolled: BTreeSet<_> = annotated.filter_map(|(_, node)| node).collect();
        Ok(unserved.intersection(&enrolled).cloned().collect())
    }

    /// Like [`Self::uninstall_nodes`]. Returns whether every agent finished.
    pub async fn uninstall(&self, daemon_set: &Name) -> Result<bool, Error> {
        Ok(self.uninstall_nodes(daemon_set).await?.is_empty())
    }

    /// Deletes the DaemonSet, waits while its agents clean up, and removes the pods' annotations. Returns the
    /// nodes that may still have rhumb's rules, and whether each is up.
    pub async fn uninstall_nodes(
        &self,
        daemon_set: &Name,
    ) -> Result<BTreeMap<String, bool>, Error> {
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
        // The agent of a node that is down cannot finish.
        let (mut unfinished, ready) = loop {
            sleep(POLL_INTERVAL).await;
            let (with_agent, ready) =
                (self.agents_nodes(daemon_set, |_| true).await?, self.ready_nodes().await?);
            if with_agent.is_disjoint(&ready) || Instant::now() >= deadline {
                break (with_agent, ready);
            }
        };
        // A pod that refuses the change does not leave the others annotated.
        let mut result = Ok(());
        for (pod, enrolled_on) in self.annotated_pods().await? {
            // An agent that has done its work has had its pods' annotations removed.
            unfinished.extend(enrolled_on);
            result = result.and(self.annotate(&pod, None, None, None).await);
        }
        let with_state = unfinished.into_iter().map(|node| (node.clone(), ready.contains(&node)));
        result.map(|()| with_state.collect())
    }

    /// The pods that have a status annotation, each with its node if it is running and has rules there.
    async fn annotated_pods(&self) -> Result<Vec<(Name, Option<String>)>, Error> {
        let (mut annotated, mut params) = (Vec::new(), ListParams::default().limit(PAGE_PODS));
        loop {
            let page = call(kube::Api::<Pod>::all(self.0.clone()).list(&params)).await?;
            for pod in &page {
                let Some(status) = pod.annotations().get(STATUS_ANNOTATION) else { continue };
                let is_running = pod.status.as_ref().and_then(|status| status.phase.as_deref())
                    == Some("Running");
                let is_left_alone = matches!(
                    status.as_str().into(),
                    EnrolmentStatus::Observed | EnrolmentStatus::Skipped(_)
                );
                let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
                let name = Name::new(&pod.namespace().unwrap_or_default(), &pod.name_any());
                annotated.push((name, node.filter(|_| is_running && !is_left_alone)));
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(annotated);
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
