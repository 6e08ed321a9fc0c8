//! The kernel path: a pod's own NAT balances its plain TCP calls, and no byte meets the agent.
//!
//! [`rules`] draws an endpoint for each new connection, by the shares that the agent gives it, and marks the flow.
//! Further rules follow the marked flows. They hide a refusal from the caller, whose next SYN then draws again.
//! They also fill the counters that [`counts`] reads, and log the few packets that [`log`] turns into events.
//!
//! The translation is conntrack's, and the base table keeps that running. So a connection outlives the agent.

pub(crate) mod counts;
pub(crate) mod flows;
pub(crate) mod log;
pub(crate) mod rules;
