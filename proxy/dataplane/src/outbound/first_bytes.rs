//! Waits for a connection's first bytes, which say what protocol it carries.
//!
//! [`super::serve`] calls it once for each connection. [`crate::detect`] reads the bytes.

use std::{
    future::{pending, poll_fn},
    io,
    time::Duration,
};

use futures_util::FutureExt;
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
        error::ConnectError,
        options::FirstSpeaker,
        socket::{SCRATCH, Socket},
    },
};

/// How long the client of an HTTP port may be silent, before an endpoint is dialled anyway.
/// Chart templates name every port `http`, including those of servers that speak first.
const HTTP_CLIENT_TIMEOUT: Duration = Duration::from_millis(10);

/// How long a client has to show that it speaks HTTP/2, once the server has.
const HTTP2_PREFACE_TIMEOUT: Duration = Duration::from_millis(250);

/// On a port with routes, how long a client may take to show whether it speaks HTTP.
const UNDECIDED_TIMEOUT: Duration = Duration::from_secs(10);

/// On a port with routes, how long a dial may go on once the client has spoken. One that is given up is reset, and
/// its server may have accepted it already.
const DIAL_GRACE_PERIOD: Duration = Duration::from_millis(100);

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
    // Dialling for each HTTP client would fill the pool, and never use it.
    let expects_http = connection.balancer.expects_http();
    if first.is_empty() {
        let client_spoke =
            expects_http && timeout(HTTP_CLIENT_TIMEOUT, client.readable()).await.is_ok();
        if !client_spoke {
            upstream = match upstream {
                None if connection.has_other_backends() => {
                    dial_if_possible(connection, client).await
                }
                None => Some(tcp::dial(connection, FirstSpeaker::Either).await?.into()),
                dialled => dialled,
            };
            let has_server_spoken = match &upstream {
                Some(dialled) => {
                    has_server_spoken_first(connection, client, &dialled.socket).await?
                }
                None => Box::pin(wait_with_no_server(connection, client, expects_http))
                    .await
                    .map(|()| false)?,
            };
            if has_server_spoken {
                return Ok((DetectedProtocol::Tcp, upstream));
            }
        }
        poll_fn(|cx| client.poll_append(cx, first)).await?;
    }
    let protocol = match connection.is_routed() {
        true => read_until_decided(client, first, expects_http).await?,
        false => DetectedProtocol::of(first),
    };
    Ok((protocol, upstream))
}

/// Reads on while the first bytes could be the start of a request. If the rest is slow to come, the port decides.
async fn read_until_decided(
    client: &Socket,
    first: &mut Vec<u8>,
    expects_http: bool,
) -> io::Result<DetectedProtocol> {
    loop {
        if let Some(protocol) = DetectedProtocol::on_routed_port(first, expects_http) {
            return Ok(protocol);
        }
        match timeout(UNDECIDED_TIMEOUT, poll_fn(|cx| client.poll_append(cx, first))).await {
            Ok(Ok(0)) => return Ok(DetectedProtocol::Tcp),
            Ok(read) => drop(read?),
            Err(_) if expects_http => return Ok(DetectedProtocol::Http1),
            Err(_) => return Ok(DetectedProtocol::Tcp),
        }
    }
}

/// For a port with routes, whose own endpoints may be gone while its backends' are not.
async fn dial_if_possible(connection: &Connection, client: &Socket) -> Option<Box<Upstream>> {
    if client.readable().now_or_never().is_some() {
        return None;
    }
    let give_up = async {
        client.readable().await;
        sleep(DIAL_GRACE_PERIOD).await;
    };
    tokio::select! {
        biased;
        dialled = tcp::dial(connection, FirstSpeaker::Either) => dialled.ok().map(Box::new),
        () = Box::pin(give_up) => None,
    }
}

/// Waits until the client speaks, or the connection has moved to the next agent.
async fn wait_with_no_server(
    connection: &Connection,
    client: &Socket,
    expects_http: bool,
) -> Result<(), Error> {
    let handover_sender = &connection.pod.handover_sender;
    tokio::select! {
        biased;
        () = client.readable() => Ok(()),
        // The client may be waiting for a greeting, which nobody is going to send.
        () = sleep(UNDECIDED_TIMEOUT), if !expects_http => Err(ConnectError::NoEndpoints.into()),
        Ok(turn) = handover_sender.turn([], false) => {
            let ends = vec![(client, End::default())];
            match handover_sender.send(turn, connection.describe(Kind::Undetected), ends).await {
                Ok(()) => Err(io::Error::other(HandedOver).into()),
                Err(_) => Ok(()),
            }
        }
    }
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
            () = server_speaks_first(connection, server) => return spoke(true),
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

async fn server_speaks_first(connection: &Connection, server: &Socket) {
    server.readable().await;
    // An HTTP/2 server may speak first too, but its client does not wait for that.
    if is_http2_settings(server.peek(&mut [0; 9])) {
        sleep(HTTP2_PREFACE_TIMEOUT).await;
        // Relayed as TCP, its requests would escape the routes.
        if connection.is_routed() {
            pending().await
        }
    }
}
