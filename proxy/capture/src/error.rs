//! Why the kernel could not be set up. Each message names what the operator must grant or change.

use std::io;

/// Why the kernel could not be set up.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot open the network namespace {path:?}: {cause}")]
    Open { path: std::path::PathBuf, cause: io::Error },
    #[error("it is not a network namespace")]
    NotNetwork,
    #[error("cannot enter the network namespace: {0}; this needs CAP_SYS_ADMIN")]
    Enter(io::Error),
    #[error("not permitted to use nftables; this needs CAP_NET_ADMIN")]
    Permission,
    #[error("this kernel's nftables has no table owner flag; rhumb needs Linux 5.13 or later")]
    NoOwnerFlag,
    #[error("nftables refused the table {table}: {cause}")]
    Refused { table: String, cause: io::Error },
    #[error("cannot read nftables: {0}")]
    Read(io::Error),
    #[error("cannot read or set its routes: {0}")]
    Route(io::Error),
    #[error("an agent is running here, and would put its rules back; stop it first")]
    AgentRunning,
}
