//! Finding the agents: through the API server under the user's own rights, or at an address.
//!
//! Every subcommand that asks an agent takes these flags.

use anyhow::bail;
use rhumb_destination::{
    Name,
    kube::{Api, Error, Placement},
};

use super::conn::{Address, Agent, advise};
use crate::error::bad_input;

const DEFAULT_NAMESPACE: &str = "rhumb-system";

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Agents (by default, those of the current kubeconfig's cluster)")]
pub struct AgentFlags {
    /// Ask only this node's agent
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    node: Option<String>,
    /// Where rhumb is installed [default: rhumb-system, or else wherever it is found]
    #[arg(long, value_name = "NS", value_parser = object_name)]
    rhumb_namespace: Option<String>,
    /// Ask the agent at this --admin address or --admin-socket, with no Kubernetes
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["node", "rhumb_namespace"])]
    agent: Option<Address>,
}

/// No agent was found, as against one that could not be asked.
#[derive(Debug)]
pub struct NoAgent(String);

impl AgentFlags {
    pub fn in_namespace(namespace: &str) -> Self {
        Self { rhumb_namespace: Some(namespace.into()), ..Self::default() }
    }

    pub fn at(address: Address) -> Self {
        Self { agent: Some(address), ..Self::default() }
    }

    /// Whether any other agents that the cluster has are left out.
    pub fn names_one_agent(&self) -> bool {
        self.node.is_some() || self.agent.is_some()
    }

    pub fn is_given(&self) -> bool {
        self.node.is_some() || self.rhumb_namespace.is_some() || self.agent.is_some()
    }

    /// The agents to ask, of which there is at least one: all, or the one that serves `pod`.
    pub async fn find(
        &self,
        pod: Option<&Name>,
    ) -> anyhow::Result<(Vec<Agent>, Option<Placement>)> {
        if let Some(address) = &self.agent {
            return Ok((vec![Agent::At(address.clone())], None));
        }
        let api = crate::kubeconfig::access().await.and_then(|access| access.api()).map_err(|error| match error {
            Error::NoCluster(why) => bad_input(format!(
                "no cluster to ask: {why}; set KUBECONFIG, or give an agent's address with --agent"
            )),
            other => bad_input(other),
        })?;
        let placement = match pod {
            Some(pod) => Some(place(&api, pod).await?),
            None => None,
        };
        let node = placement.as_ref().map(|placement| placement.node.as_str());
        if let Some((node, given)) = node.zip(self.node.as_deref()).filter(|(a, b)| a != b) {
            return Err(bad_input(format!(
                "that pod is on node {node}, not {given}; leave out --node"
            )));
        }
        let node = node.or(self.node.as_deref());
        let namespace = self.rhumb_namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE);
        let mut pods = api.agents(Some(namespace), node).await.map_err(|e| advise(e, namespace))?;
        if pods.is_empty() && self.rhumb_namespace.is_none() {
            pods = api.agents(None, node).await.unwrap_or_default();
        }
        if pods.is_empty() {
            let place = node.map_or("in this cluster".into(), |node| format!("on node {node}"));
            bail!(NoAgent(format!(
                "no rhumb agent is running {place}; `rhumb check` says why, and --rhumb-namespace \
                 says where to look if it is not in {namespace}"
            )));
        }
        Ok((pods.into_iter().map(|pod| Agent::PortForward(api.clone(), pod)).collect(), placement))
    }
}

async fn place(api: &Api, pod: &Name) -> anyhow::Result<Placement> {
    let list = format!("kubectl get pods -n {} -o wide", pod.namespace());
    match api.placement(pod).await {
        Ok(placement) if placement.node.is_empty() => {
            bail!(NoAgent(format!("pod {pod} has no node yet, so no agent serves it")))
        }
        Ok(placement) => Ok(placement),
        Err(Error::Refused(404, _)) => {
            Err(bad_input(format!("there is no pod {pod}; see `{list}`")))
        }
        Err(error) => bail!("cannot find the node of {pod}: {error}; see that `{list}` works"),
    }
}

/// A namespace's or node's name, which is then safe in a URL.
pub fn object_name(text: &str) -> Result<String, String> {
    let whole = format!("a/{text}").parse::<Name>();
    whole.map(|_| text.into()).map_err(|_| "expected letters, digits, dots and dashes".into())
}

impl std::fmt::Display for NoAgent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoAgent {}
