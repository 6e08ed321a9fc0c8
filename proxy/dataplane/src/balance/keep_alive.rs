//! What an endpoint has shown of how it treats idle HTTP/1 connections.
//!
//! [`crate::http1::pool`] asks this before it risks a request that cannot be repeated on a pooled
//! connection. Nothing is assumed of a server: some close after every response, and do not say so.

use crate::clock::Seconds;

/// No connection is trusted after this long idle, whatever its server has shown.
const MAX_TRUSTED_IDLE: Seconds = 1.0;
/// How long after a response a server may still close because of that response. Until then, the
/// connection is trusted only for the client that the close would be meant for.
const SETTLE_TIME: Seconds = 0.05;

/// The evidence that an endpoint keeps connections open.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KeepAlive {
    /// The most requests that it has answered on one connection. Its limit on those is no lower than this.
    most_requests: u32,
    /// The longest that a connection has been idle and still open. Its idle timeout is longer than this.
    longest_idle: Seconds,
}

impl KeepAlive {
    /// Notes that a connection was still open after being idle for this long.
    pub(crate) fn seen_open(&mut self, idle: Seconds) {
        self.longest_idle = self.longest_idle.max(idle);
    }

    /// Notes that it has answered this many requests on one connection.
    pub(crate) fn seen_answered(&mut self, requests: u32) {
        self.most_requests = self.most_requests.max(requests);
    }

    /// Notes that a connection which was used again got no answer. All trust is lost.
    pub(crate) fn seen_lost(&mut self) {
        *self = Self::default();
    }

    /// Whether a server that silently closes after so many requests is no danger to the next one on a
    /// connection that has carried `requests`. Its client has made `client_requests`, and with no mesh would
    /// have had a connection that had carried as many.
    pub(crate) fn is_within_limit(
        self,
        requests: u32,
        client_requests: u32,
        idle: Seconds,
    ) -> bool {
        requests <= client_requests || requests < self.most_requests || idle >= SETTLE_TIME
    }

    /// Whether there is good reason to think that a connection which has been idle for this long will
    /// take a request. `is_own` says that its last response went to the same client.
    pub(crate) fn will_take_request(self, idle: Seconds, is_own: bool) -> bool {
        let is_settled = is_own || idle >= SETTLE_TIME;
        self.most_requests >= 2
            && is_settled
            && idle <= (self.longest_idle / 2.0).min(MAX_TRUSTED_IDLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trust_needs_a_second_answer_and_a_margin_and_is_lost_at_the_first_failure() {
        let mut evidence = KeepAlive::default();
        let trusted = |evidence: KeepAlive, is_own| {
            [0.001, 0.1, 0.3].map(|idle| evidence.will_take_request(idle, is_own))
        };
        evidence.seen_open(0.5);
        assert_eq!(trusted(evidence, true), [false; 3]);
        evidence.seen_answered(2);
        assert_eq!(trusted(evidence, true), [true, true, false]);
        assert_eq!(trusted(evidence, false), [false, true, false]);
        evidence.seen_lost();
        assert_eq!(trusted(evidence, true), [false; 3]);
    }
}
