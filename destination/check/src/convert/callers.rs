//! Whom one of Linkerd's authorizations lets in, as the `allow` of an AuthorizationPolicy.
//!
//! Linkerd can require an identity and a network at once, and rhumb lets in a caller that has either. Such an
//! authorization is an error here, unless one of the two holds for every caller.

use rhumb_destination_core::Name;
use rhumb_policy::{Allow, Cidr, IpSet};
use serde_json::Value;

use crate::{
    inventory::Inventory,
    json::{each, text},
    linkerd_values::changed_value,
};

const EVERYWHERE: [&str; 2] = ["0.0.0.0/0", "::/0"];

/// The callers of an AuthorizationPolicy in `namespace`. The error says why they cannot be expressed.
pub(super) fn of_policy(
    inventory: &Inventory,
    namespace: &str,
    spec: &Value,
) -> Result<Allow, String> {
    let mut required = Vec::new();
    for reference in each(spec, "/requiredAuthenticationRefs") {
        let (kind, name) = (text(reference, "/kind"), named(reference, namespace));
        let found = inventory
            .linkerd
            .objects
            .get(&(kind.into(), name.clone()))
            .map(|object| &object["spec"]);
        required.push(match (kind, found) {
            ("ServiceAccount", _) => {
                identities(inventory, &Value::Null, [reference].into_iter(), namespace)?
            }
            ("MeshTLSAuthentication", Some(spec)) => {
                identities(inventory, spec, each(spec, "/identityRefs"), name.namespace())?
            }
            ("NetworkAuthentication", Some(spec)) => networks(spec)?,
            _ => return Err(format!("its {kind} {name} was not found")),
        });
    }
    all_of(required)
}

/// The callers of a ServerAuthorization in `namespace`.
pub(super) fn of_client(
    inventory: &Inventory,
    namespace: &str,
    client: &Value,
) -> Result<Allow, String> {
    let mut required = Vec::new();
    if each(client, "/networks").next().is_some() {
        required.push(networks(client)?);
    }
    let mesh = &client["meshTLS"];
    if mesh["unauthenticatedTLS"] == true || is_for_cluster_networks(client) {
        required.push(any_identity());
    } else if client["unauthenticated"] != true {
        required.push(identities(inventory, mesh, each(mesh, "/serviceAccounts"), namespace)?);
    }
    all_of(required)
}

/// Whether a ServerAuthorization lets in plaintext, but only from the networks that Linkerd takes for the cluster's.
pub(super) fn is_for_cluster_networks(client: &Value) -> bool {
    client["unauthenticated"] == true && each(client, "/networks").next().is_none()
}

pub(super) fn anyone() -> Allow {
    Allow { cidrs: EVERYWHERE.iter().flat_map(|all| all.parse()).collect(), ..Allow::default() }
}

pub(super) fn any_identity() -> Allow {
    Allow { namespaces: vec!["*".into()], ..Allow::default() }
}

fn all_of(mut required: Vec<Allow>) -> Result<Allow, String> {
    let everywhere = anyone().cidrs;
    // Linkerd's own examples list only 0.0.0.0/0 to mean every network.
    if required.len() > 1 {
        required.retain(|allow| !allow.cidrs.contains(&everywhere[0]));
    }
    match (required.pop(), required.is_empty()) {
        (last, true) => Ok(last.unwrap_or_else(anyone)),
        _ => {
            Err("it requires two things of a caller at once, such as an identity and a network"
                .into())
        }
    }
}

/// From `spec`'s list of identities, and from references to ServiceAccounts and namespaces.
fn identities<'a>(
    inventory: &Inventory,
    spec: &Value,
    references: impl Iterator<Item = &'a Value>,
    namespace: &str,
) -> Result<Allow, String> {
    let mut allow = Allow::default();
    for identity in each(spec, "/identities").filter_map(Value::as_str) {
        let trusted =
            changed_value(inventory, "identityTrustDomain").unwrap_or("cluster.local".into());
        // What follows is the control plane's namespace, and then the trust domain.
        let is_local = |(_, rest): &(&str, &str)| {
            rest.split_once('.').is_some_and(|(_, domain)| domain == trusted)
        };
        let start = identity
            .split_once(".serviceaccount.identity.")
            .filter(is_local)
            .map(|(start, _)| start);
        match (identity, start.map(|start| start.rsplit_once('.').unwrap_or((start, "*")))) {
            ("*", _) => allow.namespaces.push("*".into()),
            (_, Some(("*", namespace))) => allow.namespaces.push(namespace.into()),
            (_, Some((account, namespace))) => {
                allow.service_accounts.push(format!("{namespace}/{account}"))
            }
            (_, None) => {
                return Err(format!(
                    "its identity {identity:?} is not that of a ServiceAccount in {trusted}"
                ));
            }
        }
    }
    for reference in references {
        match text(reference, "/kind") {
            "Namespace" => allow.namespaces.push(text(reference, "/name").into()),
            _ => allow.service_accounts.push(named(reference, namespace).to_string()),
        }
    }
    Ok(allow)
}

fn networks(spec: &Value) -> Result<Allow, String> {
    let set = |text: &Value| {
        let written = text.as_str().unwrap_or_default();
        // Linkerd allows host bits, and ignores them.
        let parsed = written
            .parse()
            .map(|net: ipnet::IpNet| net.trunc())
            .or_else(|_| written.parse().map(|cidr: Cidr| *cidr));
        parsed.map(IpSet::from).map_err(|_| format!("its network {written:?} is not a CIDR"))
    };
    let mut allow = Allow::default();
    for network in each(spec, "/networks") {
        let mut addresses = set(&network["cidr"])?;
        for except in each(network, "/except") {
            addresses = addresses.without(&set(except)?);
        }
        allow.cidrs.extend(addresses.cidrs());
    }
    Ok(allow)
}

fn named(reference: &Value, namespace: &str) -> Name {
    Name::new(reference["namespace"].as_str().unwrap_or(namespace), text(reference, "/name"))
}
