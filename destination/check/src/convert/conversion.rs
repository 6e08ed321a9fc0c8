//! The result of `rhumb convert`, which its parts add to.

use std::collections::BTreeSet;

use rhumb_destination_core::Name;
use serde_json::{Value, json};

use crate::linkerd_usage::ORIGIN_ANNOTATION;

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

/// The metadata of an object that is made from the `origin` of this `kind`, in the same namespace.
pub(super) fn metadata(kind: &str, origin: &Name, name: &str) -> Value {
    json!({"name": name, "namespace": origin.namespace(), "annotations": {ORIGIN_ANNOTATION: format!("{kind}/{}", origin.local())}})
}
