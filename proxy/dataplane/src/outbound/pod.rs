//! What one worker keeps for one pod's outbound connections.
//!
//! The HTTP/1 pool is this worker's own, so it needs no lock. The retry budgets and the picker are shared
//! with the other workers.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use super::{backends::BackendCache, budget::RetryBudgets};
use crate::{
    balance::{endpoint::Endpoint, picker::EndpointPicker, table::ServiceTable},
    clock::Time,
    cluster::ClusterState,
    handover::{key::HandoverKey, sender::HandoverSender},
    http1::pool::{ClientId, IdleConn, Needs, Pool},
    kernel_path::ports::KernelPorts,
    local_notify::LocalNotify,
    quota::{Need, Permit},
    sync::Subscriber,
    telemetry::{paths::PathTemplates, requests::RequestWatchers},
    workload::Workload,
};

/// One pod, on one worker.
pub(crate) struct WorkerPod {
    pub(crate) workload: Arc<Workload>,
    pub(crate) picker: Arc<EndpointPicker>,
    pub(crate) budgets: Arc<RetryBudgets>,
    pub(crate) kernel_ports: Arc<KernelPorts>,
    pub(crate) http1: Pool,
    pub(crate) services: Arc<ServiceTable>,
    pub(crate) cluster: Subscriber<ClusterState>,
    pub(crate) backends: RefCell<BackendCache>,
    pub(crate) drain: Drain,
    pub(crate) paths: RefCell<PathTemplates>,
    pub(crate) watchers: RequestWatchers,
    pub(crate) handover_sender: HandoverSender,
}

/// What the control loop has asked to be done with a pod's open connections.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum OutboundPhase {
    #[default]
    Serving,
    /// They are to move to this successor. Those that cannot are drained.
    HandingOver(HandoverKey),
    /// Their HTTP clients are to connect again.
    Draining,
}

/// Tells a pod's HTTP connections to end between requests, so that their clients connect again.
#[derive(Default)]
pub(crate) struct Drain {
    has_started: Cell<bool>,
    started: LocalNotify,
}

impl WorkerPod {
    pub(crate) fn enter(&self, phase: OutboundPhase) {
        match phase {
            OutboundPhase::Serving => {}
            OutboundPhase::HandingOver(successor) => self.handover_sender.announce(Some(successor)),
            OutboundPhase::Draining => {
                self.handover_sender.announce(None);
                self.drain.start();
            }
        }
    }

    /// Counts one more connection, or else a refusal.
    pub(crate) fn admit(&self) -> Option<Permit> {
        self.release_idle_if_short();
        self.workload.quota.connection()
    }

    /// A pooled connection to `endpoint` that a request of this client's may go on.
    pub(crate) fn take_pooled(
        &self,
        endpoint: &Arc<Endpoint>,
        client: &ClientId,
        is_repeatable: bool,
    ) -> Option<IdleConn> {
        let peer = self.workload.expected_peer(endpoint.backend.address.ip());
        self.http1.take(endpoint, &Needs { peer: peer.as_ref(), client, is_repeatable })
    }

    /// Closes the pooled connections if the pod has no descriptors to spare.
    pub(crate) fn release_idle_if_short(&self) {
        if self.is_short_of_descriptors() {
            self.http1.clear();
        }
    }

    pub(crate) fn is_short_of_descriptors(&self) -> bool {
        !self.workload.quota.has_room(Need::Spare)
    }

    /// Closes the pooled connections to an endpoint that nobody will call again.
    pub(crate) fn forget(&self, endpoint: &Endpoint) {
        self.http1.forget(endpoint);
    }

    pub(crate) fn has_pooled_connections(&self) -> bool {
        !self.http1.is_empty()
    }

    /// Lets go of whatever has expired.
    pub(crate) fn sweep(&self, now: Time) {
        self.release_idle_if_short();
        self.http1.sweep(now);
        self.picker.sweep(now);
        self.budgets.sweep(now);
        self.backends.borrow_mut().sweep();
        self.paths.borrow_mut().sweep();
    }
}

impl Drain {
    pub(crate) fn start(&self) {
        self.has_started.set(true);
        self.started.notify_waiters();
    }

    pub(crate) fn has_started(&self) -> bool {
        self.has_started.get()
    }

    pub(crate) async fn started(&self) {
        if !self.has_started() {
            self.started.notified().await;
        }
    }
}
