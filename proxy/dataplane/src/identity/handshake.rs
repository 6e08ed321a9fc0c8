//! Mutual TLS between enrolled pods, on the original port and from the client's own address.
//!
//! `outbound::connect` is the client's side, and `inbound::proxy` the server's. Each gives its socket a
//! [`PodAuthenticator`], which takes part in the first handshake and in every later one.

use std::{io, net::SocketAddr, sync::Arc, time::SystemTime};

use rhumb_capture::MTLS_DSCP;
use rhumb_policy::Identity;

use super::{
    credentials::Credentials,
    store::{RejectReason, Side, TlsState},
};
use crate::net::{session::Authenticator, socket::Socket};

/// A pod's side of the handshakes of one connection.
pub(crate) struct PodAuthenticator {
    tls: Arc<TlsState>,
    side: Side,
    peer_address: SocketAddr,
    /// Who the peer has to be. None if it may be anyone.
    expected: Option<Identity>,
    /// What the handshake under way was started with.
    credentials: Option<Arc<Credentials>>,
}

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

impl PodAuthenticator {
    pub(crate) fn new(
        tls: &Arc<TlsState>,
        side: Side,
        peer_address: SocketAddr,
        expected: Option<Identity>,
    ) -> Box<Self> {
        Box::new(Self { tls: tls.clone(), side, peer_address, expected, credentials: None })
    }
}

impl Authenticator for PodAuthenticator {
    fn start(&mut self) -> io::Result<rustls::Connection> {
        let current = self.tls.credentials.load_full();
        let missing = || io::Error::new(io::ErrorKind::NotFound, "the pod has no certificate");
        let credentials = self.credentials.insert(current.ok_or_else(missing)?);
        match self.side {
            Side::Client => credentials.client(self.peer_address.ip()),
            Side::Server => credentials.server(),
        }
    }

    fn verify(&mut self, finished: &rustls::Connection) -> io::Result<(Identity, SystemTime)> {
        let credentials = self.credentials.take().ok_or(io::ErrorKind::InvalidInput)?;
        let (proved, expires) =
            credentials.identify(finished).inspect_err(|error| self.refused(error))?;
        if let Some(expected) = self.expected.as_ref().filter(|expected| **expected != proved) {
            let why = io::Error::other(format!("it is {proved}, and should be {expected}"));
            self.tls.refused(RejectReason::WrongIdentity, self.side, self.peer_address, &why);
            return Err(why);
        }
        self.tls.record_handshake(self.side, finished);
        self.expected = Some(proved.clone());
        Ok((proved, expires.min(credentials.expires)))
    }

    fn refused(&self, error: &io::Error) {
        if let Some(reason) = RejectReason::of(error) {
            self.tls.refused(reason, self.side, self.peer_address, error);
        }
    }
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
    peer: Identity,
    tls: &Arc<TlsState>,
) -> io::Result<Socket> {
    let socket = socket.handshake(PodAuthenticator::new(tls, Side::Client, to, Some(peer))).await?;
    match socket.connect_status().await? {
        status if status == ConnectStatus::Delivered as u8 => Ok(socket),
        status if status == ConnectStatus::Forbidden as u8 => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "its AuthorizationPolicy forbids it",
        )),
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}
