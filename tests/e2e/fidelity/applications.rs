//! The servers and clients that applications are built on: uWSGI, gunicorn, nginx, Node and grpcio.

use std::{
    fs,
    io::{BufRead, BufReader, Lines, Read, Write},
    net::SocketAddr,
    process::{ChildStdout, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{Host, Process};
use rustix::process::{Pid, Signal, kill_process};

use super::{
    SETUPS, Stage, in_setups,
    programs::{carried_as, start},
};
use crate::support::{eventually, read_head, run};

const APPS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/fidelity/apps");

/// Sends bursts of requests on a few kept-alive connections, and prints how many got each reply.
const NODE_CLIENT: &str = "
const http = require('http'), agent = new http.Agent({keepAlive: true, maxSockets: 4}), seen = {};
const call = method => new Promise(done => http.request(process.argv[1], {agent, method}, reply => {
    let text = '';
    reply.on('data', part => text += part).on('end', () => done(text));
}).on('error', error => done(error.code)).end(method == 'POST' ? 'body' : undefined));
(async () => {
    for (let burst = 0; burst < 10; burst++) {
        const calls = Array.from({length: 20}, (_, n) => call(n % 2 ? 'GET' : 'POST'));
        for (const text of await Promise.all(calls)) seen[text] = (seen[text] || 0) + 1;
        await new Promise(go => setTimeout(go, burst * 15));
    }
    console.log(Object.entries(seen).sort().join(' '));
    agent.destroy();
})()";
const NODE_SERVER: &str = "
require('http').createServer((request, reply) => {
    let length = 0;
    request.on('data', part => length += part.length).on('end', () => reply.end(`${request.method} ${length}`));
}).listen(7000)";

fn command(program: &str, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).current_dir(APPS).env("PYTHONDONTWRITEBYTECODE", "1");
    command.env("no_proxy", "*");
    command
}

/// Debian's packages are for its own Python, which need not be the first on the path.
pub fn python(arguments: &str) -> Command {
    command("/usr/bin/python3", arguments)
}

fn nginx(stage: &Stage, name: &str, http: &str) -> Command {
    let folder = stage.cluster.scratch.path();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"));
    let config = format!(
        "daemon off; master_process off; user root; pid {name}.pid; events {{}} http {{ access_log off; {} {http} }}",
        temporary.concat()
    );
    fs::write(folder.join(name), config).unwrap();
    command("nginx", &format!("-e stderr -p {} -c {name}", folder.display()))
}

/// Sends each POST on a new connection, and counts those that fail.
fn failed_posts(client: &Host, to: SocketAddr, count: usize) -> usize {
    let post = || {
        let mut stream = client.connect(to).ok()?;
        stream.write_all(b"POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 4\r\n\r\nbody").ok()?;
        read_head(&stream)?;
        let mut body = [0; 6];
        stream.read_exact(&mut body).ok().filter(|()| body == *b"POST 4")
    };
    (0..count).filter(|_| post().is_none()).count()
}

/// Calls a server with one-shot clients, and if it keeps connections alive with Node and through nginx too.
fn fails_no_request(server: impl Fn(&Stage) -> Command + Sync, posts: usize, keeps_alive: bool) {
    in_setups(SETUPS, 1, &["http"], |stage| {
        let mut server = start(stage, server(stage).stdout(Stdio::null()));
        let service = stage.service(0);
        assert_eq!(failed_posts(&stage.client, service, posts), 0, "{:?}", stage.setup);
        if keeps_alive {
            let proxy = format!(
                "upstream app {{ server {service}; keepalive 4; }} server {{ listen 8080; location / {{ \
                 proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ''; }} }}"
            );
            let _proxy = stage.client.spawn(&mut nginx(stage, "client", &proxy)).unwrap();
            eventually("nginx listens", || stage.client.connect(([127, 0, 0, 1], 8080)).is_ok());
            for url in [format!("http://{service}/"), "http://127.0.0.1:8080/".into()] {
                assert_eq!(
                    run(&stage.client, "node", &["-e", NODE_CLIENT, &url]),
                    "GET 0,100 POST 4,100\n"
                );
            }
        }
        carried_as(stage, "http1");
        // This lets a server stop its own workers.
        kill_process(Pid::from_child(&server.0), Signal::INT).unwrap();
        server.0.wait().unwrap();
    });
}

#[test]
fn uwsgi_which_closes_without_saying_so_fails_no_post() {
    fails_no_request(
        |_| command("uwsgi_python3", "--http-socket :7000 --wsgi-file wsgi.py"),
        1000,
        false,
    );
}

#[test]
fn gunicorn_fails_no_request_with_either_kind_of_worker() {
    for workers in ["-k sync", "-k gthread --threads 4"] {
        fails_no_request(
            |_| command("gunicorn", &format!("-b 0.0.0.0:7000 {workers} wsgi")),
            100,
            true,
        );
    }
}

#[test]
fn nginx_which_limits_each_connection_fails_no_request() {
    let http = "map $content_length $length { '' 0; default $content_length; } keepalive_requests 7; \
                server { listen 7000; location / { return 200 '$request_method $length'; } }";
    fails_no_request(|stage| nginx(stage, "server", http), 200, true);
}

#[test]
fn node_fails_no_request() {
    let server = |_: &Stage| {
        let mut node = Command::new("node");
        node.args(["-e", NODE_SERVER]);
        node
    };
    fails_no_request(server, 200, true);
}

#[test]
fn nginx_answers_a_query_that_is_not_a_uri_over_http2() {
    let seen = in_setups(SETUPS, 1, &["http"], |stage| {
        let http = "server { listen 7000 http2; location / { return 200 $request_uri; } }";
        let _server = start(stage, &mut nginx(stage, "server", http));
        let url = format!("http://{}/a?q=\"<b>\"", stage.service(0));
        run(&stage.client, "curl", &["-sS", "--http2-prior-knowledge", &url])
    });
    assert_eq!(seen, ["/a?q=\"<b>\""; 3]);
}

/// A program in a pod, and the lines that it prints.
struct Talker {
    process: Process,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Talker {
    fn new(pod: &Host, arguments: &str) -> Self {
        let mut command = python(&format!("rpc.py {arguments}"));
        let mut process = pod
            .spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()))
            .unwrap();
        Self { lines: BufReader::new(process.0.stdout.take().unwrap()).lines(), process }
    }

    fn server(stage: &Stage, backend: usize, manner: &str) -> Self {
        let pod = &stage.backends[backend];
        let server = Self::new(pod, &format!("serve [::]:7000 {manner}"));
        eventually("it listens", || !run(pod, "ss", &["-Hltn", "sport = 7000"]).is_empty());
        server
    }

    fn line(&mut self) -> String {
        self.lines.next().map(Result::unwrap).unwrap_or_default()
    }

    fn freeze(&self) {
        kill_process(Pid::from_child(&self.process.0), Signal::STOP).unwrap();
    }
}

#[test]
fn a_grpc_call_that_waits_for_ready_outlasts_a_server_that_starts_late_or_restarts() {
    in_setups(SETUPS, 1, &["grpc"], |stage| {
        let targets = [stage.service(0), (stage.backends[0].addresses[0], 7000).into()];
        let mut clients =
            targets.map(|target| Talker::new(&stage.client, &format!("wait {target}")));
        for _ in 0..2 {
            for client in &mut clients {
                writeln!(client.process.0.stdin.as_ref().unwrap()).unwrap();
            }
            thread::sleep(Duration::from_secs(2));
            let server = Talker::server(stage, 0, "tolerant");
            assert_eq!(clients.each_mut().map(Talker::line), ["OK"; 2], "{:?}", stage.setup);
            drop(server);
            // grpcio looks at an idle connection only every five seconds.
            thread::sleep(Duration::from_secs(6));
        }
    });
}

#[test]
fn a_grpc_client_that_balances_by_itself_passes_over_a_member_that_is_not_listening() {
    let seen = in_setups(SETUPS, 3, &["grpc"], |stage| {
        let _servers = [0, 2].map(|backend| Talker::server(stage, backend, "tolerant"));
        let members: Vec<_> =
            stage.backends.iter().map(|pod| format!("{}:7000", pod.addresses[0])).collect();
        Talker::new(&stage.client, &format!("spread {}", members.join(","))).line()
    });
    assert_eq!(seen, ["{'OK': 100}"; 3]);
}

#[test]
fn a_grpc_clients_pings_find_a_frozen_server() {
    in_setups(SETUPS, 1, &["grpc"], |stage| {
        let server = Talker::server(stage, 0, "tolerant");
        let mut client = Talker::new(&stage.client, &format!("hold {} pinging", stage.service(0)));
        assert_eq!(client.line(), "held");
        server.freeze();
        // Unnoticed, the call would end as DEADLINE_EXCEEDED.
        let end = client.line();
        assert!(end.starts_with("UNAVAILABLE"), "{:?}: {end}", stage.setup);
    });
}

#[test]
fn a_grpc_servers_pings_find_a_frozen_client() {
    in_setups(SETUPS, 1, &["grpc"], |stage| {
        let mut server = Talker::server(stage, 0, "pinging");
        let mut client = Talker::new(&stage.client, &format!("hold {} quiet", stage.service(0)));
        assert_eq!(client.line(), "held");
        client.freeze();
        let start = Instant::now();
        assert_eq!(server.line(), "ended");
        assert!(start.elapsed() < Duration::from_secs(30), "only the call's deadline ended it");
    });
}

#[test]
fn a_grpc_client_that_pings_too_often_is_told_so_by_its_server() {
    in_setups(SETUPS, 1, &["grpc"], |stage| {
        let _server = Talker::server(stage, 0, "strict");
        let output = stage
            .client
            .output(&mut python(&format!("rpc.py hold {} pinging", stage.service(0))))
            .unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(
            log.contains("ENHANCE_YOUR_CALM") && log.contains("too_many_pings"),
            "{:?}: {log}",
            stage.setup
        );
    });
}

#[test]
fn http2_peers_learn_each_others_settings_and_use_what_those_allow() {
    let seen = in_setups(SETUPS, 1, &["http"], |stage| {
        let _server = start(stage, &mut python("peers.py serve 7000"));
        let output = stage
            .client
            .output(&mut python(&format!("peers.py call {} 7000", stage.service(0).ip())));
        String::from_utf8(output.unwrap().stdout).unwrap()
    });
    let learnt = "limit 5000, connect 1\nprotocol none, limit 7000\nprotocol websocket, limit 7000\npushed\n";
    assert_eq!(seen, [learnt; 3]);
}
