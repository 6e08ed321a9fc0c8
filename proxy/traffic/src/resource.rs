//! How a user names a workload, a pod, a Service or a host on the command line, and which calls that selects.

use std::{collections::BTreeSet, fmt, str::FromStr, sync::Arc};

use rhumb_destination_core::{Kind, Name, Object, Pod, Snapshot, short_kind};

use crate::{
    call::{Link, Side},
    party::Party,
};

/// `deploy/api`, `shop/deploy/api`, `shop/api-0`, `svc/web`, `ns/shop`, `node/aks-3` or `bar.onprem`.
///
/// Two parts can be read as a kind and a name, or as a namespace and a pod. Either reading selects, so a
/// namespace may be called `deploy`.
#[derive(Clone, Debug, PartialEq)]
pub struct Resource(String);

/// Which calls a command is about. With nothing set, all.
#[derive(Clone, Debug, Default)]
pub struct CallFilter {
    /// Either end is in it.
    pub namespace: Option<String>,
    /// The caller.
    pub from: Option<Resource>,
    /// Who is called.
    pub to: Option<Resource>,
}

/// A [`CallFilter`] that knows the backends of the Services that it names. A server's agent cannot tell which
/// Service a caller dialled, so each call that it saw to a backend counts as one to the Service.
pub(crate) struct BackendFilter<'a> {
    filter: &'a CallFilter,
    /// Workloads, and their ports.
    backends: BTreeSet<(String, u16)>,
}

impl Resource {
    /// The same, but if it is a kind and a name, only in this namespace.
    pub fn within(&self, namespace: Option<&str>) -> Self {
        let is_namespaced = |kind| !matches!(kind, "ns" | "node");
        match (namespace, &self.parts()[..]) {
            (Some(namespace), [kind, _]) if short_kind(kind).is_some_and(is_namespaced) => {
                Self(format!("{namespace}/{self}"))
            }
            _ => self.clone(),
        }
    }

    /// The one pod that it names, if no other reading is likely.
    pub fn only_pod(&self) -> Option<Name> {
        match self.parts()[..] {
            [namespace, name] if short_kind(namespace).is_none() => {
                Some(Name::new(namespace, name))
            }
            [namespace, kind, name] if short_kind(kind) == Some("pod") => {
                Some(Name::new(namespace, name))
            }
            _ => None,
        }
    }

    /// Whether it is this pod, its workload or its namespace.
    pub fn has_pod(&self, pod: &Pod) -> bool {
        self.selects(&pod.workload(), pod.name.as_str(), "")
    }

    /// Its pods. Those that are running come first.
    pub fn pods(&self, snapshot: &Snapshot) -> Vec<Arc<Pod>> {
        let mut own = Vec::from_iter(pods(snapshot).filter(|pod| self.has_pod(pod)));
        own.sort_by_key(|pod| pod.addresses.is_empty() || pod.terminating);
        own
    }

    /// Whether it is this party, this pod of it, or this Service of it.
    pub fn selects(&self, party: &str, pod: &str, service: &str) -> bool {
        let is_named = |wanted_namespace: Option<&str>, kind: &str, wanted: &str| {
            let is = |(namespace, name): (&str, &str)| {
                name == wanted && wanted_namespace.is_none_or(|wanted| wanted == namespace)
            };
            match (short_kind(kind).unwrap_or(kind), Party::of(party)) {
                ("ns", party) => party.namespace() == Some(wanted),
                ("node", party) => party == Party::Node(wanted),
                ("pod", _) if pod.split_once('/').is_some_and(is) => true,
                ("svc", _) if service.split_once('/').is_some_and(is) => true,
                (wanted, Party::Workload { namespace, kind, name }) => {
                    kind == wanted && is((namespace, name))
                }
                _ => false,
            }
        };
        match self.parts()[..] {
            [namespace, kind, name] => is_named(Some(namespace), kind, name),
            [first, name] => is_named(None, first, name) || is_named(Some(first), "pod", name),
            _ => party.eq_ignore_ascii_case(self.0.trim_end_matches('.')),
        }
    }

    fn parts(&self) -> Vec<&str> {
        self.0.split('/').collect()
    }
}

impl FromStr for Resource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let resource = Self(text.into());
        let parts = resource.parts();
        let is_good = (parts.len() <= 3 && parts.iter().all(|part| Name::is_valid_part(part)))
            || text.parse::<std::net::IpAddr>().is_ok();
        is_good.then_some(resource.clone()).ok_or_else(|| {
            format!("{text:?} is not KIND/NAME, NAMESPACE/KIND/NAME, NAMESPACE/POD or a host, such as deploy/api")
        })
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl CallFilter {
    /// The same, with each pod's workload in place of the pod.
    pub(crate) fn for_workloads(&self, snapshot: &Snapshot) -> Self {
        let widen = |resource: &Resource| {
            let pod = pods(snapshot).find(|pod| resource.selects("", pod.name.as_str(), ""));
            pod.map_or_else(|| resource.clone(), |pod| Resource(pod.workload()))
        };
        let [from, to] = [&self.from, &self.to].map(|resource| resource.as_ref().map(widen));
        Self { namespace: self.namespace.clone(), from, to }
    }

    pub(crate) fn with_backends(&self, snapshot: &Snapshot) -> BackendFilter<'_> {
        let is_named =
            |name: &Name| self.to.as_ref().is_some_and(|to| to.selects("", "", name.as_str()));
        let mut backends = BTreeSet::new();
        for service in snapshot.services().filter(|service| is_named(&service.name)) {
            for slice in snapshot.slices_of(&service.name) {
                for pod in
                    slice.endpoints.iter().filter_map(|endpoint| snapshot.pod_at(endpoint.address))
                {
                    backends.extend(slice.ports.iter().map(|port| (pod.workload(), port.number)));
                }
            }
        }
        BackendFilter { filter: self, backends }
    }

    /// Whether it selects the calls of a link between these two pods.
    pub fn selects(&self, link: &Link, from_pod: &str, to_pod: &str) -> bool {
        self.selects_but_for_server(link, from_pod)
            && self.to.as_ref().is_none_or(|to| to.selects(&link.to, to_pod, &link.service))
    }

    fn selects_but_for_server(&self, link: &Link, from_pod: &str) -> bool {
        let is_in = |namespace: &String| {
            [&link.from, &link.to]
                .iter()
                .any(|party| Party::of(party).namespace() == Some(namespace))
        };
        self.namespace.as_ref().is_none_or(is_in)
            && self.from.as_ref().is_none_or(|from| from.selects(&link.from, from_pod, ""))
    }
}

impl BackendFilter<'_> {
    pub(crate) fn selects(&self, link: &Link, from_pod: &str, to_pod: &str) -> bool {
        let is_to_backend = link.side == Side::Server
            && self
                .backends
                .iter()
                .any(|(workload, port)| link.to == *workload && link.port == *port);
        match is_to_backend {
            true => self.filter.selects_but_for_server(link, from_pod),
            false => self.filter.selects(link, from_pod, to_pod),
        }
    }

    /// Whether a workload is among those whose callers are asked about.
    pub(crate) fn selects_server(&self, workload: &str) -> bool {
        let CallFilter { namespace, to, .. } = self.filter;
        namespace.as_deref().is_none_or(|only| Party::of(workload).namespace() == Some(only))
            && (to.as_ref().is_none_or(|to| to.selects(workload, "", ""))
                || self.backends.iter().any(|(backend, _)| backend == workload))
    }
}

fn pods(snapshot: &Snapshot) -> impl Iterator<Item = Arc<Pod>> {
    snapshot.objects_of(Kind::Pod).filter_map(|object| match object {
        Object::Pod(pod) => Some(pod),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_is_selected_by_each_name_that_kubectl_would_take() {
        let selects = |text: &str, namespace| {
            let resource = text.parse::<Resource>().unwrap().within(namespace);
            resource.selects("shop/deploy/api", "shop/api-1", "shop/front")
        };
        for text in [
            "deploy/api",
            "Deployment/api",
            "deployments.apps/api",
            "shop/deploy/api",
            "shop/api-1",
            "pod/api-1",
            "svc/front",
            "ns/shop",
        ] {
            assert!(selects(text, None) && selects(text, Some("shop")), "{text}");
        }
        for text in ["sts/api", "other/deploy/api", "deploy/front", "shop/api", "api", "ns/api"] {
            assert!(!selects(text, None), "{text}");
        }
        assert!(!selects("deploy/api", Some("other")));
    }

    #[test]
    fn a_pod_in_a_namespace_called_deploy_keeps_its_name() {
        let resource: Resource = "deploy/runner-1".parse().unwrap();
        assert!(resource.selects("deploy/sts/runner", "deploy/runner-1", ""));
        assert!(
            ["", "a//b", "a/b/c/d", "a b", "a/b&c=d"]
                .iter()
                .all(|text| text.parse::<Resource>().is_err())
        );
    }
}
