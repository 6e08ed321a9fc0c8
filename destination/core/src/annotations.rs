//! What operators write on pods, Services and namespaces to change how they are treated.
//!
//! [`crate::decode`] parses them as it reads an object, and the snapshot keeps only the result. A bad
//! value is recorded with its object, and never rejects it.

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{Arc, LazyLock},
};

use rhumb_policy::{
    Labels, MtlsMode, PortSet,
    route::{CallAnnotations, Route},
};
use serde_json::Value;

use crate::{egress_policy::EgressPolicy, owner::Owner, suggestion::closest};

pub(crate) const MESH_LABEL: &str = "rhumb.dev/mesh";
/// The annotation with a digest of the exclusions that a pod's rules are for. A pod with no exclusion has none.
pub const EXCLUSIONS_ANNOTATION: &str = "rhumb.dev/exclusions";
/// The key under which that is kept among the pod's labels. No real label has two slashes.
pub(crate) const EXCLUSIONS_KEY: &str = "rhumb.dev/annotations/exclusions";
const MTLS: &str = "rhumb.dev/mtls";
const PLAINTEXT: [&str; 1] = ["rhumb.dev/plaintext-ports"];
const PROXIED: [&str; 1] = ["rhumb.dev/proxied-ports"];
/// Each setting's keys. Where an object has both, the first counts.
const SKIP_OUTBOUND: [&str; 2] =
    ["rhumb.dev/skip-outbound-ports", "config.linkerd.io/skip-outbound-ports"];
const OPAQUE: [&str; 2] = ["rhumb.dev/opaque-ports", "config.linkerd.io/opaque-ports"];

/// What the label `rhumb.dev/mesh` makes of a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Membership {
    /// It is left alone.
    #[default]
    Out,
    /// Nothing about it changes, and rhumb reports what it would have done.
    Observe,
    /// It is in the mesh.
    Enrolled,
}

/// What is kept of an object's metadata: its [`Overrides`], to which this dereferences, the ports that stay in the
/// proxy, a Service's [`Routing`], a pod's [`Owner`], and the [`EgressPolicy`] that a Namespace may carry. The
/// objects' own structs and `Overrides` are released, and so have no room for the rest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Annotations {
    /// Most objects have none of this, and pay one word.
    written: Option<Box<Written>>,
    owner: Option<Owner>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Written {
    overrides: Overrides,
    proxied_ports: Option<PortSet>,
    routing: Routing,
    egress: Option<Arc<EgressPolicy>>,
}

/// What decides how a Service's HTTP requests are routed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routing {
    /// Its own annotations for timeouts and retries.
    pub annotations: CallAnnotations,
    /// The routes that name it as a parent, in order of precedence.
    pub routes: Vec<Arc<Route>>,
}

/// What an object's annotations ask for. Where one is None, its namespace's applies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    /// The Service ports that a calling pod leaves to kube-proxy.
    pub skip_outbound_ports: Option<PortSet>,
    /// The ports that are served as plain TCP.
    pub opaque_ports: Option<PortSet>,
    /// The ports that strict mode leaves open to plaintext.
    pub plaintext_ports: Option<PortSet>,
    /// The mode, which only a namespace has.
    pub mtls: Option<MtlsMode>,
    /// What was wrong with the annotations.
    pub faults: Vec<String>,
}

impl Membership {
    /// What the status annotation of a healthy pod says.
    pub fn status(self) -> Option<&'static str> {
        match self {
            Self::Out => None,
            Self::Observe => Some("observed"),
            Self::Enrolled => Some("enrolled"),
        }
    }

    /// What these labels ask for, if anything.
    pub fn chosen_by(labels: &Labels) -> Option<Self> {
        match labels.get(MESH_LABEL)?.as_str() {
            "enabled" => Some(Self::Enrolled),
            "observe" => Some(Self::Observe),
            "disabled" => Some(Self::Out),
            _ => None,
        }
    }
}

impl Overrides {
    /// Never fails. `named` gives the numbers of the object's own named ports.
    pub(crate) fn read(
        annotations: &BTreeMap<String, Value>,
        named: impl Fn(&str) -> Option<u16>,
    ) -> Self {
        let mut faults = Vec::new();
        let mut ports = |keys: &[&str], named: &dyn Fn(&str) -> Option<u16>| {
            read_ports(annotations, keys, named, &mut faults)
        };
        Self {
            skip_outbound_ports: ports(&SKIP_OUTBOUND, &|_| None),
            opaque_ports: ports(&OPAQUE, &named),
            plaintext_ports: ports(&PLAINTEXT, &named),
            mtls: None,
            faults,
        }
    }

    /// Reads a namespace's overrides and its mTLS mode. The mode is the stronger one, if label and annotation differ.
    pub(crate) fn of_namespace(annotations: &BTreeMap<String, Value>, labels: &Labels) -> Self {
        let mut overrides = Self::read(annotations, |_| None);
        let written = [annotations.get(MTLS).map(text), labels.get(MTLS).map(ToString::to_string)];
        let modes = written.iter().flatten().map(|text| {
            text[..text.floor_char_boundary(63)].parse().unwrap_or_else(|error| {
                let likely = closest(text, ["off", "permissive", "strict"]);
                let advice =
                    likely.map(|likely| format!("; did you mean {likely}?")).unwrap_or_default();
                overrides.faults.push(format!("{MTLS}: {error}; it counts as strict{advice}"));
                MtlsMode::Strict
            })
        });
        overrides.mtls = modes.max();
        overrides
    }
}

/// The list of ports under the first of these keys that there is. What is wrong with it goes into `faults`.
fn read_ports(
    annotations: &BTreeMap<String, Value>,
    keys: &[&str],
    named: &dyn Fn(&str) -> Option<u16>,
    faults: &mut Vec<String>,
) -> Option<PortSet> {
    let (key, value) = keys.iter().find_map(|key| annotations.get_key_value(*key))?;
    let (set, bad) = PortSet::read(&text(value), named);
    // One is enough to act on, and an annotation can be 256 KiB of them.
    faults.extend(bad.first().map(|error| {
        format!("{key}: {}; it is ignored", &error[..error.floor_char_boundary(200)])
    }));
    Some(set)
}

/// In a manifest, a lone port with no quotes is a number.
fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

impl Annotations {
    /// Those of a Service or a namespace, which alone can keep ports in the proxy.
    pub(crate) fn of_callee(
        mut overrides: Overrides,
        annotations: &BTreeMap<String, Value>,
        named: impl Fn(&str) -> Option<u16>,
    ) -> Self {
        let ports = read_ports(annotations, &PROXIED, &named, &mut overrides.faults);
        Self::from(overrides).with_proxied_ports(ports)
    }

    /// The Service ports that are kept off the kernel path. If it is None, its namespace's apply.
    pub fn proxied_ports(&self) -> Option<&PortSet> {
        self.written.as_deref()?.proxied_ports.as_ref()
    }

    /// The same overrides, with these ports kept off the kernel path.
    pub fn with_proxied_ports(self, proxied_ports: Option<PortSet>) -> Self {
        let written = Written { proxied_ports, ..*self.written.unwrap_or_default() };
        Self { written: written.boxed(), ..self }
    }

    /// None if the object has no annotation of rhumb's.
    pub fn get(&self) -> Option<&Overrides> {
        self.written.as_deref().map(|written| &written.overrides)
    }

    /// Empty for any object but a Service.
    pub fn routing(&self) -> &Routing {
        static NONE: LazyLock<Routing> = LazyLock::new(Routing::default);
        self.written.as_deref().map_or(&NONE, |written| &written.routing)
    }

    /// The same overrides, with this routing.
    pub fn with_routing(self, routing: Routing) -> Self {
        let written = Written { routing, ..*self.written.unwrap_or_default() };
        Self { written: written.boxed(), ..self }
    }

    /// Those of a Namespace that only carries a policy.
    pub fn carrying(policy: EgressPolicy) -> Self {
        let written = Written { egress: Some(policy.into()), ..Written::default() };
        Self { written: written.boxed(), owner: None }
    }

    /// None for any object but such a Namespace.
    pub fn egress_policy(&self) -> Option<&Arc<EgressPolicy>> {
        self.written.as_deref()?.egress.as_ref()
    }

    /// None for any object but a pod that has a controller.
    pub fn owner(&self) -> Option<&Owner> {
        self.owner.as_ref()
    }

    /// The same overrides, with this owner.
    pub fn with_owner(self, owner: Option<Owner>) -> Self {
        Self { owner, ..self }
    }
}

impl From<Overrides> for Annotations {
    fn from(overrides: Overrides) -> Self {
        Self { written: Written { overrides, ..Written::default() }.boxed(), owner: None }
    }
}

impl Written {
    fn boxed(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl Deref for Annotations {
    type Target = Overrides;

    fn deref(&self) -> &Overrides {
        static NONE: LazyLock<Overrides> = LazyLock::new(Overrides::default);
        self.get().unwrap_or(&NONE)
    }
}
