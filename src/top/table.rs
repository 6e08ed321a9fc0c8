//! Adds up the nodes' readings, and lays them out.
//!
//! It is pure, so it is tested without agents. The parent module gathers the readings and draws the
//! result.

use std::{cmp::Ordering, collections::BTreeMap};

use anstyle::{AnsiColor, Style};
use rhumb_destination::check::pluralize;
use rhumb_proxy::report::{EndpointReading, Hung, Reading};
use serde::Serialize;

use crate::{
    columns::{fit, percent, rate, time},
    terminal::escaped,
};

/// The columns that the figures take.
const FIGURES: usize = 40;
/// When not every row fits, the most endpoints under one Service.
const FEW_ENDPOINTS: usize = 5;

/// Those with a hung endpoint come first, and then the busiest.
pub struct Table {
    pub services: Vec<Row>,
    /// The workloads whose pods are called by their own addresses.
    pub direct: Vec<Row>,
}

/// A Service port, or one of its endpoints.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<String>,
    calls_per_second: f64,
    /// From 0 to 1. None with no calls.
    error_ratio: Option<f64>,
    latency_seconds: Option<f64>,
    in_flight: u32,
    /// Each node has its own estimate. This is their mean.
    #[serde(skip_serializing_if = "Option::is_none")]
    cost_seconds: Option<f64>,
    /// Whether any node has left it out, or for a Service any of its endpoints.
    ejected: bool,
    /// For an endpoint that has stopped answering.
    #[serde(skip_serializing_if = "Option::is_none")]
    hung: Option<Hung>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    endpoints: Vec<Row>,
}

/// One node's reading of an endpoint, and the seconds that it covers.
type Part<'a> = (&'a EndpointReading, f64);

impl Table {
    pub fn new<'a>(readings: impl IntoIterator<Item = &'a Reading>) -> Self {
        let readings = Vec::from_iter(readings.into_iter().filter(|reading| reading.seconds > 0.0));
        let rows =
            |of: fn(&Reading) -> &[EndpointReading]| {
                group(readings.iter().flat_map(|reading| {
                    of(reading).iter().map(|endpoint| (endpoint, reading.seconds))
                }))
            };
        Self {
            services: rows(|reading| &reading.endpoints),
            direct: rows(|reading| &reading.direct),
        }
    }

    /// At most `height` lines of `width` columns, with colours.
    pub fn lines(&self, width: usize, height: usize) -> Vec<String> {
        let direct = self.direct.iter().map(|row| (row, " by address"));
        let mut all = Vec::from_iter(self.services.iter().map(|row| (row, "")).chain(direct));
        all.sort_by(|(a, _), (b, _)| a.order(b));
        if all.is_empty() {
            return vec!["No enrolled pod has called a Service yet.".into()];
        }
        let room = width.saturating_sub(FIGURES).max(12);
        let (bold, titles) =
            (Style::new().bold(), ["CALLS/S", "ERRORS", "LATENCY", "BUSY", "COST"]);
        let mut lines =
            vec![format!("{bold}{}{bold:#}", columns("SERVICE AND ENDPOINTS", room, titles))];
        let fits =
            all.iter().map(|(service, _)| 1 + service.endpoints.len()).sum::<usize>() < height;
        for (service, suffix) in all {
            lines.push(service.line(&format!("{}{suffix}", service.name), room));
            let mut endpoints: Vec<_> = service.endpoints.iter().collect();
            let left_out = if fits { 0 } else { endpoints.len().saturating_sub(FEW_ENDPOINTS) };
            if left_out > 0 {
                let cost = |row: &Row| {
                    if row.ejected || row.hung.is_some() {
                        f64::MAX
                    } else {
                        row.cost_seconds.unwrap_or(0.0)
                    }
                };
                endpoints.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
                endpoints.truncate(FEW_ENDPOINTS);
            }
            for endpoint in endpoints {
                let pod = endpoint.pod.as_ref().and_then(|pod| pod.rsplit('/').next());
                let name = fit(&escaped(pod.unwrap_or(&endpoint.name)), room - 2);
                lines.push(endpoint.line(&format!("  {name}"), room));
                lines.extend(endpoint.hung.map(describe));
            }
            lines.extend((left_out > 0).then(|| format!("  and {left_out} that cost less")));
        }
        if lines.len() > height {
            lines.truncate(height.saturating_sub(1));
            lines.push("and more; --once prints them all".into());
        }
        lines
    }
}

/// A row for each Service port, with one under it for each of its endpoints.
fn group<'a>(parts: impl Iterator<Item = Part<'a>>) -> Vec<Row> {
    let mut services: BTreeMap<&str, BTreeMap<&str, Vec<Part<'_>>>> = BTreeMap::new();
    for part @ (EndpointReading { traffic, .. }, _) in parts {
        services
            .entry(&traffic.service)
            .or_default()
            .entry(&traffic.address)
            .or_default()
            .push(part);
    }
    let rows = services.into_iter().map(|(name, endpoints)| Row {
        pod: None,
        cost_seconds: None,
        hung: None,
        endpoints: endpoints.iter().map(|(address, parts)| Row::sum(address, parts)).collect(),
        ..Row::sum(name, &endpoints.values().flatten().copied().collect::<Vec<_>>())
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by(Row::order);
    rows
}

fn describe(Hung { seconds, waiting, abandoned }: Hung) -> String {
    let calls = |count: u32, what| {
        (count > 0).then(|| format!("{} {what}", pluralize(count as usize, "call")))
    };
    let parts = [
        Some(format!("no answer for {seconds:.0} s")),
        calls(waiting, "still waiting"),
        calls(abandoned, "gave up"),
    ];
    let red = AnsiColor::Red.on_default();
    format!("    {red}HUNG: {}{red:#}", Vec::from_iter(parts.into_iter().flatten()).join(", "))
}

impl Row {
    fn order(&self, other: &Self) -> Ordering {
        let has_hung = |row: &Self| row.endpoints.iter().any(|endpoint| endpoint.hung.is_some());
        has_hung(other)
            .cmp(&has_hung(self))
            .then(other.calls_per_second.total_cmp(&self.calls_per_second))
    }

    fn sum(name: &str, parts: &[Part<'_>]) -> Self {
        let total = |of: fn(&Part<'_>) -> f64| parts.iter().map(of).sum::<f64>();
        let ratio = |part: f64, whole: f64| (whole > 0.0).then(|| part / whole);
        Self {
            name: name.into(),
            pod: parts.iter().find_map(|(e, _)| e.traffic.pod.clone()),
            calls_per_second: total(|(e, seconds)| e.traffic.calls as f64 / seconds),
            error_ratio: ratio(
                total(|(e, _)| e.traffic.failures as f64),
                total(|(e, _)| e.traffic.calls as f64),
            ),
            latency_seconds: ratio(
                total(|(e, _)| e.traffic.seconds_waited),
                total(|(e, _)| e.traffic.timed as f64),
            ),
            in_flight: total(|(e, _)| e.traffic.in_flight.into()) as u32,
            cost_seconds: ratio(
                total(|(e, _)| e.traffic.cost.unwrap_or(0.0)),
                total(|(e, _)| u8::from(e.traffic.cost.is_some()).into()),
            ),
            ejected: parts.iter().any(|(e, _)| e.traffic.ejected),
            // One node's silence may be that node's own fault, if the endpoint answers another.
            hung: (parts
                .iter()
                .filter_map(|(e, _)| e.hung)
                .filter(|_| total(|(e, _)| e.traffic.timed as f64) == 0.0))
            .reduce(|a, b| Hung {
                seconds: a.seconds.max(b.seconds),
                waiting: a.waiting.saturating_add(b.waiting),
                abandoned: a.abandoned.saturating_add(b.abandoned),
            }),
            endpoints: Vec::new(),
        }
    }

    fn line(&self, name: &str, room: usize) -> String {
        let is_service = !self.endpoints.is_empty();
        let figures = [
            rate(self.calls_per_second),
            percent(self.error_ratio),
            time(self.latency_seconds),
            self.in_flight.to_string(),
            match (is_service, self.ejected) {
                (true, _) => String::new(),
                (false, true) => "ejected".into(),
                (false, false) => time(self.cost_seconds),
            },
        ];
        let is_failing = self.ejected
            || self.hung.is_some()
            || self.error_ratio.is_some_and(|ratio| ratio > 0.0);
        let style = if is_failing { AnsiColor::Red.on_default() } else { Style::new() };
        let line = columns(&escaped(name), room, figures.each_ref().map(String::as_str));
        format!("{style}{}{style:#}", line.trim_end())
    }
}

fn columns(name: &str, room: usize, [rate, errors, latency, busy, cost]: [&str; 5]) -> String {
    format!("{:<room$}{rate:>8}{errors:>8}{latency:>9}{busy:>6}{cost:>8}", fit(name, room))
}

#[cfg(test)]
mod tests {
    use rhumb_proxy::report::{EndpointTraffic, Traffic};

    use super::*;

    fn reading(seconds: f64, count: usize, calls: u64, failures: u64) -> Reading {
        // As an agent of the last release sends it.
        let endpoint = |n| EndpointTraffic {
            service: format!("{}/web:80", "long".repeat(20)),
            address: format!("10.224.81.{n}:80"),
            pod: Some(format!("a/\x1b[2J{}-{n}", "web".repeat(30))),
            calls,
            failures,
            timed: calls,
            seconds_waited: 1.0,
            cost: Some(seconds * n as f64),
            ..EndpointTraffic::default()
        };
        let released = Traffic { seconds, endpoints: (1..=count).map(endpoint).collect() };
        serde_json::from_value(serde_json::to_value(released).unwrap()).unwrap()
    }

    #[test]
    fn nodes_add_up_by_their_own_periods() {
        let rows = Table::new(&[reading(2.0, 2, 10, 0), reading(4.0, 1, 30, 10)]).services;
        let (service, first) = (&rows[0], &rows[0].endpoints[0]);
        assert_eq!((service.calls_per_second, service.error_ratio), (17.5, Some(0.2)));
        assert_eq!((first.calls_per_second, first.latency_seconds), (12.5, Some(0.05)));
        assert_eq!(first.cost_seconds, Some(3.0));
    }

    #[test]
    fn a_large_table_fits_the_screen_and_keeps_the_dearest_endpoints() {
        let lines = Table::new(&[reading(2.0, 100, 900_000, 1)]).lines(80, 22);
        let lines: Vec<_> =
            lines.iter().map(|l| anstream::adapter::strip_str(l).to_string()).collect();
        assert!(lines.len() <= 22 && lines.iter().all(|line| line.len() < 80), "{lines:#?}");
        assert!(lines[2].contains(r"\u{1b}[2J") && lines[2].contains("web-100 "), "{lines:#?}");
    }
}
