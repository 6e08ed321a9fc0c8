//! Conversions for the fields that several of the protocol's messages have: selectors and lists.
//!
//! [`super::convert`] and [`super::authorization`] share them.

use std::{fmt::Display, str::FromStr};

use rhumb_policy::{Operator, Requirement, Selector};

use super::wire;

pub(crate) fn encode_selector(selector: &Selector) -> wire::Selector {
    let requirement = |r: &Requirement| wire::Requirement {
        key: r.key.clone(),
        operator: r.operator.as_str().into(),
        values: r.values.clone(),
    };
    wire::Selector {
        match_labels: selector.match_labels.clone(),
        match_expressions: selector.match_expressions.iter().map(requirement).collect(),
    }
}

pub(crate) fn decode_selector(selector: wire::Selector) -> Result<Selector, String> {
    let match_expressions = each(&selector.match_expressions, |r| {
        let operator: Operator =
            serde_json::from_value(r.operator.as_str().into()).map_err(|e| e.to_string())?;
        Ok(Requirement { key: r.key.clone(), operator, values: r.values.clone() })
    })?;
    Ok(Selector { match_labels: selector.match_labels, match_expressions })
}

pub(crate) fn texts<T: Display>(items: &[T]) -> Vec<String> {
    items.iter().map(T::to_string).collect()
}

pub(crate) fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error| format!("{text:?}: {error}"))
}

pub(crate) fn parsed<T: FromStr<Err: Display>>(texts: &[String]) -> Result<Vec<T>, String> {
    each(texts, |text| parse(text))
}

/// Unlike `collect` over results, this leaves no spare capacity, which a large snapshot would feel.
pub(crate) fn each<A, B>(
    items: &[A],
    mut convert: impl FnMut(&A) -> Result<B, String>,
) -> Result<Vec<B>, String> {
    let mut converted = Vec::with_capacity(items.len());
    items.iter().try_for_each(|item| convert(item).map(|item| converted.push(item)))?;
    Ok(converted)
}
