//! What every source looks like to whoever reads it.
//!
//! A [`Feed`] carries updates from the source to an agent or to the destination service, and reports of
//! the node's pods back.

use std::{io, thread, time::Duration};

use rhumb_destination_core::{Change, Collision, Name, Object, Settings, Uid};
use rhumb_policy::Identity;
use tokio::sync::{mpsc, watch};

use crate::signer::Signer;

/// A running source. It stops when this is dropped.
#[derive(Debug)]
pub struct Feed {
    /// What the source has to say.
    pub updates: mpsc::Receiver<Update>,
    /// What the API should be told. A source with no API server ignores it.
    pub reports: watch::Sender<Reports>,
    /// Where certificates come from. It works if the settings have trust roots.
    pub signer: Signer,
}

/// What a source tells its reader.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "only one is on its way at a time")]
pub enum Update {
    /// The state moved on. After the first of these, the reader is synced.
    Changes {
        /// The flags in force.
        settings: Settings,
        /// What changed since the last update.
        changes: Vec<Change>,
    },
    /// For how long the state may have been out of date. A source that is out of touch repeats it.
    Age(Duration),
    /// The source read something bad, for this reason. The last state stands.
    Rejected(String),
    /// The flags cannot work with this cluster, for this reason. Only ever the first update.
    Fatal(String),
}

/// What an agent has to report. It repeats this, so a report that is lost does no harm.
#[derive(Clone, Debug, Default)]
pub struct Reports {
    /// The pods whose annotations are out of date.
    pub pods: Vec<PodReport>,
    /// Every collision that it has noticed.
    pub collisions: Vec<Collision>,
}

/// What a pod's annotations should say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodReport {
    /// The pod.
    pub name: Name,
    /// Which pod of that name.
    pub uid: Uid,
    /// None removes the annotation.
    pub status: Option<String>,
    /// Its identity, if it holds a certificate and accepts mTLS. This sets `Pod::accepts_mtls`.
    pub identity: Option<Identity>,
}

/// A source's ends of a [`Feed`].
pub(crate) struct FeedSender {
    pub(crate) updates: mpsc::Sender<Update>,
    pub(crate) reports: watch::Receiver<Reports>,
}

impl Feed {
    /// A feed of these updates.
    pub fn without_reports(updates: mpsc::Receiver<Update>) -> Self {
        Self { updates, reports: watch::Sender::default(), signer: Signer::default() }
    }

    /// Runs a source on a thread of its own, so that its reader is free to block.
    pub(crate) fn spawn(
        name: &str,
        source: impl AsyncFnOnce(FeedSender) + Send + 'static,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let ((sender, updates), (reports, receiver)) =
            (mpsc::channel(1), watch::channel(Reports::default()));
        let outlet = FeedSender { updates: sender.clone(), reports: receiver };
        let run = move || {
            runtime.block_on(async {
                tokio::select! { () = source(outlet) => {}, () = sender.closed() => {} }
            })
        };
        thread::Builder::new().name(name.into()).spawn(run)?;
        Ok(Self { updates, reports, signer: Signer::default() })
    }
}

/// Logs what is wrong with an object's annotations, unless it was wrong with `old` too.
pub(crate) fn log_annotation_errors(object: &Object, old: Option<&Object>) {
    let already_logged = old.map_or(&[][..], Object::annotation_errors);
    for error in object.annotation_errors().iter().filter(|error| !already_logged.contains(error)) {
        tracing::warn!("{}: {error}", object.key());
    }
}
