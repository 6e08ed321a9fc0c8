//! The Kubernetes wire format. Only the fields named here are ever kept.
//!
//! The manifests and the API watch both come through here, so an object means the same from either
//! source.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use rhumb_policy::{
    AuthorizationSpec, Cidr, FieldError, Identity, Labels, OutboundSpec, route::CallAnnotations,
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;
use smol_str::SmolStr;

use crate::{
    annotations::{Annotations, EXCLUSIONS_ANNOTATION, EXCLUSIONS_KEY, Overrides, Routing},
    eligibility::RUNTIME_CLASS_KEY,
    misspelt::{self, Holder},
    name::Name,
    object::{
        AppProtocol, AuthorizationPolicy, CLUSTER_DNS, EndpointSlice, HandledBy, Hints, Kind,
        Namespace, Node, Object, OutboundPolicy, Pod, PodDetails, Protocol, Service, ServiceCidr,
        ServicePort, SliceEndpoint, SlicePort, Topology,
    },
    owner::Owner,
};

/// The API version of rhumb's own resources.
pub const API_VERSION: &str = "rhumb.dev/v1alpha1";

/// The annotation that says whether a pod is enrolled.
pub const STATUS_ANNOTATION: &str = "rhumb.dev/status";
/// The annotation of a pod that holds a certificate and accepts mTLS. Its value is the SPIFFE ID.
pub const IDENTITY_ANNOTATION: &str = "rhumb.dev/identity";

/// Kubernetes' default for `sessionAffinityConfig.clientIP.timeoutSeconds`.
const DEFAULT_AFFINITY: Duration = Duration::from_secs(10_800);

/// The containers of the meshes that rhumb can work beside.
const SIDECARS: [&str; 2] = ["linkerd-proxy", "istio-proxy"];

impl Kind {
    /// Reads an object of this kind.
    pub fn decode(self, value: &Value) -> Result<Object, FieldError> {
        Ok(match self {
            Self::Service => Object::Service(Arc::new(service(read(value)?)?)),
            Self::EndpointSlice => Object::Slice(Arc::new(slice(read(value)?)?)),
            Self::Pod => Object::Pod(Arc::new(pod(read(value)?)?)),
            Self::Node => Object::Node(Arc::new(node(read(value)?)?)),
            Self::Namespace => {
                let Wire::<Ignored> { metadata, .. } = read(value)?;
                let overrides = Overrides::of_namespace(&metadata.annotations, &metadata.labels);
                Object::Namespace(Arc::new(Namespace {
                    name: metadata.global()?,
                    annotations: Annotations::of_callee(
                        metadata.checked(Holder::Namespace, overrides),
                        &metadata.annotations,
                        |_| None,
                    ),
                    labels: metadata.labels,
                }))
            }
            Self::ServiceCIDR => {
                let Wire::<ServiceCidrSpec> { metadata, spec, .. } = read(value)?;
                Object::ServiceCidr(Arc::new(ServiceCidr {
                    name: metadata.global()?,
                    cidrs: spec.cidrs,
                }))
            }
            Self::OutboundPolicy => {
                let WirePolicy::<OutboundSpec> { metadata, spec, .. } = read(value)?;
                spec.validate()?;
                Object::Policy(Arc::new(OutboundPolicy { name: metadata.global()?, spec }))
            }
            Self::AuthorizationPolicy => {
                let WirePolicy::<AuthorizationSpec> { metadata, spec, .. } = read(value)?;
                spec.validate()?;
                Object::Authorization(Arc::new(AuthorizationPolicy {
                    name: metadata.namespaced()?,
                    spec,
                }))
            }
        })
    }
}

/// The spec of a cluster-scoped policy that is no [`Kind`].
pub(crate) fn read_cluster_policy<Spec: DeserializeOwned>(
    value: &Value,
) -> Result<Spec, FieldError> {
    let WirePolicy { metadata, spec, .. } = read(value)?;
    metadata.global().map(|_| spec)
}

pub(crate) fn read<T: DeserializeOwned>(value: &Value) -> Result<T, FieldError> {
    // Tracking the path is slow, so it is done only to explain a failure.
    T::deserialize(value).or_else(|_| {
        serde_path_to_error::deserialize(value)
            .map_err(|error| field_error(&error.path().to_string(), error.inner()))
    })
}

fn field_error(path: &str, cause: impl ToString) -> FieldError {
    FieldError { path: path.into(), cause: cause.to_string() }
}

/// Kubernetes writes an empty list or map as `null`.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(d: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(d)?.unwrap_or_default())
}

/// Declares a struct whose fields may each be missing or null.
macro_rules! lenient {
    ($($name:ident { $($(#[$meta:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase", expecting = "a map")]
        struct $name {
            $($(#[$meta])* #[serde(deserialize_with = "nullable")] $field: $type),*
        }
    )*};
}

lenient! {
    Metadata {
        name: String,
        namespace: String,
        uid: String,
        labels: Labels,
        annotations: BTreeMap<String, Value>,
        deletion_timestamp: Option<String>,
        owner_references: Vec<OwnerReference>,
    }
    OwnerReference { kind: SmolStr, name: String, controller: bool }
    Ignored {}
    ServiceSpec {
        #[serde(rename = "clusterIP")] cluster_ip: String,
        #[serde(rename = "clusterIPs")] cluster_ips: Vec<String>,
        ports: Vec<WirePort>,
        selector: Labels,
        session_affinity: String,
        session_affinity_config: AffinityConfig,
        internal_traffic_policy: String,
    }
    AffinityConfig { #[serde(rename = "clientIP")] client_ip: ClientIpConfig }
    ClientIpConfig { timeout_seconds: Option<u32> }
    WirePort { name: SmolStr, port: Option<u16>, protocol: Protocol, app_protocol: String }
    WireSlice {
        metadata: Metadata,
        address_type: String,
        ports: Vec<WirePort>,
        endpoints: Vec<WireEndpoint>,
    }
    WireEndpoint {
        addresses: Vec<String>,
        conditions: Conditions,
        node_name: SmolStr,
        zone: SmolStr,
        target_ref: TargetRef,
        hints: WireHints,
    }
    Conditions { ready: Option<bool>, serving: Option<bool>, terminating: bool }
    TargetRef { name: String, uid: String }
    WireHints { for_zones: Vec<Named>, for_nodes: Vec<Named> }
    Named { name: SmolStr }
    PodSpec {
        node_name: SmolStr,
        host_network: bool,
        runtime_class_name: SmolStr,
        service_account_name: String,
        service_account: String,
        containers: Vec<Container>,
        init_containers: Vec<Container>,
    }
    Container { name: SmolStr, ports: Vec<ContainerPort> }
    ContainerPort { name: SmolStr, container_port: u16 }
    PodStatus {
        phase: String,
        #[serde(rename = "podIP")] pod_ip: String,
        #[serde(rename = "podIPs")] pod_ips: Vec<PodIp>,
    }
    PodIp { ip: String }
    NodeSpec {
        #[serde(rename = "podCIDR")] pod_cidr: String,
        #[serde(rename = "podCIDRs")] pod_cidrs: Vec<String>,
    }
    NodeStatus { addresses: Vec<NodeAddress> }
    NodeAddress { address: String, r#type: String }
    ServiceCidrSpec { cidrs: Vec<Cidr> }
}

#[derive(Deserialize)]
#[serde(bound = "Spec: DeserializeOwned + Default, Status: DeserializeOwned + Default")]
struct Wire<Spec, Status = Ignored> {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: Spec,
    #[serde(default, deserialize_with = "nullable")]
    status: Status,
}

/// Strict, unlike the others: a misplaced key here would silently change a policy.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WirePolicy<Spec> {
    #[serde(default, rename = "apiVersion")]
    _api_version: String,
    #[serde(default, rename = "kind")]
    _kind: String,
    metadata: Metadata,
    spec: Spec,
    #[serde(default, rename = "status")]
    _status: Option<Ignored>,
}

impl Metadata {
    fn global(&self) -> Result<Name, FieldError> {
        Ok(name_part("metadata.name", &self.name)?.into())
    }

    fn namespaced(&self) -> Result<Name, FieldError> {
        let namespace = if self.namespace.is_empty() { "default" } else { &self.namespace };
        Ok(Name::new(
            name_part("metadata.namespace", namespace)?,
            name_part("metadata.name", &self.name)?,
        ))
    }

    /// The overrides, with what is wrong with the object's keys among their faults.
    fn checked(&self, holder: Holder, mut overrides: Overrides) -> Overrides {
        overrides.faults.extend(misspelt::faults(holder, &self.labels, &self.annotations));
        overrides
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key)?.as_str()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(SmolStr::as_str)
    }
}

fn name_part<'a>(path: &str, part: &'a str) -> Result<&'a str, FieldError> {
    match part {
        "" => Err(field_error(path, "the name is missing")),
        _ if Name::is_valid_part(part) => Ok(part),
        _ => Err(field_error(path, format!("{part:?} is not a Kubernetes name"))),
    }
}

/// Reads a field that Kubernetes writes twice: as a list, and its first item alone.
fn plural<T>(
    (list_path, list): (&str, &[String]),
    (one_path, one): (&str, &str),
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, FieldError> {
    let present = |text: &str| !text.is_empty() && text != "None";
    if list.is_empty() && present(one) {
        return Ok(vec![parse(one).map_err(|cause| field_error(one_path, cause))?]);
    }
    let items = list.iter().enumerate().filter(|(_, text)| present(text));
    items
        .map(|(i, text)| {
            parse(text).map_err(|cause| field_error(&format!("{list_path}[{i}]"), cause))
        })
        .collect()
}

fn address(text: &str) -> Result<IpAddr, String> {
    let address: IpAddr = text.parse().map_err(|_| format!("{text:?} is not an IP address"))?;
    Ok(address.to_canonical())
}

fn service(Wire { metadata, spec, .. }: Wire<ServiceSpec>) -> Result<Service, FieldError> {
    let name = metadata.namespaced()?;
    let is_dns = CLUSTER_DNS.contains(&name.as_str())
        || (name.namespace() == "kube-system" && metadata.label("k8s-app") == Some("kube-dns"));
    let steward = if is_dns || name.as_str() == "default/kubernetes" {
        HandledBy::Cluster
    } else if metadata.label("service.kubernetes.io/service-proxy-name").is_some() {
        HandledBy::OtherProxy
    } else {
        HandledBy::Mesh
    };
    let named = |name: &str| spec.ports.iter().find(|port| port.name == name)?.port;
    let mut overrides =
        metadata.checked(Holder::Service, Overrides::read(&metadata.annotations, named));
    let routing =
        Routing { annotations: CallAnnotations::read(&metadata.annotations), routes: Vec::new() };
    overrides.faults.extend(routing.annotations.faults.first().cloned());
    let annotations =
        Annotations::of_callee(overrides, &metadata.annotations, named).with_routing(routing);
    let ports = spec.ports.into_iter().enumerate().map(|(i, port)| {
        let missing = || field_error(&format!("spec.ports[{i}]"), "needs a port from 1 to 65535");
        Ok(ServicePort {
            number: port.port.filter(|number| *number != 0).ok_or_else(missing)?,
            protocol: port.protocol,
            app: declared(&port.app_protocol, &port.name),
            name: port.name,
        })
    });
    let timeout = spec.session_affinity_config.client_ip.timeout_seconds;
    Ok(Service {
        name,
        cluster_ips: plural(
            ("spec.clusterIPs", &spec.cluster_ips),
            ("spec.clusterIP", &spec.cluster_ip),
            address,
        )?,
        ports: ports.collect::<Result<_, _>>()?,
        steward,
        selector: spec.selector,
        annotations,
        affinity: (spec.session_affinity == "ClientIP").then(|| {
            timeout.map_or(DEFAULT_AFFINITY, |seconds| Duration::from_secs(seconds.into()))
        }),
        node_local: spec.internal_traffic_policy == "Local",
    })
}

/// What `appProtocol`, or else the port's name up to its first dash, declares.
fn declared(app_protocol: &str, port_name: &str) -> AppProtocol {
    let word = match app_protocol {
        "" => port_name.split('-').next(),
        _ => app_protocol.rsplit('/').next(),
    };
    match word.unwrap_or_default().to_ascii_lowercase().as_str() {
        "http" | "http2" | "h2c" | "grpc" | "grpc-web" | "ws" => AppProtocol::Http,
        "tcp" | "tls" | "https" | "wss" | "opaque" => AppProtocol::Opaque,
        _ => AppProtocol::Unknown,
    }
}

fn slice(wire: WireSlice) -> Result<EndpointSlice, FieldError> {
    let name = wire.metadata.namespaced()?;
    let owner = wire.metadata.label("kubernetes.io/service-name").unwrap_or_default();
    let mut endpoints = Vec::with_capacity(wire.endpoints.len());
    for (i, endpoint) in wire.endpoints.into_iter().enumerate() {
        // Only the first address has a meaning, and kube-proxy ignores names.
        let Some(text) = endpoint.addresses.first().filter(|_| wire.address_type != "FQDN") else {
            continue;
        };
        let Conditions { ready, serving, terminating } = endpoint.conditions;
        let TargetRef { name, uid } = endpoint.target_ref;
        let names = |list: Vec<Named>| list.into_iter().map(|named| named.name).collect();
        endpoints.push(SliceEndpoint {
            address: address(text)
                .map_err(|e| field_error(&format!("endpoints[{i}].addresses[0]"), e))?,
            uid: if uid.is_empty() { name } else { uid }.as_str().into(),
            ready: ready.unwrap_or(true),
            draining: terminating && serving.unwrap_or(true),
            place: Arc::new(Topology {
                node: endpoint.node_name,
                zone: endpoint.zone,
                hints: Hints {
                    zones: names(endpoint.hints.for_zones),
                    nodes: names(endpoint.hints.for_nodes),
                },
            }),
        });
    }
    let ports = wire.ports.into_iter().filter_map(|WirePort { name, port, protocol, .. }| {
        Some(SlicePort { name, number: port?, protocol })
    });
    Ok(EndpointSlice {
        service: Name::new(name.namespace(), owner),
        name,
        ports: ports.collect(),
        endpoints,
    })
}

fn pod(Wire { mut metadata, spec, status }: Wire<PodSpec, PodStatus>) -> Result<Pod, FieldError> {
    let is_ambient = metadata.annotation("ambient.istio.io/redirection") == Some("enabled");
    let listed: Vec<_> = status.pod_ips.into_iter().map(|entry| entry.ip).collect();
    let addresses = plural(("status.podIPs", &listed), ("status.podIP", &status.pod_ip), address)?;
    let finished = matches!(status.phase.as_str(), "Succeeded" | "Failed");
    let containers = || spec.containers.iter().chain(&spec.init_containers);
    let named = |name: &str| {
        let mut ports = containers().flat_map(|container| &container.ports);
        ports.find(|port| port.name == name).map(|port| port.container_port)
    };
    let name = metadata.namespaced()?;
    let accounts = [&spec.service_account_name, &spec.service_account];
    let account = accounts.into_iter().find(|name| !name.is_empty()).map_or("default", |name| name);
    let overrides = metadata.checked(Holder::Pod, Overrides::read(&metadata.annotations, named));
    if !spec.runtime_class_name.is_empty() {
        metadata.labels.insert(RUNTIME_CLASS_KEY.into(), spec.runtime_class_name.clone());
    }
    if let Some(digest) = metadata.annotation(EXCLUSIONS_ANNOTATION).map(SmolStr::from) {
        metadata.labels.insert(EXCLUSIONS_KEY.into(), digest);
    }
    let controller = metadata.owner_references.iter().find(|owner| owner.controller);
    let owner =
        controller.and_then(|by| Owner::of_controller(&by.kind, &by.name, &metadata.labels));
    Ok(Pod {
        identity: Identity::new(name.namespace(), account).ok(),
        accepts_mtls: metadata.annotations.contains_key(IDENTITY_ANNOTATION),
        annotations: Annotations::from(overrides).with_owner(owner),
        name,
        // A static pod runs under another UID than its mirror in the API has.
        uid: metadata.annotation("kubernetes.io/config.mirror").unwrap_or(&metadata.uid).into(),
        addresses: if finished || spec.host_network { Box::default() } else { addresses.into() },
        terminating: metadata.deletion_timestamp.is_some(),
        details: Some(Box::new(PodDetails {
            node: spec.node_name.clone(),
            finished,
            sidecar: is_ambient
                || containers().any(|container| SIDECARS.contains(&container.name.as_str())),
            host_network: spec.host_network,
            status: metadata.annotation(STATUS_ANNOTATION).map(Into::into),
            labels: metadata.labels,
        })),
    })
}

fn node(
    Wire { metadata, spec, mut status }: Wire<NodeSpec, NodeStatus>,
) -> Result<Node, FieldError> {
    // An egress tunnel uses a node's first address, and Kubernetes promises no order.
    status.addresses.sort_by_key(|listed| listed.r#type != "InternalIP");
    Ok(Node {
        name: metadata.global()?,
        zone: metadata.label("topology.kubernetes.io/zone").unwrap_or_default().into(),
        // The list holds host names too.
        addresses: status.addresses.iter().filter_map(|a| address(&a.address).ok()).collect(),
        pod_cidrs: plural(
            ("spec.podCIDRs", &spec.pod_cidrs),
            ("spec.podCIDR", &spec.pod_cidr),
            |text| {
                text.parse::<ipnet::IpNet>()
                    .map(Cidr::from)
                    .map_err(|_| format!("{text:?} is not a CIDR"))
            },
        )?,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn app_protocol_outranks_the_port_name() {
        for (app_protocol, name, want) in [
            ("", "http", AppProtocol::Http),
            ("", "grpc-api", AppProtocol::Http),
            ("", "httpd", AppProtocol::Unknown),
            ("", "tcp-db", AppProtocol::Opaque),
            ("kubernetes.io/h2c", "tcp", AppProtocol::Http),
            ("HTTPS", "http", AppProtocol::Opaque),
            ("postgresql", "http", AppProtocol::Unknown),
        ] {
            assert_eq!(declared(app_protocol, name), want, "{app_protocol} {name}");
        }
    }

    #[test]
    fn a_pod_is_named_for_the_workload_that_outlasts_it() {
        for (kind, name, is_controller, wanted) in [
            ("ReplicaSet", "api-5568c4b894", true, "deploy/api"),
            ("ReplicaSet", "api-7f9", true, "rollout/api"),
            ("ReplicaSet", "by-hand", true, "rs/by-hand"),
            ("StatefulSet", "db", true, "sts/db"),
            ("DaemonSet", "logs", true, "ds/logs"),
            ("Job", "report-29384756", true, "cronjob/report"),
            ("Job", "migrate-2", true, "job/migrate-2"),
            ("Cluster", "pg", true, "cluster/pg"),
            ("Node", "node1", true, "pod/p"),
            ("ConfigMap", "settings", false, "pod/p"),
            ("Odd", "a\"b", true, "pod/p"),
        ] {
            let pod = json!({"metadata": {
                "namespace": "shop", "name": "p",
                "labels": {"pod-template-hash": "5568c4b894", "rollouts-pod-template-hash": "7f9"},
                "ownerReferences": [{"kind": kind, "name": name, "controller": is_controller}],
            }});
            let Ok(Object::Pod(pod)) = Kind::Pod.decode(&pod) else { panic!("{pod}") };
            assert_eq!(pod.workload(), format!("shop/{wanted}"));
        }
    }
}
