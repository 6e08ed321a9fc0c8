//! HTTP/1 heads and chunks: a message ends in one place however it arrives, and where a plain
//! reading of RFC 9112 says.

#![no_main]

use rhumb_dataplane::testing::{self as head, Framing, Head};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let request = head::request(bytes);
    let early = head::request(&bytes[..bytes.len() / 2]);
    assert!(matches!(early, Head::Partial | Head::Unusual) || early == request);
    if let Head::Plain(request) = request {
        check(request.framing, bytes, true);
        assert_eq!(head::routed_framing(bytes), Some(request.framing));
        assert!(head::has_request_come(bytes, 0));
    }
    if let Some(framing) = head::routed_framing(bytes) {
        assert!(matches!(request, Head::Plain(_) | Head::Unusual));
        end_of(framing, bytes);
    }
    assert!(request != Head::Partial || !head::has_request_come(bytes, 0));
    for wants_no_body in [false, true] {
        if let (Some(status), Head::Plain(reply)) = head::response(bytes, wants_no_body) {
            assert!(bytes[..reply.head_bytes].ends_with(b"\r\n\r\n"));
            check(reply.framing, bytes, !(wants_no_body || matches!(status, ..200 | 204 | 304)));
        }
    }
    if let Some(end) = end_of(Framing::chunked(0), bytes) {
        assert_eq!(after_chunks(bytes), Some(&bytes[end..]));
    }
});

fn check(framing: Framing, bytes: &[u8], has_body: bool) {
    if let Some(end) = end_of(framing, bytes) {
        assert_eq!(after_message(bytes, has_body), Some(&bytes[end..]));
    }
}

/// Where the agent ends the message, if it finds an end.
fn end_of(framing: Framing, bytes: &[u8]) -> Option<usize> {
    let [whole, parts @ ..] = [usize::MAX, 1, 3, 7].map(|size| {
        let mut framing = framing;
        (bytes.chunks(size).map(|part| framing.take(part)).sum(), framing)
    });
    assert_eq!(parts, [whole; 3]);
    whole.1.is_done().then_some(whole.0)
}

/// Takes a line, which no reader could end elsewhere.
fn line<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (line, rest) = bytes.split_at(bytes.iter().position(|byte| b"\r\n".contains(byte))?);
    *bytes = rest.strip_prefix(b"\r\n")?;
    Some(line)
}

fn number(digits: &[u8], radix: u32) -> Option<usize> {
    let digits = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?;
    usize::from_str_radix(digits, radix).ok()
}

fn after_message(mut bytes: &[u8], has_body: bool) -> Option<&[u8]> {
    while line(&mut bytes)?.is_empty() {}
    let mut lengths = Vec::new();
    while let field @ [_, ..] = line(&mut bytes)? {
        let field = field.to_ascii_lowercase();
        let (name, value) = field.split_at(field.iter().position(|byte| *byte == b':')?);
        match (name.trim_ascii(), value[1..].trim_ascii()) {
            (b"content-length", digits) => lengths.push(Some(number(digits, 10)?)),
            (b"transfer-encoding", coding) => lengths.push((coding == b"chunked").then_some(None)?),
            _ => {}
        }
    }
    match lengths[..] {
        _ if !has_body => Some(bytes),
        [] => Some(bytes),
        [Some(length)] => bytes.get(length..),
        [None] => after_chunks(bytes),
        _ => None,
    }
}

fn after_chunks(mut bytes: &[u8]) -> Option<&[u8]> {
    while let size @ 1.. = number(line(&mut bytes)?.split(|byte| *byte == b';').next()?, 16)? {
        bytes = bytes.get(size..)?.strip_prefix(b"\r\n")?;
    }
    while !line(&mut bytes)?.is_empty() {}
    Some(bytes)
}
