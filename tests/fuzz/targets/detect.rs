//! Protocol detection: what is taken for HTTP is HTTP, and more bytes never change that.

#![no_main]

#[allow(dead_code, reason = "only the parsing is used")]
#[path = "../../proxy/src/detect.rs"]
mod detect;

use detect::{Carriage, is_http2_settings};

libfuzzer_sys::fuzz_target!(|first: &[u8]| {
    let carriage = Carriage::of(first);
    match carriage {
        Carriage::Http1 => assert!(first.windows(8).any(|word| word == b" HTTP/1.")),
        Carriage::Http2 => assert!(first.starts_with(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")),
        Carriage::Tcp => {}
    }
    for length in 0..first.len().min(64) {
        let early = Carriage::of(&first[..length]);
        assert!(early == Carriage::Tcp || early == carriage);
    }
    assert!(!is_http2_settings(first) || carriage == Carriage::Tcp);
});
