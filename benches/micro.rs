//! The pure core, by Criterion. `make bench-micro` runs it.

use std::{hint::black_box, net::IpAddr};

use criterion::{BenchmarkId, Criterion};
use rhumb_dataplane::testing::{PeakEwma, choose};
use rhumb_destination::{
    Change, Config, Protocol, Reason, Settings, Snapshot, Source, Target, classify,
};
use rhumb_fixtures::objects::{ENDPOINTS, deployment, name, pod_address, slice};
use rhumb_sandbox::Result;

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    for services in [100, 10_000] {
        let mut snapshot = Snapshot::default();
        for object in (0..services).flat_map(deployment) {
            snapshot.apply(Change::Put(object));
        }
        classification(&mut criterion, &snapshot, services)?;
        updates(&mut criterion, &mut snapshot, services);
    }
    pick(&mut criterion);
    criterion.final_summary();
    Ok(())
}

fn classification(criterion: &mut Criterion, snapshot: &Snapshot, services: u32) -> Result<()> {
    let settings = Settings {
        service_cidrs: vec!["10.0.0.0/16".parse()?],
        exclude: vec!["10.0.121.0/24".parse()?],
        ..Settings::default()
    };
    let config = Config::resolve(&settings, snapshot);
    for (what, address, reason) in [
        ("service", IpAddr::from([10, 0, 1, 50]), Reason::ClusterIp),
        ("endpoint", pod_address(50, 0), Reason::PodAddress),
        ("excluded", [10, 0, 121, 215].into(), Reason::Excluded),
        ("external", [10, 1, 0, 2].into(), Reason::Unmatched),
    ] {
        let target = Target { address: (address, 80).into(), protocol: Protocol::Tcp };
        let verdict = || classify(snapshot, &config, Source::default(), black_box(target));
        assert_eq!(verdict().reason, reason);
        criterion.bench_function(&format!("classify/{what}/{services}"), |b| b.iter(verdict));
    }
    Ok(())
}

/// Each iteration is a change and its undoing, so that the snapshot keeps its size.
fn updates(criterion: &mut Criterion, snapshot: &mut Snapshot, services: u32) {
    let from =
        |first| Change::Put(slice(&name(50), (first..ENDPOINTS).map(|i| pod_address(50, i))));
    let added = deployment(services);
    let deletions = added.iter().map(|object| Change::Delete(object.key()));
    let and_back = added.iter().cloned().map(Change::Put).chain(deletions).collect();
    for (what, changes) in [("endpoint", vec![from(1), from(0)]), ("deployment", and_back)] {
        criterion.bench_function(&format!("snapshot/{what}/{services}"), |b| {
            b.iter(|| {
                for change in &changes {
                    snapshot.apply(change.clone());
                }
            });
        });
    }
}

fn pick(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("pick");
    for (what, failing) in [("healthy", false), ("half-failing", true)] {
        for count in [2, 10, 1000] {
            let mut rng = fastrand::Rng::with_seed(1);
            let mut estimates = vec![PeakEwma::default(); count];
            for (i, estimate) in estimates.iter_mut().enumerate() {
                estimate.observe_latency(1.0, rng.f32() / 100.0);
                estimate.observe_outcome(1.0, failing && i % 2 == 0);
            }
            group.bench_function(BenchmarkId::new(what, count), |b| {
                b.iter(|| choose(count, |i| estimates[i], black_box(1.01), &mut rng));
            });
        }
    }
    group.finish();
}
