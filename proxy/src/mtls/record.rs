//! One pod's certificate, and what has come of its handshakes.

use std::{
    fmt::Display,
    io,
    net::SocketAddr,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwapOption;
use rhumb_destination::{Decision, Name};
use rustls::{CertificateError, Error, HandshakeKind};

use super::Credentials;
use crate::{
    balance::{Time, now},
    lock,
    socket::Handshaken,
};

/// A pod logs at most this many refusals of one kind in this many seconds. All are counted.
const LOGGED: (u32, Time) = (10, 10.0);

pub(crate) struct Record {
    pod: Name,
    pub(crate) credentials: ArcSwapOption<Credentials>,
    /// By side, and then by whether it was resumed.
    pub(crate) handshakes: [[AtomicU64; 2]; 2],
    pub(crate) refusals: [AtomicU64; Refusal::ALL.len()],
    pub(crate) renewal_failures: AtomicU64,
    logged: Mutex<[(u32, Time); Refusal::ALL.len()]>,
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Client,
    Server,
}

/// Why a connection was refused, or in one case would have been.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    NoCertificate,
    Expired,
    UnknownRoot,
    WrongIdentity,
    BadCertificate,
    /// The peer's bytes are no TLS 1.3 handshake, or never came.
    NotTls,
    /// The peer would not have this pod's certificate.
    Rejected,
    Plaintext,
    Policy,
    Audit,
}

impl Side {
    pub(crate) const ALL: [Self; 2] = [Self::Client, Self::Server];

    pub(crate) fn name(self) -> &'static str {
        ["client", "server"][self as usize]
    }
}

impl Refusal {
    pub(crate) const ALL: [(Self, &'static str); 10] = [
        (Self::NoCertificate, "no_certificate"),
        (Self::Expired, "expired"),
        (Self::UnknownRoot, "unknown_root"),
        (Self::WrongIdentity, "wrong_identity"),
        (Self::BadCertificate, "bad_certificate"),
        (Self::NotTls, "not_tls"),
        (Self::Rejected, "rejected_by_peer"),
        (Self::Plaintext, "plaintext"),
        (Self::Policy, "policy"),
        (Self::Audit, "audit"),
    ];

    /// None if the handshake failed for want of a connection, which refuses nobody.
    pub(super) fn of(error: &io::Error) -> Option<Self> {
        Some(match error.get_ref()?.downcast_ref()? {
            Error::NoCertificatesPresented => Self::NoCertificate,
            Error::InvalidCertificate(why) => match why {
                CertificateError::Expired | CertificateError::ExpiredContext { .. } => {
                    Self::Expired
                }
                CertificateError::UnknownIssuer => Self::UnknownRoot,
                CertificateError::NotValidForName => Self::WrongIdentity,
                _ => Self::BadCertificate,
            },
            Error::AlertReceived(_) => Self::Rejected,
            _ => Self::NotTls,
        })
    }
}

impl Record {
    pub(crate) fn new(pod: Name) -> Self {
        let (credentials, handshakes, refusals, renewal_failures, logged) = Default::default();
        Self { pod, credentials, handshakes, refusals, renewal_failures, logged }
    }

    pub(super) fn shook_hands(&self, side: Side, shaken: &Handshaken) {
        let resumed = shaken.session().handshake_kind() == Some(HandshakeKind::Resumed);
        self.handshakes[side as usize][usize::from(resumed)].fetch_add(1, Relaxed);
    }

    /// Records what the pod's rules make of a caller, and says whether it is let in.
    pub(crate) fn admits(
        &self,
        decision: &Decision,
        who: impl Display,
        from: SocketAddr,
        port: u16,
    ) -> bool {
        let refusal = match decision {
            Decision::Allowed => return true,
            Decision::Audited(_) => Refusal::Audit,
            Decision::Refused(rhumb_destination::DenyReason::Strict) => Refusal::Plaintext,
            Decision::Refused(rhumb_destination::DenyReason::Policy(_)) => Refusal::Policy,
        };
        self.refused(
            refusal,
            Side::Server,
            from,
            &format_args!("{who} on port {port}: {decision}"),
        );
        refusal == Refusal::Audit
    }

    pub(super) fn refused(
        &self,
        refusal: Refusal,
        side: Side,
        peer: SocketAddr,
        why: &dyn Display,
    ) {
        self.refusals[refusal as usize].fetch_add(1, Relaxed);
        let (count, until) = &mut lock(&self.logged)[refusal as usize];
        if now() >= *until {
            (*count, *until) = (0, now() + LOGGED.1);
        }
        *count = count.saturating_add(1);
        if *count <= LOGGED.0 {
            let (pod, side, reason) = (&self.pod, side.name(), Refusal::ALL[refusal as usize].1);
            let what = if refusal == Refusal::Audit { "audited" } else { "refused" };
            tracing::warn!(%pod, %side, %peer, %reason, why = why.to_string(), "connection {what}");
        }
    }
}
