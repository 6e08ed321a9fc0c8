//! Single requests, as `rhumb tap --requests` shows them, and the grouping of requests that no rule has taken.

#![allow(missing_docs, reason = "where a field has none, its name says it")]

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    call::{Link, Response},
    resource::CallFilter,
};

/// How many segments of a path tell one kind of request from another.
const PATH_SEGMENTS: usize = 3;
/// A longer segment is taken for an id or a token.
const MAX_SEGMENT_BYTES: usize = 64;
const MAX_METHOD_BYTES: usize = 16;

/// One line of the `/requests` page.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "camelCase")]
#[allow(clippy::large_enum_variant, reason = "each is written out as soon as it is made")]
pub enum RequestLine {
    Request(RequestEvent),
    /// The tap is in place in this many pods, and has lost this many requests since it last said so.
    Pulse {
        pods: usize,
        lost: u64,
    },
    /// What a later release has added.
    #[serde(other)]
    Unknown,
}

/// A request that has ended. Its text is whatever the client sent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RequestEvent {
    /// The calling pod.
    pub from: String,
    pub from_workload: String,
    pub service: Option<String>,
    pub method: String,
    /// With no query.
    pub path: String,
    /// Only if it was asked for.
    pub query: Option<String>,
    /// Those that were asked for.
    pub headers: BTreeMap<String, String>,
    pub route: Option<String>,
    /// The address that got the last attempt, its pod and that pod's workload.
    pub endpoint: Option<String>,
    pub pod: Option<String>,
    pub workload: Option<String>,
    pub mtls: bool,
    #[serde(flatten)]
    pub response: Response,
    /// Until the response began.
    pub seconds: f64,
    pub retries: u32,
}

/// Which requests a tap shows, and how much of them.
#[derive(Clone, Debug, Default)]
pub struct RequestFilter {
    pub calls: CallFilter,
    pub method: Option<String>,
    pub path_prefix: Option<String>,
    /// `NAME`, `NAMESPACE/NAME`, or either with `:RULE`.
    pub route: Option<String>,
    /// Any of them. With none, all.
    pub statuses: Vec<StatusFilter>,
    pub only_errors: bool,
    pub min_seconds: f64,
    pub shows_query: bool,
    /// In lower case.
    pub shown_headers: Vec<String>,
}

/// `503` or `5xx`.
#[derive(Clone, Copy, Debug)]
pub struct StatusFilter {
    first: u16,
    count: u16,
}

impl RequestFilter {
    /// Whether it selects a request. This needs no more than the request's own figures.
    pub fn selects_result(&self, response: Response, seconds: f64) -> bool {
        let has = |filter: &StatusFilter| {
            response.status.is_some_and(|status| status.wrapping_sub(filter.first) < filter.count)
        };
        seconds >= self.min_seconds
            && (!self.only_errors || response.is_failure())
            && (self.statuses.is_empty() || self.statuses.iter().any(has))
    }

    /// The request as the tap is to show it. None if it is not selected.
    pub fn show(&self, event: &RequestEvent) -> Option<RequestEvent> {
        let text = |name: &Option<String>| name.as_deref().unwrap_or_default().into();
        let link = Link {
            from: event.from_workload.as_str().into(),
            to: text(&event.workload),
            service: text(&event.service),
            ..Link::default()
        };
        let is_selected = self.selects_result(event.response, event.seconds)
            && self.method.as_ref().is_none_or(|method| method.eq_ignore_ascii_case(&event.method))
            && self.path_prefix.as_ref().is_none_or(|prefix| event.path.starts_with(prefix))
            && self.route.as_ref().is_none_or(|wanted| {
                event.route.as_ref().is_some_and(|label| is_route(label, wanted))
            })
            && self.calls.selects(&link, &event.from, event.pod.as_deref().unwrap_or_default());
        let mut shown = is_selected.then(|| event.clone())?;
        shown.query.take_if(|_| !self.shows_query);
        shown.headers.retain(|name, _| self.shown_headers.contains(name));
        Some(shown)
    }
}

/// Whether a rule's label is of the route or the rule that is `wanted`, with its namespace or without.
fn is_route(label: &str, wanted: &str) -> bool {
    let forms = [label, label.split_once('/').map_or(label, |(_, local)| local)];
    forms.iter().any(|form| *form == wanted || form.split(':').next() == Some(wanted))
}

impl FromStr for StatusFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (digits, count) = match text.to_ascii_lowercase().strip_suffix("xx") {
            Some(class) => (format!("{class}00"), 100),
            None => (text.into(), 1),
        };
        let first = digits.parse().ok().filter(|first| (100..1000).contains(first));
        Ok(Self {
            first: first.ok_or("expected a status such as 503, or a class such as 5xx")?,
            count,
        })
    }
}

impl std::fmt::Display for StatusFilter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.count {
            1 => write!(f, "{}", self.first),
            _ => write!(f, "{}xx", self.first / 100),
        }
    }
}

/// Writes a request's method and the start of its path, with `*` for whatever may be an id: `GET /orders/*/items`.
///
/// The result is printable ASCII, and has nothing of the query.
pub fn path_template(method: &[u8], target: &[u8], out: &mut Vec<u8>) {
    let is_method = method.len() <= MAX_METHOD_BYTES && method.iter().all(u8::is_ascii_alphabetic);
    out.extend_from_slice(if is_method { method } else { b"*" });
    out.push(b' ');
    let path = target.split(|byte| matches!(byte, b'?' | b'#')).next().unwrap_or_default();
    let Some(path) = path.strip_prefix(b"/") else { return out.push(b'*') };
    for (index, segment) in path.split(|byte| *byte == b'/').enumerate() {
        if index == PATH_SEGMENTS {
            return out.extend_from_slice(b"/...");
        }
        out.push(b'/');
        out.extend_from_slice(if is_word(segment) { segment } else { b"*" });
    }
}

/// Whether a segment looks like a name that a programmer chose, as `v1` and `shop.v2.Cart` do.
fn is_word(segment: &[u8]) -> bool {
    let digits = segment.iter().filter(|byte| byte.is_ascii_digit()).count();
    segment.len() <= MAX_SEGMENT_BYTES
        && digits <= 2
        && !segment.first().is_some_and(u8::is_ascii_digit)
        && segment.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_keeps_the_names_in_a_path_and_nothing_that_may_be_private() {
        for (target, wanted) in [
            ("/", "/"),
            ("/checkout?card=4111", "/checkout"),
            ("/v1/orders/12345/items/7", "/v1/orders/*/..."),
            ("/users/e4d909c2-90d0-4fb1/", "/users/*/"),
            ("/users/kim@example.com", "/users/*"),
            ("/shop.v2.Cart/AddItem", "/shop.v2.Cart/AddItem"),
            ("/\x1b[2J", "/*"),
            ("http://user:secret@host/a", "*"),
        ] {
            let mut out = Vec::new();
            path_template(b"GET", target.as_bytes(), &mut out);
            assert_eq!(String::from_utf8(out).unwrap(), format!("GET {wanted}"));
        }
    }
}
