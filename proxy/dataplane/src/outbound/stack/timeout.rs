//! The layer that gives up on a response's head. It is in the stack twice: around all attempts, and around each.
//!
//! What it gives up on is dropped, which cancels it at the server and counts against the endpoint as abandoned.

use std::{
    pin::pin,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt,
    future::{Either, LocalBoxFuture, Map},
};
use tower::Service;

use super::{
    deadline::{CallLimits, Limited, Timeout, TimeoutKind},
    request::{Attempt, Failure, Message, Request},
};

#[derive(Clone)]
pub(crate) struct Timed<S>(pub(crate) S);

/// Makes a timeout one more kind of failure.
type OrTimeout<T, M> = fn(Result<Result<T, Failure<M>>, Timeout>) -> Result<T, Failure<M>>;

impl<'a, M: Message + 'a, S> Service<&'a Request<'a, M>> for Timed<S>
where
    S: Service<&'a Request<'a, M>, Error = Failure<M>, Future: 'a>,
{
    type Response = S::Response;
    type Error = Failure<M>;
    type Future = Map<Limited<S::Future>, OrTimeout<S::Response, M>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure<M>>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: &'a Request<'a, M>) -> Self::Future {
        let limits = request.limits.map(CallLimits::on_request).unwrap_or_default();
        let or_timeout: OrTimeout<_, _> =
            |result| result.map_err(|timeout| Failure::Timeout { timeout, endpoint: None })?;
        limits.run(self.0.call(request)).map(or_timeout)
    }
}

impl<'a, M: Message + 'a, S> Service<Attempt<'a, M>> for Timed<S>
where
    S: Service<Attempt<'a, M>, Error = Failure<M>, Future: 'a>,
{
    type Response = S::Response;
    type Error = Failure<M>;
    type Future = Either<S::Future, LocalBoxFuture<'a, Result<S::Response, Failure<M>>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure<M>>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, attempt: Attempt<'a, M>) -> Self::Future {
        let (request, endpoint) = (attempt.request, Some(attempt.in_flight.endpoint.id));
        let work = self.0.call(attempt);
        let limits =
            request.limits.map(CallLimits::start_attempt).filter(|[first, _]| first.has_any());
        let Some([with_retry_timeout, without]) = limits else { return Either::Left(work) };
        // Boxed, since few routes limit each attempt.
        Either::Right(Box::pin(async move {
            let mut work = pin!(work);
            let result = match with_retry_timeout.run(work.as_mut()).await {
                Err(timeout) if timeout.kind == TimeoutKind::Retry && !reserve_retry(request) => {
                    without.run(work).await
                }
                result => result,
            };
            result.map_err(|timeout| Failure::Timeout { timeout, endpoint })?
        }))
    }
}

/// Makes sure of another attempt. A slow one is given up only for that, since it may still succeed.
fn reserve_retry<M: Message>(request: &Request<'_, M>) -> bool {
    let is_paid =
        request.has_route_retries_left() && request.message.can_replay() && request.pay_for_retry();
    request.history.borrow_mut().is_retry_paid = is_paid;
    is_paid
}
