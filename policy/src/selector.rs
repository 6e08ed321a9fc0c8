//! Kubernetes label selectors.
//!
//! Both kinds of policy choose their pods with one.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{cidr::lookalike, error::FieldError};

/// The labels of a pod or namespace.
pub type Labels = BTreeMap<SmolStr, SmolStr>;

/// A label selector. An empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Selector {
    /// Labels that must all be present, with these values.
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that must all hold.
    pub match_expressions: Vec<Requirement>,
}

/// One requirement on one label.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a map with key, operator and values")]
pub struct Requirement {
    /// The label's key.
    pub key: String,
    /// How the label relates to the values.
    pub operator: Operator,
    /// Required for In and NotIn, forbidden for Exists and DoesNotExist.
    #[serde(default)]
    pub values: Vec<String>,
}

/// How a label relates to a requirement's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "Kubernetes defines them")]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    /// Checks what the types cannot. `path` is the selector's own field.
    pub fn validate(&self, path: &str) -> Result<(), FieldError> {
        let labels = self.match_labels.iter().filter_map(|(key, value)| {
            Some(("matchLabels".into(), key_error(key).or_else(|| value_error(value))?))
        });
        let requirements = (self.match_expressions.iter().enumerate())
            .filter_map(|(i, r)| Some((format!("matchExpressions[{i}]"), r.error()?)));
        labels.chain(requirements).next().map_or(Ok(()), |(field, cause): (String, _)| {
            Err(FieldError { path: format!("{path}.{field}"), cause })
        })
    }

    /// Whether the selector matches whatever the labels are.
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    /// Whether an object matches, given a way to read its labels.
    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.match_labels.iter().all(|(key, value)| label(key) == Some(value))
            && self.match_expressions.iter().all(|requirement| {
                let value = label(&requirement.key);
                let listed = value.is_some_and(|v| requirement.values.iter().any(|w| w == v));
                match requirement.operator {
                    Operator::In => listed,
                    Operator::NotIn => !listed,
                    Operator::Exists => value.is_some(),
                    Operator::DoesNotExist => value.is_none(),
                }
            })
    }
}

impl Requirement {
    fn error(&self) -> Option<String> {
        match (self.operator, self.values.is_empty()) {
            (Operator::In | Operator::NotIn, true) => {
                Some("In and NotIn need at least one value".into())
            }
            (Operator::Exists | Operator::DoesNotExist, false) => {
                Some("Exists and DoesNotExist take no values".into())
            }
            _ => key_error(&self.key).or_else(|| self.values.iter().find_map(|v| value_error(v))),
        }
    }
}

/// No object can have a label that Kubernetes refuses, so such a selector is a mistake.
fn key_error(key: &str) -> Option<String> {
    let is_prefix = |prefix: &str| {
        prefix.len() <= 253
            && !prefix.contains(|c: char| c.is_ascii_uppercase() || c == '_')
            && prefix.split('.').all(is_word)
    };
    let (prefix, name) = key.split_once('/').map_or((None, key), |(p, name)| (Some(p), name));
    let is_valid = prefix.is_none_or(is_prefix) && name.len() <= 63 && is_word(name);
    (!is_valid).then(|| blame(key, "key such as team or corp.example/team"))
}

fn value_error(value: &str) -> Option<String> {
    let is_valid = value.is_empty() || (value.len() <= 63 && is_word(value));
    (!is_valid).then(|| blame(value, "value: up to 63 letters and digits, with - _ . between them"))
}

fn is_word(text: &str) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_end)
        && text.ends_with(is_end)
        && text.chars().all(|c| is_end(c) || "-_.".contains(c))
}

fn blame(text: &str, expected: &str) -> String {
    match text.chars().find_map(lookalike) {
        Some(character) => format!("{text:?} contains {character}"),
        None => format!("{text:?} is not a label's {expected}"),
    }
}

impl Operator {
    /// The operator as Kubernetes spells it. The destination protocol sends this spelling.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::In => "In",
            Self::NotIn => "NotIn",
            Self::Exists => "Exists",
            Self::DoesNotExist => "DoesNotExist",
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_label_that_no_object_can_have_is_refused() {
        let faults = |key: &str, value: &str| {
            let requirement = json!({"key": key, "operator": "In", "values": [value]});
            [json!({"matchLabels": {key: value}}), json!({"matchExpressions": [requirement]})]
                .map(|json| serde_json::from_value::<Selector>(json).unwrap().validate("s").err())
        };
        for (key, value, cause) in [
            ("team", "\u{201c}shop\u{201d}", "a curly quote (U+201C)"),
            ("my\u{2013}team", "shop", "an en dash"),
            ("team", "a, b", "not a label's value"),
            ("a/b/c", "shop", "not a label's key"),
        ] {
            assert!(faults(key, value).into_iter().all(|f| f.unwrap().cause.contains(cause)));
        }
        for (key, value) in [("app.kubernetes.io/part-of", "Shop_1.2"), ("team", "")] {
            assert!(faults(key, value).iter().all(Option::is_none), "{key}");
        }
    }

    #[test]
    fn operators_treat_a_missing_label_as_kubernetes_does() {
        for (operator, present, other, missing) in [
            ("In", true, false, false),
            ("NotIn", false, true, true),
            ("Exists", true, true, false),
            ("DoesNotExist", false, false, true),
        ] {
            let selector: Selector = serde_json::from_value(json!({
                "matchExpressions": [{"key": "app", "operator": operator, "values": ["web"]}]
            }))
            .unwrap();
            let got = [Some("web"), Some("db"), None].map(|value| selector.matches(|_| value));
            assert_eq!(got, [present, other, missing], "{operator}");
        }
    }
}
