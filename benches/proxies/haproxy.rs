//! HAProxy, set up to be at its best: as one plain hop, or as two with mutual TLS between them.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
    process::Command,
};

use rhumb_sandbox::{Host, Process, Result};

use crate::{
    baselines::{CONNECTIONS, start},
    cpus::Cpus,
    routes,
    setup::{Mode, PORT, Setup},
};

const TLS_PORT: u16 = 8443;
/// What rhumb's agents agree on.
const CIPHER: &str = "ciphersuites TLS_AES_128_GCM_SHA256 ssl-min-ver TLSv1.3";

/// Where one HAProxy listens and whom it calls, each with the options of that line.
struct Hop<'a> {
    pod: &'a Host,
    listener: (SocketAddr, &'a str),
    servers: (Vec<SocketAddr>, &'a str),
}

pub fn plain(cpus: &Cpus, pod: &Host, dir: &Path, setup: Setup, to: &[IpAddr]) -> Result<Process> {
    let servers = Vec::from_iter(to.iter().map(|&address| (address, PORT).into()));
    Hop { pod, listener: (loopback(), ""), servers: (servers, "") }.start(cpus, dir, setup)
}

/// One in each pod. They have P-256 certificates of one root, as rhumb's pods do, and resume their sessions.
pub fn mutual(
    cpus: &Cpus,
    [client, server]: [&Host; 2],
    dir: &Path,
    setup: Setup,
) -> Result<Vec<Process>> {
    let new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    for arguments in [
        format!("req -x509 {new_key} -keyout root.key -out root.crt -subj /CN=root"),
        format!(
            "req -x509 {new_key} -keyout pod.crt.key -out pod.crt -subj /CN=pod -CA root.crt -CAkey root.key"
        ),
    ] {
        let output =
            Command::new("openssl").args(arguments.split(' ')).current_dir(dir).output()?;
        if !output.status.success() {
            return Err(
                format!("openssl failed: {}", String::from_utf8_lossy(&output.stderr)).into()
            );
        }
    }
    let tls =
        format!("ssl crt {0}/pod.crt ca-file {0}/root.crt verify required {CIPHER}", dir.display());
    let listener = (SocketAddr::from(([0; 4], TLS_PORT)), tls.as_str());
    let receiver = Hop { pod: server, listener, servers: (vec![loopback()], "") };
    let servers = (vec![(server.addresses[0], TLS_PORT).into()], tls.as_str());
    let sender = Hop { pod: client, listener: (loopback(), ""), servers };
    // Like rhumb's receiving agent, that one only relays.
    let relay = match setup.mode {
        Mode::Http1 | Mode::Http2 => Setup { mode: Mode::Tcp, ..setup },
        _ => setup,
    };
    Ok(vec![receiver.start(cpus, dir, relay)?, sender.start(cpus, dir, setup)?])
}

impl Hop<'_> {
    fn start(&self, cpus: &Cpus, dir: &Path, setup: Setup) -> Result<Process> {
        let Self { pod, listener: (listener, bind_options), servers: (servers, server_options) } =
            self;
        let (options, protocol) = match setup.mode {
            Mode::Tcp | Mode::External => ("mode tcp", ""),
            Mode::Connect => (
                "mode tcp\n option splice-auto\n option tcp-smart-accept\n option tcp-smart-connect",
                "",
            ),
            Mode::Bulk => ("mode tcp\n option splice-response", ""),
            Mode::Http1 => ("mode http\n http-reuse always", ""),
            Mode::Http2 => ("mode http\n http-reuse always", "proto h2"),
        };
        let server = |(n, to)| format!("server backend{n} {to} {protocol} {server_options}\n");
        let (servers, map) =
            (String::from_iter(servers.iter().enumerate().map(server)), dir.join("rules.map"));
        fs::write(&map, routes::haproxy_map(setup.rules))?;
        let backends = match setup.rules {
            0 => servers,
            rules => format!(
                "use_backend %[path,map_beg({})]\n{}",
                map.display(),
                routes::haproxy_backends(rules, &servers)
            ),
        };
        // What it encrypts it cannot splice.
        let buffer = if setup.mode == Mode::Bulk { "tune.bufsize 262144" } else { "" };
        let config = format!(
            "global
                 nbthread {}
                 maxconn {CONNECTIONS}
                 tune.pipesize 262144
                 {buffer}
             listen app
                 timeout connect 5s
                 timeout client 60s
                 timeout server 60s
                 {options}
                 bind {listener} {protocol} {bind_options}
                 {backends}",
            setup.workers
        );
        let stem = dir.join(format!("haproxy{}", listener.port()));
        start(
            cpus.proxy(setup.workers, "haproxy").arg("-f"),
            pod,
            (&stem, listener.port()),
            &config,
        )
    }
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], PORT).into()
}
