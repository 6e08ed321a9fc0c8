//! Empty tables on the node by which agents see each other. The kernel removes them with their agent.
//!
//! Two agents run during an upgrade. Each has its own live tables, but only the one that leads
//! writes those that outlive them, or each would undo what the other wrote.

use std::collections::BTreeMap;

use crate::{
    error::Error,
    nft::{nftables::Nftables, table::Table},
};

const RUNNING: &str = "rhumb_agent_";
const LEADING: &str = "rhumb_agent_lead_";
/// Release 0.1.0 would count a name that starts with [`RUNNING`] as another agent.
const READY: &str = "rhumb_ready_";
const COMMENT: &str = "an agent is running";
/// Starts the comment of a rank's table, if its agent can take connections over.
const KEY_COMMENT: &str = "hand-over key ";
/// How many agents can start together and each get a rank.
const MAX_CLAIMS: usize = 32;

/// One agent's place on its node.
#[derive(Debug)]
pub struct LeaderLock {
    nftables: Nftables,
    /// The highest rank leads. None until this agent has claimed one.
    rank: Option<u64>,
    /// The comment of that rank's table.
    comment: String,
}

/// Who would serve the node's pods if this agent stopped.
#[derive(Clone, Debug, PartialEq)]
pub enum Successor<Key = String> {
    /// Nobody.
    Absent,
    /// A newer agent that does not serve all of them yet, and its key.
    Starting(Key),
    /// An agent that serves them already, and takes connections over with this key.
    Ready(Key),
    /// A newer agent of release 0.1.0, which takes no connection over.
    WithoutHandover,
}

impl LeaderLock {
    /// Shows that an agent runs in the calling thread's namespace. This also tests the kernel.
    pub fn announce(instance: u32) -> Result<Self, Error> {
        let mut nftables = Nftables::open()?;
        nftables.apply(marker(format!("{RUNNING}{instance:08x}"), COMMENT))?;
        Ok(Self { nftables, rank: None, comment: COMMENT.into() })
    }

    /// Has [`Self::claim`] leave a key where the node's other agents can read it.
    pub fn with_key(self, key: &str) -> Self {
        Self { comment: format!("{KEY_COMMENT}{key}"), ..self }
    }

    /// Takes the lead from any agent that has it.
    pub fn claim(&mut self) -> Result<(), Error> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let rank = self.ranks(LEADING)?.into_keys().max().unwrap_or(0).saturating_add(1);
            match self.nftables.apply(marker(format!("{LEADING}{rank}"), &self.comment)) {
                // The kernel gives the same error for a table that another agent has just made.
                Err(Error::Permission) if attempts < MAX_CLAIMS => {}
                result => return result.map(|()| self.rank = Some(rank)),
            }
        }
    }

    /// Higher than that of every agent that ran when it was claimed. None until then.
    pub fn rank(&self) -> Option<u64> {
        self.rank
    }

    /// Says whether other agents may leave their pods to this one. It needs a rank.
    pub fn set_ready(&mut self, is_ready: bool) -> Result<(), Error> {
        let Some(name) = self.rank.map(|rank| format!("{READY}{rank}")) else { return Ok(()) };
        match is_ready {
            true => self.nftables.apply(marker(name, COMMENT)),
            false if self.nftables.manages(&name) => self.nftables.remove(&name).map(drop),
            false => Ok(()),
        }
    }

    /// Gives up its rank, so that any other agent leads, even an older one.
    pub fn resign(&mut self) -> Result<(), Error> {
        self.set_ready(false)?;
        match self.rank.take() {
            Some(rank) => self.nftables.remove(&format!("{LEADING}{rank}")).map(drop),
            None => Ok(()),
        }
    }

    /// The newest other agent that is ready, or else whichever has taken the lead from this one.
    pub fn successor(&self) -> Result<Successor, Error> {
        let (ranks, ready) = (self.ranks(LEADING)?, self.ranks(READY)?);
        let key = |rank: &u64| ranks.get(rank)?.strip_prefix(KEY_COMMENT);
        if let Some(key) = ready.keys().rev().filter(|rank| Some(**rank) != self.rank).find_map(key)
        {
            return Ok(Successor::Ready(key.into()));
        }
        Ok(match ranks.keys().max().filter(|rank| Some(**rank) > self.rank) {
            None => Successor::Absent,
            Some(rank) => {
                key(rank).map_or(Successor::WithoutHandover, |key| Successor::Starting(key.into()))
            }
        })
    }

    /// Whether another agent runs here.
    pub fn has_peer_agent(&self) -> bool {
        let running = |name: &&String| name.starts_with(RUNNING) && !name.starts_with(LEADING);
        self.nftables.tables().is_ok_and(|tables| tables.keys().filter(running).count() > 1)
    }

    /// Whether another agent leads.
    pub fn is_superseded(&self) -> bool {
        self.ranks(LEADING).is_ok_and(|ranks| ranks.into_keys().max() > self.rank)
    }

    /// The comment of each table whose name is `prefix` and a rank.
    fn ranks(&self, prefix: &str) -> Result<BTreeMap<u64, String>, Error> {
        let rank = |(name, comment): (String, _)| {
            Some((name.strip_prefix(prefix)?.parse().ok()?, comment))
        };
        Ok(self.nftables.tables()?.into_iter().filter_map(rank).collect())
    }
}

pub(crate) fn is_agent_running(node: &Nftables) -> Result<bool, Error> {
    Ok(node.tables()?.keys().any(|name| name.starts_with(RUNNING)))
}

fn marker(name: String, comment: &str) -> Table {
    Table { name, comment: comment.into(), owned: true, ..Table::default() }
}
