//! The rules that apply to one caller of one Service port, merged from all of their routes.
//!
//! The agent's control loop builds these when a Service or its routes change. Workers only read them.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
};

use rhumb_policy::route::{
    BackendRef, CallPolicy, Filter, Filters, MatchIndex, Redirect, RequestHead, Route, RouteMatch,
    Rule, WeightedBackend,
};

use crate::{
    name::Name,
    object::{Service, ServicePort},
};

/// The tables of one Service port.
#[derive(Debug)]
pub struct PortRoutes {
    /// The version of the Service that they were built from.
    pub service: Arc<Service>,
    /// From the routes in the Service's own namespace, or else from its annotations.
    producer: Option<RouteTable>,
    /// For each other namespace that has routes of its own.
    consumers: HashMap<String, RouteTable>,
}

/// Rules, indexed by their matches.
#[derive(Debug)]
pub struct RouteTable {
    rules: Vec<TableRule>,
    index: MatchIndex,
}

/// A rule, with what it inherits from its route and its Service.
#[derive(Debug)]
pub struct TableRule {
    /// None for the one rule of a Service that has only annotations.
    pub route: Option<Arc<Route>>,
    /// The rule.
    pub rule: Arc<Rule>,
    /// Its timeouts and retries.
    pub policy: CallPolicy,
    /// How metrics name it: `NAMESPACE/ROUTE:RULE`, by the rule's name or else its position. None if it has no route.
    pub label: Option<Arc<str>>,
}

/// What is done with a request, after its filters.
pub enum Action<'a> {
    /// It goes to this backend's endpoints, or to those of the Service that was called. The backend's own
    /// routes do not apply.
    Forward(Option<&'a BackendRef>),
    /// It is answered with a redirect.
    Redirect(&'a Redirect),
    /// It is answered with a 500, for this reason.
    Fail(String),
}

impl PortRoutes {
    /// None if no route or annotation applies to the port, for any caller.
    pub fn new(service: &Arc<Service>, port: &ServicePort) -> Option<Self> {
        let inherited = &service.annotations.routing().annotations.policy;
        let mut by_namespace: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for route in service.routes_on(port) {
            by_namespace.entry(&route.namespace).or_default().push(route);
        }
        let tables = by_namespace.into_iter();
        let mut consumers: HashMap<_, _> = tables
            .map(|(namespace, routes)| {
                (namespace.into(), RouteTable::of_routes(&routes, inherited))
            })
            .collect();
        let producer = consumers.remove(service.name.namespace());
        let producer = producer.or_else(|| RouteTable::of_annotations(inherited));
        let has_any = producer.is_some() || !consumers.is_empty();
        has_any.then(|| Self { service: service.clone(), producer, consumers })
    }

    /// The table for a caller in this namespace. Its own routes replace the producer's.
    pub fn table_for(&self, namespace: &str) -> Option<&RouteTable> {
        self.consumers.get(namespace).or(self.producer.as_ref())
    }
}

impl RouteTable {
    /// The rule that takes a request, and the match by which it does.
    pub fn find(&self, request: &RequestHead<'_>) -> Option<(&TableRule, &RouteMatch)> {
        self.index.find(request).map(|(position, matched)| (&self.rules[position], matched))
    }

    /// Whether it is from routes, which may send to other Services, and not from annotations alone.
    pub fn has_routes(&self) -> bool {
        self.rules.first().is_some_and(|rule| rule.route.is_some())
    }

    /// Its rules, route by route.
    pub(crate) fn rules(&self) -> &[TableRule] {
        &self.rules
    }

    fn of_routes(routes: &[&Arc<Route>], inherited: &CallPolicy) -> Self {
        let kind = routes.iter().map(|route| route.kind).min();
        let rules = routes.iter().filter(|route| Some(route.kind) == kind).flat_map(|&route| {
            route.rules.iter().map(|rule| TableRule {
                route: Some(route.clone()),
                rule: rule.clone(),
                label: Some(label(route, rule).into()),
                policy: CallPolicy::merge(&route.annotations.policy, &rule.policy, inherited),
            })
        });
        Self::new(rules.collect())
    }

    fn of_annotations(annotated: &CallPolicy) -> Option<Self> {
        let none = CallPolicy::default();
        let policy = Some(CallPolicy::merge(&none, &none, annotated)).filter(|all| *all != none)?;
        Some(Self::new(vec![TableRule { route: None, rule: Arc::default(), policy, label: None }]))
    }

    fn new(rules: Vec<TableRule>) -> Self {
        Self { index: MatchIndex::new(rules.iter().map(|one| &one.rule.matches[..])), rules }
    }
}

impl TableRule {
    /// What is done with a request that has `matched`, and for which `backend` was chosen.
    pub fn action<'a>(
        &'a self,
        matched: &'a RouteMatch,
        backend: Option<&'a WeightedBackend>,
    ) -> (Action<'a>, Filters<'a>) {
        let filters = Filters {
            rule: &self.rule.filters,
            backend: backend.map_or(&[], |backend| &backend.filters),
            prefix: matched.prefix().unwrap_or_default(),
        };
        let answer = filters.iter().find_map(|filter| match filter {
            Filter::Redirect(redirect) => Some(Action::Redirect(redirect)),
            Filter::Extension(kind) => Some(Action::Fail(unknown_extension(kind))),
            _ => None,
        });
        let action = answer.unwrap_or_else(|| match backend {
            None if !self.rule.backends.is_empty() => {
                Action::Fail("every backend has a weight of 0".into())
            }
            _ => Action::Forward(backend.map(|backend| &backend.target)),
        });
        (action, filters)
    }

    /// The namespace in which its backends are, unless they name another.
    pub fn namespace(&self) -> &str {
        self.route.as_ref().map_or("", |route| &route.namespace)
    }
}

/// A manifest can give any text as a name, so only what Kubernetes would accept is kept.
fn label(route: &Route, rule: &Rule) -> String {
    let safe = |name: &&str| Name::is_valid_part(name);
    let [namespace, name] = [&route.namespace, &route.name]
        .map(|name| Some(name.as_str()).filter(safe).unwrap_or("invalid"));
    match rule.name.as_deref().filter(safe) {
        Some(rule) => format!("{namespace}/{name}:{rule}"),
        None => format!("{namespace}/{name}:{}", rule.position),
    }
}

pub(super) fn unknown_extension(kind: &str) -> String {
    format!("rhumb has no filter of the kind {kind:?}")
}

impl fmt::Display for TableRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(route) = &self.route else { return f.write_str("the Service's annotations") };
        write!(f, "{route} rules[{}]", self.rule.position)?;
        self.rule.name.iter().try_for_each(|name| write!(f, " ({})", name.escape_debug()))
    }
}
