//! Backends that go away under load.

use std::{
    collections::BTreeSet,
    io::Write,
    net::Shutdown,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use super::{MESHED, SETUPS, in_setups};
use crate::support::{Stop, eventually, read_head};

const DONE: &str = "HTTP/1.1 204 Done\r\n\r\n";

#[test]
fn a_backend_that_stops_listening_before_its_endpoint_goes_fails_no_request() {
    in_setups(MESHED, 3, &["main"], |stage| {
        let (stopped, served) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
        let listeners = [0, 1, 2].map(|backend| {
            let (stopped, served) = (stopped.clone(), served.clone());
            stage.serve((backend, 0), move |mut stream| {
                // It hangs up on the requests that it has not begun, as most servers do.
                while read_head(&stream).is_some() && !(backend == 2 && stopped.load(Relaxed)) {
                    served.fetch_add(usize::from(backend == 2), Relaxed);
                    let _ = stream.write_all(DONE.as_bytes());
                }
            })
        });
        stage.cluster.services[0].endpoints.pop();
        let (stage, over) = (&*stage, AtomicBool::new(false));
        thread::scope(|scope| {
            let _stop = Stop(&over);
            for _ in 0..4 {
                scope.spawn(|| {
                    while !over.load(Relaxed) {
                        let mut client = stage.connect(0);
                        for _ in 0..10 {
                            client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
                            assert_eq!(read_head(&client).as_deref(), Some(DONE));
                            thread::sleep(Duration::from_millis(5));
                        }
                    }
                });
            }
            eventually("the backend is in use", || served.load(Relaxed) > 20);
            socket2::SockRef::from(&listeners[2]).shutdown(Shutdown::Both).unwrap();
            // Time for it to read the requests on the connections that it has just accepted.
            thread::sleep(Duration::from_millis(300));
            stopped.store(true, Relaxed);
            thread::sleep(Duration::from_millis(1700));
            stage.publish();
        });
    });
}

/// With no mesh about half of these requests meet a close. With the mesh, one does only if the machine stalls for
/// as long as the server waits: a close that seems to follow a response at once is not held back.
#[test]
fn a_server_that_idles_connections_out_fails_fewer_gets_than_with_no_mesh_and_runs_no_post_twice() {
    // A Service for each client, or they would keep one another's connections busy.
    // Each request may need a handshake, and more clients would keep an unoptimised agent from ever idling.
    const CLIENTS: usize = 8;
    let [direct, meshed @ ..] = in_setups(SETUPS, 1, &["http"; CLIENTS], |stage| {
        let (stage, twice) = (&*stage, Arc::new(AtomicUsize::new(0)));
        let failed_gets = AtomicUsize::new(0);
        let client = |n: usize| {
            let (run, twice) = (Arc::new(Mutex::new(BTreeSet::new())), twice.clone());
            stage.serve((0, n), move |mut stream| {
                while let Some(head) = read_head(&stream) {
                    let again = head.starts_with("POST") && !run.lock().unwrap().insert(head);
                    twice.fetch_add(again.into(), Relaxed);
                    let _ = stream.write_all(DONE.as_bytes());
                    // The kernel's own timeouts are too coarse to meet the next request.
                    thread::sleep(Duration::from_millis(100));
                    if rustix::io::ioctl_fionread(&stream) == Ok(0) {
                        return;
                    }
                }
            });
            let (mut client, mut gaps) = (stage.connect(n), fastrand::Rng::with_seed(n as u64));
            for id in 0..100 {
                let method = if gaps.bool() { "GET" } else { "POST" };
                let request = format!("{method} /{id} HTTP/1.1\r\nContent-Length: 0\r\n\r\n");
                let _ = client.write_all(request.as_bytes());
                if read_head(&client).as_deref() != Some(DONE) {
                    failed_gets.fetch_add(usize::from(method == "GET"), Relaxed);
                    client = stage.connect(n);
                }
                thread::sleep(Duration::from_micros(gaps.u64(95_000..105_000)));
            }
        };
        thread::scope(|scope| (0..CLIENTS).for_each(|n| drop(scope.spawn(move || client(n)))));
        assert_eq!(twice.load(Relaxed), 0);
        failed_gets.into_inner()
    });
    println!("failed GETs: {direct} with no mesh, {meshed:?} with it");
    assert!(meshed.iter().all(|failed| failed * 2 < direct));
}
