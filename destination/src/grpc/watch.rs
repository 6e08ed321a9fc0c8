//! The agent's end of the `Watch` stream: from responses to updates.
//!
//! It remembers what its reader already has. So when the agent moves to another replica, it can say what it
//! has by [`super::digests`]. If it is sent a whole snapshot all the same, the reader sees only what differs.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use prost::Message;
use rhumb_destination_core::{
    AuthorizationPolicy, Change, EndpointSlice, Key, Kind, Namespace, Node, Object, OutboundPolicy,
    Pod, Service, ServiceCidr, Settings,
};
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use tonic::{Request, transport::Channel};

use super::{
    convert, digests,
    error::{ClientError, SILENCE_TIMEOUT, within},
    journal::Journal,
    wire,
    wire::{HEARTBEAT, destination_client::DestinationClient as Rpc},
};
use crate::feed::Update;

/// A replica is left once it has been out of touch with its own source for this long.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(30);

/// For each nameserver, where the destination service answers in its place for a pod that has no agent:
/// over UDP, and over TCP.
pub type DnsRelays = BTreeMap<IpAddr, [SocketAddr; 2]>;

pub(crate) struct WatchState {
    node: String,
    journal: Option<Journal>,
    pub(crate) dns_relays: watch::Sender<DnsRelays>,
    /// What the reader has, so that a new snapshot reaches it as the few changes that it is.
    known: BTreeSet<ByKey>,
    pub(crate) position: Option<wire::Position>,
    /// The digests of `known`, if they have been worked out since it last changed.
    digests: Option<Vec<u64>>,
    settings: Option<Arc<Settings>>,
    /// When the state was last known to be current.
    pub(crate) fresh_at: Instant,
}

/// The part of a batch that has come.
#[derive(Default)]
struct PartialBatch {
    changes: Vec<Change>,
    /// Its objects that the reader has already.
    unchanged: BTreeSet<ByKey>,
    interned: convert::Interned,
}

impl WatchState {
    pub(crate) fn new(node: &str, journal: Option<Journal>) -> Self {
        Self {
            node: node.into(),
            journal,
            dns_relays: watch::Sender::default(),
            known: BTreeSet::new(),
            position: None,
            digests: None,
            settings: None,
            fresh_at: Instant::now(),
        }
    }

    /// Gives the reader the state that an earlier agent left in the journal, if there is one.
    pub(crate) async fn restore(&mut self, updates: &mpsc::Sender<Update>) {
        let Some(Ok((responses, age))) = self.journal.as_mut().map(Journal::read) else { return };
        let mut batch = PartialBatch::default();
        // Only the end result is passed on, since the states on the way to it are out of date.
        for response in responses {
            let _ = self.receive(response, &mut batch);
        }
        let Some(settings) = self.settings.as_deref().cloned() else { return };
        tracing::info!(objects = self.known.len(), "starting from the last agent's snapshot");
        self.fresh_at = self.fresh_at.checked_sub(age).unwrap_or(self.fresh_at);
        let changes = self.known.iter().map(|object| Change::Put(object.0.clone())).collect();
        let _ = updates.send(Update::Changes { settings, changes }).await;
    }

    /// The request for a stream that goes on from here.
    pub(crate) fn request(&mut self) -> wire::WatchRequest {
        let Self { node, known, position, digests, .. } = self;
        let of_known = || digests::of(known.iter().map(|object| &object.0), node);
        let digests =
            position.map(|_| digests.get_or_insert_with(of_known).clone()).unwrap_or_default();
        wire::WatchRequest {
            node: node.clone(),
            position: *position,
            digests,
            keeps_settings: true,
        }
    }

    /// Returns when the server ends the stream.
    pub(crate) async fn watch(
        &mut self,
        request: Request<wire::WatchRequest>,
        mut client: Rpc<Channel>,
        updates: &mpsc::Sender<Update>,
    ) -> Result<(), ClientError> {
        let mut stream = within(SILENCE_TIMEOUT, client.watch(request)).await?.into_inner();
        tracing::info!("watching the destination service");
        self.journal.iter_mut().for_each(Journal::abandon_batch);
        let mut batch = PartialBatch::default();
        let (mut told_age_at, started) = (None, Instant::now());
        while let Some(response) = within(SILENCE_TIMEOUT, stream.message()).await? {
            // The server sends these while the agent waits for its turn.
            if response == wire::WatchResponse::default() {
                let _ = updates.send(Update::Age(self.fresh_at.elapsed())).await;
                continue;
            }
            self.record(&response);
            let (is_last, age) =
                (response.position.is_some(), Duration::from_millis(response.age_milliseconds));
            if let Some(update) = self.receive(response, &mut batch)? {
                let _ = updates.send(update).await;
            }
            if !is_last {
                continue;
            }
            self.compact_journal();
            let now = Instant::now();
            // Another replica may be in touch with the API server. If not, resuming costs nothing.
            if age > MAX_SNAPSHOT_AGE && now - started > MAX_SNAPSHOT_AGE {
                break;
            }
            if told_age_at.is_none_or(|at| now - at >= HEARTBEAT / 2) {
                told_age_at = Some(now);
                let _ = updates.send(Update::Age(age)).await;
            }
        }
        Ok(())
    }

    /// Takes one response. There is an update if that finishes a batch which changes anything.
    fn receive(
        &mut self,
        response: wire::WatchResponse,
        batch: &mut PartialBatch,
    ) -> Result<Option<Update>, ClientError> {
        for object in response.put {
            let object = wire::Object::decode(object)
                .map_err(|error| ClientError::Service(error.to_string()))?;
            let decoded = convert::decode(object, &mut batch.interned);
            let Some(object) = decoded.and_then(|d| d.map_or_else(|e| self.last(e), Some)) else {
                continue;
            };
            match self.known.get(&ByKey(object.clone())).filter(|known| known.0 == object) {
                Some(known) => {
                    batch.unchanged.insert(known.clone());
                }
                None => batch.changes.push(Change::Put(object)),
            }
        }
        let deleted = response.delete.iter().filter_map(convert::decode_key);
        batch.changes.extend(deleted.map(Change::Delete));
        let Some(position) = response.position else { return Ok(None) };
        let settings = match (&response.settings, &self.settings) {
            (Some(new), _) => {
                Arc::new(convert::decode_settings(new).map_err(ClientError::Service)?)
            }
            (None, Some(last)) => last.clone(),
            (None, None) => return Ok(None),
        };
        let (changes, kept) =
            (std::mem::take(&mut batch.changes), std::mem::take(&mut batch.unchanged));
        let whole_buckets = BTreeSet::from_iter(response.whole_buckets);
        let is_whole = |object: &Object| {
            response.snapshot || whole_buckets.contains(&digests::bucket_of(object.id().1))
        };
        let changes = self.commit(
            changes,
            kept,
            (response.snapshot || !whole_buckets.is_empty()).then_some(is_whole),
        );
        let parse = |relay: &wire::DnsRelay| {
            Some((
                relay.nameserver.parse().ok()?,
                [relay.udp.parse().ok()?, relay.tcp.parse().ok()?],
            ))
        };
        let relays: DnsRelays = response.dns_relays.iter().filter_map(parse).collect();
        if *self.dns_relays.borrow() != relays {
            self.dns_relays.send_replace(relays);
        }
        let is_news = !changes.is_empty() || self.settings.as_ref() != Some(&settings);
        let update = is_news.then(|| Update::Changes { settings: (*settings).clone(), changes });
        let now = Instant::now();
        self.fresh_at =
            now.checked_sub(Duration::from_millis(response.age_milliseconds)).unwrap_or(now);
        self.position = Some(position);
        self.settings = Some(settings);
        Ok(update)
    }

    fn record(&mut self, response: &wire::WatchResponse) {
        if let Some(Err(error)) = self.journal.as_mut().map(|journal| journal.write(response)) {
            tracing::warn!(%error, "cannot keep the snapshot for a restart");
            self.journal = None;
        }
    }

    /// Replaces a journal that has grown long with one snapshot.
    fn compact_journal(&mut self) {
        if !self.journal.as_ref().is_some_and(Journal::wants_snapshot) {
            return;
        }
        let empty = wire::WatchResponse { snapshot: true, ..wire::WatchResponse::default() };
        let known = std::mem::take(&mut self.known);
        for object in &known {
            let put = vec![convert::encode(&object.0, &self.node)];
            self.record(&wire::WatchResponse { put, ..empty.clone() });
        }
        self.known = known;
        let relay = |(nameserver, [udp, tcp]): (&IpAddr, &[SocketAddr; 2])| wire::DnsRelay {
            nameserver: nameserver.to_string(),
            udp: udp.to_string(),
            tcp: tcp.to_string(),
        };
        let dns_relays = self.dns_relays.borrow().iter().map(relay).collect();
        self.record(&wire::WatchResponse {
            position: self.position,
            settings: self.settings.as_deref().map(convert::encode_settings),
            age_milliseconds: self.fresh_at.elapsed().as_millis() as u64,
            dns_relays,
            ..empty
        });
    }

    /// The last form of an object that cannot be read, as when a later release wrote it.
    fn last(&self, (key, cause): (Key, String)) -> Option<Object> {
        let object = key.to_string();
        tracing::warn!(
            object,
            cause,
            "cannot read an object; keeping its previous version, if there is one"
        );
        self.known.get(&ByKey::placeholder(&key)).map(|known| known.0.clone())
    }

    /// Records a whole batch, and adds the deletions that it implies. `is_whole` says of an object whether the
    /// batch would have it if it still existed.
    fn commit(
        &mut self,
        mut changes: Vec<Change>,
        unchanged: BTreeSet<ByKey>,
        is_whole: Option<impl Fn(&Object) -> bool>,
    ) -> Vec<Change> {
        let in_doubt: Vec<_> = is_whole.map_or(Vec::new(), |is_whole| {
            self.known
                .extract_if(.., |object| is_whole(&object.0) && !unchanged.contains(object))
                .collect()
        });
        for change in &changes {
            match change {
                Change::Put(object) => {
                    self.known.replace(ByKey(object.clone()));
                }
                Change::Delete(key) => {
                    self.known.remove(&ByKey::placeholder(key));
                }
            }
        }
        let gone = in_doubt.iter().filter(|object| !self.known.contains(object));
        changes.extend(gone.map(|object| Change::Delete(object.0.key())));
        if !changes.is_empty() {
            self.digests = None;
        }
        changes
    }
}

/// An object that compares by its key alone. A set of these is a third the size of a map.
#[derive(Clone)]
struct ByKey(Object);

impl Ord for ByKey {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.id().cmp(&other.0.id())
    }
}

impl PartialOrd for ByKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.id() == other.0.id()
    }
}

impl Eq for ByKey {}

impl ByKey {
    /// An empty object with this key, to look the real one up by.
    fn placeholder(Key { kind, name }: &Key) -> Self {
        let name = name.clone();
        Self(match kind {
            Kind::Service => Object::Service(Arc::new(Service { name, ..Default::default() })),
            Kind::EndpointSlice => {
                Object::Slice(Arc::new(EndpointSlice { name, ..Default::default() }))
            }
            Kind::Pod => Object::Pod(Arc::new(Pod { name, ..Default::default() })),
            Kind::Node => Object::Node(Arc::new(Node { name, ..Default::default() })),
            Kind::Namespace => {
                Object::Namespace(Arc::new(Namespace { name, ..Default::default() }))
            }
            Kind::ServiceCIDR => {
                Object::ServiceCidr(Arc::new(ServiceCidr { name, ..Default::default() }))
            }
            Kind::OutboundPolicy => {
                Object::Policy(Arc::new(OutboundPolicy { name, ..Default::default() }))
            }
            Kind::AuthorizationPolicy => {
                Object::Authorization(Arc::new(AuthorizationPolicy { name, ..Default::default() }))
            }
        })
    }
}
