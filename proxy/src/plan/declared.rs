//! The Service ports that are declared as plain TCP, and which of them a pod gets before it has called them.
//!
//! A pod's rules must not grow with the cluster. So the kernel path takes most ports only after the pod's first call,
//! which the proxy carries. The likeliest ones are there from the start, since a pool opens its connections all at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

/// A pod gets every declared port of a cluster that has no more than this, and otherwise this many of its namespace's.
const MAX_PRELOADED: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct DeclaredPorts {
    namespaces: BTreeMap<SocketAddr, String>,
    by_namespace: BTreeMap<String, BTreeSet<SocketAddr>>,
}

impl DeclaredPorts {
    pub(crate) fn insert(&mut self, port: SocketAddr, namespace: &str) {
        self.namespaces.insert(port, namespace.into());
        self.by_namespace.entry(namespace.into()).or_default().insert(port);
    }

    /// Removes a ClusterIP's ports.
    pub(crate) fn forget(&mut self, address: IpAddr) {
        for (port, namespace) in self.namespaces.extract_if(ports_of(address), |_, _| true) {
            let Some(ports) = self.by_namespace.get_mut(&namespace) else { continue };
            ports.remove(&port);
            if ports.is_empty() {
                self.by_namespace.remove(&namespace);
            }
        }
    }

    /// Those for a pod of this namespace.
    pub(crate) fn preloaded(&self, namespace: &str) -> Vec<SocketAddr> {
        if self.namespaces.len() <= MAX_PRELOADED {
            return self.namespaces.keys().copied().collect();
        }
        self.by_namespace
            .get(namespace)
            .into_iter()
            .flatten()
            .copied()
            .take(MAX_PRELOADED)
            .collect()
    }

    /// Whether a pod of this namespace may get a port of this ClusterIP.
    pub(crate) fn concerns(&self, namespace: &str, address: IpAddr) -> bool {
        let mut owners = self.namespaces.range(ports_of(address));
        owners.any(|(_, owner)| self.namespaces.len() <= MAX_PRELOADED || owner == namespace)
    }
}

fn ports_of(address: IpAddr) -> RangeInclusive<SocketAddr> {
    SocketAddr::new(address, 0)..=SocketAddr::new(address, u16::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_gets_all_ports_of_a_small_cluster_and_only_its_namespaces_of_a_large_one() {
        let (mut declared, port) =
            (DeclaredPorts::default(), |n: u8| SocketAddr::from(([10, 0, 0, n], 80)));
        declared.insert(port(0), "shop");
        (1..MAX_PRELOADED as u8).for_each(|n| declared.insert(port(n), "bank"));
        assert_eq!(declared.preloaded("shop").len(), MAX_PRELOADED);
        assert!(declared.concerns("shop", port(1).ip()));

        (100..200).for_each(|n| declared.insert(port(n), "bank"));
        assert_eq!(declared.preloaded("shop"), [port(0)]);
        assert_eq!(declared.preloaded("bank").len(), MAX_PRELOADED);
        assert!(!declared.concerns("shop", port(1).ip()));

        declared.forget(port(0).ip());
        assert_eq!(declared.preloaded("shop"), []);
    }
}
