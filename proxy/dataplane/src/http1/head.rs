//! Reads what a message's head says about its length and its connection.
//!
//! The head is then forwarded as it came. This is only to know where the message ends, and whether the
//! connection can be used again.

use std::mem::MaybeUninit;

use httparse::{Header, ParserConfig, Status};

use super::{body::MAX_REPLAY_BYTES, framing::Framing};
use crate::balance::baseline::TrafficClass;

/// The longest head. nginx and Node take 32 KiB and 16 KiB, and Kerberos tickets reach 64 KiB.
pub(crate) const MAX_HEAD_BYTES: usize = 256 << 10;
/// How many fields are parsed with no allocation.
const USUAL_FIELDS: usize = 64;
/// Beyond this, a head is parsed again only once a blank line has come, or trickling it would be costly.
const SHORT_BYTES: usize = 4 << 10;

/// What the bytes at the start of a message are.
#[derive(Debug, PartialEq)]
pub enum Head<T> {
    /// Not all of it has come.
    Partial,
    /// An ordinary message.
    Plain(T),
    /// Something that depends on its connection, or has no clear end. It is relayed as TCP.
    Unusual,
    /// Its length can be read in two ways.
    Ambiguous,
    /// It is longer than `MAX_HEAD_BYTES`.
    TooLong,
}

/// An ordinary request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub framing: Framing,
    pub(crate) class: TrafficClass,
    pub(crate) idempotent: bool,
    pub(crate) wants_no_body: bool,
    pub(crate) closes: bool,
    /// Whether its port has routes. The two below can be set only there, since such requests are otherwise relayed.
    pub(crate) is_routed: bool,
    pub(crate) is_http_1_0: bool,
    pub(crate) is_connect: bool,
}

impl Request {
    pub(super) fn new(parsed: &httparse::Request<'_, '_>, framing: Framing) -> Self {
        let method = parsed.method.unwrap_or_default();
        let is_http_1_0 = parsed.version != Some(1);
        Self {
            framing,
            class: TrafficClass::of_request(method, parsed.path.unwrap_or_default()),
            idempotent: matches!(method, "GET" | "HEAD" | "OPTIONS" | "TRACE" | "PUT" | "DELETE"),
            wants_no_body: method == "HEAD",
            closes: closes(parsed.headers, is_http_1_0),
            is_routed: false,
            is_http_1_0,
            is_connect: method == "CONNECT",
        }
    }

    /// Whether the connection stops being HTTP after a response with this status.
    pub(crate) fn is_tunnelled_by(&self, status: u16) -> bool {
        status == 101 || (self.is_connect && (200..300).contains(&status))
    }

    /// Whether it is sure that the request can be sent again, should its connection turn out to be closed.
    pub(crate) fn is_repeatable(&self) -> bool {
        self.idempotent && self.framing.length().is_some_and(|all| all <= MAX_REPLAY_BYTES as u64)
    }
}

/// An ordinary reply, which may be an interim one.
#[derive(Debug, PartialEq)]
pub struct Response {
    /// The length of the head, with its blank line.
    pub head_bytes: usize,
    pub framing: Framing,
    pub(crate) closes: bool,
}

/// Whether a head that was partial at `before` bytes is worth parsing again.
pub(crate) fn may_be_whole(bytes: &[u8], before: usize) -> bool {
    let has_blank_line = || {
        let new = &bytes[before.saturating_sub(2)..];
        new.windows(2).any(|pair| pair == b"\n\n") || new.windows(3).any(|end| end == b"\n\r\n")
    };
    bytes.len() > before
        && (before < SHORT_BYTES || bytes.len() > MAX_HEAD_BYTES || has_blank_line())
}

/// Whether a request's head that was partial at `before` bytes is so no longer. Most are not parsed to see that.
pub fn has_request_come(bytes: &[u8], before: usize) -> bool {
    // Blank lines may come before a request.
    let head = bytes.trim_ascii_start();
    let has_blank_line =
        || memchr::memchr_iter(b'\n', head).any(|end| head[end..].starts_with(b"\n\r\n"));
    may_be_whole(bytes, before) && (has_blank_line() || request(bytes) != Head::Partial)
}

/// Parses the head of a request from the start of `bytes`.
pub fn request(bytes: &[u8]) -> Head<Request> {
    with_fields(bytes, |fields| {
        let mut parsed = httparse::Request::new(&mut []);
        let length = parsed.parse_with_uninit_headers(bytes, fields)?;
        let head_bytes = match complete(bytes, length) {
            Ok(length) => length as u64,
            Err(head) => return Ok(head),
        };
        let body = body(parsed.headers);
        if matches!(body, Body::Ambiguous) {
            return Ok(Head::Ambiguous);
        }
        let request = body.of_request(head_bytes).map(|framing| Request::new(&parsed, framing));
        let is_plain = |request: &Request| {
            !(request.is_http_1_0
                || request.is_connect
                || parsed.headers.iter().any(authenticates_connection))
        };
        Ok(request.filter(is_plain).map_or(Head::Unusual, Head::Plain))
    })
    .unwrap_or(Head::Unusual)
}

/// A reply's status if it has one, and what kind of reply it is.
pub fn response(bytes: &[u8], wants_no_body: bool) -> (Option<u16>, Head<Response>) {
    read_response(bytes, wants_no_body, None)
}

/// Like [`response`]. On a port with routes an HTTP/1.0 reply is ordinary too, since another request may follow it.
pub(crate) fn response_to(bytes: &[u8], request: &Request) -> (Option<u16>, Head<Response>) {
    read_response(bytes, request.wants_no_body, request.is_routed.then_some(request))
}

fn read_response(
    bytes: &[u8],
    wants_no_body: bool,
    routed: Option<&Request>,
) -> (Option<u16>, Head<Response>) {
    with_fields(bytes, |fields| {
        let mut parsed = httparse::Response::new(&mut []);
        let length = ParserConfig::default().parse_response_with_uninit_headers(
            &mut parsed,
            bytes,
            fields,
        )?;
        let head = complete(bytes, length).map(|head_bytes| {
            let head = head_bytes as u64;
            let (is_http_1_0, status) =
                (parsed.version != Some(1), parsed.code.unwrap_or_default());
            let is_relayed = routed
                .map_or(is_http_1_0 || status == 101, |request| request.is_tunnelled_by(status));
            let closes_by_default =
                is_http_1_0 || routed.is_some_and(|request| request.is_http_1_0);
            let framing = match body(parsed.headers) {
                _ if is_relayed => return Head::Unusual,
                Body::Unusual | Body::Ambiguous => return Head::Unusual,
                Body::Chunked if is_http_1_0 => return Head::Unusual,
                _ if wants_no_body || matches!(parsed.code, Some(..200 | 204 | 304)) => {
                    Framing::sized(head)
                }
                Body::Undeclared => return Head::Unusual,
                Body::Sized(length) => Framing::sized(length.saturating_add(head)),
                Body::Chunked => Framing::chunked(head),
            };
            Head::Plain(Response {
                head_bytes,
                framing,
                closes: closes(parsed.headers, closes_by_default),
            })
        });
        Ok((parsed.code, head.unwrap_or_else(|head| head)))
    })
    .unwrap_or((None, Head::Unusual))
}

/// A plain reply's head, changed to say that the connection closes. That comes first and
/// `keep-alive` goes, since some clients read only one `Connection` field.
pub(crate) fn closing(head: &[u8]) -> Vec<u8> {
    let keeps_alive = |line: &[u8]| {
        let (name, value) = line.split_at(line.len().min("connection:".len()));
        is(name, "connection:") && is(value.trim_ascii(), "keep-alive")
    };
    let mut lines = head.trim_ascii_start().split_inclusive(|byte| *byte == b'\n');
    let start = [lines.next().unwrap_or_default(), b"Connection: close\r\n"];
    start.into_iter().chain(lines.filter(|line| !keeps_alive(line))).flatten().copied().collect()
}

/// Runs `parse` with room for as many fields as the head has.
pub(super) fn with_fields<'b, T>(
    bytes: &'b [u8],
    mut parse: impl FnMut(&mut [MaybeUninit<Header<'b>>]) -> Result<T, httparse::Error>,
) -> Result<T, httparse::Error> {
    match parse(&mut [const { MaybeUninit::uninit() }; USUAL_FIELDS]) {
        Err(httparse::Error::TooManyHeaders) => {
            let lines = bytes.iter().filter(|byte| **byte == b'\n').count();
            parse(&mut Box::new_uninit_slice(lines))
        }
        result => result,
    }
}

fn complete<T>(bytes: &[u8], parsed: Status<usize>) -> Result<usize, Head<T>> {
    match parsed {
        Status::Complete(length) if length > MAX_HEAD_BYTES => Err(Head::TooLong),
        Status::Complete(length) if has_bare_line_feed(&bytes[..length]) => Err(Head::Unusual),
        Status::Complete(length) => Ok(length),
        Status::Partial if bytes.len() > MAX_HEAD_BYTES => Err(Head::TooLong),
        Status::Partial => Err(Head::Partial),
    }
}

/// Some servers end a line there, and some do not.
pub(super) fn has_bare_line_feed(head: &[u8]) -> bool {
    memchr::memchr_iter(b'\n', head).any(|end| !head[..end].ends_with(b"\r"))
}

/// NTLM and Negotiate do, and the connection must then be shared with nobody.
pub(super) fn authenticates_connection(field: &Header<'_>) -> bool {
    let scheme = |name: &str| field.value.get(..name.len()).is_some_and(|start| is(start, name));
    (is(field.name, "authorization") || is(field.name, "proxy-authorization"))
        && (scheme("ntlm") || scheme("negotiate"))
}

/// Whether a message is its connection's last. In HTTP/1.0 that is so by default.
fn closes(fields: &[Header<'_>], by_default: bool) -> bool {
    let says = |token| fields.iter().any(|field| has_token(field, token));
    says("close") || (by_default && !says("keep-alive"))
}

/// Whether it is a `Connection` field that lists `token`.
fn has_token(field: &Header<'_>, token: &str) -> bool {
    is(field.name, "connection")
        && field.value.split(|byte| *byte == b',').any(|word| is(word.trim_ascii(), token))
}

pub(super) enum Body {
    Undeclared,
    Sized(u64),
    Chunked,
    Unusual,
    Ambiguous,
}

impl Body {
    /// The framing of a request with this body, if that is clear.
    pub(super) fn of_request(self, head_bytes: u64) -> Option<Framing> {
        match self {
            Self::Ambiguous | Self::Unusual => None,
            Self::Undeclared => Some(Framing::sized(head_bytes)),
            Self::Sized(length) => Some(Framing::sized(length.saturating_add(head_bytes))),
            Self::Chunked => Some(Framing::chunked(head_bytes)),
        }
    }
}

pub(super) fn body(fields: &[Header<'_>]) -> Body {
    let (mut length, mut coding, mut unusual) = (None, None, false);
    for field in fields {
        if is(field.name, "content-length") {
            match length.replace(field.value) {
                Some(other) if other != field.value => return Body::Ambiguous,
                repeated => unusual |= repeated.is_some(),
            }
        } else if is(field.name, "transfer-encoding") {
            unusual |= coding.replace(field.value).is_some() || !is(field.value, "chunked");
        }
    }
    match (length, coding) {
        (Some(_), Some(_)) => Body::Ambiguous,
        _ if unusual => Body::Unusual,
        (None, Some(_)) => Body::Chunked,
        (Some(digits), None) => str::from_utf8(digits)
            .ok()
            .filter(|digits| !digits.starts_with('+'))
            .and_then(|digits| digits.parse().ok())
            .map_or(Body::Unusual, Body::Sized),
        (None, None) => Body::Undeclared,
    }
}

pub(super) fn is(text: impl AsRef<[u8]>, lower: &str) -> bool {
    text.as_ref().eq_ignore_ascii_case(lower.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind<T>(head: &Head<T>) -> &'static str {
        match head {
            Head::Partial => "partial",
            Head::Plain(_) => "plain",
            Head::Unusual => "unusual",
            Head::Ambiguous => "ambiguous",
            Head::TooLong => "too long",
        }
    }

    #[test]
    fn requests_are_sorted_by_what_they_depend_on() {
        for (rest, want) in [
            ("Host: a\r\n", "partial"),
            ("Host: a\r\n\r\n", "plain"),
            ("Upgrade: h2c\r\n\r\n", "plain"),
            ("Authorization: Bearer x\r\n\r\n", "plain"),
            ("Transfer-Encoding: Chunked\r\n\r\n", "plain"),
            ("Authorization: NTLM x\r\n\r\n", "unusual"),
            ("Expect: 100-continue\r\n\r\n", "plain"),
            ("A: b\nC: d\r\n\r\n", "unusual"),
            (&format!("{}\r\n", "A: b\r\n".repeat(200)), "plain"),
            (&format!("A: {}", "b".repeat(MAX_HEAD_BYTES)), "too long"),
            ("Transfer-Encoding: gzip, chunked\r\n\r\n", "unusual"),
            ("Content-Length: +1\r\n\r\n", "unusual"),
            ("A: b\r\n folded\r\n\r\n", "unusual"),
            ("Content-Length: 1\r\nContent-Length: 2\r\n\r\n", "ambiguous"),
            ("Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", "ambiguous"),
        ] {
            let bytes = format!("POST / HTTP/1.1\r\n{rest}");
            assert_eq!(kind(&request(bytes.as_bytes())), want, "{rest:?}");
            for bytes in [format!("\r\n\r\n{bytes}"), bytes] {
                assert_eq!(has_request_come(bytes.as_bytes(), 0), want != "partial", "{rest:?}");
            }
        }
    }

    #[test]
    fn a_reply_is_plain_only_if_its_end_is_clear() {
        for (bytes, to_head, want) in [
            ("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", false, "plain"),
            ("HTTP/1.1 204 \r\n\r\n", false, "plain"),
            ("HTTP/1.1 200 OK\r\n\r\n", true, "plain"),
            ("HTTP/1.1 200 OK\r\n\r\n", false, "unusual"),
            ("HTTP/1.1 103 Early Hints\r\n\r\n", false, "plain"),
            ("HTTP/1.1 101 Switching Protocols\r\n\r\n", false, "unusual"),
            ("HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n", false, "unusual"),
        ] {
            assert_eq!(kind(&response(bytes.as_bytes(), to_head).1), want, "{bytes:?}");
        }
    }
}
