//! Which of a node's agents writes the tables that outlive them.
//!
//! Two agents run during an upgrade. The newer one takes the lead as soon as it has a snapshot. The older
//! one then only carries the connections that it has, and leads again if the newer one dies.

use rhumb_capture::{Error, LeaderLock, Successor};
use rhumb_dataplane::HandoverKey;

pub(crate) struct Leadership {
    /// None on a kernel that cannot hold the lock's tables. Its agent has nothing to write, and always leads.
    lock: Option<LeaderLock>,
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
    pub(crate) fn new(lock: Option<LeaderLock>) -> Self {
        let had_peer_agent = lock.as_ref().is_some_and(LeaderLock::has_peer_agent);
        Self { role: Role::of(lock.as_ref()), had_peer_agent, lock }
    }

    /// Takes over from any older agent, and returns this one's rank.
    pub(crate) fn claim(&mut self) -> Result<u64, Error> {
        let Some(lock) = &mut self.lock else { return Ok(0) };
        lock.claim()?;
        self.role = Role::Leader;
        Ok(lock.rank().unwrap_or_default())
    }

    /// Says whether a stopping agent may leave its pods and connections to this one.
    pub(crate) fn set_ready(&mut self, is_ready: bool) {
        if let Some(Err(error)) = self.lock.as_mut().map(|lock| lock.set_ready(is_ready)) {
            tracing::warn!(%error, "cannot tell the node's other agents whether this one is ready");
        }
    }

    /// Leaves the lead to any other agent.
    pub(crate) fn resign(&mut self) {
        if let Some(Err(error)) = self.lock.as_mut().map(LeaderLock::resign) {
            tracing::warn!(%error, "cannot give up the lead");
        }
    }

    pub(crate) fn successor(&self) -> Successor<HandoverKey> {
        match self.lock.as_ref().map_or(Ok(Successor::Absent), LeaderLock::successor) {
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
        let role = Role::of(self.lock.as_ref());
        match role {
            _ if role == self.role => {}
            Role::Standby => tracing::info!("a newer agent has taken over"),
            Role::Leader => tracing::info!("the other agent has gone; this one keeps the rules"),
        }
        self.role = role;
    }

    /// Finds out whether another agent runs here, and says whether one has just gone.
    pub(crate) fn refresh_peer(&mut self) -> bool {
        let has_peer_agent = self.lock.as_ref().is_some_and(LeaderLock::has_peer_agent);
        let has_gone = self.had_peer_agent && !has_peer_agent;
        self.had_peer_agent = has_peer_agent;
        has_gone
    }
}

impl Role {
    fn of(lock: Option<&LeaderLock>) -> Self {
        if lock.is_some_and(LeaderLock::is_superseded) { Self::Standby } else { Self::Leader }
    }
}
