//! From a request's head to its backend, or to the reply that it gets in place of one.

use std::{cell::Cell, sync::Arc};

use rhumb_destination_core::{Action, RouteTable, TableRule};
use rhumb_policy::route::{BackendRef, Filters, RequestHead, WeightedBackend};

use super::reply::LocalReply;
use crate::{
    balance::{endpoint::Endpoint, service::ServiceBalancer},
    outbound::{connection::Connection, record::RequestRecord},
};

/// 2⁶⁴ over the golden ratio. Steps of this size cover a range evenly, however few are taken.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

thread_local! {
    static POSITION: Cell<u64> = Cell::new(fastrand::u64(..));
}

/// Where a request goes, and what is done with it on the way.
pub(crate) struct Plan<'a> {
    pub(crate) rule: &'a TableRule,
    pub(crate) balancer: Arc<ServiceBalancer>,
    pub(crate) filters: Filters<'a>,
}

/// Routes a request. It keeps to the backend that has the `held` endpoint, if that is one of its rule's.
pub(crate) fn plan<'a>(
    connection: &Connection,
    table: &'a RouteTable,
    request: &RequestHead<'_>,
    held: Option<&Endpoint>,
    record: &RequestRecord<'_>,
) -> Result<Plan<'a>, LocalReply<'a>> {
    let found = table.find(request);
    record.name(found.map(|(rule, _)| rule), request.method.as_bytes(), request.target);
    let (rule, matched) = found.ok_or_else(|| LocalReply::no_match(&connection.balancer))?;
    let kept = held.and_then(|endpoint| backend_with(connection, rule, endpoint));
    let (action, filters) =
        rule.action(matched, kept.or_else(|| rule.rule.backend_at(next_point())));
    let balancer = match action {
        Action::Forward(None) => Ok(connection.balancer.clone()),
        Action::Forward(Some(backend)) => balancer_of(connection, rule, backend),
        Action::Fail(why) => Err(why),
        Action::Redirect(redirect) => {
            let location = redirect.location(request, filters.prefix, connection.dialled);
            return Err(LocalReply::redirect(redirect.status(), location, filters));
        }
    };
    let balancer = balancer.map_err(|why| LocalReply::invalid_backend(rule, &why))?;
    Ok(Plan { rule, balancer, filters })
}

/// The error says why the backend is invalid.
pub(super) fn balancer_of(
    Connection { pod, balancer, .. }: &Connection,
    rule: &TableRule,
    backend: &BackendRef,
) -> Result<Arc<ServiceBalancer>, String> {
    pod.backends.borrow_mut().balancer(rule, backend, balancer.address.ip())
}

fn backend_with<'a>(
    connection: &Connection,
    rule: &'a TableRule,
    endpoint: &Endpoint,
) -> Option<&'a WeightedBackend> {
    let has_it = |balancer: Arc<ServiceBalancer>| balancer.endpoint_set().contains(endpoint);
    let mut weighted = rule.rule.backends.iter().filter(|backend| backend.weight > 0);
    weighted.find(|backend| balancer_of(connection, rule, &backend.target).is_ok_and(has_it))
}

/// A number from 0 to 1. Unlike random ones, a hundred of these already split close to the weights.
fn next_point() -> f64 {
    let position = POSITION.get().wrapping_add(GOLDEN_STEP);
    POSITION.set(position);
    (position >> 32) as f64 / (1u64 << 32) as f64
}
