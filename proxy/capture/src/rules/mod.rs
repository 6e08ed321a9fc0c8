//! Every nftables table that rhumb writes but those of [`crate::egress`] and [`crate::kernel_path`], each as a
//! function from a plain description to a table.
//!
//! A table whose name starts with `rhumb_live_` is owned by the agent's netlink socket, so the kernel
//! removes it when the agent dies. The others stay, and keep a pod's traffic from the wrong host while
//! no agent runs.

pub(crate) mod common;
pub(crate) mod dns;
mod dns_relay;
pub(crate) mod early_demux;
pub(crate) mod flow_counts;
pub(crate) mod inbound;
pub(crate) mod ipvs;
pub(crate) mod log;
pub(crate) mod node;
pub(crate) mod pod;
mod pod_nat;
pub(crate) mod pod_network;
