//! Hears from the kernel of a pod's flows that never reach the agent.

use std::{error::Error, sync::Arc};

use rhumb_capture::{FlowLog, LogRules, LoggedFlow, nft::Nftables};
use tokio::{io::Interest, task::JoinHandle};

use super::{member::Surroundings, reception::Reception};
use crate::{socket, witness::Witness};

/// Listens from when something is first to be logged, until it is dropped.
#[derive(Default)]
pub(super) struct Lookout {
    task: Option<JoinHandle<()>>,
    /// Why it cannot. That has been reported, and is not tried again.
    pub(super) fault: Option<String>,
    /// Whether the kernel logs outbound flows now.
    pub(super) hears_outbound: bool,
}

impl Lookout {
    /// Puts `rules` in force. Without the kernel's log, gates still hold, and only go unreported.
    pub(super) fn post(
        &mut self,
        rules: LogRules,
        nftables: &mut Nftables,
        (reception, witness): (&Reception, &Arc<Witness>),
        site: &Surroundings,
    ) {
        self.hears_outbound = rules.outbound;
        let is_wanted = rules.outbound || !rules.gates.is_empty();
        if self.fault.is_some() || (self.task.is_none() && !is_wanted) {
            return;
        }
        let mut start = || -> Result<(), Box<dyn Error>> {
            if self.task.is_none() {
                self.task = Some(listen(rules.id, reception, witness.clone(), site)?);
            }
            Ok(nftables.apply(rules.clone().table())?)
        };
        if let Err(error) = start() {
            let fault = format!("cannot log its flows, which needs nfnetlink_log: {error}");
            tracing::warn!(pod = %reception.caller.name, "{fault}");
            self.fault = Some(fault);
        }
    }

    /// Whether it follows the reception's orders.
    pub(super) fn is_posted(&self) -> bool {
        self.task.is_some()
    }
}

fn listen(
    id: u16,
    reception: &Reception,
    witness: Arc<Witness>,
    site: &Surroundings,
) -> Result<JoinHandle<()>, Box<dyn Error>> {
    let log = reception.caller.netns.run_in(&site.host_netns, || FlowLog::open(id))??;
    let log = socket::register(log, Interest::READABLE)?;
    let (orders, record) = (reception.orders.subscribe(), reception.caller.record.clone());
    let known = site.known.clone();
    let seen = move |flow @ LoggedFlow { is_inbound, source, destination, .. }| {
        if !is_inbound {
            return witness.dialled(flow, &known.borrow());
        }
        let decision = orders.borrow().rules.authorize(None, source.ip(), destination.port());
        record.admits(&decision, "plaintext", source, destination.port());
    };
    Ok(tokio::spawn(async move {
        while let Ok(mut readiness) = log.readable().await {
            log.get_ref().read().into_iter().flatten().for_each(&seen);
            readiness.clear_ready();
        }
    }))
}

impl Drop for Lookout {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}
