//! Which of a node's agents writes the tables that outlive them.
//!
//! Two agents run during an upgrade. The newer one takes the lead as soon as it has a snapshot. The older
//! one then only carries the connections that it has, and leads again if the newer one dies.

use rhumb_capture::{Error, LeaderLock, Successor};
use rhumb_dataplane::HandoverKey;

pub(crate) struct Leadership {
    lock: LeaderLock,
    role: Role,
    /// Whether another agent ran here at the last look.
    had_peer_agent: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Leader,
    /// Another agent leads.
    Standby,
}

impl Leadership {
    pub(crate) fn new(lock: LeaderLock) -> Self {
        Self { role: Role::of(&lock), had_peer_agent: lock.has_peer_agent(), lock }
    }

    /// Takes over from any older agent, and returns this one's rank.
    pub(crate) fn claim(&mut self) -> Result<u64, Error> {
        self.lock.claim()?;
        self.role = Role::Leader;
        Ok(self.lock.rank().unwrap_or_default())
    }

    /// Says whether a stopping agent may leave its pods and connections to this one.
    pub(crate) fn set_ready(&mut self, is_ready: bool) {
        if let Err(error) = self.lock.set_ready(is_ready) {
            tracing::warn!(%error, "cannot tell the node's other agents whether this one is ready");
        }
    }

    /// Leaves the lead to any other agent.
    pub(crate) fn resign(&mut self) {
        if let Err(error) = self.lock.resign() {
            tracing::warn!(%error, "cannot give up the lead");
        }
    }

    pub(crate) fn successor(&self) -> Successor<HandoverKey> {
        match self.lock.successor() {
            Ok(Successor::Absent) | Err(_) => Successor::Absent,
            Ok(Successor::Starting(key)) => {
                key.parse().map_or(Successor::WithoutHandover, Successor::Starting)
            }
            Ok(Successor::Ready(key)) => {
                key.parse().map_or(Successor::WithoutHandover, Successor::Ready)
            }
            Ok(Successor::WithoutHandover) => Successor::WithoutHandover,
        }
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.role == Role::Leader
    }

    pub(crate) fn had_peer_agent(&self) -> bool {
        self.had_peer_agent
    }

    /// Finds out which agent leads now.
    pub(crate) fn refresh_role(&mut self) {
        let role = Role::of(&self.lock);
        match role {
            _ if role == self.role => {}
            Role::Standby => tracing::info!("a newer agent has taken over"),
            Role::Leader => tracing::info!("the other agent has gone; this one keeps the rules"),
        }
        self.role = role;
    }

    /// Finds out whether another agent runs here, and says whether one has just gone.
    pub(crate) fn refresh_peer(&mut self) -> bool {
        let has_peer_agent = self.lock.has_peer_agent();
        let has_gone = self.had_peer_agent && !has_peer_agent;
        self.had_peer_agent = has_peer_agent;
        has_gone
    }
}

impl Role {
    fn of(lock: &LeaderLock) -> Self {
        if lock.is_superseded() { Self::Standby } else { Self::Leader }
    }
}
