//! The top layer: decides after each failed attempt whether there is another.
//!
//! It also records the failed attempt, because whether that counts against the endpoint can depend on
//! whether it is retried.

use std::future::{Ready, ready};

use super::{
    policy,
    policy::{Cause, Facts, Retry},
    request::{Blame, Failure, Message, Request, Response},
};
use crate::{
    balance::{endpoint::EndpointId, in_flight::InFlight, outcome::Outcome},
    clock::now,
    net::error::ConnectError,
    outbound::{connection::Connection, picker::endpoints_left},
    quota::Limit,
};

/// Joins the pure [`policy`] and the pod's retry budget to tower's retry layer.
#[derive(Clone)]
pub(crate) struct RetryPolicy;

impl<'a, M: Message> tower::retry::Policy<&'a Request<'a, M>, Response<M>, Failure<M>>
    for RetryPolicy
{
    type Future = Ready<()>;

    fn retry(
        &mut self,
        request: &mut &'a Request<'a, M>,
        result: &mut Result<Response<M>, Failure<M>>,
    ) -> Option<Ready<()>> {
        let failure = result.as_mut().err()?;
        let (cause, endpoint) = classify(failure)?;
        let retry = plan(request, cause, endpoint);
        if let Failure::Send { error, in_flight } = failure {
            record(in_flight, error.blame, retry.is_some());
        }
        tracing::debug!(
            ?cause,
            ?retry,
            endpoint = request.connection.endpoint.get().map(tracing::field::display),
            "an attempt failed"
        );
        // There is no back-off: the next attempt goes to a new connection or another endpoint.
        retry.map(|_| ready(()))
    }

    fn clone_request(&mut self, request: &&'a Request<'a, M>) -> Option<&'a Request<'a, M>> {
        Some(request)
    }
}

/// The cause of a failure, and the endpoint that it was on. None if no endpoint was left to try.
fn classify<M: Message>(failure: &Failure<M>) -> Option<(Cause, EndpointId)> {
    Some(match failure {
        // Another endpoint would need a socket too.
        Failure::Connect { error: ConnectError::Local(_) | ConnectError::Overflow, endpoint } => {
            (Cause::Other, (*endpoint)?)
        }
        Failure::Connect { endpoint, .. } => (Cause::Unreachable, (*endpoint)?),
        Failure::Send { error, in_flight } => (error.cause, in_flight.endpoint.id),
    })
}

/// Adds a failure to the request's history, and pays for the retry if there is to be one.
fn plan<M: Message>(request: &Request<'_, M>, cause: Cause, endpoint: EndpointId) -> Option<Retry> {
    let Connection { pod, balancer, .. } = request.connection;
    let mut history = request.history.borrow_mut();
    if cause == Cause::Unreachable {
        history.unreachable.push(endpoint);
    }
    let facts = Facts {
        is_idempotent: request.message.is_idempotent(),
        can_replay: request.message.can_replay(),
        has_resends_left: history.resends < M::MAX_RESENDS,
        has_endpoints_left: endpoints_left(balancer, &history.unreachable) > 0
            || request.last_resort(&history).is_some(),
    };
    let retry = policy::decide(cause, facts)?;
    let is_affordable = pod.budgets.withdraw(balancer.address, now());
    if !is_affordable {
        pod.workload.quota.refused(Limit::Retries);
        return None;
    }
    balancer.stats().retried();
    history.may_have_been_processed |= cause.may_have_been_processed();
    if retry != Retry::Reconnect {
        history.resends += 1;
    }
    if retry == Retry::ResendElsewhere {
        history.reset_by.push(endpoint);
    }
    Some(retry)
}

/// Gives the balancer and the metrics the outcome of an attempt that got no response, if it has one.
fn record(in_flight: &mut InFlight, blame: Blame, is_retried: bool) {
    match blame {
        Blame::Nobody => in_flight.cancel_timer(),
        Blame::EndpointUnlessRetried if is_retried => in_flight.cancel_timer(),
        Blame::Endpoint | Blame::EndpointUnlessRetried => in_flight.record_request(true),
        Blame::Refusal => {
            in_flight.cancel_timer();
            in_flight.record(Outcome::Refused);
        }
        // The timer is left running, so that dropping `in_flight` records how long it waited.
        Blame::Abandoned => {}
    }
}
