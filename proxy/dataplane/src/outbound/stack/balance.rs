//! The layer that picks an endpoint for each attempt.
//!
//! It sits between [`super::retry`] and [`super::pool`]. The choice itself is made in
//! `balance::picker`.

use std::{
    future::{Ready, ready},
    task::{Context, Poll},
};

use futures_util::future::Either;
use tower::Service;

use super::request::{Attempt, Failure, Message, Request};
use crate::{
    balance::{endpoint::EndpointId, in_flight::InFlight},
    clock::now,
    net::error::ConnectError,
};

#[derive(Clone)]
pub(crate) struct Balance<S>(pub(crate) S);

impl<'a, M: Message, S> Service<&'a Request<'a, M>> for Balance<S>
where
    S: Service<Attempt<'a, M>, Error = Failure<M>>,
{
    type Response = S::Response;
    type Error = Failure<M>;
    type Future = Either<S::Future, Ready<Result<S::Response, Failure<M>>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure<M>>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: &'a Request<'a, M>) -> Self::Future {
        let Some(in_flight) = request.preselected.take().or_else(|| pick(request)) else {
            let failure = Failure::Connect { error: ConnectError::NoEndpoints, endpoint: None };
            return Either::Right(ready(Err(failure)));
        };
        let address = in_flight.endpoint.backend.address;
        request.connection.endpoint.set(Some(address));
        request.message.record().inspect(|record| record.attempt(address));
        Either::Left(self.0.call(Attempt { request, in_flight }))
    }
}

fn pick<M: Message>(request: &Request<'_, M>) -> Option<InFlight> {
    let (pod, balancer) = (&request.connection.pod, request.balancer);
    let history = request.history.borrow();
    let pick_except = |tried: &[EndpointId]| pod.picker.pick(balancer, tried, now());
    let endpoint = match history.failed_by.is_empty() {
        true => pick_except(&history.unreachable),
        false => {
            let all_tried = [&history.unreachable[..], &history.failed_by].concat();
            pick_except(&all_tried).or_else(|| pick_except(&history.unreachable))
        }
    };
    let endpoint = endpoint.or_else(|| request.last_resort(&history))?;
    Some(InFlight::new(balancer.clone(), endpoint))
}
