//! Empty tables on the node by which agents see each other. The kernel removes them with their agent.
//!
//! Two agents run during an upgrade. Each has its own live tables, but only the one that leads
//! writes those that outlive them, or each would undo what the other wrote.

use crate::{
    error::Error,
    nft::{nftables::Nftables, table::Table},
};

const RUNNING: &str = "rhumb_agent_";
const LEADING: &str = "rhumb_agent_lead_";

/// One agent's place on its node.
#[derive(Debug)]
pub struct LeaderLock {
    nftables: Nftables,
    /// The highest rank leads. None until this agent has claimed one.
    rank: Option<u64>,
}

impl LeaderLock {
    /// Shows that an agent runs in the calling thread's namespace. This also tests the kernel.
    pub fn announce(instance: u32) -> Result<Self, Error> {
        let mut nftables = Nftables::open()?;
        nftables.apply(marker(format!("{RUNNING}{instance:08x}")))?;
        Ok(Self { nftables, rank: None })
    }

    /// Takes the lead from any agent that has it.
    pub fn claim(&mut self) -> Result<(), Error> {
        let rank = self.ranks()?.max().unwrap_or(0).saturating_add(1);
        self.nftables.apply(marker(format!("{LEADING}{rank}")))?;
        self.rank = Some(rank);
        Ok(())
    }

    /// Whether another agent runs here.
    pub fn has_peer_agent(&self) -> bool {
        let running = |name: &&String| name.starts_with(RUNNING) && !name.starts_with(LEADING);
        self.nftables.tables().is_ok_and(|tables| tables.keys().filter(running).count() > 1)
    }

    /// Whether another agent leads.
    pub fn is_superseded(&self) -> bool {
        self.ranks().is_ok_and(|ranks| ranks.max() > self.rank)
    }

    fn ranks(&self) -> Result<impl Iterator<Item = u64> + use<>, Error> {
        let names = self.nftables.tables()?.into_keys();
        Ok(names.filter_map(|name| name.strip_prefix(LEADING)?.parse().ok()))
    }
}

pub(crate) fn is_agent_running(node: &Nftables) -> Result<bool, Error> {
    Ok(node.tables()?.keys().any(|name| name.starts_with(RUNNING)))
}

fn marker(name: String) -> Table {
    Table { name, comment: "an agent is running".into(), owned: true, ..Table::default() }
}
