//! Every object as it goes on the wire, encoded once for all agents.
//!
//! Only a few objects are encoded otherwise for each node: its pods, and the slices that have them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bytes::Bytes;
use imbl::OrdMap;
use rhumb_destination_core::{Key, Object, Snapshot};
use smol_str::SmolStr;

use super::convert;

/// No node has this name, so objects are encoded for it as for any node that they do not mention.
const NO_NODE: &str = "/";

#[derive(Default)]
pub(crate) struct EncodedObjects {
    /// As they are for any node that they do not mention. A clone takes constant time.
    pub(crate) common: OrdMap<Key, Bytes>,
    by_node: HashMap<SmolStr, BTreeSet<Key>>,
}

impl EncodedObjects {
    /// Takes one object's change, and returns its common encodings before and after. None stands for no object.
    pub(crate) fn update(
        &mut self,
        key: &Key,
        old: Option<&Object>,
        new: Option<&Object>,
    ) -> [Option<Bytes>; 2] {
        for node in old.into_iter().flat_map(convert::nodes_of) {
            let Some(keys) = self.by_node.get_mut(node) else { continue };
            keys.remove(key);
            if keys.is_empty() {
                self.by_node.remove(node);
            }
        }
        for node in new.into_iter().flat_map(convert::nodes_of) {
            self.by_node.entry(node.clone()).or_default().insert(key.clone());
        }
        match new.map(|object| convert::encode(object, NO_NODE)) {
            Some(encoded) => [self.common.insert(key.clone(), encoded.clone()), Some(encoded)],
            None => [self.common.remove(key), None],
        }
    }

    /// The objects that are encoded otherwise for `node`, of those that are `wanted`.
    pub(crate) fn own(
        &self,
        snapshot: &Snapshot,
        node: &str,
        wanted: impl Fn(&Key) -> bool,
    ) -> BTreeMap<Key, Bytes> {
        let keys = self.by_node.get(node).into_iter().flatten().filter(|key| wanted(key));
        keys.filter_map(|key| Some((key.clone(), convert::encode(&snapshot.get(key)?, node))))
            .collect()
    }
}
