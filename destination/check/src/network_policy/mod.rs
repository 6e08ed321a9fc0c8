//! The NetworkPolicies whose meaning aliases change, and the amendment that restores each.
//!
//! This is one section of [`crate::report`]. An engine that works at tc sees a packet between the pod's rules and the
//! node's, when its destination is an alias. So an egress rule must match an alias exactly where it matches the host.

mod by_name;
mod cidr_group;
mod patch;

use std::collections::BTreeMap;

use rhumb_destination_core::OutboundPolicy;
use rhumb_policy::IpSet;
use serde_json::Value;

use self::{
    by_name::AliasedNames,
    patch::{Patch, blocks},
};
use crate::{
    cilium,
    context::Context,
    finding::{Finding, Level::Warn},
    hosts::host::Host,
    inventory::Inventory,
    json::{each, text, words},
};

const CHECK: &str = "network-policy-alias";
const KINDS: [&str; 3] = ["NetworkPolicy", "CiliumNetworkPolicy", "CiliumClusterwideNetworkPolicy"];

/// The engine that enforces NetworkPolicy at tc, if there is one.
fn engine(inventory: &Inventory) -> Option<&'static str> {
    let containers =
        inventory.all("DaemonSet").flat_map(|(_, set)| each(set, "/spec/template/spec/containers"));
    let has_flag = containers.flat_map(words).any(|word| word == "--enable-network-policy=true");
    let has_controller = inventory
        .config_map("amazon-vpc-cni")
        .is_some_and(|map| text(map, "/enable-network-policy-controller") == "true");
    (cilium::enforces_policy(inventory).then_some("Cilium"))
        .or((has_flag || has_controller).then_some("EKS's network policy agent"))
}

/// `suggested` is the policy that the check prints.
pub(crate) fn findings(
    context: &Context<'_>,
    suggested: &OutboundPolicy,
    listed: &[Host],
) -> Vec<Finding> {
    let Context { inventory, config, .. } = context;
    let Some(engine) = engine(inventory) else { return Vec::new() };
    let aliased = context.aliased_with(suggested);
    let names = AliasedNames::new(context, suggested, listed);
    let (mut found, mut by_name, mut unresolved) = (Vec::new(), Vec::new(), Vec::new());
    // Each CIDR group that a rule uses, with the hosts whose aliases it must match.
    let mut groups = BTreeMap::new();
    for (kind, (name, policy)) in
        KINDS.iter().flat_map(|kind| inventory.all(kind).map(move |one| (kind, one)))
    {
        let (rules, mut patch) = (egress_rules(policy), Patch::default());
        for (pointer, rule) in &rules {
            // An enrolled pod can dial any alias, so a denial must cover them all.
            let hosts =
                if pointer.contains("/egressDeny/") { &context.service_ranges } else { &aliased };
            patch.add_rule(pointer, &blocks(pointer, rule), &config.aliases, hosts);
            for selected in cidr_group::references(inventory, rule) {
                unresolved.extend(selected.is_empty().then(|| format!("{kind} {name}")));
                for (name, group) in selected {
                    let (_, known) = groups.entry(name).or_insert((group, IpSet::default()));
                    *known = known.union(hosts);
                }
            }
        }
        found.extend(patch.finding(context, engine, kind, name));
        let is_listed = !aliased.is_empty() && names.lack_a_rule(&rules, &config.aliases);
        by_name.extend(is_listed.then(|| format!("{kind} {name}")));
    }
    found.extend(groups.into_iter().filter_map(|(name, (group, hosts))| {
        let patch = Patch::of_group(group, &config.aliases, &hosts);
        patch.finding(context, engine, cidr_group::KIND, name)
    }));
    unresolved.dedup();
    let ranges: Vec<_> = config.aliases.iter().map(|range| range.external.to_string()).collect();
    let not_found = |effect| {
        let message =
            format!("these policies use a CiliumCIDRGroup that was not found, so {effect}");
        Finding::new(Warn, CHECK, message).about(&unresolved)
    };
    let warnings = [
        match inventory.has_all(cidr_group::KIND, "ciliumcidrgroups") {
            true => not_found("that part of them matches nothing"),
            false => not_found("aliases may change their meaning")
                .fix("ask for the right to list ciliumcidrgroups, or add them to the dump"),
        },
        Finding::new(
            Warn,
            CHECK,
            "toFQDNs allows a host's real address, and not the alias that an enrolled pod calls",
        )
        .about(by_name)
        .fix(format!(
            "for each such host in the Service range, allow its alias in {} as toCIDR, in the same policy and on the same ports",
            ranges.join(" or ")
        )),
    ];
    found.extend(warnings.into_iter().filter_map(Finding::if_any));
    found
}

/// Whether some egress rule of a NetworkPolicy treats one of the `aliased` hosts and its alias differently.
pub(crate) fn is_changed(context: &Context<'_>, policy: &Value, aliased: &IpSet) -> bool {
    let mut patch = Patch::default();
    for (pointer, rule) in egress_rules(policy) {
        patch.add_rule(&pointer, &blocks(&pointer, rule), &context.config.aliases, aliased);
    }
    !patch.is_empty()
}

/// Each egress rule that is in force, with its JSON pointer.
fn egress_rules(policy: &Value) -> Vec<(String, &Value)> {
    let mut types = each(policy, "/spec/policyTypes").peekable();
    if types.peek().is_some() && types.all(|kind| kind != "Egress") {
        return Vec::new();
    }
    let more_specs = (0..each(policy, "/specs").count()).map(|index| format!("/specs/{index}"));
    let specs = ["/spec".to_owned()].into_iter().chain(more_specs);
    let lists =
        specs.flat_map(|spec| ["egress", "egressDeny"].map(|list| format!("{spec}/{list}")));
    let rules = |list: String| {
        each(policy, &list).enumerate().map(move |(index, rule)| (format!("{list}/{index}"), rule))
    };
    lists.flat_map(rules).collect()
}
