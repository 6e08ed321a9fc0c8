//! A call that an endpoint is working on, and the timer that measures its latency.
//!
//! The outbound stack makes an [`InFlight`] when it picks an endpoint. The call's outcome reaches the
//! balancer and the metrics through it.

use std::sync::Arc;

use super::{endpoint::Endpoint, outcome::Outcome, service::ServiceBalancer};
use crate::clock::{Seconds, Time, now};

/// A request or TCP connection. It counts as load on its endpoint until it is dropped.
///
/// If it is dropped while its timer runs, the client has given up. The time so far is then taken as
/// a lower bound on the endpoint's latency.
pub(crate) struct InFlight {
    pub(crate) endpoint: Arc<Endpoint>,
    timer: Timer,
}

#[derive(Clone, Copy)]
enum Timer {
    Off,
    Running { since: Time },
    Stopped { latency: Seconds },
}

impl InFlight {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        endpoint.begin_call();
        Self { endpoint, timer: Timer::Off }
    }

    /// Starts the wait for a response. Connecting is left out: its delay may be the caller's alone.
    pub(crate) fn start_timer(&mut self) {
        self.timer = Timer::Running { since: now() };
    }

    /// Ends the wait, gives its length to the endpoint's estimate, and returns it. A later call
    /// returns the same length.
    pub(crate) fn stop_timer(&mut self) -> Seconds {
        match self.timer {
            Timer::Off => 0.0,
            Timer::Stopped { latency } => latency,
            Timer::Running { since } => {
                let now = now();
                let latency = now - since;
                self.endpoint.record_latency(now, latency);
                self.timer = Timer::Stopped { latency };
                latency
            }
        }
    }

    /// Ends the wait with nothing learnt.
    pub(crate) fn cancel_timer(&mut self) {
        self.timer = Timer::Off;
    }

    /// Records how an HTTP request ended, and stops the timer if that is still running.
    pub(crate) fn record_request(&mut self, balancer: &ServiceBalancer, failed: bool) {
        let latency = self.stop_timer();
        balancer.record(&self.endpoint, Outcome::Request { latency, failed });
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.endpoint.end_call(match self.timer {
            Timer::Running { since } => Some(since),
            Timer::Off | Timer::Stopped { .. } => None,
        });
    }
}
