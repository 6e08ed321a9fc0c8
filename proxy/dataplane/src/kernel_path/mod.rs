//! The agent's part in the kernel path, where a pod's own NAT balances its plain TCP calls.
//!
//! [`ports`] says which ports that suits, and turns the endpoints' estimates into the shares that the control loop
//! writes. [`sampler`] keeps the estimates up to date, from the packets that the kernel logs. [`counts`] adds the
//! connections to the same counters as those that the agent carries. `rhumb_capture` has the rules themselves.

pub(crate) mod counts;
pub(crate) mod ports;
pub(crate) mod sampler;
