//! The open `rhumb tap` commands. One that is not read fast enough loses events, and holds nobody up.
//!
//! [`super::observer`] publishes each pod's events here, and the admin server streams them out.

use std::{
    cell::LazyCell,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use rhumb_destination_core::Name;
use tokio::sync::mpsc;

use super::events::{Event, json_line};
use crate::sync::lock;

const MAX_TAPS: usize = 8;
/// How many events wait for a tap's reader. Later ones are counted as lost.
const BACKLOG: usize = 1024;

/// The node's taps.
#[derive(Default)]
pub struct Taps {
    open: ArcSwap<Vec<Arc<Tap>>>,
    /// Held while the list is replaced. Workers only read the list, and never take this.
    editing: Mutex<()>,
}

/// The pods that a tap covers.
#[derive(Default)]
pub struct TapFilter {
    /// Only the pods of this namespace.
    pub namespace: Option<String>,
    /// Only this pod.
    pub pod: Option<Name>,
}

struct Tap {
    filter: TapFilter,
    lines: mpsc::Sender<String>,
    lost: AtomicU64,
}

/// There is no room for another tap.
#[derive(Debug, thiserror::Error)]
#[error("the agent has {MAX_TAPS} taps already; end one of them first")]
pub struct TooManyTaps;

impl TapFilter {
    fn covers(&self, pod: &Name) -> bool {
        self.namespace.as_ref().is_none_or(|only| only == pod.namespace())
            && self.pod.as_ref().is_none_or(|only| only == pod)
    }
}

impl Taps {
    /// Adds a tap, which lasts until the receiver of its lines is dropped.
    pub fn add(&self, filter: TapFilter) -> Result<mpsc::Receiver<String>, TooManyTaps> {
        let _editing = lock(&self.editing);
        let mut open = self.still_read();
        if open.len() >= MAX_TAPS {
            return Err(TooManyTaps);
        }
        let (lines, receiver) = mpsc::channel(BACKLOG);
        open.push(Arc::new(Tap { filter, lines, lost: AtomicU64::new(0) }));
        self.open.store(Arc::new(open));
        Ok(receiver)
    }

    /// Whether any tap covers the pod.
    pub fn is_tapped(&self, pod: &Name) -> bool {
        self.open.load().iter().any(|tap| tap.filter.covers(pod) && !tap.lines.is_closed())
    }

    /// Gives an event to the taps that cover its pod. The event is made only if one does.
    pub(crate) fn publish(&self, pod: &Name, event: impl FnOnce() -> Event) {
        let line = LazyCell::new(|| json_line(&event()));
        for tap in self.open.load().iter().filter(|tap| tap.filter.covers(pod)) {
            if tap.lines.try_send(line.clone()).is_err() {
                tap.lost.fetch_add(1, Relaxed);
            }
        }
    }

    /// Tells each tap how many of `pods` it covers and what it has lost, and forgets the taps that ended.
    pub fn heartbeat<'a>(&self, pods: impl Iterator<Item = &'a Name> + Clone) {
        let _editing = lock(&self.editing);
        let open = self.still_read();
        for tap in &open {
            let pods = pods.clone().filter(|pod| tap.filter.covers(pod)).count();
            let lost = tap.lost.load(Relaxed);
            if tap.lines.try_send(json_line(&Event::Pulse { pods, lost })).is_ok() {
                tap.lost.fetch_sub(lost, Relaxed);
            }
        }
        self.open.store(Arc::new(open));
    }

    /// Ends every tap, so that its command finds this agent's successor.
    pub fn close_all(&self) {
        let _editing = lock(&self.editing);
        self.open.store(Arc::default());
    }

    fn still_read(&self) -> Vec<Arc<Tap>> {
        self.open.load().iter().filter(|tap| !tap.lines.is_closed()).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tap_that_is_not_read_loses_events_and_is_told_how_many() {
        let (taps, pod) = (Taps::default(), Name::from("shop/a"));
        let mut lines = taps.add(TapFilter::default()).unwrap();
        (0..BACKLOG + 5).for_each(|_| taps.publish(&pod, || Event::Unknown));
        assert_eq!(std::iter::from_fn(|| lines.try_recv().ok()).count(), BACKLOG);
        taps.heartbeat([&pod].into_iter());
        assert_eq!(lines.try_recv().unwrap(), "{\"event\":\"pulse\",\"pods\":1,\"lost\":5}\n");
        let others: Vec<_> = (0..20).filter_map(|_| taps.add(TapFilter::default()).ok()).collect();
        assert_eq!(others.len(), MAX_TAPS - 1);
        drop((lines, others));
        assert!(!taps.is_tapped(&pod));
    }
}
