//! The HTTP/2 limits that the agent uses, towards clients and servers alike.

/// The most that one stream has in the agent, in each direction.
pub(crate) const STREAM_WINDOW: u32 = 256 << 10;

/// Room for many full streams, so that one whose reader stalls does not stall the others.
pub(crate) const CONNECTION_WINDOW: u32 = 32 << 20;

pub(crate) const MAX_HEADER_BYTES: u32 = 256 << 10;

pub(crate) const MAX_CLIENT_STREAMS: u32 = 4096;

/// The most that waits to be written on a stream, before its sender is held back.
pub(crate) const MAX_SEND_BUFFER: usize = 64 << 10;
