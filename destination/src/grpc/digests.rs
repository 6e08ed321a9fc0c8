//! Lets an agent that comes from another replica be sent only what it lacks.
//!
//! A position in one replica's log means nothing to another. When a replica stops, all of its agents move at once,
//! and a snapshot for each would cost nodes times cluster. So objects are sorted into buckets by name, an agent sends
//! a digest of each bucket, and the replica compares those with its own. `destination.proto` defines both.

use std::collections::{BTreeSet, HashMap, VecDeque};

use prost::Message;
use rhumb_destination_core::{Key, Name, Object, Snapshot, Uid};
use ring::digest::{SHA256, digest};
use smol_str::SmolStr;

use super::convert;

const BUCKETS: usize = 4096;
/// How many of a bucket's changes are remembered. An agent that is further behind is sent the whole bucket.
const RECENT_CHANGES: usize = 4;
/// No node has this name, so objects are encoded for it as for any node that they do not mention.
const NO_NODE: &str = "/";

/// A replica's digests, kept up to date one change at a time.
pub(crate) struct DigestIndex {
    buckets: Vec<Bucket>,
    /// The objects that are encoded otherwise for each node: its pods, and the slices that have them.
    by_node: HashMap<SmolStr, BTreeSet<Key>>,
}

#[derive(Clone, Default)]
struct Bucket {
    digest: u64,
    keys: BTreeSet<Key>,
    /// Each has the digest from before it. The newest is first.
    recent: VecDeque<(Key, u64)>,
}

/// What takes an agent to the present.
#[derive(Default)]
pub(crate) struct Difference {
    pub(crate) keys: Vec<Key>,
    /// The buckets whose every object is among `keys`.
    pub(crate) whole_buckets: Vec<u32>,
}

impl Default for DigestIndex {
    fn default() -> Self {
        Self { buckets: vec![Bucket::default(); BUCKETS], by_node: HashMap::new() }
    }
}

impl DigestIndex {
    /// Takes one object's change. None stands for an object that does not exist.
    pub(crate) fn update(&mut self, key: &Key, old: Option<&Object>, new: Option<&Object>) {
        let bucket = &mut self.buckets[bucket_of(&key.name) as usize];
        bucket.recent.truncate(RECENT_CHANGES - 1);
        bucket.recent.push_front((key.clone(), bucket.digest));
        if let Some(old) = old {
            bucket.digest = bucket.digest.wrapping_sub(digest_of(old, NO_NODE));
            bucket.keys.remove(key);
            for node in nodes_of(old) {
                if self
                    .by_node
                    .get_mut(node)
                    .is_some_and(|keys| keys.remove(key) && keys.is_empty())
                {
                    self.by_node.remove(node);
                }
            }
        }
        if let Some(new) = new {
            bucket.digest = bucket.digest.wrapping_add(digest_of(new, NO_NODE));
            bucket.keys.insert(key.clone());
            for node in nodes_of(new) {
                self.by_node.entry(node.clone()).or_default().insert(key.clone());
            }
        }
    }

    /// The digests that the agent on `node` has if it is up to date.
    pub(crate) fn for_node(&self, snapshot: &Snapshot, node: &str) -> Vec<u64> {
        let mut digests: Vec<_> = self.buckets.iter().map(|bucket| bucket.digest).collect();
        for object in
            self.by_node.get(node).into_iter().flatten().filter_map(|key| snapshot.get(key))
        {
            let sum = &mut digests[bucket_of(object.id().1) as usize];
            *sum = sum
                .wrapping_add(digest_of(&object, node))
                .wrapping_sub(digest_of(&object, NO_NODE));
        }
        digests
    }

    /// None if `theirs` are not digests.
    pub(crate) fn difference(
        &self,
        snapshot: &Snapshot,
        node: &str,
        theirs: &[u64],
    ) -> Option<Difference> {
        (theirs.len() == BUCKETS).then_some(())?;
        let mut difference = Difference::default();
        let pairs = self.for_node(snapshot, node).into_iter().zip(theirs);
        for ((number, bucket), (ours, theirs)) in (0..).zip(&self.buckets).zip(pairs) {
            if ours == *theirs {
                continue;
            }
            // If the node's own objects are as the agent has them, they add the same to both digests.
            let behind = theirs.wrapping_sub(ours).wrapping_add(bucket.digest);
            match bucket.recent.iter().position(|(_, before)| *before == behind) {
                Some(last) => {
                    difference.keys.extend(bucket.recent.range(..=last).map(|(key, _)| key.clone()))
                }
                None => {
                    difference.keys.extend(bucket.keys.iter().cloned());
                    difference.whole_buckets.push(number);
                }
            }
        }
        Some(difference)
    }
}

/// The digests of the objects that the agent on `node` has.
pub(crate) fn of<'a>(objects: impl Iterator<Item = &'a Object>, node: &str) -> Vec<u64> {
    let mut digests = vec![0u64; BUCKETS];
    for object in objects {
        let sum = &mut digests[bucket_of(object.id().1) as usize];
        *sum = sum.wrapping_add(digest_of(object, node));
    }
    digests
}

pub(crate) fn bucket_of(name: &Name) -> u32 {
    (Uid::from(name.as_str()).0 % BUCKETS as u64) as u32
}

fn digest_of(object: &Object, node: &str) -> u64 {
    let hash = digest(&SHA256, &convert::encode(object, node).encode_to_vec());
    hash.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}

/// The nodes that [`convert::encode`] tells more of an object.
fn nodes_of(object: &Object) -> Vec<&SmolStr> {
    match object {
        Object::Pod(pod) => vec![&pod.node],
        Object::Slice(slice) => {
            slice.endpoints.iter().map(|endpoint| &endpoint.place.node).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rhumb_fixtures::world::{self, NODE, world};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 50, ..world::config() })]

        #[test]
        fn an_agent_that_is_up_to_date_has_the_replicas_digests(old in world(), new in world()) {
            let (mut index, mut snapshot) = (DigestIndex::default(), Snapshot::default());
            for world in [old, new] {
                let next: Snapshot = world.objects.into_iter().collect();
                for key in BTreeSet::from_iter(snapshot.objects().chain(next.objects()).map(|object| object.key())) {
                    index.update(&key, snapshot.get(&key).as_ref(), next.get(&key).as_ref());
                }
                snapshot = next;
            }
            let received = |object| convert::decode(convert::encode(&object, NODE), &mut Default::default());
            let known: Vec<_> = snapshot.objects().map(|object| received(object).unwrap().unwrap()).collect();
            prop_assert!(of(known.iter(), NODE) == index.for_node(&snapshot, NODE));
        }
    }
}
