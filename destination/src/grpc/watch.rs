//! The agent's end of the `Watch` stream: from responses to updates.
//!
//! It remembers what its reader already has. So when the agent moves to another replica and is sent a
//! whole snapshot, the reader sees only the few objects that differ.

use std::{cmp::Ordering, collections::BTreeSet, sync::Arc, time::Duration};

use rhumb_destination_core::{
    AuthorizationPolicy, Change, EndpointSlice, Key, Kind, Namespace, Node, Object, OutboundPolicy,
    Pod, Service, ServiceCidr, Settings,
};
use tokio::{sync::mpsc, time::Instant};
use tonic::{Request, transport::Channel};

use super::{
    convert,
    error::{ClientError, SILENCE_TIMEOUT, within},
    wire,
    wire::{HEARTBEAT, destination_client::DestinationClient as Rpc},
};
use crate::feed::Update;

/// So is one that has been out of touch with its own source for this long.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(30);

pub(crate) struct WatchState {
    /// What the reader has, so that a new snapshot reaches it as the few changes that it is.
    known: BTreeSet<ByKey>,
    pub(crate) position: Option<wire::Position>,
    settings: Option<Arc<Settings>>,
    /// When the state was last known to be current.
    pub(crate) fresh_at: Instant,
}

impl WatchState {
    pub(crate) fn new() -> Self {
        Self { known: BTreeSet::new(), position: None, settings: None, fresh_at: Instant::now() }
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
        let (mut changes, mut unchanged) = (Vec::new(), BTreeSet::new());
        let mut topologies = convert::Topologies::new();
        let (mut told_age_at, started) = (None, Instant::now());
        while let Some(response) = within(SILENCE_TIMEOUT, stream.message()).await? {
            for object in response.put {
                let decoded = convert::decode(object, &mut topologies);
                let Some(object) = decoded.and_then(|d| d.map_or_else(|e| self.last(e), Some))
                else {
                    continue;
                };
                match self.known.get(&ByKey(object.clone())).filter(|known| known.0 == object) {
                    Some(known) if response.snapshot => {
                        unchanged.insert(known.clone());
                    }
                    Some(_) => {}
                    None => changes.push(Change::Put(object)),
                }
            }
            changes
                .extend(response.delete.iter().filter_map(convert::decode_key).map(Change::Delete));
            let (Some(position), Some(settings)) = (response.position, response.settings) else {
                continue;
            };
            let settings =
                Arc::new(convert::decode_settings(&settings).map_err(ClientError::Service)?);
            let batch = std::mem::take(&mut changes);
            let kept = std::mem::take(&mut unchanged);
            let changes = self.commit(batch, response.snapshot.then_some(kept));
            if !changes.is_empty() || self.settings.as_ref() != Some(&settings) {
                let _ =
                    updates.send(Update::Changes { settings: (*settings).clone(), changes }).await;
            }
            self.position = Some(position);
            self.settings = Some(settings);
            let (age, now) = (Duration::from_millis(response.age_milliseconds), Instant::now());
            self.fresh_at = now.checked_sub(age).unwrap_or(now);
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

    /// Records a whole batch, and adds the deletions that a snapshot implies.
    fn commit(
        &mut self,
        mut changes: Vec<Change>,
        unchanged_in_snapshot: Option<BTreeSet<ByKey>>,
    ) -> Vec<Change> {
        let before =
            unchanged_in_snapshot.map(|unchanged| std::mem::replace(&mut self.known, unchanged));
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
        let gone = before.iter().flat_map(|before| before.difference(&self.known));
        changes.extend(gone.map(|object| Change::Delete(object.0.key())));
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
