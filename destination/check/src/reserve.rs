//! The objects that keep Kubernetes from giving an outside host's address to a Service.
//!
//! This is `rhumb reserve`. It only makes the objects, and the user applies them.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::{IpAddrRange, Ipv4AddrRange, Ipv6AddrRange};
use rhumb_destination_core::Settings;
use rhumb_policy::IpSet;
use serde_json::{Value, json};

use super::linkerd;
use crate::{
    holder::{Holder, LABEL},
    hosts::host::Host,
    inventory::Inventory,
    json::FIRST_WITH_SERVICE_CIDRS,
};

/// Placeholders have a namespace of their own, or every pod beside them would get their variables.
const NAMESPACE: &str = "rhumb-reserved";
/// Each address is an object. This is as many Services as Kubernetes supports in one namespace.
const MAX_ADDRESSES: usize = 5_000;

/// What holds an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// An IPAddress object, which only the allocator reads.
    IpAddresses,
    /// A Service that kube-proxy ignores, for clusters that allocate without those.
    Services,
}

/// What to apply.
#[derive(Debug)]
pub struct Reservation {
    /// How the addresses are held.
    pub method: Method,
    /// The manifests.
    pub objects: Vec<Value>,
    /// How many addresses they hold.
    pub addresses: usize,
    /// What the user should know, such as hosts that were left out.
    pub warnings: Vec<String>,
}

/// Why nothing is printed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum ReserveError {
    #[error("the Service range is not known; pass --service-cidr, such as 10.0.0.0/16")]
    RangeUnknown,
    #[error("Services cannot be listed ({0}), so there is no telling which addresses are taken")]
    Blind(String),
    #[error(
        "that is over {MAX_ADDRESSES} addresses, each an object; list hosts in place of their networks, or use externalDomains"
    )]
    TooMany,
    #[error("that would leave no address in {0} for a new Service")]
    Exhausts(ipnet::IpNet),
    #[error(
        "this cluster does not allocate from IPAddress objects, as Kubernetes does by default from 1.33; use --as services"
    )]
    NoIpAddresses,
    #[error(
        "this cluster can hold an address only with a placeholder Service, and Linkerd would send calls to that \
         host to the placeholder; use externalDomains, or --as services if no caller has Linkerd's sidecar"
    )]
    Linkerd,
}

/// Reserves those of the hosts' addresses that a Service could be given. With no `method`, the
/// best that the cluster has is used.
pub fn reserve(
    inventory: &Inventory,
    settings: &Settings,
    hosts: &[Host],
    method: Option<Method>,
) -> Result<Reservation, ReserveError> {
    let ranges = inventory.config(settings).service_ranges;
    if let Some(why) = inventory.missed.get("services") {
        return Err(ReserveError::Blind(why.clone()));
    }
    if ranges.is_empty() {
        return Err(ReserveError::RangeUnknown);
    }
    let api_version = ip_address_version(inventory);
    let method = match (method, api_version) {
        (Some(Method::IpAddresses), None) if inventory.is_live() => {
            return Err(ReserveError::NoIpAddresses);
        }
        (Some(method), _) => method,
        (None, Some(_)) => Method::IpAddresses,
        (None, None) if linkerd::is_in_use(inventory) => return Err(ReserveError::Linkerd),
        (None, None) => Method::Services,
    };
    let service_ranges: IpSet = ranges.iter().copied().collect();
    let (mut wanted, mut warnings) = (BTreeMap::new(), Vec::new());
    for host in hosts {
        let Some(range) = host.range else {
            warnings.push(format!("no address is known for {host}, from {}", host.source));
            continue;
        };
        for address in addresses(&IpSet::from(*range).intersection(&service_ranges)) {
            let label: &mut Option<&str> = wanted.entry(address).or_default();
            *label = label.or(host.label.as_deref());
            if wanted.len() > MAX_ADDRESSES {
                return Err(ReserveError::TooMany);
            }
        }
    }
    for range in &ranges {
        for address in never_allocated(*range) {
            wanted.remove(&address);
        }
        let is_free = |address: &IpAddr| {
            *address != range.network()
                && !inventory.held.contains_key(address)
                && inventory.snapshot.service_at(*address).is_none()
        };
        let takes_some = wanted.keys().any(|address| range.contains(address) && is_free(address));
        if takes_some && range.hosts().filter(is_free).all(|address| wanted.contains_key(&address))
        {
            return Err(ReserveError::Exhausts(*range));
        }
    }
    let ours = if method == Method::Services { Holder::Placeholder } else { Holder::Reservation };
    wanted.retain(|address, _| {
        match (inventory.held.get(address), inventory.snapshot.service_at(*address)) {
            (Some(holder), _) => *holder == ours,
            (None, Some(service)) => {
                warnings.push(format!(
                    "Service {} has {address} already; see rhumb check",
                    service.name
                ));
                false
            }
            (None, None) => true,
        }
    });
    let api_version = api_version.unwrap_or("networking.k8s.io/v1");
    let mut objects: Vec<_> = (wanted.iter())
        .map(|(&address, &label)| match method {
            Method::IpAddresses => ip_address(api_version, address, label),
            Method::Services => placeholder(address, label),
        })
        .collect();
    if method == Method::Services && !objects.is_empty() {
        objects.insert(
            0,
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata(NAMESPACE, None)}),
        );
        warnings.push("from a pod with Linkerd's sidecar, these hosts' addresses would lead to the placeholders".into());
    }
    Ok(Reservation { method, objects, addresses: wanted.len(), warnings })
}

/// The addresses of a Service range that the allocator does not give out.
pub(crate) fn never_allocated(range: ipnet::IpNet) -> impl Iterator<Item = IpAddr> {
    [range.network()].into_iter().chain(range.addr().is_ipv4().then(|| range.broadcast()))
}

/// The API version of IPAddress, if the allocator reads those. It then makes a ServiceCIDR too.
fn ip_address_version(inventory: &Inventory) -> Option<&str> {
    let by_default =
        inventory.kubernetes().is_some_and(|release| release >= FIRST_WITH_SERVICE_CIDRS);
    let allocates = inventory.has_service_cidrs() || inventory.missed.contains_key("servicecidrs");
    match inventory.served.get("ServiceCIDR").filter(|version| allocates && !version.is_empty()) {
        Some(version) => Some(version),
        None => {
            (!inventory.is_live() && (by_default || allocates)).then_some("networking.k8s.io/v1")
        }
    }
}

fn addresses(set: &IpSet) -> Vec<IpAddr> {
    let ranges = set.ranges().filter_map(|range| match range.into_inner() {
        (IpAddr::V4(first), IpAddr::V4(last)) => {
            Some(IpAddrRange::V4(Ipv4AddrRange::new(first, last)))
        }
        (IpAddr::V6(first), IpAddr::V6(last)) => {
            Some(IpAddrRange::V6(Ipv6AddrRange::new(first, last)))
        }
        _ => None,
    });
    let mut all = Vec::new();
    // Not `collect`, which asks a range of 2^64 addresses for its length.
    ranges.for_each(|range| {
        range.into_iter().take(MAX_ADDRESSES + 1).for_each(|address| all.push(address))
    });
    all
}

fn metadata(name: &str, host: Option<&str>) -> Value {
    let mut metadata = json!({"name": name, "labels": {LABEL: "true"}});
    if let Some(host) = host {
        metadata["annotations"] = json!({"rhumb.dev/host": host});
    }
    metadata
}

fn ip_address(api_version: &str, address: IpAddr, host: Option<&str>) -> Value {
    let mut metadata = metadata(&address.to_string(), host);
    // The API server's repair loop deletes those that have its own name here and no Service.
    metadata["labels"]["ipaddress.kubernetes.io/managed-by"] = "rhumb.dev".into();
    let parent = json!({"group": "rhumb.dev", "resource": "reservations", "name": "outside"});
    json!({"apiVersion": api_version, "kind": "IPAddress", "metadata": metadata, "spec": {"parentRef": parent}})
}

fn placeholder(address: IpAddr, host: Option<&str>) -> Value {
    let name = match address {
        IpAddr::V4(address) => address.to_string().replace('.', "-"),
        IpAddr::V6(address) => format!("{:032x}", address.to_bits()),
    };
    let mut metadata = metadata(&format!("reserved-{name}"), host);
    metadata["namespace"] = NAMESPACE.into();
    // kube-proxy then writes no rule for it, so calls go on to the host as before.
    metadata["labels"]["service.kubernetes.io/service-proxy-name"] = "none".into();
    let spec =
        json!({"clusterIP": address, "ports": [{"name": "discard", "port": 9, "protocol": "UDP"}]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
}
