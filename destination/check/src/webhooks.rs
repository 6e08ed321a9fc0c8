//! The webhooks and aggregated APIs that strict mode or an AuthorizationPolicy keeps the API server from.
//!
//! This is one section of [`crate::report`]. The API server is not in the mesh, so to rhumb its calls are plaintext,
//! although they have TLS of their own. A webhook that it cannot reach can stop every write to the cluster.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use rhumb_destination_core::{
    Decision, DenyReason, Inbound, Membership, Name, Pod, Protocol, Snapshot,
};
use rhumb_policy::Enforcement;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    context::Context,
    finding::{
        Finding,
        Level::{Fail, Ok, Warn},
    },
    inventory::Inventory,
    json::{each, text},
};

const WEBHOOK_KINDS: [&str; 2] = ["ValidatingWebhookConfiguration", "MutatingWebhookConfiguration"];

pub(crate) fn findings(context: &Context<'_>) -> Vec<Finding> {
    let Context { inventory, config, .. } = context;
    let (snapshot, settings) = (&inventory.snapshot, &config.settings);
    let sources = sources(snapshot);
    let mut found = Vec::new();
    // The ports that the API server can call: in any mode, and until the mode is strict.
    let [mut open, mut open_for_now, mut unknown] = [const { BTreeSet::new() }; 3];
    for (caller, service, port) in called(inventory) {
        let mut refusals = BTreeSet::new();
        for at in endpoints(snapshot, &service, port) {
            let Some(pod) = snapshot.pod_at(at.ip()) else { continue };
            let membership = snapshot.membership(settings, pod);
            if membership == Membership::Out
                || pod.skip_reason().is_some()
                || snapshot.has_other_mesh(&pod.name)
            {
                continue;
            }
            let inbound = snapshot.asked_inbound(settings, &pod.name, &pod.node);
            let refusal = sources.iter().find_map(|source| {
                match inbound.authorize(None, *source, at.port()) {
                    Decision::Refused(reason) => Some((reason, *source)),
                    _ => None,
                }
            });
            let target = format!("Service {service}, on its pods' port {}", at.port());
            match refusal {
                Some((DenyReason::Policy(_), source))
                    if source.is_unspecified() && allows_cidrs(&inbound, at.port()) =>
                {
                    unknown.insert(target)
                }
                Some((reason, source)) => refusals.insert((
                    membership == Membership::Enrolled,
                    fix(&reason, pod, at.port(), source),
                )),
                None if inbound.plaintext_ports.contains(at.port()) => open.insert(target),
                None => open_for_now.insert(target),
            };
        }
        found.extend(refusals.into_iter().map(|(is_enrolled, fix)| {
            let (level, verb) = if is_enrolled { (Fail, "refuse") } else { (Warn, "would refuse") };
            let message =
                format!("the pods of Service {service} {verb} the API server's calls for {caller}");
            Finding::new(level, "webhook", message).fix(fix)
        }));
    }
    let can_call = "the API server can call its webhooks in the mesh";
    let lists = [
        Finding::new(
            Warn,
            "webhook",
            "the API server's address is not known, so allow.cidrs may keep it from these webhooks",
        )
        .about(unknown)
        .fix("let check read the EndpointSlice default/kubernetes, and the pods of kube-system"),
        Finding::new(Ok, "webhook", can_call).about(open),
        Finding::new(
            Ok,
            "webhook",
            format!("{can_call}; strict mode needs rhumb.dev/plaintext-ports on those"),
        )
        .about(open_for_now),
    ];
    found.extend(lists.into_iter().filter_map(Finding::if_any));
    found
}

/// Whether an enforced policy lets some plaintext caller in on this port.
fn allows_cidrs(inbound: &Inbound, port: u16) -> bool {
    let mut specs = inbound.policies.iter().map(|policy| &policy.spec);
    specs.any(|spec| {
        spec.mode == Enforcement::Enforce && spec.covers(port) && !spec.allow.cidrs.is_empty()
    })
}

/// Each object that has the API server call a Service, with that Service and its port.
fn called(inventory: &Inventory) -> BTreeSet<(String, Name, u16)> {
    let webhooks = WEBHOOK_KINDS.into_iter().flat_map(|kind| {
        inventory.all(kind).flat_map(move |(name, object)| {
            each(object, "/webhooks")
                .map(move |hook| (kind, name, &hook["clientConfig"]["service"]))
        })
    });
    let apis = inventory
        .all("APIService")
        .map(|(name, api)| ("APIService", name, &api["spec"]["service"]));
    let conversions = inventory.all("CustomResourceDefinition").map(|(name, definition)| {
        (
            "CustomResourceDefinition",
            name,
            &definition["spec"]["conversion"]["webhook"]["clientConfig"]["service"],
        )
    });
    let reference = |(kind, name, service): (&str, &Name, &Value)| {
        let port = u16::deserialize(&service["port"]).unwrap_or(443);
        (
            format!("{kind} {name}"),
            Name::new(text(service, "/namespace"), text(service, "/name")),
            port,
        )
    };
    webhooks
        .chain(apis)
        .chain(conversions)
        .filter(|(.., service)| service.is_object())
        .map(reference)
        .collect()
}

fn endpoints(snapshot: &Snapshot, name: &Name, port: u16) -> Vec<SocketAddr> {
    let backends = snapshot.service(name).and_then(|service| {
        Some(snapshot.backends(
            service,
            *service.cluster_ips.first()?,
            service.port(port, Protocol::Tcp)?,
            None,
        ))
    });
    backends.into_iter().flatten().map(|backend| backend.address).collect()
}

/// Where the calls come from: the pods of konnectivity, by which AKS and GKE reach into a cluster, or else the API server.
fn sources(snapshot: &Snapshot) -> Vec<IpAddr> {
    let tunnels = snapshot
        .pods_of("kube-system")
        .filter(|pod| pod.name.local().starts_with("konnectivity-agent"));
    let tunnels = tunnels.filter_map(|pod| pod.addresses.first().copied()).collect();
    let servers =
        endpoints(snapshot, &"default/kubernetes".into(), 443).iter().map(SocketAddr::ip).collect();
    let known = [tunnels, servers].into_iter().find(|addresses: &Vec<_>| !addresses.is_empty());
    known.unwrap_or(vec![Ipv4Addr::UNSPECIFIED.into()])
}

/// `source` is an address that the pod refuses.
fn fix(reason: &DenyReason, pod: &Pod, port: u16, source: IpAddr) -> String {
    match reason {
        DenyReason::Strict => {
            // A pod's own annotation hides its namespace's.
            let or_namespace =
                if pod.annotations.plaintext_ports.is_some() { "" } else { " or their namespace" };
            format!(
                "add {port} to the annotation rhumb.dev/plaintext-ports of those pods{or_namespace}; the API server \
                 has TLS of its own"
            )
        }
        DenyReason::Policy(policy) => {
            let example =
                if source.is_unspecified() { String::new() } else { format!(", such as {source}") };
            format!(
                "in AuthorizationPolicy {policy}, add to allow.cidrs the range that they come from{example}"
            )
        }
    }
}
