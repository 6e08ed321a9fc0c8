//! Tries the converted routes against the cluster, so that what their status would say is said beforehand.

use rhumb_destination_core::{Name, RouteSet, Snapshot};
use rhumb_policy::route::{Route, RouteKind};

use super::conversion::Conversion;
use crate::{json::text, linkerd_usage::ORIGIN_ANNOTATION};

/// Leaves out the routes that no parent would accept, and notes their faults and those of the rest.
pub(super) fn check_routes(snapshot: &Snapshot, conversion: &mut Conversion) {
    let (mut snapshot, mut routes) = (snapshot.clone(), RouteSet::default());
    let objects = std::mem::take(&mut conversion.objects);
    for object in &objects {
        routes.put(Route::read(RouteKind::Http, object));
    }
    // A GRPCRoute that is there already would keep its port.
    for existing in snapshot
        .services()
        .flat_map(|service| service.routes())
        .filter(|route| route.kind == RouteKind::Grpc)
    {
        Route::from_source(&existing.source).into_iter().for_each(|route| drop(routes.put(route)));
    }
    routes.attach_all(&mut snapshot);
    for object in objects {
        let route = Route::read(RouteKind::Http, &object);
        let origin = text(&object["metadata"]["annotations"][ORIGIN_ANNOTATION], "");
        let (kind, name) = origin.split_once('/').unwrap_or_default();
        let mut is_accepted = false;
        for condition in
            route.parents.iter().flat_map(|parent| snapshot.route_conditions(&route, parent))
        {
            let effect = match (condition.kind, condition.holds) {
                ("Accepted", false) => ", so it gets no route there",
                ("ResolvedRefs", false) => ", so those requests would get a 500",
                _ => "",
            };
            is_accepted |= condition.kind == "Accepted" && condition.holds;
            if !condition.message.is_empty() {
                conversion.note(
                    kind,
                    &Name::new(&route.namespace, name),
                    &format!("{}{effect}", condition.message),
                );
            }
        }
        conversion.objects.extend(is_accepted.then_some(object));
    }
}
