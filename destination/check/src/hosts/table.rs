//! Spreadsheet exports, whose headings say which columns matter.
//!
//! It finds the delimiter and the heading row. [`super::columns`] says what the headings mean.

use std::collections::BTreeMap;

use super::{
    columns::{Columns, key},
    host::{Found, LineError},
    item::Item,
    list::words,
};

/// How many rows may stand above the headings.
const TITLE_ROWS: usize = 20;

/// None if the text has no row of headings.
pub(crate) fn parse(text: &str) -> Option<Result<Vec<Found>, LineError>> {
    let headed = [b',', b';', b'\t', b'|'].into_iter().filter_map(|delimiter| {
        let is_data = |cell: &String| Item::parse(cell).is_ok_and(|item| item.is_plain());
        let above = rows(text, delimiter).take(TITLE_ROWS);
        let mut above = above.take_while(|(_, cells)| !cells.iter().any(is_data));
        above.find_map(|(line, cells)| Some((cells.len(), delimiter, line, Columns::of(&cells)?)))
    });
    let (width, delimiter, headings, columns) = headed.max_by_key(|(width, ..)| *width)?;
    if width == 1 {
        let below: Vec<_> =
            (1..).zip(text.lines()).map(|(n, row)| if n > headings { row } else { "" }).collect();
        return Some(super::list::parse(&below.join("\n")));
    }
    if let Some(line) = unclosed_quote(text, delimiter) {
        return Some(Err((line, "a cell's opening \" is never closed".into())));
    }
    // Infoblox gives each type of record its own headings, and starts each row with its type.
    let mut by_type = BTreeMap::new();
    let (mut found, mut latest) = (Vec::new(), columns);
    let is_typed =
        |(line, cells): &(usize, Vec<String>)| *line > headings || record_type(cells).is_some();
    for (line, cells) in rows(text, delimiter).filter(is_typed) {
        if let Some(kind) = record_type(&cells) {
            by_type.insert(kind, Columns::of(&cells));
            continue;
        }
        let columns = match by_type.get(&key(&cells[0])) {
            Some(Some(columns)) => columns,
            Some(None) => continue,
            // Exports that were joined each have their headings.
            None if let Some(next) = later_headings(&cells, &latest) => {
                latest = next;
                continue;
            }
            None => &latest,
        };
        match columns.hosts(&cells) {
            Ok(hosts) => found.extend(hosts.into_iter().map(|host| (line, host))),
            Err(cause) => return Some(Err((line, cause))),
        }
    }
    Some(Ok(found))
}

/// The type of record that a row such as `header-hostrecord,fqdn*` gives the headings for.
fn record_type(cells: &[String]) -> Option<String> {
    cells.first()?.to_lowercase().strip_prefix("header-").map(key)
}

/// The columns of a row that is one of headings, though it comes after data under `latest`.
fn later_headings(cells: &[String], latest: &Columns) -> Option<Columns> {
    let mut words = cells.iter().flat_map(|cell| words(cell));
    let has_data = words.any(|word| Item::parse(word).is_ok_and(|item| item.is_plain()));
    Columns::of(cells).filter(|columns| !has_data && columns.can_follow(latest, cells))
}

/// The rows that have something in them, each with its line.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = (usize, Vec<String>)> {
    let reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(text.as_bytes());
    reader.into_records().flatten().filter_map(move |record| {
        // A record's position is that of the empty lines before it.
        let start = record.position()?;
        let skipped =
            text.get(start.byte() as usize..)?.bytes().take_while(|b| *b == b'\n').count();
        let cell = |cell: &str| cell.trim().trim_matches(['"', '\'', '\u{fffd}']).trim().to_owned();
        let cells: Vec<_> = record.iter().map(cell).collect();
        let is_note = cells.first().is_some_and(|first| first.starts_with('#'))
            && Columns::of(&cells).is_none();
        (!is_note && cells.iter().any(|cell| !key(cell).is_empty()))
            .then_some((start.line() as usize + skipped, cells))
    })
}

/// The line of a quote that would make one cell of the rows after it.
fn unclosed_quote(text: &str, delimiter: u8) -> Option<usize> {
    let (mut line, mut opened, mut starts_cell) = (1, None, true);
    let mut bytes = text.bytes().peekable();
    while let Some(byte) = bytes.next() {
        match (byte, opened) {
            (b'\n', _) => line += 1,
            (b'"', None) if starts_cell => opened = Some(line),
            (b'"', Some(_)) if bytes.next_if_eq(&b'"').is_some() => {}
            (b'"', Some(start)) => {
                // A quote with more after it opens a later row's cell.
                let next = bytes.clone().find(|&next| next != b' ');
                if start < line && next.is_some_and(|next| next != delimiter && next != b'\n') {
                    return opened;
                }
                opened = None;
            }
            _ => {}
        }
        starts_cell = byte == delimiter || byte == b'\n';
    }
    opened
}
