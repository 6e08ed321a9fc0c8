//! What calls are told apart by, once their addresses have names.
//!
//! A text that is empty stands for none. Each is made of Kubernetes names or a domain name, and so is safe in a
//! metric's label. Only a [`Call::path`] comes from a request.

use std::fmt;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// Calls from one [party](crate::Party) to one port of another, as the agent at one end sees them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Link {
    /// Which end that is.
    pub side: Side,
    /// The caller.
    pub from: SmolStr,
    /// Who was called.
    pub to: SmolStr,
    /// The Service that was called, or that has the pod which was. Only the client's side knows it.
    pub service: SmolStr,
    /// The port that the server listens on. If no endpoint was chosen, the one that was dialled.
    pub port: u16,
    /// Its transport.
    pub transport: Transport,
    /// The caller's ServiceAccount, as `NAMESPACE/NAME`. Only with mTLS has it been proved.
    pub identity: SmolStr,
    /// Whether the calls had mTLS.
    pub mtls: bool,
    /// Whether the caller is the server's own node, which is always let in for the kubelet's probes.
    pub is_own_node: bool,
}

/// A [`Link`], narrowed to two pods and to requests that were alike.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Call {
    /// The two workloads.
    pub link: Link,
    /// The calling pod.
    pub from_pod: SmolStr,
    /// The pod that got the last attempt.
    pub to_pod: SmolStr,
    /// The rule that took the requests.
    pub route: SmolStr,
    /// Where no rule did, their method and the [start of their path](crate::path_template).
    pub path: SmolStr,
    /// None for connections.
    pub response: Option<Response>,
}

/// One end of a call.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs, reason = "the names say it")]
pub enum Side {
    #[default]
    Client,
    Server,
}

/// TCP or UDP.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs, reason = "the names say it")]
pub enum Transport {
    #[default]
    Tcp,
    Udp,
}

/// What the client of a request got in the end.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(default, rename_all = "camelCase")]
pub struct Response {
    /// None if no response began.
    pub status: Option<u16>,
    /// A gRPC call's own status.
    pub grpc_status: Option<u8>,
    /// What went wrong that is not the server's own word.
    pub error: Option<CallError>,
}

/// Why a request got no whole response from a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallError {
    /// Its client stopped waiting.
    Abandoned,
    /// Its route's time ran out.
    Timeout,
    /// No endpoint could be connected to, or let it in.
    Unreachable,
    /// The server closed or reset before the response's end.
    Reset,
    /// No rule matched it, or its rule's backend is invalid.
    NoRoute,
    /// The agent refused it as malformed, or for a limit.
    Rejected,
    /// What a later release has added.
    #[serde(other)]
    Other,
}

impl Side {
    /// As in the metrics.
    pub fn name(self) -> &'static str {
        ["client", "server"][self as usize]
    }
}

impl Transport {
    /// As in the metrics.
    pub fn name(self) -> &'static str {
        ["tcp", "udp"][self as usize]
    }
}

impl CallError {
    /// As in the metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Abandoned => "abandoned",
            Self::Timeout => "timeout",
            Self::Unreachable => "unreachable",
            Self::Reset => "reset",
            Self::NoRoute => "no_route",
            Self::Rejected => "rejected",
            Self::Other => "other",
        }
    }
}

impl Response {
    /// Whether an HTTP status says that the server, rather than the request, is at fault.
    pub fn is_failure_status(status: u16) -> bool {
        // 501 and 505 say that the request asked for something that no such server has.
        status == 429 || (status >= 500 && status != 501 && status != 505)
    }

    /// Likewise for gRPC: UNKNOWN, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, INTERNAL, UNAVAILABLE and DATA_LOSS.
    pub fn is_grpc_failure(status: u8) -> bool {
        matches!(status, 2 | 4 | 8 | 13 | 14 | 15)
    }

    /// Whether it counts as an error.
    pub fn is_failure(self) -> bool {
        self.error.is_some()
            || self.status.is_some_and(Self::is_failure_status)
            || self.grpc_status.is_some_and(Self::is_grpc_failure)
    }
}

/// gRPC's names for its statuses, by number.
const GRPC_STATUSES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

impl fmt::Display for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.grpc_status {
            Some(code) => Some(match GRPC_STATUSES.get(usize::from(code)) {
                Some(name) => format!("gRPC {name}"),
                None => format!("gRPC {code}"),
            }),
            None => self.status.map(|status| status.to_string()),
        };
        let error = self.error.map(|error| error.name().replace('_', " "));
        let words = Vec::from_iter(status.into_iter().chain(error));
        f.pad(&if words.is_empty() { "unread".into() } else { words.join(", ") })
    }
}

impl Link {
    /// The end that is on the node.
    pub(crate) fn own_end(&self) -> &SmolStr {
        if self.side == Side::Client { &self.from } else { &self.to }
    }

    /// The other end.
    pub(crate) fn peer_mut(&mut self) -> &mut SmolStr {
        if self.side == Side::Client { &mut self.to } else { &mut self.from }
    }
}
