//! docs/performance.md, of which each benchmark writes one part.

use std::fs;

use rhumb_sandbox::Result;

pub const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.md");

/// Replaces what stands between two marks.
pub fn rewrite([open, close]: [&str; 2], part: &str) -> Result<()> {
    let text = fs::read_to_string(PAGE)?;
    let parts =
        text.split_once(open).and_then(|(before, rest)| Some((before, rest.split_once(close)?.1)));
    let (before, after) = parts.ok_or(format!("{PAGE:?} lacks {open} or {close}"))?;
    Ok(fs::write(PAGE, format!("{before}{open}\n\n{part}\n{close}{after}"))?)
}
