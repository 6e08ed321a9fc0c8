//! What the balancer holds against an endpoint, and what it does not.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use super::{
    MESHED, Setup, Stage,
    frames::{Event, answer},
    guards::http2,
    http1::{GET, OK},
    http2::{CANCEL, reply, request},
    in_setups,
    script::End,
};
use crate::support::{eventually, metric, read_head};

const PATIENCE: Duration = Duration::from_millis(50);
const FAILED: &str = "HTTP/1.1 500 No\r\nContent-Length: 2\r\n\r\nno";

/// Starts a server on each of five backends, and returns the counts that `serve` keeps for each.
fn servers(
    stage: &Stage,
    n: usize,
    serve: impl Fn(usize, TcpStream, &AtomicUsize) + Clone + Send + 'static,
) -> [Arc<AtomicUsize>; 5] {
    [0, 1, 2, 3, 4].map(|backend| {
        let (count, serve) = (Arc::new(AtomicUsize::new(0)), serve.clone());
        let own = count.clone();
        stage.serve((backend, n), move |stream| serve(backend, stream, &own));
        count
    })
}

fn take(counts: &[Arc<AtomicUsize>; 5]) -> [usize; 5] {
    counts.each_ref().map(|count| count.swap(0, Relaxed))
}

fn serve_http1(mut stream: TcpStream, reply: impl Fn(&str) -> &'static str) {
    while read_head(&stream).is_some_and(|head| stream.write_all(reply(&head).as_bytes()).is_ok()) {
    }
}

/// Makes calls that each give up after [`PATIENCE`]: `message` on a new connection, or else HTTP/2 requests.
fn call_impatiently(stage: &Stage, n: usize, calls: usize, message: Option<&str>) {
    let Some(message) = message else {
        let (wire, heard) = http2(stage.connect(n), End::Client);
        for id in (1..).step_by(2).take(calls) {
            wire.send(id, &request("GET", "", true));
            let mut events = std::iter::from_fn(|| heard.recv_timeout(PATIENCE).ok());
            if !events.any(|(_, stream, event)| (stream, event) == (id, Event::Done)) {
                wire.send(id, &Event::Reset(CANCEL));
            }
        }
        return;
    };
    for _ in 0..calls {
        let mut client = stage.connect(n);
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(message.as_bytes()).unwrap();
        let _ = client.read_exact(&mut [0; OK.len()]);
    }
}

#[test]
fn a_backend_that_never_answers_impatient_clients_is_avoided_and_their_calls_are_counted() {
    const CALLS: usize = 300;
    in_setups(MESHED, 5, &["http", "grpc", "tcp"], |stage| {
        for (n, protocol) in ["http", "grpc", "tcp"].into_iter().enumerate() {
            let counts =
                servers(stage, n, move |backend, mut stream, count| match (backend, protocol) {
                    (0, "grpc") => {
                        let (_wire, heard) = http2(stream, End::Server);
                        heard.iter().for_each(|(.., event)| {
                            _ = count.fetch_add(matches!(event, Event::Fields(..)).into(), Relaxed)
                        });
                    }
                    (0, _) => {
                        count.fetch_add(read_head(&stream).is_some().into(), Relaxed);
                        let _ = stream.read(&mut [0]);
                    }
                    (_, "grpc") => answer(stream, || ()),
                    _ => serve_http1(stream, |_| OK),
                });
            let before = metric(stage.agent(), &stage.cluster, "abandoned_calls_total");
            call_impatiently(stage, n, CALLS, (protocol != "grpc").then_some(GET));
            let lost = take(&counts)[0];
            assert!((1..CALLS / 20).contains(&lost), "{protocol}: {lost}");
            eventually("they are counted", || {
                metric(stage.agent(), &stage.cluster, "abandoned_calls_total") > before
            });
        }
    });
}

#[test]
fn a_backend_that_never_greets_or_sends_only_a_head_is_avoided_too() {
    const CALLS: usize = 300;
    // Shorter than a whole reply, so its client goes on waiting.
    const HEAD: &str = "HTTP/1.1 200 \r\nContent-Length:99999\r\n\r\n";
    in_setups([Setup::Client], 5, &["tcp", "http", "grpc"], |stage| {
        for (n, protocol) in ["tcp", "http", "grpc"].into_iter().enumerate() {
            let counts =
                servers(stage, n, move |backend, mut stream, count| match (backend, protocol) {
                    (0, "grpc") => {
                        for (wire, id, event) in http2(stream, End::Server).1 {
                            if matches!(event, Event::Fields(..)) {
                                count.fetch_add(1, Relaxed);
                                wire.send(id, &reply(200, "content-type application/grpc", false));
                            }
                        }
                    }
                    (0, "http") => serve_http1(stream, |_| {
                        count.fetch_add(1, Relaxed);
                        HEAD
                    }),
                    (0, _) => {
                        count.fetch_add(1, Relaxed);
                        let _ = stream.read(&mut [0]);
                    }
                    (_, "grpc") => answer(stream, || ()),
                    (_, "http") => serve_http1(stream, |_| OK),
                    _ => _ = stream.write_all(OK.as_bytes()),
                });
            call_impatiently(
                stage,
                n,
                CALLS,
                (protocol != "grpc").then_some(if n == 0 { "" } else { GET }),
            );
            let lost = take(&counts)[0];
            assert!((1..CALLS / 20).contains(&lost), "{protocol}: {lost}");
        }
    });
}

#[test]
fn the_time_that_a_client_itself_takes_is_not_held_against_its_endpoint() {
    let cases = [
        ("tcp", "", "GET / HTTP/1.1\r\n\r\n"),
        ("tcp", "GET / HTTP/1.1\r\n", "\r\n"),
        ("http", "GET / HTTP/1.1\r\nContent-Length: 4\r\n\r\n", "\r\n\r\n"),
    ];
    in_setups([Setup::Client], 5, &cases.map(|(port, ..)| port), |stage| {
        for (n, (_, first, rest)) in cases.into_iter().enumerate() {
            let counts = servers(stage, n, |_, stream, count| {
                let reader = stream.try_clone().unwrap();
                serve_http1(stream, |head| {
                    head.contains("Length").then(|| read_head(&reader));
                    count.fetch_add(1, Relaxed);
                    OK
                });
            });
            let call = |first: &str, pause, rest: &str| {
                let mut client = stage.connect(n);
                client.write_all(first.as_bytes()).unwrap();
                thread::sleep(pause);
                client.write_all(rest.as_bytes()).unwrap();
                client.read_exact(&mut [0; OK.len()]).unwrap();
                client
            };
            (0..50).for_each(|_| drop(call(GET, Duration::ZERO, "")));
            take(&counts);
            let _pooled = call(first, Duration::from_secs(2), rest);
            let backend = take(&counts).iter().position(|count| *count == 1).unwrap();
            (0..600).for_each(|_| drop(call(GET, Duration::ZERO, "")));
            let counts = take(&counts);
            assert!(counts[backend] >= 30, "case {n}, backend {backend}: {counts:?}");
        }
    });
}

#[test]
fn a_route_that_fails_or_is_slow_everywhere_turns_no_call_away_from_any_endpoint() {
    in_setups([Setup::Client], 5, &["http"], |stage| {
        let counts = servers(stage, 0, |_, stream, count| {
            serve_http1(stream, |head| match head.split(' ').nth(1) {
                Some("/broken") => FAILED,
                Some("/report") => {
                    thread::sleep(Duration::from_millis(300));
                    OK
                }
                _ => {
                    count.fetch_add(1, Relaxed);
                    OK
                }
            });
        });
        let mut client = stage.client.http(stage.service(0)).unwrap();
        // Returns the longest that a call took.
        let mut call = |path, times| {
            let timed = |_| {
                let start = Instant::now();
                client.get(path).unwrap();
                start.elapsed()
            };
            (0..times).map(timed).max().unwrap()
        };
        for (path, times) in [("/broken", 40), ("/report", 1)] {
            for tries_left in (0..5).rev() {
                let longest = call("/", 500);
                call(path, times);
                assert_eq!(metric(stage.agent(), &stage.cluster, "ejected_endpoints"), 0, "{path}");
                take(&counts);
                let longest = longest.max(call("/", 600));
                let counts = take(&counts);
                if counts.iter().all(|count| *count >= 25) {
                    break;
                }
                // A stall of the machine is rightly held against the endpoint that had the call. Blame for the
                // route would show in every try.
                let has_stalled = longest > Duration::from_millis(5);
                assert!(
                    has_stalled && tries_left > 0,
                    "{path}: {counts:?}, longest call {longest:?}"
                );
            }
        }
    });
}

#[test]
fn at_most_half_of_the_endpoints_are_ejected_and_the_healthy_ones_are_still_found() {
    in_setups([Setup::Client], 5, &["http"], |stage| {
        let delay = Arc::new(AtomicUsize::new(300));
        let millis = delay.clone();
        let counts = servers(stage, 0, move |backend, stream, count| {
            serve_http1(stream, |_| {
                count.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(millis.load(Relaxed) as u64));
                if backend < 2 { OK } else { FAILED }
            });
        });
        let mut client = stage.client.http(stage.service(0)).unwrap();
        // Calls that overlap reach every endpoint several times before the first of them has failed.
        thread::scope(|scope| {
            for _ in 0..150 {
                scope.spawn(|| stage.client.http(stage.service(0)).unwrap().get("/").unwrap());
            }
        });
        let ejected = metric(stage.agent(), &stage.cluster, "ejected_endpoints");
        assert!((1..=2).contains(&ejected), "{ejected}");
        take(&counts);
        delay.store(0, Relaxed);
        (0..100).for_each(|_| drop(client.get("/").unwrap()));
        assert!(take(&counts)[..2].iter().sum::<usize>() >= 90);
    });
}
