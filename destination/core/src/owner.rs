//! The workload that a pod belongs to: its Deployment, StatefulSet, CronJob or the like.
//!
//! Metrics are labelled by it, so that their series outlast any one pod. It is worked out from the pod alone, by the
//! names that Kubernetes' controllers give, so no ReplicaSet or Job has to be watched.

use std::{fmt, str::FromStr};

use arcstr::ArcStr;
use rhumb_policy::Labels;

use crate::name::Name;

/// A CronJob names each Job for its scheduled time, in minutes since 1970.
const SCHEDULE_DIGITS: usize = 8;

/// Each kind's short name, and the other spellings that kubectl takes.
const KINDS: [(&str, &[&str]); 12] = [
    ("deploy", &["deployment", "deployments"]),
    ("sts", &["statefulset", "statefulsets"]),
    ("ds", &["daemonset", "daemonsets"]),
    ("cronjob", &["cj", "cronjobs"]),
    ("job", &["jobs"]),
    ("rs", &["replicaset", "replicasets"]),
    ("rc", &["replicationcontroller", "replicationcontrollers"]),
    ("rollout", &["ro", "rollouts"]),
    ("pod", &["po", "pods"]),
    ("svc", &["service", "services"]),
    ("ns", &["namespace", "namespaces"]),
    ("node", &["no", "nodes"]),
];

/// A workload within its namespace, such as `deploy/api`. Both parts are safe in a metric's label or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner(ArcStr);

/// The short name of a kind that kubectl knows by this word, such as `deploy` for `Deployment`.
pub fn short_kind(word: &str) -> Option<&'static str> {
    let word = word.to_ascii_lowercase();
    let word = word.split('.').next()?;
    KINDS.iter().find(|(short, others)| *short == word || others.contains(&word)).map(|kind| kind.0)
}

impl Owner {
    /// That of a pod with these labels, whose controller has this kind and name. None if the pod stands alone.
    pub(crate) fn of_controller(kind: &str, name: &str, labels: &Labels) -> Option<Self> {
        let without_hash = |key| name.strip_suffix(labels.get(key)?.as_str())?.strip_suffix('-');
        let is_time = |end: &str| {
            end.len() == SCHEDULE_DIGITS && end.bytes().all(|byte| byte.is_ascii_digit())
        };
        let parent = match kind {
            // A static pod's mirror names its node.
            "Node" => return None,
            "ReplicaSet" => (without_hash("pod-template-hash").map(|name| ("deploy", name)))
                .or(without_hash("rollouts-pod-template-hash").map(|name| ("rollout", name))),
            "Job" => (name.rsplit_once('-').filter(|(_, end)| is_time(end)))
                .map(|(name, _)| ("cronjob", name)),
            _ => None,
        };
        let lowercase = kind.to_ascii_lowercase();
        let (kind, name) = parent.unwrap_or((short_kind(kind).unwrap_or(&lowercase), name));
        format!("{kind}/{name}").parse().ok()
    }

    /// The kind and the name, with a slash between.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Owner {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<Name>().map(|_| Self(text.into()))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_is_named_for_the_controller_that_outlasts_its_pods() {
        let labels = Labels::from([("pod-template-hash".into(), "5568c4b894".into())]);
        for (kind, name, wanted) in [
            ("ReplicaSet", "api-v2-5568c4b894", Some("deploy/api-v2")),
            ("ReplicaSet", "by-hand", Some("rs/by-hand")),
            ("StatefulSet", "db", Some("sts/db")),
            ("Job", "report-29384756", Some("cronjob/report")),
            ("Job", "migrate-2", Some("job/migrate-2")),
            ("Cluster", "postgres", Some("cluster/postgres")),
            ("Node", "aks-3", None),
            ("Job", "a\"b", None),
        ] {
            assert_eq!(
                Owner::of_controller(kind, name, &labels).as_ref().map(Owner::as_str),
                wanted
            );
        }
    }
}
