//! How the agent is run, and why it may not be.
//!
//! `rhumb agent` fills [`Options`] from its flags, and passes them to [`crate::run`].

use std::{
    collections::BTreeMap, io, net::SocketAddr, num::NonZero, path::PathBuf, time::Duration,
};

use rhumb_capture::cni::Installation;
use rhumb_destination::{
    GatewayUpdate, Name,
    grpc::{DestinationClient, DnsRelays},
    kube::Access,
};
use rhumb_policy::PortSet;
use tokio::sync::watch;

use crate::spans::OtlpEndpoint;

/// How to run the agent.
#[derive(Debug)]
pub struct Options {
    /// The node that it runs on.
    pub node: String,
    /// Pods to enrol with no label to ask for it, and the paths of their network namespaces.
    pub pods: BTreeMap<Name, PathBuf>,
    /// Where the runtime mounts pods' network namespaces. With this, labelled pods are enrolled.
    pub netns_folder: Option<PathBuf>,
    /// Where to install the CNI plugin.
    pub cni: Option<Installation>,
    /// The DaemonSet that runs it. If that is gone at SIGTERM, the agent cleans up the node.
    pub daemon_set: Option<Name>,
    /// Where to serve `/ready`, `/live` and `/metrics`.
    pub admin: SocketAddr,
    /// A Unix socket that serves the same, for probes that must reach this agent and no other.
    pub admin_socket: Option<PathBuf>,
    /// The most connections that one pod has open in each direction.
    pub connections_per_pod: usize,
    /// How many threads carry traffic.
    pub workers: NonZero<usize>,
    /// How long open connections get to end after SIGTERM.
    pub drain: Duration,
    /// Whether a pod with an overlap rule is refused lookups while no agent runs.
    pub refuse_lookups: bool,
    /// How long an alias keeps working after it was given to a pod that has since left the mesh.
    pub alias_grace: Duration,
}

/// What [`crate::run_with`] takes beyond [`Options`], which is released and so cannot grow.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ExtraOptions {
    /// The cluster to ask about the DaemonSet at SIGTERM, if not the default one.
    pub cluster: Option<Access>,
    /// Whether a [supervisor](crate::supervise) is to be told that the agent is alive.
    pub is_supervised: bool,
    /// Whether to start as if SIGTERM had come, to finish what an agent that crashed was doing.
    pub is_stopping: bool,
    /// Where to send the lookups that [`Options::refuse_lookups`] would refuse.
    pub dns_relays: Option<watch::Receiver<DnsRelays>>,
    /// Is told whether the agent is ready, so that the node's start-up taint can be lifted. With this, the agent
    /// also keeps the CNI plugin in force through a reboot.
    pub lifts_taint: Option<watch::Sender<bool>>,
    /// Is told what the snapshot says wrongly of egress gateways, for the policies' status.
    pub gateway_updates: Option<watch::Sender<Vec<GatewayUpdate>>>,
    /// The destination service, if that is the source. It knows the labels of other nodes' pods.
    pub destination: Option<DestinationClient>,
    /// Where to send a span for each request that is part of a sampled trace.
    pub otlp_endpoint: Option<OtlpEndpoint>,
    /// The Service ports that stay in the proxy even if they are plain TCP.
    pub proxied_ports: PortSet,
}

/// Why the agent cannot run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(transparent)]
    Kernel(#[from] rhumb_capture::Error),
    #[error("cannot listen on the admin address {0}: {1}")]
    Admin(SocketAddr, io::Error),
    #[error("cannot listen on the admin socket {0:?}: {1}")]
    AdminSocket(PathBuf, io::Error),
    #[error("cannot remove the CNI plugin from {0:?}: {1}")]
    Cni(PathBuf, io::Error),
    #[error("cannot start: {0}")]
    Start(#[from] io::Error),
    #[error("{0}")]
    Configuration(String),
    #[error("the source of updates has stopped")]
    SourceStopped,
}
