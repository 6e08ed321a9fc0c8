//! One HTTP/2 stream: what the stack needs of it, and what the client is told if it gets no response.
//!
//! This is the HTTP/2 form of the stack's `Message`. [`super::response`] takes over once the response's
//! head has come.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{
    Reason, RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
};

use super::{
    push::Pushes,
    response::{Client, Http2Response, client_reason},
    session::{Session, needs},
};
use crate::{
    balance::{
        baseline::TrafficClass,
        endpoint::Endpoint,
        in_flight::{CallKind, InFlight},
    },
    clock::{Seconds, Time, now},
    http2::{body::PipeError, fields, grpc, pool::StreamSlot},
    net::{error::ConnectError, socket::Socket},
    outbound::{
        connection::{CONNECTION_LOG, Connection},
        record::RequestRecord,
        stack,
        stack::{
            deadline::TimeLimits,
            policy::Cause,
            request::{Blame, Failure, Message, Request, ResponseClass, SendError, Status},
        },
    },
    telemetry::requests::Head,
};

/// The most interim responses that are passed on. No window holds them back.
const MAX_INTERIM_RESPONSES: u8 = 64;

/// A connection that has carried no request is still new for this many seconds after it was made.
const NEW_CONNECTION_AGE: Seconds = 1.0;

pub(super) struct Http2Request<'a> {
    session: &'a Session,
    record: &'a RequestRecord<'a>,
    head: http::Request<()>,
    client: RefCell<Client>,
    /// When its client's `grpc-timeout` runs out, if a retry is to be told what is left of that.
    client_deadline: Option<Time>,
    has_been_sent: Cell<bool>,
}

pub(super) struct Http2Upstream {
    slot: StreamSlot,
    sender: SendRequest<Bytes>,
}

/// What the client is told when there is no response.
#[derive(Clone, Copy)]
pub(super) enum NoResponse {
    /// No server has acted on the request, so the client may send it again.
    Refused,
    /// The connection to the server ended, and the server may have acted.
    Lost,
    /// One side reset the stream, and the other is told the same reason.
    Reset(Reason),
}

/// Carries one stream to its end, on a port with no route.
pub(crate) async fn forward(session: &Session, mut head: http::Request<()>, client: Client) {
    let Connection { pod, balancer, .. } = &*session.connection;
    pod.budgets.deposit(balancer.address);
    let record = RequestRecord::start(&session.connection, &mut head);
    let (method, target) = head.method_and_target();
    record.name(None, method, target);
    let request =
        Request::new(&session.connection, Http2Request::new(session, &record, head, client));
    let result = stack::call(&request).await;
    let may_have_been_processed = request.history.borrow().may_have_been_processed;
    let (head, mut client) = request.message.into_parts();
    let no_response = match result {
        Ok(response) => {
            client.upload.stop_recording();
            return response
                .body
                .stream_to(&mut client, response.in_flight, TimeLimits::default(), &record)
                .await;
        }
        Err(Failure::Connect { error: ConnectError::Overflow, .. }) => {
            NoResponse::Reset(Reason::ENHANCE_YOUR_CALM)
        }
        Err(Failure::Connect { .. }) if may_have_been_processed => NoResponse::Lost,
        Err(Failure::Connect { error, .. }) => {
            let (pod, service) = (&pod.workload.name, &balancer.service);
            tracing::debug!(target: CONNECTION_LOG, %pod, %service, %error, "stream refused");
            session.no_endpoints.notify_one();
            NoResponse::Refused
        }
        Err(Failure::Timeout { .. }) => NoResponse::Lost,
        Err(Failure::Send { error, .. }) => error.detail,
    };
    no_response.tell(may_have_been_processed, &head, &mut client);
}

impl NoResponse {
    /// `may_have_been_processed` says that a server may have acted on an earlier attempt.
    pub(super) fn tell(
        self,
        may_have_been_processed: bool,
        head: &http::Request<()>,
        client: &mut Client,
    ) {
        match self {
            // This promises that no attempt was acted on.
            Self::Refused if !may_have_been_processed => {
                client.respond.send_reset(Reason::REFUSED_STREAM)
            }
            Self::Refused | Self::Lost if grpc::is_grpc(head.headers()) => {
                let _ = client.respond.send_response(grpc::reply(grpc::unavailable()), true);
            }
            Self::Refused | Self::Lost => client.respond.send_reset(Reason::INTERNAL_ERROR),
            Self::Reset(reason) => client.respond.send_reset(reason),
        }
    }
}

impl Message for Http2Request<'_> {
    type Upstream = Http2Upstream;
    type Body = Box<Http2Response>;
    type Error = NoResponse;

    const MAX_RESENDS: u8 = 3;

    fn is_idempotent(&self) -> bool {
        self.head.method().is_idempotent()
    }

    fn can_replay(&self) -> bool {
        let client = self.client.borrow();
        client.interim_responses == 0 && client.upload.can_replay()
    }

    fn record(&self) -> Option<&RequestRecord<'_>> {
        Some(self.record)
    }

    fn class(&self) -> (CallKind, TrafficClass) {
        (
            CallKind::Request,
            TrafficClass::of_request(self.head.method().as_str(), self.head.uri().path()),
        )
    }

    fn connected_endpoint(&self) -> Option<Arc<Endpoint>> {
        self.session.pool.latest().map(|conn| conn.endpoint.clone())
    }

    /// A connection that fails is closed to new streams, so a retry can use the pool too.
    async fn checkout(
        &self,
        endpoint: &Arc<Endpoint>,
        _is_first_attempt: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<Http2Upstream, ConnectError> {
        let slot = self
            .session
            .pool
            .reserve(endpoint, needs(&self.session.connection, endpoint, self.head.headers()));
        let sender = tokio::select! {
            biased;
            sender = slot.sender(connect) => sender?,
            () = poll_fn(|cx| self.client.borrow_mut().upload.poll_overflow(cx)) => return Err(ConnectError::Overflow),
        };
        Ok(Http2Upstream { slot, sender })
    }

    async fn send(
        &self,
        Http2Upstream { slot, mut sender }: Http2Upstream,
        in_flight: &mut InFlight,
    ) -> Result<(ResponseClass, Self::Body), SendError<NoResponse>> {
        self.record.connected(slot.has_mtls());
        // The client may have given up during the connect, or at once.
        let cancelled = poll_fn(|cx| Poll::Ready(self.client.borrow_mut().poll_cancel(cx))).await;
        if let Poll::Ready(reason) = cancelled {
            return Err(abandoned(reason));
        }
        let has_no_body = self.client.borrow().upload.is_empty();
        // This fails if the connection is closing, or has no stream numbers left.
        let Ok((mut response, mut upload)) = sender.send_request(self.next_head(), has_no_body)
        else {
            slot.close();
            return Err(SendError {
                cause: Cause::Unprocessed,
                blame: Blame::Nobody,
                detail: NoResponse::Refused,
            });
        };
        let is_reused =
            slot.used_at.get().is_some() || now() - slot.last_active() > NEW_CONNECTION_AGE;
        slot.used_at.set(Some(now()));
        in_flight.client_sent();
        // gRPC has no use for pushes, so its calls do not pay for watching for them.
        let promises = (!grpc::is_grpc(self.head.headers())).then(|| response.push_promises());
        let mut pushes = Pushes::new(promises, self.session.connection.pod.workload.quota.clone());
        self.client.borrow_mut().upload.replay(&mut upload);
        let answer = poll_fn(|cx| {
            pushes.poll(cx, &mut self.client.borrow_mut().respond);
            let before = self.client.borrow().upload.frames_read();
            let answer = self.poll_response(cx, &mut response, &mut upload);
            if self.client.borrow().upload.frames_read() != before {
                in_flight.client_sent();
            }
            answer
        });
        match answer.await {
            Ok(Ok(response)) => {
                slot.heard_response();
                let response = Box::new(Http2Response::new(response, upload, pushes, slot));
                Ok((response.class(), response))
            }
            Ok(Err(error)) => Err(server_failed(&error, &slot, is_reused)),
            Err(reason) => {
                upload.send_reset(reason);
                Err(abandoned(reason))
            }
        }
    }

    fn status(response: &Self::Body) -> Option<Status> {
        Some(response.status())
    }
}

impl<'a> Http2Request<'a> {
    pub(super) fn new(
        session: &'a Session,
        record: &'a RequestRecord<'a>,
        head: http::Request<()>,
        client: Client,
    ) -> Self {
        Self {
            session,
            record,
            head,
            client: client.into(),
            client_deadline: None,
            has_been_sent: Cell::new(false),
        }
    }

    pub(super) fn with_timeout(self, timeout: Option<Duration>) -> Self {
        Self { client_deadline: timeout.map(|timeout| now() + timeout.as_secs_f64()), ..self }
    }

    pub(super) fn into_parts(self) -> (http::Request<()>, Client) {
        (self.head, self.client.into_inner())
    }

    /// The head for the next attempt.
    fn next_head(&self) -> http::Request<()> {
        let mut head = self.head.clone();
        let is_retry = self.has_been_sent.replace(true);
        if let Some(deadline) = self.client_deadline.filter(|_| is_retry) {
            grpc::set_timeout(
                head.headers_mut(),
                Duration::from_secs_f64((deadline - now()).max(0.0)),
            );
        }
        head
    }

    /// Uploads the body until the server answers. The outer error is the client's reason for not waiting.
    fn poll_response(
        &self,
        cx: &mut Context<'_>,
        response: &mut ResponseFuture,
        upload: &mut SendStream<Bytes>,
    ) -> Poll<Result<Result<http::Response<RecvStream>, h2::Error>, Reason>> {
        let client = &mut *self.client.borrow_mut();
        match client.upload.poll(cx, upload, |_| {}) {
            Poll::Ready(Err(PipeError::Sender(error))) => {
                return Poll::Ready(Err(client_reason(Err(error))));
            }
            Poll::Ready(Err(PipeError::Full)) => {
                return Poll::Ready(Err(Reason::ENHANCE_YOUR_CALM));
            }
            _ => {}
        }
        if let Poll::Ready(reason) = client.poll_cancel(cx) {
            return Poll::Ready(Err(reason));
        }
        while let Some(Ok(mut interim)) = ready!(response.poll_informational(cx)) {
            if !fields::count(interim.headers_mut()) {
                return Poll::Ready(Err(Reason::ENHANCE_YOUR_CALM));
            }
            if client.interim_responses < MAX_INTERIM_RESPONSES {
                client.interim_responses += 1;
                let _ = client.respond.send_informational(interim);
            }
        }
        Pin::new(response).poll(cx).map(Ok)
    }
}

fn abandoned(reason: Reason) -> SendError<NoResponse> {
    SendError { cause: Cause::Local, blame: Blame::Abandoned, detail: NoResponse::Reset(reason) }
}

/// Accounts for a stream that the server ended with no response, and closes a connection that is no good.
fn server_failed(error: &h2::Error, slot: &StreamSlot, is_reused: bool) -> SendError<NoResponse> {
    // h2 reports GOAWAY only to the streams beyond the last that the server took.
    let is_graceful_goaway =
        error.is_go_away() && error.is_remote() && error.reason() == Some(Reason::NO_ERROR);
    let stream_reset = error.reason().filter(|_| error.is_reset());
    if stream_reset.is_none() {
        slot.close();
    }
    let (cause, blame, detail) = match stream_reset {
        Some(Reason::REFUSED_STREAM) => (Cause::Unprocessed, Blame::Refusal, NoResponse::Refused),
        Some(reason) => (Cause::Failed, Blame::Endpoint, NoResponse::Reset(reason)),
        None if is_graceful_goaway => (Cause::Unprocessed, Blame::Nobody, NoResponse::Refused),
        // An HTTP/2 server closes an idle connection with GOAWAY, so any other loss is a failure.
        None if is_reused => (Cause::ReusedConnectionLost, Blame::Endpoint, NoResponse::Lost),
        None if error
            .get_io()
            .is_some_and(|error| error.kind() == io::ErrorKind::ConnectionReset) =>
        {
            (Cause::NewConnectionReset, Blame::Endpoint, NoResponse::Lost)
        }
        None => (Cause::Failed, Blame::Endpoint, NoResponse::Lost),
    };
    SendError { cause, blame, detail }
}
