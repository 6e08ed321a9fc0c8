//! One snapshot for a whole process.
//!
//! A source sends its changes down a [`crate::Feed`], and in the destination service two readers need
//! the resulting snapshot: the certificate authority and the gRPC store. If each applied the changes
//! itself, the process would hold the cluster three times. So the source also publishes its own
//! snapshot here, and a reader takes a clone of that, which shares the source's memory.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
};

use rhumb_destination_core::{Change, Snapshot};

/// How many revisions are kept. A source cannot get further ahead of its readers than the few
/// updates that fit in the channels between them.
const KEPT_REVISIONS: usize = 8;

/// How many changes a source has sent so far.
type Revision = usize;

/// The recent snapshots of one source. Clones share them.
///
/// Give it to one source, and to readers that are sent every update of that source.
#[derive(Clone, Debug, Default)]
pub struct SharedSnapshot(Arc<Mutex<VecDeque<(Revision, Snapshot)>>>);

/// Keeps a reader's snapshot in step with the updates that it is sent.
#[derive(Default)]
pub(crate) struct SnapshotReader {
    shared: Option<SharedSnapshot>,
    revision: Revision,
    snapshot: Snapshot,
}

impl SharedSnapshot {
    /// Publishes the snapshot that `changes` lead to. A source calls this before it sends them.
    pub(crate) fn publish(&self, changes: &[Change], snapshot: &Snapshot) {
        if changes.is_empty() {
            return;
        }
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let last = recent.back().map_or(0, |(revision, _)| *revision);
        if recent.len() == KEPT_REVISIONS {
            recent.pop_front();
        }
        recent.push_back((last + changes.len(), snapshot.clone()));
    }

    fn at(&self, wanted: Revision) -> Option<Snapshot> {
        let recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (_, snapshot) = recent.iter().find(|(revision, _)| *revision == wanted)?;
        Some(snapshot.clone())
    }
}

impl SnapshotReader {
    pub(crate) fn new(shared: Option<SharedSnapshot>) -> Self {
        Self { shared, ..Self::default() }
    }

    /// Returns the snapshot after `changes`: the source's own if it is shared, or else a copy.
    pub(crate) fn advance(&mut self, changes: &[Change]) -> &Snapshot {
        self.revision += changes.len();
        match self.shared.as_ref().and_then(|shared| shared.at(self.revision)) {
            Some(snapshot) => self.snapshot = snapshot,
            None => {
                for change in changes {
                    self.snapshot.apply(change.clone());
                }
            }
        }
        &self.snapshot
    }
}

#[cfg(test)]
mod tests {
    use rhumb_destination_core::{Namespace, Object};

    use super::*;

    #[test]
    fn a_reader_sees_each_revision_and_copies_only_while_it_is_too_far_behind() {
        let shared = SharedSnapshot::default();
        let mut source = Snapshot::default();
        let mut sent = Vec::new();
        for n in 0..KEPT_REVISIONS + 2 {
            let namespace =
                Namespace { name: n.to_string().as_str().into(), ..Namespace::default() };
            let changes = [Change::Put(Object::Namespace(namespace.into()))];
            source.apply(changes[0].clone());
            shared.publish(&changes, &source);
            sent.push((changes, source.clone()));
        }
        let mut reader = SnapshotReader::new(Some(shared));
        for (n, (changes, wanted)) in sent.iter().enumerate() {
            let got = reader.advance(changes);
            assert_eq!(got, wanted);
            let is_same_memory =
                std::ptr::eq(got.namespace("0").unwrap(), wanted.namespace("0").unwrap());
            assert_eq!(is_same_memory, n >= 2, "revision {n}");
        }
    }
}
