//! The client of the agents' admin pages, for `status`, `explain`, `tap`, `top`, `check` and `probe`.
//!
//! [`flags`] finds the agents, [`conn`] asks one of them for a page over [`http`], and [`fan_out`] asks
//! many at once.

pub mod conn;
pub mod fan_out;
pub mod flags;
pub mod http;
