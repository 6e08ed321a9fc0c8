//! One endpoint of one Service port, and what has been learnt about it.
//!
//! All workers and pods share it. The arithmetic is in [`super::ewma`]; this module adds the lock and
//! the counters.

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use rhumb_destination_core::Backend;

use super::{
    activity::{Activity, Counters, Hung},
    ewma,
    ewma::PeakEwma,
    keep_alive::KeepAlive,
    outcome::Outcome,
};
use crate::{
    clock::{Time, now},
    sync::lock,
};

/// Never used again, even for the same address, so that pools can key on it.
pub type EndpointId = u64;

/// One backend of one Service port.
pub struct Endpoint {
    /// Tells it from every other endpoint, past or present.
    pub id: EndpointId,
    /// Where it is.
    pub backend: Backend,
    retired: AtomicBool,
    state: Mutex<EndpointState>,
    keep_alive: Mutex<KeepAlive>,
    /// For a pod that is called by its own address, every connection to it shares this.
    activity: Arc<Mutex<Activity>>,
}

struct EndpointState {
    estimate: PeakEwma,
    /// The calls that a draining agent or the kernel path has open to it.
    in_flight_elsewhere: u32,
}

/// An endpoint at one moment.
pub struct EndpointSnapshot {
    /// Its running totals.
    pub counters: Counters,
    /// The calls that have not ended.
    pub in_flight: u32,
    /// Its estimated latency in seconds, raised for load and failures. None until it has one.
    pub cost: Option<f32>,
    /// Whether it is left out for failing.
    pub is_ejected: bool,
    /// None unless it has stopped answering.
    pub hung: Option<Hung>,
}

impl Endpoint {
    pub(crate) fn new(backend: Backend, estimate: PeakEwma) -> Arc<Self> {
        Self::counted_in(Arc::default(), backend, estimate)
    }

    pub(crate) fn counted_in(
        activity: Arc<Mutex<Activity>>,
        backend: Backend,
        estimate: PeakEwma,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: next_id(),
            backend,
            retired: AtomicBool::new(false),
            state: EndpointState { estimate, in_flight_elsewhere: 0 }.into(),
            keep_alive: Mutex::default(),
            activity,
        })
    }

    pub(crate) fn is_ejected(&self) -> bool {
        lock(&self.state).estimate.is_ejected(now())
    }

    /// Whether a call is waiting for it, and it has answered none since `time`.
    pub(crate) fn is_stalled_since(&self, time: Time) -> bool {
        lock(&self.state).estimate.is_stalled_since(time)
    }

    /// Its counters and its estimate, as they are now.
    pub fn snapshot(&self) -> EndpointSnapshot {
        let (EndpointState { estimate, in_flight_elsewhere }, now) = (&*lock(&self.state), now());
        let activity = self.activity();
        let (cost, is_ejected) = (estimate.cost(now), estimate.is_ejected(now));
        EndpointSnapshot {
            counters: activity.counters,
            hung: activity.hung(now),
            in_flight: estimate.pending + estimate.idle + in_flight_elsewhere,
            cost,
            is_ejected,
        }
    }

    /// Each count, under a name that is the same in every release.
    pub(crate) fn named(&self) -> [(&'static str, i64); 5] {
        let EndpointSnapshot { counters, in_flight, .. } = self.snapshot();
        [
            ("calls", counters.calls as i64),
            ("failures", counters.failures as i64),
            ("timed", counters.timed as i64),
            ("microseconds", (counters.seconds_waited * 1e6) as i64),
            ("in_flight", in_flight.into()),
        ]
    }

    /// Adds a draining agent's calls to one of the [named](Self::named) counts.
    pub(crate) fn add(&self, name: &str, by: i64) {
        match name {
            "calls" => self.activity().counters.calls += by.unsigned_abs(),
            "failures" => self.activity().counters.failures += by.unsigned_abs(),
            "timed" => self.activity().counters.timed += by.unsigned_abs(),
            "microseconds" => self.activity().counters.seconds_waited += by as f64 / 1e6,
            "in_flight" => self.add_in_flight_elsewhere(by as i32),
            _ => {}
        }
    }

    /// Counts calls that a draining agent or the kernel path has opened to it, or has closed.
    pub(crate) fn add_in_flight_elsewhere(&self, by: i32) {
        let count = &mut lock(&self.state).in_flight_elsewhere;
        *count = count.saturating_add_signed(by);
    }

    /// Counts a call that has ended.
    pub(crate) fn count(&self, outcome: Outcome) {
        let counters = &mut self.activity().counters;
        counters.calls += 1;
        counters.failures += u64::from(outcome.is_failure());
    }

    /// How it has treated idle HTTP/1 connections.
    pub(crate) fn keep_alive(&self) -> MutexGuard<'_, KeepAlive> {
        lock(&self.keep_alive)
    }

    /// Changes what has been learnt about it.
    pub(crate) fn learn<T>(&self, change: impl FnOnce(&mut PeakEwma) -> T) -> T {
        change(&mut lock(&self.state).estimate)
    }

    pub(crate) fn activity(&self) -> MutexGuard<'_, Activity> {
        lock(&self.activity)
    }

    pub(crate) fn set_retired(&self, is_retired: bool) {
        self.retired.store(is_retired, Relaxed);
    }

    /// Whether its Service no longer has it.
    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }
}

pub(super) fn next_id() -> EndpointId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Picks one of `endpoints` by their estimates.
pub(crate) fn choose(endpoints: &[Arc<Endpoint>], now: Time) -> Option<Arc<Endpoint>> {
    let estimate = |i: usize| lock(&endpoints[i].state).estimate;
    let mut rng = fastrand::Rng::new();
    (!endpoints.is_empty())
        .then(|| endpoints[ewma::choose(endpoints.len(), estimate, now, &mut rng)].clone())
}

/// How often [`choose`] would pick each of `endpoints`.
pub(crate) fn shares(endpoints: &[Arc<Endpoint>], now: Time) -> Vec<f32> {
    ewma::shares(&Vec::from_iter(endpoints.iter().map(|each| lock(&each.state).estimate)), now)
}
