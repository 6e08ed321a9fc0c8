//! Asks one agent for a page, and reads its lines.
//!
//! It hides whether the agent is reached through the API server or at an address.

use std::{net::SocketAddr, path::PathBuf, str::FromStr, time::Duration};

use anyhow::{anyhow, bail};
use hyper::StatusCode;
use rhumb_destination::kube::{AgentPod, Api, Error};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    net::{TcpStream, UnixStream},
    time::{sleep, timeout},
};

use super::http::{Body, get};
use crate::{error::bad_input, terminal::escaped};

/// How long an agent may be silent, beyond the period of a stream.
const REPLY_TIMEOUT: Duration = Duration::from_secs(12);
const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

#[derive(Clone)]
pub enum Agent {
    At(Address),
    PortForward(Api, AgentPod),
}

/// The lines of one reply.
pub(super) struct Lines(Body);

impl Agent {
    /// Its node, or else its address.
    pub fn name(&self) -> String {
        match self {
            Self::At(Address::Tcp(address)) => address.to_string(),
            Self::At(Address::Unix(path)) => escaped(&path.to_string_lossy()),
            Self::PortForward(_, pod) => pod.node.clone(),
        }
    }

    /// The first line of a page, which may take `period` to come.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        page: &str,
        period: Duration,
    ) -> anyhow::Result<T> {
        self.open(page).await?.next(period).await
    }

    /// While one agent hands its address to the next, nothing listens there for a moment.
    pub(super) async fn open(&self, page: &str) -> anyhow::Result<Lines> {
        for pause in [200, 800, 0].map(Duration::from_millis) {
            let silent = |_| anyhow!("the agent at {} is silent; see its log", self.name());
            match timeout(REPLY_TIMEOUT, self.request(page)).await.map_err(silent)?? {
                Some(lines) => return Ok(lines),
                None => sleep(pause).await,
            }
        }
        match self {
            Self::At(_) => bail!("the agent at {} is stopping or starting; try again", self.name()),
            Self::PortForward(_, AgentPod { name, node, .. }) => bail!(
                "the agent on {node} does not answer; see `kubectl logs -n {} {}`",
                name.namespace(),
                name.local()
            ),
        }
    }

    /// None if it is worth trying again.
    async fn request(&self, page: &str) -> anyhow::Result<Option<Lines>> {
        let name = self.name();
        let absent = |error| anyhow!("no agent answers at {name}: {error}; see its --admin flag");
        let reply = match self {
            Self::At(Address::Tcp(to)) => {
                get(TcpStream::connect(to).await.map_err(absent)?, page).await
            }
            Self::At(Address::Unix(to)) => {
                get(UnixStream::connect(to).await.map_err(absent)?, page).await
            }
            Self::PortForward(api, pod) => {
                get(api.forward(pod).await.map_err(|e| advise(e, pod.name.namespace()))?, page)
                    .await
            }
        };
        let not_an_agent =
            || anyhow!("{name} is no rhumb agent, or one too old for this command; upgrade it");
        let (status, mut lines) = match reply {
            Ok((status, body)) => (status, Lines(body)),
            Err(error) => {
                return match error.downcast_ref::<hyper::Error>() {
                    Some(cause) if cause.is_parse() => Err(not_an_agent()),
                    // The connection ended before the reply.
                    Some(_) => Ok(None),
                    None => Err(bad_input(error)),
                };
            }
        };
        if status == StatusCode::OK {
            return Ok(Some(lines));
        }
        let why = escaped(lines.line().await.unwrap_or_default().trim_end());
        match status {
            StatusCode::BAD_REQUEST => Err(bad_input(why)),
            StatusCode::FORBIDDEN => bail!("{why}; run this on the node, or leave out --agent"),
            StatusCode::NOT_FOUND => Err(not_an_agent()),
            StatusCode::SERVICE_UNAVAILABLE if why.ends_with("stopping") => Ok(None),
            _ => bail!("{name}: {why}"),
        }
    }

    /// The agent that has this one's node now.
    pub(super) async fn successor(&self) -> Option<Self> {
        let Self::PortForward(api, pod) = self else { return None };
        let now = api.agents(Some(pod.name.namespace()), Some(&pod.node)).await.ok()?.pop()?;
        Some(Self::PortForward(api.clone(), now))
    }
}

impl Lines {
    async fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        (&mut self.0).take(MAX_LINE_BYTES).read_line(&mut line).await.ok()?;
        line.ends_with('\n').then_some(line)
    }

    pub(super) async fn next<T: DeserializeOwned>(
        &mut self,
        period: Duration,
    ) -> anyhow::Result<T> {
        let line = timeout(period + REPLY_TIMEOUT, self.line()).await.ok().flatten();
        let line = line.ok_or_else(|| anyhow!("the agent stopped answering; try again"))?;
        serde_json::from_str(&line).map_err(|error| {
            anyhow!(
                "cannot read the agent's answer ({}); use its release of rhumb",
                escaped(&error.to_string())
            )
        })
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(address) => Ok(Self::Tcp(address)),
            Err(_) if text.contains('/') => Ok(Self::Unix(text.into())),
            Err(_) => Err("expected an address such as 127.0.0.1:9440, or the path of a socket"),
        }
    }
}

/// Says what to do about a request in rhumb's `namespace` that failed.
pub fn advise(error: Error, namespace: &str) -> anyhow::Error {
    match error {
        Error::Refused(403, _) => anyhow!(
            "you may not reach rhumb's agents. That takes `list` on pods, and `get`\n\
             and `create` on pods/portforward, in the namespace {namespace}. To grant them:\n  \
             kubectl -n {namespace} create role ask-agents --verb=get,create \\\n    \
             --resource=pods/portforward\n  \
             kubectl -n {namespace} create role list-agents --verb=list --resource=pods\n\
             and bind both roles to your user."
        ),
        Error::Refused(401, _) => {
            anyhow!("{error}; log in again, so that `kubectl get nodes` works")
        }
        _ => anyhow!("{error}; see that `kubectl get pods -n {namespace}` works"),
    }
}
