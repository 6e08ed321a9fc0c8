//! Protocol detection: what is taken for HTTP is HTTP, and more bytes never change that.

#![no_main]

use rhumb_dataplane::testing::{DetectedProtocol, is_http2_settings};

libfuzzer_sys::fuzz_target!(|first: &[u8]| {
    let protocol = DetectedProtocol::of(first);
    match protocol {
        DetectedProtocol::Http1 => assert!(first.windows(8).any(|word| word == b" HTTP/1.")),
        DetectedProtocol::Http2 => assert!(first.starts_with(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")),
        DetectedProtocol::Tcp => {}
    }
    for length in 0..first.len().min(64) {
        let early = DetectedProtocol::of(&first[..length]);
        assert!(early == DetectedProtocol::Tcp || early == protocol);
    }
    assert!(!is_http2_settings(first) || protocol == DetectedProtocol::Tcp);
});
