//! Pods whose ClusterIPs are replaced inside `connect()`, before any rule of rhumb's sees them.
//!
//! Cilium's socket balancer does that. It knows no alias, so such a pod is steered by its DNS answers alone: a
//! company host gets its external alias, and a Service its Service alias. A bare ClusterIP is the balancer's.

use std::net::IpAddr;

use crate::{
    classify::{Disposition, Reason, Verdict},
    name::Name,
    object::{HandledBy, Protocol, Service},
    snapshot::Snapshot,
    status::EnrolmentStatus,
};

impl Snapshot {
    /// Whether a socket balancer covers the pod. An agent knows that of its own node, and others go by the pod's status.
    pub fn has_socket_balancer(&self, pod: &Name) -> bool {
        let pod = self.pod(pod);
        match &self.own_node {
            Some((node, has_one)) if pod.is_none_or(|pod| pod.node == node.as_str()) => *has_one,
            _ => pod.is_some_and(|pod| pod.enrolment() == Some(EnrolmentStatus::ByName)),
        }
    }

    /// What an agent has last found on its own node.
    pub fn own_node_has_socket_balancer(&self) -> bool {
        matches!(self.own_node, Some((_, true)))
    }

    /// Records what an agent has found on its own node, and says whether that is news.
    pub fn set_socket_balancer(&mut self, node: &str, has_one: bool) -> bool {
        let is_news = self.own_node_has_socket_balancer() != has_one;
        self.own_node = Some((node.into(), has_one));
        is_news
    }

    /// Whether the agent can carry all of a pod's calls to a Service. Only then may its name lead past the balancer.
    pub(crate) fn is_all_proxied(&self, service: &Service, cluster_ip: IpAddr, pod: &Name) -> bool {
        let skipped = self.skipped_ports(pod);
        service.steward == HandledBy::Mesh
            && service.ports.iter().all(|port| {
                let backends = || self.backends(service, cluster_ip, port, None);
                port.protocol == Protocol::Tcp
                    && !skipped.contains(port.number)
                    && !backends().iter().any(|backend| self.is_contested(backend))
            })
    }

    /// What becomes of a flow that would otherwise have this verdict. `dialled` is its address before any translation.
    pub(crate) fn under_socket_balancer(&self, verdict: Verdict, dialled: IpAddr) -> Verdict {
        let is_known = self.service_at(dialled).is_some_and(|s| s.steward != HandledBy::OtherProxy);
        let owner = verdict.service.clone().or(verdict.shadows.clone());
        match (verdict.reason, verdict.path) {
            (Reason::ServiceAlias, Disposition::KubeProxy) => {
                Verdict { path: Disposition::Refused, ..verdict }
            }
            (Reason::ClusterService, _) | (_, Disposition::Sidecar) => verdict,
            _ if is_known && owner.is_some() => Verdict {
                reason: Reason::ClusterIp,
                path: Disposition::KubeProxy,
                service: owner,
                pod: None,
                rule: None,
                shadows: None,
                ..verdict
            },
            _ => verdict,
        }
    }
}
