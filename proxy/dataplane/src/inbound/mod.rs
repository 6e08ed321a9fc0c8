//! mTLS connections to a pod, from other agents.
//!
//! The pod's nftables rules redirect only the SYNs that another agent has marked. [`proxy`] finishes the
//! handshake and authorizes the caller under the pod's [`config`], and [`deliver`] connects on to the
//! application. Plaintext never comes here: the kernel filters it, by rules made from the same config.

pub(crate) mod config;
pub(crate) mod deliver;
pub(crate) mod proxy;
mod renewal;
