//! What the client or server of one connection has said about the connection as a whole.
//!
//! [`super::io`] records it, and `outbound::http2` passes it on to the other side. A ping asks whether
//! the application at the other end is alive, so it is kept from h2 until that one has answered.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
    task::Waker,
};

use h2::{Ping, PingPong, Reason};
use tokio::sync::{Mutex, Notify, SetOnce};

use super::settings::Settings;
use crate::scheduler;

/// The most pings that wait. Any more are answered at once.
const MAX_HELD_PINGS: usize = 256;

/// One connection's peer.
#[derive(Default)]
pub(crate) struct Peer {
    /// What it sent first.
    pub(crate) greeting: SetOnce<Greeting>,
    /// Set once it has sent a request.
    pub(crate) has_sent_request: SetOnce<()>,
    /// Its GOAWAY, if it has sent one.
    pub(crate) goaway: RefCell<Option<GoAway>>,
    /// The debug data to put in the GOAWAY that it is about to be sent.
    pub(crate) goaway_debug_data: RefCell<Option<Vec<u8>>>,
    /// Pings that it has sent, and that nobody has answered yet.
    held_pings: RefCell<Vec<[u8; 8]>>,
    has_pinged: Notify,
    /// Pings that h2 may now answer.
    released_pings: RefCell<Vec<[u8; 8]>>,
    /// The task that reads from it.
    reader: Cell<Option<Waker>>,
    /// h2 has one ping under way at a time.
    ping_pong: OnceCell<Rc<Mutex<PingPong>>>,
}

/// How a peer's side of the connection began.
pub(crate) enum Greeting {
    Settings(Settings),
    /// It does not speak HTTP/2, and said this.
    Other(Vec<u8>),
    /// The connection ended first.
    None,
}

#[derive(Clone)]
pub(crate) struct GoAway {
    pub(crate) reason: Reason,
    pub(crate) debug_data: Vec<u8>,
}

impl Peer {
    /// Its first settings. They are the defaults until it has sent them.
    pub(crate) fn settings(&self) -> Settings {
        match self.greeting.get() {
            Some(Greeting::Settings(settings)) => settings.clone(),
            _ => Settings::default(),
        }
    }

    /// Keeps a ping of its own from being answered. Returns false if too many are waiting.
    pub(crate) fn hold_ping(&self, payload: [u8; 8]) -> bool {
        let mut held = self.held_pings.borrow_mut();
        let has_room = held.len() + self.released_pings.borrow().len() < MAX_HELD_PINGS;
        if has_room {
            held.push(payload);
            self.has_pinged.notify_one();
        }
        has_room
    }

    /// The pings that h2 may now answer. `reader` is woken when there are more.
    pub(crate) fn take_released_pings(&self, reader: &Waker) -> Vec<[u8; 8]> {
        let known = self.reader.take().filter(|known| known.will_wake(reader));
        self.reader.set(known.or_else(|| Some(reader.clone())));
        self.released_pings.take()
    }

    /// Answers its pings, each after a round of `check` that began later than the ping.
    pub(crate) async fn answer_pings(&self, check: impl AsyncFn()) -> std::convert::Infallible {
        loop {
            self.has_pinged.notified().await;
            let pings = self.held_pings.take();
            if pings.is_empty() {
                continue;
            }
            check().await;
            let mut released = self.released_pings.borrow_mut();
            released.extend(pings);
            self.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Gives it h2's means to ping it.
    pub(crate) fn set_ping_pong(&self, ping_pong: Option<PingPong>) {
        if let Some(ping_pong) = ping_pong {
            self.ping_pong.get_or_init(|| Rc::new(Mutex::new(ping_pong)));
        }
    }

    /// Waits until it has answered a ping, or its connection has ended.
    pub(crate) async fn ping(&self) {
        let Some(ping_pong) = self.ping_pong.get().cloned() else { return };
        // In a task of its own, since h2 sends no further ping after one whose answer was not awaited.
        let ping = async move { ping_pong.lock().await.ping(Ping::opaque()).await };
        let _ = scheduler::spawn(ping).await;
    }
}

impl GoAway {
    pub(crate) fn decode(payload: &[u8]) -> Option<Self> {
        let (code, debug_data) = payload.get(4..)?.split_first_chunk()?;
        Some(Self { reason: u32::from_be_bytes(*code).into(), debug_data: debug_data.into() })
    }
}
