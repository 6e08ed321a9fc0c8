//! What the balancer needs to know of gRPC, which gives its outcome last.
//!
//! `outbound::http2` uses it to read a call's status from the trailers, and to fail a call in a form
//! that gRPC clients understand.

use http::{
    HeaderMap, Response,
    header::{CONTENT_TYPE, HeaderValue},
};

pub(crate) fn is_grpc(fields: &HeaderMap) -> bool {
    let kind =
        fields.get(CONTENT_TYPE).and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    // gRPC-Web has its trailers in the body.
    kind.is_some_and(|rest| !rest.starts_with(b"-"))
}

/// UNKNOWN, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, INTERNAL, UNAVAILABLE and DATA_LOSS.
pub(crate) fn has_failed(fields: &HeaderMap) -> bool {
    let status = fields.get("grpc-status").map(HeaderValue::as_bytes);
    matches!(status, Some(b"2" | b"4" | b"8" | b"13" | b"14" | b"15"))
}

/// What a gRPC client makes of a lost connection when it sees one itself.
pub(crate) fn unavailable() -> HeaderMap {
    let mut fields = HeaderMap::new();
    fields.insert("grpc-status", HeaderValue::from_static("14"));
    fields.insert("grpc-message", HeaderValue::from_static("rhumb: no connection to the endpoint"));
    fields
}

/// A whole response that fails a call as `UNAVAILABLE`.
pub(crate) fn unavailable_reply() -> Response<()> {
    let mut response = Response::new(());
    *response.headers_mut() = unavailable();
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}
