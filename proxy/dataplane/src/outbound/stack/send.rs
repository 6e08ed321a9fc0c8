//! The service at the bottom of the stack: sends one attempt, and records the response.
//!
//! A failure goes back up to [`super::retry`], which decides whether there is another attempt.

use std::task::{Context, Poll};

use futures_util::future::LocalBoxFuture;
use tower::Service;

use super::request::{Attempt, Connected, Failure, Message, Response, ResponseClass};
use crate::future::boxed;

#[derive(Clone)]
pub(crate) struct SendRequest;

impl<'a, M: Message> Service<Connected<'a, M>> for SendRequest {
    type Response = Response<M>;
    type Error = Failure<M>;
    type Future = LocalBoxFuture<'a, Result<Response<M>, Failure<M>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure<M>>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, Connected { attempt, upstream }: Connected<'a, M>) -> Self::Future {
        let Attempt { request, mut in_flight } = attempt;
        let (kind, class) = request.message.class();
        in_flight.classify(kind, request.connection.class(class));
        boxed(move || async move {
            let (class, body) = match request.message.send(upstream, &mut in_flight).await {
                Ok(response) => response,
                Err(error) => return Err(Failure::Send { error, in_flight }),
            };

            match class {
                ResponseClass::Success => in_flight.record_head(),
                ResponseClass::Failure => in_flight.record_request(true),
                // A call's latency is the time to its head, however long it then streams.
                ResponseClass::AwaitingTrailers => {
                    in_flight.stop_timer();
                }
                ResponseClass::Opaque => {}
            }
            Ok(Response { body, in_flight })
        })
    }
}
