//! The agent's side of the CNI plugin: new pods wait here until they may start.
//!
//! Each request reaches the control loop as a [`PendingAdd`], which the loop answers once the pod's
//! rules are in. The plugin itself is in `rhumb-capture`.

use std::{
    io,
    time::{Duration, Instant},
};

use rhumb_capture::cni::{CniAddReply, CniAddRequest, HoldList, Installation};
use rhumb_destination::Name;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::{sleep, timeout},
};

/// How long a new pod waits to show up in the snapshot. It nearly always has already.
const NEW_POD_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the plugin has to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REQUEST_BYTES: u64 = 16 << 10;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// How many looks in a row may find the plugin taken out of the chain, before the agent stops putting it back.
const MAX_UNDONE: u32 = 4;
/// How long it then waits before it tries once more.
const UNDONE_BACKOFF: Duration = Duration::from_secs(30);
const UNDONE: &str = "another program takes the plugin out of the network configuration each time. Cilium \
    does that unless its setting cni.exclusive (cni-exclusive in cilium-config) is false";

/// A CNI ADD that has not been answered. The pod's containers do not start until it is.
pub(crate) struct PendingAdd {
    pub(crate) request: CniAddRequest,
    /// When to stop waiting for the pod to show up in the snapshot.
    pub(crate) deadline: Instant,
    reply: oneshot::Sender<CniAddReply>,
}

pub(crate) struct CniServer {
    pub(crate) installation: Installation,
    /// Whether to keep a copy of the network configuration, which outlasts a rewrite of it at boot.
    keeps_copy: bool,
    add_tx: mpsc::Sender<PendingAdd>,
    /// The task that listens for the plugin, once this agent has installed it.
    accept_task: Option<JoinHandle<()>>,
    /// Which pods the plugin should hold when no agent answers. None before the first snapshot.
    hold_list: Option<HoldList>,
    /// What this agent last wrote to the plugin's file.
    written: Option<HoldList>,
    /// How many looks in a row have had to put the plugin into the chain, and when the last of them did.
    undone: (u32, Instant),
    /// Why new pods are not being held, if they are not.
    pub(crate) error: Option<String>,
}

impl PendingAdd {
    pub(crate) fn pod(&self) -> Name {
        self.request.pod.as_str().into()
    }

    pub(crate) fn answer(self, reply: CniAddReply) {
        // The plugin may have given up waiting.
        let _ = self.reply.send(reply);
    }
}

impl CniServer {
    /// Sends each ADD to `add_tx`. Nothing is installed before [`Self::reconcile`].
    pub(crate) fn new(
        installation: Installation,
        keeps_copy: bool,
        add_tx: mpsc::Sender<PendingAdd>,
    ) -> Self {
        Self {
            installation,
            keeps_copy,
            add_tx,
            accept_task: None,
            hold_list: None,
            written: None,
            undone: (0, Instant::now()),
            error: None,
        }
    }

    /// Takes a hold list for [`Self::reconcile`] to write, and says whether it differs from the last.
    pub(crate) fn set_hold_list(&mut self, hold_list: HoldList) -> bool {
        let is_new = self.hold_list.as_ref() != Some(&hold_list);
        self.hold_list = Some(hold_list);
        is_new
    }

    /// Leaves the plugin to a newer agent. [`Self::reconcile`] takes it back.
    pub(crate) fn release(&mut self) {
        self.stop_accepting();
        self.written = None;
    }

    /// Keeps the plugin on the node and in the chain, which the main CNI may rewrite at any time.
    pub(crate) fn reconcile(&mut self) {
        let result = self.ensure_installed();
        let error = result.err().map(|error| {
            format!("new pods may start outside the mesh, before they are enrolled: {error}")
        });
        if error.is_some() && error != self.error {
            tracing::error!(error, "cannot keep the CNI plugin in place");
        }
        self.error = error;
    }

    fn ensure_installed(&mut self) -> io::Result<()> {
        let is_complete = self.installation.is_complete();
        match &self.hold_list {
            // Before the first snapshot, only an earlier agent's list can say which pods to hold.
            None if !is_complete => return Ok(()),
            Some(hold_list) if !is_complete || self.written != self.hold_list => {
                self.installation.write_hold_list(hold_list)?;
                self.written = Some(hold_list.clone());
            }
            _ => {}
        }
        let installed =
            if is_complete && self.accept_task.is_some() { Ok(()) } else { self.install() };
        let (count, last_at) = self.undone;
        if count >= MAX_UNDONE
            && last_at.elapsed() < UNDONE_BACKOFF
            && !self.installation.is_chained()
        {
            return Err(io::Error::other(UNDONE));
        }
        // This runs even if installing failed, since it takes a missing plugin out of the chain.
        let has_changed = self.installation.chain()?;
        self.undone = (if has_changed { count + 1 } else { 0 }, Instant::now());
        if self.undone.0 >= MAX_UNDONE {
            return Err(io::Error::other(UNDONE));
        }
        self.installation.keep_copy(self.keeps_copy)?;
        if has_changed && installed.is_ok() {
            tracing::info!("put the CNI plugin into the network configuration");
        }
        installed
    }

    fn install(&mut self) -> io::Result<()> {
        let listener = self.installation.install()?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        self.stop_accepting();
        self.accept_task = Some(tokio::spawn(accept(listener, self.add_tx.clone())));
        Ok(())
    }

    fn stop_accepting(&mut self) {
        if let Some(task) = self.accept_task.take() {
            task.abort();
        }
    }
}

async fn accept(listener: UnixListener, add_tx: mpsc::Sender<PendingAdd>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(receive(stream, add_tx.clone()));
            }
            Err(_) => sleep(ACCEPT_BACKOFF).await,
        }
    }
}

/// Passes one request to the control loop, and its reply back.
async fn receive(mut stream: UnixStream, add_tx: mpsc::Sender<PendingAdd>) -> Option<()> {
    let mut line = String::new();
    let mut reader = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES));
    timeout(REQUEST_TIMEOUT, reader.read_line(&mut line)).await.ok()?.ok()?;
    let request = serde_json::from_str(&line).ok()?;
    let (reply, replied) = oneshot::channel();
    add_tx
        .send(PendingAdd { request, deadline: Instant::now() + NEW_POD_TIMEOUT, reply })
        .await
        .ok()?;
    let reply = serde_json::to_string(&replied.await.ok()?).ok()?;
    stream.write_all(format!("{reply}\n").as_bytes()).await.ok()
}
