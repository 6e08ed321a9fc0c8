//! What the admin pages ask of the control loop, which alone knows the state of each pod.
//!
//! The handlers send these down a channel, and the control loop answers between its other events.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use rhumb_capture::Share;
use rhumb_dataplane::Workload;
use rhumb_destination::Name;
use tokio::sync::oneshot;

use super::types::{Source, Status};

pub(crate) enum AdminRequest {
    Status(oneshot::Sender<Status>),
    /// Whether a pod is enrolled. The answer is None before the first snapshot.
    LookUpPod(Option<Name>, oneshot::Sender<Option<PodLookup>>),
    /// Every pod that has rules, or still has connections.
    Workloads(oneshot::Sender<Vec<Arc<Workload>>>),
    /// A tap has been added, so some pods may need their flows logged.
    TapAdded,
}

pub(crate) struct PodLookup {
    pub(crate) source: Source,
    /// None unless the pod is enrolled or observed.
    pub(crate) workload: Option<Arc<Workload>>,
    /// How the kernel shares out the pod's new connections to each ClusterIP and port that it balances.
    pub(crate) kernel_ports: BTreeMap<SocketAddr, Vec<Share>>,
}
