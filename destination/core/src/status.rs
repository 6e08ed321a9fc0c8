//! A pod's enrolment status, as its agent reports it.
//!
//! It is stored as text, in the annotation `rhumb.dev/status` and in the agent's `/status` page. That
//! text is written and parsed only here. Everything else matches on [`EnrolmentStatus`].

use std::fmt;

use crate::object::Pod;

const BESIDE_SIDECAR: &str = "names only, beside its sidecar";
const BY_NAME: &str = "by name, since a socket balancer takes bare ClusterIPs";

/// What an agent has done with a pod that is labelled for the mesh.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EnrolmentStatus {
    /// Its rules are in place.
    Enrolled,
    /// It has another mesh's sidecar, so rhumb only corrects its DNS answers.
    BesideSidecar,
    /// Its rules are in place, and a socket balancer such as Cilium's takes what it dials by ClusterIP.
    ByName,
    /// Nothing about it is changed, and rhumb reports what it would have done.
    Observed,
    /// It cannot be enrolled, and that is expected. The text says why.
    Skipped(String),
    /// Some of what it should have does not work. The text says what.
    Degraded(String),
    /// Its rules are not in place. The text says why.
    Failed(String),
    /// A status that a later release wrote, in full.
    Unknown(String),
}

impl EnrolmentStatus {
    /// The one word that the text starts with.
    pub fn label(&self) -> &str {
        match self {
            Self::Enrolled | Self::BesideSidecar | Self::ByName => "enrolled",
            Self::Observed => "observed",
            Self::Skipped(_) => "skipped",
            Self::Degraded(_) => "degraded",
            Self::Failed(_) => "failed",
            Self::Unknown(text) => text.split(':').next().unwrap_or_default(),
        }
    }
}

impl From<&str> for EnrolmentStatus {
    fn from(text: &str) -> Self {
        match text.split_once(": ") {
            None if text == "enrolled" => Self::Enrolled,
            None if text == "observed" => Self::Observed,
            Some(("enrolled", BESIDE_SIDECAR)) => Self::BesideSidecar,
            Some(("enrolled", BY_NAME)) => Self::ByName,
            Some(("skipped", why)) => Self::Skipped(why.into()),
            Some(("degraded", why)) => Self::Degraded(why.into()),
            Some(("failed", why)) => Self::Failed(why.into()),
            _ => Self::Unknown(text.into()),
        }
    }
}

impl fmt::Display for EnrolmentStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = self.label();
        match self {
            Self::Enrolled | Self::Observed => f.write_str(label),
            Self::BesideSidecar => write!(f, "{label}: {BESIDE_SIDECAR}"),
            Self::ByName => write!(f, "{label}: {BY_NAME}"),
            Self::Skipped(why) | Self::Degraded(why) | Self::Failed(why) => {
                write!(f, "{label}: {why}")
            }
            Self::Unknown(text) => f.write_str(text),
        }
    }
}

impl Pod {
    /// What its agent last reported. None if the pod has no status annotation.
    pub fn enrolment(&self) -> Option<EnrolmentStatus> {
        self.status.as_deref().map(EnrolmentStatus::from)
    }
}

#[cfg(test)]
mod tests {
    use super::{EnrolmentStatus::*, *};

    #[test]
    fn each_status_keeps_its_released_spelling() {
        for (text, status) in [
            ("enrolled", Enrolled),
            ("enrolled: names only, beside its sidecar", BesideSidecar),
            ("enrolled: by name, since a socket balancer takes bare ClusterIPs", ByName),
            ("observed", Observed),
            ("skipped: it uses the node's network", Skipped("it uses the node's network".into())),
            ("degraded: not observed: why", Degraded("not observed: why".into())),
            ("failed: why", Failed("why".into())),
            ("paused: later", Unknown("paused: later".into())),
        ] {
            assert_eq!(status.to_string(), text);
            assert_eq!(EnrolmentStatus::from(text), status);
        }
    }
}
