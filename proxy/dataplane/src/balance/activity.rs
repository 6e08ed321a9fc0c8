//! What `rhumb top` shows of an endpoint: its running totals, and whether it has stopped answering.
//!
//! It has no clock, lock or socket. Nothing here affects which endpoint is chosen.

use crate::clock::{Seconds, Time};

/// An endpoint is hung once calls have waited this long with no answer to any.
const HUNG_AFTER: Seconds = 5.0;
/// That takes only this long if some of their clients have given up.
const HUNG_AFTER_IF_ABANDONED: Seconds = 1.0;
/// With no call waiting, it counts as hung for this long after the last client gave up. An ejected one gets few calls.
const HUNG_MEMORY: Seconds = 30.0;

/// One endpoint's calls.
#[derive(Default)]
pub(crate) struct Activity {
    pub(crate) counters: Counters,
    /// The calls whose clients are waiting for the first of an answer.
    waiting: u32,
    /// Since its last answer: when a client began to wait, how many have given up, and when the last did.
    silent_since: Time,
    abandoned: u32,
    abandoned_at: Time,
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

/// An endpoint that takes calls and answers none.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hung {
    /// For how long.
    pub seconds: f64,
    /// How many calls are waiting now.
    pub waiting: u32,
    /// How many clients have given up meanwhile.
    pub abandoned: u32,
}

impl Activity {
    pub(crate) fn wait_began(&mut self, now: Time) {
        if self.waiting == 0 && !self.remembers_abandoned(now) {
            (self.silent_since, self.abandoned) = (now, 0);
        }
        self.waiting += 1;
    }

    pub(crate) fn wait_ended(&mut self) {
        self.waiting = self.waiting.saturating_sub(1);
    }

    /// Counts how long a call waited for the first of its answer.
    pub(crate) fn answered(&mut self, latency: Seconds, now: Time) {
        self.counters.timed += 1;
        self.counters.seconds_waited += latency;
        (self.silent_since, self.abandoned) = (now, 0);
    }

    pub(crate) fn abandoned(&mut self, now: Time) {
        (self.abandoned, self.abandoned_at) = (self.abandoned.saturating_add(1), now);
    }

    pub(crate) fn hung(&self, now: Time) -> Option<Hung> {
        let until = match self.waiting {
            0 => self.remembers_abandoned(now).then_some(self.abandoned_at)?,
            _ => now,
        };
        let limit = if self.abandoned > 0 { HUNG_AFTER_IF_ABANDONED } else { HUNG_AFTER };
        let Self { waiting, abandoned, silent_since, .. } = *self;
        (until - silent_since >= limit).then_some(Hung {
            seconds: now - silent_since,
            waiting,
            abandoned,
        })
    }

    fn remembers_abandoned(&self, now: Time) -> bool {
        self.abandoned > 0 && now - self.abandoned_at < HUNG_MEMORY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_hung_from_when_calls_go_unanswered_until_it_answers_one() {
        let mut endpoint = Activity::default();
        endpoint.wait_began(100.0);
        assert_eq!(endpoint.hung(104.0), None);
        assert_eq!(endpoint.hung(106.0), Some(Hung { seconds: 6.0, waiting: 1, abandoned: 0 }));
        endpoint.answered(7.0, 107.0);
        endpoint.wait_ended();
        assert_eq!(endpoint.hung(200.0), None);

        // One impatient client says nothing, and a run of them does.
        for (start, is_hung) in [(200.0, false), (300.0, false), (300.5, false), (301.0, true)] {
            endpoint.wait_began(start);
            endpoint.abandoned(start + 0.25);
            endpoint.wait_ended();
            assert_eq!(endpoint.hung(start + 0.25).is_some(), is_hung, "{start}");
        }
        assert_eq!(endpoint.hung(310.0), Some(Hung { seconds: 10.0, waiting: 0, abandoned: 3 }));
        assert_eq!(endpoint.hung(340.0), None);
    }
}
