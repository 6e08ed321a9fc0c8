//! The `rhumb` command: a file for each subcommand, with wiring and output only.
//!
//! This file picks the subcommand and the exit code. The work is done in the other crates.

mod admin_client;
mod agent;
mod check;
mod cleanup;
mod columns;
mod completions;
mod convert;
mod dashboard;
mod demo;
mod destination;
mod edges;
mod error;
mod explain;
mod flags;
mod inventory;
mod kubeconfig;
mod logging;
mod probe;
mod reserve;
mod runtime;
mod stat;
mod status;
mod tap;
mod terminal;
mod top;
mod uninstall;

use std::{env, io, io::Write, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::error::BadInput;

/// A Kubernetes service mesh without sidecars, for clusters whose Service range overlaps the
/// company network.
#[derive(Parser)]
#[command(
    version,
    after_help = "Start with `rhumb demo`, which needs no root and no cluster.

As kubectl-rhumb on the PATH it is a kubectl plugin: `kubectl rhumb check`."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: kubeconfig::KubeconfigFlags,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
enum Command {
    Demo(demo::Args),
    Agent(Box<agent::Args>),
    Destination(destination::Args),
    Explain(explain::Args),
    Check(check::Args),
    Status(status::Args),
    Stat(stat::Args),
    Edges(edges::Args),
    Dashboard(dashboard::Args),
    Tap(tap::Args),
    Top(top::Args),
    Reserve(reserve::Args),
    Convert(convert::Args),
    Cleanup(cleanup::Args),
    #[command(hide = true)]
    Probe(probe::Args),
    Completions(completions::Args),
    /// Print the CustomResourceDefinitions
    #[command(after_help = "Example:
  rhumb crd > crd.yaml")]
    Crd,
}

/// Parses the command line. Run by kubectl as its plugin, the usage says `kubectl rhumb`.
fn parse() -> Cli {
    let program = env::args_os().next().map(std::path::PathBuf::from).unwrap_or_default();
    let name = if program.ends_with("kubectl-rhumb") { "kubectl rhumb" } else { "rhumb" };
    Cli::from_arg_matches(&Cli::command().bin_name(name).get_matches()).unwrap_or_else(|e| e.exit())
}

fn main() -> ExitCode {
    // A container runtime runs its network plugins with no arguments.
    if let (Ok(command), 1) = (env::var("CNI_COMMAND"), env::args_os().len()) {
        return rhumb_capture::cni::run_plugin(&command);
    }
    let Cli { command, cluster } = parse();
    cluster.choose();
    let result = match command {
        Command::Demo(args) => demo::run(&args),
        Command::Agent(args) => match agent::run(*args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Destination(args) => destination::run(&args),
        Command::Crd => {
            write!(io::stdout(), "{}", rhumb_destination::kube::crd()).map_err(Into::into)
        }
        Command::Explain(args) => explain::run(args),
        Command::Check(args) => match check::run(&args) {
            Ok(verdict) => return verdict,
            Err(error) => Err(error),
        },
        Command::Status(args) => status::run(&args),
        Command::Stat(args) => stat::run(&args),
        Command::Edges(args) => edges::run(&args),
        Command::Dashboard(args) => dashboard::run(args),
        Command::Tap(args) => tap::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Reserve(args) => reserve::run(&args),
        Command::Convert(args) => convert::run(&args),
        Command::Completions(args) => completions::run(&args, Cli::command()),
        Command::Cleanup(args) => cleanup::run(&args),
        Command::Probe(args) => probe::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as `head` does.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
        }
    }
}
