//! The result of `rhumb explain`.
//!
//! One type is the JSON that the command prints and the `Explanation` message of the destination
//! protocol. A test in `rhumb-destination` checks the tags against `destination.proto`.

use serde::{Deserialize, Serialize};

/// Where a connection would go, and why.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize, prost::Message)]
#[serde(default, rename_all = "camelCase")]
pub struct Explanation {
    /// The address and port dialled.
    #[prost(string, tag = "1")]
    pub target: String,
    /// tcp, udp or sctp.
    #[prost(string, tag = "2")]
    pub protocol: String,
    /// The address meant: the one dialled, or the one that it is an alias of.
    #[prost(string, tag = "3")]
    pub address: String,
    /// service, endpoint or external.
    #[prost(string, tag = "4")]
    pub class: String,
    /// The row of the classification that matched, in words.
    #[prost(string, tag = "5")]
    pub reason: String,
    /// balanced, kube-proxy, past-kube-proxy, as-dialled, sidecar or refused.
    #[prost(string, tag = "6")]
    pub path: String,
    /// The Service that is reached.
    #[prost(string, optional, tag = "7")]
    pub service: Option<String>,
    /// The pod that is reached.
    #[prost(string, optional, tag = "8")]
    pub pod: Option<String>,
    /// The exclusion that matched.
    #[prost(string, optional, tag = "9")]
    pub rule: Option<String>,
    /// The Service that has the same address and port, and is not reached.
    #[prost(string, optional, tag = "10")]
    pub shadows: Option<String>,
    /// Where that Service can still be reached.
    #[prost(string, optional, tag = "11")]
    pub service_alias: Option<String>,
    /// The Service's usable endpoints.
    #[prost(string, repeated, tag = "12")]
    pub endpoints: Vec<String>,
    /// What else the operator should know.
    #[prost(string, repeated, tag = "13")]
    pub notes: Vec<String>,
    /// The name asked about, if it was a name.
    #[prost(string, optional, tag = "14")]
    pub name: Option<String>,
    /// The address that the pod is told for it.
    #[prost(string, optional, tag = "15")]
    pub dns: Option<String>,
    /// The SPIFFE ID of the calling pod.
    #[prost(string, optional, tag = "16")]
    pub client_identity: Option<String>,
    /// The SPIFFE IDs of the pods that the call may reach.
    #[prost(string, repeated, tag = "17")]
    pub server_identities: Vec<String>,
    /// mtls or plaintext, or mixed if a Service's endpoints differ. Only for TCP from a named pod.
    #[prost(string, optional, tag = "18")]
    pub encryption: Option<String>,
    /// Why it is, or is not, encrypted.
    #[prost(string, optional, tag = "19")]
    pub encryption_reason: Option<String>,
    /// allowed, audited, refused or mixed.
    #[prost(string, optional, tag = "20")]
    pub authorization: Option<String>,
    /// Which rule decides that.
    #[prost(string, optional, tag = "21")]
    pub authorization_reason: Option<String>,
}
