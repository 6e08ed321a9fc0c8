//! Which cluster a command reads.
//!
//! The subcommands that talk to the API server share these flags.

use std::{path::PathBuf, sync::OnceLock};

use rhumb_destination::kube::{Access, Error};

static CHOSEN: OnceLock<KubeconfigFlags> = OnceLock::new();

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster (for commands that read one)")]
pub struct KubeconfigFlags {
    /// The kubeconfig to use [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
}

impl KubeconfigFlags {
    /// Makes these the flags of the whole process.
    pub fn choose(self) {
        CHOSEN.get_or_init(|| self);
    }
}

/// The cluster that the flags name, or else the usual one.
pub async fn access() -> Result<Access, Error> {
    match named().await? {
        Some(access) => Ok(access),
        None => Access::infer().await,
    }
}

/// The cluster that the flags name, if they name one.
pub async fn named() -> Result<Option<Access>, Error> {
    match CHOSEN.get().filter(|flags| flags.kubeconfig.is_some() || flags.context.is_some()) {
        Some(flags) => {
            Access::named(flags.kubeconfig.as_deref(), flags.context.clone()).await.map(Some)
        }
        None => Ok(None),
    }
}
