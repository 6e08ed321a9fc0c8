//! Turns the endpoints' running totals into the traffic of one period.
//!
//! The `/top` page holds one [`TrafficMeter`] for each reader, and sends a line for each period.

use std::{cmp::Reverse, collections::HashMap, net::SocketAddr, sync::Arc, time::Instant};

use rhumb_dataplane::{
    ClusterState, Counters, EndpointId, EndpointSnapshot, ServiceTable, Subscriber,
};
use rhumb_destination::{Name, Snapshot};

use super::types::{EndpointReading, EndpointTraffic, Reading};
use crate::traffic::collector::Collector;

/// The most endpoints in one reading. The hung and the busiest are kept.
const MAX_ENDPOINTS: usize = 2000;

pub(crate) struct TrafficMeter {
    services: Arc<ServiceTable>,
    traffic: Arc<Collector>,
    cluster: Subscriber<ClusterState>,
    /// Only this namespace's Services count.
    namespace: Option<String>,
    /// By the endpoint's id. One that is not here is new, and started from nothing.
    last: HashMap<EndpointId, Counters>,
    read_at: Instant,
}

struct CalledEndpoint {
    id: EndpointId,
    address: SocketAddr,
    /// Its Service and port. If it was called by its own address, its workload and port.
    group: String,
    is_direct: bool,
    now: EndpointSnapshot,
}

impl TrafficMeter {
    pub(crate) fn start(
        services: Arc<ServiceTable>,
        traffic: Arc<Collector>,
        cluster: Subscriber<ClusterState>,
        namespace: Option<String>,
    ) -> Self {
        let mut meter = Self {
            services,
            traffic,
            cluster,
            namespace,
            last: HashMap::new(),
            read_at: Instant::now(),
        };
        meter.read();
        meter
    }

    /// The traffic since the last reading.
    pub(crate) fn read(&mut self) -> Reading {
        self.traffic.read_kernel_path();
        let period = self.read_at.elapsed();
        self.read_at = Instant::now();
        let (last, snapshot) =
            (std::mem::take(&mut self.last), self.cluster.load().snapshot.clone());
        let mut rows = Vec::new();
        for endpoint in self.endpoints(&snapshot) {
            let CalledEndpoint { id, address, group, is_direct, now } = endpoint;
            let then = last.get(&id).copied().unwrap_or_default();
            self.last.insert(id, now.counters);
            let traffic = EndpointTraffic {
                service: group,
                address: address.to_string(),
                pod: None,
                calls: now.counters.calls - then.calls,
                failures: now.counters.failures - then.failures,
                timed: now.counters.timed - then.timed,
                seconds_waited: now.counters.seconds_waited - then.seconds_waited,
                in_flight: now.in_flight,
                cost: now.cost.map(f64::from),
                ejected: now.is_ejected,
            };
            rows.push((address.ip(), is_direct, EndpointReading { traffic, hung: now.hung }));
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

    fn endpoints(&self, snapshot: &Snapshot) -> Vec<CalledEndpoint> {
        let is_wanted =
            |name: &Name| self.namespace.as_deref().is_none_or(|only| name.namespace() == only);
        let mut all = Vec::new();
        for balancer in
            self.services.used().into_iter().filter(|balancer| is_wanted(&balancer.service))
        {
            for endpoint in balancer.endpoint_set().endpoints() {
                all.push(CalledEndpoint {
                    id: endpoint.id,
                    address: endpoint.backend.address,
                    group: format!("{}:{}", balancer.service, balancer.address.port()),
                    is_direct: false,
                    now: endpoint.snapshot(),
                });
            }
        }
        for (id, address, now) in self.services.direct.snapshots() {
            if let Some(pod) = snapshot.pod_at(address.ip()).filter(|pod| is_wanted(&pod.name)) {
                let group = format!("{}:{}", pod.workload(), address.port());
                all.push(CalledEndpoint { id, address, group, is_direct: true, now });
            }
        }
        all
    }
}
