//! The open `rhumb tap` commands. One that is not read fast enough loses events, and holds nobody up.
//!
//! [`super::observer`] publishes each pod's flows here, and [`crate::telemetry::requests`] its requests. The admin
//! server streams them out.

use std::{
    cell::LazyCell,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use rhumb_destination_core::Name;
use rhumb_traffic::{RequestEvent, RequestFilter, RequestLine, Resource, Response};
use tokio::sync::mpsc;

use super::events::{Event, json_line};
use crate::{
    clock::Seconds,
    cluster::ClusterState,
    sync::{Subscriber, lock},
};

/// The most taps of each kind.
const MAX_TAPS: usize = 8;
/// How many events wait for a tap's reader. Later ones are counted as lost.
const BACKLOG: usize = 1024;

/// The node's taps.
pub struct Taps {
    /// Those of flows and lookups.
    pub flows: TapList<TapFilter>,
    /// Those of HTTP requests.
    pub requests: TapList<RequestFilter>,
    cluster: Subscriber<ClusterState>,
}

/// The taps of one kind, each with a filter.
#[derive(Default)]
pub struct TapList<F> {
    open: ArcSwap<Vec<Arc<Tap<F>>>>,
    has_any: AtomicBool,
    /// Held while the list is replaced. Workers only read the list, and never take this.
    editing: Mutex<()>,
}

/// The pods whose flows a tap covers.
#[derive(Default)]
pub struct TapFilter {
    /// Only the pods of this namespace.
    pub namespace: Option<String>,
    /// Only this pod, or this workload's.
    pub from: Option<Resource>,
}

struct Tap<F> {
    filter: F,
    lines: mpsc::Sender<String>,
    lost: AtomicU64,
}

/// There is no room for another tap.
#[derive(Debug, thiserror::Error)]
#[error("the agent has {MAX_TAPS} taps already; end one of them first")]
pub struct TooManyTaps;

impl Taps {
    /// With none open. `cluster` says which workload a pod is of.
    pub fn new(cluster: Subscriber<ClusterState>) -> Self {
        Self { flows: TapList::default(), requests: TapList::default(), cluster }
    }

    /// Whether any tap covers the pod's flows.
    pub fn is_tapped(&self, pod: &Name) -> bool {
        self.flows
            .open
            .load()
            .iter()
            .any(|tap| self.covers(&tap.filter, pod) && !tap.lines.is_closed())
    }

    /// Gives an event to the taps that cover its pod. The event is made only if one does.
    pub(crate) fn publish(&self, pod: &Name, event: impl FnOnce() -> Event) {
        let line = LazyCell::new(|| json_line(&event()));
        for tap in self.flows.open.load().iter().filter(|tap| self.covers(&tap.filter, pod)) {
            tap.send(|| line.clone());
        }
    }

    /// The headers that the taps of a pod's requests show. None if it has no such tap.
    pub(crate) fn shown_headers(&self, pod: &Name) -> Option<Vec<String>> {
        let open = self.requests.open.load();
        let taps = open.iter().filter(|tap| self.is_caller(tap.filter.calls.from.as_ref(), pod));
        taps.map(|tap| tap.filter.shown_headers.clone()).reduce(|all, more| [all, more].concat())
    }

    /// Whether any tap could want a request that ended so.
    pub(crate) fn wants_result(&self, response: Response, latency: Seconds) -> bool {
        self.requests.open.load().iter().any(|tap| tap.filter.selects_result(response, latency))
    }

    pub(crate) fn publish_request(&self, event: &RequestEvent) {
        for tap in self.requests.open.load().iter() {
            if let Some(shown) = tap.filter.show(event) {
                tap.send(|| json_line(&RequestLine::Request(shown)));
            }
        }
    }

    /// Tells each tap how many of `pods` it covers and what it has lost, and forgets the taps that ended.
    pub fn heartbeat<'a>(&self, pods: impl Iterator<Item = &'a Name> + Clone) {
        self.flows.heartbeat(|filter, lost| {
            let pods = pods.clone().filter(|pod| self.covers(filter, pod)).count();
            json_line(&Event::Pulse { pods, lost })
        });
        self.requests.heartbeat(|filter, lost| {
            let pods =
                pods.clone().filter(|pod| self.is_caller(filter.calls.from.as_ref(), pod)).count();
            json_line(&RequestLine::Pulse { pods, lost })
        });
    }

    /// Ends every tap, so that its command finds this agent's successor.
    pub fn close_all(&self) {
        self.flows.edit(Vec::clear);
        self.requests.edit(Vec::clear);
    }

    fn covers(&self, filter: &TapFilter, pod: &Name) -> bool {
        filter.namespace.as_ref().is_none_or(|only| only == pod.namespace())
            && self.is_caller(filter.from.as_ref(), pod)
    }

    fn is_caller(&self, from: Option<&Resource>, name: &Name) -> bool {
        from.is_none_or(|from| match self.cluster.load().snapshot.pod(name) {
            Some(pod) => from.has_pod(pod),
            None => from.selects("", name.as_str(), ""),
        })
    }
}

impl<F> TapList<F> {
    /// Adds a tap, which lasts until the receiver of its lines is dropped.
    pub fn add(&self, filter: F) -> Result<mpsc::Receiver<String>, TooManyTaps> {
        self.edit(|open| {
            if open.len() >= MAX_TAPS {
                return Err(TooManyTaps);
            }
            let (lines, receiver) = mpsc::channel(BACKLOG);
            open.push(Arc::new(Tap { filter, lines, lost: AtomicU64::new(0) }));
            Ok(receiver)
        })
    }

    pub(crate) fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    fn heartbeat(&self, line: impl Fn(&F, u64) -> String) {
        self.edit(|open| {
            for tap in open {
                let lost = tap.lost.load(Relaxed);
                if tap.lines.try_send(line(&tap.filter, lost)).is_ok() {
                    tap.lost.fetch_sub(lost, Relaxed);
                }
            }
        });
    }

    /// Changes the list of the taps that are still read.
    fn edit<T>(&self, change: impl FnOnce(&mut Vec<Arc<Tap<F>>>) -> T) -> T {
        let _editing = lock(&self.editing);
        let mut open =
            Vec::from_iter(self.open.load().iter().filter(|tap| !tap.lines.is_closed()).cloned());
        let result = change(&mut open);
        self.has_any.store(!open.is_empty(), Relaxed);
        self.open.store(Arc::new(open));
        result
    }
}

impl<F> Tap<F> {
    /// The line is made only if there is room for it.
    fn send(&self, line: impl FnOnce() -> String) {
        match self.lines.try_reserve() {
            Ok(room) => room.send(line()),
            Err(_) => drop(self.lost.fetch_add(1, Relaxed)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::Publisher;

    #[test]
    fn a_tap_that_is_not_read_loses_events_and_is_told_how_many() {
        let (taps, pod) = (Taps::new(Publisher::default().subscribe()), Name::from("shop/a"));
        let mut lines = taps.flows.add(TapFilter::default()).unwrap();
        (0..BACKLOG + 5).for_each(|_| taps.publish(&pod, || Event::Unknown));
        assert_eq!(std::iter::from_fn(|| lines.try_recv().ok()).count(), BACKLOG);
        taps.heartbeat([&pod].into_iter());
        assert_eq!(lines.try_recv().unwrap(), "{\"event\":\"pulse\",\"pods\":1,\"lost\":5}\n");
        let others: Vec<_> =
            (0..20).filter_map(|_| taps.flows.add(TapFilter::default()).ok()).collect();
        assert_eq!(others.len(), MAX_TAPS - 1);
        drop((lines, others));
        assert!(!taps.is_tapped(&pod));
    }
}
