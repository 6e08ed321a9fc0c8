//! Collects the Linkerd sidecars, resources and annotations that a cluster has.
//!
//! The inventory shows it each object as it is read. [`crate::linkerd`] turns the result into findings.

use std::collections::{BTreeMap, BTreeSet};

use rhumb_destination_core::Name;
use rhumb_policy::route::{CallAnnotations, GATEWAY_GROUP, RouteKind};
use serde_json::Value;

use crate::json::{each, text};

/// The annotation that says which resource an object of `rhumb convert` was made from.
pub(crate) const ORIGIN_ANNOTATION: &str = "rhumb.dev/converted-from";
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
    /// The resources themselves, by kind and name.
    pub(crate) objects: BTreeMap<(String, Name), Value>,
    /// The kind and name of each resource that an object of `rhumb convert` names as its origin.
    pub(crate) converted: BTreeSet<(String, Name)>,
    /// For each `NAMESPACE/PORT NAME`, the pods that have such a port, and its number there.
    pub(crate) named_ports: BTreeMap<Name, Vec<(Name, u64)>>,
}

/// The kind and name of the resource that an object was made from, if it was.
pub(crate) fn origin_of(object: &Value) -> Option<(String, Name)> {
    let metadata = &object["metadata"];
    let (kind, name) = metadata["annotations"][ORIGIN_ANNOTATION].as_str()?.split_once('/')?;
    Some((kind.into(), Name::new(metadata["namespace"].as_str().unwrap_or("default"), name)))
}

impl Usage {
    pub(crate) fn note(&mut self, group: &str, kind: &str, name: &Name, object: &Value) {
        self.converted.extend(origin_of(object));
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
        let is_enforced = group == GATEWAY_GROUP && RouteKind::named(kind).is_some();
        let is_lost_parent = |parent: &Value| match text(parent, "/kind") {
            "Service" => !is_enforced,
            other => matches!(other, "Server" | "EgressNetwork"),
        };
        if is_its_domain(group)
            || kind == "TrafficSplit"
            || each(object, "/spec/parentRefs").any(is_lost_parent)
        {
            self.resources.entry(format!("{kind}.{group}")).or_default().insert(name.to_string());
            // Linkerd and Gateway API each have an HTTPRoute.
            let kind = if group == GATEWAY_GROUP { format!("{kind}.{group}") } else { kind.into() };
            self.objects.insert((kind, with_namespace(name)), object.clone());
            return;
        }
        for container in
            each(object, "/spec/containers").chain(each(object, "/spec/initContainers"))
        {
            if text(container, "/name") == "linkerd-proxy" {
                self.sidecars.insert(name.clone());
            }
            for port in each(container, "/ports") {
                let Some((port_name, number)) =
                    port["name"].as_str().zip(port["containerPort"].as_u64())
                else {
                    continue;
                };
                let pod = with_namespace(name);
                self.named_ports
                    .entry(Name::new(pod.namespace(), port_name))
                    .or_default()
                    .push((pod, number));
            }
        }
        let keys =
            object["metadata"]["annotations"].as_object().into_iter().flat_map(|map| map.keys());
        for key in
            keys.filter(|key| matches!(kind, "Pod" | "Namespace" | "Service") && is_lost(kind, key))
        {
            self.annotations.entry(key.clone()).or_default().insert(format!("{kind} {name}"));
        }
    }

    /// Whether an object was made from this entry of `resources`. An origin may leave its kind's group out.
    pub(crate) fn is_converted(&self, kind_and_group: &str, name: &str) -> bool {
        let name = with_namespace(&name.into());
        let kind = kind_and_group.split('.').next().unwrap_or_default();
        [kind_and_group, kind]
            .iter()
            .any(|kind| self.converted.contains(&(kind.to_string(), name.clone())))
    }

    /// Linkerd's resources of one kind.
    pub(crate) fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = (&'a Name, &'a Value)> {
        let from = self.objects.range((kind.to_owned(), Name::default())..);
        from.take_while(move |((other, _), _)| other == kind)
            .map(|((_, name), object)| (name, object))
    }
}

/// A manifest may leave its namespace out.
fn with_namespace(name: &Name) -> Name {
    if name.namespace().is_empty() { Name::new("default", name.local()) } else { name.clone() }
}

pub(crate) fn is_its_domain(domain: &str) -> bool {
    domain == "linkerd.io" || domain.ends_with(".linkerd.io")
}

fn is_lost(kind: &str, annotation: &str) -> bool {
    let is_honoured = HONOURED.contains(&annotation)
        || (kind == "Service" && CallAnnotations::is_known(annotation));
    annotation.split_once('/').is_some_and(|(domain, _)| is_its_domain(domain))
        && !is_honoured
        && !MOOT.iter().any(|start| annotation.starts_with(start))
        && !annotation.ends_with("/proxy-enable-native-sidecar")
        && !annotation.ends_with("/proxy-wait-before-exit-seconds")
}
