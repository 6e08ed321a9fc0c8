//! What is done with a query and its response, whichever transport they came by.
//!
//! The decisions are those of the pure `Resolver`. This adds the waiting, counting and reporting.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use arc_swap::Guard;
use prometheus_client::metrics::counter::Counter;
use rhumb_destination_core::{Asker, Collision, QueryAction, failure};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};
use tokio_util::task::TaskTracker;

use crate::{
    cluster::ClusterState, handover::sender::HandoverSender, quota::charge::BufferCharge,
    sync::Subscriber, telemetry::tap::observer::FlowObserver, workload::Workload,
};

/// How long a response waits for the snapshot to show a Service that it names.
const NEW_SERVICE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a nameserver is waited for. glibc has given up by then.
pub(crate) const NAMESERVER_TIMEOUT: Duration = Duration::from_secs(6);
/// The most lookups, and the most TCP connections, that one pod has open in each family.
pub(crate) const MAX_OPEN_LOOKUPS: usize = 1024;

/// What every pod's lookups report to.
#[derive(Clone)]
pub struct DnsReporting {
    /// Is told of each name that resolves to a ClusterIP which no rule covers.
    pub collisions: mpsc::Sender<Collision>,
    /// The node's counters.
    pub metrics: DnsMetrics,
}

/// The node's DNS counters. Clones share them.
#[derive(Clone, Default)]
pub struct DnsMetrics {
    /// Lookups captured.
    pub queries: Counter,
    /// Responses that were given an alias.
    pub aliased: Counter,
    /// Lookups that the agent answered with SERVFAIL.
    pub failures: Counter,
}

/// One pod's lookups.
pub(crate) struct Lookups {
    pub(crate) workload: Arc<Workload>,
    pub(crate) observer: Arc<FlowObserver>,
    pub(crate) cluster: Subscriber<ClusterState>,
    pub(crate) reporting: DnsReporting,
    pub(crate) handover_sender: HandoverSender,
    /// Has a token for each UDP lookup and each TCP connection that is being served.
    pub(crate) in_flight: TaskTracker,
}

impl Lookups {
    /// Decides whether a query is passed on, or answered by the agent.
    pub(crate) fn on_query(&self, query: &[u8], udp: bool) -> QueryAction {
        self.reporting.metrics.queries.inc();
        if self.observer.is_observed() {
            return QueryAction::Forward;
        }
        let action = self.cluster.load().resolver(Some(&self.workload.name)).question(query, udp);
        if let QueryAction::Answered(response) = &action {
            self.observer.on_response(response, None);
            // A locality name's address may be an alias, and it is cheaper to assume so than to look.
            self.note_alias();
        }
        action
    }

    /// The nameserver's response as the pod should have it. None if it is not DNS, and cannot be failed.
    pub(crate) async fn rewrite_response(
        &self,
        mut response: Vec<u8>,
        client: IpAddr,
        nameserver: SocketAddr,
    ) -> Option<Vec<u8>> {
        let mut cluster = self.cluster.clone();
        let deadline = Instant::now() + NEW_SERVICE_TIMEOUT;
        let original = self.observer.is_active().then(|| response.clone());
        let is_own =
            client.is_loopback() || self.workload.addresses.load().contains(&client.to_canonical());
        let asker = if is_own { Asker::Pod } else { Asker::Guest };
        loop {
            let state = Guard::into_inner(cluster.load());
            let resolver = state.resolver(Some(&self.workload.name));
            let policy = state.policies.get(&self.workload.name).map(Arc::as_ref);
            let rewritten = resolver.rewrite_with(policy, asker, &mut response);
            if !rewritten.unsure || self.observer.is_observed() {
                for collision in rewritten.collisions {
                    // One that does not fit in the channel is noticed again at the next lookup.
                    let _ = self.reporting.collisions.try_send(collision);
                }
                if let Some(original) = original {
                    self.observer.on_response(&original, Some(resolver));
                    if self.observer.is_observed() {
                        return Some(original);
                    }
                }
                if rewritten.aliased {
                    self.reporting.metrics.aliased.inc();
                    self.note_alias();
                }
                return Some(response);
            }
            // The cluster DNS has heard of a new Service before the agent has.
            let _charge = BufferCharge::of(response.capacity());
            let changed = timeout_at(deadline, cluster.changed()).await;
            if !matches!(changed, Ok(Ok(()))) || Instant::now() >= deadline {
                return self.fail(
                    &response,
                    nameserver,
                    "it names a Service that the snapshot lacks",
                );
            }
        }
    }

    /// SERVFAIL, for a query or a response.
    pub(crate) fn fail(
        &self,
        message: &[u8],
        nameserver: SocketAddr,
        why: &str,
    ) -> Option<Vec<u8>> {
        self.reporting.metrics.failures.inc();
        tracing::debug!(pod = %self.workload.name, %nameserver, why, "answering SERVFAIL");
        failure(message)
    }

    /// If the pod leaves the mesh, its aliases must go on working for a while after this.
    fn note_alias(&self) {
        self.workload.last_alias_at.store(Some(Arc::new(std::time::Instant::now())));
    }
}
