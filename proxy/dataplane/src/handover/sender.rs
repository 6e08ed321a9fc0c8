//! The stopping agent's side of a hand-over.
//!
//! Each connection's own task moves it, once a successor is announced. It goes on carrying traffic until the
//! last moment, and again afterwards if the move fails.

use std::{
    cell::Cell,
    future::{pending, poll_fn},
    io,
    net::SocketAddr,
    os::fd::AsFd,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use prometheus_client::metrics::counter::Counter;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::unconstrained,
    time::{sleep, timeout},
};

use super::{
    channel::Channel,
    key::{Direction, HandoverKey},
    message::{End, Kind, Moved},
};
use crate::{
    local_notify::LocalNotify,
    net::{
        relay::{HalfDuplex, RelayEvent, relay},
        socket::Socket,
    },
    workload::Workload,
};

/// The most connections that a worker moves at once. The others are not paused while they wait.
const MAX_MOVING: usize = 32;
/// A connection whose peer takes longer than this to pause lets the next one go ahead.
const SLOW_PAUSE: Duration = Duration::from_millis(100);
/// How long the peer has to pause.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a connection that has failed to move waits before it tries again.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

thread_local! {
    static MOVING: Arc<Semaphore> = Arc::new(Semaphore::new(MAX_MOVING));
}

/// Moves one pod's connections in one direction, on one worker.
pub(crate) struct HandoverSender {
    workload: Arc<Workload>,
    direction: Direction,
    /// The node's count of the connections that have moved.
    sent: Counter,
    successor: Cell<Option<HandoverKey>>,
    announced: LocalNotify,
}

/// A connection's turn to move, with a channel to the successor.
pub(crate) struct Turn {
    channel: Channel,
    _slot: Option<OwnedSemaphorePermit>,
}

/// Ends the task of a connection that has moved. After any error the sockets are only dropped, which does
/// nothing to a connection that the successor holds too.
#[derive(Debug, thiserror::Error)]
#[error("handed over to the next agent")]
pub(crate) struct HandedOver;

impl Moved {
    /// A connection whose ends are still to be filled in.
    pub(crate) fn new(kind: Kind, dialled: SocketAddr) -> Self {
        Self { kind: kind.into(), dialled: dialled.to_string(), ..Self::default() }
    }
}

impl HandedOver {
    pub(crate) fn is(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

impl HandoverSender {
    pub(crate) fn new(workload: Arc<Workload>, direction: Direction, sent: Counter) -> Self {
        Self {
            workload,
            direction,
            sent,
            successor: Cell::new(None),
            announced: LocalNotify::default(),
        }
    }

    pub(crate) fn announce(&self, successor: Option<HandoverKey>) {
        self.successor.set(successor);
        if successor.is_some() {
            self.announced.notify_waiters();
        }
    }

    pub(crate) fn has_successor(&self) -> bool {
        self.successor.get().is_some()
    }

    /// Waits until there is a successor.
    pub(crate) async fn announced(&self) {
        while !self.has_successor() {
            self.announced.notified().await;
        }
    }

    /// Relays until both sides have ended, or until the connection has moved, which is a [`HandedOver`] error.
    /// `on_failure` is called each time that it fails to move.
    pub(crate) async fn relay(
        &self,
        describe: impl Fn() -> Moved,
        (client, up): (&Socket, &mut HalfDuplex),
        (server, down): (&Socket, &mut HalfDuplex),
        mut observe: impl FnMut(RelayEvent<'_>),
        on_failure: impl Fn(),
    ) -> io::Result<()> {
        let mut is_retry = false;
        loop {
            let turn = tokio::select! {
                biased;
                result = relay((client, up), (server, down), &mut observe) => return result,
                turn = self.turn([client, server], is_retry) => turn,
            };
            let send = async {
                let ends = [(client, &mut *up), (server, &mut *down)].map(|(socket, flow)| {
                    let end = End {
                        has_ended: flow.has_ended(),
                        is_sealed: flow.is_sealed,
                        ..End::default()
                    };
                    Ok((socket, End { pending: flow.pending()?, ..end }))
                });
                self.send(turn?, describe(), ends.into_iter().collect::<io::Result<_>>()?).await
            };
            if Box::pin(send).await.is_ok() {
                return Err(io::Error::other(HandedOver));
            }
            client.resume();
            server.resume();
            on_failure();
            is_retry = true;
        }
    }

    /// Waits for a successor, for this connection's turn, and for the mTLS of its sockets to pause. After an
    /// error, the caller must resume them.
    pub(crate) async fn turn<const N: usize>(
        &self,
        sockets: [&Socket; N],
        is_retry: bool,
    ) -> io::Result<Box<Turn>> {
        self.announced().await;
        // Boxed, since every idle connection waits above.
        let prepare = async move {
            match (sockets.iter().all(|socket| socket.can_pause()), is_retry) {
                (true, false) => {}
                (true, true) => sleep(RETRY_INTERVAL).await,
                (false, false) => return Err(io::ErrorKind::Unsupported.into()),
                (false, true) => return pending().await,
            }
            let slot = MOVING.with(Arc::clone).acquire_owned().await.ok();
            let mut turn = Turn { _slot: slot, ..*self.turn_now().await? };
            if timeout(SLOW_PAUSE, pause(&sockets)).await.is_err() {
                turn._slot = None;
                timeout(PAUSE_TIMEOUT, pause(&sockets)).await?;
            }
            Ok(Box::new(turn))
        };
        // A busy relay may leave the task none of its budget.
        Box::pin(unconstrained(prepare)).await
    }

    /// A turn with no wait, for a plaintext connection that is free to move only now.
    pub(crate) async fn turn_now(&self) -> io::Result<Box<Turn>> {
        let successor = self.successor.get().ok_or(io::ErrorKind::NotFound)?;
        let proofs = successor.proofs(self.workload.netns.id(), self.direction);
        self.workload.netns.enter_sticky()?;
        Ok(Box::new(Turn { channel: Channel::connect(&proofs).await?, _slot: None }))
    }

    /// After `Ok` the connection is the successor's, and its sockets may only be dropped.
    pub(crate) async fn send(
        &self,
        turn: Box<Turn>,
        mut moved: Moved,
        ends: Vec<(&Socket, End)>,
    ) -> io::Result<()> {
        let mut sockets = Vec::new();
        for (socket, end) in ends {
            let saved = socket.peer().map(|_| socket.save().ok_or(io::ErrorKind::ResourceBusy));
            moved.ends.push(End { session: saved.transpose()?, ..end });
            sockets.push(socket.tcp.as_fd());
        }
        turn.channel.send(&moved, &sockets).await?;
        self.sent.inc();
        Ok(())
    }
}

async fn pause(sockets: &[&Socket]) {
    poll_fn(|cx| {
        let waiting = sockets.iter().filter(|socket| socket.poll_pause(cx).is_pending()).count();
        if waiting == 0 { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
