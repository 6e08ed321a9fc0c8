//! A mirror's copy of an HTTP/2 request, as the stack sees it.
//!
//! Copies have a pool of their own. So a mirror's pings, limits and GOAWAY never reach the client.

use std::{rc::Rc, sync::Arc};

use bytes::Bytes;
use h2::client::SendRequest;

use super::{response::head_class, session::needs};
use crate::{
    balance::{
        baseline::TrafficClass,
        endpoint::Endpoint,
        in_flight::{CallKind, InFlight},
    },
    clock::now,
    http2::{
        body::Recording,
        pool::{Pool, StreamSlot},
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
    pool: Rc<Pool>,
    head: http::Request<()>,
    body: Recording,
}

/// Sends a whole request to the connection's Service.
pub(crate) async fn send(
    connection: Connection,
    pool: Rc<Pool>,
    head: http::Request<()>,
    body: Recording,
) {
    pool.sweep(now(), connection.pod.is_short_of_descriptors());
    let message = MirrorRequest { connection: &connection, pool, head, body };
    let _ = stack::call(&Request::new(&connection, message)).await;
}

impl Message for MirrorRequest<'_> {
    type Upstream = (StreamSlot, SendRequest<Bytes>);
    type Body = ();
    type Error = ();

    const MAX_RESENDS: u8 = 0;

    fn is_idempotent(&self) -> bool {
        false
    }

    fn can_replay(&self) -> bool {
        true
    }

    fn class(&self) -> (CallKind, TrafficClass) {
        (
            CallKind::Request,
            TrafficClass::of_request(self.head.method().as_str(), self.head.uri().path()),
        )
    }

    async fn checkout(
        &self,
        endpoint: &Arc<Endpoint>,
        _is_first_attempt: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<Self::Upstream, ConnectError> {
        let slot =
            self.pool.reserve(endpoint, needs(self.connection, endpoint, self.head.headers()));
        let sender = slot.sender(connect).await?;
        Ok((slot, sender))
    }

    async fn send(
        &self,
        (slot, mut sender): Self::Upstream,
        in_flight: &mut InFlight,
    ) -> Result<(ResponseClass, ()), SendError<()>> {
        slot.used_at.set(Some(now()));
        in_flight.client_sent();
        let exchange = async {
            let (response, mut upload) =
                sender.send_request(self.head.clone(), self.body.is_empty())?;
            self.body.send(&mut upload);
            let (head, mut body) = response.await?.into_parts();
            // Ending the stream early would cancel the mirror's work.
            while let Some(data) = body.data().await {
                body.flow_control().release_capacity(data?.len())?;
            }
            Ok(head_class(head.status, &head.headers))
        };
        exchange.await.map(|class| (class, ())).map_err(|error: h2::Error| {
            if !error.is_reset() {
                slot.close();
            }
            SendError { cause: Cause::Failed, blame: Blame::Endpoint, detail: () }
        })
    }
}
