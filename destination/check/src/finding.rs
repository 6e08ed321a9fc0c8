//! One line of `rhumb check`: what was found, how much it matters, and what to do.
//!
//! Every part of the check returns these, and [`crate::report`] collects them.

use serde::Serialize;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Nothing to do.
    Ok,
    /// It may break, or could not be checked.
    Warn,
    /// It is broken.
    Fail,
}

/// One thing that was found. Its texts may hold anything that a user or the cluster wrote.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// How much it matters.
    pub level: Level,
    /// A stable name for its kind, such as `collision`.
    pub check: &'static str,
    /// What was found.
    pub message: String,
    /// The objects or hosts that it is about.
    pub items: Vec<String>,
    /// What to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Finding {
    /// A finding with no items and no fix.
    pub fn new(level: Level, check: &'static str, message: impl Into<String>) -> Self {
        Self { level, check, message: message.into(), items: Vec::new(), fix: None }
    }

    /// Adds the objects or hosts that the finding is about.
    pub fn about(self, items: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { items: items.into_iter().map(|item| item.to_string()).collect(), ..self }
    }

    /// Adds what the user should do about the finding.
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    /// The finding, unless it is about nothing.
    pub(crate) fn if_any(self) -> Option<Self> {
        (!self.items.is_empty()).then_some(self)
    }
}
