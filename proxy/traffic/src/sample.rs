//! Calls of one pod as the data plane or the kernel has counted them, before their addresses have names.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rhumb_destination_core::Name;
use rhumb_policy::Identity;

use crate::{
    call::{Response, Transport},
    counts::Counts,
};

/// Like calls, since the pod was last asked.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The other end.
    pub peer: Peer,
    /// None for connections.
    pub requests: Option<(Option<RouteName>, Response)>,
    /// How many.
    pub counts: Counts,
}

/// The end of a call that is not the pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    /// The agent carried the pod's call.
    Proxied {
        /// The ClusterIP and port, or else the other pod's own.
        called: SocketAddr,
        /// None for a call to a pod's own address.
        service: Option<Name>,
        /// None if none was chosen.
        endpoint: Option<SocketAddr>,
        /// Whether it had mTLS.
        mtls: bool,
    },
    /// The pod's call stayed in the kernel.
    Unproxied {
        /// Where it went. This may be an alias.
        dialled: SocketAddr,
        /// Its transport.
        transport: Transport,
    },
    /// The pod was called.
    Caller {
        /// The caller's address.
        address: IpAddr,
        /// The pod's port.
        port: u16,
        /// None for plaintext.
        identity: Option<Identity>,
        /// Whether the call may have come from further away than its address says.
        was_routed: bool,
    },
}

/// What requests are grouped by.
#[derive(Clone, Debug)]
pub enum RouteName {
    /// The label of the rule that took them.
    Rule(Arc<str>),
    /// Their [`crate::path_template`].
    Path(Arc<str>),
}
