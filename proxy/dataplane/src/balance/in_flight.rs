//! A call that an endpoint is working on, and the timer that measures how long its client waits.
//!
//! The outbound stack makes an [`InFlight`] when it picks an endpoint. The call's outcome reaches the
//! balancer and the metrics through it.

use std::sync::Arc;

use super::{
    baseline::TrafficClass, endpoint::Endpoint, outcome::Outcome, service::ServiceBalancer,
};
use crate::clock::{Seconds, Time, now};

/// A client that leaves sooner than this after its last bytes was not waiting for an answer. Or it has
/// only closed its own direction, and goes on waiting.
pub(crate) const MIN_ABANDONED_WAIT: Seconds = 0.005;
/// An abandoned call counts against its endpoint if it had waited this share of the usual latency.
const OVERDUE_SHARE: f32 = 0.8;

/// A request or TCP connection. It counts as load on its endpoint until it is dropped.
///
/// If it is dropped while its timer runs, the client has given up.
pub(crate) struct InFlight {
    pub(crate) endpoint: Arc<Endpoint>,
    balancer: Arc<ServiceBalancer>,
    class: TrafficClass,
    kind: CallKind,
    timer: Timer,
    is_idle: bool,
    /// Whether its client was waiting, and has given up.
    is_abandoned: bool,
    /// Whether the endpoint's activity counts it as waiting.
    is_waited_for: bool,
    outcome: Recorded,
}

/// How much of a call's outcome has been recorded.
#[derive(Clone, Copy, PartialEq)]
enum Recorded {
    Nothing,
    /// The metrics have a successful head. The balancer waits to see whether a body follows.
    Head,
    All,
}

/// Which metrics a call is counted in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallKind {
    Request,
    Connection,
}

#[derive(Clone, Copy)]
enum Timer {
    Off,
    /// The client sent its first bytes at `started`, and its latest at `last_sent`.
    Running {
        started: Time,
        last_sent: Time,
    },
    Stopped {
        latency: Seconds,
        at: Time,
    },
}

impl InFlight {
    pub(crate) fn new(balancer: Arc<ServiceBalancer>, endpoint: Arc<Endpoint>) -> Self {
        endpoint.learn(|estimate| estimate.pending += 1);
        Self {
            endpoint,
            balancer,
            class: TrafficClass::default(),
            kind: CallKind::Connection,
            timer: Timer::Off,
            is_idle: false,
            is_abandoned: false,
            is_waited_for: false,
            outcome: Recorded::Nothing,
        }
    }

    pub(crate) fn balancer(&self) -> &ServiceBalancer {
        &self.balancer
    }

    /// Says what the call has turned out to be.
    pub(crate) fn classify(&mut self, kind: CallKind, class: TrafficClass) {
        (self.kind, self.class) = (kind, class);
    }

    /// Notes that the client has sent bytes, which starts its wait for a response.
    ///
    /// The endpoint is judged on the time since the latest of them, since a slow upload is not its fault.
    /// Connecting is left out too: that delay may be the caller's alone.
    pub(crate) fn client_sent(&mut self) {
        let now = now();
        match &mut self.timer {
            Timer::Off => self.set_timer(Timer::Running { started: now, last_sent: now }),
            Timer::Running { last_sent, .. } => *last_sent = now,
            Timer::Stopped { .. } => return,
        }
        self.set_idle(false);
    }

    /// Notes that the client has ended its stream. If it had been waiting, it has given up.
    pub(crate) fn client_ended(&mut self) {
        if self.waited().is_some_and(|waited| waited >= MIN_ABANDONED_WAIT) {
            self.abandon();
        }
    }

    /// Notes that the client has left with no greeting, though this Service's servers give one. Its wait ran
    /// from the connect, whatever it sent meanwhile.
    pub(crate) fn abandon_greeting(&mut self, connected_at: Time) {
        self.set_timer(Timer::Running { started: connected_at, last_sent: connected_at });
        self.abandon();
    }

    /// Records a successful head. It speaks for the endpoint once [`Self::body_began`], or the call is dropped.
    pub(crate) fn record_head(&mut self) {
        let latency = self.stop_timer();
        if self.outcome == Recorded::Nothing {
            self.outcome = Recorded::Head;
            self.balancer.count(&self.endpoint, Outcome::Request { latency, failed: false });
        }
    }

    /// Notes that more than the head has come.
    pub(crate) fn body_began(&mut self) {
        if self.outcome == Recorded::Head {
            self.outcome = Recorded::All;
            self.balancer.judge(&self.endpoint, self.class, false);
        }
    }

    /// Notes that the client has left after the head, with nothing of the body.
    ///
    /// A watch with no news ends like this too, after any time. So the time is not held against the endpoint.
    pub(crate) fn abandon_body(&mut self) {
        let Timer::Stopped { latency, at } = self.timer else { return };
        let waited = now() - at;
        let outcome = match self.outcome {
            _ if waited < MIN_ABANDONED_WAIT => return,
            Recorded::Nothing => Outcome::AbandonedRequest { latency: latency + waited },
            // It has been counted as a request already.
            Recorded::Head => Outcome::AbandonedConnection,
            Recorded::All => return,
        };
        (self.outcome, self.is_abandoned) = (Recorded::All, true);
        self.balancer.count(&self.endpoint, outcome);
        self.balancer.judge(&self.endpoint, self.class, true);
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    /// How long the client has been waiting since its latest bytes. None if it is not waiting.
    pub(crate) fn waited(&self) -> Option<Seconds> {
        match self.timer {
            Timer::Running { last_sent, .. } => Some(now() - last_sent),
            Timer::Off | Timer::Stopped { .. } => None,
        }
    }

    /// Ends the wait, gives its length to the endpoint's estimate, and returns the time since the
    /// client's first bytes. A later call returns the same time.
    pub(crate) fn stop_timer(&mut self) -> Seconds {
        match self.timer {
            Timer::Off => 0.0,
            Timer::Stopped { latency, .. } => latency,
            Timer::Running { started, last_sent } => {
                let now = now();
                self.record_latency(now - last_sent);
                self.set_timer(Timer::Stopped { latency: now - started, at: now });
                now - started
            }
        }
    }

    /// Learns that the endpoint took this long to answer.
    pub(crate) fn record_latency(&self, latency: Seconds) {
        let scaled = self.balancer.baseline().observe_latency(self.class, latency as f32);
        self.endpoint.learn(|estimate| estimate.observe_latency(now(), scaled));
        self.endpoint.activity().answered(latency, now());
    }

    /// Ends the wait for a step that is no call in itself, such as a handshake. It is not counted, and only
    /// gives the endpoints that fail at that step something to be compared with.
    pub(crate) fn pass(&mut self) {
        self.balancer.baseline().observe_outcome(self.class, self.endpoint.id, false);
        self.cancel_timer();
    }

    /// Ends the wait with nothing learnt.
    pub(crate) fn cancel_timer(&mut self) {
        self.set_timer(Timer::Off);
    }

    /// Says whether it is only an open connection, on which nobody waits for the endpoint.
    pub(crate) fn set_idle(&mut self, is_idle: bool) {
        if self.is_idle == is_idle {
            return;
        }
        self.is_idle = is_idle;
        self.endpoint.learn(|estimate| {
            let (from, to) = match is_idle {
                true => (&mut estimate.pending, &mut estimate.idle),
                false => (&mut estimate.idle, &mut estimate.pending),
            };
            *from -= 1;
            *to += 1;
        });
    }

    /// Records how an HTTP request ended, and stops the timer if that is still running.
    pub(crate) fn record_request(&mut self, failed: bool) {
        let latency = self.stop_timer();
        self.record(Outcome::Request { latency, failed });
    }

    /// Gives the call's outcome to the balancer and the metrics. Only its first outcome counts.
    pub(crate) fn record(&mut self, outcome: Outcome) {
        if self.outcome == Recorded::Nothing {
            self.outcome = Recorded::All;
            self.balancer.count(&self.endpoint, outcome);
            self.balancer.judge(&self.endpoint, self.class, outcome.is_failure());
        }
    }

    fn set_timer(&mut self, timer: Timer) {
        self.timer = timer;
        self.set_waited_for(matches!(timer, Timer::Running { .. }));
    }

    fn set_waited_for(&mut self, is_waited_for: bool) {
        match (std::mem::replace(&mut self.is_waited_for, is_waited_for), is_waited_for) {
            (false, true) => self.endpoint.activity().wait_began(now()),
            (true, false) => self.endpoint.activity().wait_ended(),
            _ => {}
        }
    }

    /// Records that the client has stopped waiting, if it was waiting.
    fn abandon(&mut self) {
        let Timer::Running { started, last_sent } = self.timer else { return };
        if self.outcome != Recorded::Nothing {
            return;
        }
        self.outcome = Recorded::All;
        let now = now();
        let waited = now - last_sent;
        let was_waiting = waited >= MIN_ABANDONED_WAIT;
        // The client may only have closed its own direction, so the timer runs on. But nobody is known to wait.
        self.set_waited_for(false);
        self.is_abandoned = was_waiting;
        if was_waiting {
            self.endpoint.activity().abandoned(now);
        }
        let outcome = match self.kind {
            CallKind::Request => Outcome::AbandonedRequest { latency: now - started },
            CallKind::Connection if was_waiting => Outcome::AbandonedConnection,
            // Some protocols never answer.
            CallKind::Connection => return,
        };
        self.balancer.count(&self.endpoint, outcome);

        // Otherwise an endpoint that makes its callers time out would look neither slow nor failing.
        let typical = self.balancer.baseline().typical_latency(self.class);
        if was_waiting && waited as f32 >= typical * OVERDUE_SHARE {
            let scaled = self.balancer.baseline().observe_latency(self.class, waited as f32);
            self.endpoint.learn(|estimate| estimate.observe_lower_bound(now, scaled));
            self.balancer.judge(&self.endpoint, self.class, true);
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.abandon();
        self.set_waited_for(false);
        self.body_began();
        self.endpoint.learn(|estimate| {
            estimate.is_tried = true;
            match self.is_idle {
                true => estimate.idle -= 1,
                false => estimate.pending -= 1,
            }
        });
    }
}
