//! Idle HTTP/1 connections. Each carries one request at a time, so a request takes it out of the pool.
//!
//! A server may close an idle connection at any moment, and need not say so first. A request that can be
//! repeated takes that risk. Any other gets a pooled connection only on the evidence in [`KeepAlive`].
//!
//! The connection that carried a client's latest response is not in the pool. It stays with that client,
//! in `outbound::http1`, so that the server's close reaches it.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
    sync::Arc,
};

use foldhash::HashMap;
use rhumb_policy::Identity;

use crate::{
    balance::{
        endpoint::{Endpoint, EndpointId},
        keep_alive::KeepAlive,
    },
    clock::{Seconds, Time, now},
    net::{app_socket::SocketProfile, socket::Socket},
};

/// How long an idle connection is kept: less than the 5 s after which Node and Apache close it.
const IDLE_TIMEOUT: Seconds = 4.0;
/// How long it is kept if its server has answered nobody since, though a call is waiting. The server may serve
/// one connection at a time, and be waiting for this one to end.
const STALLED_IDLE_TIMEOUT: Seconds = 0.25;

/// One pod's idle connections on one worker, oldest first for each endpoint.
///
/// So it needs no lock, and a server never sees one pod's request on another pod's connection.
#[derive(Default)]
pub(crate) struct Pool(RefCell<HashMap<EndpointId, Vec<IdleConn>>>);

/// Stands for one client's connection, for as long as that is open.
pub(crate) struct ClientId {
    token: Rc<()>,
    /// How many responses it has had.
    requests: Cell<u32>,
    /// A connection has the options of its client's socket, so only clients with the same ones share it.
    profile: Option<Arc<SocketProfile>>,
}

/// A connection between two requests. It has no task and no buffer.
pub(crate) struct IdleConn {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) socket: Socket,
    /// When its last response ended.
    pub(crate) since: Time,
    /// How many requests it has carried, for any client.
    pub(crate) requests: u32,
    /// Whom its last response was for.
    client: Weak<()>,
    profile: Option<Arc<SocketProfile>>,
}

/// What a request needs of a pooled connection.
pub(crate) struct Needs<'a> {
    /// Who the server must have proved to be. None for plaintext.
    pub(crate) peer: Option<&'a Identity>,
    pub(crate) client: &'a ClientId,
    pub(crate) is_repeatable: bool,
}

impl ClientId {
    pub(crate) fn new(profile: Option<Arc<SocketProfile>>) -> Self {
        Self { token: Rc::default(), requests: Cell::new(0), profile }
    }
}

impl IdleConn {
    /// For a connection that has just carried its response number `requests`, to `client`.
    pub(crate) fn new(
        endpoint: Arc<Endpoint>,
        socket: Socket,
        requests: u32,
        client: &ClientId,
    ) -> Self {
        client.requests.update(|count| count.saturating_add(1));
        Self {
            endpoint,
            socket,
            since: now(),
            requests,
            client: Rc::downgrade(&client.token),
            profile: client.profile.clone(),
        }
    }

    /// Whether it is still open, and secured as a new one would be: for `peer`, or not at all.
    pub(crate) fn is_usable(&self, peer: Option<&Identity>, now: Time) -> bool {
        self.socket.peer() == peer && self.is_open(now)
    }

    fn is_open(&self, now: Time) -> bool {
        let is_open = self.socket.is_idle();
        if is_open {
            self.endpoint.keep_alive().seen_open(now - self.since);
        }
        is_open
    }

    /// Whether other clients' requests have brought it no nearer to its server's limit than is known to be safe.
    pub(crate) fn is_within_limit(&self, client: &ClientId, now: Time) -> bool {
        self.endpoint.keep_alive().is_within_limit(
            self.requests,
            client.requests.get(),
            now - self.since,
        )
    }

    fn is_safe_for(&self, client: &ClientId, keep_alive: KeepAlive, now: Time) -> bool {
        let is_own = self.client.as_ptr() == Rc::as_ptr(&client.token);
        keep_alive.will_take_request(now - self.since, is_own) && self.is_within_limit(client, now)
    }

    fn is_worth_keeping(&self, now: Time) -> bool {
        let is_stalled = self.endpoint.is_stalled_since(self.since);
        let timeout = if is_stalled { STALLED_IDLE_TIMEOUT } else { IDLE_TIMEOUT };
        !self.endpoint.is_retired() && now - self.since <= timeout && self.is_open(now)
    }

    /// Closes it in good order.
    pub(crate) fn release(self) {
        self.socket.disarm_reset();
    }
}

impl Pool {
    /// The newest connection that meets a request's needs.
    pub(crate) fn take(&self, endpoint: &Arc<Endpoint>, needs: &Needs<'_>) -> Option<IdleConn> {
        let (now, keep_alive) = (now(), *endpoint.keep_alive());
        let will_do = |conn: &IdleConn| {
            conn.profile == needs.client.profile
                && (needs.is_repeatable || conn.is_safe_for(needs.client, keep_alive, now))
        };
        let mut pool = self.0.borrow_mut();
        let idle = pool.get_mut(&endpoint.id)?;
        while let Some(index) = idle.iter().rposition(will_do) {
            let conn = idle.remove(index);
            if now - conn.since <= IDLE_TIMEOUT && conn.is_usable(needs.peer, now) {
                return Some(conn);
            }
            conn.release();
        }
        // A new connection will be made, and it takes the place of one that was passed over. So the
        // pool does not grow, and a server that serves one connection at a time is set free.
        let is_spare = |conn: &IdleConn| {
            conn.client.strong_count() == 0 || !keep_alive.will_take_request(now - conn.since, true)
        };
        if let Some(index) = idle.iter().position(is_spare) {
            let spare = idle.remove(index);
            // Looking is what teaches how long this server keeps a connection.
            spare.is_open(now);
            spare.release();
        }
        None
    }

    /// Closes a connection whose client has gone, for a caller that needs a new one of its own. A server that
    /// serves one connection at a time would otherwise keep that caller waiting.
    pub(crate) fn make_room(&self, endpoint: &Endpoint) {
        let mut pool = self.0.borrow_mut();
        let Some(idle) = pool.get_mut(&endpoint.id) else { return };
        if let Some(index) = idle.iter().position(|conn| conn.client.strong_count() == 0) {
            idle.remove(index).release();
        }
    }

    pub(crate) fn put(&self, conn: IdleConn) {
        self.0.borrow_mut().entry(conn.endpoint.id).or_default().push(conn);
    }

    /// Releases the connections to an endpoint that nobody will call again.
    pub(crate) fn forget(&self, endpoint: &Endpoint) {
        self.0.borrow_mut().remove(&endpoint.id).into_iter().flatten().for_each(IdleConn::release);
    }

    /// Releases the connections that are closed, have been idle for too long, or lead to a retired endpoint.
    pub(crate) fn sweep(&self, now: Time) {
        self.0.borrow_mut().retain(|_, idle| {
            idle.extract_if(.., |conn| !conn.is_worth_keeping(now)).for_each(IdleConn::release);
            !idle.is_empty()
        });
    }

    /// Releases every connection.
    pub(crate) fn clear(&self) {
        self.0.take().into_values().flatten().for_each(IdleConn::release);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }
}
