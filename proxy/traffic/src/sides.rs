//! A call between two watched pods is seen at both ends. This decides which end's counts stand.
//!
//! The client's do, since it knows the requests. The server's stand for callers that no agent watches.

use foldhash::{HashMap, HashSet};
use smol_str::SmolStr;

use crate::{
    call::{Link, Side},
    party::Party,
};

/// The links that some client's agent has reported.
#[derive(Default)]
pub(crate) struct ClientSides<'a> {
    links: HashSet<(&'a str, &'a str, u16, bool)>,
    /// The workload of each ServiceAccount that has called a port with mTLS.
    by_identity: HashMap<(&'a str, &'a str, u16), &'a SmolStr>,
}

impl<'a> ClientSides<'a> {
    pub(crate) fn among(links: impl Iterator<Item = &'a Link>) -> Self {
        let mut sides = Self::default();
        for link in links.filter(|link| link.side == Side::Client) {
            sides.links.insert((&link.from, &link.to, link.port, link.mtls));
            if link.mtls {
                sides.by_identity.insert((&link.identity, &link.to, link.port), &link.from);
            }
        }
        sides
    }

    /// A link's caller. A Job's pod can end before the server's agent hears of it, but its own agent knew it.
    pub(crate) fn caller(&self, link: &'a Link) -> &'a SmolStr {
        let is_unnamed = matches!(Party::of(&link.from), Party::Workload { kind: "sa", .. });
        let known = self.by_identity.get(&(&link.identity, &link.to, link.port));
        known.filter(|_| is_unnamed).map_or(&link.from, |from| from)
    }

    /// Whether a link's counts stand.
    pub(crate) fn counts(&self, link: &'a Link) -> bool {
        link.side == Side::Client
            || !self.links.contains(&(self.caller(link), &link.to, link.port, link.mtls))
    }
}
