//! An inventory's JSON export, such as NetBox's.
//!
//! Each object is read as a row whose headings are its keys, so [`super::columns`] finds its hosts.

use rhumb_destination_core::input::{Json, JsonText};

use super::{
    columns::Columns,
    host::{Found, Host, LineError, MAX_LINE_BYTES},
    item::Item,
};

/// A host is looked for this far after the last, and only so many times any further.
const NEAR_BYTES: usize = 16 << 10;
const MAX_FAR_SEARCHES: usize = 256;

/// Whether the text is meant as JSON. A list of hosts may start with an IPv6 address in brackets.
pub(crate) fn recognises(text: &str) -> bool {
    let text = text.trim_start();
    let first_item = text.strip_prefix('[').map(str::trim_start);
    text.starts_with('{') || first_item.is_some_and(|item| item.starts_with(['{', '"', '[', ']']))
}

pub(crate) fn parse(text: &str) -> Result<Vec<Found>, LineError> {
    let mut hosts = Vec::new();
    let documents = JsonText::parse(text)
        .map_err(|error| (error.line(), format!("this is JSON, and is not valid: {error}")))?;
    for json in documents.documents() {
        collect(json, &mut hosts).map_err(|cause| (1, format!("in this JSON, {cause}")))?;
    }
    // The parser keeps no positions. The hosts are in the order of the text, so each is looked for after the last.
    let (mut rest, mut line, mut far_searches) = (text, 1, 0..MAX_FAR_SEARCHES);
    let locate = |host: Host| {
        let word = host.range.map_or_else(|| host.to_string(), |range| range.addr().to_string());
        // One that the file spells otherwise is not found, and must not cost a search of all the rest.
        let near = &rest[..rest.floor_char_boundary(NEAR_BYTES)];
        let found = near.find(&word).or_else(|| far_searches.next().and_then(|_| rest.find(&word)));
        let (before, after) = rest.split_at(found.unwrap_or_default());
        line += before.matches('\n').count();
        rest = after;
        (line, host)
    };
    Ok(hosts.into_iter().map(locate).collect())
}

fn collect(json: Json<'_>, hosts: &mut Vec<Host>) -> Result<(), String> {
    if let Some(mut items) = json.items() {
        return items.try_for_each(|item| collect(item, hosts));
    }
    let Some(fields) = json.fields() else {
        let item = json.string().map(|text| Item::parse(within_limit(&text)?)).transpose()?;
        hosts.extend(item.into_iter().flat_map(|item| Host::of(None, item)));
        return Ok(());
    };
    let (headings, values): (Vec<_>, Vec<_>) = fields.unzip();
    match Columns::of(&headings) {
        Some(columns) => {
            let cells: Vec<_> = values.into_iter().map(cell).collect();
            cells.iter().try_for_each(|cell| within_limit(cell).map(drop))?;
            hosts.extend(columns.hosts(&cells)?);
        }
        // It is an envelope, such as an API's page of results.
        None => values
            .into_iter()
            .filter(|value| value.items().is_some() || value.fields().is_some())
            .try_for_each(|value| collect(value, hosts))?,
    }
    Ok(())
}

fn cell(json: Json<'_>) -> String {
    if let Some(items) = json.items() {
        return items.map(cell).reduce(|all, next| all + " " + &next).unwrap_or_default();
    }
    // NetBox nests a device's address in an object of its own.
    match json.named(["address"]) {
        [Some(address)] => cell(address),
        [None] => json.string().or(json.number().map(String::from)).unwrap_or_default(),
    }
}

fn within_limit(value: &str) -> Result<&str, String> {
    match value.len() <= MAX_LINE_BYTES {
        true => Ok(value),
        false => Err(format!("a value is over {} MiB", MAX_LINE_BYTES >> 20)),
    }
}
