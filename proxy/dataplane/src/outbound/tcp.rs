//! A connection that is carried whole, to one endpoint, without being parsed.
//!
//! That is any protocol other than HTTP, and any HTTP/1 connection from its first unusual request on.

use std::{convert::Infallible, pin::pin, sync::Arc};

use rhumb_traffic::CallError;

use super::{
    connection::{Connection, Error, Upstream},
    pod::WorkerPod,
    record::RequestRecord,
    stack,
    stack::request::{Failure, Message, Request, Response, ResponseClass, SendError},
};
use crate::{
    balance::{
        baseline::TrafficClass,
        endpoint::Endpoint,
        first_reply::FirstReply,
        in_flight::{CallKind, InFlight},
    },
    clock::now,
    handover::sender::HandedOver,
    net::{
        app_socket::{alongside, follow_options},
        error::ConnectError,
        options::FirstSpeaker,
        relay::{HalfDuplex, RelayEvent},
        socket::Socket,
    },
    pod_calls::ConnectionMeter,
};

/// A TCP connection as the stack sees it: it needs a new connection, and has nothing to send yet.
struct TcpConnect<'a> {
    pod: &'a WorkerPod,
    first_speaker: FirstSpeaker,
}

impl Message for TcpConnect<'_> {
    type Upstream = Socket;
    type Body = Socket;
    type Error = Infallible;

    const MAX_RESENDS: u8 = 0;

    fn is_idempotent(&self) -> bool {
        false
    }

    fn can_replay(&self) -> bool {
        true
    }

    fn first_speaker(&self) -> FirstSpeaker {
        self.first_speaker
    }

    async fn checkout(
        &self,
        endpoint: &Arc<Endpoint>,
        _: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<Socket, ConnectError> {
        self.pod.http1.make_room(endpoint);
        connect().await
    }

    async fn send(
        &self,
        socket: Socket,
        _: &mut InFlight,
    ) -> Result<(ResponseClass, Socket), SendError<Infallible>> {
        Ok((ResponseClass::Opaque, socket))
    }
}

/// Connects to an endpoint, or to another if that fails.
pub(crate) async fn dial(
    connection: &Connection,
    first_speaker: FirstSpeaker,
) -> Result<Upstream, ConnectError> {
    let request = Request::new(connection, TcpConnect { pod: &connection.pod, first_speaker });
    match stack::call(&request).await {
        Ok(Response { mut in_flight, body: socket, .. }) => {
            in_flight.set_idle(true);
            Ok(Upstream { in_flight, socket, connected_at: now() })
        }
        Err(Failure::Connect { error, .. }) => Err(error),
        Err(Failure::Send { error, .. }) => match error.detail {},
        Err(Failure::Timeout { .. }) => Err(ConnectError::NoEndpoints),
    }
}

/// Carries the rest of the connection unchanged. `unsent` is what has been read from the client so far. If that
/// starts with an HTTP/1 request, `request` is its record.
pub(crate) async fn serve(
    connection: &Connection,
    client: &Socket,
    unsent: Vec<u8>,
    upstream: Option<Box<Upstream>>,
    request: Option<Box<RequestRecord<'_>>>,
) -> Result<(), Error> {
    let (server, mut observer) =
        Box::pin(connect(connection, unsent.len(), upstream, request)).await?;
    let (mut up, mut down) = (HalfDuplex::new(unsent), HalfDuplex::new(Vec::new()));
    let observe = |event: RelayEvent<'_>| observer.observe(&server, event);
    let result = {
        // Pinned here, since each function that took it by value would hold a copy, in every idle connection's task.
        let relay = pin!(connection.relay((client, &mut up), (&server, &mut down), observe));
        following_options(connection, client, &server, relay).await
    };
    if result.as_ref().is_err_and(HandedOver::is) {
        observer.handed_over();
    }
    Ok(result?)
}

/// Connects, unless there is an `upstream` already, and starts to time and count the connection.
async fn connect<'a>(
    connection: &'a Connection,
    unsent_bytes: usize,
    upstream: Option<Box<Upstream>>,
    request: Option<Box<RequestRecord<'a>>>,
) -> Result<(Socket, Observer<'a>), ConnectError> {
    let first_speaker = if unsent_bytes == 0 { FirstSpeaker::Either } else { FirstSpeaker::Client };
    let upstream = match upstream {
        Some(upstream) => Ok(*upstream),
        None => dial(connection, first_speaker).await,
    };
    if let Ok(upstream) = &upstream {
        connection.endpoint.set(Some(upstream.in_flight.endpoint.backend.address));
        connection.pod.kernel_ports.note_proxied(&connection.balancer);
    }
    if let Some(request) = &request {
        connection.endpoint.get().inspect(|endpoint| request.attempt(*endpoint));
        match &upstream {
            Ok(upstream) => request.connected(upstream.socket.peer().is_some()),
            Err(_) => request.failed(CallError::Unreachable),
        }
    }
    let Upstream { mut in_flight, socket, connected_at } = upstream?;
    let meter = request.is_none().then(|| connection.meter(Some(&socket)).opened());
    if request.is_some() {
        in_flight.classify(CallKind::Request, connection.class(TrafficClass::default()));
    }
    let reply = FirstReply::new(in_flight, connected_at);
    let mut observer = Observer { connection, reply, has_server_acted: false, request, meter };
    if unsent_bytes > 0 {
        observer.observe(&socket, RelayEvent::ClientSent(unsent_bytes as u64));
    }
    Ok((socket, observer))
}

/// Runs a relay, and meanwhile gives `server` the options that the client's socket has got since it connected.
pub(crate) fn following_options<T>(
    connection: &Connection,
    client: &Socket,
    server: &Socket,
    relay: impl Future<Output = T>,
) -> impl Future<Output = T> {
    let ends = || Some((connection.pod.workload.sockets.own_address(client)?, connection.dialled));
    alongside(relay, move || follow_options(&connection.pod.workload.sockets, ends, server))
}

/// Counts a relayed connection's bytes, and times it until the server first does something.
struct Observer<'a> {
    connection: &'a Connection,
    reply: FirstReply,
    has_server_acted: bool,
    /// The HTTP/1 request that the connection starts with, until the server has acted.
    request: Option<Box<RequestRecord<'a>>>,
    /// None for HTTP/1, unless it has become a tunnel.
    meter: Option<ConnectionMeter>,
}

impl Observer<'_> {
    fn observe(&mut self, server: &Socket, event: RelayEvent<'_>) {
        self.meter.iter().for_each(|meter| meter.observe(&event));
        if self.has_server_acted {
            return;
        }
        let reply = &mut self.reply;
        match (event, &self.request) {
            (RelayEvent::ClientSent(_), _) => return reply.in_flight.client_sent(),
            (RelayEvent::ClientEnded, _) => return self.client_left(),
            (RelayEvent::ServerCarried(_), _) => return,
            _ if !reply.is_due() => {}
            (RelayEvent::ServerEndedFirst, request) => {
                reply.server_ended();
                request.iter().for_each(|request| request.failed(CallError::Reset));
                self.meter.iter().for_each(ConnectionMeter::failed);
            }
            (RelayEvent::ServerSent(bytes), Some(request)) => {
                let status = status(bytes);
                let has_failed = status.is_some_and(rhumb_traffic::Response::is_failure_status);
                reply.in_flight.record_request(has_failed);
                request.responded(status, None);
                self.meter = (status == Some(101)).then(|| self.connection.meter(Some(server)));
            }
            (RelayEvent::ServerSent(bytes), None) => reply.server_sent(bytes),
        }
        reply.in_flight.set_idle(true);
        (self.has_server_acted, self.request) = (true, None);
    }

    /// The client has not given up, and the server's answer will go to the next agent.
    fn handed_over(&mut self) {
        self.has_server_acted = true;
        self.reply.in_flight.cancel_timer();
        self.request.iter().for_each(|request| request.responded(None, None));
    }

    fn client_left(&mut self) {
        match self.has_server_acted || self.request.is_some() {
            true => self.reply.in_flight.client_ended(),
            false => self.reply.client_left(),
        }
        if self.reply.in_flight.is_abandoned() {
            self.request.iter().for_each(|request| request.finish());
        }
    }
}

impl Drop for Observer<'_> {
    fn drop(&mut self) {
        self.client_left();
    }
}

fn status(response: &[u8]) -> Option<u16> {
    str::from_utf8(response.strip_prefix(b"HTTP/1.")?.get(2..5)?).ok()?.parse().ok()
}
