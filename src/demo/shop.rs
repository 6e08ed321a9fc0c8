//! `rhumb demo --dashboard`: the dashboard of a small shop, in which one pod fails its checkouts.

use std::{
    env,
    io::{Write, stdout},
    net::TcpListener,
    process::Command,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::anyhow;
use rhumb_sandbox::{Agent, EXCLUDED, Shop};

use crate::{
    admin_client::{conn::Address, flags::AgentFlags},
    dashboard,
};

const ROUND_INTERVAL: Duration = Duration::from_millis(250);
/// The calls stop after about an hour.
const ROUNDS: u32 = 14_400;

const INTRODUCTION: &str = "\
A small shop in a sealed network, built just now, with the real agent and real
calls. Its servers are stand-ins. One pod of the front end fails its checkouts.";

/// `listener` is from before the process was sealed, so that a browser can reach it.
pub fn run(listener: TcpListener) -> anyhow::Result<()> {
    writeln!(stdout(), "{INTRODUCTION}\n")?;
    let shop = Shop::new().map_err(|error| anyhow!(error))?;
    let mut pool = shop.open_pool().map_err(|error| anyhow!(error))?;
    let socket = shop.cluster.scratch.path().join("admin");
    let admin = format!("--admin-socket={}", socket.display());
    let flags = ["--exclude-cidr", EXCLUDED, "--mtls=permissive", &admin];
    let rhumb = env::current_exe()?;
    let agent = Agent::start(Command::new(&rhumb), &shop.cluster, &shop.enrolled(), &flags);
    let _agent = agent.map_err(|error| anyhow!(error))?;
    let (rhumb, at) = (rhumb.display(), socket.display());
    writeln!(
        stdout(),
        "In another terminal, try `stat`, `edges` or `tap --requests`:\n  {rhumb} stat --agent {at}\n"
    )?;

    let (stop, stopped) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let shop = &shop;
        scope.spawn(move || {
            for round in 0..ROUNDS {
                // A call that fails shows on the map.
                let _ = shop.call_everything(round % 4 != 0);
                pool.iter_mut().for_each(|connection| drop(connection.get("/")));
                if stopped.recv_timeout(ROUND_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        });
        let served = dashboard::serve(listener, AgentFlags::at(Address::Unix(socket.clone())));
        drop(stop);
        served
    })
}
