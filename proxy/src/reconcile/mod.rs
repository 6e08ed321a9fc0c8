//! Keeps the kernel in step with the snapshot, for the node and all of its pods.
//!
//! [`reconciler`] makes one pass over the pods, in an order that never sends a flow to the wrong host.
//! [`node`] writes the node's own tables, and [`leadership`] says whether this agent or another is the one
//! to write what outlives them both. [`teardown`] is how pods and the agent leave, and [`drift`] looks for
//! what has changed with no event.

pub(crate) mod drift;
mod host_routing;
pub(crate) mod leadership;
pub(crate) mod node;
pub(crate) mod platform;
pub(crate) mod pods;
pub(crate) mod reconciler;
pub(crate) mod teardown;
