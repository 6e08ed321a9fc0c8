//! Carries both directions of an HTTP/2 stream, from the response's head to the end.
//!
//! Nothing is retried from here on. A reset from either side is passed to the other with its reason.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream, server::SendResponse};

use http::{HeaderMap, StatusCode};
use rhumb_traffic::CallError;

use super::push::Pushes;
use crate::{
    balance::in_flight::InFlight,
    clock::now,
    http2::{
        body::{BodyPipe, PipeError},
        coalesce::AwaitedResponse,
        fields, grpc,
        pool::StreamSlot,
    },
    outbound::{
        record::RequestRecord,
        stack::{
            deadline::TimeLimits,
            request::{ResponseClass, Status},
        },
    },
};

/// The client's side of a stream.
pub(crate) struct Client {
    pub(crate) upload: BodyPipe,
    pub(crate) respond: SendResponse<Bytes>,
    /// How many it has been sent.
    pub(crate) interim_responses: u8,
    /// None once there is a response for it.
    pub(crate) awaited: Option<AwaitedResponse>,
}

/// The server's side of a stream, once the server has answered.
pub(crate) struct Http2Response {
    head: http::Response<()>,
    download: BodyPipe,
    to_server: SendStream<Bytes>,
    pushes: Pushes,
    slot: StreamSlot,
}

impl Client {
    /// Ready once the client has reset the stream or lost its connection.
    pub(crate) fn poll_cancel(&mut self, cx: &mut Context<'_>) -> Poll<Reason> {
        self.respond.poll_reset(cx).map(client_reason)
    }
}

impl Http2Response {
    pub(crate) fn new(
        response: http::Response<RecvStream>,
        to_server: SendStream<Bytes>,
        pushes: Pushes,
        slot: StreamSlot,
    ) -> Self {
        let (head, body) = response.into_parts();
        Self {
            head: http::Response::from_parts(head, ()),
            download: BodyPipe::new(body, false),
            to_server,
            pushes,
            slot,
        }
    }

    pub(crate) fn class(&self) -> ResponseClass {
        let fields = self.head.headers();
        match head_class(self.head.status(), fields) {
            ResponseClass::Success if grpc::is_grpc(fields) && !self.download.is_empty() => {
                ResponseClass::AwaitingTrailers
            }
            class => class,
        }
    }

    pub(crate) fn status(&self) -> Status {
        Status { http: self.head.status().as_u16(), grpc: grpc::status(self.head.headers()) }
    }

    pub(crate) fn headers_mut(&mut self) -> &mut HeaderMap {
        self.head.headers_mut()
    }

    /// Carries both directions to their ends, and records what the head left open of the outcome.
    pub(crate) async fn stream_to(
        mut self: Box<Self>,
        client: &mut Client,
        mut in_flight: InFlight,
        limits: TimeLimits,
        record: &RequestRecord<'_>,
    ) {
        let Self { head, download, to_server, pushes, slot } = &mut *self;
        client.awaited = None;
        if !fields::count(head.headers_mut()) {
            record.failed(CallError::Rejected);
            client.respond.send_reset(Reason::ENHANCE_YOUR_CALM);
            return to_server.send_reset(Reason::CANCEL);
        }
        let is_grpc = grpc::is_grpc(head.headers());
        let mut is_cancelled = false;
        let Ok(mut to_client) =
            client.respond.send_response(std::mem::take(head), download.is_empty())
        else {
            return;
        };
        // The error is the server's. If the client gives up, that is no failure of the endpoint's.
        let carry = poll_fn(|cx| {
            let uploaded = match client.upload.poll(cx, to_server, |_| {}) {
                Poll::Ready(Err(PipeError::Sender(error))) => {
                    to_server.send_reset(client_reason(Err(error)));
                    is_cancelled = true;
                    return Poll::Ready(Ok(()));
                }
                Poll::Ready(Err(PipeError::Full)) => {
                    return reset_overloaded(&mut to_client, to_server, record);
                }
                // A server may stop the upload, and still respond in full.
                uploaded => uploaded.map(drop),
            };
            pushes.poll(cx, &mut client.respond);
            let before = download.frames_read();
            let downloaded = download.poll(cx, &mut to_client, |trailers| {
                record.grpc_ended(grpc::status(trailers));
                in_flight.record_request(grpc::has_failed(trailers))
            });
            if download.frames_read() != before {
                slot.heard_response();
                in_flight.body_began();
            }
            match ready!(downloaded) {
                Ok(()) => uploaded.map(Ok),
                Err(PipeError::Sender(error)) => Poll::Ready(Err(error)),
                Err(PipeError::Full) => reset_overloaded(&mut to_client, to_server, record),
                Err(PipeError::Receiver) => {
                    let reason = match to_client.poll_reset(cx) {
                        Poll::Ready(reset) => client_reason(reset),
                        Poll::Pending => Reason::CANCEL,
                    };
                    to_server.send_reset(reason);
                    is_cancelled = true;
                    Poll::Ready(Ok(()))
                }
            }
        });
        let ended = limits.run(carry).await.unwrap_or_else(|timeout| {
            is_cancelled = true;
            record.failed(CallError::Timeout);
            record.grpc_ended(is_grpc.then_some(grpc::DEADLINE_EXCEEDED));
            to_server.send_reset(Reason::CANCEL);
            let trailers =
                grpc::failure(grpc::DEADLINE_EXCEEDED, format!("rhumb: {timeout}").as_bytes());
            if !is_grpc || to_client.send_trailers(trailers).is_err() {
                to_client.send_reset(Reason::CANCEL);
            }
            Ok(())
        });
        if is_cancelled && download.frames_read() == 0 {
            in_flight.abandon_body();
        }
        if in_flight.is_abandoned() {
            record.failed(CallError::Abandoned);
        }
        record.grpc_ended((is_grpc && is_cancelled).then_some(grpc::CANCELLED));
        in_flight.record_request(ended.is_err());
        slot.used_at.set(Some(now()));
        let Err(error) = ended else { return };
        record.failed(CallError::Reset);

        match error.reason().filter(|_| error.is_reset()) {
            None if is_grpc => {
                let _ = to_client.send_trailers(grpc::unavailable());
            }
            reason => {
                // A reset discards what has not been written, and that often says why. So the
                // connection's task gets a turn to write it first.
                tokio::task::yield_now().await;
                to_client.send_reset(reason.unwrap_or(Reason::INTERNAL_ERROR));
            }
        }
    }
}

/// What a response's head says of its endpoint.
pub(crate) fn head_class(status: StatusCode, fields: &HeaderMap) -> ResponseClass {
    // A gRPC call that fails at once has its status in the head.
    if grpc::has_failed(fields) {
        ResponseClass::Failure
    } else {
        ResponseClass::of_status(Some(status.as_u16()))
    }
}

/// Ends a stream whose pod has too much buffered in the agent, which frees what the stream had.
fn reset_overloaded(
    client: &mut SendStream<Bytes>,
    server: &mut SendStream<Bytes>,
    record: &RequestRecord<'_>,
) -> Poll<Result<(), h2::Error>> {
    record.failed(CallError::Rejected);
    client.send_reset(Reason::ENHANCE_YOUR_CALM);
    server.send_reset(Reason::CANCEL);
    Poll::Ready(Ok(()))
}

/// What the server is told of a client that has reset its stream, or lost its connection.
pub(crate) fn client_reason(reset: Result<Reason, h2::Error>) -> Reason {
    reset.unwrap_or_else(|error| {
        error.reason().filter(|_| error.is_reset()).unwrap_or(Reason::CANCEL)
    })
}
