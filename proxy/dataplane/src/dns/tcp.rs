//! Lookups over TCP. Each direction is carried by itself, so queries can be pipelined.
//!
//! Each message passes through [`super::lookups`] on its way.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    future::{pending, poll_fn},
    io,
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use rhumb_destination_core::{QueryAction, Resolver};
use tokio::{
    sync::{Mutex, SetOnce},
    task::JoinSet,
    time::sleep,
};

use super::lookups::{Lookups, MAX_OPEN_LOOKUPS};
use crate::{
    handover::{
        message::{End, Kind, Moved},
        receiver::{HandoverListener, Offer, ReceivedConnection},
        sender::Turn,
    },
    net::{
        listener::{accept, register_all},
        options::tcp_socket,
        socket::Socket,
    },
    quota::{
        Limit, Need,
        charge::{BufferCharge, check_memory, counted_copy},
    },
    scheduler::{scheduled, yield_if_due},
};

/// How often a connection that is to move is checked for being between messages.
const MOVE_POLL: Duration = Duration::from_millis(2);

/// One client's connection.
struct Connection {
    lookups: Rc<Lookups>,
    nameserver: SocketAddr,
    client: Peer,
    /// Connected at the first query that the agent cannot answer itself. None if there never is one.
    server: SetOnce<Option<Peer>>,
    /// The pod's own query, by its id, where another was sent in its place.
    mapped: RefCell<HashMap<Option<[u8; 2]>, Bytes>>,
    /// Both directions write to the client, and one message must not be cut by another.
    write_lock: Mutex<()>,
}

/// The client or the nameserver.
struct Peer {
    socket: Socket,
    unread: RefCell<Vec<u8>>,
    /// Counts `unread`, and as much again for a message that has been taken from it.
    charge: RefCell<BufferCharge>,
    /// Whether all that it has sent has been dealt with, or else is in `unread`.
    is_waiting: Cell<bool>,
}

pub(crate) async fn serve(
    listeners: Vec<socket2::Socket>,
    handover_listener: HandoverListener,
    lookups: Rc<Lookups>,
) -> io::Result<()> {
    let listeners = register_all(listeners)?;
    let mut open = JoinSet::new();
    loop {
        let takes_over = open.len() < MAX_OPEN_LOOKUPS && !lookups.handover_sender.has_successor();
        tokio::select! {
            Some(_) = open.join_next() => {}
            // What was dialled to the listener itself was not captured, and has no nameserver.
            (client, nameserver) = accept(&listeners) => if open.len() >= MAX_OPEN_LOOKUPS || !lookups.workload.quota.has_room(Need::NewConnection) {
                lookups.workload.quota.refused(Limit::Lookups);
            } else if !nameserver.ip().is_loopback() {
                let connection = Connection::new(lookups.clone(), nameserver, Peer::new(client, Vec::new()));
                open.spawn_local(scheduled(lookups.in_flight.track_future(connection.serve())));
            },
            offer = handover_listener.accept(&lookups.workload), if takes_over => {
                open.spawn_local(scheduled(lookups.in_flight.track_future(resume(lookups.clone(), offer))));
            }
        }
    }
}

/// Takes a connection over from the previous agent.
async fn resume(
    lookups: Rc<Lookups>,
    offer: impl Future<Output = io::Result<Offer>>,
) -> io::Result<()> {
    let ReceivedConnection { dialled, client: (client, mut queries), server, .. } =
        offer.await?.confirm()?;
    let connection =
        Connection::new(lookups, dialled, Peer::new(client, queries.pending()?.into()));
    if let Some((server, mut replies)) = server {
        let _ = connection.server.set(Some(Peer::new(server, replies.pending()?.into())));
    }
    connection.serve().await
}

impl Connection {
    fn new(lookups: Rc<Lookups>, nameserver: SocketAddr, client: Peer) -> Self {
        let (server, mapped, write_lock) = Default::default();
        Self { lookups, nameserver, client, server, mapped, write_lock }
    }

    async fn serve(self) -> io::Result<()> {
        let mut is_retry = false;
        loop {
            let turn = tokio::select! {
                result = self.pass_queries() => break result?,
                result = self.pass_replies() => break result?,
                turn = self.turn(is_retry) => turn,
            };
            if self.hand_over(turn).await.is_ok() {
                return Ok(());
            }
            is_retry = true;
        }
        self.client.socket.disarm_reset();
        Ok(())
    }

    async fn pass_queries(&self) -> io::Result<()> {
        let Self { lookups, nameserver, client, server, mapped, .. } = self;
        while let Some(query) = client.read().await? {
            let query = match lookups.on_query(&query, false) {
                QueryAction::Answered(answer) => {
                    self.reply(&answer).await?;
                    continue;
                }
                QueryAction::Mapped(other) => {
                    if !check_memory(Limit::BufferedBytes) {
                        return Err(io::ErrorKind::OutOfMemory.into());
                    }
                    mapped.borrow_mut().insert(id(&query), counted_copy(&query, 0));
                    other
                }
                QueryAction::Forward => query,
            };
            if !server.initialized() {
                let socket = lookups.workload.socket(|| tcp_socket(*nameserver))?;
                let _ = server
                    .set(Some(Peer::new(Socket::connect(socket, *nameserver).await?, Vec::new())));
            }
            if let Some(server) = server.wait().await {
                server.write(&query).await?;
            }
        }
        let _ = server.set(None);
        if let Some(server) = server.wait().await {
            server.socket.shutdown_write();
        }
        pending().await
    }

    async fn pass_replies(&self) -> io::Result<()> {
        let Some(server) = self.server.wait().await else { return Ok(()) };
        let client = self.client.socket.tcp.get_ref().peer_addr()?.as_socket();
        let client = client.ok_or(io::ErrorKind::InvalidData)?.ip();
        while let Some(message) = server.read().await? {
            let own = self.mapped.borrow_mut().remove(&id(&message));
            let rewritten = match own {
                Some(query) => Resolver::unmap(&query, &message, false),
                None => self.lookups.rewrite_response(message, client, self.nameserver).await,
            };
            self.reply(&rewritten.ok_or(io::ErrorKind::InvalidData)?).await?;
        }
        server.socket.disarm_reset();
        Ok(())
    }

    async fn reply(&self, message: &[u8]) -> io::Result<()> {
        let _writing = self.write_lock.lock().await;
        self.client.write(message).await
    }

    /// Ends when there is a successor, at a moment when both directions can be dropped with nothing lost.
    async fn turn(&self, mut is_retry: bool) -> Box<Turn> {
        loop {
            if let Ok(turn) = self.lookups.handover_sender.turn([], is_retry).await {
                while !(self.peers().all(|peer| peer.is_waiting.get())
                    && self.mapped.borrow().is_empty())
                {
                    sleep(MOVE_POLL).await;
                }
                return turn;
            }
            is_retry = true;
        }
    }

    async fn hand_over(&self, turn: Box<Turn>) -> io::Result<()> {
        let end =
            |peer: &Peer| End { pending: peer.unread.borrow().clone().into(), ..End::default() };
        let ends = self.peers().map(|peer| (&peer.socket, end(peer))).collect();
        self.lookups.handover_sender.send(turn, Moved::new(Kind::Dns, self.nameserver), ends).await
    }

    fn peers(&self) -> impl Iterator<Item = &Peer> {
        [&self.client].into_iter().chain(self.server.get().into_iter().flatten())
    }
}

impl Peer {
    fn new(socket: Socket, unread: Vec<u8>) -> Self {
        Self {
            socket,
            unread: RefCell::new(unread),
            charge: RefCell::default(),
            is_waiting: Cell::new(false),
        }
    }

    /// The next message, or None at the end of the stream.
    async fn read(&self) -> io::Result<Option<Vec<u8>>> {
        loop {
            // One read can bring hundreds of messages.
            yield_if_due().await;
            if let Some(message) = take_message(&mut self.unread.borrow_mut()) {
                return Ok(Some(message));
            }
            self.is_waiting.set(true);
            let read =
                poll_fn(|cx| self.socket.poll_append(cx, &mut self.unread.borrow_mut())).await;
            self.is_waiting.set(false);
            if read? == 0 {
                return Ok(None);
            }
            self.charge.borrow_mut().try_resize(2 * self.unread.borrow().capacity())?;
        }
    }

    async fn write(&self, message: &[u8]) -> io::Result<()> {
        self.socket.send_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
    }
}

fn id(message: &[u8]) -> Option<[u8; 2]> {
    message.first_chunk().copied()
}

/// The first message, if it is whole.
fn take_message(unread: &mut Vec<u8>) -> Option<Vec<u8>> {
    let end = 2 + usize::from(u16::from_be_bytes(*unread.first_chunk()?));
    (end <= unread.len()).then(|| unread.drain(..end).skip(2).collect())
}
