//! Has the kernel log a pod's flows, while anyone wants to hear of them.
//!
//! The log needs the kernel's nfnetlink_log. Without it the pod's rules still hold, and only go unreported.

use std::error::Error;

use rhumb_capture::{LogRules, PodNetwork, nft::Nftables};
use rhumb_dataplane::FlowLogHandle;
use rhumb_destination::Name;

#[derive(Default)]
pub(crate) enum FlowLogState {
    /// Nothing has had to be logged yet.
    #[default]
    NotStarted,
    /// A worker reads the log, and goes on doing so for the rest of the pod's life.
    Running { _reader: FlowLogHandle, logs_outbound: bool },
    /// It could not be set up, for this reason. That has been reported, and is not tried again.
    Failed(String),
}

impl FlowLogState {
    /// Puts `rules` in force. `start_reader` is called the first time that there is anything to log.
    pub(crate) fn apply(
        &mut self,
        pod: &Name,
        rules: LogRules,
        network: &PodNetwork,
        nftables: &mut Nftables,
        start_reader: impl FnOnce() -> Result<FlowLogHandle, Box<dyn Error>>,
    ) {
        let logs_outbound = rules.outbound;
        let reader = match std::mem::take(self) {
            Self::Running { _reader, .. } => Ok(_reader),
            Self::NotStarted if logs_outbound || !rules.gates.is_empty() => start_reader(),
            unchanged => {
                *self = unchanged;
                return;
            }
        };
        let running = reader.and_then(|_reader| {
            nftables.apply_ruleset(network.log(rules))?;
            Ok(Self::Running { _reader, logs_outbound })
        });
        *self = running.unwrap_or_else(|error| {
            let error = format!("cannot log its flows, which needs nfnetlink_log: {error}");
            tracing::warn!(%pod, "{error}");
            Self::Failed(error)
        });
    }

    /// Whether the kernel logs the pod's outbound flows now.
    pub(crate) fn logs_outbound(&self) -> bool {
        matches!(self, Self::Running { logs_outbound: true, .. })
    }

    pub(crate) fn error(&self) -> Option<&String> {
        match self {
            Self::Failed(error) => Some(error),
            _ => None,
        }
    }
}
