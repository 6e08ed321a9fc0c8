//! AuthorizationPolicies that are valid, and name something that is not there.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    annotations::{Annotations, Overrides},
    name::Name,
    object::{AuthorizationPolicy, Kind, Namespace, Pod, Protocol},
    snapshot::Snapshot,
    suggestion::closest,
};

/// A policy can list thousands of callers.
const MAX_PER_POLICY: usize = 5;
/// How a namespace's fault starts, if it is a mistake in one of its policies. Agents of other releases know it by this.
const FAULT_PREFIX: &str = "AuthorizationPolicy ";

/// One mistake in a policy.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyMistake {
    /// The reason of its condition.
    pub reason: &'static str,
    /// What is wrong, and what was likely meant.
    pub message: String,
}

impl Snapshot {
    /// The mistakes in a policy. This needs every pod's labels. `accounts` are all ServiceAccounts, if they are known.
    pub fn policy_mistakes(
        &self,
        policy: &AuthorizationPolicy,
        accounts: Option<&BTreeSet<Name>>,
    ) -> Vec<PolicyMistake> {
        let (namespace, spec) = (policy.name.namespace(), &policy.spec);
        // A Job's finished pods count, so that its policy is not wrong between two runs.
        let selects =
            |pod: &&Arc<Pod>| spec.pod_selector.matches(|key| Some(pod.labels.get(key)?.as_str()));
        let selected = Vec::from_iter(self.pods_of(namespace).filter(selects));
        let no_pods =
            (selected.is_empty() && !spec.pod_selector.is_empty()).then(|| self.no_pods(policy));
        let of_accounts = spec.allow.service_accounts.iter().filter_map(|entry| {
            let account = entry.parse().unwrap_or_else(|_| Name::new(namespace, entry));
            self.missing_account(&account, accounts)
        });
        let of_namespaces =
            spec.allow.namespaces.iter().filter_map(|name| self.missing_namespace(name));
        let tagged = |reason| move |message| PolicyMistake { reason, message };
        (no_pods.into_iter().map(tagged("NoPods")))
            .chain(self.service_ports(policy, &selected).into_iter().map(tagged("ServicePort")))
            .chain(of_accounts.map(tagged("ServiceAccountNotFound")))
            .chain(of_namespaces.map(tagged("NamespaceNotFound")))
            .take(MAX_PER_POLICY)
            .collect()
    }

    fn no_pods(&self, policy: &AuthorizationPolicy) -> String {
        let labels = self.pods_of(policy.name.namespace()).flat_map(|pod| pod.labels.iter());
        let known = BTreeSet::from_iter(labels.map(|(key, value)| format!("{key}={value}")));
        let unknown = (policy.spec.pod_selector.match_labels.iter())
            .map(|(key, value)| format!("{key}={value}"))
            .find(|pair| !known.contains(pair));
        match unknown.and_then(|pair| closest(&pair, known.iter().map(String::as_str))) {
            Some(likely) => format!("it selects no pod; did you mean {}?", likely.escape_debug()),
            None => format!("it selects no pod in {}", policy.name.namespace()),
        }
    }

    /// The policy's ports that are a Service's, where the selected pods listen on another.
    fn service_ports(&self, policy: &AuthorizationPolicy, selected: &[&Arc<Pod>]) -> Vec<String> {
        let addresses = BTreeSet::from_iter(selected.iter().flat_map(|pod| &pod.addresses));
        let mut targets = BTreeSet::new();
        for service in
            self.services_of(policy.name.namespace()).filter(|_| !policy.spec.ports.is_empty())
        {
            let slices = self.slices_of(&service.name);
            for slice in slices
                .filter(|slice| slice.endpoints.iter().any(|one| addresses.contains(&one.address)))
            {
                for port in service.ports.iter().filter(|port| port.protocol == Protocol::Tcp) {
                    let target = slice.ports.iter().find(|target| target.name == port.name);
                    targets
                        .extend(target.map(|target| (port.number, target.number, &service.name)));
                }
            }
        }
        let is_listed =
            |port: u16| policy.spec.ports.iter().any(|range| range.ports() == (port..=port));
        let mistaken = targets.iter().filter(|(port, target, _)| {
            is_listed(*port)
                && !policy.spec.covers(*target)
                && targets.iter().all(|(_, other, _)| other != port)
        });
        mistaken
            .map(|(port, target, service)| {
                format!("{port} is the port of Service {service}, and a policy takes the pods' own; did you mean {target}?")
            })
            .collect()
    }

    fn missing_account(&self, account: &Name, accounts: Option<&BTreeSet<Name>>) -> Option<String> {
        let namespace = account.namespace();
        let in_use = self
            .pods_of(namespace)
            .filter_map(|pod| pod.identity.as_ref())
            .map(|id| id.service_account());
        let listed = accounts
            .into_iter()
            .flat_map(|all| all.range(Name::new(namespace, "")..Name::new(namespace, "~")));
        let known = BTreeSet::from_iter(in_use.chain(listed.map(Name::local)));
        if known.contains(account.local()) {
            return None;
        }
        let elsewhere = || accounts?.iter().find(|other| other.local() == account.local()).cloned();
        let likely = closest(account.local(), known)
            .map(|name| Name::new(namespace, name))
            .or_else(elsewhere);
        let advice = likely.map(|likely| format!("; did you mean {likely}?"));
        match accounts {
            Some(_) => Some(format!(
                "the ServiceAccount {account} does not exist{}",
                advice.unwrap_or_default()
            )),
            // It may exist and have no pod now, so only a near miss is worth a word.
            None => {
                advice.map(|advice| format!("no pod runs as the ServiceAccount {account}{advice}"))
            }
        }
    }

    fn missing_namespace(&self, name: &str) -> Option<String> {
        // Manifests need not have any Namespace.
        let is_known = self.namespace(name).is_some() || self.pods_of(name).next().is_some();
        if name == "*" || is_known || self.namespaces().next().is_none() {
            return None;
        }
        let likely = closest(name, self.namespaces().map(|namespace| namespace.name.as_str()));
        Some(format!(
            "the namespace {name} does not exist{}",
            likely.map(|likely| format!("; did you mean {likely}?")).unwrap_or_default()
        ))
    }
}

/// The namespaces whose faults do not list the mistakes in their policies as those are now, put right.
///
/// That is how the mistakes reach the agents, which have too little of the cluster to find them. The policy's own
/// struct is released, and has no room. `mistakes_of` gives what [`Snapshot::policy_mistakes`] finds.
pub fn namespaces_with_policy_mistakes(
    snapshot: &Snapshot,
    mistakes_of: impl Fn(&AuthorizationPolicy) -> Vec<PolicyMistake>,
) -> Vec<Namespace> {
    let of_policies = snapshot
        .objects_of(Kind::AuthorizationPolicy)
        .map(|policy| policy.id().1.namespace().into());
    let names = BTreeSet::<Name>::from_iter(
        of_policies.chain(snapshot.namespaces().map(|one| one.name.clone())),
    );
    let updated = names.into_iter().filter_map(|name| {
        // Manifests need not have any Namespace.
        let known = snapshot.namespace(name.as_str()).cloned();
        let old = known.unwrap_or_else(|| Arc::new(Namespace { name, ..Namespace::default() }));
        let mut overrides = Overrides::clone(&old.annotations);
        overrides.faults.retain(|fault| !is_of_policy(fault));
        for policy in snapshot.authorizations_in(old.name.as_str()) {
            let mistakes = mistakes_of(policy).into_iter();
            overrides.faults.extend(
                mistakes
                    .map(|mistake| format!("{FAULT_PREFIX}{}: {}", policy.name, mistake.message)),
            );
        }
        let has_changed = overrides.faults != old.annotations.faults;
        has_changed.then(|| Namespace {
            annotations: Annotations::from(overrides),
            ..Namespace::clone(&old)
        })
    });
    updated.collect()
}

/// Whether one of a namespace's faults is about a policy, and so names its own object.
pub(crate) fn is_of_policy(fault: &str) -> bool {
    fault.starts_with(FAULT_PREFIX)
}
