//! Waits for a connection's first bytes, which say what protocol it carries.
//!
//! [`super::serve`] calls it once for each connection. [`crate::detect`] reads the bytes.

use std::{future::poll_fn, io, sync::atomic::Ordering::Relaxed, time::Duration};

use rhumb_destination_core::AppProtocol;
use tokio::time::{sleep, timeout};

use super::{
    connection::{Connection, Error, Upstream},
    tcp,
};
use crate::{
    detect::{DetectedProtocol, is_http2_settings},
    handover::{
        message::{End, Kind},
        sender::HandedOver,
    },
    net::{
        options::FirstSpeaker,
        socket::{SCRATCH, Socket},
    },
};

/// How long the client of an HTTP port may be silent, before an endpoint is dialled anyway.
/// Chart templates name every port `http`, including those of servers that speak first.
const HTTP_CLIENT_TIMEOUT: Duration = Duration::from_millis(10);

/// How long a client has to show that it speaks HTTP/2, once the server has.
const HTTP2_PREFACE_TIMEOUT: Duration = Duration::from_millis(250);

/// Lets the side that speaks first decide the protocol, and reads the client's first bytes into `first`.
///
/// The server cannot speak before it is connected to, so an endpoint is dialled if the client is
/// silent, unless there is an `upstream` already. That connection is returned too.
pub(crate) async fn detect(
    connection: &Connection,
    client: &Socket,
    mut upstream: Option<Box<Upstream>>,
    first: &mut Vec<u8>,
) -> Result<(DetectedProtocol, Option<Box<Upstream>>), Error> {
    let app = connection.balancer.endpoint_set().options.app;
    // Under load the client has nearly always spoken already, and the runtime has not heard yet.
    SCRATCH.with_borrow_mut(|scratch| match client.recv_now(scratch) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        read => read.map(|count| first.extend_from_slice(&scratch[..count])),
    })?;
    if app == AppProtocol::Opaque {
        return Ok((DetectedProtocol::Tcp, upstream));
    }
    if !first.is_empty() {
        return Ok((DetectedProtocol::of(first), upstream));
    }
    // Dialling for each HTTP client would fill the pool, and never use it.
    let expects_http = app == AppProtocol::Http || connection.balancer.carried_http.load(Relaxed);
    let client_spoke =
        expects_http && timeout(HTTP_CLIENT_TIMEOUT, client.readable()).await.is_ok();
    if !client_spoke {
        let dialled = match upstream {
            Some(dialled) => dialled,
            None => tcp::dial(connection, FirstSpeaker::Either).await?.into(),
        };
        if has_server_spoken_first(connection, client, &dialled.socket).await? {
            return Ok((DetectedProtocol::Tcp, Some(dialled)));
        }
        upstream = Some(dialled);
    }
    poll_fn(|cx| client.poll_append(cx, first)).await?;
    Ok((DetectedProtocol::of(first), upstream))
}

/// Waits until either side speaks. That may take for ever, so the connection can move to the next agent meanwhile.
async fn has_server_spoken_first(
    connection @ Connection { pod, .. }: &Connection,
    client: &Socket,
    server: &Socket,
) -> io::Result<bool> {
    let mut is_retry = false;
    loop {
        let spoke = |has_server_spoken| {
            server.resume();
            Ok(has_server_spoken)
        };
        let turn = tokio::select! {
            biased;
            () = client.readable() => return spoke(false),
            () = server_speaks_first(server) => return spoke(true),
            turn = pod.handover_sender.turn([server], is_retry) => turn,
        };
        let send = async {
            let ends = vec![(client, End::default()), (server, End::default())];
            pod.handover_sender.send(turn?, connection.describe(Kind::Undetected), ends).await
        };
        if Box::pin(send).await.is_ok() {
            return Err(io::Error::other(HandedOver));
        }
        server.resume();
        is_retry = true;
    }
}

async fn server_speaks_first(server: &Socket) {
    server.readable().await;
    // An HTTP/2 server may speak first too, but its client does not wait for that.
    if is_http2_settings(server.peek(&mut [0; 9])) {
        sleep(HTTP2_PREFACE_TIMEOUT).await;
    }
}
