//! The TLS sessions of one connection between two agents. It does no I/O, and has no clock.
//!
//! ```text
//! Handshaking ──▶ Open ──▶ Closing ──▶ Paused ──▶ Handshaking
//!                  └─── the peer closes first ──▶┘
//! ```
//!
//! In `rhumb/2`, close_notify ends a TLS session and not the application's [`Stream`]. The peer answers with
//! its own, and a new handshake follows on the same TCP connection. That authenticates a long connection
//! again. It also lets another agent take the connection over: while it is paused, there are no keys.

use std::{
    io,
    io::{BufRead, IoSlice, Write},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rhumb_policy::Identity;

use super::{
    frame::{ControlFrame, FrameReader, data_frames},
    record::RecordReader,
    stream::{Stream, StreamState},
};

/// The versions of the frames, the preferred first. Only that one can handshake again.
pub(crate) const ALPN: [&[u8]; 2] = [b"rhumb/2", b"rhumb/1"];

/// One side's part in each handshake of a connection.
pub(crate) trait Authenticator {
    /// Starts a handshake, with the certificate that the pod has now.
    fn start(&mut self) -> io::Result<rustls::Connection>;

    /// Checks who the peer is, and says when the first of the two certificates ends.
    fn verify(&mut self, finished: &rustls::Connection) -> io::Result<(Identity, SystemTime)>;

    /// Is told of a handshake that either side has refused.
    fn refused(&self, error: &io::Error);
}

/// One end of an mTLS connection.
pub(crate) struct Session {
    pub(crate) stream: Stream,
    pub(crate) phase: Phase,
    /// None until the first handshake is done.
    pub(crate) peer: Option<Identity>,
    /// When the connection stops being authenticated.
    pub(crate) expires: SystemTime,
    /// Whether the peer speaks `rhumb/2`.
    pub(crate) can_renew: bool,
    /// Whether a send is waiting for the peer, and must be woken by whichever read hears from it.
    pub(crate) is_send_waiting: bool,
    /// Whether the connection is to stay paused.
    is_held: bool,
    /// Whether another agent may have it by now, and so be sending what is unsent.
    is_saved: bool,
    authenticator: Box<dyn Authenticator>,
    /// None between two sessions.
    rustls: Option<rustls::Connection>,
    frames: FrameReader,
    record: RecordReader,
    /// The end of the last session, which has not fitted into the socket yet.
    unsent: Vec<u8>,
    /// The start of the peer's next handshake, which came with the end of the last session.
    early: Vec<u8>,
}

#[derive(Debug)]
pub(crate) enum Phase {
    Handshaking,
    Open,
    /// This side has sent close_notify, and reads on until the peer's.
    Closing,
    /// Both sides have sent close_notify.
    Paused,
    /// The peer has ended its stream, and then closed the connection.
    Disconnected,
    /// The error is reported once the bytes that came before it have been read.
    Failed(io::Error),
}

/// A paused session, as another agent is given it. It holds no key.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct SavedSession {
    /// As `NAMESPACE/NAME`.
    #[prost(string, tag = 1)]
    pub(crate) peer: String,
    #[prost(uint64, tag = 2)]
    expires_seconds: u64,
    #[prost(message, required, tag = 3)]
    stream: StreamState,
    #[prost(bytes, tag = 4)]
    unread: Vec<u8>,
    #[prost(bytes, tag = 5)]
    unsent: Vec<u8>,
    #[prost(bytes, tag = 6)]
    early: Vec<u8>,
    /// There will be no more handshakes, and only the unread bytes are left to deliver.
    #[prost(bool, tag = 7)]
    is_disconnected: bool,
}

impl Session {
    /// Starts the first handshake.
    pub(crate) fn new(authenticator: Box<dyn Authenticator>) -> io::Result<Self> {
        let mut session = Self::paused(authenticator);
        session.start_handshake()?;
        Ok(session)
    }

    /// Goes on from where another agent has paused. The peer must prove to be the same again.
    pub(crate) fn restore(
        saved: SavedSession,
        authenticator: Box<dyn Authenticator>,
    ) -> io::Result<Self> {
        let expires = UNIX_EPOCH.checked_add(Duration::from_secs(saved.expires_seconds));
        let mut session = Self {
            stream: Stream::restore(saved.stream, &saved.unread),
            peer: Some(saved.peer.parse().map_err(io::Error::other)?),
            expires: expires.ok_or(io::ErrorKind::InvalidData)?,
            can_renew: true,
            unsent: saved.unsent,
            early: saved.early,
            ..Self::paused(authenticator)
        };
        match saved.is_disconnected {
            true => session.phase = Phase::Disconnected,
            false => session.start_handshake()?,
        }
        Ok(session)
    }

    /// None unless it [is paused](Self::is_paused). It then writes nothing until it is resumed.
    pub(crate) fn save(&mut self) -> Option<SavedSession> {
        self.is_paused().then_some(())?;
        self.is_saved = true;
        Some(SavedSession {
            peer: self.peer.as_ref()?.to_string(),
            expires_seconds: self.expires.duration_since(UNIX_EPOCH).ok()?.as_secs(),
            stream: self.stream.state.clone(),
            unread: self.stream.unread().clone().into(),
            unsent: self.unsent.clone(),
            early: self.early.clone(),
            is_disconnected: !matches!(self.phase, Phase::Paused),
        })
    }

    /// Ends this TLS session, so that a new handshake follows.
    pub(crate) fn renew(&mut self) {
        if let (Phase::Open, true, Some(rustls)) = (&self.phase, self.can_renew, &mut self.rustls) {
            rustls.send_close_notify();
            self.phase = Phase::Closing;
        }
    }

    /// Ends this TLS session, or the one that is starting, and starts no other until [`Self::resume`].
    pub(crate) fn pause(&mut self) {
        self.is_held = true;
        self.renew();
    }

    /// Whether nothing more needs a key of this agent's.
    pub(crate) fn is_paused(&self) -> bool {
        match self.phase {
            Phase::Paused => true,
            Phase::Disconnected | Phase::Failed(_) => self.stream.state.has_peer_ended,
            Phase::Handshaking | Phase::Open | Phase::Closing => false,
        }
    }

    pub(crate) fn resume(&mut self) {
        self.is_held = false;
        self.is_saved = false;
        if matches!(self.phase, Phase::Paused)
            && let Err(error) = self.start_handshake()
        {
            self.fail(error);
        }
    }

    /// Whether anything more that is read from the wire could be used.
    pub(crate) fn wants_read(&self) -> bool {
        match self.phase {
            Phase::Handshaking => true,
            // With `rhumb/1` there is no window, and no handshake to listen for.
            Phase::Open if !self.can_renew => !self.stream.is_readable(),
            Phase::Open => self.stream.has_room(false),
            Phase::Closing => self.stream.has_room(true),
            Phase::Paused | Phase::Disconnected | Phase::Failed(_) => false,
        }
    }

    pub(crate) fn wants_write(&self) -> bool {
        if self.is_saved {
            return false;
        }
        !self.unsent.is_empty() || self.rustls.as_ref().is_some_and(|rustls| rustls.wants_write())
    }

    /// Writes some of what is waiting to go on the wire.
    pub(crate) fn write(&mut self, wire: &mut dyn Write) -> io::Result<usize> {
        match &mut self.rustls {
            Some(rustls) if self.unsent.is_empty() => rustls.write_tls(wire),
            _ => {
                let count = wire.write(&self.unsent)?;
                self.unsent = self.unsent.split_off(count);
                Ok(count)
            }
        }
    }

    /// Takes bytes from the wire. The application's go into `out`, and are counted, or else are kept.
    pub(crate) fn decrypt(&mut self, mut wire: &[u8], out: &mut [u8]) -> usize {
        let mut filled = 0;
        while !wire.is_empty() && !matches!(self.phase, Phase::Paused | Phase::Failed(_)) {
            let record;
            (record, wire) = wire.split_at(self.record.take(wire));
            if let Err(error) = self.decrypt_record(record, out, &mut filled) {
                self.fail(error);
            }
        }
        if matches!(self.phase, Phase::Paused) {
            self.early.extend_from_slice(wire);
            if !self.is_held {
                self.resume();
            }
        }
        filled
    }

    /// The TCP stream has ended. Before the application's has, that is a cut.
    pub(crate) fn disconnect(&mut self) {
        match self.stream.state.has_peer_ended {
            true => self.phase = Phase::Disconnected,
            false => self.fail(io::ErrorKind::ConnectionReset.into()),
        }
    }

    pub(crate) fn fail(&mut self, error: io::Error) {
        self.phase = Phase::Failed(error);
    }

    /// The error that it has failed with, if it has. Only the first caller gets the details.
    pub(crate) fn check(&mut self) -> io::Result<()> {
        match &mut self.phase {
            Phase::Failed(error) => Err(std::mem::replace(error, error.kind().into())),
            _ => Ok(()),
        }
    }

    /// Like [`Self::check`], and also fails if the peer has closed the connection.
    pub(crate) fn check_writable(&mut self) -> io::Result<()> {
        match self.phase {
            Phase::Disconnected => Err(io::ErrorKind::BrokenPipe.into()),
            _ => self.check(),
        }
    }

    /// Fails once a certificate of the last handshake has ended.
    pub(crate) fn check_expiry(&mut self, now: SystemTime) {
        if matches!(self.phase, Phase::Open | Phase::Closing) && now > self.expires {
            self.fail(expired());
        }
    }

    /// Whether [`Self::encrypt`] may be called. A side that cannot read would never see a window update, so
    /// it does not wait for one.
    pub(crate) fn can_send(&self) -> bool {
        let has_to_wait = self.can_renew && self.stream.is_window_full() && self.wants_read();
        matches!(self.phase, Phase::Open) && !has_to_wait
    }

    /// Encrypts the start of `parts`.
    pub(crate) fn encrypt(&mut self, parts: &[IoSlice<'_>]) -> io::Result<()> {
        let state = &mut self.stream.state;
        let rustls = self.rustls.as_mut().filter(|_| !state.has_ended);
        let mut writer = rustls.ok_or(io::ErrorKind::BrokenPipe)?.writer();
        // With no buffer limit, it takes them all.
        state.unreported =
            data_frames(parts, |frames| writer.write_vectored(frames).map(drop))? as u64;
        state.in_flight += state.unreported;
        Ok(())
    }

    /// Counts bytes that have been read, and lets the peer send as many more.
    pub(crate) fn acknowledge(&mut self, count: usize) {
        if let Some(units) = self.stream.acknowledge(count).filter(|_| self.can_renew) {
            self.queue_control(ControlFrame::WindowUpdate, units);
        }
    }

    pub(crate) fn queue_control(&mut self, frame: ControlFrame, value: u8) {
        let bytes = [frame as u8, value];
        match (&self.phase, &mut self.rustls) {
            _ if self.stream.state.has_ended && !self.can_renew => {}
            // With no buffer limit, this cannot fail.
            (Phase::Open, Some(rustls)) => drop(rustls.writer().write_all(&bytes)),
            _ => self.stream.state.queued_frames.extend(bytes),
        }
    }

    /// Ends the application's stream. Without this, the peer takes it to have been cut.
    pub(crate) fn end(&mut self) {
        match &mut self.rustls {
            _ if self.stream.state.has_ended => {}
            Some(rustls) if !self.can_renew => rustls.send_close_notify(),
            _ => self.queue_control(ControlFrame::End, 0),
        }
        self.stream.state.has_ended = true;
    }

    fn paused(authenticator: Box<dyn Authenticator>) -> Self {
        Self {
            stream: Stream::default(),
            phase: Phase::Paused,
            peer: None,
            expires: UNIX_EPOCH,
            can_renew: false,
            is_send_waiting: false,
            is_held: false,
            is_saved: false,
            authenticator,
            rustls: None,
            frames: FrameReader::default(),
            record: RecordReader::default(),
            unsent: Vec::new(),
            early: Vec::new(),
        }
    }

    fn start_handshake(&mut self) -> io::Result<()> {
        let mut rustls = self.authenticator.start()?;
        // No more is written until the last write has left.
        rustls.set_buffer_limit(None);
        self.rustls = Some(rustls);
        self.phase = Phase::Handshaking;
        let early = std::mem::take(&mut self.early);
        self.decrypt(&early, &mut []);
        Ok(())
    }

    /// Takes one record, or a part of one.
    fn decrypt_record(
        &mut self,
        mut record: &[u8],
        out: &mut [u8],
        filled: &mut usize,
    ) -> io::Result<()> {
        let Some(rustls) = &mut self.rustls else { return Ok(()) };
        while !record.is_empty() && rustls.read_tls(&mut record)? > 0 {}
        let is_handshaking = matches!(self.phase, Phase::Handshaking);
        let state = rustls.process_new_packets().map_err(|error| {
            // A client has finished its handshake by the time that the server refuses its certificate.
            let is_refusal = is_handshaking || matches!(error, rustls::Error::AlertReceived(_));
            let error = io::Error::new(io::ErrorKind::InvalidData, error);
            if is_refusal {
                self.authenticator.refused(&error);
            }
            error
        })?;
        // The record that finishes a handshake holds nothing of the application's.
        match (is_handshaking, rustls.is_handshaking()) {
            (true, false) => return self.finish_handshake(),
            (true, true) if state.peer_has_closed() => {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            _ => {}
        }
        let mut reader = rustls.reader();
        while let Ok(plain @ [_, ..]) = reader.fill_buf() {
            self.frames
                .read(plain, |piece| *filled += self.stream.receive(piece, &mut out[*filled..]));
            let count = plain.len();
            reader.consume(count);
        }
        match (state.peer_has_closed(), self.can_renew) {
            (false, _) => {}
            (true, false) => self.stream.state.has_peer_ended = true,
            (true, true) => {
                rustls.send_close_notify();
                while rustls.write_tls(&mut self.unsent)? > 0 {}
                self.rustls = None;
                self.phase = Phase::Paused;
            }
        }
        Ok(())
    }

    fn finish_handshake(&mut self) -> io::Result<()> {
        let Some(rustls) = &mut self.rustls else { return Ok(()) };
        let (peer, expires) = self.authenticator.verify(rustls)?;
        let can_renew = rustls.alpn_protocol() == Some(ALPN[0]);
        if self.peer.as_ref().is_some_and(|before| *before != peer || !can_renew) {
            return Err(io::Error::other(format!("the connection was taken over by {peer}")));
        }
        rustls.writer().write_all(&std::mem::take(&mut self.stream.state.queued_frames))?;
        self.peer = Some(peer);
        self.expires = expires;
        self.can_renew = can_renew;
        self.phase = Phase::Open;
        if self.is_held {
            self.renew();
        }
        Ok(())
    }
}

/// The error of a connection that was not authenticated again in time.
pub(crate) fn expired() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "a certificate of the connection has expired")
}
