//! HTTP/1 conversations made from a seed, whose oracle is the run with no mesh.
//!
//! Clients follow one another on one Service, so each meets what the others have left in the pool. A
//! request's path tells the server what to do with it. `RHUMB_CONVERSATIONS=FIRST..LAST` chooses the seeds.

use std::{
    collections::BTreeMap,
    env,
    io::{ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use fastrand::Rng;
use socket2::SockRef;

use super::{SETUPS, Stage, in_setups};
use crate::support::{abort, read_head};

const CLIENTS_EACH: usize = 8;
const AT_ONCE: usize = 8;

/// What a server does with a request that leaves its connection open.
const GOES_ON: [&str; 5] = ["sized", "chunked", "slow", "interim", "early"];
/// What it does with one that is the connection's last.
const ENDS: [&str; 7] =
    ["says-close", "closes", "closes-later", "times-out", "unframed", "cut", "aborts"];

#[derive(Debug)]
struct Request {
    method: &'static str,
    manner: &'static str,
    body_bytes: usize,
    pause_before: Duration,
    /// Whether the next request is sent before this one's reply is read.
    is_pipelined: bool,
}

#[derive(Debug)]
struct Client {
    requests: Vec<Request>,
    /// Whether it closes its own direction as soon as it has sent its last request.
    half_closes: bool,
}

fn clients(seed: u64) -> Vec<Client> {
    let mut rng = Rng::with_seed(seed);
    let client = |_| {
        let count = rng.usize(1..=4);
        let request = |n| {
            let is_last = n + 1 == count;
            let manner =
                if is_last && rng.bool() { rng.choice(ENDS) } else { rng.choice(GOES_ON) }.unwrap();
            // A GET that is hung up on is sent again, which is among the known differences.
            let method = if manner == "aborts" {
                "POST"
            } else {
                rng.choice(["GET", "POST", "POST", "PUT"]).unwrap()
            };
            Request {
                method,
                manner,
                body_bytes: if method == "GET" { 0 } else { rng.choice([0, 5, 70_000]).unwrap() },
                pause_before: Duration::from_millis(rng.choice([0, 0, 0, 1, 20, 70]).unwrap()),
                is_pipelined: !is_last && rng.u8(..4) == 0,
            }
        };
        Client { requests: (0..count).map(request).collect(), half_closes: rng.u8(..5) == 0 }
    };
    (0..CLIENTS_EACH).map(client).collect()
}

/// What a server sends for the request at `path`.
fn reply(path: &str, manner: &str) -> String {
    let sized =
        |fields| format!("HTTP/1.1 200 OK\r\n{fields}Content-Length: {}\r\n\r\n{path}", path.len());
    match manner {
        "chunked" => format!(
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n{path}\r\n0\r\n\r\n",
            path.len()
        ),
        "interim" => format!("HTTP/1.1 103 Early Hints\r\n\r\n{}", sized("")),
        "says-close" => sized("Connection: close\r\n"),
        "unframed" => format!("HTTP/1.1 200 OK\r\n\r\n{path}"),
        "cut" => format!("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{path}"),
        "aborts" => String::new(),
        _ => sized(""),
    }
}

fn serve(mut stream: TcpStream, served: &Mutex<BTreeMap<String, usize>>) -> Option<()> {
    let pause = |millis| thread::sleep(Duration::from_millis(millis));
    // Otherwise an abort discards a reply that is waiting for an ACK, with no mesh too, and only sometimes.
    stream.set_nodelay(true).ok()?;
    loop {
        let head = read_head(&stream)?;
        let path = head.split(' ').nth(1)?;
        let [_, _, manner, length] = path.split('/').collect::<Vec<_>>()[..] else { return None };
        let reply = reply(path, manner);
        *served.lock().unwrap().entry(path.into()).or_default() += 1;
        let (early, late) = reply.split_at(if manner == "early" { reply.len() } else { 0 });
        stream.write_all(early.as_bytes()).ok()?;
        stream.read_exact(&mut vec![0; length.parse().ok()?]).ok()?;
        pause(if manner == "slow" { 15 } else { 0 });
        stream.write_all(late.as_bytes()).ok()?;
        match manner {
            "aborts" => abort(stream),
            "closes" => pause(2),
            "closes-later" => pause(20),
            "times-out" => {
                pause(10);
                stream.write_all(b"HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n").ok()?;
            }
            _ if ENDS.contains(&manner) => {}
            _ => continue,
        }
        return None;
    }
}

/// All that the client reads, and how that ends if it waits for the end.
fn converse(
    mut stream: TcpStream,
    n: usize,
    client: &Client,
) -> (String, Option<Result<(), ErrorKind>>) {
    let (mut heard, mut owed) = (Vec::new(), 0);
    for (i, Request { method, manner, body_bytes, pause_before, is_pipelined }) in
        client.requests.iter().enumerate()
    {
        thread::sleep(*pause_before);
        let path = format!("/{n}.{i}/{manner}/{body_bytes}");
        let head = format!("{method} {path} HTTP/1.1\r\nContent-Length: {body_bytes}\r\n\r\n");
        let half_closes = client.half_closes && i + 1 == client.requests.len();
        // The FIN goes with the request's end. After the reply, it would say that the client has left, and what
        // the server sent next would have nobody to go to.
        let _ = SockRef::from(&stream).set_tcp_cork(half_closes);
        let _ = stream.write_all(&[head.as_bytes(), &vec![b'.'; *body_bytes]].concat());
        if half_closes {
            let _ = stream.shutdown(Shutdown::Write);
        }
        owed += reply(&path, manner).len() as u64;
        if !is_pipelined {
            let _ = (&stream).take(std::mem::take(&mut owed)).read_to_end(&mut heard);
        }
    }
    let expects_end = client.half_closes || ENDS.contains(&client.requests.last().unwrap().manner);
    let end =
        expects_end.then(|| stream.read_to_end(&mut heard).map(drop).map_err(|error| error.kind()));
    (String::from_utf8(heard).unwrap(), end)
}

/// What each client heard, and how often the servers saw each request.
fn play(stage: &Stage, service: usize, seed: u64) -> String {
    let served = Arc::new(Mutex::new(BTreeMap::new()));
    for backend in 0..stage.backends.len() {
        let served = served.clone();
        stage.serve((backend, service), move |stream| _ = serve(stream, &served));
    }
    let heard = clients(seed)
        .into_iter()
        .enumerate()
        .map(|(n, client)| format!("{:?}\n", converse(stage.connect(service), n, &client)));
    let heard: String = heard.collect();
    // A request that can be repeated may be, if it meets a connection that another client's request closed.
    let posts = clients(seed).into_iter().enumerate().flat_map(|(n, client)| {
        let posts =
            client.requests.into_iter().enumerate().filter(|(_, request)| request.method == "POST");
        posts.map(move |(i, request)| format!("/{n}.{i}/{}/{}", request.manner, request.body_bytes))
    });
    let served = served.lock().unwrap();
    format!("{heard}{:?}", posts.map(|path| served.get(&path).copied()).collect::<Vec<_>>())
}

#[test]
fn generated_conversations_go_as_with_no_mesh() {
    let range = env::var("RHUMB_CONVERSATIONS").unwrap_or("0..64".into());
    let (first, last) = range.split_once("..").expect("RHUMB_CONVERSATIONS is FIRST..LAST");
    let seeds: Vec<u64> = (first.parse().unwrap()..last.parse().unwrap()).collect();
    for (seeds, backends) in seeds.chunks(32).zip([1, 2].into_iter().cycle()) {
        let seen = in_setups(SETUPS, backends, &vec!["http"; seeds.len()], |stage| {
            let (stage, numbered) = (&*stage, Vec::from_iter(seeds.iter().enumerate()));
            let together = |some: &[(usize, &u64)]| {
                thread::scope(|scope| {
                    let playing: Vec<_> = some
                        .iter()
                        .map(|&(n, &seed)| scope.spawn(move || play(stage, n, seed)))
                        .collect();
                    playing.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
                })
            };
            numbered.chunks(AT_ONCE).flat_map(together).collect::<Vec<_>>()
        });
        for (n, seed) in seeds.iter().enumerate() {
            for (setup, meshed) in SETUPS.iter().zip(&seen).skip(1) {
                for (client, (direct, meshed)) in
                    seen[0][n].lines().zip(meshed[n].lines()).enumerate()
                {
                    assert_eq!(
                        meshed,
                        direct,
                        "seed {seed}, {setup:?}, {:?}",
                        clients(*seed).get(client)
                    );
                }
            }
        }
    }
}
