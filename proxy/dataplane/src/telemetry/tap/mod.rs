//! Says what rhumb does, or would do, with a pod's lookups and flows.
//!
//! Flows come from the kernel's [`flow_log`], so a connection that the agent carries costs nothing more.
//! A pod's [`observer`] classifies each flow and lookup. It sends [`events`] to the [`taps`] that are
//! open, and for a pod in observe mode it records [`findings`].

pub(crate) mod dns_cache;
pub(crate) mod events;
pub(crate) mod findings;
pub(crate) mod flow_log;
pub(crate) mod observer;
pub(crate) mod taps;
