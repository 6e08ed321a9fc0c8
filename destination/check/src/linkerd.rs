//! What Linkerd does in this cluster that rhumb would not.
//!
//! This is one section of [`crate::report`], for a team that is about to move over.

use std::collections::BTreeSet;

use rhumb_destination_core::Name;

use crate::{
    convert::convert,
    finding::{Finding, Level::Warn},
    format::pluralize,
    inventory::Inventory,
    linkerd_usage::{Usage, origin_of},
    linkerd_values::{VALUES, changed_value},
};

/// The Service of Linkerd's destination controller.
pub(crate) fn control_plane(inventory: &Inventory) -> Option<&Name> {
    inventory
        .snapshot
        .services()
        .map(|service| &service.name)
        .find(|name| name.local() == "linkerd-dst")
}

pub(crate) fn is_in_use(inventory: &Inventory) -> bool {
    !inventory.linkerd.sidecars.is_empty() || control_plane(inventory).is_some()
}

/// No object names an authorization as its origin, so those are still listed once all is converted.
fn resources_fix(inventory: &Inventory) -> &'static str {
    let converted = &inventory.linkerd.converted;
    let is_done = !converted.is_empty()
        && convert(inventory)
            .objects
            .iter()
            .filter_map(origin_of)
            .all(|origin| converted.contains(&origin));
    match is_done {
        true => {
            "nothing is left to convert, unless these have changed since. Each is part of its Server's \
             AuthorizationPolicy, or has no equivalent"
        }
        false => "`rhumb convert` prints rhumb's equivalents, and names what has none",
    }
}

pub(crate) fn findings(inventory: &Inventory) -> Vec<Finding> {
    let Usage { sidecars, resources, annotations, .. } = &inventory.linkerd;
    let summed = |(what, users): (&String, &BTreeSet<String>)| {
        let first = users.first().map_or("", String::as_str);
        match users.len() {
            1 => format!("{what}: {first}"),
            count => format!("{what}: {first} and {} more", count - 1),
        }
    };
    let mut resources = resources.clone();
    resources.retain(|kind, names| {
        names.retain(|name| !inventory.linkerd.is_converted(kind, name));
        !names.is_empty() && (kind.ends_with("linkerd.io") || is_in_use(inventory))
    });
    let changed = VALUES
        .iter()
        .filter_map(|(key, _)| Some(format!("{key}: {}", changed_value(inventory, key)?)));
    let meshed = (!sidecars.is_empty()).then(|| {
        let pods = pluralize(sidecars.len(), "pod");
        let message = format!(
            "Linkerd's sidecar is in {pods}. If you enrol them with the sidecar, rhumb fixes only \
         their calls to outside hosts by name. The two meshes have no mTLS with each other"
        );
        Finding::new(Warn, "linkerd", message)
    });
    let lists = [
        Finding::new(Warn, "linkerd-resources", "rhumb would not enforce these Linkerd resources")
            .about(resources.iter().map(summed))
            .fix(resources_fix(inventory)),
        Finding::new(Warn, "linkerd-annotations", "rhumb would ignore these Linkerd annotations")
            .about(annotations.iter().map(summed)),
        Finding::new(Warn, "linkerd-values", "rhumb would ignore these values of Linkerd's chart")
            .about(changed),
    ];
    meshed.into_iter().chain(lists.into_iter().filter_map(Finding::if_any)).collect()
}
