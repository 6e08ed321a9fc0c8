//! Finds a pod's open connections that go through an exclusion, an alias, an egress gateway or the kernel path.
//!
//! The kernel carries them with no agent, but they end when rhumb's rules are removed.

use std::net::SocketAddr;

use rhumb_capture::{Netns, open_connections};
use rhumb_dataplane::{ClusterState, Workload};

/// Where each was dialled to, and where it leads. A pod that cannot be entered has gone, and has none.
pub(crate) fn translated(
    workload: &Workload,
    ClusterState { snapshot, config, .. }: &ClusterState,
    host_netns: &Netns,
) -> Vec<(SocketAddr, SocketAddr)> {
    let is_alias = |address: &SocketAddr| {
        let mut ranges = config.aliases.iter().flat_map(|range| [range.external, range.service]);
        ranges.any(|range| range.contains(&address.ip()))
    };
    let has_gateway = |to: &SocketAddr| {
        snapshot.egress_choice(&config.settings, Some(&workload.name), to.ip()).is_some()
    };
    let all = workload.netns.run_in(host_netns, open_connections).into_iter().flatten().flatten();
    all.filter(|(dialled, sent)| {
        let is_balanced = dialled != sent && snapshot.service_at(dialled.ip()).is_some();
        (is_alias(dialled) || is_alias(sent) || has_gateway(sent) || is_balanced)
            && !sent.ip().is_loopback()
    })
    .collect()
}
