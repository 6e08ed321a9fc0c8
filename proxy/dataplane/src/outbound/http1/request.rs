//! One ordinary HTTP/1.1 request: what the stack needs of it, and its response's way back.
//!
//! This is the HTTP/1 form of the stack's `Message`. [`super::server`] calls [`forward`] for each
//! request that it reads.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    io,
    ops::ControlFlow,
    sync::Arc,
    task::Poll,
};

use rhumb_traffic::CallError;

use super::last_server::LastServer;
use crate::{
    balance::{
        baseline::TrafficClass,
        endpoint::Endpoint,
        in_flight::{CallKind, InFlight},
    },
    http1::{
        exchange::{Answer, Client, End, Exchange},
        head,
        pool::IdleConn,
    },
    net::{
        error::ConnectError,
        relay::{HalfDuplex, RelayEvent},
        socket::Socket,
    },
    outbound::{
        connection::{Connection, Error, Upstream},
        heads::{Http1Head, request_line},
        pod::WorkerPod,
        record::RequestRecord,
        stack,
        stack::{
            policy::Cause,
            request::{
                Blame, Failure, Message, Request, Response, ResponseClass, SendError, Status,
            },
        },
        tcp::following_options,
    },
    pod_calls::ConnectionMeter,
};

/// What the requests of one client share.
#[derive(Clone, Copy)]
pub(crate) struct Downstream<'a> {
    pub(crate) connection: &'a Connection,
    pub(crate) last_server: &'a LastServer<'a>,
    /// Once it is set, the rest of the connection is relayed as TCP, if that lets it move to the next agent.
    pub(crate) must_pin: &'a Cell<bool>,
}

pub(super) struct Http1Request<'a> {
    pod: &'a WorkerPod,
    record: &'a RequestRecord<'a>,
    last_server: &'a LastServer<'a>,
    /// None if it must not move to the next agent before its response's head has come.
    must_pin: Option<&'a Cell<bool>>,
    head: head::Request,
    client: RefCell<Client<'a>>,
    /// The connection that was made before the client spoke, for the first attempt.
    preconnected: Cell<Option<Socket>>,
    /// Whether the client has been sent a `100 Continue`.
    has_continued: Cell<bool>,
}

pub(super) struct Http1Upstream {
    socket: Socket,
    /// How many requests it has carried before.
    earlier_requests: u32,
}

/// A response whose head has come.
pub(super) struct Http1Response {
    pub(super) exchange: Box<Exchange>,
    /// Its number on the server's connection, from one.
    pub(super) number: u32,
    /// None if its head could not be parsed.
    pub(super) status: Option<u16>,
}

/// How the client is to learn that there is no response.
pub(super) enum NoResponse {
    /// The server closed in good order, and the client is to see just that.
    Closed(Socket),
    /// The client is to be reset.
    Failed(io::Error),
}

/// Takes the request at the front of what the client has sent to an endpoint, and the response back.
/// The result says whether the client's connection can take another request.
pub(crate) async fn forward(
    downstream: Downstream<'_>,
    head: head::Request,
    client: Client<'_>,
    upstream: Option<Box<Upstream>>,
) -> Result<ControlFlow<()>, Error> {
    let Downstream { connection, last_server, must_pin } = downstream;
    connection.pod.budgets.deposit(connection.balancer.address);
    let (in_flight, socket) =
        upstream.map(|upstream| (upstream.in_flight, upstream.socket)).unzip();
    let record = start_unrouted(connection, &mut client.request.bytes);
    let client = Client { socket: client.socket, request: client.request };
    let request = Request::new(
        connection,
        Http1Request::new(downstream, &record, head, client, socket, true),
    );
    request.preselected.set(in_flight);
    let result = stack::call(&request).await;
    let mut client = request.message.into_client();
    match result {
        Ok(Response { body: Http1Response { mut exchange, number, .. }, mut in_flight }) => {
            let end =
                send_body(&mut exchange, &mut client, &mut in_flight, must_pin, &record).await?;
            record.finish();
            let next = match end {
                End::Reusable => ControlFlow::Continue(()),
                End::CloseAfterResponse => ControlFlow::Break(()),
                End::Pinned => {
                    in_flight.cancel_timer();
                    in_flight.set_idle(true);
                    return Box::pin(relay_exchange(connection, &mut client, &mut exchange, None))
                        .await;
                }
            };
            client.request.end();
            last_server.keep(in_flight.endpoint.clone(), exchange.server, number);
            Ok(next)
        }
        Err(Failure::Connect { error, .. }) => Err(error.into()),
        Err(Failure::Timeout { timeout, .. }) => Err(io::Error::other(timeout).into()),
        Err(Failure::Send { error, in_flight }) => match error.detail {
            NoResponse::Closed(server) => {
                drop(in_flight);
                record.finish();
                let (up, down) = (client.request.take_unsent(), HalfDuplex::new(Vec::new()));
                Box::pin(relay_rest(connection, client.socket, up, &server, down, None)).await
            }
            NoResponse::Failed(error) => Err(error.into()),
        },
    }
}

/// Starts the record of the request at the front of `bytes`, on a port with no route.
pub(super) fn start_unrouted<'a>(
    connection: &'a Connection,
    bytes: &mut [u8],
) -> RequestRecord<'a> {
    let record = RequestRecord::start(connection, &mut Http1Head(bytes));
    let (method, target) = request_line(bytes);
    record.name(None, method, target);
    record
}

/// Ends a request's record at once if its client has given up, since a hung server may never end the exchange.
fn note_if_abandoned(in_flight: &InFlight, record: &RequestRecord<'_>) {
    if in_flight.is_abandoned() {
        record.failed(CallError::Abandoned);
        record.finish();
    }
}

/// Moves the rest of both messages, and tells the balancer whether the client waited for the body in vain.
pub(super) fn send_body(
    exchange: &mut Exchange,
    client: &mut Client<'_>,
    in_flight: &mut InFlight,
    must_pin: &Cell<bool>,
    record: &RequestRecord<'_>,
) -> impl Future<Output = io::Result<End>> {
    // A client that ended its stream before the head came has only closed its own direction.
    let had_ended = exchange.client_has_ended();
    poll_fn(move |cx| {
        if must_pin.get() {
            exchange.pin(client);
        }
        let end = exchange.poll_end(cx, client);
        match &end {
            Poll::Ready(Ok(_)) => in_flight.body_began(),
            _ if exchange.has_body_begun() => in_flight.body_began(),
            Poll::Ready(Err(_)) => in_flight.abandon_body(),
            Poll::Pending if exchange.client_has_ended() && !had_ended => in_flight.abandon_body(),
            Poll::Pending => {}
        }
        note_if_abandoned(in_flight, record);
        let is_reset = matches!(end, Poll::Ready(Err(_)))
            && !exchange.has_response_ended()
            && exchange.server.tcp.is_broken();
        // A server may well hang up on a client that has hung up itself.
        if (is_reset || exchange.is_cut_short) && !exchange.client_has_ended() {
            record.failed(CallError::Reset);
        }
        end
    })
}

/// Like [`relay_rest`], starting with what an exchange has read and not yet sent.
pub(super) fn relay_exchange(
    connection: &Connection,
    client: &mut Client<'_>,
    exchange: &mut Exchange,
    meter: Option<ConnectionMeter>,
) -> impl Future<Output = Result<ControlFlow<()>, Error>> {
    let (up, down) = (client.request.take_unsent(), exchange.response.take_unsent());
    relay_rest(connection, client.socket, up, &exchange.server, down, meter)
}

/// Carries whatever else the two sides send as plain TCP. Only a tunnel has a `meter`.
pub(super) async fn relay_rest(
    connection: &Connection,
    client: &Socket,
    mut up: HalfDuplex,
    server: &Socket,
    mut down: HalfDuplex,
    meter: Option<ConnectionMeter>,
) -> Result<ControlFlow<()>, Error> {
    let observe = |event: RelayEvent<'_>| meter.iter().for_each(|meter| meter.observe(&event));
    let relay = connection.relay((client, &mut up), (server, &mut down), observe);
    following_options(connection, client, server, relay).await?;
    Ok(ControlFlow::Break(()))
}

impl Message for Http1Request<'_> {
    type Upstream = Http1Upstream;
    type Body = Http1Response;
    type Error = NoResponse;

    const MAX_RESENDS: u8 = 2;

    fn is_idempotent(&self) -> bool {
        self.head.idempotent
    }

    fn can_replay(&self) -> bool {
        self.client.borrow().request.can_replay()
    }

    fn has_client_left(&self) -> bool {
        self.client.borrow().socket.has_ended()
    }

    fn record(&self) -> Option<&RequestRecord<'_>> {
        Some(self.record)
    }

    fn class(&self) -> (CallKind, TrafficClass) {
        (CallKind::Request, self.head.class)
    }

    fn connected_endpoint(&self) -> Option<Arc<Endpoint>> {
        self.last_server.endpoint()
    }

    async fn checkout(
        &self,
        endpoint: &Arc<Endpoint>,
        is_first_attempt: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<Http1Upstream, ConnectError> {
        let upstream = match self.preconnected.take() {
            Some(socket) => Http1Upstream { socket, earlier_requests: 0 },
            None => match self.idle_connection(endpoint, is_first_attempt) {
                Some(IdleConn { socket, requests, .. }) => {
                    Http1Upstream { socket, earlier_requests: requests }
                }
                None => Http1Upstream { socket: connect().await?, earlier_requests: 0 },
            },
        };
        // Two clients that each held on to the other's next server could wait for each other for ever.
        self.last_server.give_to_pool();
        Ok(upstream)
    }

    async fn send(
        &self,
        Http1Upstream { socket, earlier_requests }: Http1Upstream,
        in_flight: &mut InFlight,
    ) -> Result<(ResponseClass, Http1Response), SendError<NoResponse>> {
        self.record.connected(socket.peer().is_some());
        // Only a route sends such a request twice, and the client may have left during its back-off.
        if !self.head.idempotent
            && self.client.borrow().request.has_sent()
            && self.has_client_left()
        {
            socket.disarm_reset();
            let detail = NoResponse::Failed(io::ErrorKind::ConnectionAborted.into());
            return Err(SendError { cause: Cause::Local, blame: Blame::Nobody, detail });
        }
        let mut exchange =
            Box::new(Exchange::new(socket, self.head, self.client.borrow_mut().request));
        exchange.drops_continue = self.has_continued.get();
        in_flight.client_sent();
        let answer = poll_fn(|cx| {
            let client = &mut *self.client.borrow_mut();
            let before = client.request.progress();
            if self.must_pin.is_some_and(Cell::get) {
                exchange.pin(client);
            }
            let answer = exchange.poll_head(cx, client, self.pod.drain.has_started());
            self.has_continued.update(|earlier| earlier || exchange.has_continued);
            if client.request.progress() != before {
                in_flight.client_sent();
            }
            if answer.is_pending() && exchange.client_has_ended() {
                in_flight.client_ended();
                note_if_abandoned(in_flight, self.record);
            }
            answer
        });
        let answer = answer.await;
        let (is_reused, number) = (earlier_requests > 0, earlier_requests.saturating_add(1));
        match answer {
            Ok(Answer::Head { .. }) if is_reused => {
                in_flight.endpoint.keep_alive().seen_answered(number)
            }
            // A server may well hang up on a client that has hung up itself.
            Ok(Answer::None(_)) if is_reused && !self.client.borrow().socket.has_ended() => {
                in_flight.endpoint.keep_alive().seen_lost();
            }
            _ => {}
        }
        match answer {
            Ok(Answer::Head { status }) => {
                Ok((ResponseClass::of_status(status), Http1Response { exchange, number, status }))
            }
            Ok(Answer::Unframed) => {
                Ok((ResponseClass::Opaque, Http1Response { exchange, number, status: None }))
            }
            Ok(Answer::None(error)) => Err(self.unanswered(exchange.server, is_reused, error)),
            Err(error) => Err(SendError {
                cause: Cause::Local,
                blame: Blame::Abandoned,
                detail: NoResponse::Failed(error),
            }),
        }
    }

    fn status(response: &Http1Response) -> Option<Status> {
        response.status.map(|http| Status { http, grpc: None })
    }

    /// Keeps the connection if it can, since a retry is no time to add handshakes to the servers' load.
    fn discard(
        &self,
        Http1Response { exchange, number, .. }: Http1Response,
        endpoint: &Arc<Endpoint>,
    ) {
        if exchange.is_spent() {
            self.last_server.keep(endpoint.clone(), exchange.server, number);
        }
    }
}

impl<'a> Http1Request<'a> {
    pub(super) fn new(
        Downstream { connection, last_server, must_pin }: Downstream<'a>,
        record: &'a RequestRecord<'a>,
        head: head::Request,
        client: Client<'a>,
        preconnected: Option<Socket>,
        may_pin: bool,
    ) -> Self {
        let (client, preconnected) = (RefCell::new(client), Cell::new(preconnected));
        Self {
            pod: &connection.pod,
            record,
            last_server,
            must_pin: may_pin.then_some(must_pin),
            head,
            client,
            preconnected,
            has_continued: Cell::new(false),
        }
    }

    pub(super) fn into_client(self) -> Client<'a> {
        self.client.into_inner()
    }

    /// An open connection to `endpoint` that this request may go on: the client's last, or one of the pool.
    fn idle_connection(
        &self,
        endpoint: &Arc<Endpoint>,
        is_first_attempt: bool,
    ) -> Option<IdleConn> {
        let is_repeatable = self.head.is_repeatable();
        let own = self.last_server.take_for(endpoint, is_repeatable);
        // A server that has closed one idle connection has probably closed the others too, so a retry
        // gets a new one.
        if own.is_some() || !is_first_attempt {
            return own;
        }
        self.pod.take_pooled(endpoint, &self.last_server.client, is_repeatable)
    }

    /// Accounts for a server's connection that ended before any response, with `error` if it was reset.
    fn unanswered(
        &self,
        server: Socket,
        is_reused: bool,
        error: Option<io::Error>,
    ) -> SendError<NoResponse> {
        let client = self.client.borrow();
        let (cause, blame) = if !client.request.has_sent() {
            (Cause::Unprocessed, Blame::EndpointUnlessRetried)
        } else if is_reused {
            (Cause::ReusedConnectionLost, Blame::EndpointUnlessRetried)
        } else if error.is_some() {
            (Cause::NewConnectionReset, Blame::Endpoint)
        } else {
            (Cause::Failed, Blame::Endpoint)
        };
        SendError {
            cause,
            blame: if client.socket.has_ended() { Blame::Abandoned } else { blame },
            detail: error.map_or(NoResponse::Closed(server), NoResponse::Failed),
        }
    }
}
