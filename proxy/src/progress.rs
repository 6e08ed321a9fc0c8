//! How far the agent has got with its source's updates. Readiness and two metrics come from this.
//!
//! An update can leave pods waiting, for a certificate say, while the control loop goes on to the next. It
//! counts as applied only once those pods are done, and the agent is ready once its first update is.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rhumb_destination::Name;

pub(crate) struct Progress {
    pub(crate) state: SyncState,
    /// The updates that are not applied in full yet, oldest first.
    unfinished: Vec<Unfinished>,
    /// When the source last spoke.
    last_update: Instant,
    /// How old the source last said that its snapshot was.
    reported_age: Duration,
    /// Why the source's latest state was bad, if it was.
    pub(crate) rejected: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SyncState {
    /// There is no snapshot yet, and nothing on the node is changed.
    AwaitingSnapshot,
    /// Some of the pods of the first snapshot are still waiting.
    Enrolling,
    Synced,
}

struct Unfinished {
    is_first: bool,
    waiting: BTreeSet<Name>,
}

impl Progress {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            state: SyncState::AwaitingSnapshot,
            unfinished: Vec::new(),
            last_update: now,
            reported_age: Duration::ZERO,
            rejected: None,
        }
    }

    pub(crate) fn has_snapshot(&self) -> bool {
        self.state != SyncState::AwaitingSnapshot
    }

    /// For how long the snapshot may have been out of date. None before the first.
    pub(crate) fn age(&self, now: Instant) -> Option<Duration> {
        self.has_snapshot().then(|| now - self.last_update + self.reported_age)
    }

    /// How long its source has been unable to vouch for the snapshot. Files on disk need no word of that.
    pub(crate) fn reported_age(&self) -> Duration {
        self.reported_age
    }

    pub(crate) fn note_age(&mut self, now: Instant, age: Duration) {
        self.last_update = now;
        self.reported_age = age;
    }

    /// Records an update, and the pods that started to wait because of it.
    pub(crate) fn note_update(&mut self, now: Instant, waiting: BTreeSet<Name>) {
        self.last_update = now;
        let is_first = !self.has_snapshot();
        if is_first {
            self.state = SyncState::Enrolling;
        }
        self.unfinished.push(Unfinished { is_first, waiting });
    }

    /// Counts the updates that have now been applied in full, given the pods that are still waiting.
    pub(crate) fn finish_updates(&mut self, still_waiting: &BTreeSet<Name>) -> u64 {
        let mut count = 0;
        for update in
            self.unfinished.extract_if(.., |update| update.waiting.is_disjoint(still_waiting))
        {
            if update.is_first {
                self.state = SyncState::Synced;
            }
            count += 1;
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_waits_only_for_its_own_pods() {
        let pods = |names: &[&str]| names.iter().copied().map(Name::from).collect::<BTreeSet<_>>();
        let now = Instant::now();
        let mut progress = Progress::new(now);
        progress.note_update(now, pods(&["a/first"]));
        progress.note_update(now, pods(&["a/later"]));
        progress.note_update(now, pods(&[]));
        assert_eq!(progress.finish_updates(&pods(&["a/first", "a/later"])), 1);
        assert_eq!(progress.state, SyncState::Enrolling);
        assert_eq!(progress.finish_updates(&pods(&["a/later"])), 1);
        assert_eq!(progress.state, SyncState::Synced);
        assert_eq!(progress.finish_updates(&pods(&[])), 1);
    }
}
