//! Logs, on standard error.
//!
//! The two long-running subcommands, `agent` and `destination`, share these flags and this set-up.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct LogFlags {
    /// How lines are written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    /// Log one line for each proxied connection, with the reason for its route
    #[arg(long)]
    log_connections: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogFlags {
    pub fn start(&self) {
        let connections = if self.log_connections { LevelFilter::DEBUG } else { LevelFilter::OFF };
        let filter = Targets::new()
            .with_default(self.log_level.min(LevelFilter::WARN))
            // rhumb logs a broken watch once itself. kube's watcher would log it at every attempt.
            .with_target("kube_runtime", LevelFilter::OFF)
            .with_target("rhumb", self.log_level)
            .with_target(rhumb_proxy::CONNECTION_LOG, connections);
        let lines = fmt::layer().with_writer(stderr).with_target(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(filter).with(lines).init();
    }
}
