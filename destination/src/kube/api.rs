//! Everything that talks to the Kubernetes API.
//!
//! [`Api`] wraps kube's client with rhumb's time limits and errors. The other modules here add their
//! own calls to it.

use std::{env, path::Path, time::Duration};

use hyper_util::client::proxy::matcher::Intercept;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    api::{Patch, PatchParams},
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
    runtime::watcher,
};
use rhumb_destination_core::{EXCLUSIONS_ANNOTATION, IDENTITY_ANNOTATION, Name, STATUS_ANNOTATION};
use serde_json::json;

use super::proxy;
use crate::error_chain::describe;

/// The longest that a request other than a watch may take.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A client of the API server. It works only in the runtime that made it.
#[derive(Clone)]
pub struct Api(pub(crate) kube::Client);

/// Where the API server is, and how to prove who is calling.
#[derive(Clone, Debug)]
pub struct Access {
    config: kube::Config,
    proxy: Option<Intercept>,
}

/// Why a request to the API server failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("no cluster to read: {0}; give --manifests or --destination, or set KUBECONFIG")]
    NoCluster(String),
    #[error("the API server answered {0}: {1}")]
    Refused(u16, String),
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
}

impl Access {
    /// The current kubeconfig, or else the pod's service account.
    pub async fn infer() -> Result<Self, Error> {
        let config =
            kube::Config::infer().await.map_err(|error| Error::NoCluster(error.to_string()))?;
        Self::new(config, &Kubeconfig::read().unwrap_or_default(), None)
    }

    /// A context of a kubeconfig, each by default the current one. Never the service account.
    pub async fn named(file: Option<&Path>, context: Option<String>) -> Result<Self, Error> {
        let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
        let no_cluster = |error: KubeconfigError| Error::NoCluster(error.to_string());
        let kubeconfig =
            file.map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(no_cluster)?;
        let config = kube::Config::from_custom_kubeconfig(kubeconfig.clone(), &options).await;
        Self::new(config.map_err(no_cluster)?, &kubeconfig, options.context.as_ref())
    }

    /// `config` must be from this context of this kubeconfig, or be a service account's, which is never proxied.
    fn new(
        mut config: kube::Config,
        kubeconfig: &Kubeconfig,
        context: Option<&String>,
    ) -> Result<Self, Error> {
        let Some(url) = config.proxy_url.take() else { return Ok(Self { config, proxy: None }) };
        let own_url = || {
            let name = context.or(kubeconfig.current_context.as_ref())?;
            let context =
                kubeconfig.contexts.iter().find(|known| known.name == *name)?.context.as_ref()?;
            let cluster = kubeconfig.clusters.iter().find(|known| known.name == context.cluster)?;
            cluster.cluster.as_ref()?.proxy_url.as_ref().filter(|url| !url.is_empty())
        };
        let set = ["NO_PROXY", "no_proxy"]
            .into_iter()
            .find_map(|name| env::var(name).ok().filter(|list| !list.is_empty()));
        let no_proxy = own_url().is_none().then(|| set.unwrap_or_default());
        let proxy = proxy::choose(&config.cluster_url, &url, no_proxy.as_deref())
            .map_err(Error::Unreachable)?;
        Ok(Self { config, proxy })
    }

    /// An API server that asks for no credentials, such as `kubectl proxy`.
    pub fn at(url: tonic::transport::Uri) -> Self {
        Self { config: kube::Config::new(url), proxy: None }
    }

    /// A client for the current runtime.
    pub fn api(&self) -> Result<Api, Error> {
        Ok(Api(match &self.proxy {
            Some(proxy) => proxy::client(&self.config, proxy)?,
            None => self.config.clone().try_into()?,
        }))
    }
}

impl Api {
    /// Sets or removes a pod's annotations: its status, the SPIFFE ID that it accepts mTLS as, and the digest
    /// of its exclusions.
    pub(crate) async fn annotate(
        &self,
        pod: &Name,
        status: Option<&str>,
        identity: Option<String>,
        exclusions: Option<&str>,
    ) -> Result<(), Error> {
        let status = status.map(|text| &text[..text.floor_char_boundary(512)]);
        let annotations = json!({
            STATUS_ANNOTATION: status, IDENTITY_ANNOTATION: identity, EXCLUSIONS_ANNOTATION: exclusions,
        });
        let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
        let pods = kube::Api::<Pod>::namespaced(self.0.clone(), pod.namespace());
        match call(pods.patch_metadata(pod.local(), &PatchParams::default(), &patch)).await {
            Ok(_) | Err(Error::Refused(404, _)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    within(REQUEST_TIMEOUT, request).await
}

pub(crate) async fn within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    Ok(tokio::time::timeout(limit, request).await.map_err(|_| Error::silent(limit))??)
}

impl Error {
    /// The API server has said nothing for this long.
    pub(crate) fn silent(time: Duration) -> Self {
        Self::Unreachable(format!("silent for {} s", time.as_secs()))
    }

    pub(crate) fn of_watch(error: watcher::Error) -> Self {
        match error {
            watcher::Error::InitialListFailed(error)
            | watcher::Error::WatchStartFailed(error)
            | watcher::Error::WatchFailed(error) => error.into(),
            watcher::Error::WatchError(status) => Self::Refused(status.code, status.message),
            other => Self::Unreachable(other.to_string()),
        }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status.code, status.message),
            other => Self::Unreachable(describe(&other)),
        }
    }
}
