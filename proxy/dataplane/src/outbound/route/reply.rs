//! The responses that the agent makes itself on a port with routes. Each protocol writes them in its own form.
//!
//! A failure says why in its body and in a header, and never quotes the request.

use std::{fmt::Display, time::Duration};

use http::{HeaderMap, HeaderValue, StatusCode, header};
use rhumb_destination_core::TableRule;
use rhumb_policy::route::Filters;
use rhumb_traffic::CallError;

use crate::{
    balance::{service::ServiceBalancer, stats::ReplyKind},
    net::error::ConnectError,
    outbound::{
        connection::{CONNECTION_LOG, Connection},
        record::RequestRecord,
    },
};

/// How long a refused client may go on sending. Closing on unread bytes would reset the refusal away.
pub(crate) const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// The header that says why. A `HEAD` request gets no body to say it in.
const ERROR_HEADER: &str = "rhumb-error";

/// A response from the agent.
pub(crate) struct LocalReply<'a> {
    pub(crate) kind: ReplyKind,
    pub(crate) status: StatusCode,
    /// Printable ASCII: where a redirect leads, or why the request has failed.
    text: Vec<u8>,
    /// Those whose changes to a response it gets.
    pub(crate) filters: Filters<'a>,
}

impl<'a> LocalReply<'a> {
    pub(crate) fn redirect(status: u16, location: Vec<u8>, filters: Filters<'a>) -> Self {
        match (StatusCode::from_u16(status), HeaderValue::from_bytes(&location)) {
            (Ok(status), Ok(_)) => {
                Self { kind: ReplyKind::Redirect, status, text: location, filters }
            }
            _ => Self::bad_request("its target has a control character"),
        }
    }

    pub(crate) fn bad_request(why: &str) -> Self {
        Self::failure(
            ReplyKind::BadRequest,
            StatusCode::BAD_REQUEST,
            format!("the request cannot be routed: {why}"),
        )
    }

    pub(crate) fn no_match(parent: &ServiceBalancer) -> Self {
        let why = format!("no rule of the routes for {} matches the request", label(parent));
        Self::failure(ReplyKind::NoMatch, StatusCode::NOT_FOUND, why)
    }

    pub(crate) fn invalid_backend(rule: &TableRule, why: &str) -> Self {
        Self::failure(
            ReplyKind::InvalidBackend,
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("{rule}: {why}"),
        )
    }

    pub(crate) fn unavailable(backend: &ServiceBalancer, error: &ConnectError) -> Self {
        let why = match error {
            ConnectError::NoEndpoints => format!("{} has no ready endpoint", label(backend)),
            error => format!("{}: {error}", label(backend)),
        };
        Self::failure(ReplyKind::NoEndpoints, StatusCode::SERVICE_UNAVAILABLE, why)
    }

    pub(crate) fn timeout(rule: &TableRule, timeout: impl Display) -> Self {
        Self::failure(ReplyKind::Timeout, StatusCode::GATEWAY_TIMEOUT, format!("{rule}: {timeout}"))
    }

    fn failure(kind: ReplyKind, status: StatusCode, why: String) -> Self {
        let mut text = b"rhumb: ".to_vec();
        for byte in why.bytes() {
            match byte {
                b' '..=b'~' => text.push(byte),
                _ => text.extend(byte.escape_ascii()),
            }
        }
        Self { kind, status, text, filters: Filters::default() }
    }

    /// Counts it against the Service that was called, and notes it in the request's record.
    pub(crate) fn record(
        &self,
        Connection { pod, balancer, .. }: &Connection,
        record: &RequestRecord<'_>,
    ) {
        balancer.stats().replied(self.kind);
        record.responded(Some(self.status.as_u16()), None);
        match self.kind {
            ReplyKind::BadRequest => record.failed(CallError::Rejected),
            ReplyKind::NoMatch | ReplyKind::InvalidBackend => record.failed(CallError::NoRoute),
            // The stack has said why these failed, and a redirect has not.
            ReplyKind::NoEndpoints | ReplyKind::Timeout | ReplyKind::Redirect => {}
        }
        let (pod, service, status) = (&pod.workload.name, &balancer.service, self.status.as_u16());
        // Where a redirect leads is made from the request, and may hold its secrets.
        let why = self.why().map(String::from_utf8_lossy);
        tracing::debug!(target: CONNECTION_LOG, %pod, %service, status, why = why.as_deref(), "answered by the agent");
    }

    /// None for a redirect.
    pub(crate) fn why(&self) -> Option<&[u8]> {
        (self.kind != ReplyKind::Redirect).then_some(&self.text)
    }

    /// Its headers and its body, before any filter.
    pub(crate) fn message(&self) -> (HeaderMap, Vec<u8>) {
        let body = self.why().map(|why| [why, b"\n"].concat()).unwrap_or_default();
        let mut fields = HeaderMap::new();
        fields.insert(header::CONTENT_LENGTH, body.len().into());
        let name = match self.kind {
            ReplyKind::Redirect => header::LOCATION,
            _ => {
                fields.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
                header::HeaderName::from_static(ERROR_HEADER)
            }
        };
        fields.extend(HeaderValue::from_bytes(&self.text).map(|value| (name, value)));
        (fields, body)
    }
}

fn label(balancer: &ServiceBalancer) -> String {
    format!("{}:{}", balancer.service, balancer.address.port())
}
