//! Prometheus metrics. A request only adds to its Service's counters; labels are made when scraped.
//!
//! This module has the control loop's own metrics, and registers the data plane's collectors beside
//! them.

use std::sync::{Arc, atomic::AtomicU64};

use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use rhumb_dataplane::{DnsMetrics, FindingSender, Handover, PodCollector, PodRecords};

/// The agent's own metrics.
#[derive(Clone, Default)]
pub(crate) struct Metrics {
    pub(crate) pods_enrolled: Gauge,
    pub(crate) pods_observed: Gauge,
    pub(crate) pods_failed: Gauge,
    pub(crate) services: Gauge,
    pub(crate) mtls_addresses: Gauge,
    pub(crate) shadowed_services: Gauge,
    pub(crate) config_problems: Gauge,
    pub(crate) snapshot_age: Gauge<f64, AtomicU64>,
    pub(crate) updates: Counter,
    pub(crate) rejected_updates: Counter,
    pub(crate) repairs: Counter,
    pub(crate) dns: DnsMetrics,
    pub(crate) dns_collisions: Counter,
}

impl Metrics {
    pub(crate) fn registry(
        &self,
        records: Arc<PodRecords>,
        findings: &FindingSender,
        handover: &Handover,
    ) -> Registry {
        let mut registry = Registry::with_prefix("rhumb");
        for (name, help, gauge) in [
            ("pods_enrolled", "Pods whose rules are in place", &self.pods_enrolled),
            ("pods_observed", "Pods in observe mode", &self.pods_observed),
            ("pods_failed", "Pods that should be enrolled and are not", &self.pods_failed),
            ("services", "Services in the snapshot", &self.services),
            (
                "mtls_addresses",
                "Pod addresses in the cluster that are called with mTLS",
                &self.mtls_addresses,
            ),
            (
                "shadowed_services",
                "Services whose ClusterIP is under an exclusion",
                &self.shadowed_services,
            ),
            (
                "config_problems",
                "Faults in the configuration that are not yet put right",
                &self.config_problems,
            ),
        ] {
            registry.register(name, help, gauge.clone());
        }
        for (name, help, counter) in [
            ("updates", "Updates applied to the snapshot", &self.updates),
            ("dns_queries", "Lookups captured", &self.dns.queries),
            ("dns_aliased", "Replies that were given an alias", &self.dns.aliased),
            ("dns_failures", "Lookups that the agent answered with SERVFAIL", &self.dns.failures),
            (
                "dns_collisions",
                "Names found to resolve to a ClusterIP that no rule covers",
                &self.dns_collisions,
            ),
            ("rejected_updates", "Bad edits that were ignored", &self.rejected_updates),
            ("rule_repairs", "Tables written again after someone else changed them", &self.repairs),
            (
                "adopted_connections",
                "Connections taken over from an earlier agent",
                &handover.received,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
        let help = "What observe mode would have changed or warned of";
        registry.register("observed", help, findings.seen.clone());
        let age = self.snapshot_age.clone();
        registry.register(
            "snapshot_age_seconds",
            "For how long the snapshot may have been out of date",
            age,
        );
        registry.register_collector(Box::new(PodCollector(records)));
        registry
    }
}
