//! The series by caller, callee and route.

use std::{fmt, sync::Arc};

use prometheus_client::{
    collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};
use rhumb_traffic::{Counts, Link, Response};

use super::collector::Collector;

/// The upper bounds of the latency histogram, in seconds.
const BUCKETS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, f64::INFINITY];

type Labels = Vec<(&'static str, String)>;

/// Collects, and writes the store's series.
pub(crate) struct TrafficMetrics(pub(crate) Arc<Collector>);

impl fmt::Debug for TrafficMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TrafficMetrics")
    }
}

impl collector::Collector for TrafficMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        self.0.read_kernel_path();
        let collected = self.0.collect();
        let with_requests =
            collected.store.series().filter(|(.., series)| !series.responses.is_empty());
        let requests = Vec::from_iter(
            with_requests.map(|(link, route, series)| (labels(link, [("route", route)]), series)),
        );

        let help = "HTTP requests that have ended, by what their clients got";
        let mut family = encoder.encode_descriptor("responses", help, None, MetricType::Counter)?;
        for (labels, series) in &requests {
            for (response, count) in &series.responses {
                let labels = [labels.clone(), response_labels(*response)].concat();
                family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(count, None)?;
            }
        }
        let help = "Time from a request's head to its response's, with any retries";
        let mut family = encoder.encode_descriptor(
            "response_latency_seconds",
            help,
            None,
            MetricType::Histogram,
        )?;
        for (labels, series) in &requests {
            let (latency, mut faster) = (&series.requests.latency, 0);
            let buckets = BUCKETS.map(|bound| {
                let within = latency.within(bound);
                (bound, within - std::mem::replace(&mut faster, within))
            });
            let mut encoder = family.encode_family(labels)?;
            encoder.encode_histogram::<NoLabelSet>(
                latency.total_seconds(),
                latency.count(),
                &buckets,
                None,
            )?;
        }

        let flows = Vec::from_iter(collected.store.series().filter_map(|(link, _, series)| {
            let more = [("transport", link.transport.name()), ("side", link.side.name())];
            Some((labels(link, more), series.connections.as_ref()?))
        }));
        type Read = fn(&Counts) -> u64;
        let counters: [(_, _, Read); 4] = [
            (
                "flows",
                "New TCP connections and UDP flows. The client side leaves out those read as HTTP",
                |counts| counts.connections,
            ),
            (
                "flow_failures",
                "Those that reached no server, or that it ended without a word",
                |counts| counts.failures,
            ),
            (
                "flow_sent_bytes",
                "Bytes from client to server, on those that an agent relays",
                |counts| counts.sent_bytes,
            ),
            ("flow_received_bytes", "Bytes from server to client, on those", |counts| {
                counts.received_bytes
            }),
        ];
        for (name, help, read) in counters {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (labels, counts) in &flows {
                family
                    .encode_family(labels)?
                    .encode_counter::<NoLabelSet, _, u64>(&read(counts), None)?;
            }
        }
        let mut family = encoder.encode_descriptor(
            "flows_open",
            "Those connections that are open",
            None,
            MetricType::Gauge,
        )?;
        flows.iter().try_for_each(|(labels, counts)| {
            family.encode_family(labels)?.encode_gauge(&(counts.open as i64))
        })
    }
}

/// Every name was checked when it was read, so none needs escaping.
fn labels<const N: usize>(link: &Link, more: [(&'static str, &str); N]) -> Labels {
    let own = [
        ("caller", link.from.to_string()),
        ("callee", link.to.to_string()),
        ("service", link.service.to_string()),
        ("target_port", link.port.to_string()),
        ("mtls", link.mtls.to_string()),
    ];
    own.into_iter().chain(more.map(|(name, value)| (name, value.into()))).collect()
}

fn response_labels(response: Response) -> Labels {
    vec![
        ("status", response.status.map(|status| status.to_string()).unwrap_or_default()),
        ("grpc_status", response.grpc_status.map(|status| status.to_string()).unwrap_or_default()),
        ("error", response.error.map_or("", |error| error.name()).into()),
        ("result", if response.is_failure() { "failure" } else { "success" }.into()),
    ]
}
