//! The store's limits and expiry, and the policies that are written from it.

use super::*;
use crate::{
    call::{Call, Response, Side},
    counts::Counts,
    pages::Details,
    policy::Plan,
};

const HOUR: f64 = 3600.0;
const DB: &str = "shop/sts/db";

fn request(from: &str, to: &str, status: u16) -> Named {
    let link = Link { from: from.into(), to: to.into(), port: 80, ..Link::default() };
    let response = Some(Response { status: Some(status), ..Response::default() });
    Named {
        call: Call { link, response, ..Call::default() },
        details: Details::default(),
        counts: Counts { requests: 1, ..Counts::default() },
        is_provisional: false,
    }
}

/// One to [`DB`], as its own agent sees it. It has mTLS if it has an identity.
fn connection(from: &str, identity: &str, source: [u8; 4], open: u64) -> Named {
    let mut named = request(from, DB, 0);
    named.call.link = Link {
        side: Side::Server,
        identity: identity.into(),
        mtls: !identity.is_empty(),
        ..named.call.link
    };
    named.call.response = None;
    named.details.source = identity.is_empty().then_some(source.into());
    named.counts = Counts { connections: 1, open, ..Counts::default() };
    named
}

fn workload(name: &str, labels: &[(&str, &str)]) -> Workload {
    let labels = labels.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
    Workload { name: name.into(), labels, has_mtls: true, ..Workload::default() }
}

fn db() -> Vec<Workload> {
    vec![workload(DB, &[("app", "db")])]
}

fn requests_in_series(store: &Store) -> u64 {
    store.series().map(|(.., series)| series.responses.values().sum::<u64>()).sum()
}

fn policies(store: &Store, now: f64, is_complete: bool) -> String {
    Plan::new(&[store.history(now)], |workload| workload.name == DB, is_complete).to_string()
}

#[test]
fn series_are_capped_for_each_workload_and_for_the_node_and_no_request_is_lost() {
    let calls = |caller| {
        (0..400)
            .map(move |i| request(&format!("a/deploy/c{caller}"), &format!("a/deploy/s{i}"), 200))
    };
    let mut store = Store::new(0.0);
    store.add(1.0, calls(0).collect(), Vec::new());
    assert_eq!((store.series().count(), requests_in_series(&store)), (251, 400));
    store.add(2.0, (1..10).flat_map(calls).collect(), Vec::new());
    assert_eq!((store.series().count(), requests_in_series(&store)), (1000, 4000));

    let mut store = Store::new(0.0);
    store.add(
        1.0,
        (100..1000).map(|status| request("a/deploy/c", DB, status)).collect(),
        Vec::new(),
    );
    assert_eq!(
        (store.series().next().unwrap().2.responses.len(), requests_in_series(&store)),
        (26, 900)
    );
}

#[test]
fn calls_last_ten_minutes_series_an_hour_and_edges_a_week_unless_they_are_open() {
    let open = || vec![connection("shop/deploy/api", "shop/api", [0; 4], 1)];
    let mut store = Store::new(0.0);
    store.add(5.0, vec![request("a/deploy/c", DB, 200)], db());
    let mut left_at = |now: f64| {
        store.add(now, open(), db());
        let calls = store.calls(f64::MAX, &CallFilter::default(), &Snapshot::default()).calls.len();
        [calls, store.series().count(), store.history(now).edges.len()]
    };
    let times = [600.0, 610.0, HOUR + 10.0, 7.0 * 24.0 * HOUR, 9.0 * 24.0 * HOUR];
    assert_eq!(times.map(&mut left_at), [[2, 2, 2], [1, 2, 2], [1, 1, 2], [1, 1, 2], [1, 1, 1]]);
}

#[test]
fn a_policy_only_audits_when_it_may_lack_a_caller() {
    let api = || connection("shop/deploy/api", "shop/api", [0; 4], 0);
    let outsiders = (0..100).map(|i| connection(&format!("10.1.0.{i}"), "", [10, 1, 0, i], 0));
    let crowd = (0..1001).map(|i| connection(&format!("a/pod/p{i}"), "a/default", [0; 4], 0));
    let twins = [db(), vec![workload("shop/deploy/backup", &[("app", "db")])]].concat();
    for (calls, workloads, is_complete, doubt) in [
        (vec![api()], db(), false, "not every agent was asked"),
        (outsiders.collect(), db(), true, "too many outside callers"),
        (crowd.collect(), db(), true, "may have gone unrecorded"),
        (vec![api()], twins, true, "also select shop/deploy/backup"),
        (
            vec![connection("old/deploy/cron", "", [10, 2, 0, 1], 0)],
            db(),
            true,
            "calls in plaintext",
        ),
    ] {
        let mut store = Store::new(0.0);
        store.add(1.0, calls, workloads);
        let yaml = policies(&store, 1.0, is_complete);
        assert!(yaml.contains(doubt) && !yaml.contains("mode: enforce"), "{doubt}: {yaml}");
    }
}

#[test]
fn a_policy_selects_by_labels_that_outlast_a_rollout_and_says_how_long_it_has_watched() {
    let labels = [
        ("tier", "data"),
        ("pod-template-hash", "5568"),
        ("version", "3"),
        ("statefulset.kubernetes.io/pod-name", "db-0"),
    ];
    let mut store = Store::new(0.0);
    store.add(
        0.0,
        vec![connection("shop/deploy/api", "shop/api", [0; 4], 0)],
        vec![workload(DB, &labels)],
    );
    store.add(72.0 * HOUR, Vec::new(), vec![workload(DB, &labels)]);
    let yaml = policies(&store, 72.0 * HOUR, true);
    assert!(
        yaml.contains("matchLabels:\n      \"tier\": \"data\"\n  ports: [80]\n  mode: enforce"),
        "{yaml}"
    );
    assert!(yaml.contains("over the last 3 d."), "{yaml}");

    let mut successor = Store::new(0.0);
    successor.adopt(0.0, store.history(72.0 * HOUR));
    assert_eq!(policies(&successor, 0.0, true), yaml);
}

#[test]
fn a_policy_claims_no_longer_a_watch_than_its_edges_cover() {
    // Each step is a day, and whether the workload has a pod then.
    let node = |steps: &[(u8, bool)]| {
        let (mut store, mut now) = (Store::new(0.0), 0.0);
        for (day, has_pod) in steps {
            now = f64::from(*day) * 24.0 * HOUR;
            store.add(now, Vec::new(), if *has_pod { db() } else { Vec::new() });
        }
        store.history(now)
    };
    let daily = Vec::from_iter((0..=40).map(|day| (day, true)));
    for (pages, watched) in [
        (vec![node(&daily)], "8 d"),
        (vec![node(&daily), node(&[(40, true)])], "0 s to 8 d"),
        (vec![node(&[(0, true), (2, true), (3, false), (6, true), (7, true)])], "3 d"),
    ] {
        let yaml = Plan::new(&pages, |_| true, true).to_string();
        assert!(yaml.contains(&format!("watched for {watched}\n")), "{watched}: {yaml}");
    }
}

#[test]
fn a_doubt_lasts_only_as_long_as_the_edge_that_it_may_hide() {
    let mut store = Store::new(0.0);
    store.add(0.0, Vec::new(), vec![Workload { may_lack_callers: true, ..db().remove(0) }]);
    let mut audits_on = |day: f64| {
        store.add(day * 24.0 * HOUR, Vec::new(), db());
        policies(&store, day * 24.0 * HOUR, true).contains("mode: audit")
    };
    assert_eq!([7.0, 9.0].map(&mut audits_on), [true, false]);

    store.add(HOUR * 300.0, vec![connection("shop/pod/debug", "", [10, 2, 0, 1], 0)], db());
    assert!(!policies(&store, HOUR * 300.0, true).contains("mode: audit"), "a pod that has gone");
}
