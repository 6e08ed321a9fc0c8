//! The result of `rhumb convert`, which its parts add to.

use std::collections::BTreeSet;

use rhumb_destination_core::Name;
use serde_json::{Value, json};

/// The annotation that says which resource an object was made from.
pub(super) const ORIGIN_ANNOTATION: &str = "rhumb.dev/converted-from";

/// Objects to apply, and what they do not cover.
#[derive(Debug, Default)]
pub struct Conversion {
    /// In the order in which to apply them.
    pub objects: Vec<Value>,
    /// Each names a resource, and says what of it is lost. They may quote any text.
    pub notes: BTreeSet<String>,
}

impl Conversion {
    pub(super) fn note(&mut self, kind: &str, name: &Name, what: &str) {
        self.notes.insert(format!("{kind} {name}: {what}"));
    }
}

/// The kind and name of the resource that an object was made from, if it was.
pub(crate) fn origin_of(object: &Value) -> Option<(String, Name)> {
    let metadata = &object["metadata"];
    let (kind, name) = metadata["annotations"][ORIGIN_ANNOTATION].as_str()?.split_once('/')?;
    Some((kind.into(), Name::new(metadata["namespace"].as_str().unwrap_or("default"), name)))
}

/// The metadata of an object that is made from the `origin` of this `kind`, in the same namespace.
pub(super) fn metadata(kind: &str, origin: &Name, name: &str) -> Value {
    json!({"name": name, "namespace": origin.namespace(), "annotations": {ORIGIN_ANNOTATION: format!("{kind}/{}", origin.local())}})
}
