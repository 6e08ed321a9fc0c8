//! Mutual TLS between enrolled pods, on the original port and from the client's own address.

mod credentials;
pub(crate) mod inbound;
mod record;
mod renewal;

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use arc_swap::ArcSwap;
pub(crate) use credentials::{Anchors, Credentials};
use dashmap::DashMap;
pub(crate) use record::{Record, Refusal, Side};
pub(crate) use renewal::Renewal;
use rhumb_capture::MTLS_DSCP;
use rhumb_policy::Identity;

use crate::socket::Socket;

/// What the receiving agent has done with a connection.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Verdict {
    /// The application has it.
    Delivered,
    /// The application does not listen, or does not answer.
    Undeliverable,
    Forbidden,
}

/// The identity of each pod that is called with mTLS, by its address.
#[derive(Default)]
pub(crate) struct Peers {
    /// Those whose agents have said that they accept it.
    pub(crate) announced: DashMap<IpAddr, Identity>,
    /// This agent's own, which need no announcing.
    pub(crate) local: ArcSwap<HashMap<IpAddr, Identity>>,
}

impl Peers {
    pub(crate) fn at(&self, address: IpAddr) -> Option<Identity> {
        let local = self.local.load().get(&address).cloned();
        local.or_else(|| self.announced.get(&address).map(|identity| identity.clone()))
    }
}

/// Marks the packets of a socket, and so its SYN, as opening mTLS, or stops marking them.
pub(crate) fn mark(socket: &socket2::Socket, to: SocketAddr, is_marked: bool) -> io::Result<()> {
    let class = if is_marked { u32::from(MTLS_DSCP) << 2 } else { 0 };
    match to {
        SocketAddr::V4(_) => socket.set_tos_v4(class),
        SocketAddr::V6(_) => socket.set_tclass_v6(class),
    }
}

/// Returns a marked connection once `peer` has proved who it is and its application has it. So a
/// failure is safe to try again elsewhere. There is no falling back to plaintext.
pub(crate) async fn secure(
    socket: Socket,
    to: SocketAddr,
    (credentials, peer): (Arc<Credentials>, Identity),
    record: &Record,
) -> io::Result<Socket> {
    mark(socket.plain(), to, false)?;
    let fail = |error: io::Error| {
        Refusal::of(&error).iter().for_each(|why| record.refused(*why, Side::Client, to, &error));
        error
    };
    let shaken = socket.handshake(credentials.client(to.ip())?).await.map_err(fail)?;
    let proved = credentials.identify(&shaken).map_err(fail)?;
    if proved != peer {
        let why = io::Error::other(format!("it is {proved}, and should be {peer}"));
        record.refused(Refusal::WrongIdentity, Side::Client, to, &why);
        return Err(why);
    }
    record.shook_hands(Side::Client, &shaken);
    let socket = shaken.with_peer(peer);
    match socket.verdict().await.map_err(fail)? {
        verdict if verdict == Verdict::Delivered as u8 => Ok(socket),
        verdict if verdict == Verdict::Forbidden as u8 => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "its AuthorizationPolicy forbids it",
        )),
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}
