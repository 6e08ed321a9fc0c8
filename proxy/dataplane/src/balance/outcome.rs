//! How a call to an endpoint ended.
//!
//! Every protocol reduces its result to one [`Outcome`], and gives that to its
//! [`super::in_flight::InFlight`]. So the balancer and the metrics cannot disagree.
//!
//! A call that says nothing about its endpoint has no outcome. One example is a request that met a
//! pooled connection just as the server closed it, and was sent again.

use crate::clock::Seconds;

/// How one request, TCP connection or connect ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    /// An HTTP request reached the endpoint. It failed if the status blames the server, or if no
    /// response came.
    Request { latency: Seconds, failed: bool },
    /// The server of a TCP connection sent its first bytes.
    Answered,
    /// The server turned the call away without working on it: it hung up without a word, or refused
    /// an HTTP/2 stream. That is quick, so its time says nothing of the server's speed.
    Refused,
    /// The client of an HTTP request stopped waiting for the response, after this long.
    AbandonedRequest { latency: Seconds },
    /// A client stopped waiting for a TCP server's first bytes, or for a body whose head has been counted.
    AbandonedConnection,
    /// The connect or the mTLS handshake failed.
    Unreachable,
}

impl Outcome {
    pub(crate) fn is_failure(self) -> bool {
        match self {
            Self::Request { failed, .. } => failed,
            Self::Answered | Self::AbandonedRequest { .. } | Self::AbandonedConnection => false,
            Self::Refused | Self::Unreachable => true,
        }
    }
}
