//! Times a TCP connection until its server first does something, and judges the endpoint by that.
//!
//! It is the same for a connection that the agent relays and for one that the kernel path has sampled.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    in_flight::{InFlight, MIN_ABANDONED_WAIT},
    outcome::Outcome,
};
use crate::{
    clock::{Seconds, Time, now},
    detect::is_http2_settings,
};

/// What a server does within this many seconds of a connect, to a silent client, is its greeting. What
/// it does later, such as closing an idle connection, says nothing about its health.
const GREETING_WINDOW: Seconds = 1.0;

/// A connection whose server has done nothing yet.
pub(crate) struct FirstReply {
    pub(crate) in_flight: InFlight,
    pub(crate) connected_at: Time,
    pub(crate) has_client_left: bool,
}

impl FirstReply {
    pub(crate) fn new(in_flight: InFlight, connected_at: Time) -> Self {
        Self { in_flight, connected_at, has_client_left: false }
    }

    /// Whether what the server does now says anything of it.
    pub(crate) fn is_due(&self) -> bool {
        self.in_flight.waited().is_some() || now() - self.connected_at <= GREETING_WINDOW
    }

    /// The server has sent its first bytes, which start so.
    pub(crate) fn server_sent(&mut self, bytes: &[u8]) {
        let is_greeting = self.in_flight.waited().is_none();
        let balancer = self.in_flight.balancer();
        balancer.servers_greet.store(is_greeting, Relaxed);
        // A call passes for TCP if its first bytes come by themselves, or never come.
        balancer.note_reply(bytes.starts_with(b"HTTP/") || is_http2_settings(bytes));
        if is_greeting {
            self.in_flight.record_latency(now() - self.connected_at);
        } else {
            self.in_flight.stop_timer();
        }
        self.in_flight.record(Outcome::Answered);
    }

    /// The server has hung up without a word.
    pub(crate) fn server_ended(&mut self) {
        self.in_flight.cancel_timer();
        self.in_flight.record(Outcome::Refused);
    }

    /// The client has ended its stream, or gone.
    pub(crate) fn client_left(&mut self) {
        self.has_client_left = true;
        let is_greeting_due = self.in_flight.balancer().servers_greet.load(Relaxed);
        if is_greeting_due && now() - self.connected_at >= MIN_ABANDONED_WAIT {
            self.in_flight.abandon_greeting(self.connected_at);
        }
        self.in_flight.client_ended();
    }
}
