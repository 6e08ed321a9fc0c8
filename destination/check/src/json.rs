//! Reads fields of Kubernetes objects that are kept as plain JSON.
//!
//! The check looks at many kinds, and at dumps from any release. A field that is missing reads as
//! empty, and is then not checked.

use serde_json::Value;

/// The text at a JSON pointer, or nothing. An inventory is lenient: what is not there is not checked.
pub(crate) fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// The items of the list at a JSON pointer.
pub(crate) fn each<'a>(
    value: &'a Value,
    pointer: &str,
) -> impl Iterator<Item = &'a Value> + use<'a> {
    value.pointer(pointer).and_then(Value::as_array).into_iter().flatten()
}

/// A release of Kubernetes or Linux, without its patch level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Release {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

/// The first Kubernetes in which ServiceCIDR and IPAddress objects are on by default.
pub(crate) const FIRST_WITH_SERVICE_CIDRS: Release = Release { major: 1, minor: 33 };

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The release of a version such as `v1.29.4-eks` or `5.15.0-1064-azure`.
pub(crate) fn release(version: &str) -> Option<Release> {
    let mut numbers = version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
    let major = numbers.next()?.parse().ok()?;
    let minor = numbers.next()?.parse().ok()?;
    Some(Release { major, minor })
}

/// The words of a container's command line. Some are wrapped in `sh -c`.
pub(crate) fn words(container: &Value) -> impl Iterator<Item = &str> {
    let all = each(container, "/command").chain(each(container, "/args"));
    all.filter_map(Value::as_str).flat_map(str::split_whitespace)
}

/// The kube-proxy container of a pod's spec.
pub(crate) fn kube_proxy(spec: &Value) -> Option<&Value> {
    each(spec, "/containers").find(|container| text(container, "/name") == "kube-proxy")
}

/// Whether rhumb's chart made the object.
pub(crate) fn is_ours(object: &Value) -> bool {
    object["metadata"]["labels"]["app.kubernetes.io/name"] == "rhumb"
}
