//! The running totals that Prometheus scrapes. They name workloads and never pods, so a rollout makes no new series.

use std::collections::BTreeMap;

use foldhash::HashMap;
use smol_str::SmolStr;

use crate::{
    call::{CallError, Link, Response, Side},
    counts::Counts,
    naming::Named,
};

/// The most pairs of a link and a route that have series of their own.
const MAX_PER_NODE: usize = 1_000;
/// The most that one of the node's workloads has, so that it cannot take the others' room.
const MAX_PER_WORKLOAD: usize = 250;
/// The most kinds of response that one has.
const MAX_RESPONSES: usize = 24;
/// One that has had no call for this long, and has no connection open, is dropped.
const IDLE_SECONDS: f64 = 3600.0;
/// Stands for both ends of the calls that are over a limit.
const OTHER: &str = "other";

/// The totals of one link and route.
#[derive(Debug, Default)]
pub struct Series {
    /// Those of its requests.
    pub requests: Counts,
    /// How many requests got each response.
    pub responses: BTreeMap<Response, u64>,
    /// Those of its connections.
    pub connections: Option<Counts>,
    last_seen: f64,
}

#[derive(Default)]
pub(super) struct SeriesTable(BTreeMap<(Link, SmolStr), Series>);

impl SeriesTable {
    pub(super) fn add(&mut self, now: f64, calls: &[Named]) {
        self.0.retain(|_, series| now - series.last_seen < IDLE_SECONDS);
        let mut taken = HashMap::<SmolStr, usize>::default();
        for ((link, _), series) in &mut self.0 {
            series.connections.iter_mut().for_each(|counts| counts.open = 0);
            *taken.entry(link.own_end().clone()).or_default() += 1;
        }
        for Named { call, counts, .. } in calls {
            let mut key =
                (Link { identity: SmolStr::default(), ..call.link.clone() }, call.route.clone());
            if !self.0.contains_key(&key) {
                let taken = taken.entry(call.link.own_end().clone()).or_default();
                if self.0.len() < MAX_PER_NODE && *taken < MAX_PER_WORKLOAD {
                    *taken += 1;
                } else {
                    key = (overflow(call.link.side), SmolStr::default());
                }
            }
            self.0.entry(key).or_default().add(now, call.response, counts);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Link, &str, &Series)> {
        self.0.iter().map(|((link, route), series)| (link, route.as_str(), series))
    }
}

impl Series {
    fn add(&mut self, now: f64, response: Option<Response>, counts: &Counts) {
        self.last_seen = now;
        let Some(mut response) = response else {
            return self.connections.get_or_insert_default().add(counts);
        };
        if self.responses.len() >= MAX_RESPONSES && !self.responses.contains_key(&response) {
            response = Response {
                error: response.is_failure().then_some(CallError::Other),
                ..Response::default()
            };
        }
        *self.responses.entry(response).or_default() += counts.requests;
        self.requests.add(counts);
    }
}

fn overflow(side: Side) -> Link {
    Link { side, from: OTHER.into(), to: OTHER.into(), ..Link::default() }
}
