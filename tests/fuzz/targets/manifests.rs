//! Manifests and masquerade files: any bytes load, or get an error that is safe to print.

#![no_main]

use std::{fs, sync::LazyLock};

use rhumb_destination::{Settings, manifests, masquerade::Masquerade};
use tempfile::NamedTempFile;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| {
    NamedTempFile::new_in(env!("CARGO_MANIFEST_DIR").to_owned() + "/target").unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fs::write(FILE.path(), bytes).unwrap();
    let service_cidrs = vec!["10.0.0.0/16".parse().unwrap()];
    let loaded = manifests::load(FILE.path(), &Settings { service_cidrs, ..Settings::default() });
    let faults = [loaded.err().map(|error| error.to_string()), Masquerade::read(FILE.path()).fault];
    for fault in faults.into_iter().flatten() {
        assert!(!fault.contains(char::is_control), "{fault:?}");
    }
});
