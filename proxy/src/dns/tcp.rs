//! Lookups over TCP. Each direction is carried by itself, so queries can be pipelined.

use std::{cell::RefCell, collections::HashMap, future::poll_fn, io, net::SocketAddr, rc::Rc};

use rhumb_destination::{QueryAction, Resolver};
use tokio::{
    io::Interest,
    sync::{Mutex, SetOnce},
    task::JoinSet,
};

use super::{Lookups, MOST_OPEN};
use crate::{
    limits::Limit,
    socket::{self, Socket},
    worker::accept,
};

pub(super) async fn serve(listeners: Vec<socket2::Socket>, lookups: Rc<Lookups>) -> io::Result<()> {
    let listeners = listeners
        .into_iter()
        .map(|l| socket::register(l, Interest::READABLE))
        .collect::<io::Result<Vec<_>>>()?;
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = open.join_next() => {}
            // What was dialled to the listener itself was not captured, and has no nameserver.
            (client, nameserver) = accept(&listeners) => if open.len() >= MOST_OPEN {
                lookups.caller.usage.refused(Limit::Lookups);
            } else if !nameserver.ip().is_loopback() {
                open.spawn_local(carry(lookups.clone(), client, nameserver));
            },
        }
    }
}

async fn carry(lookups: Rc<Lookups>, client: Socket, nameserver: SocketAddr) -> io::Result<()> {
    // Connected at the first query that the agent cannot answer itself. None if there never is one.
    let server = SetOnce::<Option<Socket>>::new();
    // The pod's own query, by its id, where another was sent in its place.
    let mapped = RefCell::new(HashMap::new());
    let turn = Mutex::new(());
    let reply = async |message: &[u8]| (turn.lock().await, write(&client, message).await).1;
    let queries = async {
        let mut unread = Vec::new();
        while let Some(query) = read(&client, &mut unread).await? {
            let query = match lookups.question(&query, false) {
                QueryAction::Answered(answer) => {
                    reply(&answer).await?;
                    continue;
                }
                QueryAction::Mapped(other) => {
                    (mapped.borrow_mut().insert(id(&query), query), other).1
                }
                QueryAction::Forward => query,
            };
            if !server.initialized() {
                let socket = lookups.caller.socket(|| socket::tcp(nameserver))?;
                let _ = server.set(Some(Socket::connect(socket, nameserver).await?));
            }
            if let Some(server) = server.wait().await {
                write(server, &query).await?;
            }
        }
        let _ = server.set(None);
        server.wait().await.iter().for_each(Socket::shut);
        std::future::pending().await
    };
    let replies = async {
        let Some(server) = server.wait().await else { return Ok(()) };
        let mut unread = Vec::new();
        while let Some(message) = read(server, &mut unread).await? {
            let own = mapped.borrow_mut().remove(&id(&message));
            let mended = match own {
                Some(query) => Resolver::unmap(&query, &message, false),
                None => lookups.mend(message, nameserver).await,
            };
            reply(&mended.ok_or(io::ErrorKind::InvalidData)?).await?;
        }
        server.finish();
        io::Result::Ok(())
    };
    tokio::select! { result = queries => result, result = replies => result }
        .map(|()| client.finish())
}

fn id(message: &[u8]) -> Option<[u8; 2]> {
    message.first_chunk().copied()
}

/// The next message, or None at the end of the stream.
async fn read(from: &Socket, unread: &mut Vec<u8>) -> io::Result<Option<Vec<u8>>> {
    loop {
        let end = unread.first_chunk().map(|length| 2 + usize::from(u16::from_be_bytes(*length)));
        if let Some(end) = end.filter(|end| *end <= unread.len()) {
            return Ok(Some(unread.drain(..end).skip(2).collect()));
        }
        if poll_fn(|cx| from.poll_append(cx, unread)).await? == 0 {
            return Ok(None);
        }
    }
}

async fn write(to: &Socket, message: &[u8]) -> io::Result<()> {
    to.send_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}
