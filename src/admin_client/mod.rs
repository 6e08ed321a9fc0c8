//! The client of the agents' admin pages, for every subcommand that asks an agent.
//!
//! [`flags`] finds the agents, [`conn`] asks one of them for a page over [`http`], and [`fan_out`] asks
//! many at once. [`calls`] says which calls they are asked about.

pub mod calls;
pub mod conn;
pub mod fan_out;
pub mod flags;
pub mod http;
