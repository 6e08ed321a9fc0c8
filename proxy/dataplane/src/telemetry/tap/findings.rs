//! What enrolling the observed pods would change, for `rhumb status`.
//!
//! Workers send each finding down a channel, and the control loop keeps them in a [`FindingLog`] of
//! bounded size. So the two share no lock.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use prometheus_client::metrics::{counter::Counter, family::Family};
use rhumb_destination_core::Name;
use tokio::sync::mpsc;

use super::events::Finding;

/// The most findings of one kind that a namespace has for one address. A wildcard record can give
/// an address endless names, and a scan endless ports.
const MAX_PER_ADDRESS: usize = 8;
const MAX_PER_NAMESPACE: usize = 256;
const MAX_PER_NODE: usize = 1024;
/// How many findings may wait for the control loop. Later ones are counted as left out.
const BACKLOG: usize = 4096;

/// What a finding is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Flow,
    Collision,
    Alias,
}

/// The workers' end.
#[derive(Clone)]
pub struct FindingSender {
    /// How often each kind has been seen, listed or not.
    pub seen: Family<[(&'static str, &'static str); 1], Counter>,
    sightings: mpsc::Sender<Sighting>,
    left_out: Arc<AtomicU64>,
}

struct Sighting {
    pod: Name,
    kind: Kind,
    address: IpAddr,
    message: String,
}

/// The control loop's end. The pods of a namespace share their findings.
pub struct FindingLog {
    sightings: mpsc::Receiver<Sighting>,
    by_namespace: BTreeMap<String, BTreeMap<(Kind, IpAddr), Vec<Finding>>>,
    /// How often there was no room for another finding.
    left_out: Arc<AtomicU64>,
}

impl Kind {
    fn label(self) -> [(&'static str, &'static str); 1] {
        [("kind", self.name())]
    }

    fn name(self) -> &'static str {
        match self {
            Self::Flow => "flow",
            Self::Collision => "collision",
            Self::Alias => "alias",
        }
    }
}

impl FindingSender {
    pub(crate) fn record(&self, pod: &Name, kind: Kind, address: IpAddr, message: String) {
        self.seen.get_or_create(&kind.label()).inc();
        let sent = self.sightings.try_send(Sighting { pod: pod.clone(), kind, address, message });
        if sent.is_err() {
            self.left_out.fetch_add(1, Relaxed);
        }
    }
}

impl FindingLog {
    /// An empty log, and the way to add to it.
    pub fn new() -> (Self, FindingSender) {
        let (sender, sightings) = mpsc::channel(BACKLOG);
        let left_out = Arc::<AtomicU64>::default();
        let seen = Family::default();
        // Zeros are exported too, or `increase()` would miss the first finding of each kind.
        for kind in [Kind::Flow, Kind::Collision, Kind::Alias] {
            let _ = seen.get_or_create(&kind.label());
        }
        let sender = FindingSender { seen, sightings: sender, left_out: left_out.clone() };
        (Self { sightings, by_namespace: BTreeMap::new(), left_out }, sender)
    }

    /// Takes in findings as they come. It never ends, and loses nothing if it is cancelled.
    pub async fn receive(&mut self) -> ! {
        while let Some(sighting) = self.sightings.recv().await {
            self.insert(sighting);
        }
        std::future::pending().await
    }

    /// The findings, and how often there was no room for another.
    pub fn findings(&mut self) -> (Vec<Finding>, u64) {
        self.catch_up();
        let all = self.by_namespace.values().flat_map(BTreeMap::values).flatten();
        (all.cloned().collect(), self.left_out.load(Relaxed))
    }

    /// Forgets the findings of every namespace for which `is_kept` does not hold.
    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.catch_up();
        self.by_namespace.retain(|namespace, _| is_kept(namespace));
        if self.by_namespace.is_empty() {
            self.left_out.store(0, Relaxed);
        }
    }

    fn catch_up(&mut self) {
        for _ in 0..self.sightings.len() {
            let Ok(sighting) = self.sightings.try_recv() else { break };
            self.insert(sighting);
        }
    }

    /// Counts a finding, and logs it if it is new to the pod's namespace.
    fn insert(&mut self, Sighting { pod, kind, address, message }: Sighting) {
        let by_namespace = &mut self.by_namespace;
        let alike =
            by_namespace.get_mut(pod.namespace()).and_then(|all| all.get_mut(&(kind, address)));
        let count = alike.as_ref().map_or(0, |alike| alike.len());
        if let Some(known) = alike.into_iter().flatten().find(|known| known.message == message) {
            known.count += 1;
            known.pod = pod.to_string();
            return;
        }
        let size = |all: &BTreeMap<_, Vec<_>>| all.values().map(Vec::len).sum::<usize>();
        if count >= MAX_PER_ADDRESS
            || by_namespace.get(pod.namespace()).map_or(0, size) >= MAX_PER_NAMESPACE
            || by_namespace.values().map(size).sum::<usize>() >= MAX_PER_NODE
        {
            self.left_out.fetch_add(1, Relaxed);
            return;
        }
        // A collision is logged by the control loop, for observed and enrolled pods alike.
        if kind != Kind::Collision {
            tracing::info!(%pod, "observed: {message}");
        }
        let finding = Finding { kind: kind.name().into(), message, pod: pod.to_string(), count: 1 };
        let namespace = by_namespace.entry(pod.namespace().into()).or_default();
        namespace.entry((kind, address)).or_default().push(finding);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_scan_in_one_namespace_leaves_room_for_anothers_findings() {
        let (mut log, sender) = FindingLog::new();
        for n in 0..5000u32 {
            let address = Ipv4Addr::from(n / 20).into();
            sender.record(&"noisy/a".into(), Kind::Flow, address, n.to_string());
            log.catch_up();
        }
        for pod in ["shop/a", "shop/b"] {
            sender.record(&pod.into(), Kind::Flow, Ipv4Addr::BROADCAST.into(), "same".into());
        }
        let (findings, left_out) = log.findings();
        assert_eq!((findings.len(), left_out), (MAX_PER_NAMESPACE + 1, 5000 - 256));
        assert_eq!(findings.last().map(|last| (&*last.pod, last.count)), Some(("shop/b", 2)));
        assert_eq!(sender.seen.get_or_create(&Kind::Flow.label()).get(), 5002);
    }
}
