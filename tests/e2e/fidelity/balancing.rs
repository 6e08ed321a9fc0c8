//! Each backend's share of the requests, as backends fail, recover and join.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::Server;

use super::{MESHED, Setup, Stage, frames::answer, in_setups};
use crate::support::{Stop, run};

const PATIENCE: Duration = Duration::from_secs(60);

fn server(stage: &Stage, backend: usize, delay: Duration) -> Arc<Server> {
    let host = &stage.backends[backend];
    let server = Server::start(host, "app", &host.addresses, &[stage.service(0).port()]).unwrap();
    server.behave(delay, 200);
    server
}

/// Runs `test` while this many clients each ask again `pause` after every reply.
fn under_load(stage: &Stage, clients: usize, pause: Duration, test: impl FnOnce()) {
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&over);
        for _ in 0..clients {
            scope.spawn(|| {
                let mut client = stage.client.http(stage.service(0)).unwrap();
                while !over.load(Relaxed) {
                    client.get("/").unwrap();
                    thread::sleep(pause);
                }
            });
            // On a busy machine, all of their handshakes at once would outlast the clients' timeout.
            thread::sleep(Duration::from_millis(30));
        }
        test();
    });
}

/// Each server's percentage of the next `count` requests.
fn shares(servers: &[Arc<Server>], count: u64) -> Vec<u64> {
    let start = Instant::now();
    servers.iter().for_each(|server| _ = server.take_requests());
    let mut counts = vec![0; servers.len()];
    while counts.iter().sum::<u64>() < count {
        assert!(start.elapsed() < PATIENCE, "the load has stopped");
        thread::sleep(Duration::from_millis(10));
        counts.iter_mut().zip(servers).for_each(|(sum, server)| *sum += server.take_requests());
    }
    let total: u64 = counts.iter().sum();
    counts.iter().map(|count| (100 * count).div_ceil(total)).collect()
}

#[track_caller]
fn settles(servers: &[Arc<Server>], count: u64, holds: impl Fn(&[u64]) -> bool) {
    let start = Instant::now();
    loop {
        match shares(servers, count) {
            shares if holds(&shares) => return,
            shares => assert!(start.elapsed() < PATIENCE, "{shares:?}"),
        }
    }
}

#[test]
fn a_backend_that_fails_fast_among_slow_ones_is_avoided_and_returns_and_all_are_tried_if_all_fail()
{
    in_setups(MESHED, 5, &["http"], |stage| {
        let (stage, slow) = (&*stage, Duration::from_millis(100));
        // The last refuses, until it is started.
        let mut servers: Vec<_> = (0..4).map(|n| server(stage, n, slow)).collect();
        servers[0].behave(Duration::ZERO, 503);
        under_load(stage, 30, Duration::from_millis(10), || {
            thread::sleep(Duration::from_secs(2));
            let early = shares(&servers, 300);
            assert!(early[0] < 5, "{early:?}");
            servers[0].behave(slow, 200);
            servers.push(server(stage, 4, slow));
            settles(&servers, 200, |shares| shares[0] >= 10 && shares[4] >= 10);
            servers.iter().for_each(|server| server.behave(slow, 503));
            shares(&servers, 200);
            settles(&servers, 200, |shares| !shares.contains(&0));
        });
    });
}

#[test]
fn a_backend_that_joins_is_used_soon_is_not_flooded_and_settles_near_its_share() {
    let pool = |delay: Duration, clients: usize| {
        in_setups([Setup::Both], 5, &["http"], |stage| {
            let servers: Vec<_> = (0..5).map(|n| server(stage, n, delay)).collect();
            let late = stage.cluster.services[0].endpoints.pop().unwrap();
            stage.publish();
            stage.cluster.services[0].endpoints.push(late);
            under_load(stage, clients, Duration::from_millis(10), || {
                shares(&servers, 200);
                stage.publish();
                let first = shares(&servers, 300);
                assert!((1..45).contains(&first[4]), "{delay:?}: {first:?}");
                settles(&servers, 150, |shares| (15..=26).contains(&shares[4]));
            });
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| pool(Duration::from_millis(1), 4));
        pool(Duration::from_secs(2), 150);
    });
}

#[test]
fn one_http2_connections_calls_are_shared_evenly() {
    in_setups(MESHED, 3, &["main"], |stage| {
        let counts = [0, 1, 2].map(|backend| {
            let count = Arc::new(AtomicU64::new(0));
            let own = count.clone();
            stage.serve((backend, 0), move |stream| {
                answer(stream, || _ = own.fetch_add(1, Relaxed));
            });
            count
        });
        let url = format!("http://{}/", stage.service(0));
        let report = run(&stage.client, "h2load", &["-c1", "-m30", "-n3000", &url]);
        assert!(report.contains("3000 succeeded"), "{report}");
        let counts = counts.map(|count| count.load(Relaxed));
        assert!(counts.iter().all(|count| (600..=1350).contains(count)), "{counts:?}");
    });
}
