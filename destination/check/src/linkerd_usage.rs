//! Collects the Linkerd sidecars, resources and annotations that a cluster has.
//!
//! The inventory shows it each object as it is read. [`crate::linkerd`] turns the result into findings.

use std::collections::{BTreeMap, BTreeSet};

use rhumb_destination_core::Name;
use serde_json::Value;

use crate::json::{each, text};

/// The annotations that rhumb reads too.
const HONOURED: [&str; 2] =
    ["config.linkerd.io/skip-outbound-ports", "config.linkerd.io/opaque-ports"];

/// The starts of those that only place or size the sidecar, or that its injector writes.
const MOOT: [&str; 21] = [
    "linkerd.io/",
    "viz.linkerd.io/",
    "jaeger.linkerd.io/",
    "config.linkerd.io/proxy-cpu-",
    "config.linkerd.io/proxy-memory-",
    "config.linkerd.io/proxy-ephemeral-",
    "config.linkerd.io/proxy-image",
    "config.linkerd.io/proxy-version",
    "config.linkerd.io/proxy-log-",
    "config.linkerd.io/proxy-uid",
    "config.linkerd.io/proxy-gid",
    "config.linkerd.io/proxy-await",
    "config.linkerd.io/image-pull-policy",
    "config.linkerd.io/init-image",
    "config.linkerd.io/debug-image",
    "config.linkerd.io/enable-debug-sidecar",
    "config.linkerd.io/admin-port",
    "config.linkerd.io/control-port",
    "config.linkerd.io/inbound-port",
    "config.linkerd.io/outbound-port",
    "config.linkerd.io/shutdown-grace-period",
];

/// The objects that use each thing.
type Users = BTreeMap<String, BTreeSet<String>>;

#[derive(Debug, Default)]
pub(crate) struct Usage {
    pub(crate) sidecars: BTreeSet<Name>,
    pub(crate) resources: Users,
    pub(crate) annotations: Users,
}

impl Usage {
    pub(crate) fn note(&mut self, group: &str, kind: &str, name: &Name, object: &Value) {
        let labels = &object["metadata"]["labels"];
        // Linkerd's own parts go when it does.
        let own = [
            "linkerd.io/control-plane-component",
            "linkerd.io/extension",
            "linkerd.io/is-control-plane",
        ];
        if own.iter().any(|label| labels.get(label).is_some()) {
            return;
        }
        // A route whose parent is a Gateway is the ingress's business.
        let is_of_service = |parent: &Value| {
            matches!(text(parent, "/kind"), "Service" | "Server" | "EgressNetwork")
        };
        if is_its_domain(group)
            || kind == "TrafficSplit"
            || each(object, "/spec/parentRefs").any(is_of_service)
        {
            self.resources.entry(format!("{kind}.{group}")).or_default().insert(name.to_string());
            return;
        }
        let mut containers =
            each(object, "/spec/containers").chain(each(object, "/spec/initContainers"));
        if containers.any(|container| text(container, "/name") == "linkerd-proxy") {
            self.sidecars.insert(name.clone());
        }
        let keys =
            object["metadata"]["annotations"].as_object().into_iter().flat_map(|map| map.keys());
        for key in
            keys.filter(|key| matches!(kind, "Pod" | "Namespace" | "Service") && is_lost(key))
        {
            self.annotations.entry(key.clone()).or_default().insert(format!("{kind} {name}"));
        }
    }
}

pub(crate) fn is_its_domain(domain: &str) -> bool {
    domain == "linkerd.io" || domain.ends_with(".linkerd.io")
}

fn is_lost(annotation: &str) -> bool {
    annotation.split_once('/').is_some_and(|(domain, _)| is_its_domain(domain))
        && !HONOURED.contains(&annotation)
        && !MOOT.iter().any(|start| annotation.starts_with(start))
        && !annotation.ends_with("/proxy-enable-native-sidecar")
        && !annotation.ends_with("/proxy-wait-before-exit-seconds")
}
