//! Locality names: `[POD.]SERVICE.NAMESPACE.ZONE.DOMAIN`, answered from the snapshot.
//!
//! They let a pod call the endpoints of one zone. The cluster's DNS knows nothing of them, so the agent
//! answers them itself.

use std::{collections::BTreeSet, net::IpAddr};

use hickory_proto::{
    op::Query,
    rr::{Name as DnsName, RData, Record, RecordType, rdata::SRV},
};
use rhumb_policy::Domain;

use super::resolver::{DnsRewrite, Resolver};
use crate::{
    name::Name,
    object::{Pod, Protocol, Service},
    snapshot::Snapshot,
};

/// The zone that stands for the Service as a whole.
const ANY: &str = "any";
const TTL: u32 = 5;
/// The most Services whose names one certificate has.
const MAX_CERTIFIED_SERVICES: usize = 32;

#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) exists: bool,
    pub(crate) records: Vec<Record>,
    pub(crate) additional: Vec<Record>,
}

/// One address that a name leads to.
pub(crate) struct Host {
    /// The name that leads to it alone.
    name: String,
    /// The address, as the pod should dial it.
    pub(crate) address: IpAddr,
    ports: Vec<(String, Protocol, u16)>,
}

impl Snapshot {
    /// The names that lead to a pod, or will once it is ready.
    pub fn locality_names(&self, pod: &Pod, domain: &Domain) -> Vec<String> {
        let serves = |service: &Service| {
            let mut endpoints = self.slices_of(&service.name).flat_map(|slice| &slice.endpoints);
            match service.selector.is_empty() {
                true => endpoints.any(|endpoint| pod.addresses.contains(&endpoint.address)),
                false => service.selector.iter().all(|(key, v)| pod.labels.get(key) == Some(v)),
            }
        };
        let zone = self.node(&pod.node).map(|node| node.zone.to_ascii_lowercase());
        let zone = zone.as_deref().filter(|zone| !zone.is_empty() && !zone.contains('.'));
        let (namespace, mut names) = (pod.name.namespace(), Vec::new());
        for service in
            self.services_of(namespace).filter(|s| serves(s)).take(MAX_CERTIFIED_SERVICES)
        {
            for zone in [ANY].into_iter().chain(zone) {
                let whole = format!("{}.{namespace}.{zone}.{domain}", service.name.local());
                names.extend([format!("{}.{whole}", pod.name.local()), whole]);
            }
        }
        names.retain(|name| rustls_pki_types::DnsName::try_from(name.as_str()).is_ok());
        names
    }
}

impl Resolver<'_> {
    /// None if the name is not ours to answer. `turn` is any number that varies between queries.
    pub(crate) fn locality(self, name: &str, asked: &Query, turn: u16) -> Option<Answer> {
        let domain = self.config.settings.locality_domain.as_ref()?;
        let Some(prefix) = domain.prefix_of(name) else {
            return self.is_searched_form(name, domain).then(Answer::default);
        };
        let (port, host) = match prefix.splitn(3, '.').collect::<Vec<_>>()[..] {
            [port, protocol, host] if port.starts_with('_') && protocol.starts_with('_') => {
                (Some((&port[1..], &protocol[1..])), host)
            }
            _ => (None, prefix),
        };
        let hosts = self.hosts(host, domain);
        let record = |name: &DnsName, data| Record::from_rdata(name.clone(), TTL, data);
        let mut services = BTreeSet::new();
        for host in &hosts {
            let is_asked = |(name, protocol, _): &&(String, Protocol, u16)| {
                port.is_none_or(|p| p == (name, &protocol.to_string()))
            };
            services.extend(
                host.ports.iter().filter(is_asked).map(|(_, _, number)| (&host.name, *number)),
            );
        }
        // The names on the way down to a Service's exist too, with no records.
        let exists = if port.is_some() {
            !services.is_empty()
        } else {
            !hosts.is_empty() || prefix.matches('.').count() < 2
        };
        let mut answer = Answer { exists, ..Answer::default() };
        let target = |name: &str| DnsName::from_ascii(format!("{name}.")).ok();
        match asked.query_type {
            RecordType::A | RecordType::AAAA if port.is_none() => {
                let addresses: BTreeSet<_> = hosts.iter().map(|host| host.address).collect();
                let of_family = addresses
                    .into_iter()
                    .filter(|a| a.is_ipv4() == (asked.query_type == RecordType::A));
                answer.records.extend(of_family.map(|address| record(&asked.name, address.into())));
                // Most clients take the first, and should not all take the same.
                let count = answer.records.len().max(1);
                answer.records.rotate_left(usize::from(turn) % count);
            }
            RecordType::SRV => {
                let srv = |(name, port): (&String, u16)| {
                    Some(RData::SRV(SRV::new(0, 100, port, target(name)?)))
                };
                answer.records.extend(
                    services.into_iter().filter_map(srv).map(|data| record(&asked.name, data)),
                );
                let glue = hosts
                    .iter()
                    .filter(|_| exists)
                    .filter_map(|host| Some(record(&target(&host.name)?, host.address.into())));
                answer.additional.extend(glue);
            }
            _ => {}
        }
        Some(answer)
    }

    /// Where `[POD.]SERVICE.NAMESPACE.ZONE` leads.
    pub(crate) fn hosts(self, prefix: &str, domain: &Domain) -> Vec<Host> {
        let Self { snapshot, config, .. } = self;
        let labels: Vec<_> = prefix.rsplitn(4, '.').collect();
        let &[zone, namespace, local, ref pod @ ..] = &labels[..] else { return Vec::new() };
        let Some(service) = snapshot.service(&Name::new(namespace, local)) else {
            return Vec::new();
        };
        let whole = format!("{local}.{namespace}.{zone}.{domain}");
        let own_name = format!("{local}.{namespace}.svc.{}", config.settings.cluster_domain);
        let rewritten = |address| {
            if let DnsRewrite::Alias(alias) = self.classify_record(&own_name, address) {
                alias
            } else {
                address
            }
        };
        if zone == ANY && pod.is_empty() && !service.cluster_ips.is_empty() {
            let host = |&address: &IpAddr| Host {
                name: whole.clone(),
                address: rewritten(address),
                ports: service
                    .ports
                    .iter()
                    .map(|port| (port.name.to_string(), port.protocol, port.number))
                    .collect(),
            };
            return service.cluster_ips.iter().map(host).collect();
        }
        let endpoints = snapshot
            .slices_of(&service.name)
            .flat_map(|slice| slice.endpoints.iter().map(move |e| (slice, e)));
        let hosts = endpoints.filter_map(|(slice, endpoint)| {
            let own_zone = snapshot
                .node(&endpoint.place.node)
                .filter(|_| endpoint.place.zone.is_empty())
                .map_or(&endpoint.place.zone, |node| &node.zone);
            // An endpoint that is no pod is named after its address, as the cluster DNS does.
            let label = (snapshot.pod_at(endpoint.address)).map_or_else(
                || endpoint.address.to_string().replace(['.', ':'], "-"),
                |pod| pod.name.local().into(),
            );
            let fits = endpoint.ready
                && (zone == ANY || own_zone.eq_ignore_ascii_case(zone))
                && pod.iter().all(|pod| *pod == label);
            let ports =
                slice.ports.iter().map(|port| (port.name.to_string(), port.protocol, port.number));
            fits.then(|| Host {
                name: format!("{label}.{whole}"),
                address: rewritten(endpoint.address),
                ports: ports.collect(),
            })
        });
        hosts.collect()
    }

    /// Whether this is one of our names with a suffix from the pod's search list, which is tried first.
    fn is_searched_form(self, name: &str, domain: &Domain) -> bool {
        let Some(rest) = self.config.settings.cluster_domain.prefix_of(name) else { return false };
        let in_svc = rest.strip_suffix(".svc");
        let in_namespace = in_svc
            .zip(self.pod)
            .and_then(|(rest, pod)| rest.strip_suffix(pod.namespace())?.strip_suffix('.'));
        let forms = [Some(rest), in_svc, in_namespace].into_iter().flatten();
        forms
            .filter_map(|form| domain.prefix_of(form))
            .any(|prefix| prefix.matches('.').count() >= 2)
    }
}
