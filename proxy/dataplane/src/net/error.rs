//! Why a connection could not be made.
//!
//! The outbound stack reads the cause to decide whom to blame, and whether to try another endpoint.

use std::{io, net::SocketAddr, sync::Arc};

/// Why there is no connection to an endpoint.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("the Service has no endpoints")]
    NoEndpoints,
    #[error("cannot connect to {0}: {1}")]
    Endpoint(SocketAddr, Arc<io::Error>),
    #[error("the pod has no ephemeral port left for {0}")]
    NoPorts(SocketAddr),
    #[error("the pod has too much waiting in the agent")]
    Overflow,
    #[error("cannot make a socket in the pod: {0}")]
    Local(Arc<io::Error>),
}
