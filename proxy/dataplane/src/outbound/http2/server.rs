//! Accepts the streams of an HTTP/2 client, and gives each a task.
//!
//! Each task runs [`super::request`] or [`super::route`], so the streams of one connection are balanced separately.

use std::{future::poll_fn, io, rc::Rc, task::Poll, time::Duration};

use bytes::Bytes;
use h2::{Reason, RecvStream, server};
use http::{Method, Version};
use tokio::{sync::oneshot, task::JoinSet, time::timeout};
use tracing::Instrument;

use super::{
    request,
    response::Client,
    route,
    session::{NoServer, Session},
};
use crate::{
    clock::now,
    future::boxed,
    http2::{
        body::BodyPipe,
        fields,
        io::Http2Io,
        peer::GoAway,
        settings::{
            CONNECTION_WINDOW, MAX_CLIENT_STREAMS, MAX_HEADER_BYTES, MAX_SEND_BUFFER,
            STREAM_WINDOW, Settings,
        },
    },
    long_lived::LongLivedKind,
    net::socket::Socket,
    outbound::connection::{Connection, Error, Upstream},
    quota::{Limit, Permit, charge::BufferCharge},
    scheduler,
};

/// How long a client may take to follow its preface with its SETTINGS, before the defaults are assumed.
const CLIENT_SETTINGS_TIMEOUT: Duration = Duration::from_millis(250);

pub(crate) async fn serve(
    connection: &Rc<Connection>,
    client: Socket,
    first: Vec<u8>,
    upstream: Option<Box<Upstream>>,
) -> Result<(), Error> {
    let _counted =
        connection.pod.workload.long_lived.count(&connection.dialled, LongLivedKind::Http2);
    let session = Rc::new(Session::new(connection.clone()));
    let peer = session.pool.client();
    let mut io = Http2Io::to_client(client, peer.clone(), session.coalescer.clone(), &first)?;
    drop(first);
    // No one server speaks for a port whose requests may go to any backend, so the agent does.
    let speaks_for_itself = connection.has_other_backends();
    let connect = async {
        let _ = timeout(CLIENT_SETTINGS_TIMEOUT, peer.greeting.wait()).await;
        if speaks_for_itself {
            upstream.into_iter().for_each(|unused| unused.release());
            return Ok(Settings::default());
        }
        Box::pin(session.connect(upstream.map(|upstream| *upstream))).await
    };
    let connected = tokio::select! {
        biased;
        connected = connect => connected,
        ended = io.read_ahead() => return Ok(ended?),
    };
    let settings = match connected {
        Ok(settings) => settings,
        Err(NoServer::Unreachable(error)) => return Err(error.into()),
        Err(NoServer::Silent) => {
            return Err(io::Error::other("no endpoint sent its HTTP/2 settings").into());
        }
        Err(NoServer::NotHttp2(bytes)) => {
            io.socket.send_all(&bytes).await?;
            io.socket.disarm_reset();
            return Ok(());
        }
    };

    let mut builder = server::Builder::new();
    builder
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_CLIENT_STREAMS)
        .max_pending_accept_reset_streams(MAX_CLIENT_STREAMS as usize)
        .max_send_buffer_size(MAX_SEND_BUFFER);
    if settings.allows_extended_connect() || speaks_for_itself {
        builder.enable_connect_protocol();
    }
    io.pass_on(settings);
    let mut server = builder.handshake::<_, Bytes>(io).await?;
    peer.set_ping_pong(server.ping_pong());

    // In a task of its own, so that a stream's frames do not each poll it.
    let mut upkeep = JoinSet::new();
    let (tell, goaway) = oneshot::channel();
    upkeep.spawn_local(scheduler::scheduled(look_after(session.clone(), tell)));
    upkeep.spawn_local(scheduler::scheduled(session.coalescer.clone().run(now)));
    // GOAWAY goes out ahead of a refused stream's reset, or the client would send that again on this connection.
    let goaway = tokio::select! {
        biased;
        () = session.no_endpoints.notified() => None,
        goaway = goaway => goaway.ok(),
        result = accept(&mut server, &session) => return result,
    };
    match goaway.filter(|goaway| goaway.reason != Reason::NO_ERROR) {
        Some(GoAway { reason, debug_data }) => {
            peer.goaway_debug_data.replace(Some(debug_data));
            server.abrupt_shutdown(reason);
        }
        // The client connects again, and then sees the Service as it is now.
        None => server.graceful_shutdown(),
    }
    accept(&mut server, &session).await
}

/// Passes the client's pings on, and says when the client is to be sent GOAWAY.
async fn look_after(session: Rc<Session>, goaway: oneshot::Sender<GoAway>) {
    let watch = async {
        tokio::select! {
            frame = session.keep_connected() => drop(goaway.send(frame)),
            () = session.connection.pod.drain.started() => drop(goaway),
            // h2 cannot export a connection's state, so it cannot move.
            () = session.connection.pod.handover_sender.announced() => drop(goaway),
        }
    };
    let pings = session.pool.client().answer_pings(async || session.pool.ping_servers().await);
    tokio::join!(watch, pings);
}

/// Drives the client's connection to its end, and gives each stream a task.
async fn accept(
    server: &mut server::Connection<Http2Io, Bytes>,
    session: &Rc<Session>,
) -> Result<(), Error> {
    poll_fn(|cx| {
        while let Some((request, mut respond)) =
            std::task::ready!(server.poll_accept(cx)).transpose()?
        {
            let quota = &session.connection.pod.workload.quota;
            let Some(permit) = quota.stream() else {
                respond.send_reset(Reason::REFUSED_STREAM);
                continue;
            };
            let head_charge = BufferCharge::of(head_bytes(&request));
            if !quota.check_memory(Limit::StreamBytes) {
                respond.send_reset(Reason::ENHANCE_YOUR_CALM);
                continue;
            }
            let span = tracing::debug_span!("request", stream = respond.stream_id().as_u32());
            scheduler::spawn(
                forward(session.clone(), (permit, head_charge), request, respond).instrument(span),
            );
        }
        Poll::Ready(Ok(()))
    })
    .await
}

/// Carries one stream to its end.
async fn forward(
    session: Rc<Session>,
    _permits: (Permit, BufferCharge),
    request: http::Request<RecvStream>,
    mut respond: server::SendResponse<Bytes>,
) {
    let (head, body) = request.into_parts();
    let mut head = http::Request::from_parts(head, ());
    if head.uri().authority().is_none() {
        if head.method() == Method::CONNECT {
            return respond.send_reset(Reason::PROTOCOL_ERROR);
        }
        // h2 sends a request that has only `Host` if it is marked as converted from HTTP/1.
        *head.version_mut() = Version::HTTP_11;
    }
    let client = Client {
        upload: BodyPipe::new(body, true),
        respond,
        interim_responses: 0,
        awaited: Some(session.coalescer.await_response()),
    };
    let routes = session.connection.routes();
    // Boxed, since spawning copies a task several times.
    match session.connection.table(&routes) {
        Some(table) => boxed(|| route::forward(&session, table, head, client)).await,
        None => boxed(|| request::forward(&session, head, client)).await,
    }
}

/// About how much memory a request's head takes.
fn head_bytes(request: &http::Request<RecvStream>) -> usize {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    target + fields::size(request.headers())
}
