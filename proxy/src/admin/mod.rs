//! The agent's admin address.
//!
//! [`server`] accepts connections on a thread of its own, and [`router`] answers `/ready`, `/live` and
//! `/metrics` for anyone. For local peers it passes the pages that reveal traffic to
//! [`handlers`], which send the control loop a [`request`] for whatever only it knows.
//!
//! [`types`] is the JSON of those pages, which the `rhumb` command reads, and [`check`] turns it into
//! findings for `rhumb check`.

pub(crate) mod check;
mod connections;
pub(crate) mod explain;
pub(crate) mod handlers;
pub(crate) mod http;
pub(crate) mod request;
pub(crate) mod router;
mod security;
pub(crate) mod server;
pub(crate) mod top;
mod traffic;
pub(crate) mod types;
