//! The layer that decides after each attempt whether there is another.
//!
//! It also records a failed attempt, because whether that counts against the endpoint can depend on
//! whether it is retried.

use std::{
    future::{Ready, ready},
    pin::Pin,
};

use futures_util::future::Either;
use tokio::time::{Sleep, sleep};

use super::{
    deadline::TimeoutKind,
    policy,
    policy::{Cause, Facts, Retry},
    request::{Blame, Failure, Message, Request, Response},
};
use crate::{
    balance::{
        endpoint::EndpointId, in_flight::InFlight, outcome::Outcome, picker::endpoints_left,
    },
    net::error::ConnectError,
};

/// Joins the pure [`policy`] and the pod's retry budget to tower's retry layer.
#[derive(Clone)]
pub(crate) struct RetryPolicy;

impl<'a, M: Message> tower::retry::Policy<&'a Request<'a, M>, Response<M>, Failure<M>>
    for RetryPolicy
{
    type Future = Either<Ready<()>, Pin<Box<Sleep>>>;

    fn retry(
        &mut self,
        request: &mut &'a Request<'a, M>,
        result: &mut Result<Response<M>, Failure<M>>,
    ) -> Option<Self::Future> {
        let (cause, endpoint) = match result {
            Ok(response) => classify_response(request, response)?,
            Err(failure) => classify(failure)?,
        };
        let retry = plan(request, cause, endpoint);
        if let Err(Failure::Send { error, in_flight }) = result {
            record(in_flight, error.blame, retry.is_some());
        }
        tracing::debug!(
            ?cause,
            ?retry,
            endpoint = request.connection.endpoint.get().map(tracing::field::display),
            "an attempt failed"
        );
        if retry? != Retry::AfterBackoff {
            // There is no back-off: the next attempt goes to a new connection or another endpoint.
            return Some(Either::Left(ready(())));
        }
        // tower drops whatever is left here.
        let placeholder = Failure::Connect { error: ConnectError::NoEndpoints, endpoint: None };
        if let Ok(unwanted) = std::mem::replace(result, Err(placeholder)) {
            request.message.discard(unwanted.body, &unwanted.in_flight.endpoint);
        }
        let (least, retries) =
            (request.route_retry()?.backoff, request.history.borrow().route_retries);
        Some(Either::Right(Box::pin(sleep(policy::backoff(least, retries, fastrand::f64())))))
    }

    fn clone_request(&mut self, request: &&'a Request<'a, M>) -> Option<&'a Request<'a, M>> {
        Some(request)
    }
}

/// None unless the request's route lists the response's status.
fn classify_response<M: Message>(
    request: &Request<'_, M>,
    response: &Response<M>,
) -> Option<(Cause, EndpointId)> {
    let (retry, status) = (request.route_retry()?, M::status(&response.body)?);
    let is_listed = retry.statuses.iter().any(|range| range.contains(&status.http))
        || status.grpc.is_some_and(|code| retry.grpc_statuses.contains(&code));
    is_listed.then_some((Cause::ListedByRoute, response.in_flight.endpoint.id))
}

/// The cause of a failure, and the endpoint that it was on. None if no other attempt could do better.
fn classify<M: Message>(failure: &Failure<M>) -> Option<(Cause, EndpointId)> {
    Some(match failure {
        // Another endpoint would need a socket too.
        Failure::Connect { error: ConnectError::Local(_) | ConnectError::Overflow, endpoint } => {
            (Cause::Local, (*endpoint)?)
        }
        Failure::Connect { endpoint, .. } => (Cause::Unreachable, (*endpoint)?),
        Failure::Send { error, in_flight } => (error.cause, in_flight.endpoint.id),
        Failure::Timeout { timeout, endpoint } if timeout.kind == TimeoutKind::Retry => {
            (Cause::ListedByRoute, (*endpoint)?)
        }
        Failure::Timeout { endpoint, .. } => (Cause::Failed, (*endpoint)?),
    })
}

/// Adds a failure to the request's history, and pays for the retry if there is to be one.
fn plan<M: Message>(request: &Request<'_, M>, cause: Cause, endpoint: EndpointId) -> Option<Retry> {
    let balancer = request.balancer;
    let has_route_retries_left = request.has_route_retries_left();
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
        route_retries_errors: request.route_retry().is_some_and(|retry| retry.on_errors),
        has_route_retries_left,
    };
    let retry = policy::decide(cause, facts)?;
    let is_paid = std::mem::take(&mut history.is_retry_paid) || request.pay_for_retry();
    if !is_paid {
        return None;
    }
    balancer.stats().retried();
    history.may_have_been_processed |= cause.may_have_been_processed();
    match retry {
        Retry::Reconnect => {}
        Retry::Resend => history.resends += 1,
        Retry::ResendElsewhere => {
            history.resends += 1;
            history.failed_by.push(endpoint);
        }
        Retry::AfterBackoff => {
            history.route_retries += 1;
            // As for any resend, the endpoint's other idle connections are then not trusted.
            if cause == Cause::ReusedConnectionLost {
                history.resends = history.resends.saturating_add(1);
            }
            // After the wait, an endpoint that could not be reached may be back.
            history.unreachable.clear();
            history.failed_by.push(endpoint);
            // Once all have failed it, the next round avoids only the latest.
            if endpoints_left(balancer, &history.failed_by) == 0 {
                history.failed_by = vec![endpoint];
            }
        }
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
