//! DNS: when one pod needs both owners of an address, the name says which is meant.
//!
//! [`resolver`] decides what a pod is told for one address record. [`message`] applies that to DNS
//! messages, [`locality`] answers the names that rhumb itself serves, and [`resolv_conf`] imitates a
//! pod's own resolver for `rhumb explain`. All names are in lower case, with no final dot.

pub(crate) mod exclusions;
pub(crate) mod locality;
pub(crate) mod message;
pub(crate) mod resolv_conf;
pub(crate) mod resolver;
