//! Tells whether a pod's rules are for the exclusions that are in force now.
//!
//! While a pod has no agent, its rules stay as they were, and the destination service answers its lookups. If an
//! exclusion has been removed since, a Service's own address would still lead out of the cluster in that pod.
//! So each pod is annotated with a [digest](crate::PolicySet::digest) of the exclusions that its rules were written for.

use crate::{annotations::EXCLUSIONS_KEY, object::Pod};

impl Pod {
    /// The digest in its annotation.
    pub fn applied_exclusions(&self) -> Option<&str> {
        self.labels.get(EXCLUSIONS_KEY).map(|digest| digest.as_str())
    }

    /// Makes it as it would be with this digest in its annotation.
    pub fn set_applied_exclusions(&mut self, digest: Option<&str>) {
        let labels = &mut self.details.get_or_insert_default().labels;
        match digest {
            Some(digest) => labels.insert(EXCLUSIONS_KEY.into(), digest.into()),
            None => labels.remove(EXCLUSIONS_KEY),
        };
    }
}
