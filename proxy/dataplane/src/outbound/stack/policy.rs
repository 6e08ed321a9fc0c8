//! The retry policy: whether a failed attempt may be followed by another.
//!
//! The rule is that a retry must never make a server act twice on something that is not safe to repeat.
//! [`decide`] is a pure function. The retry budget is asked afterwards, by [`super::retry`].

/// Why an attempt failed, as far as that matters for a retry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cause {
    /// No connection could be made to the endpoint, so nothing was sent.
    Unreachable,
    /// The server is known to have done nothing: no byte reached it, or it sent GOAWAY or
    /// `REFUSED_STREAM`.
    Unprocessed,
    /// A connection that had been used before ended with no response. Most likely the server closed
    /// it as idle, but it may have acted on the request.
    ReusedConnectionLost,
    /// A new connection was reset with no response. Most likely it was still in the backlog of a
    /// listener that closed, but the server may have acted on the request.
    NewConnectionReset,
    /// Anything else: the server took the request and failed it, the client gave up, or the pod
    /// cannot make a socket.
    Other,
}

/// What is known of a request when one of its attempts has failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub(crate) is_idempotent: bool,
    /// Whether it can be sent from its beginning, and the client has seen nothing of a response.
    pub(crate) can_replay: bool,
    /// Whether it has not yet been sent again as often as its protocol allows.
    pub(crate) has_resends_left: bool,
    /// Whether an endpoint is left that it has not failed to connect to.
    pub(crate) has_endpoints_left: bool,
}

/// What to try next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Retry {
    /// Connect to another endpoint.
    Reconnect,
    /// Send the request again, to any endpoint.
    Resend,
    /// Send the request again, to another endpoint if there is one.
    ResendElsewhere,
}

/// None if the client is to be told of the failure.
pub(crate) fn decide(cause: Cause, facts: Facts) -> Option<Retry> {
    if !facts.can_replay {
        return None;
    }
    match cause {
        Cause::Unreachable if facts.has_endpoints_left => Some(Retry::Reconnect),
        _ if !facts.has_resends_left => None,
        Cause::Unprocessed => Some(Retry::Resend),
        Cause::ReusedConnectionLost if facts.is_idempotent => Some(Retry::Resend),
        Cause::NewConnectionReset if facts.is_idempotent => Some(Retry::ResendElsewhere),
        _ => None,
    }
}

impl Cause {
    /// Whether the server may have acted on the request.
    pub(crate) fn may_have_been_processed(self) -> bool {
        !matches!(self, Self::Unreachable | Self::Unprocessed)
    }
}

#[cfg(test)]
mod tests {
    use super::{Cause::*, *};

    const CAUSES: [Cause; 5] =
        [Unreachable, Unprocessed, ReusedConnectionLost, NewConnectionReset, Other];
    const GET: Facts = Facts {
        is_idempotent: true,
        can_replay: true,
        has_resends_left: true,
        has_endpoints_left: true,
    };

    fn decisions(facts: Facts) -> [Option<Retry>; 5] {
        CAUSES.map(|cause| decide(cause, facts))
    }

    #[test]
    fn an_idempotent_request_is_retried_unless_the_server_failed_it() {
        use Retry::*;
        assert_eq!(
            decisions(GET),
            [Some(Reconnect), Some(Resend), Some(Resend), Some(ResendElsewhere), None]
        );
    }

    #[test]
    fn any_other_request_is_retried_only_if_no_server_can_have_acted_on_it() {
        for cause in CAUSES {
            let retry = decide(cause, Facts { is_idempotent: false, ..GET });
            assert_eq!(retry.is_some(), matches!(cause, Unreachable | Unprocessed), "{cause:?}");
            assert_eq!(retry.is_some(), !cause.may_have_been_processed(), "{cause:?}");
        }
    }

    #[test]
    fn what_cannot_be_replayed_is_never_retried() {
        assert_eq!(decisions(Facts { can_replay: false, ..GET }), [None; 5]);
    }

    #[test]
    fn connects_and_resends_run_out_apart() {
        assert_eq!(
            decisions(Facts { has_resends_left: false, ..GET }),
            [Some(Retry::Reconnect), None, None, None, None]
        );
        let one_endpoint = decisions(Facts { has_endpoints_left: false, ..GET });
        assert_eq!(one_endpoint[0], None);
        assert_eq!(one_endpoint[1..], decisions(GET)[1..]);
    }
}
