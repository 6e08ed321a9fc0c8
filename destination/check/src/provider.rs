//! Which Kubernetes distribution a cluster is, and the `helm install` line for it.
//!
//! This is the last section of [`crate::report`].

use rhumb_destination_core::Settings;
use serde_json::Value;

use crate::{
    context::Context,
    finding::{Finding, Level},
    format::shell_words,
    inventory::Inventory,
    json::{Release, each, release, text},
};

/// What the chart takes for an empty `agent.cniBinDir`: on k3s, and with no `platform`.
const DEFAULT_CNI_BIN_DIRS: [&str; 2] = ["/var/lib/rancher/k3s/data/cni", "/opt/cni/bin"];

/// The chart's `platform` for a node, if it has one.
fn platform_of(node: &Value) -> Option<&'static str> {
    let has_label = |key: &str| node["metadata"]["labels"].get(key).is_some();
    let kubelet = text(node, "/status/nodeInfo/kubeletVersion");
    let has_flannel =
        node["metadata"]["annotations"].get("flannel.alpha.coreos.com/backend-type").is_some();
    // A provider ID would also match a cluster that its owner built on that cloud.
    let signs = [
        ("aks", has_label("kubernetes.azure.com/cluster")),
        ("eks", kubelet.contains("-eks-")),
        ("gke", kubelet.contains("-gke.")),
        // With another CNI than its own Flannel, k3s has the usual folders.
        ("k3s", kubelet.contains("+k3s") && has_flannel),
        ("kind", text(node, "/spec/providerID").starts_with("kind://")),
    ];
    signs.into_iter().find_map(|(platform, is_seen)| is_seen.then_some(platform))
}

/// Whether a node runs no DaemonSet: AKS's virtual nodes, and Fargate's. The chart leaves these out.
pub(crate) fn is_virtual(node: &Value) -> bool {
    let labels = &node["metadata"]["labels"];
    labels["type"] == "virtual-kubelet" || labels["eks.amazonaws.com/compute-type"] == "fargate"
}

impl Inventory {
    /// The chart's `platform` for this cluster, if it has one.
    pub(crate) fn platform(&self) -> Option<&'static str> {
        self.all("Node").find_map(|(_, node)| platform_of(node))
    }
}

/// The nodes whose k3s is too old to have the folder that the chart's `platform` names.
pub(crate) fn old_k3s(inventory: &Inventory) -> Option<Finding> {
    let volumes = inventory.agent_spec().into_iter().flat_map(|spec| each(spec, "/volumes"));
    let mut folders = volumes.filter(|volume| volume["name"] == "cni-bin");
    if folders.any(|volume| !DEFAULT_CNI_BIN_DIRS.contains(&text(volume, "/hostPath/path"))) {
        return None;
    }
    let is_old = |kubelet: &str| {
        let patch: Option<u32> =
            kubelet.split(['.', '+']).nth(2).and_then(|patch| patch.parse().ok());
        matches!(
            (release(kubelet), patch),
            (Some(Release { major: 1, minor: 29 }), Some(..10))
                | (Some(Release { major: 1, minor: 30 }), Some(..6))
                | (Some(Release { major: 1, minor: 31 }), Some(..2))
        )
    };
    let nodes = inventory.agent_nodes().filter(|(_, node)| {
        platform_of(node) == Some("k3s") && is_old(text(node, "/status/nodeInfo/kubeletVersion"))
    });
    Finding::new(Level::Warn, "platform", "on these nodes, k3s has no fixed folder for CNI plugins")
        .about(nodes.map(|(name, _)| name))
        .fix("upgrade k3s to 1.29.10, 1.30.6, 1.31.2 or later, or set agent.cniBinDir")
        .if_any()
}

/// The line that installs rhumb with the flags that were given, unless it is installed already.
pub(crate) fn install_command(Context { inventory, config, .. }: &Context<'_>) -> Option<Finding> {
    if inventory.is_installed() {
        return None;
    }
    fn list<T: ToString>(key: &str, items: &[T]) -> Option<String> {
        let items: Vec<_> = items.iter().map(T::to_string).collect();
        (!items.is_empty()).then(|| format!("{key}={{{}}}", items.join(",")))
    }
    let (settings, prefixes, usual) =
        (&config.settings, &config.settings.alias_prefixes, Settings::default());
    let switch = |key: &str, is_on: bool| is_on.then(|| format!("{key}=true"));
    let values = [
        inventory.platform().map(|platform| format!("platform={platform}")),
        list("serviceCIDRs", &config.service_ranges).filter(|_| !inventory.has_service_cidrs()),
        (settings.cluster_domain != usual.cluster_domain)
            .then(|| format!("clusterDomain={}", settings.cluster_domain)),
        list("exclusionCIDRs", &settings.exclude),
        list("externalDomains", &settings.external_domains),
        list("clusterNetworks", &settings.cluster_networks),
        list("externalAliasPrefixes", &prefixes.external)
            .filter(|_| prefixes.external != usual.alias_prefixes.external),
        list("serviceAliasPrefixes", &prefixes.service)
            .filter(|_| prefixes.service != usual.alias_prefixes.service),
        switch("cloak", settings.cloak),
        switch("keepPodAddress", settings.keep_pod_address),
        switch("shadowAllServices", settings.shadow_all_services),
        (settings.mtls != usual.mtls).then(|| format!("mtls.mode={}", settings.mtls)),
        (settings.trust_domain != usual.trust_domain)
            .then(|| format!("mtls.trustDomain={}", settings.trust_domain)),
        settings.locality_domain.as_ref().map(|domain| format!("localityDomain={domain}")),
        settings.masquerade.as_ref().map(|_| "masquerade.configMaps={NAMESPACE/NAME}".into()),
        settings.disabled.then(|| "enabled=false".into()),
        Some("image.repository=registry.example.com/rhumb".into()),
        Some(concat!("image.tag=", env!("CARGO_PKG_VERSION")).into()),
    ];
    let mut command = vec![
        "helm",
        "install",
        "rhumb",
        "deploy/helm/rhumb",
        "-n",
        "rhumb-system",
        "--create-namespace",
        "--wait",
    ];
    command.extend(values.iter().flatten().flat_map(|value| ["--set", value]));
    let mut message =
        "to install rhumb here, run this with the registry that has its image".to_owned();
    if settings.masquerade.is_some() {
        message += ", and the ConfigMap that has the masquerade's configuration";
    }
    Some(Finding::new(Level::Ok, "install", message).fix(shell_words(&command)))
}
