//! Brings the store up to date: every few seconds on a thread of its own, and whenever someone asks.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use rhumb_dataplane::{ClusterState, Peers, Subscriber};
use rhumb_destination::{Change, Snapshot};
use rhumb_traffic::{
    CallFilter, Namer, Store,
    pages::{CallsPage, EdgesPage},
};

use super::{departed::Departed, lock, pod::PodTraffic};

const COLLECT_INTERVAL: Duration = Duration::from_secs(5);
/// How often a pod's sockets are listed unasked.
const SCAN_INTERVAL: Duration = Duration::from_secs(30);
/// How often they are listed at most, for the metrics and `rhumb top`.
const MIN_KERNEL_SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// The most pods whose sockets are listed at once, for either reason.
const SCANS_PER_INTERVAL: usize = 25;

/// The node's traffic.
pub(crate) struct Collector {
    cluster: Subscriber<ClusterState>,
    peers: Arc<Peers>,
    started: Instant,
    /// The control loop takes only these two locks, and nobody holds them for long.
    pods: Mutex<Vec<Arc<PodTraffic>>>,
    departed: Mutex<Departed>,
    collected: Mutex<Collected>,
}

pub(crate) struct Collected {
    pub(crate) store: Store,
    /// The snapshot at the last timed collection.
    earlier: Snapshot,
}

impl Collector {
    /// Starts its thread. The calling thread must be in the node's network namespace.
    pub(crate) fn start(
        cluster: Subscriber<ClusterState>,
        peers: Arc<Peers>,
    ) -> io::Result<Arc<Self>> {
        let collected = Collected { store: Store::new(0.0), earlier: Snapshot::default() }.into();
        let (pods, departed) = Default::default();
        let collector =
            Arc::new(Self { cluster, peers, started: Instant::now(), pods, departed, collected });
        let timed = collector.clone();
        thread::Builder::new().name("traffic".into()).spawn(move || {
            loop {
                thread::sleep(COLLECT_INTERVAL);
                timed.scan(PodTraffic::scan_due_since, SCAN_INTERVAL, SCANS_PER_INTERVAL);
                let before = timed.cluster.load().snapshot.clone();
                timed.collect().earlier = before;
            }
        })?;
        Ok(collector)
    }

    /// Collects a pod's calls from now until its workload has gone.
    pub(crate) fn watch(&self, pod: PodTraffic) -> Arc<PodTraffic> {
        pod.follow(&self.cluster.load().snapshot);
        let pod = Arc::new(pod);
        lock(&self.pods).push(pod.clone());
        pod
    }

    /// Looks at changes that are about to be made to `snapshot`.
    pub(crate) fn note_changes(&self, snapshot: &Snapshot, changes: &[Change]) {
        lock(&self.departed).note(snapshot, changes, Instant::now());
    }

    /// The calls of the last `seconds`. `is_fresh` has the pods' sockets listed first.
    pub(crate) fn calls(&self, seconds: f64, filter: &CallFilter, is_fresh: bool) -> CallsPage {
        self.refresh(is_fresh).store.calls(seconds, filter, &self.cluster.load().snapshot)
    }

    /// Every edge that is remembered. `is_fresh` has the pods' sockets listed first.
    pub(crate) fn edges(&self, filter: &CallFilter, is_fresh: bool) -> EdgesPage {
        self.refresh(is_fresh).store.edges(
            self.now(),
            filter,
            &self.cluster.load().snapshot,
            |at| self.peers.at(at).is_some(),
        )
    }

    /// What a successor is to [adopt](Self::adopt), as JSON.
    pub(crate) fn history(&self) -> String {
        serde_json::to_string(&self.collect().store.history(self.now())).unwrap_or_default()
    }

    pub(crate) fn adopt(&self, history: &str) {
        match serde_json::from_str(history) {
            Ok(history) => lock(&self.collected).store.adopt(self.now(), history),
            Err(error) => tracing::warn!(%error, "cannot read the edges of the previous agent"),
        }
    }

    /// Brings the Services' and the endpoints' counters up to date with the kernel path.
    pub(crate) fn read_kernel_path(&self) {
        self.scan(PodTraffic::kernel_scan_due_since, MIN_KERNEL_SCAN_INTERVAL, SCANS_PER_INTERVAL);
    }

    /// The store, with all that has been counted so far.
    pub(crate) fn collect(&self) -> MutexGuard<'_, Collected> {
        let mut collected = lock(&self.collected);
        let (cluster, now) = (self.cluster.load().clone(), Instant::now());
        let mut listed = lock(&self.pods);
        let pods = listed.clone();
        listed.retain(|pod| !pod.has_gone());
        drop(listed);
        let departed = |address| lock(&self.departed).find(address);
        let mut namer =
            Namer::new([&collected.earlier, &cluster.snapshot], &cluster.config, &departed);
        let (mut calls, mut workloads) = (Vec::new(), Vec::new());
        for pod in pods {
            pod.follow(&cluster.snapshot);
            let (own, workload) = pod.collect(&mut namer, now);
            calls.extend(own);
            workloads.extend(workload);
        }
        lock(&self.departed).sweep(now);
        collected.store.add(self.now(), calls, workloads);
        collected
    }

    fn refresh(&self, is_fresh: bool) -> MutexGuard<'_, Collected> {
        if is_fresh {
            self.scan(PodTraffic::scan_due_since, Duration::ZERO, usize::MAX);
        }
        self.collect()
    }

    /// Lists the sockets of at most `count` pods, among those that have not had that for `age`.
    fn scan(
        &self,
        due_since: fn(&PodTraffic) -> Option<Option<Instant>>,
        age: Duration,
        count: usize,
    ) {
        let pods = lock(&self.pods).clone();
        let due = pods.iter().filter_map(|pod| Some((due_since(pod)?, pod)));
        let mut due = Vec::from_iter(
            due.filter(|(since, _)| since.is_none_or(|since| since.elapsed() >= age)),
        );
        due.sort_by_key(|(since, _)| *since);
        due.into_iter().take(count).for_each(|(_, pod)| pod.scan());
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }
}
