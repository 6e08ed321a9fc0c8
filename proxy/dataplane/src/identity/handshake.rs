//! Mutual TLS between enrolled pods, on the original port and from the client's own address.
//!
//! This is the client's side, which `outbound::connect` calls. The server's side is `inbound::proxy`.

use std::{io, net::SocketAddr};

use rhumb_capture::MTLS_DSCP;
use rhumb_policy::Identity;

use super::{
    credentials::Credentials,
    store::{RejectReason, Side, TlsState},
};
use crate::net::socket::Socket;

/// What the receiving agent has done with a connection.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum ConnectStatus {
    /// The application has it.
    Delivered,
    /// The application does not listen, or does not answer.
    Undeliverable,
    /// An AuthorizationPolicy does not allow the caller.
    Forbidden,
}

/// Marks the packets of a socket, and so its SYN, as opening mTLS, or stops marking them.
pub(crate) fn mark_syn(
    socket: &socket2::Socket,
    to: SocketAddr,
    is_marked: bool,
) -> io::Result<()> {
    let class = if is_marked { u32::from(MTLS_DSCP) << 2 } else { 0 };
    match to {
        SocketAddr::V4(_) => socket.set_tos_v4(class),
        SocketAddr::V6(_) => socket.set_tclass_v6(class),
    }
}

/// Returns a connection whose SYN was marked, once `peer` has proved who it is and its application has it. So a
/// failure is safe to try again elsewhere. There is no falling back to plaintext.
pub(crate) async fn connect_mtls(
    socket: Socket,
    to: SocketAddr,
    credentials: &Credentials,
    peer: Identity,
    tls: &TlsState,
) -> io::Result<Socket> {
    let fail = |error: io::Error| {
        if let Some(reason) = RejectReason::of(&error) {
            tls.refused(reason, Side::Client, to, &error);
        }
        error
    };
    let stream = socket.handshake(credentials.client(to.ip())?).await.map_err(fail)?;
    let proved = credentials.identify(&stream).map_err(fail)?;
    if proved != peer {
        let why = io::Error::other(format!("it is {proved}, and should be {peer}"));
        tls.refused(RejectReason::WrongIdentity, Side::Client, to, &why);
        return Err(why);
    }
    tls.record_handshake(Side::Client, &stream);
    let socket = stream.with_peer(peer);
    match socket.connect_status().await.map_err(fail)? {
        status if status == ConnectStatus::Delivered as u8 => Ok(socket),
        status if status == ConnectStatus::Forbidden as u8 => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "its AuthorizationPolicy forbids it",
        )),
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}
