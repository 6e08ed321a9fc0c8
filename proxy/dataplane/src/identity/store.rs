//! One pod's certificate, and what has come of its handshakes.
//!
//! The control loop writes the certificate. Workers read it for each handshake, and the metrics read
//! the counts.

use std::{
    fmt::{self, Display},
    io,
    net::SocketAddr,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwapOption;
use rhumb_destination_core::{Decision, DenyReason, Inbound, Name};
use rustls::{CertificateError, Error, HandshakeKind};

use super::credentials::Credentials;
use crate::{
    clock::{Seconds, Time, now},
    sync::lock,
};

/// The most refusals of one kind that a pod logs in one window. All are counted.
const MAX_LOGGED: u32 = 10;
const LOG_WINDOW: Seconds = 10.0;

/// One pod's certificate and counters. The control loop writes the certificate, and workers read it.
pub struct TlsState {
    pod: Name,
    /// None until the pod has its first certificate.
    pub credentials: ArcSwapOption<Credentials>,
    /// By side, and then by whether it was resumed.
    pub(crate) handshakes: [[AtomicU64; 2]; 2],
    pub(crate) refusals: [AtomicU64; RejectReason::ALL.len()],
    /// How many attempts to get a certificate have failed.
    pub renewal_failures: AtomicU64,
    /// For each reason, how many were logged in the current window, and when that ends.
    logged: Mutex<[(u32, Time); RejectReason::ALL.len()]>,
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Client,
    Server,
}

/// Why a connection was refused, or in one case would have been.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RejectReason {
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

impl RejectReason {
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
    pub(crate) fn of(error: &io::Error) -> Option<Self> {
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

impl TlsState {
    pub(crate) fn new(pod: Name) -> Self {
        let (credentials, handshakes, refusals, renewal_failures, logged) = Default::default();
        Self { pod, credentials, handshakes, refusals, renewal_failures, logged }
    }

    pub(crate) fn record_handshake(&self, side: Side, finished: &rustls::Connection) {
        let resumed = finished.handshake_kind() == Some(HandshakeKind::Resumed);
        self.handshakes[side as usize][usize::from(resumed)].fetch_add(1, Relaxed);
    }

    /// Counts and logs a caller that the pod's rules refuse or audit.
    pub(crate) fn record_decision(
        &self,
        (rules, decision): (&Inbound, &Decision),
        who: impl Display,
        from: SocketAddr,
        port: u16,
    ) {
        let reason = match decision {
            Decision::Allowed => return,
            Decision::Audited(_) => RejectReason::Audit,
            Decision::Refused(DenyReason::Strict) => RejectReason::Plaintext,
            Decision::Refused(DenyReason::Policy(_)) => RejectReason::Policy,
        };
        let why =
            fmt::from_fn(|f| write!(f, "{who} on port {port}: {}", rules.describe(decision, port)));
        self.refused(reason, Side::Server, from, &why);
    }

    /// Counts a refusal, and logs it unless many of its kind have just been logged.
    pub(crate) fn refused(
        &self,
        reason: RejectReason,
        side: Side,
        peer: SocketAddr,
        why: &dyn Display,
    ) {
        self.refusals[reason as usize].fetch_add(1, Relaxed);
        let (count, until) = &mut lock(&self.logged)[reason as usize];
        if now() >= *until {
            *count = 0;
            *until = now() + LOG_WINDOW;
        }
        *count = count.saturating_add(1);
        if *count <= MAX_LOGGED {
            let what = if reason == RejectReason::Audit { "audited" } else { "refused" };
            let (pod, side, (_, reason)) =
                (&self.pod, side.name(), RejectReason::ALL[reason as usize]);
            tracing::warn!(%pod, %side, %peer, %reason, why = why.to_string(), "connection {what}");
        }
    }
}
