//! HTTP/2 and gRPC on the wire.
//!
//! It uses h2, on which hyper's HTTP/2 is built. hyper itself passes on neither interim responses nor
//! the reset of a tunnel.
//!
//! [`body`] moves one direction of a stream, and [`pool`] has one client's connections to endpoints.
//! Where a stream goes is decided in [`crate::outbound`].
//!
//! h2 is an endpoint and not a proxy: it answers pings itself, keeps a peer's settings to itself, and
//! refuses targets that servers accept. So [`io`] stands between h2 and each socket. It finds the few
//! [`frames`] that matter, records them for the [`peer`], and has [`escape`] take odd fields past h2.

pub(crate) mod body;
pub(crate) mod coalesce;
pub(crate) mod edit;
pub(crate) mod escape;
pub(crate) mod fields;
pub(crate) mod frames;
pub(crate) mod grpc;
pub(crate) mod hpack;
pub(crate) mod io;
pub(crate) mod peer;
pub(crate) mod pool;
pub(crate) mod settings;
