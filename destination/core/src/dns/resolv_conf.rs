//! What a pod's own resolver does: which names it tries, and what it makes of a reply.
//!
//! `rhumb explain` uses it to look a name up as the pod would. No traffic passes through it.

use std::net::IpAddr;

use hickory_proto::{
    op::{Edns, Message, MessageType, Query, ResponseCode},
    rr::{Name as DnsName, RData, RecordType},
};
use rhumb_policy::Domain;

use super::message::{OUR_UDP, text};
use crate::{
    object::{HandledBy, Protocol},
    snapshot::Snapshot,
};

/// What a `resolv.conf` says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResolvConf {
    /// In the order that they are asked.
    pub nameservers: Vec<IpAddr>,
    /// The search list.
    pub search: Vec<String>,
    /// A name with fewer dots than this is tried under the search list first.
    pub ndots: usize,
}

/// The answer section of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The name that was asked about, with odd bytes escaped.
    pub name: String,
    /// The targets of its CNAME records, in order.
    pub chain: Vec<String>,
    /// Each address record's owner and address.
    pub addresses: Vec<(String, IpAddr)>,
    /// Whether it was cut short.
    pub is_truncated: bool,
    /// Why the nameserver could not say, if it could not.
    pub fault: Option<String>,
}

impl ResolvConf {
    /// What kubelet gives a pod of `namespace` under the `ClusterFirst` policy.
    ///
    /// `own` is the agent's `resolv.conf`. If kubelet wrote that too, it shows the nameserver that
    /// kubelet hands out, which may be a node-local one, and the node's own search list.
    pub fn cluster_first(own: &str, snapshot: &Snapshot, domain: &Domain, namespace: &str) -> Self {
        let values = |key: &'static str| {
            let lines = own.lines().map(str::split_whitespace);
            lines.filter_map(move |mut words| (words.next()? == key).then_some(words)).flatten()
        };
        let search: Vec<_> = values("search").map(|name| name.trim_end_matches('.')).collect();
        let (nameservers, rest) = match search[..] {
            [first, services, ..] if services.starts_with("svc.") && first.ends_with(services) => (
                values("nameserver").filter_map(|address| address.parse().ok()).collect(),
                search[1..].iter().map(ToString::to_string).collect(),
            ),
            _ => {
                let dns = snapshot.services().filter(|service| {
                    service.steward == HandledBy::Cluster
                        && service.port(53, Protocol::Udp).is_some()
                });
                let addresses = dns.flat_map(|service| service.cluster_ips.iter().copied());
                (addresses.collect(), vec![format!("svc.{domain}"), domain.to_string()])
            }
        };
        let search = [vec![format!("{namespace}.{}", rest[0])], rest].concat();
        Self { nameservers, search, ndots: 5 }
    }

    /// The names that are tried for `name`, in order.
    pub fn candidates(&self, name: &Domain) -> Vec<String> {
        let mut names: Vec<_> = self.search.iter().map(|under| format!("{name}.{under}")).collect();
        let is_qualified = name.as_str().matches('.').count() >= self.ndots;
        names.insert(if is_qualified { 0 } else { names.len() }, name.to_string());
        names
    }

    /// A query for a name's addresses of one family. None if the name is too long.
    pub fn query(name: &str, ipv6: bool) -> Option<Vec<u8>> {
        let mut query = Message::query();
        let kind = if ipv6 { RecordType::AAAA } else { RecordType::A };
        query.add_query(Query::query(DnsName::from_ascii(format!("{name}.")).ok()?, kind));
        query.metadata.recursion_desired = true;
        query.set_edns(Edns::new().set_max_payload(OUR_UDP).clone());
        query.to_vec().ok()
    }
}

impl Answer {
    /// Reads a reply. None if it is not one.
    pub fn read(reply: &[u8]) -> Option<Self> {
        let reply = Message::from_vec(reply).ok()?;
        let (records, code) = (reply.answers.iter(), reply.metadata.response_code);
        let target = |data: &RData| match data {
            RData::CNAME(target) => Some(text(target)),
            _ => None,
        };
        (reply.metadata.message_type == MessageType::Response).then_some(Self {
            name: text(&reply.queries.first()?.name),
            chain: records.clone().filter_map(|record| target(&record.data)).collect(),
            addresses: records.filter_map(|r| Some((text(&r.name), r.data.ip_addr()?))).collect(),
            is_truncated: reply.metadata.truncation,
            fault: (!matches!(code, ResponseCode::NoError | ResponseCode::NXDomain))
                .then(|| code.to_string()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stub(own: &str) -> ResolvConf {
        ResolvConf::cluster_first(
            own,
            &Snapshot::default(),
            &"cluster.local".parse().unwrap(),
            "shop",
        )
    }

    #[test]
    fn a_pod_has_the_agents_nameserver_and_search_list_under_its_own_namespace() {
        let stub = stub(
            "search rhumb-system.svc.k8s.corp svc.k8s.corp k8s.corp corp.example.\n\
             nameserver 169.254.20.10\noptions ndots:5",
        );
        assert_eq!(stub.nameservers, [IpAddr::from([169, 254, 20, 10])]);
        assert_eq!(
            stub.candidates(&"db".parse().unwrap()),
            ["db.shop.svc.k8s.corp", "db.svc.k8s.corp", "db.k8s.corp", "db.corp.example", "db"]
        );
        assert_eq!(stub.candidates(&"a.b.c.d.e.f".parse().unwrap())[0], "a.b.c.d.e.f");
    }

    #[test]
    fn a_resolv_conf_that_kubelet_did_not_write_says_nothing_of_pods() {
        let stub = stub("search corp.example\nnameserver 192.0.2.1");
        assert!(stub.nameservers.is_empty());
        assert_eq!(stub.search, ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local"]);
    }
}
