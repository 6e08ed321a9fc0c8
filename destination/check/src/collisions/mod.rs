//! Finds the outside hosts that have, or could come to have, an address of the cluster's.
//!
//! [`evaluate`] gives each host a verdict, [`rule`] says what fixes it, and [`messages`] words both.

pub(crate) mod evaluate;
pub(crate) mod messages;
pub(crate) mod rule;
