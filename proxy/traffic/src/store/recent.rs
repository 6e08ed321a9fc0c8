//! The calls of the last ten minutes, in slices of a few seconds.

use std::{collections::VecDeque, hash::Hash, sync::Arc};

use foldhash::{HashMap, HashSet};

use crate::{call::Call, counts::Counts, naming::Named};

const MAX_SECONDS: f64 = 600.0;
/// Collections that come closer together than this share a slice.
const SLICE_SECONDS: f64 = 4.0;
/// The most rows in all slices. Beyond it the oldest slices go, so a busy node remembers less than ten minutes.
const MAX_ROWS: usize = 30_000;
/// Beyond this many rows in one slice, further calls are kept without their pods and paths.
const MAX_DETAILED_ROWS: usize = 2_500;
/// Beyond this many, they are left out.
const MAX_SLICE_ROWS: usize = 5_000;

pub(super) struct Recent {
    /// The oldest is first.
    slices: VecDeque<Slice>,
    /// Slices share their calls' names.
    names: HashSet<Arc<Call>>,
}

struct Slice {
    start: f64,
    end: f64,
    rows: HashMap<Arc<Call>, Counts>,
}

impl Recent {
    pub(super) fn new(now: f64) -> Self {
        let first = Slice { start: now, end: now, rows: HashMap::default() };
        Self { slices: [first].into(), names: HashSet::default() }
    }

    pub(super) fn add(&mut self, now: f64, calls: Vec<Named>) {
        let Some(mut slice) = self.slices.pop_back() else { return };
        if slice.end - slice.start >= SLICE_SECONDS {
            let next = Slice { start: slice.end, end: now, rows: HashMap::default() };
            slice.rows.shrink_to_fit();
            self.slices.push_back(std::mem::replace(&mut slice, next));
            self.forget(now);
        }
        slice.end = now;
        slice.rows.values_mut().for_each(|counts| counts.open = 0);
        for Named { mut call, counts, .. } in calls {
            if slice.rows.len() >= MAX_DETAILED_ROWS && !slice.rows.contains_key(&call) {
                (call.from_pod, call.to_pod, call.path) = Default::default();
            }
            if slice.rows.len() < MAX_SLICE_ROWS || slice.rows.contains_key(&call) {
                let call = self.names.get(&call).cloned().unwrap_or_else(|| Arc::new(call));
                self.names.insert(call.clone());
                slice.rows.entry(call).or_default().add(&counts);
            }
        }
        self.slices.push_back(slice);
    }

    /// Adds up the slices that cover the last `seconds`, by `key`, and says how long they cover.
    pub(super) fn sum<'a, K: Eq + Hash>(
        &'a self,
        seconds: f64,
        key: impl Fn(&'a Call) -> Option<K>,
    ) -> (f64, HashMap<K, Counts>) {
        let end = self.slices.back().map_or(0.0, |slice| slice.end);
        let (mut covered, mut sums) = (0.0, HashMap::<K, Counts>::default());
        for (age, slice) in
            self.slices.iter().rev().take_while(|slice| end - slice.end < seconds).enumerate()
        {
            covered = end - slice.start;
            for (key, counts) in
                slice.rows.iter().filter_map(|(call, counts)| Some((key(call)?, counts)))
            {
                let sum = sums.entry(key).or_default();
                if age == 0 { sum.add(counts) } else { sum.add_earlier(counts) }
            }
        }
        (covered, sums)
    }

    fn forget(&mut self, now: f64) {
        let mut rows: usize = self.slices.iter().map(|slice| slice.rows.len()).sum();
        while let Some(oldest) =
            self.slices.pop_front_if(|oldest| rows > MAX_ROWS || now - oldest.end > MAX_SECONDS)
        {
            rows -= oldest.rows.len();
        }
        self.names.retain(|call| Arc::strong_count(call) > 1);
    }
}
