//! What an HTTP connection as a whole tells its two ends, though its requests are balanced.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use super::{
    MESHED, SETUPS, Setup, Stage,
    frames::{Event, answer, encode},
    guards::{http2, next},
    http1::{GET, OK},
    http2::{reply, request},
    in_setups,
    script::End,
};
use crate::support::{abort, accept, carries, ending, eventually, expect, read_head};

const POST: &str = "POST / HTTP/1.1\r\nContent-Length: 0\r\n\r\n";
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

fn scale_to_zero(stage: &mut Stage) {
    stage.cluster.services.iter_mut().for_each(|service| service.endpoints.clear());
    stage.publish();
}

#[test]
fn what_a_server_does_after_its_reply_reaches_the_client_that_it_was_for() {
    in_setups(SETUPS, 1, &["http"], |stage| {
        let listener = stage.listen(0, 0);
        for idle in [0, 2, 200].map(Duration::from_millis) {
            for (last_words, end) in [
                ("", None),
                ("HTTP/1.1 408 \r\n\r\n", None),
                ("", Some(ErrorKind::ConnectionReset)),
            ] {
                let mut client = stage.connect(0);
                client.write_all(GET.as_bytes()).unwrap();
                let mut server = accept(&listener);
                expect(&server, GET);
                carries(&server, &client, OK);
                thread::sleep(idle);
                server.write_all(last_words.as_bytes()).unwrap();
                if end.is_some() {
                    abort(server)
                } else {
                    drop(server)
                }
                expect(&client, last_words);
                assert_eq!(ending(&client), end, "{:?}", stage.setup);
            }
        }
    });
}

#[test]
fn a_post_never_meets_a_connection_that_its_server_is_about_to_close() {
    // A server that closes after so many requests, or so many idle milliseconds, and does not say so.
    for (requests, idle) in [(1, 1000), (2, 1000), (5, 1000), (1000, 30)] {
        in_setups(MESHED, 2, &["http"], |stage| {
            for backend in 0..2 {
                stage.serve((backend, 0), move |mut stream| {
                    for n in 0..requests {
                        stream
                            .set_read_timeout((n > 0).then_some(Duration::from_millis(idle)))
                            .unwrap();
                        if read_head(&stream).is_none() || stream.write_all(OK.as_bytes()).is_err()
                        {
                            break;
                        }
                    }
                    thread::sleep(Duration::from_millis(5));
                });
            }
            for n in 0..150 {
                let mut client = stage.connect(0);
                client.write_all(if n % 3 == 0 { POST } else { GET }.as_bytes()).unwrap();
                expect(&client, OK);
                thread::sleep(Duration::from_millis(if idle == 30 && n % 3 == 2 { 30 } else { 0 }));
            }
        });
    }
}

#[test]
fn a_post_that_follows_a_get_does_not_inherit_a_connection_that_others_have_used_up() {
    in_setups(SETUPS, 1, &["http"], |stage| {
        stage.serve((0, 0), |mut stream| {
            for _ in 0..5 {
                let _ = read_head(&stream).map(|_| stream.write_all(OK.as_bytes()));
            }
            thread::sleep(Duration::from_millis(5));
        });
        for _ in 0..100 {
            let mut client = stage.connect(0);
            for request in [GET, POST] {
                client.write_all(request.as_bytes()).unwrap();
                expect(&client, OK);
            }
        }
    });
}

#[test]
fn two_clients_never_wait_for_each_others_single_connection_server() {
    in_setups(MESHED, 2, &["http"], |stage| {
        for listener in [0, 1].map(|backend| stage.listen(backend, 0)) {
            thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    while read_head(&stream).is_some() && stream.write_all(OK.as_bytes()).is_ok() {}
                }
            });
        }
        thread::scope(|scope| {
            for mut client in [stage.connect(0), stage.connect(0)] {
                scope.spawn(move || {
                    for _ in 0..30 {
                        client.write_all(GET.as_bytes()).unwrap();
                        expect(&client, OK);
                    }
                });
            }
        });
    });
}

#[test]
fn a_kept_alive_clients_posts_are_balanced_and_seldom_need_a_new_connection() {
    in_setups(MESHED, 3, &["http"], |stage| {
        let counts = [0, 1, 2].map(|backend| {
            let connections = Arc::new(AtomicUsize::new(0));
            let own = connections.clone();
            stage.serve((backend, 0), move |mut stream| {
                own.fetch_add(1, Relaxed);
                while read_head(&stream).is_some() && stream.write_all(OK.as_bytes()).is_ok() {}
            });
            connections
        });
        let mut client = stage.connect(0);
        for _ in 0..2000 {
            client.write_all(POST.as_bytes()).unwrap();
            expect(&client, OK);
        }
        let counts = counts.map(|count| count.load(Relaxed));
        assert!(counts.iter().all(|count| (1..60).contains(count)), "{counts:?}");
    });
}

#[test]
fn a_server_that_serves_one_connection_at_a_time_is_not_blocked_by_its_callers_last() {
    in_setups(SETUPS, 1, &["http"], |stage| {
        let listener = stage.listen(0, 0);
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                while read_head(&stream).is_some() && stream.write_all(OK.as_bytes()).is_ok() {}
            }
        });
        let ask = |request: &str| {
            let mut client = stage.connect(0);
            // Less than the time for which a pool keeps an idle connection.
            client.set_read_timeout(Some(Duration::from_millis(3500))).unwrap();
            client.write_all(request.as_bytes()).unwrap();
            client
        };
        let requests = [GET, POST, POST, GET, "GET / HTTP/1.0\r\n\r\n", POST];
        for request in requests {
            expect(&ask(request), OK);
        }
        // Each client now leaves only once the next one is waiting.
        let mut last = ask(GET);
        expect(&last, OK);
        for request in &requests[2..] {
            let next = ask(request);
            thread::sleep(Duration::from_millis(100));
            drop(last);
            expect(&next, OK);
            last = next;
        }
    });
}

#[test]
fn open_connections_outlast_their_services_last_endpoint() {
    in_setups(SETUPS, 1, &["http", "grpc"], |stage| {
        stage.serve((0, 0), |mut stream| {
            while read_head(&stream).is_some() && stream.write_all(OK.as_bytes()).is_ok() {}
        });
        stage.serve((0, 1), |stream| answer(stream, || ()));
        let (mut http1, (wire, heard)) = (stage.connect(0), http2(stage.connect(1), End::Client));
        for (id, message) in [(1, GET), (3, POST), (5, GET), (7, "GET / HTTP/1.0\r\n\r\n")] {
            http1.write_all(message.as_bytes()).unwrap();
            expect(&http1, OK);
            wire.send(id, &request("POST", "", true));
            assert_eq!([next(&heard), next(&heard), next(&heard)][0], reply(200, "", false));
            if id == 1 {
                scale_to_zero(stage);
                // Longer than the agent takes to let go of connections to endpoints that have gone.
                thread::sleep(Duration::from_millis(2500));
            }
        }
    });
}

#[test]
fn an_http2_client_is_greeted_only_by_a_server_that_is_there() {
    let seen = in_setups(SETUPS, 1, &["grpc"; 3], |stage| {
        stage.serve((0, 1), |mut stream| _ = stream.read(&mut [0; 999]));
        stage.serve((0, 2), |mut stream| {
            read_head(&stream);
            stream.write_all(b"HTTP/1.1 400 Bad\r\n\r\n").unwrap();
            let _ = stream.shutdown(std::net::Shutdown::Write);
            ending(&stream);
        });
        let greeting = |to| {
            let mut heard = Vec::new();
            let _ = stage.client.connect(to).and_then(|mut client| {
                client.write_all(PREFACE)?;
                client.take(30).read_to_end(&mut heard)
            });
            heard.escape_ascii().to_string()
        };
        [
            (stage.backends[0].addresses[0], 7000).into(),
            stage.service(0),
            stage.service(1),
            stage.service(2),
        ]
        .map(greeting)
    });
    assert_eq!(seen, [["", "", "", "HTTP/1.1 400 Bad\\r\\n\\r\\n"]; 3]);
}

#[test]
fn an_idle_http2_client_learns_that_its_server_has_closed() {
    in_setups(SETUPS, 1, &["grpc"], |stage| {
        let listener = stage.listen(0, 0);
        let (wire, heard) = http2(stage.connect(0), End::Client);
        let (server, asked) = http2(accept(&listener), End::Server);
        wire.send(1, &request("GET", "", true));
        next(&asked);
        server.send(1, &reply(200, "", true));
        next(&heard);
        drop(listener);
        server.close();
        let ended = heard.recv_timeout(Duration::from_secs(10)).map(drop);
        assert_eq!(ended, Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
    });
}

#[test]
fn each_client_gets_the_one_stream_that_a_server_allows_a_connection() {
    const CLIENTS: usize = 20;
    in_setups(SETUPS, 1, &["grpc"], |stage| {
        let (served, all_served) =
            (Arc::new(AtomicUsize::new(0)), Arc::new(Barrier::new(CLIENTS + 1)));
        let (count, barrier) = (served.clone(), all_served.clone());
        stage.serve((0, 0), move |mut stream| {
            thread::sleep(Duration::from_millis(100));
            stream.write_all(b"\0\0\x06\x04\0\0\0\0\0\0\x03\0\0\0\x01").unwrap();
            let (_wire, heard) = http2(stream, End::Server);
            if heard.recv().is_ok() {
                count.fetch_add(1, Relaxed);
                barrier.wait();
            }
        });
        let open = |_| {
            let client = http2(stage.connect(0), End::Client);
            client.0.send(1, &request("POST", "", false));
            client
        };
        let _clients: Vec<_> = (0..CLIENTS).map(open).collect();
        eventually("all are served", || served.load(Relaxed) == CLIENTS);
        all_served.wait();
    });
}

#[test]
fn a_server_that_needs_a_request_before_it_sends_its_settings_gets_one() {
    in_setups(SETUPS, 1, &["grpc"], |stage| {
        stage.serve((0, 0), |stream| {
            let mut seen = [0; 500];
            // The last byte of the request is that of its one field.
            eventually("a request comes", || {
                stream.peek(&mut seen).is_ok_and(|count| seen[..count].contains(&b'~'))
            });
            answer(stream, || ());
        });
        let (wire, heard) = http2(stage.connect(0), End::Client);
        wire.send(1, &request("POST", "", false));
        wire.send(1, &Event::Data(super::script::Text(b"~".into())));
        wire.send(1, &Event::Done);
        assert_eq!(next(&heard), reply(200, "", false));
    });
}

#[test]
fn a_get_whose_new_connection_is_reset_is_sent_again_in_both_versions_and_a_post_is_not() {
    for method in ["GET", "POST"] {
        in_setups(MESHED, 1, &["http", "grpc"], |stage| {
            let seen = [0, 1].map(|n| {
                let requests = Arc::new(AtomicUsize::new(0));
                let own = requests.clone();
                stage.serve((0, n), move |mut stream: TcpStream| {
                    match (n, own.fetch_add(1, Relaxed)) {
                        (0, 0) => {
                            read_head(&stream);
                            abort(stream);
                        }
                        (_, 0) => {
                            stream.write_all(&PREFACE[24..]).unwrap();
                            let mut head = [0; 9];
                            stream.read_exact(&mut [0; 24]).unwrap();
                            while stream.read_exact(&mut head).is_ok() && head[3] != 1 {
                                stream.read_exact(&mut vec![0; head[2].into()]).unwrap();
                            }
                            abort(stream);
                        }
                        (0, _) => _ = read_head(&stream).map(|_| stream.write_all(OK.as_bytes())),
                        _ => answer(stream, || ()),
                    }
                });
                if n == 0 {
                    let mut client = stage.connect(0);
                    client.write_all(format!("{method} / HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
                    return read_head(&client).is_some();
                }
                let (wire, heard) = http2(stage.connect(1), End::Client);
                wire.send(1, &request(method, "", true));
                next(&heard) == reply(200, "", false)
            });
            assert_eq!(seen, [method == "GET"; 2], "{method}");
        });
    }
}

#[test]
fn a_ping_waits_for_a_frozen_server_only_while_the_client_has_a_call_there() {
    const PING: u8 = 6;
    in_setups([Setup::Client], 2, &["grpc"], |stage| {
        stage.serve((0, 0), |mut stream| {
            stream.write_all(&PREFACE[24..]).unwrap();
            let _ = std::io::copy(&mut stream, &mut std::io::sink());
        });
        stage.serve((1, 0), |stream| answer(stream, || ()));
        let mut client = stage.connect(0);
        client.write_all(PREFACE).unwrap();
        let streams = || (1..80).step_by(2);
        let is_answered = |mut client: &TcpStream| {
            let mut head = [0; 9];
            while client.read_exact(&mut head).is_ok() {
                client.read_exact(&mut vec![0; head[2].into()]).unwrap();
                if head[3..5] == [PING, 1] {
                    return true;
                }
            }
            false
        };
        streams()
            .for_each(|id| client.write_all(&encode(1, 4, id, b"\x83\x86\x84\x01\x01a")).unwrap());
        thread::sleep(Duration::from_secs(2));
        client.write_all(&encode(PING, 0, 0, &[0; 8])).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        assert!(!is_answered(&client));
        streams().for_each(|id| client.write_all(&encode(3, 0, id, &[0, 0, 0, 8])).unwrap());
        client.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        assert!(is_answered(&client));
    });
}
