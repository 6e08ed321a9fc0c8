//! The pages in docs/, of which each benchmark writes some parts.

use std::{fs, path::Path};

use rhumb_sandbox::Result;

pub const RESULTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/results.md");

/// Replaces what stands between two marks.
pub fn rewrite(page: &Path, [open, close]: [&str; 2], part: &str) -> Result<()> {
    let text = fs::read_to_string(page)?;
    let parts =
        text.split_once(open).and_then(|(before, rest)| Some((before, rest.split_once(close)?.1)));
    let (before, after) = parts.ok_or(format!("{page:?} lacks {open} or {close}"))?;
    Ok(fs::write(page, format!("{before}{open}\n\n{part}\n{close}{after}"))?)
}
