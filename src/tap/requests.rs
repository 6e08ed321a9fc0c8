//! The flags of `rhumb tap --requests`, and what it says of a request.

use anstyle::AnsiColor;
use hyper::{Method, header::HeaderName};
use rhumb_traffic::{RequestEvent, RequestLine, StatusFilter};

use super::line::{Heard, Line};
use crate::columns::time;

#[derive(clap::Args)]
#[command(next_help_heading = "Requests")]
#[group(requires = "requests", multiple = true)]
pub struct RequestFlags {
    /// Only those with this method
    #[arg(long)]
    method: Option<Method>,
    /// Only those whose path starts so
    #[arg(long, value_name = "PREFIX")]
    path: Option<String>,
    /// Only those that this HTTPRoute or GRPCRoute has taken
    #[arg(long, value_name = "NAME")]
    route: Option<String>,
    /// Only those with this status, such as 503 or 5xx (repeatable)
    #[arg(long)]
    status: Vec<StatusFilter>,
    /// Only those that failed, timed out or were abandoned
    #[arg(long)]
    errors: bool,
    /// Only those that took at least this long
    #[arg(long, value_name = "MILLISECONDS")]
    slower_than: Option<u32>,
    /// Show each request's query, which may hold secrets
    #[arg(long)]
    show_query: bool,
    /// Show this request header, which may hold secrets (repeatable)
    #[arg(long, value_name = "NAME")]
    show_header: Vec<HeaderName>,
}

impl RequestFlags {
    /// The agent does the filtering, so that nothing leaves its node which was not asked for.
    pub fn query(&self) -> Vec<(&'static str, String)> {
        let single = [
            ("method", self.method.as_ref().map(Method::to_string)),
            ("path", self.path.clone()),
            ("route", self.route.clone()),
            ("errors", Some(self.errors.to_string())),
            ("minMilliseconds", self.slower_than.map(|least| least.to_string())),
            ("query", Some(self.show_query.to_string())),
        ];
        (single.into_iter().filter_map(|(key, value)| Some((key, value?))))
            .chain(self.status.iter().map(|status| ("status", status.to_string())))
            .chain(self.show_header.iter().map(|name| ("header", name.to_string())))
            .collect()
    }
}

pub fn hear(line: &RequestLine) -> Heard {
    match line {
        RequestLine::Request(request) => Heard::Call(describe(request)),
        RequestLine::Pulse { pods, lost } => Heard::Pulse { pods: *pods, lost: *lost },
        RequestLine::Unknown => Heard::Nothing,
    }
}

fn describe(request @ RequestEvent { from, method, path, response, .. }: &RequestEvent) -> Line {
    let label = response.status.map_or("NONE".into(), |status| status.to_string());
    let colour = if response.is_failure() { AnsiColor::Red } else { AnsiColor::Green };
    let query = request.query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
    let to = [&request.service, &request.workload, &request.endpoint].into_iter().flatten().next();
    let parts = [
        Some(response.to_string()).filter(|words| *words != label),
        Some(time(Some(request.seconds))),
        request.route.as_ref().map(|route| format!("route {route}")),
        request.endpoint.as_ref().map(|endpoint| match &request.pod {
            Some(pod) => format!("pod {pod} ({endpoint})"),
            None => endpoint.clone(),
        }),
        request.endpoint.as_ref().map(|_| if request.mtls { "mTLS" } else { "plaintext" }.into()),
        match request.retries {
            0 => None,
            1 => Some("1 retry".into()),
            count => Some(format!("{count} retries")),
        },
    ];
    let headers = request.headers.iter().map(|(name, value)| format!("{name}: {value}"));
    Line {
        label,
        style: colour.on_default(),
        what: format!("{method} {path}{query}, {from} -> {}", to.map_or("?", String::as_str)),
        why: Vec::from_iter(parts.into_iter().flatten().chain(headers)).join(", "),
    }
}
