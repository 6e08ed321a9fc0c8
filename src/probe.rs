//! `rhumb probe`: asks for one HTTP page, for the chart's health checks.
//!
//! The image holds no other program that could.

use std::{io, path::PathBuf, time::Duration};

use anyhow::{anyhow, ensure};
use hyper::StatusCode;
use tokio::{io::AsyncReadExt, net::UnixStream, time::timeout};

use crate::{admin_client::http::get, runtime::block_on};

const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// Ask the agent in this container whether it is ready or live, as the chart's probes do
#[derive(clap::Args)]
pub struct Args {
    /// Its --admin-socket
    socket: PathBuf,
    #[arg(value_parser = ["ready", "live"])]
    page: String,
}

pub fn run(Args { socket, page }: &Args) -> anyhow::Result<()> {
    let ask = async {
        let (status, mut body) =
            get(UnixStream::connect(socket).await?, &format!("/{page}")).await?;
        let mut text = String::new();
        body.read_to_string(&mut text).await?;
        anyhow::Ok((status, text))
    };
    let reply = block_on(async { timeout(REPLY_TIMEOUT, ask).await.map_err(io::Error::from)? });
    let (status, text) =
        reply.map_err(|error| anyhow!("no agent answers at {socket:?}: {error}"))?;
    ensure!(status == StatusCode::OK, "{}", text.trim_end());
    Ok(())
}
