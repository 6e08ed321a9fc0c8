//! A connection that is carried whole, to one endpoint, without being parsed.
//!
//! That is any protocol other than HTTP, and any HTTP/1 connection from its first unusual request on.

use std::{convert::Infallible, sync::Arc};

use super::{
    connection::{Connection, Error, Upstream},
    stack,
    stack::request::{Failure, Message, Request, ResponseClass, SendError},
};
use crate::{
    balance::{
        endpoint::Endpoint,
        in_flight::InFlight,
        outcome::{Outcome, is_failure_status},
        service::ServiceBalancer,
    },
    net::{
        error::ConnectError,
        options::FirstSpeaker,
        relay,
        relay::{HalfDuplex, ServerEvent},
        socket::Socket,
    },
};

/// What the balancer is to learn from a relayed connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LatencyProbe {
    /// How soon the server's first bytes come.
    FirstBytes,
    /// How soon the server's first bytes come, and the HTTP/1 status in them.
    HttpStatus,
}

/// A TCP connection as the stack sees it: it needs a new connection, and has nothing to send yet.
struct TcpConnect(FirstSpeaker);

impl Message for TcpConnect {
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
        self.0
    }

    async fn checkout(
        &self,
        _: &Arc<Endpoint>,
        _: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<Socket, ConnectError> {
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
    let request = Request::new(connection, TcpConnect(first_speaker));
    match stack::call(&request).await {
        Ok(response) => Ok(Upstream { in_flight: response.in_flight, socket: response.body }),
        Err(Failure::Connect { error, .. }) => Err(error),
        Err(Failure::Send { error, .. }) => match error.detail {},
    }
}

/// Carries the rest of the connection unchanged. `unsent` is what has been read from the client so far.
pub(crate) async fn serve(
    connection: &Connection,
    client: &Socket,
    unsent: Vec<u8>,
    upstream: Option<Upstream>,
    probe: LatencyProbe,
) -> Result<(), Error> {
    let Upstream { mut in_flight, socket: server } = match upstream {
        Some(upstream) => upstream,
        None => {
            let first_speaker =
                if unsent.is_empty() { FirstSpeaker::Either } else { FirstSpeaker::Client };
            Box::pin(dial(connection, first_speaker)).await?
        }
    };
    in_flight.start_timer();
    // Only the first that the server does is recorded.
    let mut probe = Some(probe);
    let observe = |event: ServerEvent<'_>| {
        if let Some(probe) = probe.take() {
            record(&mut in_flight, &connection.balancer, probe, event);
        }
    };
    let (mut up, mut down) = (HalfDuplex::new(unsent), HalfDuplex::new(Vec::new()));
    let result = relay::relay((client, &mut up), (&server, &mut down), observe).await;
    // Silence says nothing about the server: some protocols never answer.
    in_flight.cancel_timer();
    Ok(result?)
}

fn record(
    in_flight: &mut InFlight,
    balancer: &ServiceBalancer,
    probe: LatencyProbe,
    event: ServerEvent<'_>,
) {
    match (event, probe) {
        (ServerEvent::EndedFirst, _) => balancer.record(&in_flight.endpoint, Outcome::Refused),
        (ServerEvent::Bytes(_), LatencyProbe::FirstBytes) => {
            in_flight.stop_timer();
            balancer.record(&in_flight.endpoint, Outcome::Answered);
        }
        (ServerEvent::Bytes(bytes), LatencyProbe::HttpStatus) => {
            in_flight.record_request(balancer, status(bytes).is_some_and(is_failure_status));
        }
    }
}

fn status(response: &[u8]) -> Option<u16> {
    str::from_utf8(response.strip_prefix(b"HTTP/1.")?.get(2..5)?).ok()?.parse().ok()
}
