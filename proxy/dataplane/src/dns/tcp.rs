//! Lookups over TCP. Each direction is carried by itself, so queries can be pipelined.
//!
//! Each message passes through [`super::lookups`] on its way.

use std::{cell::RefCell, collections::HashMap, future::poll_fn, io, net::SocketAddr, rc::Rc};

use rhumb_destination_core::{QueryAction, Resolver};
use tokio::{
    sync::{Mutex, SetOnce},
    task::JoinSet,
};

use super::lookups::{Lookups, MAX_OPEN_LOOKUPS};
use crate::{
    net::{
        listener::{accept, register_all},
        options::tcp_socket,
        socket::Socket,
    },
    quota::Limit,
};

pub(crate) async fn serve(listeners: Vec<socket2::Socket>, lookups: Rc<Lookups>) -> io::Result<()> {
    let listeners = register_all(listeners)?;
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = open.join_next() => {}
            // What was dialled to the listener itself was not captured, and has no nameserver.
            (client, nameserver) = accept(&listeners) => if open.len() >= MAX_OPEN_LOOKUPS {
                lookups.workload.quota.refused(Limit::Lookups);
            } else if !nameserver.ip().is_loopback() {
                let connection = proxy(lookups.clone(), client, nameserver);
                open.spawn_local(lookups.in_flight.track_future(connection));
            },
        }
    }
}

async fn proxy(lookups: Rc<Lookups>, client: Socket, nameserver: SocketAddr) -> io::Result<()> {
    // Connected at the first query that the agent cannot answer itself. None if there never is one.
    let server = SetOnce::<Option<Socket>>::new();
    // The pod's own query, by its id, where another was sent in its place.
    let mapped = RefCell::new(HashMap::new());
    // Both directions write to the client, and one message must not be cut by another.
    let write_lock = Mutex::new(());
    let reply = async |message: &[u8]| {
        let _writing = write_lock.lock().await;
        write(&client, message).await
    };
    let queries = async {
        let mut unread = Vec::new();
        while let Some(query) = read(&client, &mut unread).await? {
            let query = match lookups.on_query(&query, false) {
                QueryAction::Answered(answer) => {
                    reply(&answer).await?;
                    continue;
                }
                QueryAction::Mapped(other) => {
                    mapped.borrow_mut().insert(id(&query), query);
                    other
                }
                QueryAction::Forward => query,
            };
            if !server.initialized() {
                let socket = lookups.workload.socket(|| tcp_socket(nameserver))?;
                let _ = server.set(Some(Socket::connect(socket, nameserver).await?));
            }
            if let Some(server) = server.wait().await {
                write(server, &query).await?;
            }
        }
        let _ = server.set(None);
        if let Some(server) = server.wait().await {
            server.shutdown_write();
        }
        std::future::pending::<io::Result<()>>().await
    };
    let replies = async {
        let Some(server) = server.wait().await else { return Ok(()) };
        let mut unread = Vec::new();
        while let Some(message) = read(server, &mut unread).await? {
            let own = mapped.borrow_mut().remove(&id(&message));
            let rewritten = match own {
                Some(query) => Resolver::unmap(&query, &message, false),
                None => lookups.rewrite_response(message, nameserver).await,
            };
            reply(&rewritten.ok_or(io::ErrorKind::InvalidData)?).await?;
        }
        server.disarm_reset();
        io::Result::Ok(())
    };
    tokio::select! { result = queries => result?, result = replies => result? }
    client.disarm_reset();
    Ok(())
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
