//! Failure-aware peak EWMA with two random choices. No clock, lock or socket: time is a parameter.
//!
//! The cheaper of two endpoints wins with odds that grow steeply with the difference, rather than
//! always. So equal endpoints share evenly however their estimates jitter, and a bad one gets only
//! the few requests that tell when it has recovered.

use crate::clock::Time;

/// Seconds that are added to each latency, so that differences well under it count for little.
pub(crate) const LATENCY_FLOOR: f32 = 0.001;
/// The odds between two endpoints grow as the ratio of their latencies to this power.
const LATENCY_POWER: f32 = 3.0;
/// The odds also grow as the ratio of their (calls in flight + 1) to this power.
const LOAD_POWER: f32 = 2.0;
/// The odds against an endpoint that always fails are e to this power, which is ten million.
const FAILURE_WEIGHT: f32 = 16.0;
/// The same, for one that only the cap has saved from ejection. These odds give way to load.
const SPARED_FAILURE_WEIGHT: f32 = 7.0;
/// A run of failures counts once its peers would have had such a run with a chance of e to minus this.
const SIGNIFICANT_SURPRISE: f32 = 5.0;
/// A healthy endpoint fails up to this share of its calls, so one failure alone is no news.
const BACKGROUND_FAILURE_RATE: f32 = 0.01;
/// A failure never counts if the peers fail this share of like calls.
const GENERAL_FAILURE_RATE: f32 = 0.9;
/// How much load an open connection is while nobody waits on it, against one call in flight.
const IDLE_LOAD: f32 = 0.125;
/// A latency that was seen once may be a hiccup, so it fades over this many times its own length.
const HICCUP_MEMORY: f32 = 8.0;
/// Each further sample that agrees with a latency makes it fade this many times more slowly.
const TRUST_GAIN: f32 = 16.0;
/// No latency fades over fewer seconds than this.
const MIN_LATENCY_MEMORY: f32 = 0.05;
/// No latency fades over more seconds than this.
const MAX_LATENCY_MEMORY: f32 = 10.0;
/// Failures fade over this many seconds.
const FAILURE_MEMORY: f32 = 8.0;
/// The least weight of a new sample, however soon it follows the last.
const MIN_SAMPLE_WEIGHT: f32 = 0.2;
/// From this failure rate, an endpoint that wins a draw must also win against further ones.
const FAILING_RATE: f32 = 0.1;
/// This many failures in a row eject an endpoint.
const FAILURES_TO_EJECT: u8 = 3;
/// How many seconds an ejection lasts. Then one call probes the endpoint.
const FIRST_EJECTION: Time = 4.0;
/// How many seconds an ejection lasts after a failed probe.
const REPEAT_EJECTION: Time = 8.0;
/// The log cost of being ejected. It is finite, so that if all are ejected all are tried.
const EJECTED_COST: f32 = 64.0;
/// A new endpoint gets this much of its share at first.
const WARM_UP_SHARE: f32 = 0.1;
/// A new endpoint gets all of its share after this many seconds.
const WARM_UP_TIME: Time = 5.0;
/// The most endpoints that the first draw is compared with.
const MAX_RIVALS: usize = 8;

/// What has been learnt about an endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeakEwma {
    /// Seconds, with the floor. Zero if unknown.
    latency: f32,
    /// How many samples in a row have agreed with `latency`.
    trust: u8,
    /// How many calls in a row have failed.
    streak: u8,
    /// How unlikely its present run of failures would be among its peers, as a negative logarithm.
    surprise: f32,
    /// Whether it is not to be ejected, because too many of its peers are.
    pub(crate) is_spared: bool,
    /// When it will have warmed up.
    warm_at: Time,
    /// Whether a call to it has ended, even if nothing was learnt from that.
    pub(crate) is_tried: bool,
    /// From 0 to 1.
    failure_rate: f32,
    last_latency_at: Time,
    /// Zero until the first outcome.
    last_outcome_at: Time,
    /// Calls in flight.
    pub(crate) pending: u32,
    /// Open connections on which nobody waits for it.
    pub(crate) idle: u32,
}

impl PeakEwma {
    /// For an endpoint that joins others, and may have cold caches.
    pub(crate) fn joining(now: Time) -> Self {
        Self { warm_at: now + WARM_UP_TIME, ..Self::default() }
    }

    /// Takes a latency in seconds. A higher one counts at once, a lower one gradually.
    pub fn observe_latency(&mut self, now: Time, latency: f32) {
        let sample = latency + LATENCY_FLOOR;
        let kept = self.confidence(now).min(1.0 - MIN_SAMPLE_WEIGHT);
        let agrees = (0.5..2.0).contains(&(self.latency / sample));
        self.latency = sample.max(self.latency * kept + sample * (1.0 - kept));
        self.trust = if agrees { (self.trust + 1).min(2) } else { 0 };
        self.last_latency_at = now;
    }

    /// Takes the wait of a call that was given up, which is only a lower bound on its latency.
    pub(crate) fn observe_lower_bound(&mut self, now: Time, waited: f32) {
        if waited + LATENCY_FLOOR > self.latency {
            self.observe_latency(now, waited);
        }
    }

    /// Takes a failed call, of a class that the other endpoints fail at `peer_rate`. Returns whether
    /// this one is to blame, which is when they would seldom have failed as often.
    pub(crate) fn observe_failure(&mut self, now: Time, peer_rate: f32) -> bool {
        let has_good_record = self.last_outcome_at != 0.0 && self.failure_rate == 0.0;
        let peer_rate =
            if has_good_record { peer_rate.max(BACKGROUND_FAILURE_RATE) } else { peer_rate };
        let is_general = peer_rate >= GENERAL_FAILURE_RATE;
        self.surprise = if is_general { 0.0 } else { self.surprise - peer_rate.ln() };
        let is_to_blame = self.surprise >= SIGNIFICANT_SURPRISE;
        if is_to_blame {
            self.observe_outcome(now, true);
        }
        self.is_tried = true;
        is_to_blame
    }

    /// Takes the outcome of a call.
    pub fn observe_outcome(&mut self, now: Time, failed: bool) {
        let first = self.last_outcome_at == 0.0;
        // A success leaves a rate of zero as it is, whatever its weight.
        let kept = if first || (!failed && self.failure_rate == 0.0) {
            0.0
        } else {
            fade(now - self.last_outcome_at, 1.0).min(1.0 - MIN_SAMPLE_WEIGHT)
        };
        let rate = self.failures(now) * kept + if failed { 1.0 - kept } else { 0.0 };
        self.failure_rate = if rate < 1e-3 { 0.0 } else { rate };
        self.last_outcome_at = now.max(Time::MIN_POSITIVE);
        if failed {
            self.streak = self.streak.saturating_add(1);
        } else {
            (self.streak, self.surprise, self.is_spared) = (0, 0.0, false);
        }
    }

    pub(crate) fn is_ejected(&self, now: Time) -> bool {
        let period = if self.streak > FAILURES_TO_EJECT { REPEAT_EJECTION } else { FIRST_EJECTION };
        self.streak >= FAILURES_TO_EJECT && !self.is_spared && now < self.last_outcome_at + period
    }

    fn is_failing(&self, now: Time) -> bool {
        self.failures(now) >= FAILING_RATE
    }

    /// Whether it is warming up or failing, and so is due less than its share.
    pub(crate) fn is_unsettled(&self, now: Time) -> bool {
        now < self.warm_at || self.is_failing(now)
    }

    /// Whether a call is waiting for it, and it has answered none since `time`.
    pub(crate) fn is_stalled_since(&self, time: Time) -> bool {
        self.pending > 0 && self.last_latency_at <= time
    }

    /// The latency at which an idle, healthy endpoint would have the same odds, while the estimate
    /// is fresh. It is only for show.
    pub(crate) fn cost(&self, now: Time) -> Option<f32> {
        let burden = (self.load_cost() + self.failure_cost(now)) / LATENCY_POWER;
        (self.latency > 0.0).then(|| self.latency * burden.exp())
    }

    fn load_cost(&self) -> f32 {
        LOAD_POWER * (self.pending as f32 + IDLE_LOAD * self.idle as f32 + 1.0).ln()
    }

    fn failure_cost(&self, now: Time) -> f32 {
        let weight = if self.is_spared { SPARED_FAILURE_WEIGHT } else { FAILURE_WEIGHT };
        weight * self.failures(now)
    }

    fn confidence(&self, now: Time) -> f32 {
        let memory = (self.latency * HICCUP_MEMORY).max(MIN_LATENCY_MEMORY)
            * TRUST_GAIN.powi(self.trust.into());
        fade(now - self.last_latency_at, memory.min(MAX_LATENCY_MEMORY))
    }

    fn failures(&self, now: Time) -> f32 {
        if self.failure_rate == 0.0 {
            0.0
        } else {
            self.failure_rate * fade(now - self.last_outcome_at, FAILURE_MEMORY)
        }
    }

    /// The logarithm of the odds against this endpoint when it meets `rival`.
    fn log_cost(&self, rival: &Self, now: Time) -> f32 {
        // Being faster than an endpoint earns nothing while failing, since failures are fast.
        let slower = rival.latency > 0.0 && self.latency > rival.latency && !rival.is_failing(now);
        let slowness = match slower {
            true => LATENCY_POWER * (self.latency / rival.latency).ln() * self.confidence(now),
            false => 0.0,
        };
        let ejected = if self.is_ejected(now) { EJECTED_COST } else { 0.0 };
        self.load_cost() + slowness + ejected + self.failure_cost(now)
    }

    /// Whether one call should go to it whatever the odds: it is untried, or its ejection is over.
    fn wants_probe(&self, now: Time) -> bool {
        let is_untried = !self.is_tried && self.last_outcome_at == 0.0 && self.latency == 0.0;
        // A probe that ends with no verdict still gives a time.
        let is_due = self.streak >= FAILURES_TO_EJECT
            && !self.is_ejected(now)
            && now >= self.last_latency_at + FIRST_EJECTION;
        self.pending + self.idle == 0 && (is_untried || is_due)
    }

    fn wins_against(&self, rival: &Self, now: Time, random: f32) -> bool {
        if self.wants_probe(now) != rival.wants_probe(now) {
            return self.wants_probe(now);
        }
        random < self.chance_against(rival, now)
    }

    fn chance_against(&self, rival: &Self, now: Time) -> f32 {
        let chance = 1.0 / (1.0 + (self.log_cost(rival, now) - rival.log_cost(self, now)).exp());
        // The colder of two gives up some of its wins, unless the other is failing.
        match self.warmth(now) / rival.warmth(now) {
            ratio if ratio < 1.0 && !rival.is_failing(now) => chance * ratio,
            ratio if ratio > 1.0 && !self.is_failing(now) => 1.0 - (1.0 - chance) / ratio,
            _ => chance,
        }
    }

    fn warmth(&self, now: Time) -> f32 {
        1.0 - (((self.warm_at - now) / WARM_UP_TIME) as f32).clamp(0.0, 1.0) * (1.0 - WARM_UP_SHARE)
    }
}

/// Picks one of `count` endpoints, of which there must be at least one.
pub fn choose(
    count: usize,
    estimate: impl Fn(usize) -> PeakEwma,
    now: Time,
    rng: &mut fastrand::Rng,
) -> usize {
    if count == 1 {
        return 0;
    }
    let first = rng.usize(..count);
    let skip = rng.usize(..count - 1);
    let mut best = (first, estimate(first));
    for round in 0..(count - 1).min(MAX_RIVALS) {
        let index = (first + 1 + (skip + round) % (count - 1)) % count;
        let rival = estimate(index);
        if !best.1.wins_against(&rival, now, rng.f32()) {
            best = (index, rival);
        }
        if !best.1.is_failing(now) {
            break;
        }
    }
    best.0
}

/// About how often [`choose`] picks each endpoint, as shares that add up to 1.
///
/// It leaves probes out. A share holds for many calls, and a probe is meant to be one.
pub(crate) fn shares(estimates: &[PeakEwma], now: Time) -> Vec<f32> {
    let is_failing = |estimate: &PeakEwma| estimate.is_failing(now);
    let has_healthy = !estimates.iter().all(is_failing);
    let count = estimates.len();
    let mut wins = vec![0.0; count];
    for (first, estimate) in estimates.iter().enumerate() {
        for second in (first + 1..first + count).take(MAX_RIVALS).map(|index| index % count) {
            // The winner of two that are failing would have to beat further ones.
            if has_healthy && is_failing(estimate) && is_failing(&estimates[second]) {
                continue;
            }
            let chance = estimate.chance_against(&estimates[second], now);
            wins[first] += chance;
            wins[second] += 1.0 - chance;
        }
    }
    let total: f32 = wins.iter().sum();
    wins.iter().map(|won| if total > 0.0 { won / total } else { 1.0 }).collect()
}

fn fade(age: Time, memory: f32) -> f32 {
    (-(age.max(0.0) as f32) / memory).exp()
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// Requests at a fixed rate on fake time. `backend` gives a latency and whether it fails.
    /// Returns when each was sent, and where.
    fn simulate(
        rate: f64,
        seconds: f64,
        count: impl Fn(Time) -> usize,
        backend: impl Fn(usize, Time) -> (f32, bool),
    ) -> Vec<(Time, usize)> {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut estimates = [PeakEwma::default(); 5];
        let mut in_flight: Vec<(Time, usize, f32, bool)> = Vec::new();
        let send = |n| {
            let now = f64::from(n) / rate;
            in_flight.sort_by(|a, b| a.0.total_cmp(&b.0));
            for (end, i, latency, failed) in in_flight.extract_if(.., |call| call.0 <= now) {
                estimates[i].pending -= 1;
                estimates[i].observe_latency(end, latency);
                estimates[i].observe_outcome(end, failed);
            }
            if count(now) > count(now - 1.0 / rate) {
                estimates[count(now) - 1] = PeakEwma::joining(now);
            }
            let i = choose(count(now), |i| estimates[i], now, &mut rng);
            let (latency, failed) = backend(i, now);
            // Jitter, and now and then a scheduler's hiccup.
            let latency =
                latency * (0.8 + 0.4 * rng.f32()) + if rng.u32(..500) == 0 { 0.01 } else { 0.0 };
            estimates[i].pending += 1;
            in_flight.push((now + f64::from(latency), i, latency, failed));
            (now, i)
        };
        (0..(rate * seconds) as u32).map(send).collect()
    }

    fn percent(log: &[(Time, usize)], backend: usize, during: Range<Time>) -> f64 {
        let sent: Vec<_> = log.iter().filter(|(at, _)| during.contains(at)).collect();
        100.0 * sent.iter().filter(|(_, i)| *i == backend).count() as f64 / sent.len() as f64
    }

    #[test]
    fn a_slow_or_failing_backend_gets_under_one_percent_at_any_rate() {
        for (rate, seconds) in [(50.0, 60.0), (1000.0, 10.0), (10_000.0, 3.0)] {
            for base in [0.0003, 0.005] {
                for bad in [(base + 0.05, false), (0.0001, true)] {
                    let log = simulate(
                        rate,
                        seconds,
                        |_| 5,
                        |i, _| if i == 2 { bad } else { (base, false) },
                    );
                    let share = percent(&log, 2, 0.0..seconds);
                    assert!(share < 1.0, "{bad:?} among {base} s at {rate}/s got {share}%");
                }
            }
        }
    }

    #[test]
    fn a_backend_that_fails_fast_is_dropped_and_returns_on_recovery() {
        let log = simulate(
            200.0,
            30.0,
            |_| 5,
            |i, now| match i == 0 && (5.0..15.0).contains(&now) {
                true => (0.0001, true),
                false => (0.1, false),
            },
        );
        assert!(percent(&log, 0, 7.0..15.0) < 1.0);
        assert!(percent(&log, 0, 25.0..30.0) > 15.0);
    }

    #[test]
    fn a_backend_that_keeps_failing_gets_one_probe_a_period_at_any_rate() {
        for rate in [2.0, 50.0, 2000.0] {
            let log = simulate(rate, 110.0, |_| 2, |i, _| (0.001, i == 0));
            let probes = log.iter().filter(|(at, i)| *i == 0 && *at >= 60.0).map(|(at, _)| at);
            let probes: Vec<_> = probes.collect();
            assert!(probes.len() >= 5, "{rate}: {probes:?}");
            assert!(
                probes.windows(2).all(|pair| (8.0..9.1).contains(&(pair[1] - pair[0]))),
                "{probes:?}"
            );
        }
    }

    #[test]
    fn a_slow_backend_returns_on_recovery() {
        let log = simulate(
            200.0,
            30.0,
            |_| 5,
            |i, now| (if i == 0 && now < 15.0 { 0.05 } else { 0.0003 }, false),
        );
        assert!(percent(&log, 0, 25.0..30.0) > 15.0);
    }

    #[test]
    fn a_failure_counts_only_when_the_peers_would_seldom_have_had_as_many() {
        let failures_until_blamed = |peer_rate| {
            let mut estimate = PeakEwma::default();
            (1..100).find(|_| estimate.observe_failure(1.0, peer_rate))
        };
        assert_eq!(
            [0.0, 0.05, 0.5, 1.0].map(failures_until_blamed),
            [Some(1), Some(2), Some(8), None]
        );

        let mut healthy = PeakEwma::default();
        healthy.observe_outcome(1.0, false);
        assert_eq!([(); 2].map(|()| healthy.observe_failure(2.0, 0.0)), [false, true]);
    }

    #[test]
    fn one_healthy_backend_is_found_among_failing_ones() {
        let log = simulate(1000.0, 5.0, |_| 5, |i, _| (0.001, i != 3));
        assert!(percent(&log, 3, 0.0..5.0) > 98.0);
    }

    #[test]
    fn equal_backends_share_evenly_even_if_all_fail() {
        for failed in [false, true] {
            let log = simulate(3000.0, 1.0, |_| 3, |_, _| (0.0003, failed));
            for i in 0..3 {
                let share = percent(&log, i, 0.0..1.0);
                assert!((25.0..42.0).contains(&share), "{i} got {share}%");
            }
        }
    }

    #[test]
    fn a_new_backend_is_used_soon_and_warms_up() {
        for latency in [0.001, 2.0] {
            let log = simulate(
                200.0,
                20.0,
                |now| if now < 10.0 { 4 } else { 5 },
                |_, _| (latency, false),
            );
            let first_second = percent(&log, 4, 10.0..11.0);
            assert!((1.0..13.0).contains(&first_second), "{latency}: {first_second}");
            assert!((16.0..24.0).contains(&percent(&log, 4, 15.0..20.0)), "{latency}");
        }
    }

    #[test]
    fn the_shares_are_what_the_draws_come_to() {
        let with_latency = |seconds| {
            let mut estimate = PeakEwma::default();
            (0..3).for_each(|_| estimate.observe_latency(1.0, seconds));
            estimate.observe_outcome(1.0, false);
            estimate
        };
        let (quick, mut failing) = (with_latency(0.001), with_latency(0.0));
        (0..9).for_each(|_| failing.observe_outcome(1.0, true));
        let joining = PeakEwma { is_tried: true, ..PeakEwma::joining(1.0) };
        let mut rng = fastrand::Rng::with_seed(1);
        for estimates in [
            &[quick][..],
            &[quick, with_latency(0.002)],
            &[quick, quick, with_latency(0.05), quick, joining],
            &[failing, quick, failing],
            &[failing, failing],
        ] {
            let mut drawn = vec![0.0; estimates.len()];
            for _ in 0..20_000 {
                drawn[choose(estimates.len(), |i| estimates[i], 1.0, &mut rng)] += 1.0 / 20_000.0;
            }
            let shares = shares(estimates, 1.0);
            let is_close =
                shares.iter().zip(&drawn).all(|(share, drawn)| (share - drawn).abs() < 0.02);
            assert!(is_close, "{shares:?} {drawn:?}");
        }
    }
}
