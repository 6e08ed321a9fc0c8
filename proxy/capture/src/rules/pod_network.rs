//! Fits a pod's tables around whatever networking the pod does itself.
//!
//! The other modules here describe a plain pod, which has one interface and no rules of its own. A pod
//! may also have a VPN, a second interface, its own NAT, or containers and virtual machines that it
//! routes for. Each method takes a plain table, and adds what keeps those working.
//! [`super::pod_nat`] has the methods for calls into the pod.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{
    common::{Aliases, EVERYTHING, accept_link_local, lookup},
    dns::{BEFORE_RAW, DnsRules},
    dns_relay,
    dns_relay::Relays,
    pod::{BaseRules, GUEST_LOOKUPS_CHAIN, LOOKUPS_CHAIN, LiveRules, refuse_lookups},
};
use crate::{
    error::Error,
    marks::{AGENT_PRIORITY, DELIVERY_MARK, LOOPBACK_MARK, UPSTREAM_MARK},
    netlink::{link::ethernet_links, route::uplink_index},
    netns::own_addresses,
    nft::{
        ruleset::{Extension, LOCAL_SET, Ruleset},
        table::{Action, Chain, DNS_PORT, Hook, Match, Ranges, Rule, TCP, Table, UDP},
    },
    routing::{Diverted, Routing},
};

/// TCP-MD5 and TCP-AO sign a connection's own addresses and sequence numbers, so no proxy can carry them.
pub(crate) const SIGNATURE_OPTIONS: [u8; 2] = [19, 29];
/// Added to the priority of an output chain, it puts the guests' copy after the pod's own NAT.
const AFTER_OWN_NAT: i32 = 200;
/// Between the pod's own raw chains and conntrack.
const BEFORE_CONNTRACK: i32 = -201;

/// Later at prerouting than any chain that a program usually has.
const AFTER_OTHER_CHAINS: i32 = 1000;
/// Keeps a priority that is made from a rank in range.
const MAX_RANK: u64 = 1 << 30;

/// How a pod is joined to the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodNetwork {
    /// The index of its link to its node. Without one, every interface is taken to be that.
    pub(crate) uplink: Option<u32>,
    /// Its own addresses.
    local: Arc<Ranges>,
    /// What it does not route to its node, if that is more than its own addresses.
    diverted: Arc<[Diverted]>,
    /// Whether it has a second Ethernet link, as any guest needs.
    pub may_have_guests: bool,
}

/// What else steers a pod's calls.
#[derive(Clone, Copy, Debug)]
pub struct OtherProxies {
    /// Another mesh redirects them.
    pub has_other_mesh: bool,
    /// Their ClusterIPs are replaced inside `connect()`.
    pub has_socket_balancer: bool,
}

impl PodNetwork {
    /// That of the calling thread's namespace. [`crate::RouteEvents`] tells when to look again.
    pub fn current() -> Result<Self, Error> {
        let uplink = uplink_index();
        let routing = own_addresses().and_then(|own| Routing::read(&own)).map_err(Error::Route)?;
        let local = routing.local();
        let mut diverted = uplink.map(|link| routing.not_by(link)).unwrap_or_default();
        // The pod's own addresses have a rule already, and are often all that is diverted. Each set costs kernel memory.
        diverted.retain(|entry| entry.destinations.iter().any(|range| !local.contains(range)));
        let may_have_guests = ethernet_links().map_err(Error::Route)? > 1;
        Ok(Self { uplink, local: local.into(), diverted: diverted.into(), may_have_guests })
    }

    /// Whether some of the pod's calls to this address do not leave by its link to its node, nor stay in the pod.
    pub fn diverts(&self, address: IpAddr) -> bool {
        let has_it = |ranges: &Ranges| ranges.iter().any(|range| range.contains(&address));
        !has_it(&self.local) && self.diverted.iter().any(|entry| has_it(&entry.destinations))
    }

    /// A plain table, with the set by which its rules know the pod's own addresses.
    pub(super) fn ruleset(&self, mut table: Table) -> Ruleset {
        table.ranges.push((LOCAL_SET.into(), self.local.to_vec()));
        table.into()
    }

    /// The base table.
    ///
    /// `dns_relays` says, for some nameservers, where to send a lookup that would otherwise be refused: over UDP,
    /// and over TCP.
    pub fn base(
        &self,
        rules: BaseRules,
        OtherProxies { has_other_mesh, has_socket_balancer }: OtherProxies,
        dns_relays: &BTreeMap<IpAddr, [SocketAddr; 2]>,
    ) -> Ruleset {
        let (aliases, has_bypass) = (rules.aliases.clone(), !rules.bypass.is_empty());
        let refuses_lookups = rules.refuse_lookups;
        let mut ruleset = self.ruleset(rules.table());
        if has_other_mesh {
            // A sidecar does not know an alias, and may wait for a client that waits for its server's greeting.
            for &Aliases { external, service, .. } in &aliases {
                ruleset.lead("exclude", &[Match::To(external)], &[], Action::MoveTo(external));
                // The agent's probe of the node's rules must get as far as those.
                let probe = [Match::Mark(UPSTREAM_MARK), Match::To(service)];
                ruleset.lead("exclude", &probe, &[], Action::MoveTo(service));
            }
        }
        self.accept_other_routes(&mut ruleset, "exclude");
        // The refusal of lookups goes into the chain below.
        ruleset.table.chains.retain(|chain| chain.name != LOOKUPS_CHAIN);
        let relays = if refuses_lookups { dns_relays } else { &BTreeMap::new() };
        if !relays.is_empty() {
            ruleset.table.chains.push(dns_relay::translation(relays));
        }

        // A guest's flows are forwarded and not sent, so they need the NAT chains again at prerouting.
        let output = ruleset.table.chains.iter().filter(|chain| chain.hook == Hook::NatOutput);
        let copy = |chain: &Chain| {
            let name = format!("{}_guests", chain.name);
            Chain::new(
                &name,
                Hook::NatPrerouting,
                chain.priority + AFTER_OWN_NAT,
                chain.rules.clone(),
            )
        };
        let mut for_guests: Vec<_> = output.filter(|_| !aliases.is_empty()).map(copy).collect();
        if refuses_lookups {
            let rules = vec![accept_link_local(), Rule(lookup(UDP), Action::Refuse)];
            for_guests.push(Chain::new(GUEST_LOOKUPS_CHAIN, Hook::FilterForward, -125, rules));
        }
        for chain in for_guests {
            self.add_for_guests(&mut ruleset, chain);
        }
        // Nothing on the node would translate the ClusterIP that these chains make of a Service alias.
        for &Aliases { service, .. } in aliases.iter().filter(|_| has_socket_balancer) {
            for chain in ["fallback", "fallback_guests"] {
                ruleset.lead(chain, &[Match::To(service)], &[], Action::Refuse);
            }
        }
        let tracked = if has_bypass { &aliases[..] } else { &[] };
        add_output_chain(&mut ruleset, has_bypass, refuses_lookups.then_some(relays));
        self.add_prerouting_chain(&mut ruleset, tracked, relays);
        ruleset
    }

    /// The live table.
    pub fn live(&self, rules: LiveRules, has_socket_balancer: bool) -> Ruleset {
        let is_capturing = !rules.listeners.is_empty();
        let mut ruleset = self.ruleset(rules.table_for(has_socket_balancer));
        if !is_capturing {
            return ruleset;
        }
        // The pod's own NAT has judged the application's flow, and must not judge the agent's as well. A flow
        // that is translated to where it is going anyway meets no later NAT chain. Lookups are taken before
        // that NAT, so the agent's must still meet it.
        ruleset.lead(
            "aliases",
            &[Match::Mark(UPSTREAM_MARK), Match::Port(DNS_PORT)],
            &[],
            Action::Accept,
        );
        for family in EVERYTHING {
            for mark in [UPSTREAM_MARK, DELIVERY_MARK] {
                ruleset.lead(
                    "aliases",
                    &[Match::Mark(mark), Match::Opening],
                    &[],
                    Action::MoveTo(family),
                );
            }
            ruleset.lead(
                "aliases",
                &[],
                &[Extension::Priority(AGENT_PRIORITY)],
                Action::MoveTo(family),
            );
        }
        self.accept_other_routes(&mut ruleset, "redirect");
        // The replies to a transparent proxy's borrowed address would never find their way back to it.
        ruleset.lead(
            "redirect",
            &[Match::Opening],
            &[Extension::NotFromSet(LOCAL_SET.into())],
            Action::Accept,
        );
        for option in SIGNATURE_OPTIONS {
            ruleset.lead(
                "redirect",
                &[Match::Opening],
                &[Extension::TcpOption(option)],
                Action::Accept,
            );
        }
        ruleset
    }

    /// The DNS table, which takes guests' lookups too. `rank` is its agent's on the node.
    pub fn dns(&self, rules: DnsRules, rank: u64) -> Ruleset {
        let listeners = rules.tcp.clone();
        let mut ruleset = self.ruleset(rules.table());
        // Where two agents each hand a lookup to a socket, the last to do so has it. That must be the newer.
        let deliver = ruleset.table.chains.iter_mut().filter(|chain| chain.name == "deliver");
        deliver.for_each(|chain| chain.priority = AFTER_OTHER_CHAINS + rank.min(MAX_RANK) as i32);
        let divert = vec![
            accept_link_local(),
            Rule(lookup(UDP), Action::Untrack(LOOPBACK_MARK)),
            Rule(lookup(TCP), Action::Mark(LOOPBACK_MARK)),
        ];
        // Every packet that the pod receives pays for this chain. A pod with no guest has it too, since its first
        // guest may look a name up before the agent has seen its link.
        self.accept_unless_from_guest(&mut ruleset, "divert_guests");
        ruleset.table.chains.push(Chain::new(
            "divert_guests",
            Hook::FilterPrerouting,
            BEFORE_RAW,
            divert,
        ));
        for chain in ["divert", "divert_guests", "deliver"] {
            ruleset.run_only_for(chain, &[Match::Port(DNS_PORT)], &[]);
        }
        ruleset.run_only_for("divert", &[], &[Extension::SourcePort(DNS_PORT)]);
        ruleset.lead("deliver", &[Match::NotMark(LOOPBACK_MARK)], &[], Action::Accept);
        for to in listeners {
            let when = [&[Match::Mark(LOOPBACK_MARK)], &lookup(TCP)[..]].concat();
            ruleset.lead("deliver", &when, &[], Action::Deliver(to));
        }
        ruleset
    }

    /// Leaves a flow alone if the pod has routed it away from its node: to a VPN, a guest or itself.
    fn accept_other_routes(&self, ruleset: &mut Ruleset, chain: &str) {
        if let Some(uplink) = self.uplink {
            ruleset.lead(chain, &[], &[Extension::NotLeavingBy(uplink)], Action::Accept);
        }
    }

    /// A VPN's clients are not the pod's guests. They have no route to an alias.
    fn accept_unless_from_guest(&self, ruleset: &mut Ruleset, chain: &str) {
        if let Some(uplink) = self.uplink {
            ruleset.lead(chain, &[], &[Extension::ArrivedBy(uplink)], Action::Accept);
        }
        ruleset.lead(chain, &[], &[Extension::NotFromEthernet], Action::Accept);
    }

    /// Adds a chain that sees only what guests send towards the node.
    pub(super) fn add_for_guests(&self, ruleset: &mut Ruleset, chain: Chain) {
        self.accept_unless_from_guest(ruleset, &chain.name);
        ruleset.lead(&chain.name, &[Match::Local], &[], Action::Accept);
        for (i, Diverted { sources, destinations }) in self.diverted.iter().enumerate() {
            let [from, to] =
                [("sources", sources), ("diverted", destinations)].map(|(name, ranges)| {
                    let name = format!("{name}{i}");
                    if ruleset.table.ranges.iter().all(|(known, _)| *known != name) {
                        ruleset.table.ranges.push((name.clone(), ranges.clone()));
                    }
                    name
                });
            ruleset.lead(
                &chain.name,
                &[Match::FromSet(from), Match::ToSet(to)],
                &[],
                Action::Accept,
            );
        }
        ruleset.table.chains.push(chain);
    }

    /// Like [`add_output_chain`], for the replies of excluded hosts, and for guests' lookups.
    fn add_prerouting_chain(&self, ruleset: &mut Ruleset, tracked: &[Aliases], relays: &Relays) {
        const NAME: &str = "prerouting";
        for &Aliases { external, .. } in tracked {
            let is_hidden_reply = [Extension::IsTracked(false), Extension::From(external)];
            ruleset.lead(NAME, &[], &is_hidden_reply, Action::Zone(0));
        }
        if !tracked.is_empty() {
            ruleset.run_only_for(NAME, &[], &[Extension::IsTracked(false)]);
        }
        if !relays.is_empty() {
            ruleset.run_only_for(NAME, &[Match::Port(DNS_PORT)], &[]);
            let rules = dns_relay::separation(relays);
            self.add_for_guests(
                ruleset,
                Chain::new(NAME, Hook::FilterPrerouting, BEFORE_CONNTRACK, rules),
            );
        } else if !tracked.is_empty() {
            ruleset.add_chain(NAME, Hook::FilterPrerouting, BEFORE_CONNTRACK);
        }
    }
}

/// Adds the base table's one chain that every packet of the pod's passes, since each such chain costs them all.
///
/// With `relays`, it sets apart the lookups that those will take, and refuses any other that no agent has captured.
/// It also undoes a `notrack` of the pod's own for excluded addresses. With no conntrack there is no NAT, and
/// those would reach the Service. Giving a packet a zone has it tracked again, and zero is the usual one.
fn add_output_chain(ruleset: &mut Ruleset, has_bypass: bool, relays: Option<&Relays>) {
    const NAME: &str = "output";
    let mut rules = Vec::new();
    if let Some(relays) = relays {
        ruleset.run_only_for(NAME, &[Match::Port(DNS_PORT)], &[]);
        rules.extend(dns_relay::separation(relays));
        rules.extend([accept_link_local(), refuse_lookups(UDP)]);
    }
    for Rule(when, action) in rules {
        ruleset.lead(NAME, &when, &[], action);
    }
    if has_bypass {
        ruleset.run_only_for(NAME, &[], &[Extension::IsTracked(false)]);
        let is_excluded = [Match::NotMark(LOOPBACK_MARK), Match::ToSet("bypass".into())];
        ruleset.lead(NAME, &is_excluded, &[Extension::IsTracked(false)], Action::Zone(0));
    }
    if has_bypass || relays.is_some() {
        ruleset.add_chain(NAME, Hook::FilterOutput, BEFORE_CONNTRACK);
    }
}
