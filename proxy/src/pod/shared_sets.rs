//! Where the pods' rules look up the cluster's Service ports and mTLS pods.
//!
//! That is one BPF map for the node. Where the agent cannot have one, each pod gets its own copy of the sets. The
//! rules then mean the same, but every change has to be written into every pod.

use std::io;

use rhumb_capture::{
    SharedPorts,
    nft::{Nftables, Ruleset},
};

use crate::plan::ports::SetEdit;

/// Copies of the sets are worth a warning once they have this many members in all, which is about 10 MiB.
const COSTLY_MEMBERS: usize = 100_000;

/// The map, or why there is none.
pub(crate) struct SharedSets(io::Result<SharedPorts>);

impl SharedSets {
    pub(crate) fn open() -> Self {
        Self(SharedPorts::new().inspect_err(|error| {
            tracing::info!(%error, "each pod will have its own copy of the cluster's Service ports");
        }))
    }

    /// Returns false if the pods' own tables have to follow these edits.
    pub(crate) fn edit(&mut self, edits: &[SetEdit]) -> bool {
        if let Ok(map) = &self.0
            && let Err(error) =
                edits.iter().try_for_each(|&(set, port, is_member)| map.set(set, port, is_member))
        {
            tracing::warn!(%error, "cannot write the BPF map, so each pod gets its own copy of it");
            self.0 = Err(io::Error::other(format!("cannot write the BPF map: {error}")));
        }
        self.0.is_ok() || edits.is_empty()
    }

    /// See [`SharedPorts::bind`]. With no map, the table stays as it is.
    pub(crate) fn bind(&self, live: Ruleset, nftables: &Nftables) -> io::Result<Ruleset> {
        match &self.0 {
            Ok(map) => map.bind(live, nftables),
            Err(_) => Ok(live),
        }
    }

    /// What the operator should know, if the pods' copies of the sets have this many members in all.
    pub(crate) fn warning(&self, members: usize) -> Option<String> {
        let error = self.0.as_ref().err().filter(|_| members >= COSTLY_MEMBERS)?;
        Some(format!(
            "each pod has its own copy of the cluster's Service ports, which is slow in a cluster of this size: {error}"
        ))
    }
}
