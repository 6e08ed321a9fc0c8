//! Reads a request's head on a port with routes.
//!
//! There, no request may be relayed unread, or the next one on its connection would escape the routes. So this finds
//! the end of the requests that [`super::head`] calls unusual, and refuses those that have no clear end.

use std::borrow::Cow;

use httparse::{Header, Status};
use rhumb_policy::route::{RequestHead, join_values};

use super::{
    framing::Framing,
    head,
    head::{Body, MAX_HEAD_BYTES, Request, authenticates_connection, is, with_fields},
};

/// A request whose head is at the front of some bytes.
pub(crate) struct RoutedRequest<'a> {
    pub(crate) head: Request,
    /// What routes match.
    pub(crate) parts: RequestHead<'a>,
    /// The head as it came.
    pub(crate) bytes: &'a [u8],
    /// `http://`, if the target is a whole URL.
    pub(crate) scheme: Option<&'a str>,
    /// Whether its server's connection must be shared with no other client.
    pub(crate) needs_own_connection: bool,
    /// Whether the connection may stop being HTTP after it.
    pub(crate) may_tunnel: bool,
    /// Whether it asks to go on in HTTP/2 or TLS, where later requests could not be seen.
    pub(crate) hides_later_requests: bool,
}

/// Why a request cannot be routed.
pub(crate) enum Unroutable {
    /// Its head is longer than `MAX_HEAD_BYTES`.
    TooLong,
    /// Something else is wrong with it, which this says.
    Malformed(&'static str),
}

/// Parses a head, and shows it to `visit`.
pub(crate) fn read<T>(
    bytes: &[u8],
    mut visit: impl FnMut(RoutedRequest<'_>) -> T,
) -> Result<T, Unroutable> {
    let result = with_fields(bytes, |fields| {
        let mut parsed = httparse::Request::new(&mut []);
        let length = match parsed.parse_with_uninit_headers(bytes, fields)? {
            Status::Complete(length @ ..=MAX_HEAD_BYTES) => length,
            Status::Partial if bytes.len() <= MAX_HEAD_BYTES => {
                return Ok(Err(Unroutable::Malformed("its head is unfinished")));
            }
            _ => return Ok(Err(Unroutable::TooLong)),
        };
        let fields = &*parsed.headers;
        let (framing, is_odd) = match head::body(fields) {
            Body::Ambiguous => {
                let why = "it has conflicting Content-Length or Transfer-Encoding fields";
                return Ok(Err(Unroutable::Malformed(why)));
            }
            // HTTP/1.0 has no chunks, so a server may take them for the next request (RFC 9112, section 6.1).
            _ if parsed.version == Some(0)
                && values(fields, "transfer-encoding").next().is_some() =>
            {
                (None, true)
            }
            Body::Unusual => (odd_framing(fields, length as u64), true),
            usual => (usual.of_request(length as u64), false),
        };
        let Some(framing) = framing else {
            let why = "its Content-Length or Transfer-Encoding does not say where it ends";
            return Ok(Err(Unroutable::Malformed(why)));
        };
        let headers = |name: &str| join_values(values(fields, name));
        let (method, whole_target) =
            (parsed.method.unwrap_or_default(), parsed.path.unwrap_or_default());
        let (scheme, authority, target) = split_target(whole_target);
        let host = authority.map(str::as_bytes).or_else(|| values(fields, "host").next());
        let upgrade = values(fields, "upgrade").flat_map(|list| list.split(|byte| *byte == b','));
        let protocols: Vec<_> = upgrade.map(<[u8]>::trim_ascii).collect();
        let hides =
            |name: &&[u8]| is(name, "h2c") || name.get(..4).is_some_and(|start| is(start, "tls/"));
        let hides_later_requests = protocols.iter().any(hides);
        let mut head = Request::new(&parsed, framing);
        head.is_routed = true;
        Ok(Ok(visit(RoutedRequest {
            head,
            parts: RequestHead {
                method,
                target: target.as_bytes(),
                host: host.unwrap_or_default(),
                headers: &headers,
            },
            bytes: &bytes[..length],
            scheme,
            needs_own_connection: is_odd || fields.iter().any(authenticates_connection),
            may_tunnel: head.is_connect || !(protocols.is_empty() || hides_later_requests),
            hides_later_requests,
        })))
    });
    result.unwrap_or(Err(Unroutable::Malformed("its head is not valid HTTP/1")))
}

fn values<'a>(fields: &'a [Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    fields.iter().filter(move |field| is(field.name, name)).map(|field| field.value)
}

/// Where a request ends that says so in a way that some server might read otherwise.
fn odd_framing(fields: &[Header<'_>], head_bytes: u64) -> Option<Framing> {
    match join_values(values(fields, "transfer-encoding")) {
        Some(codings) => {
            let last = codings.rsplit(|byte| *byte == b',').next()?;
            is(last.trim_ascii(), "chunked").then(|| Framing::chunked(head_bytes))
        }
        None => head::body(&[*fields.iter().find(|field| is(field.name, "content-length"))?])
            .of_request(head_bytes),
    }
}

/// The scheme and the authority of a target that is a whole URL, and then its path and query.
fn split_target(target: &str) -> (Option<&str>, Option<&str>, Cow<'_, str>) {
    let Some(end) =
        Some(target).filter(|target| !target.starts_with('/')).and_then(|url| url.find("://"))
    else {
        return (None, None, target.into());
    };
    let (scheme, rest) = target.split_at(end + "://".len());
    let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    (
        Some(scheme),
        Some(authority),
        if rest.starts_with('/') { rest.into() } else { format!("/{rest}").into() },
    )
}
