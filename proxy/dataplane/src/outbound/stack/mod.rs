//! The one path from a request to an endpoint, for HTTP/1, HTTP/2 and TCP alike.
//!
//! It is a stack of tower services, and a request passes through them from top to bottom:
//!
//! | Layer | Does |
//! |---|---|
//! | [`retry`] | records each failed attempt, and tries again if [`policy`] and the budget allow |
//! | [`balance`] | picks an endpoint |
//! | [`pool`] | takes a pooled connection to that endpoint, or connects |
//! | [`send`] | sends the request, waits for the response's head, and records the outcome |
//!
//! The layers know nothing of the protocols. All that differs between those is behind one trait,
//! [`request::Message`]. The stack returns once the response's head has come, and the protocol then
//! streams the body.

pub(crate) mod balance;
pub(crate) mod policy;
pub(crate) mod pool;
pub(crate) mod request;
pub(crate) mod retry;
pub(crate) mod send;

use balance::Balance;
use pool::PoolOrConnect;
use request::{Failure, Message, Request, Response};
use retry::RetryPolicy;
use send::SendRequest;
use tower::{ServiceBuilder, ServiceExt, layer::layer_fn, retry::RetryLayer};

/// Takes a request to an endpoint. Dropping the future abandons it.
pub(crate) fn call<'a, M: Message>(
    request: &'a Request<'a, M>,
) -> impl Future<Output = Result<Response<M>, Failure<M>>> {
    ServiceBuilder::new()
        // What applies once to a whole request, such as a route, its filters and its timeout, belongs
        // here, above the retries.
        .layer(RetryLayer::new(RetryPolicy))
        .layer(layer_fn(Balance))
        .layer(layer_fn(PoolOrConnect))
        .service(SendRequest)
        .oneshot(request)
}
