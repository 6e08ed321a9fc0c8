//! One endpoint of one Service port, and what has been learnt about it.
//!
//! All workers and pods share it. The arithmetic is in [`super::ewma`]; this module adds the lock and
//! the counters.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use rhumb_destination_core::Backend;

use super::{ewma, ewma::PeakEwma, outcome::Outcome};
use crate::{
    clock::{Seconds, Time, now},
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
}

/// Under one lock, so that counting a call costs no more than learning from it.
struct EndpointState {
    estimate: PeakEwma,
    counters: Counters,
}

/// An endpoint's running totals.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    /// Requests, TCP connections and failed connects.
    pub calls: u64,
    /// How many of the calls failed.
    pub failures: u64,
    /// How many of the calls were timed.
    pub timed: u64,
    /// The sum of those times.
    pub seconds_waited: f64,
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
}

impl Endpoint {
    pub(crate) fn new(backend: Backend, estimate: PeakEwma) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Relaxed);
        let state = EndpointState { estimate, counters: Counters::default() }.into();
        Arc::new(Self { id, backend, retired: AtomicBool::new(false), state })
    }

    pub(crate) fn is_ejected(&self) -> bool {
        lock(&self.state).estimate.is_ejected(now())
    }

    /// Its counters and its estimate, as they are now.
    pub fn snapshot(&self) -> EndpointSnapshot {
        let (EndpointState { estimate, counters }, now) = (&*lock(&self.state), now());
        let (cost, is_ejected) = (estimate.cost(now), estimate.is_ejected(now));
        EndpointSnapshot { counters: *counters, in_flight: estimate.pending, cost, is_ejected }
    }

    /// Learns from a call that has ended.
    pub(crate) fn record(&self, outcome: Outcome) {
        let mut state = lock(&self.state);
        // A failed connect is only counted. Its cause may be the calling pod's alone, such as a
        // NetworkPolicy, and this estimate is shared by every pod of the node.
        if outcome != Outcome::Unreachable {
            state.estimate.observe_outcome(now(), outcome.is_failure());
        }
        state.counters.calls += 1;
        state.counters.failures += u64::from(outcome.is_failure());
    }

    /// Learns how long a call waited for the first of its response.
    pub(crate) fn record_latency(&self, now: Time, latency: Seconds) {
        let mut state = lock(&self.state);
        state.estimate.observe_latency(now, latency as f32);
        state.counters.timed += 1;
        state.counters.seconds_waited += latency;
    }

    /// Counts a call as load.
    pub(crate) fn begin_call(&self) {
        lock(&self.state).estimate.pending += 1;
    }

    /// Stops counting a call as load. `waiting_since` is set if it was given up while it waited.
    pub(crate) fn end_call(&self, waiting_since: Option<Time>) {
        let estimate = &mut lock(&self.state).estimate;
        estimate.pending -= 1;
        // Otherwise an endpoint that makes its callers time out would never look slow.
        if let Some(since) = waiting_since {
            let now = now();
            estimate.observe_lower_bound(now, (now - since) as f32);
        }
    }

    pub(crate) fn set_retired(&self, is_retired: bool) {
        self.retired.store(is_retired, Relaxed);
    }

    /// Whether its Service no longer has it.
    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }
}

/// Picks one of `endpoints` by their estimates.
pub(crate) fn choose(endpoints: &[Arc<Endpoint>], now: Time) -> Option<Arc<Endpoint>> {
    let estimate = |i: usize| lock(&endpoints[i].state).estimate;
    let mut rng = fastrand::Rng::new();
    (!endpoints.is_empty())
        .then(|| endpoints[ewma::choose(endpoints.len(), estimate, now, &mut rng)].clone())
}
