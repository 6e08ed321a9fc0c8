//! Turns the endpoints' running totals into the traffic of one period.
//!
//! The `/top` page holds one [`TrafficMeter`] for each reader, and sends a line for each period.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Instant};

use rhumb_dataplane::{ClusterState, Counters, EndpointId, ServiceTable, Subscriber};

use super::types::{EndpointTraffic, Traffic};

/// The most endpoints in one reading. The busiest are kept.
const MAX_ENDPOINTS: usize = 2000;

pub(crate) struct TrafficMeter {
    services: Arc<ServiceTable>,
    cluster: Subscriber<ClusterState>,
    /// Only this namespace's Services count.
    namespace: Option<String>,
    /// By the endpoint's id. One that is not here is new, and started from nothing.
    last: HashMap<EndpointId, Counters>,
    read_at: Instant,
}

impl TrafficMeter {
    pub(crate) fn start(
        services: Arc<ServiceTable>,
        cluster: Subscriber<ClusterState>,
        namespace: Option<String>,
    ) -> Self {
        let mut meter =
            Self { services, cluster, namespace, last: HashMap::new(), read_at: Instant::now() };
        meter.read();
        meter
    }

    /// The traffic since the last reading.
    pub(crate) fn read(&mut self) -> Traffic {
        let period = self.read_at.elapsed();
        self.read_at = Instant::now();
        let (last, mut rows) = (std::mem::take(&mut self.last), Vec::new());
        for balancer in self.services.used() {
            if self.namespace.as_ref().is_some_and(|only| only != balancer.service.namespace()) {
                continue;
            }
            for endpoint in balancer.endpoint_set().endpoints() {
                let (reading, address) = (endpoint.snapshot(), endpoint.backend.address);
                let (now, then) =
                    (reading.counters, last.get(&endpoint.id).copied().unwrap_or_default());
                self.last.insert(endpoint.id, now);
                let row = EndpointTraffic {
                    service: format!("{}:{}", balancer.service, balancer.address.port()),
                    address: address.to_string(),
                    pod: None,
                    calls: now.calls - then.calls,
                    failures: now.failures - then.failures,
                    timed: now.timed - then.timed,
                    seconds_waited: now.seconds_waited - then.seconds_waited,
                    in_flight: reading.in_flight,
                    cost: reading.cost.map(f64::from),
                    ejected: reading.is_ejected,
                };
                rows.push((address.ip(), row));
            }
        }
        rows.sort_by_key(|(_, row)| Reverse((row.calls, row.ejected, row.in_flight)));
        let snapshot = &self.cluster.load().snapshot;
        let named = rows.into_iter().take(MAX_ENDPOINTS).map(|(address, row)| EndpointTraffic {
            pod: snapshot.pod_at(address).map(|pod| pod.name.to_string()),
            ..row
        });
        Traffic { seconds: period.as_secs_f64(), endpoints: named.collect() }
    }
}
