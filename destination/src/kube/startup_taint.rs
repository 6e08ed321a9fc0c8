//! Keeps new pods off a node until its agent is ready.
//!
//! A node registers with the taint, and its agent asks for it to be lifted. The node is then annotated with its
//! boot ID, so that the taint can be put back after a reboot. The destination service does both, since a role
//! that let an agent change its own Node would let it change every other.

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, reflector, watcher},
};
use serde_json::{Value, json};

use super::api::{Api, Error, call};

/// The boot of a node in which its agent was last ready.
const BOOT_ANNOTATION: &str = "rhumb.dev/ready-boot-id";

/// One taint, on every node.
#[derive(Clone)]
pub struct StartupTaint {
    api: Api,
    key: String,
    nodes: reflector::Store<Node>,
}

impl StartupTaint {
    /// Starts a task that puts the taint back on each node that reboots.
    pub fn start(api: Api, key: String) -> Self {
        let (nodes, writer) = reflector::store();
        let watch = watcher(kube::Api::all(api.0.clone()), watcher::Config::default());
        let changed = watch.default_backoff().modify(trim).reflect(writer).applied_objects();
        let taint = Self { api, key, nodes };
        let own = taint.clone();
        tokio::spawn(async move {
            let mut changed = std::pin::pin!(changed);
            while let Some(node) = changed.next().await {
                // The main watch of the nodes reports errors.
                let Ok(node) = node else { continue };
                if let Err(error) = own.patch(&node, after_reboot(&node, &own.key)).await {
                    tracing::warn!(node = node.name_any(), %error, "cannot taint the rebooted node");
                }
            }
        });
        taint
    }

    /// A node's agent is ready. It says so again every few seconds, which costs nothing once the taint is off.
    pub(crate) async fn lift(&self, node: &str) -> Result<(), Error> {
        match self.nodes.get(&reflector::ObjectRef::new(node)) {
            Some(node) => self.patch(&node, when_ready(&node, &self.key)).await,
            None => Ok(()),
        }
    }

    async fn patch(&self, node: &Node, patch: Option<Value>) -> Result<(), Error> {
        let Some(mut patch) = patch else { return Ok(()) };
        // The list of taints is replaced whole, so the node must not have changed meanwhile.
        patch["metadata"]["resourceVersion"] = json!(node.resource_version());
        let (nodes, name) = (kube::Api::<Node>::all(self.api.0.clone()), node.name_any());
        match call(nodes.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(patch))).await
        {
            // It is looked at again, at the watch's next event or the agent's next call.
            Ok(_) | Err(Error::Refused(404 | 409, _)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

fn when_ready(node: &Node, key: &str) -> Option<Value> {
    let others: Vec<_> = taints(node).iter().filter(|taint| taint.key != key).collect();
    let is_due = others.len() < taints(node).len() || ready_boot(node) != boot(node);
    let annotations = json!({BOOT_ANNOTATION: boot(node)});
    is_due.then(|| json!({"metadata": {"annotations": annotations}, "spec": {"taints": others}}))
}

fn after_reboot(node: &Node, key: &str) -> Option<Value> {
    let has_rebooted = ready_boot(node)? != boot(node)?;
    let own = Taint { key: key.into(), effect: "NoSchedule".into(), ..Taint::default() };
    let is_due = has_rebooted && taints(node).iter().all(|taint| taint.key != key);
    is_due.then(|| json!({"spec": {"taints": Vec::from_iter(taints(node).iter().chain([&own]))}}))
}

fn taints(node: &Node) -> &[Taint] {
    node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
}

fn boot(node: &Node) -> Option<&String> {
    Some(&node.status.as_ref()?.node_info.as_ref()?.boot_id)
}

fn ready_boot(node: &Node) -> Option<&String> {
    node.annotations().get(BOOT_ANNOTATION)
}

/// Most of a Node is its list of images.
fn trim(node: &mut Node) {
    node.managed_fields_mut().clear();
    if let Some(status) = &mut node.status {
        status.images = None;
    }
}
