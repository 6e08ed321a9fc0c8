//! HTTP/2 and gRPC on the wire.
//!
//! It uses h2, on which hyper's HTTP/2 is built. hyper itself passes on neither interim responses nor
//! the reset of a tunnel.
//!
//! [`body`] moves one direction of a stream, and [`pool`] shares connections to endpoints between
//! streams. Where a stream goes is decided in [`crate::outbound`].

pub(crate) mod body;
pub(crate) mod grpc;
pub(crate) mod pool;
pub(crate) mod settings;
