//! From one file's text to objects.
//!
//! Manifests and ip-masq-agent's configuration are both read here, as YAML or JSON with one or many
//! documents.

use std::path::Path;

use rhumb_policy::{FieldError, lookalike};
use serde_json::Value;

use super::{
    error::{Error, LineError},
    json::{Json, JsonText},
    locate,
    text::MAX_BYTES,
};
use crate::input::text;

/// What aliases may expand a file to, beyond one node and one byte for each of its own bytes.
const ALIASED_NODES: usize = 100_000;
const ALIASED_BYTES: usize = 16 << 20;

/// Where an object is in its file. Lines are looked up only when something is wrong.
#[derive(Clone, Debug)]
pub(crate) struct Position {
    /// Counts the documents that are not empty.
    pub(crate) document: usize,
    /// Empty, or ends in a dot: `items[3].`
    pub(crate) path: String,
}

impl Position {
    pub(crate) fn line_of(&self, text: &str, field: &str) -> Option<usize> {
        locate::line(text, self.document, &format!("{}{field}", self.path))
    }

    pub(crate) fn error(&self, text: &str, FieldError { path, cause }: FieldError) -> LineError {
        let line = self.line_of(text, &path);
        let cause = if matches!(&*path, "" | ".") { cause } else { format!("{path}: {cause}") };
        with_hint(text, LineError { line, cause })
    }
}

pub(crate) fn parse(text: &str) -> Result<JsonText, LineError> {
    documents(text).map_err(|error| with_hint(text, error))
}

/// Each document, and where it is.
pub(crate) fn positioned(text: &JsonText) -> impl Iterator<Item = (Position, Json<'_>)> {
    text.documents()
        .enumerate()
        .map(|(document, json)| (Position { document, path: String::new() }, json))
}

fn documents(text: &str) -> Result<JsonText, LineError> {
    // JSON is also YAML, but its own parser is far faster and reads objects that follow one another.
    let mut json_error = None;
    if text.trim_start().starts_with(['{', '[']) {
        match JsonText::parse(text) {
            Ok(values) => return Ok(values),
            Err(error) => {
                json_error = Some(LineError { line: Some(error.line()), cause: error.to_string() })
            }
        }
    }
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        // Only aliases can make more than the file holds. Nesting keeps its default limit.
        budget: serde_saphyr::budget! {
            max_documents: MAX_BYTES,
            max_events: MAX_BYTES,
            max_nodes: text.len() + ALIASED_NODES,
            max_total_scalar_bytes: text.len() + ALIASED_BYTES,
        },
    };
    match serde_saphyr::from_str_multiple_with_options::<JsonText, Vec<JsonText>>(text, options) {
        Ok(values) => {
            Ok(values.into_iter().filter(|text| !text.documents().all(Json::is_null)).collect())
        }
        Err(error) => {
            let line = error.location().and_then(|at| usize::try_from(at.line()).ok());
            let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            // The parser that got further is the one that the file was written for.
            Err(json_error.filter(|json| json.line >= line).unwrap_or(LineError { line, cause }))
        }
    }
}

/// Names a pasted character at the error, where a parser would only say that it is confused.
fn with_hint(text: &str, error: LineError) -> LineError {
    let Some(line) = error.line.filter(|_| !error.cause.contains("(U+")) else { return error };
    // A list that lost its marks is blamed on its key, or on the line after.
    let near = [line, line + 1, line.saturating_sub(1)].into_iter().find_map(|number| {
        let code = text.lines().nth(number.checked_sub(1)?)?.split('#').next()?;
        Some((number, code.chars().find_map(lookalike)?))
    });
    match near {
        Some((number, character)) => LineError {
            line: Some(number),
            cause: format!("the line has {character} ({})", error.cause),
        },
        None => error,
    }
}

/// Gives `visit` each YAML or JSON document of a file that is no manifest. It returns an error in
/// one of the document's fields, which is given its line, or an error that has one already.
pub(crate) fn each_document(
    file: &Path,
    bytes: &[u8],
    mut visit: impl FnMut(&Value) -> Result<Option<Error>, FieldError>,
) -> Result<(), Error> {
    let in_file = |error: LineError| Error::in_file(file, error.line, error.cause);
    let text = text::decode(bytes).map_err(in_file)?;
    for (position, json) in positioned(&parse(&text).map_err(in_file)?) {
        let value = json.to_value().map_err(|cause| FieldError { path: String::new(), cause });
        value
            .and_then(|value| visit(&value))
            .map_err(|error| in_file(position.error(&text, error)))?
            .map_or(Ok(()), Err)?;
    }
    Ok(())
}
