//! Reads a file of hosts, and picks the parser for its format.
//!
//! This is the way in for `--hosts`. The other modules here each parse one format, or one part of a
//! line.

use std::{io, io::Read, path::Path};

use rhumb_destination_core::{input, input::Error};

use super::{
    host::{Found, Host, LineError, MAX_LINE_BYTES},
    json, list, table, unparsed,
    unparsed::Comments,
    zone,
};

impl Host {
    /// Reads a file in any of the formats. `-` is standard input.
    pub fn read(path: &Path) -> Result<Vec<Self>, Error> {
        let mut hosts = Self::read_with_unparsed(path)?;
        hosts.retain(|host| !host.is_unparsed);
        Ok(hosts)
    }

    /// Like [`Self::read`], and adds the addresses that the file has outside the fields that are understood.
    pub fn read_with_unparsed(path: &Path) -> Result<Vec<Self>, Error> {
        let fail = |line, cause: String| Error::in_file(path, line, cause);
        let bytes = if path == Path::new("-") { read_input() } else { input::read(path) };
        let bytes = bytes.map_err(|error| fail(None, error.to_string()))?;
        if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
            return Err(fail(None, "this is a workbook; save the sheet as CSV".into()));
        }
        // A spreadsheet's code page can differ from UTF-8 only in notes, since hosts are ASCII.
        let (text, _) = input::decode_lossy(&bytes);
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let (mut found, comments) =
            parse(&text).map_err(|(line, cause)| fail(Some(line), cause))?;
        if found.is_empty() {
            let cause = match json::recognises(&text) {
                true => "this is JSON with no field such as address or dns_name; export it as CSV",
                false => "there is no address or host name in it",
            };
            return Err(fail(None, cause.into()));
        }
        found.extend(unparsed::find(&text, comments, &found));
        let located = |(line, host): Found| {
            let remark =
                if host.is_unparsed { " (outside the fields that were understood)" } else { "" };
            Self { source: format!("{}:{line}{remark}", path.display()), ..host }
        };
        Ok(found.into_iter().map(located).collect())
    }
}

fn read_input() -> io::Result<Vec<u8>> {
    const MAX_MIB: u64 = 256;
    let (mut input, mut bytes) = (io::stdin().take((MAX_MIB << 20) + 1), Vec::new());
    input.read_to_end(&mut bytes)?;
    match input.limit() {
        0 => Err(io::Error::other(format!("it is over {MAX_MIB} MiB"))),
        _ => Ok(bytes),
    }
}

pub(crate) fn parse(text: &str) -> Result<(Vec<Found>, Comments), LineError> {
    if let Some(line) = text.lines().position(|line| line.contains('\0')) {
        return Err((line + 1, "this is not text; save the list as UTF-8 text or CSV".into()));
    }
    if json::recognises(text) {
        return Ok((json::parse(text)?, Comments::None));
    }
    if let Some(line) = text.lines().position(|line| line.len() > MAX_LINE_BYTES) {
        let cause = format!(
            "the line is over {} MiB; put each host on a line of its own",
            MAX_LINE_BYTES >> 20
        );
        return Err((line + 1, cause));
    }
    Ok(match table::parse(text) {
        Some(found) => (found?, Comments::HashInFirstCell),
        None if zone::recognises(text) => (zone::parse(text)?, Comments::Semicolon),
        None => (list::parse(text)?, Comments::Hash),
    })
}
