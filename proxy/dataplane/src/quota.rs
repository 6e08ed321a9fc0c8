//! What one pod may take of the agent that it shares with the rest of its node.
//!
//! Each connection, lookup and buffer holds a permit from the pod's [`PodQuota`]. The [`NodeQuota`]
//! stops the pods together from exhausting the agent.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use rhumb_destination_core::Name;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::{identity::store::TlsState, sync::lock};

/// The most HTTP/2 streams that one pod has open.
const MAX_STREAMS: usize = 20_000;
/// The most that waits in the agent on all of one pod's HTTP/2 streams: 1,024 full windows.
const MAX_STREAM_BYTES: usize = 256 << 20;
/// The most long HTTP/1 heads that one pod has unfinished. Each can hold 256 KiB.
const MAX_LONG_HEADS: usize = 256;
/// Descriptors kept for listeners, rules, pipes and the control plane, unless that is over a quarter.
const RESERVED_DESCRIPTORS: usize = 2048;
/// A pod may have this many times the connections that there is still room for. So one that floods
/// stops at four fifths of the room, and there is always some for a pod that has little.
const FAIR_SHARE_FACTOR: usize = 4;

/// What a pod can run out of.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Limit {
    Connections,
    InboundConnections,
    Streams,
    HeaderBytes,
    StreamBytes,
    Lookups,
    Retries,
}

/// The node's room for connections, and the pods that share it.
pub struct NodeQuota {
    per_pod: usize,
    room: usize,
    open: AtomicUsize,
    /// Has a token for each inbound mTLS handshake that is not finished.
    handshakes: TaskTracker,
    pods: Mutex<Vec<Weak<PodQuota>>>,
}

/// What one pod has open, and what it has been refused.
pub(crate) struct PodQuota {
    pub(crate) pod: Name,
    /// Its network namespace, which tells it from a later pod of the same name.
    netns: u64,
    pub(crate) tls: Arc<TlsState>,
    node: Arc<NodeQuota>,
    /// By the first five of [`Limit`].
    open: [AtomicUsize; 5],
    refusals: [AtomicU64; Limit::ALL.len()],
}

/// A connection, stream or head that counts until this is dropped.
pub(crate) struct Permit {
    quota: Arc<PodQuota>,
    limit: Limit,
}

/// Bytes of an HTTP/2 stream, which count until this is dropped.
pub(crate) struct BufferPermit {
    quota: Arc<PodQuota>,
    bytes: usize,
}

impl Limit {
    pub(crate) const ALL: [Self; 7] = [
        Self::Connections,
        Self::InboundConnections,
        Self::Streams,
        Self::HeaderBytes,
        Self::StreamBytes,
        Self::Lookups,
        Self::Retries,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::InboundConnections => "inbound_connections",
            Self::Streams => "streams",
            Self::HeaderBytes => "header_bytes",
            Self::StreamBytes => "stream_bytes",
            Self::Lookups => "lookups",
            Self::Retries => "retries",
        }
    }
}

impl NodeQuota {
    /// For an agent that may have this many descriptors, of which a connection takes two.
    pub fn new(descriptors: usize, per_pod: usize) -> Arc<Self> {
        let room = (descriptors - RESERVED_DESCRIPTORS.min(descriptors / 4)) / 2;
        Arc::new(Self {
            per_pod,
            room,
            open: AtomicUsize::new(0),
            handshakes: TaskTracker::new(),
            pods: Mutex::default(),
        })
    }

    /// A pod's quota. One that leaves and comes back while it has connections keeps it.
    pub(crate) fn quota(self: &Arc<Self>, pod: &Name, netns: u64) -> Arc<PodQuota> {
        let is_same = |quota: &Arc<PodQuota>| (&quota.pod, quota.netns) == (pod, netns);
        self.pods().into_iter().find(is_same).unwrap_or_else(|| {
            let (open, refusals) = Default::default();
            let quota = Arc::new(PodQuota {
                pod: pod.clone(),
                netns,
                tls: TlsState::new(pod.clone()).into(),
                node: self.clone(),
                open,
                refusals,
            });
            let mut pods = lock(&self.pods);
            pods.retain(|other| other.upgrade().is_some_and(|other| other.pod != *pod));
            pods.push(Arc::downgrade(&quota));
            quota
        })
    }

    pub(crate) fn pods(&self) -> Vec<Arc<PodQuota>> {
        lock(&self.pods).iter().filter_map(Weak::upgrade).collect()
    }
}

impl PodQuota {
    /// Counts one more connection or stream, or else a refusal.
    pub(crate) fn permit(self: &Arc<Self>, limit: Limit) -> Option<Permit> {
        let own = self.open[limit as usize].fetch_add(1, Relaxed);
        let permit = Permit { quota: self.clone(), limit };
        let NodeQuota { per_pod, room, open, .. } = &*self.node;
        let max = match limit {
            Limit::Streams => MAX_STREAMS,
            Limit::HeaderBytes => MAX_LONG_HEADS,
            _ => {
                let on_node = open.fetch_add(1, Relaxed);
                let fair_share = FAIR_SHARE_FACTOR.saturating_mul(room.saturating_sub(on_node));
                fair_share.min(*per_pod)
            }
        };
        if own >= max {
            self.refused(limit);
        }
        (own < max).then_some(permit)
    }

    /// Counts an unfinished handshake against the node, until it is dropped.
    pub(crate) fn handshake(&self) -> TaskTrackerToken {
        self.node.handshakes.token()
    }

    /// Whether unfinished handshakes take an eighth of the node's descriptors.
    pub(crate) fn is_crowded(&self) -> bool {
        self.node.handshakes.len() >= self.node.room / 4
    }

    pub(crate) fn refused(&self, limit: Limit) {
        let count = self.refusals[limit as usize].fetch_add(1, Relaxed) + 1;
        // Ever more seldom, so that a flood does not become one of log lines.
        if 10u64.pow(count.ilog10()) == count {
            tracing::warn!(pod = %self.pod, limit = limit.name(), count, "the pod is over a limit, so some of its traffic was refused");
        }
    }

    pub(crate) fn refusals(&self, limit: Limit) -> u64 {
        self.refusals[limit as usize].load(Relaxed)
    }
}

impl BufferPermit {
    /// A permit for no bytes yet.
    pub(crate) fn new(quota: &Arc<PodQuota>) -> Self {
        Self { quota: quota.clone(), bytes: 0 }
    }

    /// Counts more. If the pod then has too many, it counts a refusal too, and returns false.
    pub(crate) fn add(&mut self, bytes: usize) -> bool {
        self.bytes += bytes;
        let before = self.quota.open[Limit::StreamBytes as usize].fetch_add(bytes, Relaxed);
        let fits = before + bytes <= MAX_STREAM_BYTES;
        if !fits {
            self.quota.refused(Limit::StreamBytes);
        }
        fits
    }

    /// Moves all that this counts to a new one.
    pub(crate) fn take(&mut self) -> Self {
        Self { quota: self.quota.clone(), bytes: std::mem::take(&mut self.bytes) }
    }
}

impl Drop for BufferPermit {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.quota.open[Limit::StreamBytes as usize].fetch_sub(self.bytes, Relaxed);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.quota.open[self.limit as usize].fetch_sub(1, Relaxed);
        if matches!(self.limit, Limit::Connections | Limit::InboundConnections) {
            self.quota.node.open.fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flood_leaves_room_for_the_next_pod() {
        let node = NodeQuota::new(RESERVED_DESCRIPTORS + 20_000, usize::MAX);
        let flood = |pod: &str| {
            let quota = node.quota(&pod.into(), 0);
            std::iter::from_fn(|| quota.permit(Limit::Connections)).collect::<Vec<_>>()
        };
        let floods = ["a/a", "a/b", "a/c"].map(flood);
        assert_eq!(floods.each_ref().map(Vec::len), [8000, 1600, 320]);
        drop(floods);
        assert!(node.pods().is_empty());
        assert_eq!(flood("a/c").len(), 8000);
    }
}
