//! How an agent asks for a pod's certificate.
//!
//! A [`Signer`] hides who signs: the [`crate::Authority`] in the same process, or the destination
//! service over gRPC. Every [`crate::Feed`] carries one.

use std::{
    fmt,
    panic::RefUnwindSafe,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::BoxFuture;
use prometheus_client::registry::Registry;
use rhumb_destination_core::Name;
use rustls::pki_types::CertificateDer;
use tokio::sync::{mpsc, oneshot};

/// How long a request waits for a connection to the destination service, and for its answer.
pub(crate) const SIGN_TIMEOUT: Duration = Duration::from_secs(10);

/// Gets certificates. Clones share one backend, and work in any Tokio runtime.
#[derive(Clone, Default)]
pub struct Signer(Option<Arc<dyn SignerBackend>>);

/// What does the signing: the certificate authority of this process, or the destination service.
pub(crate) trait SignerBackend: Send + Sync + RefUnwindSafe {
    fn sign<'a>(&'a self, pod: &'a Name, csr: &'a [u8]) -> BoxFuture<'a, Result<Chain, SignError>>;

    /// Adds the backend's metrics, if it has any.
    fn register(&self, _registry: &mut Registry) {}
}

/// Passes requests to the task that holds the connection to the destination service.
struct RemoteSigner(mpsc::Sender<SignJob>);

/// A request on its way to the destination service.
pub(crate) struct SignJob {
    pub(crate) pod: Name,
    pub(crate) csr: Vec<u8>,
    pub(crate) answer: oneshot::Sender<Result<Chain, SignError>>,
}

/// A pod's certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    /// The pod's own, and then any intermediates.
    pub certificates: Vec<CertificateDer<'static>>,
    /// When it ends. It is backdated, so count its life from now and not from its start.
    pub expires: SystemTime,
}

/// Why there is no certificate.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SignError {
    /// The source has no issuer, or is a release that signs nothing.
    #[error("there is no issuer")]
    NoIssuer,
    /// The caller may not have this identity, or its request is bad.
    #[error("the signer refuses: {0}")]
    Refused(String),
    /// The signer cannot be reached, or cannot sign for now.
    #[error("the signer is unavailable: {0}")]
    Unavailable(String),
}

impl Signer {
    pub(crate) fn new(backend: impl SignerBackend + 'static) -> Self {
        Self(Some(Arc::new(backend)))
    }

    /// A signer whose requests the caller must send to the destination service.
    pub(crate) fn remote() -> (Self, mpsc::Receiver<SignJob>) {
        let (sender, jobs) = mpsc::channel(256);
        (Self::new(RemoteSigner(sender)), jobs)
    }

    /// Certifies the key of a PKCS#10 request as the pod's. Nothing else in the request is used.
    pub async fn sign(&self, pod: &Name, csr_der: &[u8]) -> Result<Chain, SignError> {
        self.0.as_ref().ok_or(SignError::NoIssuer)?.sign(pod, csr_der).await
    }

    /// Adds the signer's metrics, if it is in this process.
    pub fn register(&self, registry: &mut Registry) {
        if let Some(backend) = &self.0 {
            backend.register(registry);
        }
    }
}

impl SignerBackend for RemoteSigner {
    fn sign<'a>(&'a self, pod: &'a Name, csr: &'a [u8]) -> BoxFuture<'a, Result<Chain, SignError>> {
        let ask = async move {
            let (answer, answered) = oneshot::channel();
            self.0.send(SignJob { pod: pod.clone(), csr: csr.into(), answer }).await.ok()?;
            answered.await.ok()
        };
        Box::pin(async move {
            match tokio::time::timeout(SIGN_TIMEOUT, ask).await {
                Ok(Some(result)) => result,
                _ => Err(SignError::Unavailable("the destination service is silent".into())),
            }
        })
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signer").finish_non_exhaustive()
    }
}
