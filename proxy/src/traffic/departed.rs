//! The pods that have just given up their addresses. A Job's pod can make its call and end between two collections.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use rhumb_destination::{Change, Kind, Object, Pod, Snapshot};

/// Longer than a call can wait to be named.
const MEMORY: Duration = Duration::from_secs(20);
const MAX_ADDRESSES: usize = 10_000;

#[derive(Default)]
pub(super) struct Departed(HashMap<IpAddr, (Arc<Pod>, Instant)>);

impl Departed {
    /// Looks at changes that are about to be made to `snapshot`.
    pub(super) fn note(&mut self, snapshot: &Snapshot, changes: &[Change], now: Instant) {
        for change in changes {
            let (name, kept) = match change {
                Change::Put(Object::Pod(pod)) => (&pod.name, &pod.addresses[..]),
                Change::Delete(key) if key.kind == Kind::Pod => (&key.name, &[][..]),
                _ => continue,
            };
            let Some(old) = snapshot.pod(name).filter(|_| self.0.len() < MAX_ADDRESSES) else {
                continue;
            };
            let lost = old.addresses.iter().filter(|address| !kept.contains(address));
            self.0.extend(lost.map(|address| (*address, (old.clone(), now))));
        }
    }

    pub(super) fn find(&self, address: IpAddr) -> Option<Arc<Pod>> {
        self.0.get(&address).map(|(pod, _)| pod.clone())
    }

    pub(super) fn sweep(&mut self, now: Instant) {
        self.0.retain(|_, (_, since)| now.duration_since(*since) < MEMORY);
    }
}
