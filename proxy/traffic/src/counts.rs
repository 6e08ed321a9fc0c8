//! How much of one kind of call there has been.

use serde::{Deserialize, Serialize};

use crate::latency::Histogram;

/// Totals of HTTP requests, or of connections that are not read as HTTP.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counts {
    /// Requests that have ended. A retried one counts once.
    pub requests: u64,
    /// Connections that were opened or tried, and UDP flows.
    pub connections: u64,
    /// How many of either failed.
    pub failures: u64,
    /// Further attempts at the requests.
    pub retries: u64,
    /// The connections that are open at the end of the period.
    pub open: u64,
    /// From client to server, on the connections that an agent relays.
    pub sent_bytes: u64,
    /// From server to client, on those.
    pub received_bytes: u64,
    /// The requests' times until their responses began.
    pub latency: Histogram,
}

impl Counts {
    /// Adds other calls of the same period.
    pub fn add(&mut self, other: &Self) {
        self.add_earlier(other);
        self.open = self.open.saturating_add(other.open);
    }

    /// Adds the calls of another period. What was open then is not open again now.
    pub(crate) fn add_earlier(&mut self, other: &Self) {
        for (own, more) in [
            (&mut self.requests, other.requests),
            (&mut self.connections, other.connections),
            (&mut self.failures, other.failures),
            (&mut self.retries, other.retries),
            (&mut self.sent_bytes, other.sent_bytes),
            (&mut self.received_bytes, other.received_bytes),
        ] {
            *own = own.saturating_add(more);
        }
        self.latency.add(&other.latency);
    }

    /// Requests and connections.
    pub(crate) fn calls(&self) -> u64 {
        self.requests.saturating_add(self.connections)
    }
}
