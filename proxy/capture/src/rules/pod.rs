//! The two tables for a pod's outbound flows.
//!
//! A new flow meets these NAT chains, and the first to translate it wins: the base table's exclusions, the
//! live table's Service aliases, the base table's fallback for those, the pod's own NAT if it has any, and
//! the live table's redirects.

use std::{net::SocketAddr, ops::RangeInclusive};

use super::common::{Aliases, LIVE_TABLES, accept_link_local, accept_non_syn, lookup, owned_table};
use crate::{
    marks::{LOOPBACK_MARK, UPSTREAM_MARK},
    nft::{
        nftables::Nftables,
        table::{Action, Chain, Hook, Match, Ports, Ranges, Rule, TCP, Table, UDP},
    },
};

/// The table that outlives the agent.
pub const BASE_TABLE: &str = "rhumb_base";

/// The chains that refuse the lookups which no agent has captured: the pod's own, and its guests'.
pub(super) const LOOKUPS_CHAIN: &str = "lookups";
pub(super) const GUEST_LOOKUPS_CHAIN: &str = "lookups_guests";

pub(crate) const BALANCED_SET: &str = "balanced";
pub(crate) const PASSED_SET: &str = "passed";

/// What must stay true in a pod while no agent runs.
#[derive(Clone, Debug, Default)]
pub struct BaseRules {
    /// The [id](crate::Netns::id) of the node's namespace, by which `cleanup` knows its pods.
    pub node: u64,
    /// The alias ranges.
    pub aliases: Vec<Aliases>,
    /// Ports that no exclusion applies to.
    pub pinned: Ports,
    /// Addresses inside the Service ranges that go past kube-proxy.
    pub bypass: Ranges,
    /// Ports that should go past kube-proxy, but have no alias to do it by.
    pub refused: Ports,
    /// Whether to refuse the lookups that no agent has captured, whose bare answers would mislead.
    pub refuse_lookups: bool,
}

/// What a running agent takes from a pod.
#[derive(Clone, Debug, Default)]
pub struct LiveRules {
    /// A number that no other agent in the pod has, so that none has the same table name.
    pub id: u16,
    /// The alias ranges.
    pub aliases: Vec<Aliases>,
    /// The Service ports that the agent balances.
    pub balanced: Ports,
    /// Every other Service port.
    pub passed: Ports,
    /// The ports that the pod leaves to the kernel and kube-proxy.
    pub skipped: Vec<RangeInclusive<u16>>,
    /// The pods that are called with mTLS, as [hosts](crate::nft::Port::host), in any number of sets.
    pub peers: Vec<Ports>,
    /// The agent's loopback listeners in this pod, one for each family. With none, kube-proxy gets everything.
    pub listeners: Vec<SocketAddr>,
}

impl BaseRules {
    /// The table. With no aliases it only keeps conntrack and NAT running.
    pub fn table(self) -> Table {
        // The first rule never matches, but a rule that reads conntrack is what keeps it on.
        let mut exclude = vec![Rule(vec![Match::Established], Action::Accept), accept_non_syn()];
        let mut chains = Vec::new();
        if self.refuse_lookups {
            // A captured connection never gets this far.
            exclude.extend([accept_link_local(), refuse_lookups(TCP)]);
            // Not in a NAT chain, which a lookup skips if a dead agent's had the same port.
            let rules = vec![
                Rule(vec![Match::Protocol(TCP)], Action::Accept),
                accept_link_local(),
                refuse_lookups(UDP),
            ];
            chains.push(Chain::new(LOOKUPS_CHAIN, Hook::FilterOutput, -125, rules));
        }
        exclude.push(Rule(vec![Match::ToPort("pinned".into())], Action::Accept));
        exclude.push(Rule(vec![Match::ToPort("refused".into())], Action::Refuse));
        let mut fallback = vec![accept_non_syn()];
        for &Aliases { real, external, service } in &self.aliases {
            let bypassed = Match::ToSet("bypass".into());
            exclude.push(Rule(vec![Match::To(real), bypassed.clone()], Action::MoveTo(external)));
            // Only for these addresses does the node refuse what kube-proxy did not take.
            fallback.push(Rule(
                vec![Match::To(service), Match::SeenIn(real), bypassed],
                Action::MoveTo(real),
            ));
            fallback.push(Rule(vec![Match::To(service)], Action::Refuse));
        }
        chains.push(Chain::new("exclude", Hook::NatOutput, -115, exclude));
        chains.push(Chain::new("fallback", Hook::NatOutput, -105, fallback));
        Table {
            name: BASE_TABLE.into(),
            comment: node_comment(self.node),
            owned: false,
            ranges: vec![("bypass".into(), self.bypass)],
            ports: vec![("pinned".into(), self.pinned), ("refused".into(), self.refused)],
            chains,
        }
    }
}

impl LiveRules {
    /// The table's name.
    pub fn name(&self) -> String {
        format!("{LIVE_TABLES}{}", self.id)
    }

    /// The table, which the kernel removes when the agent dies.
    pub fn table(self) -> Table {
        self.table_for(false)
    }

    /// The table, for a pod whose ClusterIPs may be replaced inside `connect()`.
    ///
    /// If they are, it turns no alias into a ClusterIP. Nothing on the node would translate that, and it would reach
    /// the address's other owner.
    pub fn table_for(self, has_socket_balancer: bool) -> Table {
        let not_the_applications =
            || vec![accept_non_syn(), Rule(vec![Match::Mark(UPSTREAM_MARK)], Action::Accept)];
        let mut rules = not_the_applications();
        let balanced = [Match::Protocol(TCP), Match::ToPort(BALANCED_SET.into())];
        let skipped = || self.skipped.iter().cloned().map(Match::Ports);
        for &Aliases { real, service, .. } in &self.aliases {
            let alias =
                |then: &[Match]| [&[Match::To(service), Match::SeenIn(real)], then].concat();
            let same_family = |to: &&SocketAddr| to.is_ipv4() == real.addr().is_ipv4();
            let listener = self.listeners.iter().find(same_family);
            let to_cluster_ip =
                || if has_socket_balancer { Action::Refuse } else { Action::MoveTo(real) };
            rules
                .extend(skipped().map(|ports| {
                    Rule(alias(&[&balanced[..], &[ports]].concat()), to_cluster_ip())
                }));
            rules.push(Rule(
                alias(&balanced),
                listener.map_or_else(to_cluster_ip, |to| Action::Redirect(*to)),
            ));
            rules.push(Rule(alias(&[Match::ToPort(PASSED_SET.into())]), to_cluster_ip()));
            rules.push(Rule(vec![Match::To(service)], Action::Refuse));
        }
        let aliases = Chain::new("aliases", Hook::NatOutput, -110, rules);

        let mut rules = not_the_applications();
        rules.extend(skipped().map(|ports| Rule(vec![ports], Action::Accept)));
        let mut ports = vec![
            (BALANCED_SET.into(), self.balanced.clone()),
            (PASSED_SET.into(), self.passed.clone()),
        ];
        let mut taken = vec![balanced.to_vec()];
        for (i, peers) in self.peers.iter().enumerate() {
            ports.push((peers_set(i), peers.clone()));
            taken.push(vec![Match::Protocol(TCP), Match::ToHost(peers_set(i)), Match::NotLocal]);
        }
        for when in taken {
            rules.extend(self.listeners.iter().map(|to| Rule(when.clone(), Action::Redirect(*to))));
        }
        Table {
            ports,
            chains: vec![aliases, Chain::new("redirect", Hook::NatOutput, 100, rules)],
            ..owned_table(self.name())
        }
    }
}

/// Whether the namespace has a base table that was written with [`BaseRules::refuse_lookups`].
pub fn refuses_lookups(nftables: &Nftables) -> bool {
    // Release 0.1.0 writes only the first, and later ones only the second.
    [LOOKUPS_CHAIN, GUEST_LOOKUPS_CHAIN].iter().any(|chain| nftables.has_chain(BASE_TABLE, chain))
}

/// Those that are neither captured nor the agent's own.
pub(super) fn refuse_lookups(protocol: u8) -> Rule {
    let unmarked = [UPSTREAM_MARK, LOOPBACK_MARK].map(Match::NotMark);
    Rule([&lookup(protocol)[..], &unmarked].concat(), Action::Refuse)
}

pub(crate) fn node_comment(node: u64) -> String {
    format!("node net:[{node}]")
}

/// The name of one of a live table's [sets of peers](LiveRules::peers).
pub(crate) fn peers_set(index: usize) -> String {
    format!("peers{index}")
}
