//! Between the snapshot's types and the protocol's.
//!
//! The server encodes with it and the client decodes with it, so a new field needs a line in each
//! direction.

use std::{collections::HashSet, hash::Hash, sync::Arc, time::Duration};

use bytes::Bytes;
use prost::Message;
use rhumb_destination_core::{
    AliasPrefixes, Annotations, AppProtocol, AuthorizationPolicy, EndpointSlice, HandledBy, Hints,
    Key, Kind, Name, Namespace, Node, Object, OutboundPolicy, Overrides, Owner, Pod, PodDetails,
    Protocol, Routing, Service, ServiceCidr, ServicePort, Settings, SliceEndpoint, SlicePort,
    Topology, Trust, Uid, masquerade::Masquerade,
};
use rhumb_policy::{
    Exclusion, Identity, Labels, MtlsMode, OutboundSpec, PortSet,
    route::{CallAnnotations, Route},
};
use smol_str::SmolStr;

use super::{
    authorization, egress,
    fields::{decode_selector, each, encode_selector, parse, parsed, texts},
    wire,
    wire::{object::Kind as Body, port, service},
};

/// An object as the agent on `node` needs it: other nodes' pods are only names and addresses.
pub(crate) fn encode(object: &Object, node: &str) -> Bytes {
    let body = match object {
        Object::Service(o) => Body::Service(wire::Service {
            cluster_ips: texts(&o.cluster_ips),
            ports: o
                .ports
                .iter()
                .map(|p| encode_port(&p.name, p.number, p.protocol, p.app))
                .collect(),
            steward: match o.steward {
                HandledBy::Mesh => service::Steward::Mesh,
                HandledBy::Cluster => service::Steward::Cluster,
                HandledBy::OtherProxy => service::Steward::OtherProxy,
            } as i32,
            affinity_seconds: o.affinity.map(|affinity| affinity.as_secs()),
            node_local: o.node_local,
            annotations: encode_annotations(&o.annotations),
            routes: o.routes().iter().map(|route| route.source.clone()).collect(),
            call_annotations: o.annotations.routing().annotations.written.clone(),
        }),
        Object::Slice(o) => Body::EndpointSlice(wire::EndpointSlice {
            service: o.service.to_string(),
            ports: o
                .ports
                .iter()
                .map(|p| encode_port(&p.name, p.number, p.protocol, AppProtocol::Unknown))
                .collect(),
            endpoints: (o.endpoints.iter())
                .map(|e| wire::Endpoint {
                    address: e.address.to_string(),
                    uid: e.uid.0,
                    ready: e.ready,
                    draining: e.draining,
                    node: if e.place.node == node { node.into() } else { String::new() },
                    zone: e.place.zone.to_string(),
                    for_zones: texts(&e.place.hints.zones),
                    for_nodes: texts(&e.place.hints.nodes),
                })
                .collect(),
        }),
        Object::Pod(o) => {
            let (uid, addresses, terminating) = (o.uid.0, texts(&o.addresses), o.terminating);
            let mut pod = wire::Pod { uid, addresses, terminating, ..wire::Pod::default() };
            pod.annotations = encode_annotations(&o.annotations);
            pod.service_account = o.identity.as_ref().map_or("", Identity::service_account).into();
            pod.accepts_mtls = o.accepts_mtls;
            pod.owner = o.annotations.owner().map_or("", Owner::as_str).into();
            if o.node == node {
                pod.node = node.into();
                pod.labels = encode_labels(&o.labels);
                pod.finished = o.finished;
                pod.host_network = o.host_network;
                pod.sidecar = o.sidecar;
                pod.status = o.status.as_deref().map(String::from);
            }
            Body::Pod(pod)
        }
        Object::Node(o) => Body::Node(wire::Node {
            zone: o.zone.to_string(),
            addresses: texts(&o.addresses),
            pod_cidrs: texts(&o.pod_cidrs),
        }),
        Object::Namespace(o) => Body::Namespace(wire::Namespace {
            labels: encode_labels(&o.labels),
            annotations: encode_annotations(&o.annotations),
            egress_policy: o
                .annotations
                .egress_policy()
                .map(|policy| egress::encode(policy))
                .unwrap_or_default(),
        }),
        Object::ServiceCidr(o) => Body::ServiceCidr(wire::ServiceCidr { cidrs: texts(&o.cidrs) }),
        Object::Policy(o) => Body::OutboundPolicy(wire::OutboundPolicy {
            namespace_selector: Some(encode_selector(&o.spec.namespace_selector)),
            pod_selector: Some(encode_selector(&o.spec.pod_selector)),
            exclude: (o.spec.exclude.iter())
                .map(|e| wire::Exclusion { cidr: e.cidr.to_string(), except: texts(&e.except) })
                .collect(),
            shadow_all_services: o.spec.shadow_all_services,
            keep_pod_address: o.spec.keep_pod_address,
            cloak: o.spec.cloak,
            external_domains: texts(&o.spec.external_domains),
        }),
        Object::Authorization(o) => Body::AuthorizationPolicy(authorization::encode(&o.spec)),
    };
    wire::Object { name: object.id().1.to_string(), kind: Some(body) }.encode_to_vec().into()
}

/// The nodes for which [`encode`] says more of an object than for any other.
pub(crate) fn nodes_of(object: &Object) -> Vec<&SmolStr> {
    match object {
        Object::Pod(pod) => vec![&pod.node],
        Object::Slice(slice) => {
            slice.endpoints.iter().map(|endpoint| &endpoint.place.node).collect()
        }
        _ => Vec::new(),
    }
}

/// None for a kind that a later release added. The error is an object that this one cannot read.
pub(crate) fn decode(
    wire::Object { name, kind }: wire::Object,
    interned: &mut Interned,
) -> Option<Result<Object, (Key, String)>> {
    let body = kind?;
    let kind = match body {
        Body::Service(_) => Kind::Service,
        Body::EndpointSlice(_) => Kind::EndpointSlice,
        Body::Pod(_) => Kind::Pod,
        Body::Node(_) => Kind::Node,
        Body::Namespace(_) => Kind::Namespace,
        Body::ServiceCidr(_) => Kind::ServiceCIDR,
        Body::OutboundPolicy(_) => Kind::OutboundPolicy,
        Body::AuthorizationPolicy(_) => Kind::AuthorizationPolicy,
    };
    let name = Name::from(name.as_str());
    Some(decode_body(name.clone(), body, interned).map_err(|cause| (Key { kind, name }, cause)))
}

fn decode_body(name: Name, body: Body, interned: &mut Interned) -> Result<Object, String> {
    if !name.as_str().splitn(2, '/').all(Name::is_valid_part) {
        return Err("that is not a name".into());
    }
    Ok(match body {
        Body::Service(o) => Object::Service(Arc::new(Service {
            name,
            selector: Labels::new(),
            cluster_ips: parsed(&o.cluster_ips)?,
            ports: decode_ports(&o.ports)?,
            steward: match o.steward.try_into() {
                Ok(service::Steward::Mesh) => HandledBy::Mesh,
                Ok(service::Steward::Cluster) => HandledBy::Cluster,
                Ok(service::Steward::OtherProxy) | Err(_) => HandledBy::OtherProxy,
            },
            affinity: o.affinity_seconds.map(Duration::from_secs),
            node_local: o.node_local,
            annotations: decode_annotations(o.annotations).with_routing(Routing {
                annotations: CallAnnotations::parse(o.call_annotations),
                routes: o
                    .routes
                    .iter()
                    .filter_map(|text| Route::from_source(text))
                    .map(Arc::new)
                    .collect(),
            }),
        })),
        Body::EndpointSlice(o) => Object::Slice(Arc::new(EndpointSlice {
            name,
            service: o.service.as_str().into(),
            ports: each(&decode_ports(&o.ports)?, |p| {
                Ok(SlicePort { name: p.name.clone(), number: p.number, protocol: p.protocol })
            })?,
            endpoints: each(&o.endpoints, |e| {
                let names = |list: &[String]| list.iter().map(SmolStr::from).collect();
                let hints = Hints { zones: names(&e.for_zones), nodes: names(&e.for_nodes) };
                Ok(SliceEndpoint {
                    address: parse(&e.address)?,
                    uid: Uid(e.uid),
                    ready: e.ready,
                    draining: e.draining,
                    place: shared(
                        &mut interned.topologies,
                        Arc::new(Topology {
                            node: e.node.as_str().into(),
                            zone: e.zone.as_str().into(),
                            hints,
                        }),
                    ),
                })
            })?,
        })),
        Body::Pod(o) => Object::Pod(Arc::new(Pod {
            identity: Identity::new(name.namespace(), &o.service_account).ok(),
            accepts_mtls: o.accepts_mtls,
            name,
            uid: Uid(o.uid),
            addresses: parsed(&o.addresses)?.into(),
            terminating: o.terminating,
            annotations: decode_annotations(o.annotations)
                .with_owner(o.owner.parse().ok().map(|owner| shared(&mut interned.owners, owner))),
            details: (!o.node.is_empty()).then(|| {
                Box::new(PodDetails {
                    node: o.node.into(),
                    labels: decode_labels(o.labels),
                    finished: o.finished,
                    host_network: o.host_network,
                    sidecar: o.sidecar,
                    status: o.status.map(Into::into),
                })
            }),
        })),
        Body::Node(o) => Object::Node(Arc::new(Node {
            name,
            zone: o.zone.into(),
            addresses: parsed(&o.addresses)?,
            pod_cidrs: parsed(&o.pod_cidrs)?,
        })),
        Body::Namespace(o) => Object::Namespace(Arc::new(Namespace {
            name,
            labels: decode_labels(o.labels),
            annotations: match o.egress_policy.as_str() {
                "" => decode_annotations(o.annotations),
                text => Annotations::carrying(egress::decode(text)?),
            },
        })),
        Body::ServiceCidr(o) => {
            Object::ServiceCidr(Arc::new(ServiceCidr { name, cidrs: parsed(&o.cidrs)? }))
        }
        Body::OutboundPolicy(o) => {
            let spec = OutboundSpec {
                namespace_selector: decode_selector(o.namespace_selector.unwrap_or_default())?,
                pod_selector: decode_selector(o.pod_selector.unwrap_or_default())?,
                exclude: each(&o.exclude, |e| {
                    Ok(Exclusion { cidr: parse(&e.cidr)?, except: parsed(&e.except)? })
                })?,
                shadow_all_services: o.shadow_all_services,
                keep_pod_address: o.keep_pod_address,
                cloak: o.cloak,
                external_domains: parsed(&o.external_domains)?,
            };
            Object::Policy(Arc::new(OutboundPolicy { name, spec }))
        }
        Body::AuthorizationPolicy(o) => Object::Authorization(Arc::new(AuthorizationPolicy {
            name,
            spec: authorization::decode(o),
        })),
    })
}

/// What decoded objects share. A large cluster has far fewer of each than it has endpoints and pods.
#[derive(Default)]
pub(crate) struct Interned {
    topologies: HashSet<Arc<Topology>>,
    owners: HashSet<Owner>,
}

/// An earlier copy of the value, if there is one.
fn shared<T: Clone + Eq + Hash>(known: &mut HashSet<T>, value: T) -> T {
    known.get(&value).cloned().unwrap_or_else(|| {
        known.insert(value.clone());
        value
    })
}

pub(crate) fn encode_key(key: &Key) -> wire::Key {
    wire::Key { kind: key.kind.as_str().into(), name: key.name.to_string() }
}

pub(crate) fn decode_key(key: &wire::Key) -> Option<Key> {
    let kind = Kind::ALL.into_iter().find(|kind| kind.as_str() == key.kind)?;
    Some(Key { kind, name: key.name.as_str().into() })
}

pub(crate) fn encode_settings(settings: &Settings) -> wire::Settings {
    wire::Settings {
        mtls: encode_mode(settings.mtls),
        trust_domain: Some(settings.trust_domain.to_string()),
        trust_roots: settings.trust.roots.iter().map(|root| root.to_vec()).collect(),
        issuer: settings.trust.issuer,
        disabled: settings.disabled,
        external_domains: texts(&settings.external_domains),
        cluster_domain: Some(settings.cluster_domain.to_string()),
        locality_domain: settings.locality_domain.as_ref().map(ToString::to_string),
        masquerade: settings.masquerade.as_ref().map(|Masquerade { destinations, fault }| {
            wire::Masquerade {
                known: destinations.is_some(),
                destinations: texts(destinations.as_deref().unwrap_or_default()),
                fault: fault.clone(),
            }
        }),
        exclude: texts(&settings.exclude),
        service_cidrs: texts(&settings.service_cidrs),
        cluster_networks: texts(&settings.cluster_networks),
        external_alias_prefixes: texts(&settings.alias_prefixes.external),
        service_alias_prefixes: texts(&settings.alias_prefixes.service),
        shadow_all_services: settings.shadow_all_services,
        keep_pod_address: settings.keep_pod_address,
        cloak: settings.cloak,
    }
}

pub(crate) fn decode_settings(settings: &wire::Settings) -> Result<Settings, String> {
    let (external, service) =
        (parsed(&settings.external_alias_prefixes)?, parsed(&settings.service_alias_prefixes)?);
    Ok(Settings {
        mtls: decode_mode(settings.mtls),
        trust_domain: (settings.trust_domain.as_deref())
            .map_or(Ok(Settings::default().trust_domain), parse)?,
        trust: Trust {
            roots: settings.trust_roots.iter().map(|root| root.clone().into()).collect(),
            issuer: settings.issuer,
        },
        disabled: settings.disabled,
        external_domains: parsed(&settings.external_domains)?,
        cluster_domain: settings
            .cluster_domain
            .as_deref()
            .map_or(Ok(Settings::default().cluster_domain), parse)?,
        locality_domain: settings.locality_domain.as_deref().map(parse).transpose()?,
        masquerade: match &settings.masquerade {
            Some(m) => Some(Masquerade {
                destinations: m.known.then_some(parsed(&m.destinations)?),
                fault: m.fault.clone(),
            }),
            None => None,
        },
        exclude: parsed(&settings.exclude)?,
        service_cidrs: parsed(&settings.service_cidrs)?,
        cluster_networks: parsed(&settings.cluster_networks)?,
        alias_prefixes: AliasPrefixes { external, service },
        shadow_all_services: settings.shadow_all_services,
        keep_pod_address: settings.keep_pod_address,
        cloak: settings.cloak,
    })
}

fn encode_port(name: &str, number: u16, protocol: Protocol, app: AppProtocol) -> wire::Port {
    wire::Port {
        name: name.into(),
        number: number.into(),
        protocol: match protocol {
            Protocol::Tcp => port::Protocol::Tcp,
            Protocol::Udp => port::Protocol::Udp,
            Protocol::Sctp => port::Protocol::Sctp,
        } as i32,
        app: match app {
            AppProtocol::Unknown => port::App::Unknown,
            AppProtocol::Http => port::App::Http,
            AppProtocol::Opaque => port::App::Opaque,
        } as i32,
    }
}

/// Leaves out the ports of transports that a later release added, which would otherwise read as TCP.
fn decode_ports(ports: &[wire::Port]) -> Result<Vec<ServicePort>, String> {
    let is_known = |port: &&wire::Port| port::Protocol::try_from(port.protocol).is_ok();
    each(&ports.iter().filter(is_known).collect::<Vec<_>>(), |port| decode_port(port))
}

fn decode_port(port: &wire::Port) -> Result<ServicePort, String> {
    Ok(ServicePort {
        name: port.name.as_str().into(),
        number: port.number.try_into().map_err(|_| format!("{} is not a port", port.number))?,
        protocol: match port.protocol() {
            port::Protocol::Tcp => Protocol::Tcp,
            port::Protocol::Udp => Protocol::Udp,
            port::Protocol::Sctp => Protocol::Sctp,
        },
        app: match port.app() {
            port::App::Unknown => AppProtocol::Unknown,
            port::App::Http => AppProtocol::Http,
            port::App::Opaque => AppProtocol::Opaque,
        },
    })
}

fn encode_annotations(annotations: &Annotations) -> Option<wire::Annotations> {
    let text = |ports: &Option<PortSet>| ports.as_ref().map(PortSet::to_string);
    annotations.get().map(|o| wire::Annotations {
        skip_outbound_ports: text(&o.skip_outbound_ports),
        opaque_ports: text(&o.opaque_ports),
        plaintext_ports: text(&o.plaintext_ports),
        mtls: o.mtls.map(encode_mode),
        faults: o.faults.clone(),
        proxied_ports: annotations.proxied_ports().map(PortSet::to_string),
    })
}

fn decode_annotations(annotations: Option<wire::Annotations>) -> Annotations {
    let ports = |text: Option<String>| text.map(|text| PortSet::read(&text, |_| None).0);
    let proxied_ports = ports(annotations.as_ref().and_then(|o| o.proxied_ports.clone()));
    let overrides = annotations.map(|o| Overrides {
        skip_outbound_ports: ports(o.skip_outbound_ports),
        opaque_ports: ports(o.opaque_ports),
        plaintext_ports: ports(o.plaintext_ports),
        mtls: o.mtls.map(decode_mode),
        faults: o.faults,
    });
    Annotations::from(overrides.unwrap_or_default()).with_proxied_ports(proxied_ports)
}

fn encode_mode(mode: MtlsMode) -> i32 {
    match mode {
        MtlsMode::Off => wire::MtlsMode::Off,
        MtlsMode::Permissive => wire::MtlsMode::Permissive,
        MtlsMode::Strict => wire::MtlsMode::Strict,
    }
    .into()
}

fn decode_mode(mode: i32) -> MtlsMode {
    match mode.try_into() {
        Ok(wire::MtlsMode::Off) => MtlsMode::Off,
        Ok(wire::MtlsMode::Permissive) => MtlsMode::Permissive,
        Ok(wire::MtlsMode::Strict) | Err(_) => MtlsMode::Strict,
    }
}

type WireLabels = std::collections::BTreeMap<String, String>;

fn encode_labels(labels: &Labels) -> WireLabels {
    labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn decode_labels(labels: WireLabels) -> Labels {
    labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}
