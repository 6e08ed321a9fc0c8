//! Lets an agent that comes from another replica be sent only what it lacks.
//!
//! A position in one replica's log means nothing to another. When a replica stops, all of its agents move at once,
//! and a snapshot for each would cost nodes times cluster. So objects are sorted into buckets by name, an agent sends
//! a digest of each bucket, and the replica compares those with its own. `destination.proto` defines both.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use rhumb_destination_core::{Key, Name, Object, Uid};

use super::{convert, encoded::EncodedObjects};

const BUCKETS: usize = 1024;
/// How many of a bucket's changes are remembered. An agent that is further behind is sent the whole bucket.
const RECENT_CHANGES: usize = 16;

/// A replica's digests of the objects' common encodings, kept up to date one change at a time.
pub(crate) struct DigestIndex(Vec<Bucket>);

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
    pub(crate) keys: BTreeSet<Key>,
    /// The buckets whose every object is among `keys`.
    pub(crate) whole_buckets: Vec<u32>,
}

impl Default for DigestIndex {
    fn default() -> Self {
        Self(vec![Bucket::default(); BUCKETS])
    }
}

impl DigestIndex {
    /// Takes one object's change. None stands for no object.
    pub(crate) fn update(&mut self, key: &Key, [old, new]: [Option<Bytes>; 2]) {
        let bucket = &mut self.0[bucket_of(&key.name) as usize];
        if old != new {
            bucket.recent.truncate(RECENT_CHANGES - 1);
            bucket.recent.push_front((key.clone(), bucket.digest));
        }
        if let Some(old) = old {
            bucket.digest = bucket.digest.wrapping_sub(digest_of(&old));
            bucket.keys.remove(key);
        }
        if let Some(new) = new {
            bucket.digest = bucket.digest.wrapping_add(digest_of(&new));
            bucket.keys.insert(key.clone());
        }
    }

    /// The digests of an agent that is up to date. `own` are the objects that are encoded otherwise for its node.
    pub(crate) fn for_node(
        &self,
        encoded: &EncodedObjects,
        own: &BTreeMap<Key, Bytes>,
    ) -> Vec<u64> {
        let mut digests: Vec<_> = self.0.iter().map(|bucket| bucket.digest).collect();
        for (key, bytes) in own {
            let common = encoded.common.get(key).map_or(0, |common| digest_of(common));
            let sum = &mut digests[bucket_of(&key.name) as usize];
            *sum = sum.wrapping_add(digest_of(bytes)).wrapping_sub(common);
        }
        digests
    }

    /// What an agent lacks that has `theirs`, and should have `ours`. None if those are not digests.
    pub(crate) fn difference(&self, ours: Vec<u64>, theirs: &[u64]) -> Option<Difference> {
        (theirs.len() == BUCKETS).then_some(())?;
        let mut difference = Difference::default();
        for ((number, bucket), (ours, theirs)) in
            (0..).zip(&self.0).zip(ours.into_iter().zip(theirs))
        {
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
        *sum = sum.wrapping_add(digest_of(&convert::encode(object, node)));
    }
    digests
}

pub(crate) fn bucket_of(name: &Name) -> u32 {
    (Uid::from(name.as_str()).0 % BUCKETS as u64) as u32
}

fn digest_of(encoded: &[u8]) -> u64 {
    digest(&SHA256, encoded).as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rhumb_destination_core::Snapshot;
    use rhumb_fixtures::world::{self, NODE, world};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 50, ..world::config() })]

        #[test]
        fn an_agent_that_is_up_to_date_has_the_replicas_digests(old in world(), new in world()) {
            let (mut index, mut snapshot) = (DigestIndex::default(), Snapshot::default());
            let mut encoded = EncodedObjects::default();
            for world in [old, new] {
                let next: Snapshot = world.objects.into_iter().collect();
                for key in BTreeSet::from_iter(snapshot.objects().chain(next.objects()).map(|object| object.key())) {
                    index.update(&key, encoded.update(&key, snapshot.get(&key).as_ref(), next.get(&key).as_ref()));
                }
                snapshot = next;
            }
            let received = |object| convert::decode(prost::Message::decode(convert::encode(&object, NODE)).unwrap(), &mut Default::default());
            let known: Vec<_> = snapshot.objects().map(|object| received(object).unwrap().unwrap()).collect();
            prop_assert!(of(known.iter(), NODE) == index.for_node(&encoded, &encoded.own(&snapshot, NODE, |_| true)));
        }
    }
}
