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
};

use crate::{
    balance::{endpoint::Endpoint, in_flight::InFlight},
    http1::{
        exchange::{Answer, Client, End, Exchange},
        head,
    },
    net::{
        error::ConnectError,
        relay::{HalfDuplex, relay},
        socket::Socket,
    },
    outbound::{
        connection::{Connection, Error, Upstream},
        pod::WorkerPod,
        stack,
        stack::{
            policy::Cause,
            request::{Blame, Failure, Message, Request, Response, ResponseClass, SendError},
        },
    },
};

struct Http1Request<'a> {
    pod: &'a WorkerPod,
    head: head::Request,
    client: RefCell<Client<'a>>,
    /// The connection that was made before the client spoke, for the first attempt.
    preconnected: Cell<Option<Socket>>,
}

struct Http1Upstream {
    socket: Socket,
    /// Whether it has carried an earlier request, and been idle since.
    is_reused: bool,
}

/// How the client is to learn that there is no response.
enum NoResponse {
    /// The server closed in good order, and the client is to see just that.
    Closed(Socket),
    /// The client is to be reset.
    Failed(io::Error),
}

/// Takes the request at the front of what the client has sent to an endpoint, and the response back.
/// The result says whether the client's connection can take another request.
pub(crate) async fn forward(
    connection: &Connection,
    head: head::Request,
    client: Client<'_>,
    upstream: Option<Upstream>,
) -> Result<ControlFlow<()>, Error> {
    let pod = &*connection.pod;
    pod.budgets.deposit(connection.balancer.address);
    let (in_flight, socket) =
        upstream.map(|upstream| (upstream.in_flight, upstream.socket)).unzip();
    let client = Client { socket: client.socket, request: client.request };
    let message =
        Http1Request { pod, head, client: RefCell::new(client), preconnected: Cell::new(socket) };
    let request = Request::new(connection, message);
    request.preselected.set(in_flight);
    let result = stack::call(&request).await;
    let mut client = request.message.client.into_inner();
    match result {
        Ok(Response { body: mut exchange, mut in_flight, .. }) => {
            let end = poll_fn(|cx| exchange.poll_end(cx, &mut client)).await?;
            let next = match end {
                End::Reusable => ControlFlow::Continue(()),
                End::CloseAfterResponse => ControlFlow::Break(()),
                End::Pinned => {
                    in_flight.cancel_timer();
                    return relay_rest(client, &exchange.server, exchange.response.take_unsent())
                        .await;
                }
            };
            client.request.end();
            pod.http1.put(&in_flight.endpoint, exchange.server);
            Ok(next)
        }
        Err(Failure::Connect { error, .. }) => Err(error.into()),
        Err(Failure::Send { error, .. }) => match error.detail {
            NoResponse::Closed(server) => {
                relay_rest(client, &server, HalfDuplex::new(Vec::new())).await
            }
            NoResponse::Failed(error) => Err(error.into()),
        },
    }
}

/// Carries whatever else the two sides send as plain TCP.
async fn relay_rest(
    client: Client<'_>,
    server: &Socket,
    mut down: HalfDuplex,
) -> Result<ControlFlow<()>, Error> {
    let mut up = client.request.take_unsent();
    Box::pin(relay((client.socket, &mut up), (server, &mut down), |_| {})).await?;
    Ok(ControlFlow::Break(()))
}

impl Message for Http1Request<'_> {
    type Upstream = Http1Upstream;
    type Body = Exchange;
    type Error = NoResponse;

    const MAX_RESENDS: u8 = 2;

    fn is_idempotent(&self) -> bool {
        self.head.idempotent
    }

    fn can_replay(&self) -> bool {
        self.client.borrow().request.can_replay()
    }

    async fn checkout(
        &self,
        endpoint: &Arc<Endpoint>,
        is_first_attempt: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<Http1Upstream, ConnectError> {
        if let Some(socket) = self.preconnected.take() {
            return Ok(Http1Upstream { socket, is_reused: false });
        }
        // A server that has closed one idle connection has probably closed the others too, so a retry
        // gets a new one.
        if is_first_attempt {
            let peer = self.pod.workload.expected_peer(endpoint.backend.address.ip());
            if let Some(socket) = self.pod.http1.take(endpoint, peer.as_ref(), self.head.idempotent)
            {
                return Ok(Http1Upstream { socket, is_reused: true });
            }
        }
        Ok(Http1Upstream { socket: connect().await?, is_reused: false })
    }

    async fn send(
        &self,
        Http1Upstream { socket, is_reused }: Http1Upstream,
        in_flight: &mut InFlight,
    ) -> Result<(ResponseClass, Exchange), SendError<NoResponse>> {
        let mut exchange = Exchange::new(socket, self.head, self.client.borrow_mut().request);
        in_flight.start_timer();
        let answer = poll_fn(|cx| {
            exchange.poll_head(cx, &mut self.client.borrow_mut(), self.pod.drain.has_started())
        });
        match answer.await {
            Ok(Answer::Head { status }) => Ok((ResponseClass::of_status(status), exchange)),
            Ok(Answer::Unframed) => Ok((ResponseClass::Opaque, exchange)),
            Ok(Answer::None(error)) => Err(self.unanswered(exchange.server, is_reused, error)),
            Err(error) => Err(SendError {
                cause: Cause::Other,
                blame: Blame::Abandoned,
                detail: NoResponse::Failed(error),
            }),
        }
    }
}

impl Http1Request<'_> {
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
            (Cause::Other, Blame::Endpoint)
        };
        SendError {
            cause,
            // A server may well hang up on a client that has hung up itself.
            blame: if client.socket.has_ended() { Blame::Nobody } else { blame },
            detail: error.map_or(NoResponse::Closed(server), NoResponse::Failed),
        }
    }
}
