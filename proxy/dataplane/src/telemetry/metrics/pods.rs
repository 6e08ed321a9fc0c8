//! Each pod's limits and identity. A pod's series go with it, so the node's size bounds them.
//!
//! The collector reads the pods' own counters at each scrape, so traffic does no work for it.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};

use crate::{
    identity::store::{RejectReason, Side},
    pod_records::{PodRecord, PodRecords},
    quota::{Limit, Resource},
};

type Labels = Vec<(&'static str, &'static str)>;

/// Writes each pod's series.
pub struct PodCollector(pub Arc<PodRecords>);

impl fmt::Debug for PodCollector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PodCollector")
    }
}

impl Collector for PodCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let pods = self.0.all();
        // Prometheus gives the label `pod` to the agent's own.
        let workload = |pod: &PodRecord| ("workload", pod.quota.pod.to_string());
        let mut counters = |name, help, series: &dyn Fn(&PodRecord) -> Vec<(Labels, u64)>| {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            // Zeros too, or `increase()` would miss a pod's first burst.
            for pod in &pods {
                for (labels, count) in series(pod) {
                    let labels = labels.into_iter().map(|(name, value)| (name, value.to_owned()));
                    let labels: Vec<_> = [workload(pod)].into_iter().chain(labels).collect();
                    family
                        .encode_family(&labels)?
                        .encode_counter::<NoLabelSet, _, u64>(&count, None)?;
                }
            }
            fmt::Result::Ok(())
        };
        counters("limited", "What a pod was refused for being over a limit", &|pod| {
            Limit::ALL
                .map(|limit| (vec![("limit", limit.name())], pod.quota.refusals(limit)))
                .into()
        })?;
        counters("handshakes", "mTLS handshakes completed", &|pod| {
            let sides = Side::ALL.into_iter().zip(&pod.tls.handshakes);
            let kinds = sides.flat_map(|(side, counts)| {
                let labels = move |resumed| vec![("side", side.name()), ("resumed", resumed)];
                ["false", "true"].map(labels).into_iter().zip(counts)
            });
            kinds.map(|(labels, count)| (labels, count.load(Relaxed))).collect()
        })?;
        counters("refusals", "Connections refused by mTLS or authorization, or audited", &|pod| {
            let reasons = RejectReason::ALL.iter().zip(&pod.tls.refusals);
            reasons
                .map(|((_, name), count)| (vec![("reason", *name)], count.load(Relaxed)))
                .collect()
        })?;
        counters("certificate_failures", "Attempts to get a certificate that failed", &|pod| {
            vec![(Vec::new(), pod.tls.renewal_failures.load(Relaxed))]
        })?;
        let (name, help) = ("certificate_expiry_seconds", "How long a pod's certificate has left");
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for pod in &pods {
            if let Some(held) = &*pod.tls.credentials.load() {
                let left = held.expires.duration_since(SystemTime::now()).unwrap_or_default();
                family.encode_family(&[workload(pod)])?.encode_gauge(&(left.as_secs() as i64))?;
            }
        }
        for (name, help, resource) in [
            (
                "pod_descriptors",
                "The agent's descriptors that a pod's traffic holds",
                Resource::Descriptors,
            ),
            ("pod_buffered_bytes", "The agent's memory that a pod's buffers hold", Resource::Bytes),
        ] {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for pod in &pods {
                family
                    .encode_family(&[workload(pod)])?
                    .encode_gauge(&(pod.quota.held(resource) as i64))?;
            }
        }
        Ok(())
    }
}
