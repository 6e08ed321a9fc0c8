//! The layer that gets each attempt a connection to its endpoint: a pooled one, or else a new one.
//!
//! It sits between [`super::balance`] and [`super::send`]. Each protocol keeps its own pool, behind the
//! `Message` trait.

use std::task::{Context, Poll};

use futures_util::future::LocalBoxFuture;
use tower::{Service, ServiceExt};

use super::request::{Attempt, Connected, Failure, Message};
use crate::{
    balance::picker::endpoints_left, future::boxed, net::error::ConnectError,
    outbound::connect::connect,
};

#[derive(Clone)]
pub(crate) struct PoolOrConnect<S>(pub(crate) S);

impl<'a, M: Message, S> Service<Attempt<'a, M>> for PoolOrConnect<S>
where
    S: Service<Connected<'a, M>, Error = Failure<M>> + Clone + 'a,
{
    type Response = S::Response;
    type Error = Failure<M>;
    type Future = LocalBoxFuture<'a, Result<S::Response, Failure<M>>>;

    /// The inner service's readiness is awaited once there is a connection for it.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure<M>>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, attempt: Attempt<'a, M>) -> Self::Future {
        let inner = self.0.clone();
        boxed(move || async move {
            let upstream = match checkout(&attempt).await {
                Ok(upstream) => upstream,
                Err(error) => {
                    return Err(Failure::Connect {
                        error,
                        endpoint: Some(attempt.in_flight.endpoint.id),
                    });
                }
            };
            inner.oneshot(Connected { attempt, upstream }).await
        })
    }
}

async fn checkout<M: Message>(
    Attempt { request, in_flight }: &Attempt<'_, M>,
) -> Result<M::Upstream, ConnectError> {
    let (connection, balancer, endpoint) =
        (request.connection, request.balancer, &in_flight.endpoint);
    let new_connection = async || {
        let is_last = endpoints_left(balancer, &request.history.borrow().unreachable) <= 1;
        // Boxed, so that a request on a pooled connection does not pay for the room that this takes.
        Box::pin(connect(connection, balancer, endpoint, request.message.first_speaker(), is_last))
            .await
    };
    let is_first_attempt = request.history.borrow().is_first_attempt();
    request.message.checkout(endpoint, is_first_attempt, new_connection).await
}
