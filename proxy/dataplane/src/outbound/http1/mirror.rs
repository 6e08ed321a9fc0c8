//! A mirror's copy of an HTTP/1 request, as the stack sees it.
//!
//! It is all in memory, and nobody waits for its response. That is read only so that the connection can be used again.

use std::{future::poll_fn, io, sync::Arc};

use crate::{
    balance::{
        baseline::TrafficClass,
        endpoint::Endpoint,
        in_flight::{CallKind, InFlight},
    },
    http1::{
        head,
        head::Head,
        pool::{ClientId, IdleConn},
    },
    net::{error::ConnectError, socket::Socket},
    outbound::{
        connection::Connection,
        stack,
        stack::{
            policy::Cause,
            request::{Blame, Message, Request, ResponseClass, SendError},
        },
    },
};

struct MirrorRequest<'a> {
    connection: &'a Connection,
    client: ClientId,
    head: head::Request,
    bytes: Vec<u8>,
}

/// Sends the whole request in `bytes` to the connection's Service.
pub(crate) async fn send(connection: Connection, head: head::Request, bytes: Vec<u8>) {
    let client = ClientId::new(connection.profile.clone());
    let message = MirrorRequest { connection: &connection, client, head, bytes };
    let _ = stack::call(&Request::new(&connection, message)).await;
}

impl Message for MirrorRequest<'_> {
    /// A connection, and how many requests it has carried.
    type Upstream = (Socket, u32);
    type Body = ();
    type Error = ();

    const MAX_RESENDS: u8 = 1;

    fn is_idempotent(&self) -> bool {
        self.head.idempotent
    }

    fn can_replay(&self) -> bool {
        true
    }

    fn class(&self) -> (CallKind, TrafficClass) {
        (CallKind::Request, self.head.class)
    }

    async fn checkout(
        &self,
        endpoint: &Arc<Endpoint>,
        is_first_attempt: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<(Socket, u32), ConnectError> {
        let pooled =
            || self.connection.pod.take_pooled(endpoint, &self.client, self.head.idempotent);
        match is_first_attempt.then(pooled).flatten() {
            Some(idle) => Ok((idle.socket, idle.requests)),
            None => Ok((connect().await?, 0)),
        }
    }

    async fn send(
        &self,
        (server, earlier_requests): (Socket, u32),
        in_flight: &mut InFlight,
    ) -> Result<(ResponseClass, ()), SendError<()>> {
        in_flight.client_sent();
        let Ok((status, is_reusable)) = self.exchange(&server).await else {
            let cause =
                if earlier_requests > 0 { Cause::ReusedConnectionLost } else { Cause::Failed };
            return Err(SendError { cause, blame: Blame::EndpointUnlessRetried, detail: () });
        };
        let number = earlier_requests.saturating_add(1);
        in_flight.endpoint.keep_alive().seen_answered(number);
        let conn = IdleConn::new(in_flight.endpoint.clone(), server, number, &self.client);
        match is_reusable {
            true => self.connection.pod.http1.put(conn),
            false => conn.release(),
        }
        Ok((ResponseClass::of_status(status), ()))
    }
}

impl MirrorRequest<'_> {
    /// Returns the response's status, and whether the connection can take another request.
    async fn exchange(&self, server: &Socket) -> io::Result<(Option<u16>, bool)> {
        let read_more =
            async |bytes: &mut Vec<u8>| match poll_fn(|cx| server.poll_append(cx, bytes)).await? {
                0 => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
                _ => Ok(()),
            };
        server.send_all(&self.bytes).await?;
        let mut bytes = Vec::new();
        let (status, mut response) = loop {
            match head::response_to(&bytes, &self.head) {
                (_, Head::Partial) => read_more(&mut bytes).await?,
                (Some(..200), Head::Plain(interim)) => drop(bytes.drain(..interim.head_bytes)),
                (status, Head::Plain(response)) => break (status, response),
                (status, _) => return Ok((status, false)),
            }
        };
        loop {
            let has_excess = response.framing.take(&bytes) < bytes.len();
            if response.framing.is_done() || response.framing.is_lost() {
                let closes = response.closes || self.head.closes;
                return Ok((status, response.framing.is_done() && !has_excess && !closes));
            }
            bytes.clear();
            read_more(&mut bytes).await?;
        }
    }
}
