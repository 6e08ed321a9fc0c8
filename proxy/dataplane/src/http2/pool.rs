//! One client's HTTP/2 connections to endpoints.
//!
//! No two clients share a connection. Settings, pings, limits and GOAWAY all apply to a whole connection,
//! and mean what they would with no mesh only if it is one client's.
//!
//! The outbound stack takes a [`StreamSlot`] from here for each request, and adds a connection when all
//! are full.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    io,
    ops::Deref,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use h2::client::{Builder, SendRequest};
use rhumb_policy::Identity;
use tokio::{
    sync::{Notify, OnceCell},
    time::{sleep, timeout},
};

use super::{
    io::Http2Io,
    peer::{Greeting, Peer},
    settings::{CONNECTION_WINDOW, MAX_HEADER_BYTES, MAX_SEND_BUFFER, STREAM_WINDOW},
};
use crate::{
    balance::endpoint::{Endpoint, EndpointId},
    clock::{Seconds, Time, now},
    net::{error::ConnectError, socket::Socket},
    scheduler,
};

/// The most streams on one connection, so that stalled ones can never fill its window.
const MAX_STREAMS: usize = 100;
/// How long an unused connection is kept, unless it is the client's last.
const IDLE_TIMEOUT: Seconds = 30.0;
/// A frozen server is found by these even if its client sends no pings. gRPC servers hang up on a peer
/// that pings more often than every five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(330);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// The connections of one client.
#[derive(Default)]
pub(crate) struct Pool {
    conns: RefCell<BTreeMap<EndpointId, Vec<Rc<PooledConn>>>>,
    shared: Rc<Shared>,
}

/// What a pool's connections know of their client and of each other.
#[derive(Default)]
struct Shared {
    client: Rc<Peer>,
    /// How many pings the client has sent since any server last sent it part of a response.
    client_pings: Cell<u32>,
    /// The limit of the latest server, which a new connection assumes until its own server has spoken.
    max_streams: Cell<Option<usize>>,
    changed: Notify,
}

/// What must be true of a connection for a request to go on it.
#[derive(PartialEq)]
pub(crate) struct Needs {
    /// Who the server must have proved to be. None for plaintext.
    pub(crate) peer: Option<Identity>,
    /// Whether it puts back the fields that were escaped.
    pub(crate) restores: bool,
}

/// A connection, made by the first stream that needs it.
pub(crate) struct PooledConn {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) state: Rc<ConnState>,
    needs: Needs,
    shared: Rc<Shared>,
    sender: OnceCell<Result<SendRequest<Bytes>, ConnectError>>,
    /// How many streams it has now.
    streams: Cell<usize>,
    /// When it last began or ended a request. None if it has carried none.
    pub(crate) used_at: Cell<Option<Time>>,
    opened_at: Time,
    /// How many of the client's pings the server has been sent since it last sent part of a response.
    pings: Cell<u32>,
}

/// What the task that drives a connection finds out.
#[derive(Default)]
pub(crate) struct ConnState {
    pub(crate) server: Rc<Peer>,
    /// The server's limit, once it has spoken.
    max_streams: Cell<Option<usize>>,
    is_closing: Cell<bool>,
    /// Whether the server has ended it, other than because the agent there is leaving.
    is_ended_by_server: Cell<bool>,
    last_stream_ended: Notify,
}

/// One stream's place on a connection, which it holds until it is dropped.
pub(crate) struct StreamSlot(Rc<PooledConn>);

impl Pool {
    /// The client.
    pub(crate) fn client(&self) -> &Rc<Peer> {
        &self.shared.client
    }

    /// A place for one more stream, on a connection that may not have been made yet.
    pub(crate) fn reserve(&self, endpoint: &Arc<Endpoint>, needs: Needs) -> StreamSlot {
        let mut conns = self.conns.borrow_mut();
        let conns = conns.entry(endpoint.id).or_default();
        // The endpoint has started or stopped accepting mTLS since these were made.
        conns.iter().filter(|conn| conn.needs.peer != needs.peer).for_each(|conn| conn.close());
        let conn = match conns.iter().find(|conn| conn.needs == needs && conn.has_room()) {
            Some(conn) => conn.clone(),
            None => {
                let conn = Rc::new(PooledConn::new(endpoint.clone(), needs, self.shared.clone()));
                conns.push(conn.clone());
                self.shared.changed.notify_one();
                conn
            }
        };
        conn.streams.update(|count| count + 1);
        StreamSlot(conn)
    }

    /// Of the connections that can take a stream, the one that was used last.
    pub(crate) fn latest(&self) -> Option<Rc<PooledConn>> {
        let open = self.all().into_iter().filter(|conn| conn.is_connected() && !conn.is_closing());
        open.max_by(|a, b| a.last_active().total_cmp(&b.last_active()))
    }

    /// How many connections there are, with those that are being made or are closing.
    pub(crate) fn len(&self) -> usize {
        self.conns.borrow().values().map(Vec::len).sum()
    }

    /// Waits until a connection has been added, or has begun or finished closing.
    pub(crate) async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    /// Lets go of the connections that are no longer wanted, and returns those that their servers ended.
    ///
    /// If `is_short` of descriptors, an unused one does not wait for its timeout.
    /// h2 sends GOAWAY by itself, once a connection's sender is dropped and its last stream has ended.
    pub(crate) fn sweep(&self, now: Time, is_short: bool) -> Vec<Rc<PooledConn>> {
        // One is always kept, as the client's link to a server.
        let latest = self.latest();
        let is_unwanted = |conn: &mut Rc<PooledConn>| {
            let is_spare = latest.as_ref().is_none_or(|latest| !Rc::ptr_eq(latest, conn))
                && (is_short
                    || conn.endpoint.is_retired()
                    || now - conn.last_active() > IDLE_TIMEOUT);
            let is_unused = conn.streams.get() == 0 && (conn.is_closing() || is_spare);
            is_unused || conn.state.is_ended_by_server.get()
        };
        let mut removed = Vec::new();
        self.conns.borrow_mut().retain(|_, conns| {
            removed.extend(conns.extract_if(.., is_unwanted));
            !conns.is_empty()
        });
        removed.retain(|conn| {
            conn.state.is_ended_by_server.get() || conn.state.server.goaway.borrow().is_some()
        });
        removed
    }

    /// Passes a ping of the client's on, and waits for the answers.
    ///
    /// It goes to the servers that the client is waiting on, or else to the one that it used last. A gRPC
    /// server counts the pings that come between its responses, and hangs up on too many. So none is
    /// sent a longer run of them than it would be if it were the client's only server.
    pub(crate) async fn ping_servers(&self) {
        self.shared.client_pings.update(|count| count.saturating_add(1));
        let mut servers = self.all();
        servers.retain(|conn| conn.streams.get() > 0);
        if servers.is_empty() {
            servers.extend(self.latest());
        }
        servers.retain(|conn| conn.pings.get() < self.shared.client_pings.get());
        servers.iter().for_each(|conn| conn.pings.update(|count| count + 1));
        let has_others = self.len() > 1;
        // The connections themselves are not held, or a frozen server's could not be let go.
        let pings = servers
            .into_iter()
            .map(|conn| (conn.state.clone(), has_others && conn.streams.get() > 0));
        join_all(pings.map(async |(state, may_be_left)| {
            tokio::select! {
                () = state.server.ping() => {}
                // The client no longer waits for this server, and must not give up on the others because of it.
                () = state.last_stream_ended.notified(), if may_be_left => {}
            }
        }))
        .await;
    }

    fn all(&self) -> Vec<Rc<PooledConn>> {
        self.conns.borrow().values().flatten().cloned().collect()
    }
}

impl StreamSlot {
    pub(crate) fn has_mtls(&self) -> bool {
        self.needs.peer.is_some()
    }
}

impl Deref for StreamSlot {
    type Target = PooledConn;

    fn deref(&self) -> &PooledConn {
        &self.0
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        self.streams.update(|count| count - 1);
        if self.streams.get() > 0 {
            return;
        }
        self.state.last_stream_ended.notify_waiters();
        if self.is_closing() || !self.is_connected() {
            self.close();
        }
    }
}

impl PooledConn {
    fn new(endpoint: Arc<Endpoint>, needs: Needs, shared: Rc<Shared>) -> Self {
        let (state, sender, streams, used_at, pings) = Default::default();
        Self { endpoint, state, needs, shared, sender, streams, used_at, opened_at: now(), pings }
    }

    /// The way to send on this connection. `connect` is awaited only if there is none yet.
    pub(crate) async fn sender(
        &self,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<SendRequest<Bytes>, ConnectError> {
        let open = || Box::pin(async { self.handshake(connect().await?).await });
        let sender = self.sender.get_or_init(open).await.clone();
        if sender.is_err() {
            self.close();
        }
        sender
    }

    /// Notes that the server has sent part of a response.
    pub(crate) fn heard_response(&self) {
        self.pings.set(0);
        self.shared.client_pings.set(0);
    }

    /// Gives the connection no more streams.
    pub(crate) fn close(&self) {
        self.state.is_closing.set(true);
        self.shared.changed.notify_one();
    }

    pub(crate) fn last_active(&self) -> Time {
        self.used_at.get().unwrap_or(self.opened_at)
    }

    fn is_connected(&self) -> bool {
        self.sender.initialized()
    }

    fn is_closing(&self) -> bool {
        self.state.is_closing.get()
    }

    fn has_room(&self) -> bool {
        let limit = self.state.max_streams.get().or(self.shared.max_streams.get());
        // A server that takes no stream for now would take none on another connection either.
        !self.is_closing()
            && self.streams.get() < limit.unwrap_or(MAX_STREAMS).clamp(1, MAX_STREAMS)
    }

    async fn handshake(&self, socket: Socket) -> Result<SendRequest<Bytes>, ConnectError> {
        let (state, shared) = (self.state.clone(), self.shared.clone());
        let leaving = socket.peer_is_leaving().unwrap_or_default();
        let settings = shared.client.settings();
        let mut builder = Builder::new();
        builder
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(shared.max_streams.get().unwrap_or(MAX_STREAMS).max(1))
            .max_concurrent_streams(MAX_STREAMS as u32)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_send_buffer_size(MAX_SEND_BUFFER)
            .enable_push(settings.allows_push());
        let mut io = Http2Io::to_server(socket, state.server.clone(), self.needs.restores);
        io.pass_on(settings);
        let failed = |error| {
            ConnectError::Endpoint(self.endpoint.backend.address, io::Error::other(error).into())
        };
        let (sender, mut driver) = builder.handshake(io).await.map_err(failed)?;
        state.server.set_ping_pong(driver.ping_pong());

        scheduler::spawn(async move {
            let drive = poll_fn(|cx| {
                let ended = Pin::new(&mut driver).poll(cx).map(drop);
                if state.server.greeting.initialized() {
                    state.max_streams.set(Some(driver.max_concurrent_send_streams()));
                    shared.max_streams.set(state.max_streams.get());
                }
                let is_closing = leaving.get() || state.server.goaway.borrow().is_some();
                if is_closing && !state.is_closing.replace(true) {
                    shared.changed.notify_one();
                }
                ended
            });
            tokio::select! {
                biased;
                () = drive => {}
                _ = state.server.answer_pings(async || shared.client.ping().await) => {}
                () = frozen(&state.server) => {}
            }
            let _ = state.server.greeting.set(Greeting::None);
            state.is_closing.set(true);
            state.is_ended_by_server.set(!leaving.get());
            shared.changed.notify_one();
        });
        Ok(sender)
    }
}

/// Returns once the server has left one of the agent's own pings unanswered.
async fn frozen(server: &Peer) {
    loop {
        sleep(PING_INTERVAL).await;
        if timeout(PING_TIMEOUT, server.ping()).await.is_err() {
            return;
        }
    }
}
