//! Why a pod is not enrolled. The text goes into its status annotation, after `failed:`.

use std::io;

use rhumb_destination::Name;

/// Why a pod is not enrolled.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Kernel(#[from] rhumb_capture::Error),
    #[error("cannot listen on its loopback interface: {0}")]
    Listen(io::Error),
    #[error("cannot capture its DNS, which needs CAP_NET_RAW too: {0}")]
    Dns(io::Error),
    #[error("cannot load a BPF program: {0}")]
    Program(io::Error),
    #[error("{0}, so the older agent keeps it")]
    Uncertified(String),
    #[error("that is the node's own network namespace")]
    HostNetwork,
    #[error("no network namespace on the node is known to be its own")]
    Unlocated,
    #[error("it is not in the snapshot, so policies with a podSelector cannot be applied to it")]
    Unlisted,
    #[error("pod {0} has the same network namespace")]
    Shared(Name),
}
