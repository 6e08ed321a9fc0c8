//! The socket that the rest of the crate reads and writes: TCP, with or without mTLS.
//!
//! Whoever holds one need not know which. The differences are that plaintext can be spliced, and that
//! an mTLS socket has a [`Socket::peer`] and can carry the agents' own control frames.
//!
//! Reads and writes are inlined, because each return that follows a system call tends to be mispredicted.

use std::{
    cell::{Cell, RefCell, RefMut},
    future::poll_fn,
    io,
    io::IoSlice,
    net::{Shutdown, SocketAddr},
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::SystemTime,
};

use rhumb_policy::Identity;
use rustix::{net, net::SendFlags};

use super::{
    frame::ControlFrame,
    session::{Authenticator, Phase, SavedSession, Session},
    tcp::{TcpSocket, send},
};

pub(crate) const SCRATCH_BYTES: usize = 16 << 10;

thread_local! {
    /// A worker's one read buffer. Sharing it is why an idle connection holds none.
    pub(crate) static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; SCRATCH_BYTES].into());
}

/// Dropping it resets the connection, so that a cut stream never looks complete, even if the agent
/// is killed. [`Socket::disarm_reset`] makes the close an orderly one.
pub(crate) struct Socket {
    pub(crate) tcp: TcpSocket,
    mtls: Option<Box<Mtls>>,
}

struct Mtls {
    session: RefCell<Session>,
    peer: Identity,
    /// Whether the stream is to be ended when this is dropped. If not, the peer sees a reset.
    ends_on_drop: Cell<bool>,
}

impl Socket {
    pub(crate) fn new(socket: socket2::Socket) -> io::Result<Self> {
        Ok(Self { tcp: TcpSocket::new(socket)?, mtls: None })
    }

    pub(crate) async fn connect(socket: socket2::Socket, to: SocketAddr) -> io::Result<Self> {
        Ok(Self { tcp: TcpSocket::connect(socket, to).await?, mtls: None })
    }

    /// Makes the first mTLS handshake.
    pub(crate) async fn handshake(self, authenticator: Box<dyn Authenticator>) -> io::Result<Self> {
        let mut session = Session::new(authenticator)?;
        if let Err(error) = poll_fn(|cx| session.poll_open(cx, &self.tcp)).await {
            // The TLS alert tells the peer why, and a reset would discard it.
            session.flush_now(&self.tcp);
            self.disarm_reset();
            return Err(error);
        }
        self.with_session(session)
    }

    /// Goes on with the mTLS that another agent has paused. Nothing is sent or read until it is polled.
    pub(crate) fn restore(
        self,
        saved: SavedSession,
        authenticator: Box<dyn Authenticator>,
    ) -> io::Result<Self> {
        self.with_session(Session::restore(saved, authenticator)?)
    }

    /// Whether another agent could take it over. With an mTLS peer of release 0.1.0, none can.
    pub(crate) fn can_pause(&self) -> bool {
        self.session().is_none_or(|session| session.can_renew)
    }

    /// Ready once it needs no key of this agent's. It stays so until [`Self::resume`].
    pub(crate) fn poll_pause(&self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(mut session) = self.session() else { return Poll::Ready(()) };
        session.pause();
        session.read_ahead(cx, &self.tcp);
        if session.is_paused() { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(crate) fn resume(&self) {
        if let Some(mut session) = self.session() {
            session.resume();
            session.flush_now(&self.tcp);
        }
    }

    /// Its mTLS, if it has any and that is paused.
    pub(crate) fn save(&self) -> Option<SavedSession> {
        self.session()?.save()
    }

    /// Starts a new mTLS handshake, if the peer can make one.
    pub(crate) fn renew(&self) {
        if let Some(mut session) = self.session() {
            session.renew();
            session.flush_now(&self.tcp);
        }
    }

    /// When the first of the certificates of its last handshake ends. None if it is plaintext.
    pub(crate) fn expires(&self) -> Option<SystemTime> {
        self.session().map(|session| session.expires)
    }

    /// For a socket that is not being read: lets its mTLS go on hearing from the other agent.
    pub(crate) fn read_ahead(&self, cx: &mut Context<'_>) {
        if let Some(mut session) = self.session() {
            session.read_ahead(cx, &self.tcp);
        }
    }

    /// Waits until nothing more can be sent, on a socket whose peer has ended its stream.
    pub(crate) async fn failed(&self) -> io::Error {
        let heard = poll_fn(|cx| {
            self.read_ahead(cx);
            let error = self.session().and_then(|mut session| session.check_writable().err());
            error.map_or(Poll::Pending, Poll::Ready)
        });
        tokio::select! { biased; error = heard => error, error = self.tcp.failed() => error }
    }

    /// Who the peer has proved to be. None if the connection is plaintext.
    pub(crate) fn peer(&self) -> Option<&Identity> {
        self.mtls.as_ref().map(|mtls| &mtls.peer)
    }

    /// Waits for the receiving agent's first frame, and returns its value.
    pub(crate) async fn connect_status(&self) -> io::Result<u8> {
        poll_fn(|cx| self.session().ok_or(io::ErrorKind::InvalidInput)?.poll_status(cx, &self.tcp))
            .await
    }

    /// Tells the other agent something. If there is no room, the frame goes with the next write.
    pub(crate) fn send_control(&self, frame: ControlFrame, value: u8) {
        if let Some(mut session) = self.session() {
            session.queue_control(frame, value);
            session.flush_now(&self.tcp);
        }
    }

    /// A flag that is set when the other agent says that it is leaving.
    pub(crate) fn peer_is_leaving(&self) -> Option<Rc<Cell<bool>>> {
        self.session().map(|session| session.stream.is_peer_leaving.clone())
    }

    /// Waits for something to read, without reading it.
    pub(crate) async fn readable(&self) {
        poll_fn(|cx| self.poll_readable(cx)).await;
    }

    /// Ready once there is something to read, or there will be no more.
    pub(crate) fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        match self.session() {
            Some(mut session) => session.poll_readable(cx, &self.tcp),
            None => self.tcp.poll_readable(cx),
        }
    }

    /// What has arrived, left in place.
    pub(crate) fn peek<'a>(&self, buffer: &'a mut [u8]) -> &'a [u8] {
        let count = match self.session() {
            Some(session) => {
                let copies = buffer.iter_mut().zip(session.stream.unread());
                copies.map(|(to, byte)| *to = *byte).count()
            }
            None => self.tcp.peek(buffer),
        };
        &buffer[..count]
    }

    /// Whether a plaintext peer is known to have ended its stream.
    pub(crate) fn has_ended(&self) -> bool {
        self.mtls.is_none() && self.tcp.has_ended()
    }

    /// Whether a pooled connection is still open, and has been sent nothing since it was last used.
    pub(crate) fn is_idle(&self) -> bool {
        let is_session_idle = |mut session: RefMut<'_, Session>| {
            // A control frame is not the server's doing.
            session.read_ahead(&mut Context::from_waker(Waker::noop()), &self.tcp);
            let is_leaving = session.stream.is_peer_leaving.get();
            matches!(session.phase, Phase::Open) && !session.stream.is_readable() && !is_leaving
        };
        self.session().is_none_or(is_session_idle) && self.tcp.is_idle()
    }

    /// Whether `splice` would move just the stream's bytes.
    pub(crate) fn can_splice(&self) -> bool {
        self.mtls.is_none() && !self.tcp.has_had_urgent_data()
    }

    /// Passes on a byte of TCP urgent data, if there is one.
    pub(crate) fn pass_urgent_data(&self, to: &Self) {
        let byte = match self.session() {
            Some(mut session) => session.stream.take_urgent(),
            None => self.tcp.recv_urgent(),
        };
        let Some(byte) = byte else { return };
        if to.mtls.is_some() {
            to.send_control(ControlFrame::Urgent, byte);
        } else {
            let _ = net::send(&to.tcp, &[byte], SendFlags::OOB | SendFlags::NOSIGNAL);
        }
    }

    #[inline(always)]
    pub(crate) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        match self.session() {
            Some(mut session) => session.poll_recv(cx, &self.tcp, out),
            None => self.tcp.poll_recv(cx, out),
        }
    }

    /// Reads once, onto the end of `bytes`, which grows only by what arrived.
    #[inline(always)]
    pub(crate) fn poll_append(
        &self,
        cx: &mut Context<'_>,
        bytes: &mut Vec<u8>,
    ) -> Poll<io::Result<usize>> {
        SCRATCH.with_borrow_mut(|scratch| {
            let count = ready!(self.poll_recv(cx, scratch))?;
            bytes.extend_from_slice(&scratch[..count]);
            Poll::Ready(Ok(count))
        })
    }

    /// Reads what has arrived, whether or not the runtime has heard of it.
    pub(crate) fn recv_now(&self, out: &mut [u8]) -> io::Result<usize> {
        match self.session() {
            Some(mut session) => session.recv_now(&self.tcp, out),
            None => self.tcp.recv_now(out),
        }
    }

    /// After `Pending`, the next call must start with the same bytes.
    #[inline(always)]
    pub(crate) fn poll_send(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_send_vectored(cx, &[IoSlice::new(bytes)])
    }

    /// Like [`Self::poll_send`], for bytes that [`Self::shutdown_write`] will follow, so that both can go in one packet.
    pub(crate) fn poll_send_last(
        &self,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.mtls {
            Some(_) => self.poll_send(cx, bytes),
            None => self.tcp.poll_write_with(cx, |fd| {
                net::send(fd, bytes, SendFlags::NOSIGNAL | SendFlags::MORE)
            }),
        }
    }

    pub(crate) async fn send_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[poll_fn(|cx| self.poll_send(cx, bytes)).await?..];
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn poll_send_vectored(
        &self,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self.session() {
            Some(mut session) => session.poll_send(cx, &self.tcp, parts),
            None => self.tcp.poll_write_with(cx, |fd| send(fd, parts)),
        }
    }

    /// Sends the end of the stream. A failure shows in the next read.
    pub(crate) fn shutdown_write(&self) {
        match self.session() {
            Some(mut session) => {
                session.end();
                session.flush_now(&self.tcp);
            }
            None => {
                let _ = self.tcp.get_ref().shutdown(Shutdown::Write);
            }
        }
    }

    /// Makes the coming close deliver what was written, and then the end of the stream.
    pub(crate) fn disarm_reset(&self) {
        let _ = self.tcp.get_ref().set_linger(None);
        if let Some(mtls) = &self.mtls {
            mtls.ends_on_drop.set(true);
        }
    }

    fn with_session(mut self, session: Session) -> io::Result<Self> {
        let peer = session.peer.clone().ok_or(io::ErrorKind::UnexpectedEof)?;
        let mtls = Mtls { session: RefCell::new(session), peer, ends_on_drop: Cell::new(false) };
        self.mtls = Some(Box::new(mtls));
        Ok(self)
    }

    fn session(&self) -> Option<RefMut<'_, Session>> {
        self.mtls.as_ref().map(|mtls| mtls.session.borrow_mut())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(mtls) = self.mtls.take_if(|mtls| mtls.ends_on_drop.get()) {
            mtls.session.into_inner().close(&self.tcp);
        }
    }
}
