//! `rhumb cleanup`: removes what agents have left on a node.
//!
//! `rhumb-capture` does the removing. With `--daemon-set` it is the chart's uninstall hook instead.

use std::{
    io::{Write, stdout},
    path::PathBuf,
};

use rhumb_capture::{Error, Removed, cni::Installation};
use rhumb_destination::Name;

use crate::{error::bad_input, flags::PodFlag, runtime::block_on};

/// Remove every rule and file that agents have left on this node and in its pods
#[derive(clap::Args)]
#[command(after_help = "Run it in the node's network namespace, after stopping the agent.

Examples:
  sudo /opt/cni/bin/rhumb cleanup
  rhumb cleanup --daemon-set rhumb-system/rhumb-agent --dry-run")]
pub struct Args {
    /// A pod whose namespace has no mount or process to be found by (repeatable)
    #[arg(long, value_name = "NS/NAME=NETNS_PATH")]
    pod: Vec<PodFlag>,
    /// Where the CNI plugin was installed
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// Where the network configurations are
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,
    /// Instead, delete this DaemonSet of agents, wait while each cleans its node, and remove the
    /// pods' annotations. The chart does this on uninstall
    #[arg(long, value_name = "NS/NAME", conflicts_with = "pod")]
    daemon_set: Option<Name>,
    /// With --daemon-set, only name the connections that an uninstall would end
    #[arg(long, requires = "daemon_set")]
    dry_run: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if let Some(daemon_set) = &args.daemon_set {
        return block_on(crate::uninstall::run(daemon_set, args.dry_run));
    }
    let named: Vec<_> = args.pod.iter().map(|pod| pod.netns.clone()).collect();
    let removed = rhumb_capture::cleanup(&named).map_err(|error| match error {
        Error::Open { .. } | Error::NotNetwork => bad_input(error),
        _ => error.into(),
    })?;
    let mut out = stdout().lock();
    for Removed { table, netns } in &removed {
        match netns {
            Some(path) => writeln!(out, "removed {table} from {path:?}")?,
            None => writeln!(out, "removed {table} from the node")?,
        }
    }
    let cni = Installation {
        binaries: args.cni_bin_dir.clone(),
        configurations: args.cni_conf_dir.clone(),
    };
    let files = cni
        .uninstall()
        .map_err(|error| anyhow::anyhow!("cannot remove the CNI plugin: {error}"))?;
    for file in &files {
        writeln!(out, "removed the CNI plugin's part: {file:?}")?;
    }
    if removed.is_empty() && files.is_empty() {
        writeln!(out, "nothing to remove")?;
    }
    Ok(())
}
