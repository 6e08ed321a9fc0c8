//! What every pod needs of its node.
//!
//! Startup builds one [`NodeContext`], and the reconciler lends it to each pod in turn.

use std::{sync::Arc, time::Duration};

use rhumb_capture::Netns;
use rhumb_dataplane::{FindingSender, Handover, Peers, PodRecords, Taps, TrustBundle, Workers};
use rhumb_destination::{Signer, grpc::DnsRelays};
use tokio::sync::{Notify, watch};

use super::shared_sets::SharedSets;
use crate::{traffic::collector::Collector, watchdog::Heartbeat};

pub(crate) struct NodeContext {
    pub(crate) host_netns: Arc<Netns>,
    pub(crate) workers: Workers,
    pub(crate) handover: Arc<Handover>,
    /// Shows that the control loop is not stuck. A pass gives it for each pod, since a whole pass can be long.
    pub(crate) heartbeat: Heartbeat,
    pub(crate) shared_sets: SharedSets,
    pub(crate) records: Arc<PodRecords>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) taps: Arc<Taps>,
    pub(crate) traffic: Arc<Collector>,
    pub(crate) findings: FindingSender,
    pub(crate) signer: Signer,
    /// None while mTLS is off for the whole mesh.
    pub(crate) trust: watch::Sender<Option<TrustBundle>>,
    /// Wakes the control loop when a pod's first attempt at a certificate ends, or it gets its first.
    pub(crate) certificate_changed: Arc<Notify>,
    /// Wakes the control loop when a pod has changed its links or routes.
    pub(crate) routes_changed: Arc<Notify>,
    /// Wakes the control loop when the shares of some pod's kernel path may have changed.
    pub(crate) kernel_news: Arc<Notify>,
    /// Whether a pod with an overlap rule is refused lookups while no agent runs.
    pub(crate) refuse_lookups: bool,
    /// Whether this kernel needs [`rhumb_capture::hide_source_ports`], and allows it.
    pub(crate) hides_source_ports: bool,
    /// Whether it lets a rule rewrite a packet.
    pub(crate) can_rewrite: bool,
    /// Where lookups that would be refused can go instead.
    pub(crate) dns_relays: DnsRelays,
    /// Higher than that of any older agent on the node.
    pub(crate) rank: u64,
    /// How long an alias keeps working after it was given to a pod that has since left the mesh.
    pub(crate) alias_grace: Duration,
}
