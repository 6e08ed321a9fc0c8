//! Idle HTTP/1 connections. Each carries one request at a time, so a request takes it out of the pool.
//!
//! An idle connection has no task and no buffer.

use std::sync::Arc;

use rhumb_policy::Identity;

use crate::{
    balance::endpoint::Endpoint,
    clock::{Seconds, Time, now},
    net::socket::Socket,
    pool::{Pool, Poolable},
};

/// How long an idle connection is kept: less than the 5 s after which Node and Apache close it.
const IDLE_TIMEOUT: Seconds = 4.0;
/// How long one may have been idle, for a request that cannot be sent again if it crosses the
/// server's close.
const NON_IDEMPOTENT_IDLE_TIMEOUT: Seconds = 1.0;

pub(crate) struct IdleConn {
    socket: Socket,
    since: Time,
}

impl Poolable for IdleConn {
    fn is_worth_keeping(&self, now: Time) -> bool {
        now - self.since <= IDLE_TIMEOUT && self.socket.is_idle()
    }

    fn release(self) {
        self.socket.disarm_reset();
    }
}

impl Pool<IdleConn> {
    /// The newest connection that is secured as a new one would be: for `peer`, or not at all.
    pub(crate) fn take(
        &self,
        endpoint: &Arc<Endpoint>,
        peer: Option<&Identity>,
        is_idempotent: bool,
    ) -> Option<Socket> {
        let timeout = if is_idempotent { IDLE_TIMEOUT } else { NON_IDEMPOTENT_IDLE_TIMEOUT };
        let oldest = now() - timeout;
        self.with(endpoint, |idle| {
            let expired = idle.partition_point(|conn| conn.since < oldest);
            idle.drain(..expired).for_each(IdleConn::release);
            loop {
                let conn = idle.pop()?;
                if conn.socket.peer() == peer && conn.socket.is_idle() {
                    return Some(conn.socket);
                }
                conn.release();
            }
        })
    }

    pub(crate) fn put(&self, endpoint: &Arc<Endpoint>, socket: Socket) {
        self.with(endpoint, |idle| idle.push(IdleConn { socket, since: now() }));
    }
}
