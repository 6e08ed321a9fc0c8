//! The HTTP/2 limits that the agent uses, and the settings that it passes from one peer to the other.
//!
//! Windows, frame sizes and compression are each connection's own. What a peer says of the requests and
//! responses themselves is meant for the peer at the other end.

use std::collections::BTreeMap;

/// The most that one stream has in the agent, in each direction.
pub(crate) const STREAM_WINDOW: u32 = 256 << 10;

/// Room for many full streams, so that one whose reader stalls does not stall the others.
pub(crate) const CONNECTION_WINDOW: u32 = 32 << 20;

pub(crate) const MAX_HEADER_BYTES: u32 = 256 << 10;

pub(crate) const MAX_CLIENT_STREAMS: u32 = 4096;

/// The most that waits to be written on a stream, before its sender is held back.
pub(crate) const MAX_SEND_BUFFER: usize = 64 << 10;

const ENABLE_PUSH: u16 = 0x2;
const MAX_HEADER_LIST_SIZE: u16 = 0x6;
const ENABLE_CONNECT_PROTOCOL: u16 = 0x8;
const NO_RFC7540_PRIORITIES: u16 = 0x9;

/// The payload of a SETTINGS frame.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings(BTreeMap<u16, u32>);

impl Settings {
    pub(crate) fn decode(payload: &[u8]) -> Self {
        let entry = |&[high, low, ref value @ ..]: &[u8; 6]| {
            (u16::from_be_bytes([high, low]), u32::from_be_bytes(*value))
        };
        let entries = payload.as_chunks().0.iter().map(entry);
        Self(entries.filter(|(id, _)| *id <= NO_RFC7540_PRIORITIES).collect())
    }

    /// The payload of the agent's own frame, with what this peer has said to the other end put in.
    ///
    /// h2 is not told of a peer's lower limit on headers, since only that peer knows how strictly it is meant.
    pub(crate) fn amend(&self, own: &[u8]) -> Vec<u8> {
        let Self(mut entries) = Self::decode(own);
        if let Some(&limit) = self.0.get(&MAX_HEADER_LIST_SIZE) {
            entries.insert(MAX_HEADER_LIST_SIZE, limit.min(MAX_HEADER_BYTES));
        }
        if self.0.get(&NO_RFC7540_PRIORITIES) == Some(&1) {
            entries.insert(NO_RFC7540_PRIORITIES, 1);
        }
        entries
            .iter()
            .flat_map(|(id, value)| [&id.to_be_bytes()[..], &value.to_be_bytes()].concat())
            .collect()
    }

    /// Whether a client takes pushed responses.
    pub(crate) fn allows_push(&self) -> bool {
        self.0.get(&ENABLE_PUSH) != Some(&0)
    }

    /// Whether a server takes WebSockets and other protocols in a `CONNECT` (RFC 8441).
    pub(crate) fn allows_extended_connect(&self) -> bool {
        self.0.get(&ENABLE_CONNECT_PROTOCOL) == Some(&1)
    }
}
