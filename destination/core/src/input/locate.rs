//! Finds the line of a field, given its path.
//!
//! Validation knows only a field's path. [`super::document`] uses this to point the user at a line.

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

/// The line of the field at `path` (`items[2].spec.ports[0]`) in the document with this index,
/// or else of its nearest ancestor.
pub(crate) fn line(text: &str, document: usize, path: &str) -> Option<usize> {
    if let Some((skipped, json)) = json_document(text, document) {
        return Some(skipped + yaml_line(json, 0, path)?);
    }
    yaml_line(text, document, path)
}

/// One of several JSON documents, and the count of lines before it.
fn json_document(text: &str, document: usize) -> Option<(usize, &str)> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>();
    let mut ends = vec![0];
    while let Some(value) = stream.next() {
        value.ok()?;
        ends.push(stream.byte_offset());
    }
    let (start, end) = (*ends.get(document)?, *ends.get(document + 1)?);
    Some((text[..start].matches('\n').count(), &text[start..end]))
}

/// A map or list that is open at the parser's position.
struct Frame {
    path: String,
    /// The number of children so far. In a map, keys and values both count.
    children: usize,
    /// The latest key, in a map.
    key: Option<String>,
}

fn yaml_line(text: &str, document: usize, wanted: &str) -> Option<usize> {
    let mut open: Vec<Frame> = Vec::new();
    let (mut documents, mut best) = (0, None);
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let scalar = match &event {
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                open.pop();
                continue;
            }
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. }
                if open.is_empty() && matches!(&**value, "" | "~" | "null") =>
            {
                continue;
            }
            Event::Scalar { value, .. } => &**value,
            Event::MappingStart { .. } | Event::SequenceStart { .. } | Event::Alias { .. } => "",
            _ => continue,
        };
        // A map's entry is at the line of its key, which its value may be below.
        let (path, names_it) = match open.last_mut() {
            None => {
                documents += 1;
                (String::new(), true)
            }
            Some(Frame { path, children, key }) => {
                *children += 1;
                match key {
                    None => (format!("{path}[{}]", *children - 1), true),
                    Some(key) => {
                        if *children % 2 == 1 {
                            scalar.clone_into(key);
                        }
                        let dot = if path.is_empty() { "" } else { "." };
                        (format!("{path}{dot}{key}"), *children % 2 == 1)
                    }
                }
            }
        };
        if documents > document + 1 {
            break;
        }
        let on_the_way = wanted
            .strip_prefix(&path)
            .is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with(['.', '[']));
        if documents == document + 1 && names_it && on_the_way {
            best = Some(span.start.line());
        }
        match event {
            Event::MappingStart { .. } => {
                open.push(Frame { path, children: 0, key: Some(String::new()) })
            }
            Event::SequenceStart { .. } => open.push(Frame { path, children: 0, key: None }),
            _ => {}
        }
    }
    best
}
