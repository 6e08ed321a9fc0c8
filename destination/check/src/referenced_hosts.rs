//! The outside hosts that a cluster itself mentions, and the addresses of those that are only names.
//!
//! They let `rhumb check` find collisions when the user has no list of hosts to give it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use rhumb_destination_core::Protocol;
use rhumb_policy::{Cidr, Domain, IpSet};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    hosts::{host::Host, item::Ports},
    inventory::Inventory,
    json::{each, text},
};

impl Inventory {
    /// The targets of ExternalName Services, and the ranges that NetworkPolicies let pods call.
    pub fn mentioned_hosts(&self, cluster_domain: &Domain) -> Vec<Host> {
        let mut hosts = Vec::new();
        for (name, service) in self.all("Service") {
            let target = text(service, "/spec/externalName").trim_end_matches('.');
            let named = Host::parse(target).into_iter().flatten();
            let ports = ports(&service["spec"]);
            let is_inside = cluster_domain.covers(target) || target.ends_with(".svc");
            hosts.extend(named.filter(|_| !is_inside).map(|host| Host {
                source: format!("Service {name}"),
                ports: ports.clone(),
                is_mentioned: true,
                ..host
            }));
        }
        for (name, policy) in self.all("NetworkPolicy") {
            for rule in each(policy, "/spec/egress") {
                for block in each(rule, "/to").map(|peer| &peer["ipBlock"]) {
                    hosts.extend(allowed(block).into_iter().map(|range| Host {
                        source: format!("NetworkPolicy {name}"),
                        is_mentioned: true,
                        is_presumed: true,
                        ..Host::new(None, Some(range), &ports(rule))
                    }));
                }
            }
        }
        hosts
    }
}

/// A block less its exceptions. One for the whole internet says nothing of where hosts are.
fn allowed(block: &Value) -> Vec<Cidr> {
    let net = |value: &Value| value.as_str()?.parse::<IpNet>().ok();
    let Some(whole) = net(&block["cidr"]).filter(|net| net.prefix_len() > 8) else {
        return Vec::new();
    };
    IpSet::from(whole).without(&each(block, "/except").filter_map(net).collect()).cidrs()
}

/// The `ports` of a Service or of a NetworkPolicy's rule. A named one could be any.
fn ports(owner: &Value) -> Vec<Ports> {
    let one = |port: &Value| {
        let first = u16::deserialize(&port["port"]).ok()?;
        let last = u16::deserialize(&port["endPort"]).unwrap_or(first);
        Some(Ports::new(
            first..=last,
            Some(Protocol::deserialize(&port["protocol"]).unwrap_or_default()),
        ))
    };
    each(owner, "/ports").map(one).collect::<Option<_>>().unwrap_or_default()
}

impl Host {
    /// Gives each host that is only a name its addresses: those that other hosts have for that name,
    /// or else those that `look_up` finds.
    pub fn resolve(
        hosts: Vec<Self>,
        look_up: impl FnOnce(Vec<String>) -> BTreeMap<String, Vec<IpAddr>>,
    ) -> Vec<Self> {
        let mut known: BTreeMap<String, BTreeSet<_>> = BTreeMap::new();
        for host in &hosts {
            let Some(range) = host.range else { continue };
            for name in host.label.iter().chain(&host.other_names) {
                known.entry(name.clone()).or_default().insert(range);
            }
        }
        let bare =
            hosts.iter().filter(|host| host.range.is_none()).filter_map(|host| host.label.clone());
        let unknown: BTreeSet<_> = bare.filter(|name| !known.contains_key(name)).collect();
        for (name, addresses) in look_up(unknown.into_iter().collect()) {
            known
                .entry(name)
                .or_default()
                .extend(addresses.into_iter().map(|ip| Cidr::from(IpNet::from(ip))));
        }
        let with_addresses = |host: Self| {
            let found = host
                .label
                .as_ref()
                .filter(|_| host.range.is_none())
                .and_then(|name| known.get(name));
            match found.filter(|ranges| !ranges.is_empty()) {
                Some(ranges) => ranges
                    .iter()
                    .map(|&range| Self { range: Some(range), ..host.clone() })
                    .collect(),
                None => vec![host],
            }
        };
        hosts.into_iter().flat_map(with_addresses).collect()
    }
}
