//! One pod's HTTP/2 connections to endpoints on one worker, which its clients share.
//!
//! The outbound stack takes a [`StreamSlot`] from here for each request, and adds a connection when all
//! are full.

use std::{
    cell::Cell, future::poll_fn, io, net::SocketAddr, ops::Deref, pin::Pin, rc::Rc, sync::Arc,
    time::Duration,
};

use h2::{
    Ping,
    client::{Builder, SendRequest},
};
use rhumb_policy::Identity;
use tokio::{
    sync::OnceCell,
    time::{sleep, timeout},
};

use super::{
    body::Chunk,
    settings::{CONNECTION_WINDOW, MAX_HEADER_BYTES, MAX_SEND_BUFFER, STREAM_WINDOW},
};
use crate::{
    balance::endpoint::Endpoint,
    clock::{Time, now},
    net::{error::ConnectError, io::SocketIo, socket::Socket},
    pool::{Pool, Poolable},
};

/// The most streams on one connection, so that stalled ones can never fill its window.
const MAX_STREAMS: usize = 100;
/// Seconds that an unused connection is kept.
const IDLE_TIMEOUT: Time = 30.0;

/// A client's own pings end at the agent, so a frozen backend is found by these. gRPC servers
/// hang up on a peer that pings more often than every five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(330);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// A connection, made by the first stream that needs it.
pub(crate) struct PooledConn {
    address: SocketAddr,
    sender: OnceCell<Result<SendRequest<Chunk>, ConnectError>>,
    /// How many streams it has now.
    streams: Cell<usize>,
    /// How many streams it can take. Zero once it is closing.
    max_streams: Rc<Cell<usize>>,
    used_at: Cell<Time>,
    /// Who the endpoint was to prove to be, when this was made.
    peer: Option<Identity>,
}

/// One stream's place on a connection, which it holds until it is dropped.
pub(crate) struct StreamSlot(Rc<PooledConn>);

impl Pool<Rc<PooledConn>> {
    /// A place for one more stream, on a connection that may not have been made yet.
    pub(crate) fn reserve(&self, endpoint: &Arc<Endpoint>, peer: Option<Identity>) -> StreamSlot {
        let conn = self.with(endpoint, |conns| {
            // The endpoint has started or stopped accepting mTLS since these were made.
            conns.iter().filter(|conn| conn.peer != peer).for_each(|conn| conn.close());
            if let Some(conn) =
                conns.iter().find(|conn| conn.streams.get() < conn.max_streams.get())
            {
                return conn.clone();
            }
            let conn = Rc::new(PooledConn::new(endpoint.backend.address, peer));
            conns.retain(|conn| !conn.is_closing());
            conns.push(conn.clone());
            conn
        });
        conn.used_at.set(now());
        conn.streams.update(|count| count + 1);
        StreamSlot(conn)
    }
}

impl Poolable for Rc<PooledConn> {
    fn is_worth_keeping(&self, now: Time) -> bool {
        let is_in_use = self.streams.get() > 0 || now - self.used_at.get() < IDLE_TIMEOUT;
        is_in_use && !self.is_closing()
    }

    /// h2 sends GOAWAY by itself, once its sender is dropped and the last stream has ended.
    fn release(self) {}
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
    }
}

impl PooledConn {
    fn new(address: SocketAddr, peer: Option<Identity>) -> Self {
        Self {
            address,
            sender: OnceCell::new(),
            streams: Cell::new(0),
            max_streams: Rc::new(Cell::new(MAX_STREAMS)),
            used_at: Cell::new(0.0),
            peer,
        }
    }

    fn is_closing(&self) -> bool {
        self.max_streams.get() == 0
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.sender.initialized()
    }

    /// The way to send on this connection. `connect` is awaited only if there is none yet.
    pub(crate) async fn sender(
        &self,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<SendRequest<Chunk>, ConnectError> {
        let open = || Box::pin(async { self.handshake(connect().await?).await });
        let sender = self.sender.get_or_init(open).await.clone();
        if sender.is_err() {
            self.close();
        }
        sender
    }

    /// Gives the connection no more streams.
    pub(crate) fn close(&self) {
        self.max_streams.set(0);
    }

    async fn handshake(&self, socket: Socket) -> Result<SendRequest<Chunk>, ConnectError> {
        let leaving = socket.peer_is_leaving();
        let (sender, mut driver) = Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_send_buffer_size(MAX_SEND_BUFFER)
            .enable_push(false)
            .handshake(SocketIo { socket, unread: Vec::new() })
            .await
            .map_err(|error| {
                ConnectError::Endpoint(self.address, io::Error::other(error).into())
            })?;
        let (max_streams, mut pings) = (self.max_streams.clone(), driver.ping_pong());
        tokio::task::spawn_local(async move {
            let drive = poll_fn(|cx| {
                let ended = Pin::new(&mut driver).poll(cx).map(drop);
                let is_leaving = leaving.as_ref().is_some_and(|leaving| leaving.get());
                let allowed =
                    if is_leaving { 0 } else { driver.max_concurrent_send_streams().max(1) };
                max_streams.set(max_streams.get().min(allowed));
                ended
            });
            let frozen = async {
                while let Some(pings) = &mut pings {
                    sleep(PING_INTERVAL).await;
                    if timeout(PING_TIMEOUT, pings.ping(Ping::opaque())).await.is_err() {
                        break;
                    }
                }
            };
            tokio::select! { biased; () = drive => {}, () = frozen => {} }
            max_streams.set(0);
        });
        Ok(sender)
    }
}
