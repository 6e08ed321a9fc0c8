//! Cilium's `toFQDNs` rules, which learn a host's real address and not its alias.

use std::collections::BTreeMap;

use rhumb_destination_core::{AliasRange, OutboundPolicy};
use rhumb_policy::IpSet;
use serde_json::Value;

use super::patch::blocks;
use crate::{
    context::Context,
    hosts::host::Host,
    json::{each, text},
};

/// The names that may lead to an alias.
pub(super) struct AliasedNames<'a> {
    /// For each listed name, whether it has an address that gets an alias.
    listed: BTreeMap<&'a str, bool>,
    /// The external domains, each after a dot.
    domains: Vec<String>,
    /// With an exclusion in the Service range, any name may.
    has_exclusion: bool,
}

impl<'a> AliasedNames<'a> {
    pub(super) fn new(
        context: &Context<'_>,
        suggested: &OutboundPolicy,
        hosts: &'a [Host],
    ) -> Self {
        let (aliased, mut listed) = (context.aliased_with(suggested), BTreeMap::new());
        for host in hosts.iter().filter(|host| !host.is_wildcard) {
            let Some((name, range)) = host.name.as_ref().zip(host.range) else { continue };
            *listed.entry(name.as_str()).or_default() |=
                !IpSet::from(*range).intersection(&aliased).is_empty();
        }
        let specs = || context.policies_with(suggested).map(|policy| &policy.spec);
        let domains = specs().flat_map(|spec| &spec.external_domains);
        Self {
            listed,
            domains: domains.map(|domain| format!(".{domain}")).collect(),
            has_exclusion: specs().any(|spec| !spec.excluded().intersection(&aliased).is_empty()),
        }
    }

    /// Whether a rule allows one of them on a port where no rule beside it allows aliases.
    pub(super) fn lack_a_rule(&self, rules: &[(String, &Value)], ranges: &[AliasRange]) -> bool {
        let mut by_name =
            rules.iter().filter(|(_, rule)| each(rule, "/toFQDNs").any(|one| self.may_match(one)));
        by_name.any(|(own_pointer, own)| {
            let for_aliases = rules.iter().filter(|(pointer, rule)| {
                let is_meant = |range| {
                    blocks(pointer, rule).iter().any(|block| block.is_meant_for_aliases(range))
                };
                list_of(pointer) == list_of(own_pointer) && ranges.iter().any(is_meant)
            });
            let allowed: Vec<_> = for_aliases.flat_map(|(_, rule)| ports(rule)).collect();
            !ports(own).iter().all(|port| allowed.iter().any(|other| other.covers(port)))
        })
    }

    /// Whether an item of `toFQDNs` may match one of them.
    fn may_match(&self, item: &Value) -> bool {
        let pattern = item["matchName"].as_str().unwrap_or(text(item, "/matchPattern"));
        let pattern = pattern.trim_end_matches('.').to_ascii_lowercase();
        if let Some(is_aliased) = self.listed.get(pattern.as_str()) {
            return *is_aliased;
        }
        let is_under = |domain: &String| match pattern.rsplit_once('*') {
            Some((_, end)) => end.ends_with(domain) || domain.ends_with(end),
            None => format!(".{pattern}").ends_with(domain),
        };
        self.has_exclusion || self.domains.iter().any(is_under)
    }
}

fn list_of(pointer: &str) -> Option<&str> {
    Some(pointer.rsplit_once('/')?.0)
}

/// One of a rule's ports. None is any.
#[derive(Default)]
struct Port<'a> {
    /// Its number or name, and the end of its range.
    number: Option<(&'a str, Option<u64>)>,
    protocol: Option<&'a str>,
}

impl Port<'_> {
    fn covers(&self, other: &Self) -> bool {
        (self.number.is_none() || self.number == other.number)
            && (self.protocol.is_none() || self.protocol == other.protocol)
    }
}

fn ports(rule: &Value) -> Vec<Port<'_>> {
    let listed = each(rule, "/toPorts").flat_map(|group| each(group, "/ports")).map(|port| Port {
        number: port["port"]
            .as_str()
            .filter(|number| *number != "0")
            .map(|number| (number, port["endPort"].as_u64())),
        protocol: port["protocol"].as_str().filter(|protocol| *protocol != "ANY"),
    });
    let listed: Vec<_> = listed.collect();
    if listed.is_empty() { vec![Port::default()] } else { listed }
}
