//! A pod's HTTP/2 or gRPC connection, balanced stream by stream.
//!
//! [`server`] accepts the client's streams, [`request`] takes each through the stack, and [`response`]
//! carries both directions from the response's head to the end.

pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod server;
