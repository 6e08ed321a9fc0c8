//! The sets of a [live table](crate::LiveRules) that grow with the cluster, kept once for the whole node.
//!
//! A table is described with its own sets, as ever. [`SharedPorts::bind`] then takes those out, and has the
//! rules ask the node's [BPF map](crate::bpf) instead. From then on a change to a set costs one system call,
//! however many pods there are.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    io,
    os::fd::AsRawFd,
};

use crate::{
    bpf::{
        liveness::Liveness,
        lookup::{key, program},
        syscall::{Map, load_program},
    },
    nft::{
        nftables::Nftables,
        ruleset::{Program, Ruleset},
        table::{Action, Chain, Hook, Lookup, Match, Port, Rule, Table},
    },
    rules::pod::{BALANCED_SET, PASSED_SET, peers_set},
};

/// A set that every pod of a node has alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SharedSet {
    /// The Service ports that the agent balances.
    Balanced,
    /// Every Service port. It stands in for [those that are not balanced](crate::LiveRules::passed), which are
    /// looked up second. So there is no moment at which a port that is changing sides is in neither set.
    Services,
    /// The first of [the sets of pods that accept mTLS](crate::LiveRules::peers): this agent's own.
    LocalPeers,
    /// The second: those that have been announced.
    AnnouncedPeers,
}

/// The node's map, and the programs that have been loaded for it.
#[derive(Debug)]
pub struct SharedPorts {
    map: Map,
    liveness: Liveness,
    programs: RefCell<BTreeMap<(SharedSet, Lookup), Program>>,
}

impl SharedSet {
    const ALL: [Self; 4] = [Self::Balanced, Self::Services, Self::LocalPeers, Self::AnnouncedPeers];

    /// The name of the table's own set that it replaces.
    fn replaces(self) -> String {
        match self {
            Self::Balanced => BALANCED_SET.into(),
            Self::Services => PASSED_SET.into(),
            Self::LocalPeers => peers_set(0),
            Self::AnnouncedPeers => peers_set(1),
        }
    }
}

impl SharedPorts {
    /// Empty sets. It fails in a user namespace, and if the kernel lacks `nft_compat` or `xt_bpf`.
    pub fn new() -> io::Result<Self> {
        let failed =
            |what: &str, error: io::Error| io::Error::new(error.kind(), format!("{what}: {error}"));
        let map = Map::new().map_err(|error| failed("cannot make a BPF map", error))?;
        let cannot_load = |error| failed("cannot load a BPF program", error);
        let shared = Self {
            map,
            liveness: Liveness::new().map_err(cannot_load)?,
            programs: RefCell::default(),
        };
        let rule = Rule(vec![Match::ToPort(BALANCED_SET.into())], Action::Accept);
        let chains = vec![Chain::new("lookup", Hook::FilterOutput, 0, vec![rule])];
        let mut nftables = Nftables::open().map_err(io::Error::other)?;
        // The rule is committed, since the kernel checks only then whether its family may have such a match.
        let name = format!("rhumb_probe_{:x}", RandomState::new().hash_one(()));
        let probe = Table { name: name.clone(), owned: true, chains, ..Table::default() };
        let probe = shared.bind(probe.into(), &nftables).map_err(cannot_load)?;
        nftables
            .load_bpf_match()
            .map_err(|error| failed("the kernel lacks the module nft_compat or xt_bpf", error))?;
        let written = nftables.apply_ruleset(probe).and_then(|()| nftables.remove(&name));
        written.map_err(|error| {
            io::Error::other(format!("cannot use xt_bpf in an inet table: {error}"))
        })?;
        Ok(shared)
    }

    /// Adds a port to a set, or removes one that is in it. Every pod's rules see that at once.
    pub fn set(&self, set: SharedSet, port: Port, is_member: bool) -> io::Result<()> {
        let key = key(set as u8, port);
        if is_member { self.map.insert(&key) } else { self.map.remove(&key) }
    }

    /// Makes an owned table consult these sets in place of its own, and hand nothing to an agent that has died.
    /// `nftables` are those that it is for.
    pub fn bind(&self, mut ruleset: Ruleset, nftables: &Nftables) -> io::Result<Ruleset> {
        self.liveness.end_before(nftables.descriptor())?;
        ruleset.while_alive = Some(self.liveness.program.clone());
        let lookups = ruleset.lookups();
        for set in SharedSet::ALL {
            let name = set.replaces();
            ruleset.table.ports.retain(|(own, _)| *own != name);
            for (_, lookup) in lookups.iter().filter(|(used, _)| *used == name) {
                ruleset.programs.insert((name.clone(), *lookup), self.program(set, *lookup)?);
            }
        }
        Ok(ruleset)
    }

    fn program(&self, set: SharedSet, lookup: Lookup) -> io::Result<Program> {
        if let Some(loaded) = self.programs.borrow().get(&(set, lookup)) {
            return Ok(loaded.clone());
        }
        let loaded =
            Program(load_program(&program(self.map.as_raw_fd(), set as u8, lookup))?.into());
        self.programs.borrow_mut().insert((set, lookup), loaded.clone());
        Ok(loaded)
    }
}
