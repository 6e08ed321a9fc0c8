//! `rhumb dashboard`: a live map of who calls whom, served on loopback.
//!
//! The [`server`] has the files of `page/` built in. The page polls the [`api`], which asks the agents with the user's
//! own rights, as the other commands do.

mod api;
mod server;

use std::{
    io::{Write, stdout},
    net::{Ipv4Addr, TcpListener},
};

use crate::{admin_client::flags::AgentFlags, error::bad_input, runtime::block_on};

/// Serve a live map of who calls whom, on this machine's loopback interface
#[derive(clap::Args)]
#[command(
    after_help = "It asks the agents with your kubeconfig's rights, and runs until Ctrl-C. Nothing
is installed in the cluster. `rhumb demo --dashboard` shows it with no cluster.

Examples:
  rhumb dashboard
  rhumb dashboard --port 0"
)]
pub struct Args {
    #[command(flatten)]
    port: PortFlag,
    #[command(flatten)]
    agents: AgentFlags,
}

#[derive(clap::Args)]
pub struct PortFlag {
    /// The dashboard's port; 0 takes any that is free
    #[arg(long, default_value_t = 9442)]
    port: u16,
}

impl PortFlag {
    pub fn listen(&self) -> anyhow::Result<TcpListener> {
        TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).map_err(|error| {
            bad_input(format!(
                "cannot listen on port {}: {error}; choose another with --port",
                self.port
            ))
        })
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    serve(args.port.listen()?, args.agents)
}

/// Says where the page is, and serves it until Ctrl-C or SIGTERM.
pub fn serve(listener: TcpListener, agents: AgentFlags) -> anyhow::Result<()> {
    block_on(async {
        // A mistake in the flags or the rights is better told here than in the browser.
        api::edges(&agents).await?;
        let stopped = server::stop_signal()?;
        writeln!(stdout(), "The dashboard is at http://{}/ until Ctrl-C.", listener.local_addr()?)?;
        tokio::select! { failed = server::run(listener, agents) => failed, () = stopped => Ok(()) }
    })
}
