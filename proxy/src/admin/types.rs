//! What an agent tells `rhumb status`, `tap`, `top` and `explain`, one line of JSON at a time.
//!
//! A missing field has its default, so that a command and an agent of different releases get on.
//! Any text may hold what a user or a nameserver wrote.

#![allow(missing_docs, reason = "where a field has none, its name says it")]

use std::net::{IpAddr, SocketAddr};

use rhumb_dataplane::{Finding, Hung};
use rhumb_destination::{EnrolmentStatus, Explanation};
use serde::{Deserialize, Serialize};

/// The problem of an agent that gets no updates. Commands of other releases know it by this text, so it stays.
pub(crate) const STALE_PROBLEM: &str = "it gets no updates, and routes by an old copy of the cluster's state: no replica of \
    the destination service answers, or the API server does not";

/// One agent's state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub node: String,
    pub version: String,
    /// Why it is not ready, if it is not.
    pub fault: Option<String>,
    /// None until the first snapshot.
    pub synced_seconds_ago: Option<u64>,
    pub disabled: bool,
    pub services: usize,
    pub policies: Vec<String>,
    /// What the operator has to put right.
    pub problems: Vec<String>,
    /// How many tables were written again after someone else changed them.
    pub repairs: u64,
    /// Whether rhumb is asked to decide the source address of any flow.
    pub decides_sources: bool,
    /// Other components' chains that masquerade before rhumb's does.
    pub earlier_masquerades: Vec<String>,
    pub pods: Vec<PodStatus>,
    /// The names that were seen to reach a Service which they do not name.
    pub collisions: Vec<String>,
    /// What enrolling the observed pods would change, under the policy now in force.
    pub findings: Vec<Finding>,
    /// How often there was no room for another finding.
    pub findings_left_out: u64,
}

/// A pod that is enrolled or observed, or should be.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub name: String,
    /// As its `rhumb.dev/status` annotation has it.
    pub status: String,
    pub captures_dns: bool,
    pub identity: Option<String>,
    pub certificate_seconds_left: Option<u64>,
}

/// What a node's pods sent to Services in one period.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Traffic {
    pub seconds: f64,
    pub endpoints: Vec<EndpointTraffic>,
}

/// One endpoint's part of that. A call is a request, a TCP connection or a failed connect.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointTraffic {
    /// `NAMESPACE/NAME:PORT`.
    pub service: String,
    pub address: String,
    pub pod: Option<String>,
    pub calls: u64,
    pub failures: u64,
    /// How many calls were timed, and the sum of their waits.
    pub timed: u64,
    pub seconds_waited: f64,
    pub in_flight: u32,
    /// The balancer's estimate, in seconds. None until it has one.
    pub cost: Option<f64>,
    pub ejected: bool,
}

/// One line of `/top`. It is a [`Traffic`] with more fields, which that released type cannot have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Reading {
    pub seconds: f64,
    pub endpoints: Vec<EndpointReading>,
    /// The pods that were called by their own addresses. Their `service` is their workload and port.
    pub direct: Vec<EndpointReading>,
}

/// One endpoint's part of that.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct EndpointReading {
    #[serde(flatten)]
    pub traffic: EndpointTraffic,
    pub hung: Option<Hung>,
}

/// An agent's answer to `explain`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Explained {
    pub explanation: Explanation,
    pub source: Source,
    pub resolution: Option<Resolution>,
}

/// Who answered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Source {
    pub node: String,
    pub synced_seconds_ago: u64,
    /// Whether the answer is what happens, and not what would if the pod were enrolled.
    pub in_force: bool,
}

/// How a name was resolved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resolution {
    /// None if the agent answers that name itself.
    pub nameserver: Option<SocketAddr>,
    /// The name that had an answer, and then each CNAME's target.
    pub names: Vec<String>,
    /// What the nameserver gave. The first is the one that is explained.
    pub addresses: Vec<IpAddr>,
}

impl Status {
    /// Whether the agent has had no word from its source for too long.
    pub fn is_stale(&self) -> bool {
        self.problems.iter().any(|problem| problem == STALE_PROBLEM)
    }
}

impl PodStatus {
    /// Its `status`, parsed.
    pub fn enrolment(&self) -> EnrolmentStatus {
        self.status.as_str().into()
    }
}

/// A pod's open connections to one address, which an uninstall would end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Connections {
    pub pod: String,
    /// The address and port that were dialled.
    pub target: String,
    pub service: Option<String>,
    pub carrier: Carrier,
    pub count: usize,
}

/// What of rhumb's a connection depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Carrier {
    /// The agent's HTTP/2 proxy. Only the streams that outlast the drain end.
    Http2,
    /// The rules of the kernel path, an exclusion, an alias or an egress gateway.
    Kernel,
    /// The agent's TCP relay.
    #[default]
    #[serde(other)]
    Tcp,
}
