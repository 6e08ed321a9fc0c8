//! The one path from a request to an endpoint, for HTTP/1, HTTP/2 and TCP alike.
//!
//! It is a stack of tower services, and a request passes through them from top to bottom:
//!
//! | Layer | Does |
//! |---|---|
//! | [`timeout`] | gives up at the [`deadline`] that a route sets for the whole request |
//! | [`retry`] | records each failed attempt, and tries again if [`policy`] and the budget allow |
//! | [`balance`] | picks an endpoint |
//! | [`timeout`] | gives up at the deadline that a route sets for each attempt |
//! | [`pool`] | takes a pooled connection to that endpoint, or connects |
//! | [`send`] | sends the request, waits for the response's head, and records the outcome |
//!
//! The layers know nothing of the protocols. All that differs between those is behind one trait,
//! [`request::Message`]. The stack returns once the response's head has come, and the protocol then
//! streams the body.

pub(crate) mod balance;
pub(crate) mod deadline;
pub(crate) mod policy;
pub(crate) mod pool;
pub(crate) mod request;
pub(crate) mod retry;
pub(crate) mod send;
pub(crate) mod timeout;

use balance::Balance;
use futures_util::FutureExt;
use pool::PoolOrConnect;
use request::{Failure, Message, Request, Response};
use retry::RetryPolicy;
use send::SendRequest;
use timeout::Timed;
use tower::{ServiceBuilder, ServiceExt, layer::layer_fn, retry::RetryLayer};

/// Takes a request to an endpoint. Dropping the future abandons it.
pub(crate) fn call<'a, M: Message>(
    request: &'a Request<'a, M>,
) -> impl Future<Output = Result<Response<M>, Failure<M>>> {
    ServiceBuilder::new()
        .layer(layer_fn(Timed))
        .layer(RetryLayer::new(RetryPolicy))
        .layer(layer_fn(Balance))
        .layer(layer_fn(Timed))
        .layer(layer_fn(PoolOrConnect))
        .service(SendRequest)
        .oneshot(request)
        .inspect(|result| match (request.message.record(), result) {
            (Some(record), Ok(response)) => {
                let status = M::status(&response.body);
                record.responded(
                    status.as_ref().map(|status| status.http),
                    status.and_then(|status| status.grpc),
                );
            }
            (Some(record), Err(failure)) => record.failed(failure.error()),
            (None, _) => {}
        })
}
