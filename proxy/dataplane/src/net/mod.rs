//! Sockets, and copying between them.
//!
//! [`socket::Socket`] is what the rest of the crate reads and writes. It is a [`tcp`] socket, and may
//! have [`tls`] on top: one [`session`] after another, whose [`frame`]s carry the application's [`stream`].
//! [`relay`] copies between two sockets, and [`listener`] accepts the connections that nftables redirects.
//! [`app_socket`] gives the agent's sockets the options that the application set on its own.

pub(crate) mod app_socket;
pub(crate) mod error;
pub(crate) mod frame;
pub(crate) mod listener;
pub(crate) mod options;
mod record;
pub(crate) mod relay;
pub(crate) mod session;
pub(crate) mod socket;
pub(crate) mod stream;
pub(crate) mod tcp;
pub(crate) mod tls;
