//! `rhumb completions`: prints a completion script for a shell.
//!
//! clap makes it from the same definitions that parse the flags.

use std::io::{Write, stdout};

use clap_complete::Shell;

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(rhumb completions bash)
  rhumb completions zsh > \"${fpath[1]}/_rhumb\"
  rhumb completions fish > ~/.config/fish/completions/rhumb.fish")]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: &Args, mut command: clap::Command) -> anyhow::Result<()> {
    // The generator panics if a write fails, as it does under `head`.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "rhumb", &mut script);
    Ok(stdout().write_all(&script)?)
}
