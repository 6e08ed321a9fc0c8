//! Passes open connections from a stopping agent to its successor on the same node.
//!
//! A connection is two sockets, and the bytes that have been read from one and not yet written to the other.
//! Those go over a Unix socket, so the kernel's end of the connection never changes. mTLS is paused first,
//! and the successor makes a new handshake with a key of its own.
//!
//! [`sender`] is the stopping agent's side, and [`receiver`] the successor's. They speak over a [`channel`],
//! prove who they are with a [`key`], and describe each connection in a [`message`]. [`traffic`] keeps the
//! connections that stay behind in the node's metrics.

pub(crate) mod channel;
pub(crate) mod key;
pub(crate) mod message;
pub(crate) mod receiver;
pub(crate) mod sender;
pub(crate) mod traffic;

#[cfg(test)]
mod tests;
