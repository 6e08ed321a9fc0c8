//! A pod's own calls: from the redirected connection to an endpoint.
//!
//! Read it in this order:
//!
//! 1. [`listener`] accepts the connection, on one worker.
//! 2. [`serve`] finds its Service, and detects its protocol.
//! 3. [`http1`] or [`http2`] splits it into requests. [`tcp`] takes it whole.
//! 4. [`route`] chooses a backend for each request, if the Service has routes.
//! 5. [`stack`] takes each to an endpoint, the same way for all three.
//! 6. [`record`] counts what the client got.

pub(crate) mod backends;
pub(crate) mod budget;
pub(crate) mod connect;
pub(crate) mod connection;
mod first_bytes;
mod heads;
pub(crate) mod http1;
pub(crate) mod http2;
pub(crate) mod listener;
pub(crate) mod pod;
pub(crate) mod record;
pub(crate) mod route;
pub(crate) mod serve;
pub(crate) mod stack;
pub(crate) mod tcp;
