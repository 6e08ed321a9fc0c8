//! Matching and precedence, against a model that tries every match of every rule and sorts those that hold.

use std::cmp::Reverse;

use proptest::{collection::vec, option, prelude::*, sample::select};
use rhumb_destination_core::PortRoutes;
use rhumb_policy::route::{RequestHead, join_values};
use serde_json::{Value, json};

use crate::{load, world};

type Meaning = fn(&str) -> bool;

/// Regular expressions for a path, each with what it means.
const EXPRESSIONS: [(&str, Meaning); 6] = [
    (".*", |_| true),
    ("/a/.*", |path| path.starts_with("/a/")),
    ("/a/b?", |path| ["/a/", "/a/b"].contains(&path)),
    ("/a|/b/a", |path| ["/a", "/b/a"].contains(&path)),
    ("(?i)/A/[^/]*", |path| path.strip_prefix("/a/").is_some_and(|rest| !rest.contains('/'))),
    ("^/a.*b$", |path| path.starts_with("/a") && path.ends_with('b')),
];

#[derive(Clone, Debug)]
enum Path {
    Exact(String),
    Prefix(String),
    Expression(usize),
    Grpc(&'static str, &'static str),
}

/// A name and a value. As an expression, `1|2` stands for either.
type Pair = (&'static str, &'static str);

#[derive(Clone, Debug)]
struct Match {
    path: Option<Path>,
    method: Option<&'static str>,
    headers: Vec<Pair>,
    query: Vec<Pair>,
}

#[derive(Clone, Debug)]
struct Route {
    is_grpc: bool,
    namespace: &'static str,
    year: u16,
    rules: Vec<Vec<Match>>,
}

#[derive(Clone, Debug)]
struct Request {
    namespace: &'static str,
    method: &'static str,
    path: String,
    headers: Vec<Pair>,
    query: Vec<Pair>,
}

/// One segment is the most common, so that a request often meets prefixes of several lengths.
fn path() -> impl Strategy<Value = String> {
    (vec(select(&["a", "a", "a", "a", "b", "ab"]), 0..4), any::<bool>()).prop_map(
        |(segments, has_slash)| {
            format!(
                "/{}{}",
                segments.join("/"),
                if has_slash && !segments.is_empty() { "/" } else { "" }
            )
        },
    )
}

fn pairs(values: &'static [&'static str]) -> impl Strategy<Value = Vec<Pair>> {
    vec((select(&["x", "X", "y"]), select(values)), 0..3)
}

fn matches(is_grpc: bool) -> BoxedStrategy<Match> {
    let (part, values) = (|| select(&["", "a", "ab"]), || pairs(&["1", "2", "1|2"]));
    if is_grpc {
        let path =
            option::of((part(), part()).prop_map(|(service, method)| Path::Grpc(service, method)));
        return (path, values())
            .prop_map(|(path, headers)| Match { path, method: None, headers, query: Vec::new() })
            .boxed();
    }
    let kinds = prop_oneof![
        1 => path().prop_map(Path::Exact),
        4 => path().prop_map(Path::Prefix),
        1 => (0..EXPRESSIONS.len()).prop_map(Path::Expression)
    ];
    (
        option::weighted(0.8, kinds),
        option::weighted(0.3, select(&["GET", "PUT"])),
        values(),
        values(),
    )
        .prop_map(|(path, method, headers, query)| Match { path, method, headers, query })
        .boxed()
}

fn route() -> impl Strategy<Value = Route> {
    (prop::bool::weighted(0.15), select(&["default", "default", "shop"]), 2020..2023u16)
        .prop_flat_map(|(is_grpc, namespace, year)| {
            vec(vec(matches(is_grpc), 0..4), 1..6).prop_map(move |rules| Route {
                is_grpc,
                namespace,
                year,
                rules,
            })
        })
}

fn request() -> impl Strategy<Value = Request> {
    (
        select(&["default", "shop", "other"]),
        select(&["GET", "PUT"]),
        path(),
        pairs(&["1", "2"]),
        pairs(&["1", "2"]),
    )
        .prop_map(|(namespace, method, path, headers, query)| Request {
            namespace,
            method,
            path,
            headers,
            query,
        })
}

impl Match {
    fn manifest(&self) -> Value {
        let list =
            |pairs: &[Pair]| {
                let kind = |value: &str| value.contains('|').then_some("RegularExpression");
                Value::from_iter(pairs.iter().map(
                    |(name, value)| json!({"name": name, "value": value, "type": kind(value)}),
                ))
            };
        let mut one = json!({"headers": list(&self.headers), "method": self.method});
        if !self.query.is_empty() {
            one["queryParams"] = list(&self.query);
        }
        match &self.path {
            Some(Path::Exact(path)) => one["path"] = json!({"type": "Exact", "value": path}),
            Some(Path::Prefix(path)) => one["path"] = json!({"value": path}),
            Some(Path::Expression(n)) => {
                one["path"] = json!({"type": "RegularExpression", "value": EXPRESSIONS[*n].0})
            }
            Some(Path::Grpc(service, method)) => {
                one["method"] = json!({"service": service, "method": method})
            }
            None => {}
        }
        one
    }

    /// How specific it is, if it holds.
    fn score(&self, request: &Request) -> Option<[usize; 5]> {
        let segments = Vec::from_iter(request.path.split('/'));
        let (holds, kind, length) = match &self.path {
            None => (true, 0, 0),
            Some(Path::Exact(path)) => (*path == request.path, 2, 0),
            Some(Path::Expression(n)) => (EXPRESSIONS[*n].1(&request.path), 1, 0),
            Some(Path::Prefix(path)) => {
                let path = path.trim_end_matches('/');
                (segments.starts_with(&Vec::from_iter(path.split('/'))), 0, path.len())
            }
            Some(Path::Grpc(service, method)) => {
                let is =
                    |wanted: &str, index: usize| wanted.is_empty() || segments[index] == wanted;
                (
                    segments.len() == 3 && is(service, 1) && is(method, 2),
                    service.len(),
                    method.len(),
                )
            }
        };
        let count =
            |wanted: &[Pair], same: fn(&str, &str) -> bool, value_of: &dyn Fn(&str) -> String| {
                let firsts = wanted.iter().enumerate().filter(|(i, (name, _))| {
                    !wanted[..*i].iter().any(|earlier| same(earlier.0, name))
                });
                let holding = firsts.map(|(_, (name, values))| {
                    values.split('|').any(|value| value == value_of(name)).then_some(1)
                });
                holding.sum::<Option<usize>>()
            };
        let headers = count(&self.headers, str::eq_ignore_ascii_case, &|name| {
            Vec::from_iter(
                request
                    .headers
                    .iter()
                    .filter(|sent| sent.0.eq_ignore_ascii_case(name))
                    .map(|sent| sent.1),
            )
            .join(",")
        })?;
        let query = count(&self.query, str::eq, &|name| {
            request.query.iter().find(|sent| sent.0 == name).map_or("", |sent| sent.1).into()
        })?;
        (holds && self.method.is_none_or(|method| method == request.method)).then_some([
            kind,
            length,
            self.method.iter().len(),
            headers,
            query,
        ])
    }
}

/// The positions of the route and the rule. The outer None means that no route applies.
fn model(routes: &[Route], request: &Request) -> Option<Option<(usize, usize)>> {
    let of = |namespace| {
        Vec::from_iter(routes.iter().enumerate().filter(|(_, route)| route.namespace == namespace))
    };
    let applying =
        [of(request.namespace), of("default")].into_iter().find(|routes| !routes.is_empty())?;
    let has_grpc = applying.iter().any(|(_, route)| route.is_grpc);
    let anything = [Match { path: None, method: None, headers: Vec::new(), query: Vec::new() }];
    let mut holding = Vec::new();
    for (name, route) in applying.into_iter().filter(|(_, route)| route.is_grpc == has_grpc) {
        for (position, matches) in route.rules.iter().enumerate() {
            let matches = if matches.is_empty() { &anything[..] } else { matches };
            holding.extend(matches.iter().filter_map(|one| {
                Some((Reverse(one.score(request)?), route.year, name, position))
            }));
        }
    }
    Some(holding.into_iter().min().map(|(.., name, position)| (name, position)))
}

proptest! {
    #![proptest_config(world::config())]

    #[test]
    fn the_table_finds_the_rule_that_the_specification_ranks_first(routes in vec(route(), 1..5), requests in vec(request(), 100)) {
        let manifests = routes.iter().enumerate().rev().map(|(name, route)| json!({
            "apiVersion": "gateway.networking.k8s.io/v1", "kind": if route.is_grpc { "GRPCRoute" } else { "HTTPRoute" },
            "metadata": {"name": name.to_string(), "namespace": route.namespace, "creationTimestamp": format!("{}-01-01T00:00:00Z", route.year)},
            "spec": {
                "parentRefs": [{"group": "", "kind": "Service", "name": "app", "namespace": "default"}],
                "rules": Value::from_iter(route.rules.iter().map(|matches| json!({"matches": Value::from_iter(matches.iter().map(Match::manifest))}))),
            },
        }));
        let service = json!({"kind": "Service", "metadata": {"name": "app"}, "spec": {"clusterIP": "10.0.0.9", "ports": [{"port": 80}]}});
        let snapshot = load(Value::from_iter(manifests.chain([service])).to_string()).unwrap();
        let service = snapshot.services().next().unwrap();
        prop_assert!(service.routes().iter().all(|route| route.dropped.is_empty()));
        let tables = PortRoutes::new(service, &service.ports[0]).unwrap();
        for request in requests {
            let query = Vec::from_iter(request.query.iter().map(|(name, value)| format!("{name}={value}")));
            let target = format!("{}?{}", request.path, query.join("&"));
            let headers = |name: &str| join_values(request.headers.iter().filter(|sent| sent.0.eq_ignore_ascii_case(name)).map(|sent| sent.1.as_bytes()));
            let head = RequestHead { method: request.method, target: target.as_bytes(), host: b"app", headers: &headers };
            let found = tables.table_for(request.namespace).map(|table| {
                table.find(&head).map(|(found, _)| (found.route.as_ref().unwrap().name.parse().unwrap(), found.rule.position))
            });
            prop_assert_eq!(found, model(&routes, &request), "{:?}", request);
        }
    }
}
