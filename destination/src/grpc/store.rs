//! The state that the service hands out, and a short log of what changed.
//!
//! A subscriber is only a position in the log, so one that never reads costs nothing as it lags.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, OnceLock, PoisonError, atomic::AtomicU64},
    time::Duration,
};

use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use rhumb_destination_core::{
    Change, Config, Key, Kind, Name, Object, Pod, PolicySet, Protocol, Settings, Snapshot, Uid,
};
use tokio::sync::{Semaphore, watch};

use super::{
    batch::Batch,
    digests::{Difference, DigestIndex},
    encoded::EncodedObjects,
    wire::{DnsRelay, Position, WatchRequest},
};
use crate::{
    ca::authority::Authority,
    feed::Update,
    kube::startup_taint::StartupTaint,
    shared::{SharedSnapshot, SnapshotReader},
    signer::SignerBackend,
};

/// How many changes are remembered. A subscriber that is further behind gets a snapshot.
const LOG_CAPACITY: usize = 1 << 16;
/// How many subscribers are sent a snapshot at a time, and how many another large batch.
const MAX_LARGE_BATCHES: usize = 16;

/// The destination service's state. Clones share it.
#[derive(Clone)]
pub struct SnapshotStore {
    pub(crate) state: watch::Sender<State>,
    pub(crate) subscribers: Gauge,
    pub(super) snapshot_turns: Arc<Semaphore>,
    /// Apart, so that an agent that is serving does not wait behind those that are starting.
    pub(super) delta_turns: Arc<Semaphore>,
    age: Gauge<f64, AtomicU64>,
    pub(crate) authority: Option<Authority>,
    pub(crate) startup_taint: Option<StartupTaint>,
    /// For each DNS relay: its nameserver, the Service in front of it, and its port there.
    relays: Vec<(IpAddr, Name, u16)>,
}

pub(crate) struct State {
    reader: SnapshotReader,
    /// The source's snapshot, with `reported` applied to its pods.
    pub(crate) snapshot: Snapshot,
    /// None until the source has synced.
    pub(crate) settings: Option<Arc<Settings>>,
    /// Worked out when it is first needed after each change that it depends on.
    config: OnceLock<Arc<Config>>,
    /// The digest of the exclusions of each set of policies that has been asked about since then.
    exclusions: Mutex<HashMap<PolicySet, Option<String>>>,
    encoded: EncodedObjects,
    digests: DigestIndex,
    position: Position,
    /// The key of each change, the newest last.
    log: VecDeque<Key>,
    /// What agents have said of their pods, where there is no API server to keep it.
    reported: BTreeMap<Name, Reported>,
}

struct Reported {
    uid: Uid,
    status: Option<Box<str>>,
    accepts_mtls: bool,
    exclusions: Option<Box<str>>,
}

impl Default for SnapshotStore {
    fn default() -> Self {
        let position = Position { epoch: fastrand::u64(1..), revision: 0 };
        let state = State {
            reader: SnapshotReader::default(),
            snapshot: Snapshot::default(),
            settings: None,
            config: OnceLock::new(),
            exclusions: Mutex::default(),
            encoded: EncodedObjects::default(),
            digests: DigestIndex::default(),
            position,
            log: VecDeque::new(),
            reported: BTreeMap::new(),
        };
        Self {
            state: watch::Sender::new(state),
            subscribers: Gauge::default(),
            snapshot_turns: Semaphore::new(MAX_LARGE_BATCHES).into(),
            delta_turns: Semaphore::new(MAX_LARGE_BATCHES).into(),
            age: Gauge::default(),
            authority: None,
            startup_taint: None,
            relays: Vec::new(),
        }
    }
}

impl SnapshotStore {
    /// One that also signs certificates.
    pub fn signing_with(authority: Authority) -> Self {
        Self { authority: Some(authority), ..Self::default() }
    }

    /// Uses the snapshot that the source shares, in place of a copy of its own. Call it before the
    /// first update.
    pub fn sharing(self, shared: &SharedSnapshot) -> Self {
        self.state.send_modify(|state| state.reader = SnapshotReader::new(Some(shared.clone())));
        self
    }

    /// Tells agents that lookups for `nameserver` are answered on this port of `service`.
    pub fn with_dns_relay(mut self, nameserver: IpAddr, service: Name, port: u16) -> Self {
        self.relays.push((nameserver, service, port));
        self
    }

    /// Lifts this taint from the node of each agent that says that it is ready.
    pub fn with_startup_taint(self, taint: StartupTaint) -> Self {
        Self { startup_taint: Some(taint), ..self }
    }

    /// Takes an update from the source. The error is the reason in an [`Update::Fatal`].
    pub fn apply(&self, update: Update) -> Result<(), String> {
        match update {
            Update::Changes { settings, changes } => {
                self.state.send_modify(|state| state.apply(settings, &changes))
            }
            Update::Age(age) => {
                self.age.set(age.as_secs_f64());
            }
            Update::Rejected(reason) => tracing::error!("keeping the last good state: {reason}"),
            Update::Fatal(reason) => return Err(reason),
        }
        Ok(())
    }

    /// Whether there is a state to hand out.
    pub fn is_synced(&self) -> bool {
        self.state.borrow().settings.is_some()
    }

    /// The service's metrics.
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("rhumb");
        registry.register(
            "subscribers",
            "Agents that are watching this replica",
            self.subscribers.clone(),
        );
        registry.register(
            "snapshot_age_seconds",
            "For how long the snapshot may have been out of date",
            self.age.clone(),
        );
        if let Some(authority) = &self.authority {
            authority.register(&mut registry);
        }
        registry
    }

    /// The snapshot and the policy in force. None until the source has synced.
    pub(crate) fn cluster(&self) -> Option<(Snapshot, Arc<Config>)> {
        let state = self.state.borrow();
        let settings = state.settings.as_ref()?;
        let config = state.config.get_or_init(|| Config::resolve(settings, &state.snapshot).into());
        Some((state.snapshot.clone(), config.clone()))
    }

    /// The digest for a pod's annotation. Only the DNS relays read it.
    pub(crate) fn exclusions_annotation(&self, pod: &Name) -> Option<String> {
        self.relays.first().and_then(|_| self.exclusions_of(pod))
    }

    /// The digest of the exclusions that apply to a pod now.
    pub(crate) fn exclusions_of(&self, pod: &Name) -> Option<String> {
        let (snapshot, config) = self.cluster()?;
        let state = self.state.borrow();
        let mut known = state.exclusions.lock().unwrap_or_else(PoisonError::into_inner);
        known
            .entry(PolicySet::of(&config, &snapshot, Some(pod)))
            .or_insert_with_key(PolicySet::digest)
            .clone()
    }

    /// The relays whose Service has their port, and an address in their nameserver's family.
    pub(crate) fn dns_relays(&self) -> Vec<DnsRelay> {
        let snapshot = &self.state.borrow().snapshot;
        let reachable = self.relays.iter().filter_map(|(nameserver, service, port)| {
            let service = snapshot.service(service)?;
            let udp = service.port(*port, Protocol::Udp)?;
            // A strategic merge patch loses one of two ports that have the same number, so the chart gives TCP another.
            let named =
                service.ports.iter().find(|tcp| tcp.name.strip_prefix("tcp-") == Some(&udp.name));
            let address =
                service.cluster_ips.iter().find(|ip| ip.is_ipv4() == nameserver.is_ipv4())?;
            let [udp, tcp] = [udp, named.unwrap_or(udp)]
                .map(|port| SocketAddr::new(*address, port.number).to_string());
            Some(DnsRelay { nameserver: nameserver.to_string(), udp, tcp })
        });
        reachable.collect()
    }

    /// Shows a pod as if its annotations had been written, until it is deleted or replaced.
    pub(crate) fn overlay(
        &self,
        pod: &Pod,
        status: Option<&str>,
        accepts_mtls: bool,
        exclusions: Option<&str>,
    ) {
        let status = status.map(|text| text[..text.floor_char_boundary(512)].into());
        self.state.send_modify(|state| {
            if let Some(pod) = state.snapshot.pod(&pod.name).filter(|p| p.uid == pod.uid).cloned() {
                let reported = Reported {
                    uid: pod.uid,
                    status,
                    accepts_mtls,
                    exclusions: exclusions.map(Into::into),
                };
                reported.apply_to(&pod.name, &mut state.snapshot);
                state.reported.insert(pod.name.clone(), reported);
                let old = Object::Pod(pod);
                state.note_change(old.key(), Some(old));
            }
        });
    }

    pub(crate) fn age(&self) -> Duration {
        Duration::from_secs_f64(self.age.get())
    }
}

impl Reported {
    fn apply_to(&self, name: &Name, snapshot: &mut Snapshot) {
        let Some(pod) = snapshot.pod(name).filter(|pod| pod.uid == self.uid) else { return };
        let mut pod = Pod::clone(pod);
        pod.accepts_mtls = self.accepts_mtls;
        pod.set_applied_exclusions(self.exclusions.as_deref());
        pod.details.get_or_insert_default().status.clone_from(&self.status);
        snapshot.apply(Change::Put(Object::Pod(Arc::new(pod))));
    }
}

impl State {
    fn apply(&mut self, settings: Settings, changes: &[Change]) {
        let before = std::mem::replace(&mut self.snapshot, self.reader.advance(changes).clone());
        let mut keys = BTreeSet::new();
        for change in changes {
            if let Change::Delete(Key { kind: Kind::Pod, name }) = change {
                self.reported.remove(name);
            }
            keys.insert(match change {
                Change::Put(object) => object.key(),
                Change::Delete(key) => key.clone(),
            });
        }
        for (pod, reported) in &self.reported {
            reported.apply_to(pod, &mut self.snapshot);
        }
        for key in keys {
            let old = before.get(&key);
            self.note_change(key, old);
        }
        if self.settings.as_deref() != Some(&settings) {
            self.settings = Some(Arc::new(settings));
            self.forget_config();
        }
    }

    /// Call it once the snapshot has the change.
    fn note_change(&mut self, key: Key, old: Option<Object>) {
        let new = self.snapshot.get(&key);
        if self
            .config
            .get()
            .is_some_and(|config| old.iter().chain(&new).any(|one| config.depends_on(one)))
        {
            self.forget_config();
        }
        self.digests.update(&key, self.encoded.update(&key, old.as_ref(), new.as_ref()));
        if self.log.len() == LOG_CAPACITY {
            self.log.pop_front();
        }
        self.log.push_back(key);
        self.position.revision += 1;
    }

    fn forget_config(&mut self) {
        self.config = OnceLock::new();
        self.exclusions = Mutex::default();
    }

    /// None until the source has synced.
    pub(super) fn batch_for(
        &self,
        WatchRequest { node, position, digests, .. }: &WatchRequest,
    ) -> Option<Batch> {
        let settings = self.settings.clone()?;
        let by_digests = || self.digests.difference(self.digests_for(node), digests);
        let difference = position.and_then(|position| self.since(position)).or_else(by_digests);
        let is_wanted =
            |key: &Key| difference.as_ref().is_none_or(|difference| difference.keys.contains(key));
        let own = self.encoded.own(&self.snapshot, node, is_wanted);
        Some(Batch {
            common: self.encoded.common.clone(),
            own,
            difference,
            position: self.position,
            settings,
        })
    }

    /// The digests of an agent on `node` that is up to date.
    pub(super) fn digests_for(&self, node: &str) -> Vec<u64> {
        self.digests.for_node(&self.encoded, &self.encoded.own(&self.snapshot, node, |_| true))
    }

    /// None if the log does not go back to there.
    fn since(&self, position: Position) -> Option<Difference> {
        (position.epoch == self.position.epoch).then_some(())?;
        let behind = self.position.revision.checked_sub(position.revision)?;
        let first = self.log.len().checked_sub(behind.try_into().ok()?)?;
        Some(Difference {
            keys: self.log.range(first..).cloned().collect(),
            whole_buckets: Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use rhumb_destination_core::Namespace;

    use super::*;

    fn put(store: &SnapshotStore, names: impl Iterator<Item = usize>) {
        let namespace =
            |n: usize| Namespace { name: n.to_string().as_str().into(), ..Namespace::default() };
        let changes =
            names.map(|n| Change::Put(Object::Namespace(Arc::new(namespace(n))))).collect();
        store.apply(Update::Changes { settings: Settings::default(), changes }).unwrap();
    }

    #[test]
    fn a_subscriber_resumes_from_the_log_or_else_gets_a_snapshot() {
        let store = SnapshotStore::default();
        let since = |position| {
            store
                .state
                .borrow()
                .batch_for(&WatchRequest { position, ..WatchRequest::default() })
                .map(|batch| (batch.is_snapshot(), batch.changes().count()))
        };
        assert_eq!(since(None), None);
        put(&store, 0..10);
        let position = store.state.borrow().position;
        put(&store, (0..100).map(|n| n % 2));
        assert_eq!(since(Some(position)), Some((false, 2)));
        assert_eq!(since(Some(Position { epoch: 0, ..position })), Some((true, 10)));
        assert_eq!(since(Some(Position { revision: u64::MAX, ..position })), Some((true, 10)));
        (0..LOG_CAPACITY).for_each(|_| put(&store, 0..1));
        assert_eq!(since(Some(position)), Some((true, 10)));
        assert_eq!(store.state.borrow().log.len(), LOG_CAPACITY);
    }
}
