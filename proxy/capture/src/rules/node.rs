//! The table on the node, which takes external aliases past kube-proxy. It outlives the agent.
//!
//! It undoes the translation that [`super::pod`] makes, just ahead of kube-proxy's own.

use super::{
    common::Aliases,
    inbound::{PlaintextFilter, masqueraded, set_window},
    ipvs::route_by_alias,
};
use crate::nft::{
    nftables::Nftables,
    ruleset::{Extension, Ruleset},
    table::{Action, Chain, Hook, MASQUERADE_PRIORITY, Match, Ports, Ranges, Rule, Table},
};

/// The node's table.
pub const NODE_TABLE: &str = "rhumb_node";

/// The node's table for masquerade, which is there only if that is configured.
pub const MASQUERADE_TABLE: &str = "rhumb_masquerade";

/// The priorities of kube-proxy's forward filter: 0, and -110 in nftables mode's early releases.
const KUBE_PROXY_FILTERS: [(&str, i32); 2] = [("early", -110), ("usual", 0)];

/// What the node does for its enrolled pods.
#[derive(Clone, Debug)]
pub struct NodeRules {
    /// The alias ranges.
    pub aliases: Vec<Aliases>,
    /// The enrolled pods, grouped by their policy.
    pub groups: Vec<PodGroup>,
    /// The flows that kube-proxy would refuse.
    pub cloaked: Cloaked,
    /// The addresses of each pod that has plaintext filters, and those filters less their exemption of the node.
    pub gated: Vec<(Ranges, Vec<PlaintextFilter>)>,
    /// Whether SYNs that open mTLS get their window too. See [`crate::can_set_window`].
    pub sets_window: bool,
}

/// Pods that have the same policy. Every range but `pods` is of real destinations.
#[derive(Clone, Debug, Default)]
pub struct PodGroup {
    /// The pods' addresses.
    pub pods: Ranges,
    /// What the pods always send as an alias, so that the bare address can only mean a Service.
    pub guarded: Ranges,
    /// What sees the pod's address, rather than the node's.
    pub keep_address: Ranges,
    /// What may be cloaked.
    pub cloak: Ranges,
}

/// The flows that need the cloak.
#[derive(Clone, Debug)]
pub enum Cloaked {
    /// In iptables mode: those to Service ports that have no endpoints.
    Only(Ports),
    /// In nftables mode: every one, since nothing untranslated may go to the Service range.
    All,
}

/// Whether the kernel allows the cloak. Recent ones let no rule rewrite a packet in a user namespace.
pub fn can_cloak(node: &Nftables) -> bool {
    let rule = Rule(Vec::new(), Action::Disguise(ipnet::IpNet::default()));
    node.accepts(&[Chain::new("cloak", Hook::FilterForward, 0, vec![rule])])
}

/// Makes these destinations see the node's address, from every pod.
pub fn masquerade_table(destinations: Ranges) -> Table {
    let rule = Rule(vec![Match::ToSet("destinations".into()), Match::NotLocal], Action::Masquerade);
    Table {
        name: MASQUERADE_TABLE.into(),
        comment: "rhumb".into(),
        ranges: vec![("destinations".into(), destinations)],
        chains: vec![Chain::new(
            "masquerade_unlisted",
            Hook::NatPostrouting,
            MASQUERADE_PRIORITY,
            vec![rule],
        )],
        ..Table::default()
    }
}

impl NodeRules {
    /// The table. It drops the masqueraded callers that a pod's filters forbid.
    pub fn table(self) -> Table {
        self.build(false).0
    }

    /// The table. `is_ipvs` says to take its aliases past kube-proxy's IPVS mode, which needs [`can_cloak`].
    ///
    /// `are_filters_current` says that every pod has this release's filters. The masqueraded callers that those forbid
    /// are then refused and logged, if the kernel lets a rule set a SYN's window.
    pub fn ruleset(self, is_ipvs: bool, are_filters_current: bool) -> Ruleset {
        let (aliases, asks_pods) = (self.aliases.clone(), self.sets_window && are_filters_current);
        let (table, not_masqueraded) = self.build(asks_pods);
        let mut ruleset = Ruleset::from(table);
        ruleset.run_only_for("guard", &[], &[Extension::NotEstablished]);
        if is_ipvs {
            route_by_alias(&mut ruleset, &aliases, not_masqueraded);
        }
        ruleset
    }

    /// The table, and the rules in it that accept the flows which keep their pod's address.
    fn build(self, asks_pods: bool) -> (Table, Vec<Rule>) {
        let mut table =
            Table { name: NODE_TABLE.into(), comment: "rhumb".into(), ..Table::default() };
        let (needs_cloak, ports) = match self.cloaked {
            Cloaked::Only(ports) => {
                (vec![Match::ToPort("ports".into())], Some(("ports".into(), ports)))
            }
            Cloaked::All => (Vec::new(), None),
        };
        let (mut unalias, mut own, mut not_masqueraded) = (Vec::new(), Vec::new(), Vec::new());
        let (mut cloak, mut uncloak) = (Vec::new(), Vec::new());
        let mut guard = vec![Rule(vec![Match::Established], Action::Accept)];

        for (i, group) in self.groups.into_iter().enumerate() {
            let mut set = |name: &str, ranges: Ranges| {
                let name = (!ranges.is_empty()).then(|| format!("{name}{i}"))?;
                table.ranges.push((name.clone(), ranges));
                Some(name)
            };
            let Some(from) = set("pods", group.pods).map(Match::FromSet) else { continue };
            let [guarded, keep, cloakable] =
                [("guarded", group.guarded), ("keep", group.keep_address), ("cloak", group.cloak)]
                    .map(|(name, ranges)| set(name, ranges).map(Match::ToSet));
            // A flow for a Service that kube-proxy did not take would leak to the other owner.
            guard.extend(guarded.map(|to| {
                Rule(
                    vec![Match::New, Match::FirstAndUntranslated, from.clone(), to],
                    Action::Refuse,
                )
            }));
            for &Aliases { real, external, .. } in &self.aliases {
                unalias.push(Rule(vec![Match::To(external), from.clone()], Action::MoveTo(real)));
                let aliased =
                    |to: &Match| vec![Match::OriginallyTo(external), from.clone(), to.clone()];
                not_masqueraded.extend(keep.as_ref().map(|to| Rule(aliased(to), Action::Accept)));
                cloak.extend(cloakable.as_ref().map(|to| {
                    let when = [vec![Match::New], aliased(to), needs_cloak.clone()].concat();
                    Rule(when, Action::Disguise(external))
                }));
            }
        }
        let mut masquerade = not_masqueraded.clone();
        for &Aliases { real, external, service } in &self.aliases {
            masquerade.push(Rule(vec![Match::OriginallyTo(external)], Action::Masquerade));
            // An egress gateway cloaks flows too, for longer, and those never had an alias.
            let cloaked = vec![Match::New, Match::To(external), Match::OriginallyTo(external)];
            uncloak.push(Rule(cloaked, Action::Disguise(real)));
            for aliases in [external, service] {
                own.push(Rule(vec![Match::To(aliases)], Action::Refuse));
                guard.push(Rule(vec![Match::New, Match::To(aliases)], Action::Refuse));
                // A packet that conntrack finds invalid is not translated. A reset would cut its flow.
                guard.push(Rule(vec![Match::To(aliases)], Action::Drop));
            }
        }

        guard.extend(self.sets_window.then(set_window));

        table.chains = vec![
            // kube-proxy's NAT runs at -100 and 100.
            Chain::new("unalias", Hook::NatPrerouting, -110, unalias),
            Chain::new("guard", Hook::FilterForward, -112, guard),
            Chain::new("masquerade_external", Hook::NatPostrouting, 90, masquerade),
            Chain::new("guard_own", Hook::NatOutput, -110, own),
        ];
        if !self.gated.is_empty() {
            let rules = masqueraded(&mut table, &self.gated, asks_pods);
            table.chains.push(Chain::new("gates", Hook::FilterPostrouting, 200, rules));
        }
        if !cloak.is_empty() {
            table.ports.extend(ports);
            for (name, priority) in KUBE_PROXY_FILTERS {
                table.chains.extend([
                    Chain::new(
                        &format!("cloak_{name}"),
                        Hook::FilterForward,
                        priority - 1,
                        cloak.clone(),
                    ),
                    Chain::new(
                        &format!("uncloak_{name}"),
                        Hook::FilterForward,
                        priority + 1,
                        uncloak.clone(),
                    ),
                ]);
            }
        }
        (table, not_masqueraded)
    }
}
