//! Decides who gets which certificate.
//!
//! An agent gets certificates only for the pods on its own node. [`super::leaf`] signs them, with the
//! issuer that [`super::rotation`] says is current.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use rhumb_destination_core::{Name, Settings, Snapshot};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    error::IssuerError,
    issuer::{Issuer, IssuerBundle},
    leaf,
    leaf::Claims,
    rotation::Rotation,
    source::{IssuerSource, Reader},
};
use crate::{
    feed::{Feed, FeedSender, Update},
    shared::{SharedSnapshot, SnapshotReader},
    signer::{Chain, SignError, Signer, SignerBackend},
};

/// How long a pod is waited for. The caller may have heard of it first, from another replica.
const NEW_POD_TIMEOUT: Duration = Duration::from_secs(3);
const ROTATION_INTERVAL: Duration = Duration::from_millis(500);

/// The certificate authority. Clones share it.
#[derive(Clone)]
pub struct Authority {
    lifetime: Duration,
    state: watch::Sender<CaState>,
    shared: Option<SharedSnapshot>,
    issued: Counter,
    refused: Counter,
    expiry: Gauge,
    issuer_error: Gauge,
}

#[derive(Default)]
struct CaState {
    snapshot: Snapshot,
    /// None until the source has synced.
    settings: Option<Settings>,
    issuer: Option<Arc<Issuer>>,
}

impl Authority {
    /// One whose certificates last this long. It signs nothing until it is attached to a feed.
    pub fn new(lifetime: Duration) -> Self {
        let (state, issued, refused, expiry, issuer_error) = Default::default();
        Self { lifetime, state, shared: None, issued, refused, expiry, issuer_error }
    }

    /// Uses the snapshot that the feed's source shares, in place of a copy of its own.
    pub fn sharing(self, shared: &SharedSnapshot) -> Self {
        Self { shared: Some(shared.clone()), ..self }
    }

    /// Returns `feed` with trust roots in its settings and this as its signer.
    ///
    /// An issuer that is bad to begin with is an error. After that, the last good one stands.
    pub async fn attach(&self, mut feed: Feed, source: IssuerSource) -> Result<Feed, IssuerError> {
        let first = Reader::new(source.clone())?.read().await?.load()?;
        let (reports, this) = (feed.reports.clone(), self.clone());
        let attached = Feed::spawn("signer", async move |FeedSender { updates, .. }| {
            let (sender, wanted) = watch::channel(first.clone());
            tokio::spawn(source.follow(sender, this.issuer_error.clone()));
            let mut reader = SnapshotReader::new(this.shared.clone());
            let mut rotation = Rotation::new(first, Instant::now());
            let mut tick = Box::pin(sleep(Duration::ZERO));
            loop {
                let update = tokio::select! {
                    biased;
                    () = &mut tick => {
                        tick.set(sleep(ROTATION_INTERVAL));
                        let wanted = wanted.borrow().clone();
                        this.rotate(&mut rotation, &wanted)
                    }
                    update = feed.updates.recv() => match update {
                        None => return,
                        update => update,
                    },
                };
                if let Some(update) = update {
                    let _ = updates.send(this.observe(update, &rotation, &mut reader)).await;
                }
            }
        })?;
        Ok(Feed { updates: attached.updates, reports, signer: Signer::new(self.clone()) })
    }

    /// Moves the rotation on, and returns an update if readers need one.
    fn rotate(&self, rotation: &mut Rotation, wanted: &IssuerBundle) -> Option<Update> {
        rotation.advance(wanted, Instant::now());
        let (settings, trust) = (self.state.borrow().settings.clone()?, rotation.trust());
        (settings.trust != trust).then(|| Update::Changes { settings, changes: Vec::new() })
    }

    /// Follows an update, and adds the roots to it. So the signer is never behind the reader.
    fn observe(
        &self,
        mut update: Update,
        rotation: &Rotation,
        reader: &mut SnapshotReader,
    ) -> Update {
        let Update::Changes { settings, changes } = &mut update else { return update };
        settings.trust = rotation.trust();
        self.state.send_modify(|state| {
            let issuer = rotation.issuer();
            if state.settings.as_ref().is_none_or(|old| old.trust != settings.trust) {
                let roots = settings.trust.roots.len();
                tracing::info!(issuer = issuer.subject, roots, "signing certificates");
            }
            self.expiry.set(issuer.expires);
            state.snapshot = reader.advance(changes).clone();
            state.settings = Some(settings.clone());
            state.issuer = Some(issuer.clone());
        });
        update
    }

    /// Signs for a pod, which must be on `node` if one is given.
    pub(crate) async fn sign_for(
        &self,
        pod: &Name,
        csr: &[u8],
        node: Option<&str>,
    ) -> Result<Chain, SignError> {
        let mut state = self.state.subscribe();
        let is_due = |state: &CaState| {
            let found = state.snapshot.pod(pod);
            found.is_some_and(|pod| !pod.finished && node.is_none_or(|node| pod.node == node))
        };
        // Whether or not the pod came in time, `grant` gives the answer.
        let _ = timeout(NEW_POD_TIMEOUT, state.wait_for(is_due)).await;
        let granted = state.borrow().grant(pod, node);
        let signed = granted.and_then(|(issuer, claims)| {
            let key = leaf::requested_key(csr).map_err(SignError::Refused)?;
            leaf::issue(&issuer, key, &claims, self.lifetime).map_err(SignError::Unavailable)
        });
        match &signed {
            Ok(_) => {
                self.issued.inc();
            }
            Err(SignError::Refused(reason) | SignError::Unavailable(reason)) => {
                self.refuse(pod.as_str(), reason);
            }
            Err(SignError::NoIssuer) => {}
        }
        signed
    }

    /// Logs and counts a request that gets no certificate.
    pub(crate) fn refuse(&self, pod: &str, reason: &str) {
        tracing::warn!(pod = &pod[..pod.floor_char_boundary(320)], reason, "refused a certificate");
        self.refused.inc();
    }
}

impl SignerBackend for Authority {
    fn sign<'a>(&'a self, pod: &'a Name, csr: &'a [u8]) -> BoxFuture<'a, Result<Chain, SignError>> {
        Box::pin(self.sign_for(pod, csr, None))
    }

    fn register(&self, registry: &mut Registry) {
        let Self { issued, refused, expiry, issuer_error, .. } = self.clone();
        let registry = registry.sub_registry_with_prefix("signer");
        registry.register("issued", "Certificates issued", issued);
        registry.register("refused", "Requests that got no certificate", refused);
        registry.register("issuer_expiry_timestamp_seconds", "When the issuer ends", expiry);
        registry.register("issuer_faulty", "1 while the last good issuer stands in", issuer_error);
    }
}

impl CaState {
    fn grant(&self, name: &Name, node: Option<&str>) -> Result<(Arc<Issuer>, Claims), SignError> {
        let (Some(settings), Some(issuer)) = (&self.settings, &self.issuer) else {
            return Err(SignError::Unavailable("it has not synced yet".into()));
        };
        let refused = |why: &str| SignError::Refused(format!("pod {name} {why}"));
        let pod = self.snapshot.pod(name).ok_or_else(|| refused("is not known"))?;
        if let Some(node) = node.filter(|node| pod.node != *node) {
            return Err(refused(&format!("is not on node {node}")));
        }
        if pod.finished {
            return Err(refused("has finished"));
        }
        let identity = pod.identity.as_ref().ok_or_else(|| refused("has no ServiceAccount"))?;
        let domain = settings.locality_domain.as_ref();
        let names = domain.map(|domain| self.snapshot.locality_names(pod, domain));
        let uri = identity.uri(&settings.trust_domain);
        Ok((issuer.clone(), Claims { uri, names: names.unwrap_or_default() }))
    }
}
