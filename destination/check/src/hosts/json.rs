//! An inventory's JSON export, such as NetBox's.
//!
//! Each object is read as a row whose headings are its keys, so [`super::columns`] finds its hosts.

use serde_json::Value;

use super::{
    columns::Columns,
    host::{Found, Host, LineError},
    item::Item,
};

/// Whether the text is meant as JSON. A list of hosts may start with an IPv6 address in brackets.
pub(crate) fn recognises(text: &str) -> bool {
    let text = text.trim_start();
    let first_item = text.strip_prefix('[').map(str::trim_start);
    text.starts_with('{') || first_item.is_some_and(|item| item.starts_with(['{', '"', '[', ']']))
}

pub(crate) fn parse(text: &str) -> Result<Vec<Found>, LineError> {
    let mut hosts = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter() {
        let value = value
            .map_err(|error| (error.line(), format!("this is JSON, and is not valid: {error}")))?;
        collect(&value, &mut hosts).map_err(|cause| (1, format!("in this JSON, {cause}")))?;
    }
    // The parser keeps no positions. The hosts are in the order of the text, so each is looked for after the last.
    let (mut rest, mut line) = (text, 1);
    let locate = |host: Host| {
        let word = host.range.map_or_else(|| host.to_string(), |range| range.addr().to_string());
        let (before, after) = rest.split_at(rest.find(&word).unwrap_or_default());
        line += before.matches('\n').count();
        rest = after;
        (line, host)
    };
    Ok(hosts.into_iter().map(locate).collect())
}

fn collect(value: &Value, hosts: &mut Vec<Host>) -> Result<(), String> {
    match value {
        Value::String(text) => hosts.extend(Host::of(None, Item::parse(text)?)),
        Value::Array(items) => items.iter().try_for_each(|item| collect(item, hosts))?,
        Value::Object(fields) => {
            let (headings, cells): (Vec<_>, Vec<_>) =
                fields.iter().map(|(key, value)| (key.clone(), cell(value))).unzip();
            match Columns::of(&headings) {
                Some(columns) => hosts.extend(columns.hosts(&cells)?),
                // It is an envelope, such as an API's page of results.
                None => fields
                    .values()
                    .filter(|value| value.is_array() || value.is_object())
                    .try_for_each(|value| collect(value, hosts))?,
            }
        }
        _ => {}
    }
    Ok(())
}

fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(" "),
        // NetBox nests a device's address in an object of its own.
        Value::Object(fields) => fields.get("address").map(cell).unwrap_or_default(),
        Value::Null | Value::Bool(_) => String::new(),
    }
}
