//! The pods that rhumb cannot serve in full: those with a network stack of their own, and those of another mesh.
//!
//! The agent, the classifier and `explain` all ask here, so that they agree.

use crate::{name::Name, object::Pod, snapshot::Snapshot};

/// The key under which a pod's `runtimeClassName` is kept among its labels. No real label has two slashes.
pub(crate) const RUNTIME_CLASS_KEY: &str = "rhumb.dev/spec/runtimeClassName";
/// Words in the names of the runtime classes whose pods' traffic passes none of their netfilter.
const SANDBOXED_RUNTIMES: [&str; 3] = ["kata", "gvisor", "runsc"];
const ISTIO_MODE_LABEL: &str = "istio.io/dataplane-mode";

impl Pod {
    /// Why it cannot be enrolled whatever its labels say, if it cannot. Needs the pod's details.
    pub fn skip_reason(&self) -> Option<String> {
        if self.host_network {
            return Some("it uses the node's network".into());
        }
        let class = self.labels.get(RUNTIME_CLASS_KEY)?;
        let is_sandboxed = SANDBOXED_RUNTIMES.iter().any(|word| class.contains(word));
        is_sandboxed.then(|| format!("its runtime class {class} has its own network stack, which rhumb's rules do not see"))
    }
}

impl Snapshot {
    /// Whether Linkerd or Istio redirects the pod's traffic, to a sidecar or to ambient mode's proxy.
    pub fn has_other_mesh(&self, pod: &Name) -> bool {
        let Some(pod) = self.pod(pod) else { return false };
        let inherited = || self.namespace(pod.name.namespace())?.labels.get(ISTIO_MODE_LABEL);
        pod.sidecar
            || pod
                .labels
                .get(ISTIO_MODE_LABEL)
                .or_else(inherited)
                .is_some_and(|mode| mode == "ambient")
    }
}
