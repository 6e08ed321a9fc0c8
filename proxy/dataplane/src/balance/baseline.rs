//! What is usual for each class of a Service's traffic, across all of its endpoints.
//!
//! A route that is slow everywhere, or a caller whose requests fail everywhere, says nothing about the
//! endpoint that happened to get the call. So [`super::in_flight`] compares each call with this baseline
//! before the endpoint's estimate learns from it. It has no clock, lock or socket.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, Hasher},
};

use foldhash::quality::FixedState;

use super::{endpoint::EndpointId, ewma::LATENCY_FLOOR};

/// How many classes a Service has at most. Further kinds of traffic share them.
const CLASSES: u64 = 64;
/// How many segments of a path tell one route from another.
const PATH_SEGMENTS: usize = 3;
/// How many of a class's latest calls it remembers the outcome of.
const REMEMBERED_OUTCOMES: usize = 64;
/// A typical latency is the mean of about this many calls.
const AVERAGED_LATENCIES: f32 = 32.0;

/// Calls that are alike: the same pod makes them, with the same method, to the same route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TrafficClass(u8);

/// One Service port's recent calls.
#[derive(Default)]
pub(crate) struct Baseline {
    overall: TypicalLatency,
    classes: BTreeMap<TrafficClass, ClassHistory>,
}

#[derive(Default)]
struct ClassHistory {
    latency: TypicalLatency,
    /// Each call's endpoint, and whether the call failed. The oldest is first.
    outcomes: VecDeque<(EndpointId, bool)>,
}

/// A moving geometric mean, which one very slow call does not dominate.
#[derive(Clone, Copy, Default)]
struct TypicalLatency {
    logarithm: f32,
    count: f32,
}

impl TrafficClass {
    /// The class of requests to `target`. Its query is left out, and so is each segment that looks like
    /// an object's id.
    pub(crate) fn of_request(method: &str, target: &str) -> Self {
        let path = target.as_bytes().split(|byte| *byte == b'?').next().unwrap_or_default();
        let is_name =
            |segment: &&[u8]| segment.first().is_some_and(|first| !first.is_ascii_digit());
        let route = path.split(|byte| *byte == b'/').filter(is_name);
        let mut hasher = FixedState::default().build_hasher();
        hasher.write(method.as_bytes());
        route.take(PATH_SEGMENTS).for_each(|segment| hasher.write(segment));
        Self((hasher.finish() % CLASSES) as u8)
    }

    /// Narrows the class to the calls of one pod, which any number of its own names.
    pub(crate) fn called_by(self, pod: u64) -> Self {
        // Multiplying by an odd number keeps pods with neighbouring numbers apart.
        Self((pod.wrapping_mul(37).wrapping_add(self.0.into()) % CLASSES) as u8)
    }
}

impl Baseline {
    /// How many seconds a call of this class usually takes. Zero until one has been timed.
    pub(crate) fn typical_latency(&self, class: TrafficClass) -> f32 {
        let timed = self.classes.get(&class).filter(|history| history.latency.count > 0.0);
        timed.map_or(0.0, |history| history.latency.logarithm.exp() - LATENCY_FLOOR)
    }

    /// Takes a call's latency, and returns it scaled as if the call were of the Service's average class.
    pub(crate) fn observe_latency(&mut self, class: TrafficClass, latency: f32) -> f32 {
        let logarithm = (latency + LATENCY_FLOOR).ln();
        let own = &mut self.classes.entry(class).or_default().latency;
        own.observe(logarithm);
        self.overall.observe(logarithm);
        let scaled = (logarithm - own.logarithm + self.overall.logarithm).exp();
        (scaled - LATENCY_FLOOR).max(0.0)
    }

    /// Takes the outcome of a call.
    pub(crate) fn observe_outcome(&mut self, class: TrafficClass, by: EndpointId, failed: bool) {
        let outcomes = &mut self.classes.entry(class).or_default().outcomes;
        if outcomes.len() == REMEMBERED_OUTCOMES {
            outcomes.pop_front();
        }
        outcomes.push_back((by, failed));
    }

    /// The endpoint that failed the only call of this class so far.
    pub(crate) fn lone_failure(&self, class: TrafficClass) -> Option<EndpointId> {
        let outcomes = &self.classes.get(&class)?.outcomes;
        let (by, failed) = *outcomes.front()?;
        (failed && outcomes.len() == 1).then_some(by)
    }

    /// The share of this class's recent calls that the other endpoints failed. None if they had none.
    pub(crate) fn peer_failure_rate(
        &self,
        class: TrafficClass,
        endpoint: EndpointId,
    ) -> Option<f32> {
        let outcomes = self.classes.get(&class).into_iter().flat_map(|history| &history.outcomes);
        let peers = outcomes.filter(|(by, _)| *by != endpoint);
        let failures = peers.clone().filter(|(_, failed)| *failed).count();
        let count = peers.count();
        (count > 0).then(|| failures as f32 / count as f32)
    }
}

impl TypicalLatency {
    fn observe(&mut self, logarithm: f32) {
        self.count = (self.count + 1.0).min(AVERAGED_LATENCIES);
        self.logarithm += (logarithm - self.logarithm) / self.count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAST: TrafficClass = TrafficClass(1);
    const SLOW: TrafficClass = TrafficClass(2);

    #[test]
    fn a_class_is_a_route_and_not_an_object_or_a_query() {
        let class = |target| TrafficClass::of_request("GET", target);
        assert_eq!(class("/users/17/cart?page=2"), class("/users/4096/cart"));
        assert_ne!(class("/api/v1/orders"), class("/api/v1/report"));
        assert_ne!(class("/").called_by(4_026_532_001), class("/").called_by(4_026_532_002));
    }

    #[test]
    fn with_one_class_a_latency_is_taken_as_it_is() {
        let mut baseline = Baseline::default();
        for latency in [0.002, 0.05, 0.001, 3.0] {
            assert!((baseline.observe_latency(FAST, latency) / latency - 1.0).abs() < 0.01);
        }
    }

    #[test]
    fn a_route_that_is_slow_everywhere_makes_no_endpoint_look_slow() {
        let mut baseline = Baseline::default();
        for _ in 0..10 {
            (0..20).for_each(|_| _ = baseline.observe_latency(FAST, 0.002));
            assert!(baseline.observe_latency(SLOW, 5.0) < 0.005);
        }
        assert!(baseline.observe_latency(SLOW, 100.0) > 0.03, "slow even for that route");
    }

    #[test]
    fn an_endpoint_is_compared_with_the_others_on_the_same_class() {
        let mut baseline = Baseline::default();
        for endpoint in (0..5).cycle().take(200) {
            baseline.observe_outcome(SLOW, endpoint, true);
            baseline.observe_outcome(FAST, endpoint, endpoint == 0);
        }
        assert_eq!(baseline.peer_failure_rate(SLOW, 0), Some(1.0));
        assert_eq!(baseline.peer_failure_rate(FAST, 0), Some(0.0));
    }
}
