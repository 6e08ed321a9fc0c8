//! What the agent finds out about its node: the kernel's features, what carries Services, and how pods' packets travel.
//!
//! The node's and the pods' rules are fitted to this, and the agent's status names whatever cannot work.

use std::{
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use rhumb_capture::{
    DataPlane, Error, KubeProxyMode, MissingFeature, Netns, SocketBalancerProbe, can_cloak,
    can_set_window, nft::Nftables,
};

use super::{host_routing, host_routing::HostRoutingProbe, pods::PodSet};
use crate::egress::Egress;

/// How many Service ports are tried. A socket balancer may not have heard of a new one yet.
const PROBED_PORTS: usize = 3;

const STUCK_BEHIND_IPVS: &str = "kube-proxy is in IPVS mode, and this kernel lets no rule rewrite a packet in a \
    user namespace, so calls to company hosts in the Service range are refused";

pub(crate) struct Platform {
    /// The addresses of the node's interfaces.
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) data_plane: DataPlane,
    /// Whether the kernel lets a rule rewrite a packet. In a user namespace, recent ones do not.
    pub(crate) can_rewrite: bool,
    missing: Vec<MissingFeature>,
    socket_balancer: Option<SocketBalancerProbe>,
    host_routing: HostRoutingProbe,
}

impl Platform {
    /// `nftables` are the node's.
    pub(super) fn probe(nftables: &Nftables, host_netns: &Netns) -> Result<Self, Error> {
        let socket_balancer = SocketBalancerProbe::new().inspect_err(|error| {
            tracing::warn!(%error, "cannot make a network namespace, so a socket balancer would go unnoticed");
        });
        Ok(Self {
            addresses: host_netns.addresses(host_netns)?,
            data_plane: DataPlane::detect(nftables),
            can_rewrite: can_cloak(nftables) && can_set_window(nftables),
            missing: MissingFeature::probe(nftables),
            socket_balancer: socket_balancer.ok(),
            host_routing: HostRoutingProbe::default(),
        })
    }

    /// Looks at the addresses and the data plane again, and says whether either has changed.
    pub(super) fn refresh(&mut self, nftables: &Nftables, host_netns: &Netns) -> bool {
        let addresses = host_netns.addresses(host_netns).unwrap_or_else(|_| self.addresses.clone());
        let data_plane = DataPlane::detect(nftables);
        let has_changed = (&addresses, data_plane) != (&self.addresses, self.data_plane);
        (self.addresses, self.data_plane) = (addresses, data_plane);
        has_changed
    }

    /// Whether pods' ClusterIPs are replaced inside `connect()`. None if the first few of these Service ports do not tell.
    pub(crate) fn has_socket_balancer(
        &self,
        ports: impl Iterator<Item = SocketAddr>,
        host_netns: &Netns,
    ) -> Option<bool> {
        let probe = self.socket_balancer.as_ref()?;
        ports.take(PROBED_PORTS).filter_map(|port| probe.is_replaced(port, host_netns)).max()
    }

    /// Under Cilium, finds out whether pods' packets reach the node's rules. Says whether the finding has changed.
    pub(super) fn refresh_host_routing(
        &mut self,
        pods: &PodSet,
        egress: &Egress,
        service_aliases: &[IpAddr],
        host_netns: &Netns,
    ) -> bool {
        let enrolled = pods.current.values().filter(|_| self.data_plane.has_cilium);
        let needy: Vec<_> = enrolled
            .filter(|pod| pod.plan.has_overlap_rule || egress.selects(pod.name()))
            .collect();
        let before = self.host_routing.skips_netfilter();
        let node = (host_netns, &self.addresses[..]);
        self.host_routing.check(&needy, service_aliases, node, Instant::now());
        before != self.host_routing.skips_netfilter()
    }

    pub(crate) fn can_enrol(&self) -> bool {
        !self.missing.iter().any(|feature| feature.is_required())
    }

    /// Why no pod can ever be enrolled here, if none can.
    pub(crate) fn why_cannot_enrol(&self) -> Option<String> {
        let required = self.missing.iter().filter(|feature| feature.is_required());
        let names: Vec<_> = required.map(ToString::to_string).collect();
        (!names.is_empty()).then(|| {
            format!("no pod can be enrolled on this node, which lacks {}", names.join(" and "))
        })
    }

    /// Why the overlap fix cannot work here, if it cannot.
    pub(crate) fn unsupported(&self) -> Option<&'static str> {
        (self.host_routing.skips_netfilter().then_some(host_routing::UNSUPPORTED))
            .or(self.is_stuck_behind_ipvs().then_some(STUCK_BEHIND_IPVS))
    }

    /// Why EgressPolicies cannot work here, if they cannot.
    pub(crate) fn why_no_egress(&self) -> Option<&'static str> {
        self.host_routing.skips_netfilter().then_some(host_routing::UNSUPPORTED)
    }

    pub(super) fn is_stuck_behind_ipvs(&self) -> bool {
        self.data_plane.kube_proxy == Some(KubeProxyMode::Ipvs) && !self.can_rewrite
    }

    /// All that does not work here.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let optional = self.missing.iter().filter(|feature| !feature.is_required());
        (self.why_cannot_enrol().into_iter())
            .chain(optional.map(|feature| format!("this node's kernel lacks {feature}")))
            .chain(self.unsupported().map(String::from))
    }
}
