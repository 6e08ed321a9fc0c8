//! A histogram of latencies that can be added up across pods and nodes, and still give percentiles.

use serde::{Deserialize, Serialize};

/// Ten steps to each power of ten, in hundredths. No bucket is more than a third wider than its lower bound.
const STEPS: [u64; 10] = [100, 125, 150, 200, 250, 300, 400, 500, 600, 800];
/// The buckets' upper bounds in microseconds, from 0.1 ms to 800 s. The last also takes whatever is slower.
const BOUNDS: [u64; 70] = {
    let mut bounds = [0; 70];
    let mut index = 0;
    while index < bounds.len() {
        bounds[index] = STEPS[index % 10] * 10u64.pow(index as u32 / 10);
        index += 1;
    }
    bounds
};

/// How many calls took how long.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Histogram {
    /// The buckets that are not empty, in order: each one's upper bound in microseconds, and its count.
    buckets: Vec<(u64, u64)>,
    total_seconds: f64,
}

impl Histogram {
    /// Counts one call.
    pub fn observe(&mut self, seconds: f64) {
        let microseconds = (seconds * 1e6) as u64;
        let index = BOUNDS.partition_point(|bound| *bound < microseconds);
        self.add_to_bucket(BOUNDS[index.min(BOUNDS.len() - 1)], 1);
        self.total_seconds += seconds;
    }

    pub(crate) fn add(&mut self, other: &Self) {
        other.buckets.iter().for_each(|&(bound, count)| self.add_to_bucket(bound, count));
        self.total_seconds += other.total_seconds;
    }

    /// How many calls there were.
    pub fn count(&self) -> u64 {
        self.within(f64::INFINITY)
    }

    /// The sum of their times.
    pub fn total_seconds(&self) -> f64 {
        self.total_seconds
    }

    /// How many took no longer than this. It is exact for 1, 2.5 and 5 times a power of ten.
    pub fn within(&self, seconds: f64) -> u64 {
        let fast =
            self.buckets.iter().filter(|(bound, _)| *bound as f64 <= (seconds * 1e6).round());
        fast.fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    /// The time within which this share of the calls ended. None with no calls.
    pub(crate) fn quantile(&self, share: f64) -> Option<f64> {
        let mut rank = share * self.count() as f64;
        for &(upper, count) in self.buckets.iter().filter(|(_, count)| *count > 0) {
            if rank <= count as f64 {
                let lower = BOUNDS.into_iter().rfind(|bound| *bound < upper).unwrap_or(0);
                return Some((lower as f64 + (upper - lower) as f64 * rank / count as f64) / 1e6);
            }
            rank -= count as f64;
        }
        None
    }

    fn add_to_bucket(&mut self, bound: u64, count: u64) {
        match self.buckets.binary_search_by_key(&bound, |bucket| bucket.0) {
            Ok(index) => self.buckets[index].1 = self.buckets[index].1.saturating_add(count),
            Err(index) => self.buckets.insert(index, (bound, count)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_of_merged_histograms_are_close_to_those_of_the_sorted_times() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut times: Vec<_> = (0..20_000).map(|_| 0.0002 * 1e4f64.powf(random.f64())).collect();
        let mut merged = Histogram::default();
        for part in times.chunks(3000) {
            let mut own = Histogram::default();
            part.iter().for_each(|time| own.observe(*time));
            merged.add(&own);
        }
        times.sort_by(f64::total_cmp);
        for share in [0.5, 0.95, 0.99] {
            let exact = times[(share * times.len() as f64) as usize];
            assert!((merged.quantile(share).unwrap() / exact - 1.0).abs() < 0.03, "{share}");
        }
        let exactly = times.iter().filter(|time| (**time * 1e6) as u64 <= 25_000).count();
        assert_eq!(merged.within(0.025), exactly as u64);
        assert_eq!(Histogram::default().quantile(0.5), None);
    }
}
