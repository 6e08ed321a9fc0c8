//! Adds up the agents' recent calls into the rows of `rhumb stat`.

#![allow(missing_docs, reason = "where a field has none, its name says it")]

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::{call::Call, counts::Counts, pages::CallsPage, sides::ClientSides};

/// What a row stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupBy {
    /// The workload or host that was called.
    Workload,
    /// The Service that was called.
    Service,
    /// That Service's rule, or with none the method and the start of the path.
    Route,
    /// The pod that was called.
    Pod,
    /// The workload or host that called.
    Caller,
}

/// One group's figures.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub name: String,
    /// For a route, the Service or workload that it belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// Its HTTP requests, gRPC calls included.
    pub http: Option<Figures>,
    /// Its other connections.
    pub tcp: Option<Figures>,
}

/// Rates and shares over a period.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    /// Requests or new connections.
    pub calls: u64,
    pub failures: u64,
    pub calls_per_second: f64,
    /// From 0 to 1. None with no calls.
    pub error_ratio: Option<f64>,
    pub mtls_ratio: Option<f64>,
    pub retries: u64,
    pub p50_seconds: Option<f64>,
    pub p95_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
    pub open_connections: u64,
    pub sent_bytes_per_second: f64,
    pub received_bytes_per_second: f64,
}

/// The calls from one workload to one route of one pod, some of which have failed.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub from: String,
    pub to: String,
    pub service: Option<String>,
    pub port: u16,
    pub route: Option<String>,
    pub pod: Option<String>,
    pub calls: u64,
    pub failures: u64,
    /// How many failed in each way, such as `503` or `timeout`.
    pub results: BTreeMap<String, u64>,
}

/// Calls from any number of agents, each of which covers its own period.
#[derive(Default)]
pub(crate) struct Sum {
    counts: Counts,
    with_mtls: u64,
    calls_per_second: f64,
    sent_bytes_per_second: f64,
    received_bytes_per_second: f64,
}

/// The groups that had any call, the busiest first.
pub fn rows(pages: &[CallsPage], by: GroupBy) -> Vec<Row> {
    let mut groups = BTreeMap::<_, [Option<Sum>; 2]>::new();
    for (call, counts, seconds) in each_once(pages) {
        let Some(group) = by.group(call) else { continue };
        let [http, tcp] = groups.entry(group).or_default();
        let sum = if call.response.is_some() { http } else { tcp };
        sum.get_or_insert_default().add(counts, seconds, call.link.mtls);
    }
    let rows = groups.into_iter().map(|((parent, name), sums)| {
        let [http, tcp] = sums.map(|sum| sum.as_ref().map(Sum::figures));
        Row { name: name.into(), parent: parent.map(String::from), http, tcp }
    });
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| {
        Reverse([&row.http, &row.tcp].map(|figures| figures.as_ref().map(|f| f.calls)))
    });
    rows
}

/// Where calls have failed, the most failures first.
pub fn failures(pages: &[CallsPage]) -> Vec<Failure> {
    let mut groups = BTreeMap::new();
    for (call @ Call { link, to_pod, .. }, counts, _) in each_once(pages) {
        let text = |name: &str| (!name.is_empty()).then(|| name.to_owned());
        let key = (&link.from, &link.to, &link.service, link.port, route_of(call), to_pod);
        let group = groups.entry(key).or_insert_with(|| Failure {
            from: link.from.to_string(),
            to: link.to.to_string(),
            service: text(&link.service),
            port: link.port,
            route: text(route_of(call)),
            pod: text(to_pod),
            calls: 0,
            failures: 0,
            results: BTreeMap::new(),
        });
        group.calls += counts.calls();
        group.failures += counts.failures;
        if counts.failures > 0 {
            let result =
                call.response.map_or("no connection".into(), |response| response.to_string());
            *group.results.entry(result).or_default() += counts.failures;
        }
    }
    let mut failures = Vec::from_iter(groups.into_values().filter(|group| group.failures > 0));
    failures.sort_by_key(|group| Reverse(group.failures));
    failures
}

/// Each call from only one of its ends, with the seconds that it covers.
fn each_once(pages: &[CallsPage]) -> impl Iterator<Item = (&Call, &Counts, f64)> {
    let all = || {
        pages
            .iter()
            .flat_map(|page| page.calls.iter().map(|(call, counts)| (call, counts, page.seconds)))
    };
    let sides = ClientSides::among(all().map(|(call, ..)| &call.link));
    all().filter(move |(call, ..)| sides.counts(&call.link))
}

fn route_of(call: &Call) -> &str {
    if call.route.is_empty() { &call.path } else { &call.route }
}

impl GroupBy {
    /// The parent and the name of a call's row. None if it is in none.
    fn group(self, call @ Call { link, .. }: &Call) -> Option<(Option<&str>, &str)> {
        let name = match self {
            Self::Workload => &link.to,
            Self::Service => &link.service,
            Self::Pod => &call.to_pod,
            Self::Caller => &link.from,
            Self::Route => {
                let parent = if link.service.is_empty() { &link.to } else { &link.service };
                let route = Some(route_of(call)).filter(|route| !route.is_empty());
                return call.response.map(|_| (Some(parent.as_str()), route.unwrap_or("(other)")));
            }
        };
        (!name.is_empty()).then_some((None, name))
    }
}

impl Sum {
    pub(crate) fn add(&mut self, counts: &Counts, seconds: f64, mtls: bool) {
        self.counts.add(counts);
        self.with_mtls += if mtls { counts.calls() + counts.open } else { 0 };
        if seconds > 0.0 {
            self.calls_per_second += counts.calls() as f64 / seconds;
            self.sent_bytes_per_second += counts.sent_bytes as f64 / seconds;
            self.received_bytes_per_second += counts.received_bytes as f64 / seconds;
        }
    }

    pub(crate) fn figures(&self) -> Figures {
        let Self { counts, with_mtls, .. } = self;
        let ratio =
            |part: u64, whole: u64| (whole > 0).then(|| (part as f64 / whole as f64).min(1.0));
        Figures {
            calls: counts.calls(),
            failures: counts.failures,
            calls_per_second: self.calls_per_second,
            error_ratio: ratio(counts.failures, counts.calls()),
            mtls_ratio: ratio(*with_mtls, counts.calls() + counts.open),
            retries: counts.retries,
            p50_seconds: counts.latency.quantile(0.5),
            p95_seconds: counts.latency.quantile(0.95),
            p99_seconds: counts.latency.quantile(0.99),
            open_connections: counts.open,
            sent_bytes_per_second: self.sent_bytes_per_second,
            received_bytes_per_second: self.received_bytes_per_second,
        }
    }
}
