//! Accepts the streams of an HTTP/2 client, and gives each a task.
//!
//! Each task runs [`super::request`], so the streams of one connection are balanced separately.

use std::{future::poll_fn, rc::Rc, task::Poll, time::Duration};

use h2::{Reason, server};
use tokio::sync::Notify;
use tracing::Instrument;

use super::request::forward;
use crate::{
    http2::{
        body::Chunk,
        settings::{
            CONNECTION_WINDOW, MAX_CLIENT_STREAMS, MAX_HEADER_BYTES, MAX_SEND_BUFFER, STREAM_WINDOW,
        },
    },
    net::{io::SocketIo, socket::Socket},
    outbound::connection::{Connection, Error, Upstream},
    quota::Limit,
};

pub(crate) async fn serve(
    connection: &Rc<Connection>,
    client: Socket,
    first: Vec<u8>,
    upstream: Option<Upstream>,
) -> Result<(), Error> {
    if let Some(Upstream { in_flight, socket }) = upstream {
        let slot = connection.pod.http2.reserve(&in_flight.endpoint, socket.peer().cloned());
        socket.disarm_reset();
        // The pool keeps it if it has none. If it is no good, the first request will find out.
        // One poll is enough, unless another stream is connecting, and that is not waited for.
        let _ = tokio::time::timeout(Duration::ZERO, slot.sender(async || Ok(socket))).await;
    }
    let mut server = server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_CLIENT_STREAMS)
        .max_pending_accept_reset_streams(MAX_CLIENT_STREAMS as usize)
        .max_send_buffer_size(MAX_SEND_BUFFER)
        .handshake::<_, Chunk>(SocketIo { socket: client, unread: first })
        .await?;
    let no_endpoints = Rc::new(Notify::new());
    tokio::select! {
        biased;
        result = accept(&mut server, connection, &no_endpoints) => return result,
        () = connection.pod.drain.started() => {}
        () = no_endpoints.notified() => {}
    }
    // GOAWAY makes the client connect again, and it then sees the Service as it is now.
    server.graceful_shutdown();
    accept(&mut server, connection, &no_endpoints).await
}

/// Drives the client's connection to its end, and gives each stream a task.
async fn accept(
    server: &mut server::Connection<SocketIo, Chunk>,
    connection: &Rc<Connection>,
    no_endpoints: &Rc<Notify>,
) -> Result<(), Error> {
    poll_fn(|cx| {
        while let Some((request, mut respond)) =
            std::task::ready!(server.poll_accept(cx)).transpose()?
        {
            let Some(permit) = connection.pod.workload.quota.permit(Limit::Streams) else {
                respond.send_reset(Reason::REFUSED_STREAM);
                continue;
            };
            let span = tracing::debug_span!("request", stream = respond.stream_id().as_u32());
            let stream =
                forward(connection.clone(), no_endpoints.clone(), permit, request, respond);
            tokio::task::spawn_local(stream.instrument(span));
        }
        Poll::Ready(Ok(()))
    })
    .await
}
