//! What the other proxies, [`crate::haproxy`] and [`crate::nginx`], have in common.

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

use crate::setup::PORT;

pub const CONNECTIONS: u64 = 5000;
/// What HAProxy asks for: two sockets for each connection, and pipes.
pub const DESCRIPTORS: u64 = CONNECTIONS * 5 / 2 + 500;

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
