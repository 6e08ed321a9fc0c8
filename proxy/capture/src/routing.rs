//! Works out from a namespace's routes which addresses are its own, and which it does not send by one link.
//!
//! nftables could ask the routing table for each packet, with `fib`. Azure Linux and GKE's Container-Optimized OS are
//! built without that, so the answers go into sets. This is pure, and [`crate::netlink::routing`] reads the routes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use ipnet::IpNet;

use crate::nft::table::Ranges;

/// One route of any table.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) table: u32,
    pub(crate) to: IpNet,
    pub(crate) metric: u32,
    pub(crate) hop: Hop,
}

/// Where a route leads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hop {
    /// To the namespace itself.
    Local,
    /// Out of the interface with this index.
    Link(u32),
    /// On to the next routing rule.
    Throw,
    /// Nowhere.
    Unreachable,
}

/// One rule of policy routing.
#[derive(Clone, Debug)]
pub(crate) struct RoutingRule {
    pub(crate) from: IpNet,
    pub(crate) to: IpNet,
    /// Whether it also asks for a mark, an interface, a port or the like. A packet is taken to have none of those.
    pub(crate) has_other_selector: bool,
    pub(crate) is_inverted: bool,
    /// None for a rule that refuses the packet.
    pub(crate) table: Option<u32>,
    /// It ignores a route whose prefix is no longer than this.
    pub(crate) suppressed_length: Option<u8>,
}

/// A namespace's routes, and its rules in their order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Routing {
    pub(crate) routes: Vec<Route>,
    pub(crate) rules: Vec<RoutingRule>,
    /// Whether there were too many to read.
    pub(crate) is_partial: bool,
}

/// The destinations that packets from some sources do not reach by a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Diverted {
    pub(crate) sources: Ranges,
    pub(crate) destinations: Ranges,
}

impl Routing {
    /// The addresses that the namespace takes for its own.
    pub(crate) fn local(&self) -> Ranges {
        let is_own = |route: &&Route| {
            route.hop == Hop::Local && route.table == u32::from(libc::RT_TABLE_LOCAL)
        };
        let own: Vec<_> = self.routes.iter().filter(is_own).map(|route| route.to).collect();
        let mut ranges = Ranges::new();
        for net in IpNet::aggregate(&own) {
            append(&mut ranges, net.network()..=net.broadcast());
        }
        ranges
    }

    /// What is not routed out of `link`. There is one entry for each family, unless rules route by source.
    pub(crate) fn not_by(&self, link: u32) -> Vec<Diverted> {
        // What is missing may be the default route, and a guest must not lose its exclusions by that.
        if self.is_partial {
            return Vec::new();
        }
        // The best come last.
        let mut routes: Vec<_> = self.routes.iter().collect();
        routes.sort_by_key(|route| (route.to.prefix_len(), Reverse(route.metric)));
        let mut all: Vec<_> = split(self.rules.iter().map(|rule| rule.from))
            .into_iter()
            .map(|sources| Diverted { sources: vec![sources], destinations: Ranges::new() })
            .collect();
        let prefixes = routes.iter().map(|route| route.to);
        for destinations in split(prefixes.chain(self.rules.iter().map(|rule| rule.to))) {
            let to = *destinations.start();
            let mut best = BTreeMap::new();
            best.extend(
                routes
                    .iter()
                    .filter(|route| route.to.contains(&to))
                    .map(|route| (route.table, *route)),
            );
            for diverted in &mut all {
                let from = *diverted.sources[0].start();
                if from.is_ipv4() == to.is_ipv4() && self.hop(from, to, &best) != Hop::Link(link) {
                    append(&mut diverted.destinations, destinations.clone());
                }
            }
        }
        all
    }

    /// `best` has each table's route for `to`.
    fn hop(&self, from: IpAddr, to: IpAddr, best: &BTreeMap<u32, &Route>) -> Hop {
        let decide = |rule: &RoutingRule| {
            let Some(table) = rule.table else { return Some(Hop::Unreachable) };
            let route = best.get(&table)?;
            let is_suppressed = Some(route.to.prefix_len()) <= rule.suppressed_length;
            (route.hop != Hop::Throw && !is_suppressed).then_some(route.hop)
        };
        let applies = |rule: &&RoutingRule| {
            let is_selected =
                rule.from.contains(&from) && rule.to.contains(&to) && !rule.has_other_selector;
            rule.to.addr().is_ipv4() == to.is_ipv4() && is_selected != rule.is_inverted
        };
        self.rules.iter().filter(applies).find_map(decide).unwrap_or(Hop::Unreachable)
    }
}

/// All addresses, cut into ranges so that each is wholly inside or wholly outside each of `nets`.
fn split(nets: impl Iterator<Item = IpNet>) -> Ranges {
    let edges = nets.flat_map(|net| [Some(net.network()), step(net.broadcast(), 1)]);
    let firsts = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let starts: BTreeSet<IpAddr> = edges.flatten().chain(firsts).collect();
    let before_next = starts.iter().skip(1).map(|next| step(*next, -1)).chain([None]);
    let last = |start: IpAddr| match start {
        IpAddr::V4(_) => Ipv4Addr::from_bits(u32::MAX).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(u128::MAX).into(),
    };
    starts.iter().zip(before_next).map(|(&start, end)| start..=end.unwrap_or(last(start))).collect()
}

/// Adds a later range, and joins it to the last if they touch.
fn append(ranges: &mut Ranges, range: RangeInclusive<IpAddr>) {
    match ranges.last_mut() {
        Some(last) if step(*last.end(), 1) == Some(*range.start()) => {
            *last = *last.start()..=*range.end();
        }
        _ => ranges.push(range),
    }
}

/// None beyond either end of the family.
fn step(address: IpAddr, by: i8) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits().checked_add_signed(by.into())?).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits().checked_add_signed(by.into())?).into(),
    })
}
