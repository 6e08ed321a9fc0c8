//! The agent's side of the CNI plugin: new pods wait here until they may start.

use std::{io, time::Duration};

use rhumb_capture::cni::{CniAddReply, CniAddRequest, HoldList, Installation};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

/// How long a new pod waits to show up in the snapshot. It nearly always has already.
const PATIENCE: Duration = Duration::from_secs(2);
const MOST_BYTES: u64 = 16 << 10;

/// A pod that the plugin is holding.
pub(super) struct Visitor {
    pub(super) arrival: CniAddRequest,
    pub(super) deadline: Instant,
    pub(super) answer: oneshot::Sender<CniAddReply>,
}

pub(super) struct Door {
    pub(super) installation: Installation,
    visitors: mpsc::Sender<Visitor>,
    /// The task that listens for the plugin, once this agent has installed it.
    porter: Option<JoinHandle<()>>,
    /// What the plugin should go by, and whether it has been written.
    hold_list: Option<(HoldList, bool)>,
    /// Why new pods are not being held, if they are not.
    pub(super) fault: Option<String>,
}

impl Door {
    /// Sends on each pod that the plugin holds. Nothing is installed before [`Self::tend`].
    pub(super) fn new(installation: Installation, visitors: mpsc::Sender<Visitor>) -> Self {
        Self { installation, visitors, porter: None, hold_list: None, fault: None }
    }

    /// Takes a roster for [`Self::tend`] to write, and says whether it is a new one.
    pub(super) fn post(&mut self, hold_list: HoldList) -> bool {
        let is_new = self.hold_list.as_ref().is_none_or(|(posted, _)| *posted != hold_list);
        if is_new {
            self.hold_list = Some((hold_list, false));
        }
        is_new
    }

    /// Leaves the plugin to a newer agent. [`Self::tend`] takes it back.
    pub(super) fn step_aside(&mut self) {
        self.porter.take().iter().for_each(JoinHandle::abort);
        self.hold_list.iter_mut().for_each(|(_, written)| *written = false);
    }

    /// Keeps the plugin on the node and in the chain, which the main CNI may rewrite at any time.
    pub(super) fn tend(&mut self) {
        let fault = self
            .mend()
            .err()
            .map(|error| format!("new pods are not held until they are enrolled: {error}"));
        if fault.is_some() && fault != self.fault {
            tracing::error!(error = fault, "cannot keep the CNI plugin in place");
        }
        self.fault = fault;
    }

    fn mend(&mut self) -> io::Result<()> {
        let is_complete = self.installation.is_complete();
        // Before the first sync, only an earlier agent's roster can say whom to hold.
        if !is_complete && self.hold_list.is_none() {
            return Ok(());
        }
        if let Some((hold_list, written)) =
            self.hold_list.as_mut().filter(|(_, written)| !(*written && is_complete))
        {
            self.installation.write_hold_list(hold_list)?;
            *written = true;
        }
        let installed = if is_complete && self.porter.is_some() { Ok(()) } else { self.install() };
        if self.installation.chain()? && installed.is_ok() {
            tracing::info!("put the CNI plugin into the network configuration");
        }
        installed
    }

    fn install(&mut self) -> io::Result<()> {
        let listener = self.installation.install()?;
        listener.set_nonblocking(true)?;
        let (listener, visitors) = (UnixListener::from_std(listener)?, self.visitors.clone());
        let porter = tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(receive(stream, visitors.clone()))),
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            }
        });
        self.porter.replace(porter).iter().for_each(JoinHandle::abort);
        Ok(())
    }
}

async fn receive(mut stream: UnixStream, visitors: mpsc::Sender<Visitor>) -> Option<()> {
    let mut line = String::new();
    timeout(PATIENCE, BufReader::new((&mut stream).take(MOST_BYTES)).read_line(&mut line))
        .await
        .ok()?
        .ok()?;
    let (answer, answered) = oneshot::channel();
    let arrival = serde_json::from_str(&line).ok()?;
    visitors.send(Visitor { arrival, deadline: Instant::now() + PATIENCE, answer }).await.ok()?;
    let admission = serde_json::to_string(&answered.await.ok()?).ok()?;
    stream.write_all(format!("{admission}\n").as_bytes()).await.ok()
}
