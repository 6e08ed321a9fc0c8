//! The `/connections` page: the connections that would end if rhumb were uninstalled now.
//!
//! The workers count those that they carry. Conntrack has those that only the kernel's rules carry.

use std::{collections::BTreeMap, sync::Arc};

use rhumb_capture::Netns;
use rhumb_dataplane::{ClusterState, LongLivedKind, Workload};

use super::types::{Carrier, Connections};
use crate::pod::translated::translated;

/// It enters each pod, so it must have a thread of its own.
pub(crate) fn list(
    workloads: &[Arc<Workload>],
    cluster @ ClusterState { snapshot, config, .. }: &ClusterState,
    host_netns: &Netns,
) -> Vec<Connections> {
    let mut all = Vec::new();
    for workload in workloads {
        let mut counts = BTreeMap::new();
        for ((dialled, kind), count) in workload.long_lived.counts() {
            let carrier = if kind == LongLivedKind::Http2 { Carrier::Http2 } else { Carrier::Tcp };
            counts.insert((dialled, carrier, false), count);
        }
        for (dialled, sent) in translated(workload, cluster, host_netns) {
            let is_excluded =
                config.aliases.iter().any(|range| range.external.contains(&sent.ip()));
            *counts.entry((dialled, Carrier::Kernel, is_excluded)).or_default() += 1;
        }
        all.extend(counts.into_iter().map(|((dialled, carrier, is_excluded), count)| {
            let unaliased = config.aliases.iter().find_map(|range| range.cluster_ip(dialled.ip()));
            let cluster_ip = Some(unaliased.unwrap_or(dialled.ip())).filter(|_| !is_excluded);
            let service = cluster_ip.and_then(|address| snapshot.service_at(address));
            Connections {
                pod: workload.name.to_string(),
                target: dialled.to_string(),
                service: service.map(|service| service.name.to_string()),
                carrier,
                count,
            }
        }));
    }
    all
}
