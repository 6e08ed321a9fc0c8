//! Where the issuer comes from, and how changes to it are noticed.
//!
//! [`super::authority`] owns a [`Reader`], and passes each new issuer on to the rotation.

use std::{path::PathBuf, time::Duration};

use prometheus_client::metrics::gauge::Gauge;
use rhumb_destination_core::Name;
use tokio::{sync::watch, time::sleep};

use super::{
    error::{IssuerError, SECRET},
    issuer::{IssuerBundle, new_root},
    pem::{File, Files},
};
use crate::kube::api::{Access, Api};

/// Where an issuer is kept. Where there is a `bundle`, its roots are trusted in place of `ca.crt`.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum IssuerSource {
    /// A folder with `tls.crt`, `tls.key` and `ca.crt`, such as a mounted Secret.
    Folder { folder: PathBuf, bundle: Option<PathBuf> },
    /// A Secret beside the destination service `service`, which is made if need be.
    Secret { access: Box<Access>, service: Name, bundle: Option<PathBuf> },
    /// One made now, which lives only in memory.
    Throwaway,
}

/// A source, with the client that it needs in this runtime.
pub(crate) struct Reader(IssuerSource, Option<Api>);

impl Reader {
    pub(crate) fn new(source: IssuerSource) -> Result<Self, IssuerError> {
        let api = match &source {
            IssuerSource::Secret { access, .. } => Some(access.api()?),
            _ => None,
        };
        Ok(Self(source, api))
    }

    pub(crate) async fn read(&self) -> Result<Files, IssuerError> {
        let (chain, key, ca, bundle) = match self {
            Self(IssuerSource::Folder { folder, bundle }, _) => {
                let file = |name| File::read(&folder.join(name));
                let ca = folder.join("ca.crt").exists().then(|| file("ca.crt")).transpose()?;
                (file("tls.crt")?, file("tls.key")?, ca, bundle)
            }
            Self(IssuerSource::Secret { service, bundle, .. }, Some(api)) => {
                let mut data = api.shared_secret(service, SECRET, new_root).await?;
                let mut file = |name: &str| File {
                    origin: format!("Secret {}/{SECRET} ({name})", service.namespace()),
                    bytes: data.remove(name).unwrap_or_default().0,
                };
                (file("tls.crt"), file("tls.key"), Some(file("ca.crt")), bundle)
            }
            _ => return Files::throwaway(),
        };
        let roots = match bundle {
            Some(path) => File::read(path)?,
            // With no `ca.crt`, the root has to be in the chain.
            None => ca.filter(|ca| !ca.bytes.is_empty()).unwrap_or_else(|| chain.clone()),
        };
        Ok(Files { chain, key, roots })
    }
}

impl IssuerSource {
    /// Sends each good state. Polling sees a Secret mount's symlink swap like any other edit.
    pub(crate) async fn follow(self, sender: watch::Sender<IssuerBundle>, issuer_error: Gauge) {
        let period = Duration::from_millis(match self {
            Self::Folder { .. } => 500,
            Self::Secret { .. } => 2000,
            Self::Throwaway => return,
        });
        let Ok(reader) = Reader::new(self) else { return };
        let (mut good, mut last_error, mut logged) = (None, None, None);
        loop {
            sleep(period).await;
            // What is bad is tried again, since a certificate that is early becomes good by itself.
            let loaded = reader.read().await.and_then(|files| {
                if good.as_ref() != Some(&files) {
                    sender.send_replace(files.load()?);
                    good = Some(files);
                }
                Ok(())
            });
            // An error that is seen only once was an edit in progress.
            let error = loaded.err().map(|error| error.to_string());
            let lasting = std::mem::replace(&mut last_error, error.clone()).and(error);
            if lasting.is_some() && lasting != logged {
                tracing::error!(error = lasting, "keeping the last good issuer and roots");
            }
            issuer_error.set(lasting.is_some().into());
            logged = lasting;
        }
    }
}
