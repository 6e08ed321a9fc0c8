//! Turns the endpoints' running totals into the traffic of one period.
//!
//! The `/top` page holds one [`TrafficMeter`] for each reader, and sends a line for each period.

use std::{cmp::Reverse, collections::HashMap, net::SocketAddr, sync::Arc, time::Instant};

use rhumb_dataplane::{
    ClusterState, Counters, EndpointId, EndpointSnapshot, ServiceTable, Subscriber,
};
use rhumb_destination::Snapshot;

use super::types::{EndpointReading, EndpointTraffic, Reading};

/// The most endpoints in one reading. The hung and the busiest are kept.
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
    pub(crate) fn read(&mut self) -> Reading {
        let period = self.read_at.elapsed();
        self.read_at = Instant::now();
        let (last, snapshot) =
            (std::mem::take(&mut self.last), self.cluster.load().snapshot.clone());
        let mut rows = Vec::new();
        let mut add =
            |service: String,
             is_direct,
             (id, address, reading): (EndpointId, SocketAddr, EndpointSnapshot)| {
                if self
                    .namespace
                    .as_deref()
                    .is_some_and(|only| service.split('/').next() != Some(only))
                {
                    return;
                }
                let (now, then) = (reading.counters, last.get(&id).copied().unwrap_or_default());
                self.last.insert(id, now);
                let traffic = EndpointTraffic {
                    service,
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
                rows.push((
                    address.ip(),
                    is_direct,
                    EndpointReading { traffic, hung: reading.hung },
                ));
            };
        for balancer in self.services.used() {
            for endpoint in balancer.endpoint_set().endpoints() {
                let service = format!("{}:{}", balancer.service, balancer.address.port());
                add(service, false, (endpoint.id, endpoint.backend.address, endpoint.snapshot()));
            }
        }
        for direct in self.services.direct.snapshots() {
            if let Some(workload) = workload_at(&snapshot, direct.1) {
                add(workload, true, direct);
            }
        }
        rows.sort_by_key(|(.., EndpointReading { traffic, hung })| {
            Reverse((hung.is_some(), traffic.calls, traffic.ejected, traffic.in_flight))
        });
        let mut reading = Reading { seconds: period.as_secs_f64(), ..Reading::default() };
        for (address, is_direct, mut row) in rows.into_iter().take(MAX_ENDPOINTS) {
            row.traffic.pod = snapshot.pod_at(address).map(|pod| pod.name.to_string());
            if is_direct { reading.direct.push(row) } else { reading.endpoints.push(row) }
        }
        reading
    }
}

/// Such as `shop/deploy/web:8080`.
fn workload_at(snapshot: &Snapshot, address: SocketAddr) -> Option<String> {
    Some(format!("{}:{}", snapshot.pod_at(address.ip())?.workload(), address.port()))
}
