//! Chooses an endpoint for one pod.
//!
//! The other modules here have what the whole node has learnt. This adds what is true of one pod alone: the
//! endpoints that it could not connect to, which a NetworkPolicy may block for just that pod, and the
//! endpoint that it must keep under session affinity.

use std::{net::SocketAddr, sync::Arc};

use dashmap::DashMap;
use foldhash::fast::RandomState;

use super::{
    endpoint,
    endpoint::{Endpoint, EndpointId},
    service::ServiceBalancer,
};
use crate::clock::{Seconds, Time};

/// The most endpoints that one connection or request is tried on.
const MAX_ENDPOINTS_TRIED: usize = 8;
/// How long an endpoint is avoided after one failed connect. It doubles with each further one.
const MIN_AVOIDANCE: Seconds = 1.0;
const MAX_AVOIDANCE: Seconds = 8.0;

/// One pod's own knowledge of endpoints, shared by the workers.
pub(crate) struct EndpointPicker {
    avoided: DashMap<EndpointId, Avoidance, RandomState>,
    /// For each Service port with session affinity, the endpoint that the pod last got.
    sticky: DashMap<SocketAddr, Affinity>,
}

struct Avoidance {
    until: Time,
    period: Seconds,
}

struct Affinity {
    endpoint: Arc<Endpoint>,
    until: Time,
}

impl Avoidance {
    fn is_remembered(&self, now: Time) -> bool {
        now < self.until + MAX_AVOIDANCE
    }
}

impl EndpointPicker {
    pub(crate) fn new() -> Self {
        // The default number of shards grows with the CPUs, and every pod has these maps.
        Self {
            avoided: DashMap::with_hasher_and_shard_amount(RandomState::default(), 2),
            sticky: DashMap::with_shard_amount(2),
        }
    }

    /// The endpoint to use next, other than those `tried`.
    pub(crate) fn pick(
        &self,
        balancer: &ServiceBalancer,
        tried: &[EndpointId],
        now: Time,
    ) -> Option<Arc<Endpoint>> {
        if tried.len() >= MAX_ENDPOINTS_TRIED {
            return None;
        }
        let set = balancer.endpoint_set();
        let choose = || self.choose(set.endpoints(), tried, now);
        let Some(affinity) = set.options.affinity else { return choose() };
        let until = now + affinity.as_secs_f64();
        // The entry is held while choosing, so that two workers cannot give the pod different endpoints.
        let first = || choose().map(|endpoint| Affinity { endpoint, until }).ok_or(());
        let mut kept = self.sticky.entry(balancer.address).or_try_insert_with(first).ok()?;
        if kept.until < now || kept.endpoint.is_retired() || tried.contains(&kept.endpoint.id) {
            kept.endpoint = choose()?;
        }
        kept.until = until;
        Some(kept.endpoint.clone())
    }

    /// The endpoint that the pod has under session affinity, if it has one.
    pub(crate) fn sticky_endpoint(
        &self,
        balancer: &ServiceBalancer,
        now: Time,
    ) -> Option<SocketAddr> {
        let kept = self.sticky.get(&balancer.address)?;
        (now <= kept.until && !kept.endpoint.is_retired()).then_some(kept.endpoint.backend.address)
    }

    /// Keeps the pod with an endpoint that an earlier agent or the kernel has given it.
    pub(crate) fn stick_to(&self, balancer: &ServiceBalancer, address: SocketAddr, now: Time) {
        let set = balancer.endpoint_set();
        if let Some((affinity, endpoint)) = set.options.affinity.zip(set.find(address)) {
            let until = now + affinity.as_secs_f64();
            self.sticky.insert(balancer.address, Affinity { endpoint, until });
        }
    }

    /// Keeps other calls away from an avoided endpoint, while one connect finds out whether it is back.
    pub(crate) fn connect_started(&self, endpoint: &Endpoint, timeout: Seconds, now: Time) {
        if let Some(mut avoidance) = self.avoided.get_mut(&endpoint.id) {
            avoidance.until = now + avoidance.period.max(timeout);
        }
    }

    pub(crate) fn connect_succeeded(&self, endpoint: &Endpoint) {
        self.avoided.remove(&endpoint.id);
    }

    pub(crate) fn connect_failed(&self, endpoint: &Endpoint, now: Time) {
        let last_period = self.avoided.get(&endpoint.id).map(|avoidance| avoidance.period);
        let period = last_period.map_or(MIN_AVOIDANCE, |period| (period * 2.0).min(MAX_AVOIDANCE));
        self.avoided.insert(endpoint.id, Avoidance { until: now + period, period });
    }

    /// Whether the pod's last connect to it failed, not long ago.
    pub(crate) fn has_failed(&self, endpoint: &Endpoint, now: Time) -> bool {
        self.avoided.get(&endpoint.id).is_some_and(|avoidance| avoidance.is_remembered(now))
    }

    /// Forgets what no longer matters.
    pub(crate) fn sweep(&self, now: Time) {
        self.avoided.retain(|_, avoidance| avoidance.is_remembered(now));
        self.sticky.retain(|_, kept| now < kept.until && !kept.endpoint.is_retired());
    }

    /// An avoided endpoint is chosen only if no other is left.
    fn choose(
        &self,
        all: &[Arc<Endpoint>],
        tried: &[EndpointId],
        now: Time,
    ) -> Option<Arc<Endpoint>> {
        let usual = endpoint::choose(all, now)?;
        if tried.is_empty() && !self.avoids(&usual, now) {
            return Some(usual);
        }
        let untried = all.iter().filter(|endpoint| !tried.contains(&endpoint.id)).cloned();
        let (avoided, others): (Vec<_>, Vec<_>) =
            untried.partition(|endpoint| self.avoids(endpoint, now));
        endpoint::choose(&others, now).or_else(|| endpoint::choose(&avoided, now))
    }

    fn avoids(&self, endpoint: &Endpoint, now: Time) -> bool {
        self.avoided.get(&endpoint.id).is_some_and(|avoidance| now < avoidance.until)
    }
}

/// How many more endpoints a call could be tried on, after those `tried`.
pub(crate) fn endpoints_left(balancer: &ServiceBalancer, tried: &[EndpointId]) -> usize {
    let set = balancer.endpoint_set();
    let untried = set.endpoints().iter().filter(|endpoint| !tried.contains(&endpoint.id));
    untried.take(MAX_ENDPOINTS_TRIED.saturating_sub(tried.len())).count()
}
