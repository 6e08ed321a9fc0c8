//! Keeps one pod in certificates. Each has a new key, which never leaves this process's memory.
//!
//! It is a task beside the control loop. It stores each certificate where the workers read it, and wakes
//! the control loop only for the first attempt and the first certificate.

use std::{
    error::Error,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use rcgen::{CertificateParams, KeyPair};
use rhumb_dataplane::{Credentials, TlsState, TrustBundle, Workload};
use rhumb_destination::{Name, Signer};
use rustls::{pki_types::PrivateKeyDer, sign::CertifiedKey};
use tokio::{
    sync::{Notify, watch},
    task::JoinHandle,
    time::sleep,
};

use super::context::NodeContext;

/// The pause after a failure starts from this, and doubles.
const MIN_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(3);
/// The monotonic clock stops while a machine is paused, and a certificate's life does not.
const MAX_SLEEP: Duration = Duration::from_secs(60);

type BoxError = Box<dyn Error + Send + Sync>;

/// None until the first attempt has ended. After that, the result of the latest.
type LastAttempt = Option<Result<(), String>>;

/// The task, which stops when this is dropped.
pub(crate) struct Renewal {
    task: JoinHandle<()>,
    last_attempt: watch::Receiver<LastAttempt>,
}

struct Renewer {
    pod: Name,
    tls: Arc<TlsState>,
    signer: Signer,
    last_attempt: watch::Sender<LastAttempt>,
    changed: Arc<Notify>,
    /// The pod's key and certificate, and the roots that they were last installed with.
    current: Option<(Arc<CertifiedKey>, TrustBundle)>,
    renew_at: SystemTime,
    backoff: Duration,
}

impl Renewal {
    pub(crate) fn start(workload: &Workload, node: &NodeContext) -> Self {
        let (sender, last_attempt) = watch::channel(None);
        let renewer = Renewer {
            pod: workload.name.clone(),
            tls: workload.tls.clone(),
            signer: node.signer.clone(),
            last_attempt: sender,
            changed: node.certificate_changed.clone(),
            current: None,
            renew_at: SystemTime::now(),
            backoff: MIN_BACKOFF,
        };
        Self { task: tokio::spawn(renewer.run(node.trust.subscribe())), last_attempt }
    }

    /// Whether the first request is still unanswered.
    pub(crate) fn is_pending(&self) -> bool {
        self.last_attempt.borrow().is_none()
    }

    /// Why the latest request failed, if it did.
    pub(crate) fn error(&self) -> Option<String> {
        self.last_attempt.borrow().clone()?.err()
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Renewer {
    async fn run(mut self, mut bundles: watch::Receiver<Option<TrustBundle>>) {
        loop {
            let Ok(Some(bundle)) =
                bundles.wait_for(Option::is_some).await.map(|bundle| bundle.clone())
            else {
                return;
            };
            self.follow_roots(&bundle);
            if SystemTime::now() >= self.renew_at {
                let signed = tokio::select! {
                    signed = sign(&self.signer, &self.pod) => signed,
                    // The answer could be from an issuer that is no longer trusted.
                    _ = bundles.changed() => continue,
                };
                self.finish_attempt(signed, bundle);
            }
            let wait = self.renew_at.duration_since(SystemTime::now()).unwrap_or_default();
            tokio::select! { () = sleep(wait.min(MAX_SLEEP)) => {}, _ = bundles.changed() => {} }
        }
    }

    /// Has the pod trust new roots at once, with the certificate that it has.
    fn follow_roots(&mut self, bundle: &TrustBundle) {
        let Some((key, old)) = self.current.as_mut().filter(|(_, old)| old != bundle) else {
            return;
        };
        let installed = install(&self.tls, key, bundle);
        // The last issuer's root may not be trusted for long.
        if installed.is_err() || old.trust.issuer != bundle.trust.issuer {
            self.renew_at = SystemTime::now();
        }
        old.clone_from(bundle);
    }

    /// Installs the certificate if there is one, and sets the time of the next attempt.
    fn finish_attempt(
        &mut self,
        signed: Result<(Arc<CertifiedKey>, Duration), BoxError>,
        bundle: TrustBundle,
    ) {
        let is_first_attempt = self.last_attempt.borrow().is_none();
        let had_certificate = self.current.is_some();
        let renewed = signed.and_then(|(key, lifetime)| {
            install(&self.tls, &key, &bundle)?;
            Ok((key, lifetime))
        });
        let (wait, result) = match renewed {
            Ok((key, lifetime)) => {
                self.current = Some((key, bundle));
                self.backoff = MIN_BACKOFF;
                ((lifetime / 2).max(MIN_BACKOFF), Ok(()))
            }
            Err(error) => {
                let error = error.to_string();
                self.tls.renewal_failures.fetch_add(1, Relaxed);
                if *self.last_attempt.borrow() != Some(Err(error.clone())) {
                    tracing::warn!(pod = %self.pod, error, has_one = had_certificate, "cannot get a certificate");
                }
                self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
                // Jitter keeps a node's pods from all asking again at the same moment.
                (self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0), Err(error))
            }
        };
        self.renew_at = SystemTime::now() + wait;
        if is_first_attempt || (result.is_ok() && !had_certificate) {
            self.changed.notify_one();
        }
        self.last_attempt.send_replace(Some(result));
    }
}

fn install(tls: &TlsState, key: &Arc<CertifiedKey>, bundle: &TrustBundle) -> Result<(), BoxError> {
    tls.credentials.store(Some(Credentials::new(key, bundle)?.into()));
    Ok(())
}

/// A new key with its certificate, and how long that has left.
async fn sign(signer: &Signer, pod: &Name) -> Result<(Arc<CertifiedKey>, Duration), BoxError> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let request = CertificateParams::default().serialize_request(&key)?;
    let chain = signer.sign(pod, request.der()).await?;
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let left = chain.expires.duration_since(SystemTime::now());
    let left = left.map_err(|_| "it has expired already; this node's clock may be wrong")?;
    Ok((Credentials::certified_key(chain.certificates, key)?, left))
}
