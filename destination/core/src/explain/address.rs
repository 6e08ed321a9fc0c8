//! A verdict, with what an operator needs to know around it.
//!
//! This is `rhumb explain` for an address. It calls the classifier, and adds the rule, the endpoints
//! and any notes.

use std::net::SocketAddr;

use super::{explanation::Explanation, route, security::SecurityCheck};
use crate::{
    classify,
    classify::{Class, Disposition, Reason, Source, Target},
    config::Config,
    mistakes::policies::is_of_policy,
    name::Name,
    object::{AppProtocol, HandledBy, Protocol},
    snapshot::Snapshot,
};

const SOURCE_NOTE: &str =
    "the host sees the node's address, not the pod's, unless `keepPodAddress` is set";

const PLAIN_TCP_NOTE: &str = "the port is declared as plain TCP, so it is balanced per connection";

/// The calling pod is not in the snapshot.
#[derive(Debug, thiserror::Error)]
#[error("there is no pod {0}")]
pub struct UnknownPod(Name);

/// Classifies `target` as the pod `from` would dial it, if it were enrolled.
pub fn explain(
    snapshot: &Snapshot,
    config: &Config,
    from: Option<&Name>,
    target: Target,
) -> Result<Explanation, UnknownPod> {
    let pod =
        from.map(|name| snapshot.pod(name).ok_or_else(|| UnknownPod(name.clone()))).transpose()?;
    let caller = Source {
        pod: from,
        node: pod.map(|pod| pod.node.as_str()).filter(|node| !node.is_empty()),
    };
    let verdict = classify(snapshot, config, caller, target);
    let address = verdict.address;
    let service = snapshot.service_at(address);
    let backends = service.and_then(|service| {
        let port = service.port(target.address.port(), target.protocol)?;
        Some(snapshot.backends(service, address, port, caller.node))
    });

    let mut notes: Vec<_> = config.problems.iter().map(ToString::to_string).collect();
    if config.settings.disabled {
        notes.push("rhumb is disabled, so none of this happens until it is enabled again".into());
    }
    let namespace = from.and_then(|pod| snapshot.namespace(pod.namespace()));
    let annotated = (pod.map(|o| (&o.name, &o.annotations)).into_iter())
        .chain(namespace.map(|o| (&o.name, &o.annotations)))
        .chain(service.map(|o| (&o.name, &o.annotations)));
    for (name, annotations) in annotated {
        notes.extend(
            annotations
                .faults
                .iter()
                .filter(|fault| !is_of_policy(fault))
                .map(|error| format!("{name}: {error}")),
        );
    }
    let number = target.address.port();
    let is_skipped = from.is_some_and(|pod| snapshot.skipped_ports(pod).contains(number));
    let cloaked = config.cloaks(snapshot, from, address);
    let has_other_mesh = from.is_some_and(|pod| snapshot.has_other_mesh(pod));
    let has_socket_balancer = from.is_some_and(|pod| snapshot.has_socket_balancer(pod));
    notes.extend(snapshot.missing_slices().filter(|_| service.is_some()).map(String::from));
    notes.extend(pod.and_then(|pod| {
        Some(format!("{} is skipped, so none of this applies: {}", pod.name, pod.skip_reason()?))
    }));
    notes.extend(match (verdict.path, &backends, service) {
        (Disposition::PastKubeProxy, ..) if cloaked || has_socket_balancer => None,
        (Disposition::KubeProxy, ..) if has_socket_balancer && verdict.reason == Reason::ClusterIp => Some(
            "the node's socket balancer picks the endpoint inside connect(), before any exclusion applies; \
             only a name can lead past it"
                .into(),
        ),
        (Disposition::Refused, Some(_), _) if has_socket_balancer && !has_other_mesh => Some(format!(
            "under a socket balancer, an alias works only for what the agent balances; this port is at {address}"
        )),
        (Disposition::PastKubeProxy, Some(backends), _)
            if backends.is_empty() && snapshot.missing_slices().is_none() =>
        {
            Some(
                "kube-proxy refuses this unless `cloak` is set, and NetworkPolicy then cannot \
                  match the call by the host's real address"
                    .into(),
            )
        }
        (Disposition::PastKubeProxy, ..) => Some(
            "kube-proxy in nftables mode refuses this unless `cloak` is set, and \
                  NetworkPolicy then cannot match the call by the host's real address"
                .into(),
        ),
        (Disposition::Refused, _, Some(_)) if has_other_mesh => Some(format!(
            "a pod of another mesh has no Service aliases; it reaches the Service at {address}"
        )),
        (Disposition::KubeProxy, Some(backends), _)
            if backends.iter().any(|backend| snapshot.is_contested(backend)) =>
        {
            let note = "one of its endpoints has the address of a Service, so only kube-proxy can \
                        reach that endpoint";
            Some(note.into())
        }
        (Disposition::Refused, Some(_), _) if config.problems.is_empty() => {
            Some("the address is in no Service range; correct --service-cidr".into())
        }
        (Disposition::KubeProxy, _, Some(service)) if service.steward == HandledBy::OtherProxy => {
            Some("its service-proxy-name label gives this Service to another proxy".into())
        }
        (Disposition::KubeProxy, ..) if is_skipped => Some(format!(
            "a skip-outbound-ports annotation on the pod or its namespace lists port {number}"
        )),
        (Disposition::Balanced, Some(backends), Some(service)) => {
            let port = service.port(number, target.protocol);
            let app = port.map(|port| snapshot.app_protocol(service, port, backends));
            let kept = "a proxied-ports annotation keeps it in the proxy";
            match (app == Some(AppProtocol::Opaque), snapshot.is_kept_in_proxy(service, number)) {
                (true, true) => Some(format!("{PLAIN_TCP_NOTE}; {kept}")),
                (true, false) => Some(format!("{PLAIN_TCP_NOTE}; with no mTLS, the kernel can do that")),
                (false, is_kept) => is_kept.then(|| kept.into()),
            }
        }
        (Disposition::AsDialled | Disposition::Refused, None, Some(service)) => {
            Some(format!("{} has this address, but not this port", service.name))
        }
        _ if verdict.reason == Reason::Unmatched => (config.pod_ranges(snapshot).iter())
            .find(|range| range.contains(&address))
            .map(|range| format!("it is in the pod range {range}, but no live pod has it")),
        _ => None,
    });
    if let Some(service) = service.filter(|_| verdict.service.is_some())
        && let Some(port) = service.port(number, target.protocol)
    {
        let namespace = from.map_or("", Name::namespace);
        notes.extend(route::notes(snapshot, (service, port), namespace, verdict.path));
    }
    if from.is_none() && matches!(verdict.reason, Reason::ClusterIp | Reason::Unmatched) {
        let selective =
            config.policies.iter().filter(|policy| policy.spec.excluded().contains(address));
        notes.extend(selective.map(|policy| {
            format!("{} excludes it for some pods; name one with --from", policy.origin())
        }));
    }

    let masqueraded = config
        .settings
        .masquerade
        .iter()
        .flat_map(|m| m.destinations.iter().flatten())
        .any(|cidr| cidr.contains(&address));
    let egress = snapshot.egress_of(&config.settings, from, &verdict);
    let has_gateway = egress.as_ref().is_some_and(|choice| choice.policy.spec.gateway.is_some());
    notes.extend(egress.iter().flat_map(|choice| choice.notes(address)));
    if masqueraded && verdict.path == Disposition::AsDialled && !has_gateway {
        notes.push("it is masqueraded, so the host sees the node's address".into());
    }

    if config.hides_pod_address(snapshot, from, &verdict) && !has_gateway {
        notes.push(SOURCE_NOTE.into());
    }

    let text = |name: &Option<Name>| name.as_ref().map(Name::to_string);
    let aliases =
        verdict.shadows.as_ref().and(config.aliases_of(address)).filter(|_| !has_other_mesh);
    let endpoints = backends.filter(|_| verdict.service.is_some()).unwrap_or_default();
    // A Service with no selector can have outside hosts as its endpoints.
    let outside = endpoints
        .iter()
        .map(|backend| backend.address.ip())
        .find_map(|host| Some((host, snapshot.egress_choice(&config.settings, from, host)?)));
    notes.extend(outside.iter().flat_map(|(host, choice)| choice.notes(*host)));
    if from.is_none() && egress.is_none() && verdict.reason.class() == Class::External {
        let selective = snapshot.egress_policies().filter(|policy| {
            let is_selective =
                !policy.spec.namespace_selector.is_empty() || !policy.spec.pod_selector.is_empty();
            is_selective && policy.spec.hosts().contains(address)
        });
        notes.extend(selective.map(|policy| {
            format!("{} takes it for some pods; name one with --from", policy.origin())
        }));
    }
    let mut explanation = Explanation {
        target: target.address.to_string(),
        protocol: target.protocol.to_string(),
        address: address.to_string(),
        class: verdict.reason.class().to_string(),
        reason: verdict.reason.to_string(),
        path: verdict.path.to_string(),
        service: text(&verdict.service),
        pod: text(&verdict.pod),
        rule: verdict.rule.as_ref().map(ToString::to_string),
        shadows: text(&verdict.shadows),
        service_alias: aliases.map(|range| range.service_alias(address).to_string()),
        endpoints: endpoints.iter().map(|backend| backend.address.to_string()).collect(),
        notes,
        ..Explanation::default()
    };
    if target.protocol == Protocol::Tcp && verdict.path != Disposition::Refused {
        let dialled = verdict.pod.map(|_| SocketAddr::new(address, number));
        let servers: Vec<_> = endpoints.iter().map(|e| e.address).chain(dialled).collect();
        let (settings, client) = (&config.settings, pod.map(|pod| &**pod));
        SecurityCheck { snapshot, settings, client, path: verdict.path }
            .add_to(&mut explanation, &servers);
    }
    Ok(explanation)
}
