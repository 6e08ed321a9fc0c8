//! Finds the agents' pods, and reaches them through the API server as `kubectl port-forward` does.
//!
//! `rhumb status`, `tap`, `top` and `explain` use it, so they need only the user's kubeconfig.

use std::{cmp::Reverse, net::IpAddr};

use k8s_openapi::api::core::v1::Pod;
use kube::{api::ListParams, client::UpgradeConnectionError::ProtocolSwitch};
use rhumb_destination_core::Name;
use tokio::io::{AsyncRead, AsyncWrite};

use super::api::{Api, Error, call};

pub(super) const SELECTOR: &str = "app.kubernetes.io/name=rhumb,app.kubernetes.io/component=agent";

/// A running agent's pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentPod {
    /// The pod.
    pub name: Name,
    /// Its node.
    pub node: String,
    port: u16,
}

/// Where a pod runs, and what its spec says of names.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// Its node, or nothing.
    pub node: String,
    /// `ClusterFirst`, `Default` or `None`, as it takes effect.
    pub dns_policy: String,
    /// Those of its `dnsConfig`.
    pub nameservers: Vec<IpAddr>,
    /// The search list of its `dnsConfig`.
    pub search: Vec<String>,
    /// The option of that name.
    pub ndots: Option<usize>,
    /// Its `hostAliases`.
    pub hosts: Vec<(String, IpAddr)>,
}

impl Api {
    /// One agent's pod for each node, by node. With no namespace, all are searched.
    pub async fn agents(
        &self,
        namespace: Option<&str>,
        node: Option<&str>,
    ) -> Result<Vec<AgentPod>, Error> {
        let pods = match namespace {
            Some(namespace) => kube::Api::<Pod>::namespaced(self.0.clone(), namespace),
            None => kube::Api::all(self.0.clone()),
        };
        let on_node = node.map(|node| format!(",spec.nodeName={node}")).unwrap_or_default();
        let wanted = ListParams::default().labels(SELECTOR);
        let wanted = wanted.fields(&format!("status.phase=Running{on_node}"));
        Ok(one_for_each_node(call(pods.list(&wanted)).await?.items))
    }

    /// Where a pod runs.
    pub async fn placement(&self, pod: &Name) -> Result<Placement, Error> {
        let pods = kube::Api::<Pod>::namespaced(self.0.clone(), pod.namespace());
        let spec = call(pods.get(pod.local())).await?.spec.unwrap_or_default();
        let dns = spec.dns_config.unwrap_or_default();
        let ndots = dns.options.iter().flatten().find(|o| o.name.as_deref() == Some("ndots"));
        let hosts = spec.host_aliases.into_iter().flatten().flat_map(|alias| {
            let address = alias.ip.parse().ok();
            alias.hostnames.into_iter().flatten().filter_map(move |name| Some((name, address?)))
        });
        Ok(Placement {
            node: spec.node_name.unwrap_or_default(),
            dns_policy: match (spec.dns_policy.as_deref(), spec.host_network) {
                (Some(policy @ ("Default" | "None")), _) => policy,
                (Some("ClusterFirst"), Some(true)) => "Default",
                _ => "ClusterFirst",
            }
            .into(),
            nameservers: dns.nameservers.iter().flatten().filter_map(|a| a.parse().ok()).collect(),
            ndots: ndots.and_then(|option| option.value.as_ref()?.parse().ok()),
            search: dns.searches.unwrap_or_default(),
            hosts: hosts.collect(),
        })
    }

    /// A connection to the admin port on an agent's node. It ends at once if nothing listens there.
    pub async fn forward(
        &self,
        agent: &AgentPod,
    ) -> Result<impl AsyncRead + AsyncWrite + Unpin + Send + use<>, Error> {
        let pods = kube::Api::<Pod>::namespaced(self.0.clone(), agent.name.namespace());
        let open = async {
            match pods.portforward(agent.name.local(), &[agent.port]).await {
                Err(kube::Error::UpgradeConnection(ProtocolSwitch(code))) => Ok(Err(code)),
                opened => opened.map(Ok),
            }
        };
        let refused =
            |code: u16| Error::Refused(code, format!("no port-forward to {}", agent.name));
        let mut forwarder = call(open).await?.map_err(|code| refused(code.as_u16()))?;
        forwarder.take_stream(agent.port).ok_or_else(|| refused(502))
    }
}

/// In an upgrade a node has two. They share its port, so the one that will stay is the way in.
fn one_for_each_node(mut pods: Vec<Pod>) -> Vec<AgentPod> {
    pods.sort_by_cached_key(|pod| {
        let meta = &pod.metadata;
        (meta.deletion_timestamp.is_some(), Reverse(meta.creation_timestamp.clone()))
    });
    let agent = |pod: Pod| {
        let spec = pod.spec?;
        let mut words = spec.containers.iter().flat_map(|c| c.args.iter().flatten());
        let admin = words.find_map(|word| word.strip_prefix("--admin=")?.rsplit(':').next());
        Some(AgentPod {
            port: admin.map_or(Some(9440), |port| port.parse().ok())?,
            name: Name::new(&pod.metadata.namespace?, &pod.metadata.name?),
            node: spec.node_name?,
        })
    };
    let mut agents: Vec<_> = pods.into_iter().filter_map(agent).collect();
    agents.sort_by(|a, b| a.node.cmp(&b.node));
    agents.dedup_by(|a, b| a.node == b.node);
    agents
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn of_a_nodes_agents_the_newest_that_is_staying_is_chosen() {
        let pod = |name: &str, node: &str, day: u8, deleted: Option<&str>| {
            serde_json::from_value(json!({
                "metadata": {
                    "namespace": "r", "name": name, "deletionTimestamp": deleted,
                    "creationTimestamp": format!("2030-01-0{day}T00:00:00Z"),
                },
                "spec": {"nodeName": node, "containers": [{"name": "agent", "args": ["--admin=[::]:77"]}]},
            }))
            .unwrap()
        };
        let gone = Some("2030-02-01T00:00:00Z");
        let pods = [("b", "2", 1, gone), ("old", "1", 1, None), ("new", "1", 2, None)];
        let pods = pods.into_iter().chain([("undone", "1", 3, gone)]);
        let chosen = one_for_each_node(pods.map(|(a, b, c, d)| pod(a, b, c, d)).collect());
        let chosen: Vec<_> = chosen.iter().map(|agent| (agent.name.local(), agent.port)).collect();
        assert_eq!(chosen, [("new", 77), ("b", 77)]);
    }
}
