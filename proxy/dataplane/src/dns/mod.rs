//! A pod's captured DNS lookups.
//!
//! The agent is not a resolver. [`udp`] and [`tcp`] pass each query on to the nameserver that the pod
//! chose, and [`lookups`] corrects the addresses in the response that would lead to the wrong host.
//! [`server`] runs both for one pod.

pub(crate) mod lookups;
pub(crate) mod server;
pub(crate) mod tcp;
pub(crate) mod udp;
