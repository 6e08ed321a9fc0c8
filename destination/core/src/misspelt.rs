//! Finds the labels and annotations that were meant for rhumb and do nothing, and says what was likely meant.

use std::collections::BTreeMap;

use rhumb_policy::{Labels, route::CallAnnotations};
use serde_json::Value;

use crate::{annotations::MESH_LABEL, suggestion::closest};

/// One is enough to act on, and an object can have thousands of keys.
const MAX_PER_OBJECT: usize = 3;
const MAX_SHOWN_CHARACTERS: usize = 100;

/// The kinds of object that have keys of rhumb's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Holder {
    Namespace,
    Pod,
    Service,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Label,
    Annotation,
}

use Form::{Annotation, Label};
use Holder::{Namespace, Pod, Service};

/// Each key under `rhumb.dev/` that an operator writes, and where it counts.
const KEYS: [(&str, &[Form], &[Holder]); 13] = [
    ("mesh", &[Label], &[Namespace, Pod]),
    ("mtls", &[Label, Annotation], &[Namespace]),
    ("plaintext-ports", &[Annotation], &[Namespace, Pod]),
    ("skip-outbound-ports", &[Annotation], &[Namespace, Pod]),
    ("opaque-ports", &[Annotation], &[Namespace, Pod, Service]),
    ("proxied-ports", &[Annotation], &[Namespace, Service]),
    ("retry-http", &[Annotation], &[Service]),
    ("retry-grpc", &[Annotation], &[Service]),
    ("retry-limit", &[Annotation], &[Service]),
    ("retry-timeout", &[Annotation], &[Service]),
    ("timeout-request", &[Annotation], &[Service]),
    ("timeout-response", &[Annotation], &[Service]),
    ("timeout-idle", &[Annotation], &[Service]),
];
/// Those that rhumb writes itself.
const OWN_KEYS: [&str; 6] =
    ["status", "identity", "exclusions", "reserved", "host", "converted-from"];
/// Each value of `rhumb.dev/mesh`, and the words that mean the same elsewhere.
const MESH_VALUES: [(&str, &[&str]); 3] = [
    ("enabled", &["true", "yes", "on", "inject"]),
    ("observe", &["audit", "dry-run"]),
    ("disabled", &["false", "no", "off"]),
];

/// What is wrong with an object's keys, and with its value of `rhumb.dev/mesh`.
pub(crate) fn faults(
    holder: Holder,
    labels: &Labels,
    annotations: &BTreeMap<String, Value>,
) -> Vec<String> {
    let keys = (labels.keys().map(|key| (key.as_str(), Label)))
        .chain(annotations.keys().map(|key| (key.as_str(), Annotation)));
    // A Service's annotations for timeouts and retries are checked as they are parsed.
    let is_checked = |key: &String| {
        holder == Service && !CallAnnotations::read([(key, &Value::Null)]).written.is_empty()
    };
    let of_keys = keys.filter_map(|(key, form)| {
        fault_of_key(holder, key, form).filter(|_| form == Label || !is_checked(&key.into()))
    });
    let mesh =
        labels.get(MESH_LABEL).filter(|_| holder != Service).and_then(|value| fault_of_mesh(value));
    mesh.into_iter().chain(of_keys).take(MAX_PER_OBJECT).collect()
}

fn fault_of_key(holder: Holder, key: &str, form: Form) -> Option<String> {
    let (domain, name) = key.split_once('/')?;
    let first = domain.split('.').next()?;
    let is_like_ours =
        first == "rhumb" || (first.len() <= 6 && strsim::damerau_levenshtein(first, "rhumb") == 1);
    if !is_like_ours || (domain == "rhumb.dev" && OWN_KEYS.contains(&name)) {
        return None;
    }
    let what = format!("the {} {}", form.name(), shown(key));
    let likely = closest(name, KEYS.map(|(name, ..)| name));
    let Some((likely, forms, holders)) = KEYS.into_iter().find(|(name, ..)| Some(*name) == likely)
    else {
        return (domain == "rhumb.dev")
            .then(|| format!("{what} is none of rhumb's, and is ignored"));
    };
    let place = match (holders.contains(&holder), forms.contains(&form)) {
        (true, true) if (domain, name) == ("rhumb.dev", likely) => return None,
        (true, _) => String::new(),
        (false, _) => format!(
            ", on a {}",
            Vec::from_iter(holders.iter().map(|holder| holder.name())).join(" or ")
        ),
    };
    let form = if forms.contains(&form) { form } else { forms[0] };
    Some(format!("{what} is ignored; did you mean the {} rhumb.dev/{likely}{place}?", form.name()))
}

fn fault_of_mesh(value: &str) -> Option<String> {
    let values = MESH_VALUES.map(|(value, _)| value);
    if values.contains(&value) {
        return None;
    }
    let by_meaning = MESH_VALUES
        .into_iter()
        .find(|(_, others)| others.iter().any(|other| other.eq_ignore_ascii_case(value)));
    let advice = match by_meaning.map(|(value, _)| value).or_else(|| closest(value, values)) {
        Some(likely) => format!("did you mean {likely}?"),
        None => "it can be enabled, observe or disabled".into(),
    };
    Some(format!("the label rhumb.dev/mesh={} is ignored; {advice}", shown(value)))
}

fn shown(text: &str) -> String {
    text.escape_debug().take(MAX_SHOWN_CHARACTERS).collect()
}

impl Form {
    fn name(self) -> &'static str {
        ["label", "annotation"][self as usize]
    }
}

impl Holder {
    fn name(self) -> &'static str {
        ["namespace", "pod", "Service"][self as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults_of(holder: Holder, form: Form, written: &str) -> Vec<String> {
        let (key, value) = written.split_once('=').unwrap();
        match form {
            Label => faults(holder, &[(key.into(), value.into())].into(), &BTreeMap::new()),
            Annotation => faults(holder, &Labels::new(), &[(key.into(), value.into())].into()),
        }
    }

    #[test]
    fn each_slip_is_named_with_what_was_likely_meant() {
        for (holder, form, written, wanted) in [
            (Namespace, Label, "rhumb.dev/mesh=enable", "did you mean enabled?"),
            (Pod, Label, "rhumb.dev/mesh=True", "did you mean enabled?"),
            (Pod, Label, "rhumb.dev/mesh=disable", "did you mean disabled?"),
            (Pod, Label, "rhumb.dev/mesh=", "it can be enabled, observe or disabled"),
            (Namespace, Label, "rhumb.io/mesh=enabled", "did you mean the label rhumb.dev/mesh?"),
            (Namespace, Label, "rumb.dev/mseh=enabled", "did you mean the label rhumb.dev/mesh?"),
            (
                Namespace,
                Annotation,
                "rhumb.dev/mesh=enabled",
                "did you mean the label rhumb.dev/mesh?",
            ),
            (
                Service,
                Label,
                "rhumb.dev/mesh=enabled",
                "the label rhumb.dev/mesh, on a namespace or pod?",
            ),
            (Pod, Label, "rhumb.dev/mtls=strict", "the label rhumb.dev/mtls, on a namespace?"),
            (
                Pod,
                Label,
                "rhumb.dev/opaque-ports=80",
                "did you mean the annotation rhumb.dev/opaque-ports?",
            ),
            (
                Pod,
                Annotation,
                "rhumb.dev/plaintext-port=80",
                "the annotation rhumb.dev/plaintext-ports?",
            ),
            (
                Namespace,
                Annotation,
                "rhumb.dev/retry-http=5xx",
                "rhumb.dev/retry-http, on a Service?",
            ),
            (Pod, Annotation, "rhumb.dev/sidecar=no", "is none of rhumb's, and is ignored"),
        ] {
            let found = faults_of(holder, form, written);
            assert!(found.len() == 1 && found[0].ends_with(wanted), "{written}: {found:?}");
        }
    }

    #[test]
    fn what_is_right_or_is_anothers_is_left_alone() {
        for (holder, form, written) in [
            (Pod, Label, "rhumb.dev/mesh=observe"),
            (Namespace, Annotation, "rhumb.dev/mtls=strict"),
            (Pod, Annotation, "rhumb.dev/status=enrolled"),
            (Service, Label, "rhumb.dev/reserved=true"),
            (Service, Annotation, "rhumb.dev/retry-limit=2"),
            (Service, Annotation, "retry.rhumb.dev/limit=2"),
            (Pod, Label, "kuma.io/mesh=default"),
            (Pod, Label, "thumb.example.com/size=2"),
            (Pod, Label, "app=rhumb"),
        ] {
            assert_eq!(faults_of(holder, form, written), [""; 0], "{written}");
        }
    }
}
