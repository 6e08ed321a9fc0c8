//! Which of a node's agents writes the tables that outlive them.
//!
//! Two agents run during an upgrade. The newer one takes the lead as soon as it has a snapshot. The older
//! one then only carries the connections that it has, and leads again if the newer one dies.

use rhumb_capture::{Error, LeaderLock};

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

    /// Takes over from any older agent.
    pub(crate) fn claim(&mut self) -> Result<(), Error> {
        self.lock.claim()?;
        self.role = Role::Leader;
        Ok(())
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
