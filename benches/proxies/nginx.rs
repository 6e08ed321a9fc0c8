//! nginx, set up to be at its best: as a proxy, and as the backend.

use std::{fs, net::IpAddr, path::Path};

use rhumb_sandbox::{Host, Process, Result};

use crate::{
    baselines::{CONNECTIONS, start},
    cpus::Cpus,
    setup::{Mode, PORT, Setup},
};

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
pub fn proxy(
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
