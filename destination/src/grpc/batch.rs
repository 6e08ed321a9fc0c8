//! What takes one agent to the present, as [`super::store`] hands it to [`super::stream`].

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use imbl::OrdMap;
use rhumb_destination_core::{Key, Settings};

use super::{digests::Difference, wire::Position};

pub(super) struct Batch {
    /// Every object. It shares the store's memory, so an agent that needs all of it costs no copy.
    pub(super) common: OrdMap<Key, Bytes>,
    /// Those that the agent needs and that are encoded otherwise for its node.
    pub(super) own: BTreeMap<Key, Bytes>,
    /// None if the agent needs every object.
    pub(super) difference: Option<Difference>,
    pub(super) position: Position,
    pub(super) settings: Arc<Settings>,
}

impl Batch {
    pub(super) fn is_snapshot(&self) -> bool {
        self.difference.is_none()
    }

    /// How many changes it has.
    pub(super) fn len(&self) -> usize {
        self.difference.as_ref().map_or(self.common.len(), |difference| difference.keys.len())
    }

    /// Each object's key and encoding. One that has gone has none.
    pub(super) fn changes(&self) -> impl Iterator<Item = (&Key, Option<&Bytes>)> + Send {
        let some = self.difference.iter().flat_map(|difference| &difference.keys);
        let all = self.is_snapshot().then(|| self.common.iter()).into_iter().flatten();
        let changes = some
            .map(|key| (key, self.common.get(key)))
            .chain(all.map(|(key, bytes)| (key, Some(bytes))));
        changes.map(|(key, common)| (key, self.own.get(key).or(common)))
    }

    pub(super) fn whole_buckets(&self) -> &[u32] {
        self.difference.as_ref().map_or(&[], |difference| &difference.whole_buckets)
    }
}
