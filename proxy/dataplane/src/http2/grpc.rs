//! What the balancer and the routes need to know of gRPC, which gives its outcome last.
//!
//! `outbound::http2` uses it to read a call's status from the trailers, and to fail a call in a form
//! that gRPC clients understand.

use std::time::Duration;

use http::{
    HeaderMap, Response,
    header::{CONTENT_TYPE, HeaderName, HeaderValue},
};

pub(crate) const CANCELLED: u8 = 1;
pub(crate) const DEADLINE_EXCEEDED: u8 = 4;
pub(crate) const UNIMPLEMENTED: u8 = 12;
pub(crate) const INTERNAL: u8 = 13;
pub(crate) const UNAVAILABLE: u8 = 14;

static STATUS: HeaderName = HeaderName::from_static("grpc-status");
static TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// A timeout has at most eight digits.
const MAX_TIMEOUT_NUMBER: u32 = 99_999_999;
const TIMEOUT_UNITS: [(&str, Duration); 6] = [
    ("n", Duration::from_nanos(1)),
    ("u", Duration::from_micros(1)),
    ("m", Duration::from_millis(1)),
    ("S", Duration::from_secs(1)),
    ("M", Duration::from_secs(60)),
    ("H", Duration::from_secs(3600)),
];

pub(crate) fn is_grpc(fields: &HeaderMap) -> bool {
    let kind =
        fields.get(CONTENT_TYPE).and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    // gRPC-Web has its trailers in the body.
    kind.is_some_and(|rest| !rest.starts_with(b"-"))
}

/// Whether the status blames the server.
pub(crate) fn has_failed(fields: &HeaderMap) -> bool {
    status(fields).is_some_and(rhumb_traffic::Response::is_grpc_failure)
}

/// The status in a response's head or trailers.
pub(crate) fn status(fields: &HeaderMap) -> Option<u8> {
    fields.get(&STATUS)?.to_str().ok()?.parse().ok()
}

/// How long a call's client has said that it will wait.
pub(crate) fn timeout(fields: &HeaderMap) -> Option<Duration> {
    let text = fields.get(&TIMEOUT).filter(|_| is_grpc(fields))?.to_str().ok()?;
    let (number, unit) = text.split_at(text.len().checked_sub(1)?);
    let (_, length) = TIMEOUT_UNITS.iter().find(|(name, _)| *name == unit)?;
    length.checked_mul(number.parse().ok().filter(|number| *number <= MAX_TIMEOUT_NUMBER)?)
}

/// Tells a call's server how long is left.
pub(crate) fn set_timeout(fields: &mut HeaderMap, left: Duration) {
    let counts = TIMEOUT_UNITS.map(|(unit, length)| (left.as_nanos() / length.as_nanos(), unit));
    let finest = counts.into_iter().find(|(count, _)| *count <= MAX_TIMEOUT_NUMBER.into());
    let value = finest.and_then(|(count, unit)| format!("{count}{unit}").try_into().ok());
    if let Some((field, value)) = fields.get_mut(&TIMEOUT).zip(value) {
        *field = value;
    }
}

/// What a gRPC client makes of a lost connection when it sees one itself.
pub(crate) fn unavailable() -> HeaderMap {
    failure(UNAVAILABLE, b"rhumb: no connection to the endpoint")
}

/// The trailers that fail a call. `why` is printable ASCII.
pub(crate) fn failure(status: u8, why: &[u8]) -> HeaderMap {
    let mut fields = HeaderMap::new();
    fields.insert(&STATUS, u16::from(status).into());
    // A message is percent-encoded.
    if let Ok(message) = String::from_utf8_lossy(why).replace('%', "%25").try_into() {
        fields.insert("grpc-message", message);
    }
    fields
}

/// A whole response that has only these trailers.
pub(crate) fn reply(trailers: HeaderMap) -> Response<()> {
    let mut response = Response::new(());
    *response.headers_mut() = trailers;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}
