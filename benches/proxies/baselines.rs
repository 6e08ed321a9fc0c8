//! nginx, set up to be at its best as a proxy and as the backend, and what [`crate::haproxy`] shares with it.

use std::{
    fs,
    fs::File,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
    process::Command,
    thread,
    time::Duration,
};

use rhumb_capture::nft::{Action, Chain, Hook, Match, Nftables, Rule, Table};
use rhumb_sandbox::{Host, Process, Result};

use crate::{
    cpus::Cpus,
    setup::{Mode, PORT, Setup},
};

pub const CONNECTIONS: u64 = 5000;
/// What HAProxy asks for: two sockets for each connection, and pipes.
pub const DESCRIPTORS: u64 = CONNECTIONS * 5 / 2 + 500;
const BULK_BYTES: usize = 16 << 20;
const KEEP: &str = "keepalive_requests 1000000000; keepalive_timeout 1h;";

/// If `is_routed`, it fails any request that lacks the header of the right rule.
pub fn backend(
    cpus: &Cpus,
    host: &Host,
    dir: &Path,
    mode: Mode,
    is_routed: bool,
) -> Result<Process> {
    if mode == Mode::Bulk {
        fs::write(dir.join("bulk"), vec![b'x'; BULK_BYTES])?;
    }
    let server = format!(
        "server {{
             listen {PORT} backlog=4096 {};
             location / {{ {} return 200 'Hello from the backend.'; }}
             location /bulk {{ root {}; sendfile on; }}
         }}",
        if mode == Mode::Http2 { "http2" } else { "" },
        if is_routed { "if ($http_x_rule != 9) { return 500; }" } else { "" },
        dir.display()
    );
    start(
        cpus.backend("nginx").arg("-c"),
        host,
        (&dir.join(host.name.replace('/', "-")), PORT),
        &nginx_file(dir, "", &server),
    )
}

/// A process for each worker, with no master, so that each can be timed and ended.
pub fn nginx(
    cpus: &Cpus,
    pod: &Host,
    dir: &Path,
    setup: Setup,
    to: IpAddr,
) -> Result<Vec<Process>> {
    let listen = format!("listen 127.0.0.1:{PORT} reuseport backlog=4096");
    let http = |flag: &str, pass: &str| {
        let servers = format!(
            "upstream app {{ server {to}:{PORT}; keepalive 256; {KEEP} }}
             server {{ {listen} {flag}; location / {{ {pass} }} }}"
        );
        nginx_file(dir, "", &servers)
    };
    let stream = |options: &str| {
        nginx_file(
            dir,
            &format!("stream {{ server {{ {listen}; {options} proxy_pass {to}:{PORT}; }} }}"),
            "",
        )
    };
    let config = match setup.mode {
        Mode::Http1 => http(
            "",
            "proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection '';",
        ),
        // Its gRPC module is nginx's only way to speak HTTP/2 to a backend.
        Mode::Http2 => http("http2", "grpc_pass grpc://app;"),
        // It cannot splice.
        Mode::Bulk => stream("proxy_buffer_size 256k;"),
        Mode::Tcp | Mode::External | Mode::Connect => stream(""),
    };
    let worker = |n| {
        start(
            cpus.proxy(setup.workers, "nginx").arg("-c"),
            pod,
            (&dir.join(format!("nginx{n}")), PORT),
            &config,
        )
    };
    (0..setup.workers).map(worker).collect()
}

/// Sends a pod's connections to `address` to its own loopback, as rhumb's rules do.
pub fn redirect(pod: &Host, address: IpAddr) -> Result<()> {
    let listener = SocketAddr::from((Ipv4Addr::LOCALHOST, PORT));
    let rules = vec![Rule(vec![Match::To(address.into())], Action::Redirect(listener))];
    let chains = vec![Chain::new("capture", Hook::NatOutput, -110, rules)];
    Ok(pod.run(Nftables::open)?.apply(Table {
        name: "sidecar".into(),
        chains,
        ..Table::default()
    })?)
}

fn nginx_file(dir: &Path, stream: &str, http: &str) -> String {
    let dir = dir.display();
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {dir}/{kind};"));
    format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
         daemon off; master_process off; user root; pid {dir}/nginx.pid; error_log stderr;
         events {{ worker_connections {}; }}
         {stream}
         http {{ access_log off; {KEEP} {} {http} }}",
        CONNECTIONS * 2,
        temp_paths.concat()
    )
}

/// Runs a program on a configuration, and waits until it listens on this port.
pub fn start(
    command: &mut Command,
    host: &Host,
    (stem, port): (&Path, u16),
    config: &str,
) -> Result<Process> {
    let (file, log) = (stem.with_extension("conf"), stem.with_extension("log"));
    fs::write(&file, config)?;
    let mut process = host.spawn(command.arg(file).stderr(File::create(&log)?))?;
    for _ in 0..500 {
        thread::sleep(Duration::from_millis(20));
        if process.0.try_wait()?.is_some() {
            break;
        }
        if host.connect((Ipv4Addr::LOCALHOST, port)).is_ok() {
            return Ok(process);
        }
    }
    Err(format!("{command:?} did not start:\n{}", fs::read_to_string(log)?).into())
}
