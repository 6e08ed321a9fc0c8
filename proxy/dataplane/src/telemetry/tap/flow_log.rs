//! Hears from the kernel of a pod's flows, including those that never reach the agent.
//!
//! These are the pod's new outbound flows while it is observed or tapped, and the plaintext callers that
//! its inbound rules refuse or audit.

use std::sync::Arc;

use rhumb_capture::{FlowLog, LoggedFlow};
use tokio::{io::Interest, sync::oneshot};

use super::observer::FlowObserver;
use crate::{
    cluster::ClusterState, inbound::config::InboundConfig, net::options::register,
    sync::Subscriber, workload::Workload,
};

/// Reads one pod's log.
pub(crate) struct FlowLogTask {
    pub(crate) log: FlowLog,
    pub(crate) workload: Arc<Workload>,
    pub(crate) observer: Arc<FlowObserver>,
    pub(crate) inbound: Subscriber<InboundConfig>,
    pub(crate) cluster: Subscriber<ClusterState>,
    pub(crate) stop: oneshot::Receiver<()>,
}

/// A running flow log. Dropping this stops it.
pub struct FlowLogHandle {
    pub(crate) _stop: oneshot::Sender<()>,
}

impl FlowLogTask {
    pub(crate) async fn run(self) {
        let Self { log, workload, observer, inbound, cluster, stop } = self;
        let log = match register(log, Interest::READABLE) {
            Ok(log) => log,
            Err(error) => {
                return tracing::warn!(pod = %workload.name, %error, "cannot log its flows");
            }
        };
        let report = |flow @ LoggedFlow { is_inbound, source, destination, .. }| {
            if !is_inbound {
                return observer.on_flow(flow, &cluster.load());
            }
            // The node's own calls are never logged. So one from its address is another host's, masqueraded.
            let rules = inbound.load().rules.for_masqueraded();
            let decision = rules.authorize(None, source.ip(), destination.port());
            workload.tls.record_decision(
                (&rules, &decision),
                "plaintext",
                source,
                destination.port(),
            );
        };
        let read = async {
            while let Ok(mut readiness) = log.readable().await {
                log.get_ref().read().into_iter().flatten().for_each(report);
                readiness.clear_ready();
            }
        };
        tokio::select! { () = read => {}, _ = stop => {} }
    }
}
