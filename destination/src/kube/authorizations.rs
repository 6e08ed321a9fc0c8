//! Decides what form of each AuthorizationPolicy is in force, and what its status should say.
//!
//! A policy that is edited into a bad form keeps its last good one. [`super::source`] passes each
//! change through here.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rhumb_destination_core::{
    AuthorizationPolicy, Key, Kind, Membership, Name, Object, PolicyMistake, Settings, Snapshot,
};
use rhumb_policy::{AuthorizationSpec, Enforcement, FieldError, Selector};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::condition::Condition;

/// What rhumb has made of the policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    /// Accepted says whether the spec is in force. Enforced says whether it protects every pod that it selects.
    /// ResolvedRefs says whether its pods, ports, ServiceAccounts and namespaces are there.
    conditions: Vec<Condition>,
    /// The last spec that was accepted. It stays in force while a later one is refused.
    in_force: Option<AuthorizationSpec>,
}

/// A policy as it stands in the API.
pub(crate) struct AuthorizationRecord {
    name: Name,
    generation: i64,
    status: Status,
    last_good: Option<AuthorizationSpec>,
    /// Why the spec is refused, and what applies if there never was a good one.
    invalid: Option<(String, AuthorizationSpec)>,
    /// None until the spec in force has been looked through.
    mistakes: Option<Vec<PolicyMistake>>,
}

impl AuthorizationRecord {
    pub(crate) fn new(
        name: Name,
        generation: i64,
        decoded: Result<Object, FieldError>,
        value: &Value,
    ) -> Self {
        let status = Status::deserialize(&value["status"]).unwrap_or_default();
        let (last_good, invalid) = match decoded {
            Ok(Object::Authorization(policy)) => (Some(policy.spec.clone()), None),
            other => (None, other.err().map(|error| (error.to_string(), closed(&value["spec"])))),
        };
        Self { name, generation, status, last_good, invalid, mistakes: None }
    }

    fn in_force(&self) -> Option<&AuthorizationSpec> {
        self.last_good.as_ref().or(self.invalid.as_ref().map(|(_, closed)| closed))
    }

    fn status(&self, settings: &Settings, snapshot: &Snapshot) -> Option<Status> {
        let (spec, mistakes) = (self.in_force()?, self.mistakes.as_ref()?);
        let condition = |kind, holds, reason, message| {
            Condition::new(kind, holds, reason, message)
                .after(&self.status.conditions, self.generation)
        };
        let accepted = match (&self.invalid, &self.last_good) {
            (None, _) => condition("Accepted", true, "InForce", String::new()),
            (Some((why, _)), Some(_)) => condition(
                "Accepted",
                false,
                "Refused",
                format!("{why}; the last good spec stays in force"),
            ),
            (Some((why, _)), None) => condition(
                "Accepted",
                false,
                "Refused",
                format!("{why}; until then it allows nobody"),
            ),
        };
        let mut selected = (snapshot.pods_of(self.name.namespace()).filter(|pod| !pod.finished))
            .filter(|pod| spec.pod_selector.matches(|key| Some(pod.labels.get(key)?.as_str())))
            .peekable();
        let selects_any = selected.peek().is_some();
        let open = selected.find(|pod| {
            pod.skip_reason().is_some()
                || snapshot.has_other_mesh(&pod.name)
                || snapshot.membership(settings, pod) != Membership::Enrolled
        });
        let (reason, message) = match open {
            Some(pod) => ("NotEnrolled", format!("it selects {}, which is not enrolled", pod.name)),
            None if !selects_any => ("NoPods", "it selects no pod".into()),
            None if spec.mode == Enforcement::Audit => ("Audit", "it refuses nobody".into()),
            None => ("AllEnrolled", String::new()),
        };
        let enforced = condition("Enforced", reason == "AllEnrolled", reason, message);
        let messages = Vec::from_iter(mistakes.iter().map(|mistake| mistake.message.as_str()));
        let reason = mistakes.first().map_or("ResolvedRefs", |mistake| mistake.reason);
        let resolved = condition("ResolvedRefs", mistakes.is_empty(), reason, messages.join("\n"));
        Some(Status {
            conditions: vec![accepted, enforced, resolved],
            in_force: self.last_good.clone(),
        })
    }
}

/// A spec that allows nobody at whatever a bad one could have meant to protect.
fn closed(spec: &Value) -> AuthorizationSpec {
    let selector = Selector::deserialize(&spec["podSelector"]).ok();
    AuthorizationSpec {
        pod_selector: selector.filter(|selector| selector.validate("").is_ok()).unwrap_or_default(),
        ports: Deserialize::deserialize(&spec["ports"]).unwrap_or_default(),
        mode: Deserialize::deserialize(&spec["mode"]).unwrap_or_default(),
        ..AuthorizationSpec::default()
    }
}

#[derive(Default)]
pub(crate) struct Authorizations(BTreeMap<Name, AuthorizationRecord>);

impl Authorizations {
    /// Returns the policy to put in force. Dropping a bad one would open its ports.
    pub(crate) fn put(&mut self, mut new: AuthorizationRecord) -> Option<Object> {
        let old = self.0.remove(&new.name);
        if let Some((cause, _)) = &new.invalid {
            if old.as_ref().is_none_or(|old| old.invalid != new.invalid) {
                tracing::warn!(
                    policy = new.name.as_str(),
                    cause,
                    "refusing an AuthorizationPolicy"
                );
            }
            new.last_good = old.and_then(|old| old.last_good).or(new.status.in_force.clone());
        }
        let policy = AuthorizationPolicy { name: new.name.clone(), spec: new.in_force()?.clone() };
        self.0.insert(new.name.clone(), new);
        Some(Object::Authorization(Arc::new(policy)))
    }

    pub(crate) fn remove(&mut self, name: &Name) {
        self.0.remove(name);
    }

    /// Looks through the policies. `is_all_stale` says that the cluster has changed, and not only some of them.
    pub(crate) fn find_mistakes(
        &mut self,
        snapshot: &Snapshot,
        accounts: Option<&BTreeSet<Name>>,
        is_all_stale: bool,
    ) {
        for stored in self.0.values_mut().filter(|stored| is_all_stale || stored.mistakes.is_none())
        {
            let policy = stored
                .in_force()
                .map(|spec| AuthorizationPolicy { name: stored.name.clone(), spec: spec.clone() });
            stored.mistakes = policy.map(|policy| snapshot.policy_mistakes(&policy, accounts));
        }
    }

    /// What [`Self::find_mistakes`] last found in a policy.
    pub(crate) fn mistakes_of(&self, policy: &AuthorizationPolicy) -> Vec<PolicyMistake> {
        self.0.get(&policy.name).and_then(|stored| stored.mistakes.clone()).unwrap_or_default()
    }

    /// The statuses that differ from what the API has.
    pub(crate) fn due(&self, settings: &Settings, snapshot: &Snapshot) -> Vec<(Key, Value)> {
        let outdated = self.0.values().filter_map(|stored| {
            let status = stored.status(settings, snapshot).filter(|new| *new != stored.status)?;
            Some((
                Key { kind: Kind::AuthorizationPolicy, name: stored.name.clone() },
                json!(status),
            ))
        });
        outdated.collect()
    }
}
