//! What an agent remembers of its pods' calls. Every part is bounded, and forgets what has been idle.
//!
//! | Part | Keyed by | Read by |
//! |---|---|---|
//! | [`recent`] | pod, route and status, for ten minutes | `rhumb stat` |
//! | [`series`] | workload, route and status | Prometheus |
//! | [`edges`] | workload, for eight days | `rhumb edges` |
//!
//! Times are seconds since any fixed moment.

mod edges;
mod recent;
mod series;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use rhumb_destination_core::Snapshot;

pub use self::series::Series;
use self::{edges::Edges, recent::Recent, series::SeriesTable};
use crate::{
    call::Link,
    naming::Named,
    pages::{CallsPage, EdgesPage, Workload},
    resource::CallFilter,
};

/// How long an edge's recent figures cover.
const RECENT_SECONDS: f64 = 60.0;

/// One node's calls.
pub struct Store {
    recent: Recent,
    series: SeriesTable,
    edges: Edges,
}

impl Store {
    /// With nothing seen before `now`.
    pub fn new(now: f64) -> Self {
        Self { recent: Recent::new(now), series: SeriesTable::default(), edges: Edges::default() }
    }

    /// Takes one collection: what is new since the last, and every connection that is open.
    pub fn add(&mut self, now: f64, mut calls: Vec<Named>, workloads: Vec<Workload>) {
        self.edges.add(now, &mut calls, workloads);
        // The kubelet's probes would be most of some pods' calls.
        calls.retain(|named| !named.call.link.is_own_node);
        self.series.add(now, &calls);
        self.recent.add(now, calls);
    }

    /// The selected calls of the last `seconds`.
    pub fn calls(&self, seconds: f64, filter: &CallFilter, snapshot: &Snapshot) -> CallsPage {
        let filter = filter.with_backends(snapshot);
        let (seconds, calls) = self.recent.sum(seconds, |call| {
            filter.selects(&call.link, &call.from_pod, &call.to_pod).then_some(call)
        });
        CallsPage {
            seconds,
            calls: calls.into_iter().map(|(call, counts)| (call.clone(), counts)).collect(),
        }
    }

    /// The selected edges, and every workload. A pod selects the edges of its workload.
    pub fn edges(
        &self,
        now: f64,
        filter: &CallFilter,
        snapshot: &Snapshot,
        accepts_mtls: impl Fn(IpAddr) -> bool,
    ) -> EdgesPage {
        let (recent_seconds, mut recent) =
            self.recent.sum(RECENT_SECONDS, |call| Some(call.link.clone()));
        let (mut edges, mut workloads) = self.edges.list(now, snapshot, accepts_mtls);
        let filter = filter.for_workloads(snapshot);
        let filter = filter.with_backends(snapshot);
        for workload in &mut workloads {
            workload.is_selected = filter.selects_server(&workload.name);
        }
        edges.retain(|edge| filter.selects(&edge.link, "", ""));
        for edge in &mut edges {
            edge.recent = recent.remove(&edge.link).unwrap_or_default();
        }
        EdgesPage { recent_seconds, edges, workloads, is_only_node: snapshot.has_one_node() }
    }

    /// What Prometheus is told.
    pub fn series(&self) -> impl Iterator<Item = (&Link, &str, &Series)> {
        self.series.iter()
    }

    /// The edges and the workloads as of `now`, for a successor to [adopt](Self::adopt).
    pub fn history(&self, now: f64) -> EdgesPage {
        let (edges, workloads) = self.edges.list(now, &Snapshot::default(), |_| false);
        EdgesPage { edges, workloads, ..EdgesPage::default() }
    }

    /// Takes over an earlier agent's [history](Self::history).
    pub fn adopt(&mut self, now: f64, history: EdgesPage) {
        self.edges.adopt(now, history);
    }
}
