//! The kernel side: network namespaces, nftables and CNI.
//!
//! It knows nothing of Kubernetes or policy, and takes a plain description of the rules wanted: [`BaseRules`],
//! [`LiveRules`], [`KernelPathRules`], [`DnsRules`] and [`InboundRules`] for a pod, and [`NodeRules`] for the node.
//! Each becomes an [`nft::Table`] or an [`nft::Ruleset`], which [`nft::Nftables`] writes into a [`Netns`]. What grows
//! with the cluster is kept once for the node, in [`SharedPorts`]. [`EgressRules`] also give the node tunnels and
//! routes.
//!
//! This crate is internal to the `rhumb` command, and makes no promise of a stable Rust API.

mod bpf;
mod cleanup;
mod closed_connections;
pub mod cni;
mod compat;
mod data_plane;
mod egress;
mod error;
mod features;
mod flow_counter;
mod kernel_path;
mod leader;
mod legacy_iptables;
mod marks;
pub mod netlink;
mod netns;
pub mod nft;
mod own_network;
mod routing;
mod rules;
mod shared_ports;
mod socket_balancer;

pub use cleanup::{Removed, abandoned, cleanup, restore};
pub use closed_connections::{forget_closed, forget_outdated, open_connections};
#[allow(deprecated, reason = "the released names")]
pub use compat::{Flow, Gate, MUTUAL_DSCP, Presence, Unsupported, kube_proxy_uses_iptables};
pub use data_plane::{DataPlane, KubeProxyMode};
pub use egress::{
    EGRESS_TABLE, EgressFlow, EgressMark, EgressPath, EgressRouting, EgressRules, MarkKind,
    PolicyRules, Served, SteeredPods, TUNNEL_PORT, egress_counters, egress_flows,
    failed_translations, forget_flows, tunnel_name,
};
pub use error::Error;
pub use features::MissingFeature;
pub use flow_counter::{CountedFlow, FlowCounter, FlowCounts};
pub use kernel_path::{
    counts::{KernelCounter, KernelCounts},
    flows::{KernelFlow, kernel_flows},
    log::{KernelEvent, KernelLog, Logged},
    rules::{KernelPathRules, Share},
};
pub use leader::{LeaderLock, Successor};
pub use marks::{AGENT_PRIORITY, DELIVERY_MARK, REPLY_MARK, UPSTREAM_MARK};
pub use netlink::{
    conntrack::has_connection,
    conntrack_timeouts::remember_half_closed,
    nflog::{FlowLog, LoggedFlow, open_log, random_log_group},
    route::{route_bound_sockets, route_to_loopback},
    routing::RouteEvents,
    sock_diag::{
        OpenConnection, close_accepted, close_masqueraded, listening_ports, unproxied_connections,
    },
    socket_options::{SocketInspector, SocketOptions},
};
pub use netns::Netns;
pub use own_network::OwnNetwork;
pub use rules::{
    common::Aliases,
    dns::DnsRules,
    early_demux::{hide_source_ports, picks_sockets_too_early},
    inbound::{
        DELIVERY_TABLE, INBOUND_TABLE, InboundRules, MTLS_DSCP, PlaintextFilter, accepting_table,
        can_set_window, delivery_table,
    },
    log::LogRules,
    node::{
        Cloaked, MASQUERADE_TABLE, NODE_TABLE, NodeRules, PodGroup, can_cloak, masquerade_table,
    },
    pod::{BASE_TABLE, BaseRules, LiveRules, refuses_lookups},
    pod_network::{OtherProxies, PodNetwork},
};
pub use shared_ports::{SharedPorts, SharedSet};
pub use socket_balancer::SocketBalancerProbe;
