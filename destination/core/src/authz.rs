//! Who may connect to a pod, and which pods speak mTLS. The kernel rules are made from this.
//!
//! An [`Inbound`] is one pod's rules. The data plane asks it about each mTLS caller, and the agent
//! compiles it to nftables for plaintext ones.

use std::{collections::BTreeSet, fmt, net::IpAddr, ops::RangeInclusive, sync::Arc};

use ipnet::IpNet;
use rhumb_policy::{Enforcement, Identity, IpSet, MtlsMode, PortSet};

use crate::{
    name::Name,
    object::{AuthorizationPolicy, Pod},
    settings::Settings,
    snapshot::Snapshot,
};

/// All that decides which TCP connections one pod accepts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inbound {
    /// Its mode.
    pub mode: MtlsMode,
    /// The ports that strict mode leaves open to plaintext.
    pub plaintext_ports: PortSet,
    /// The policies that select it, by name.
    pub policies: Vec<Arc<AuthorizationPolicy>>,
    /// Its own node's addresses. Plaintext from them is always let in, for the kubelet's probes.
    pub node_addresses: Vec<IpAddr>,
}

/// What becomes of a caller. It prints as the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// It is let in.
    Allowed,
    /// It is let in, but would not be if this policy were enforced.
    Audited(Name),
    /// It is not.
    Refused(DenyReason),
}

/// What keeps a caller out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DenyReason {
    /// It is plaintext, and the mode is strict.
    Strict,
    /// No policy allows it, and this is the first that covers the port.
    Policy(Name),
}

/// What plaintext callers meet on a range of ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlaintextRule {
    /// The ports.
    pub ports: RangeInclusive<u16>,
    /// The sources that are let in, the node's addresses among them.
    pub allowed: IpSet,
    /// What becomes of the others: they are audited, or refused.
    pub otherwise: Decision,
}

impl Inbound {
    /// The rules for callers that the node forwards under its own address. It is let in only for its own calls.
    pub fn for_masqueraded(&self) -> Self {
        Self { node_addresses: Vec::new(), ..self.clone() }
    }

    /// Whether any caller can be refused.
    pub fn is_enforcing(&self) -> bool {
        self.mode == MtlsMode::Strict || self.policies.iter().any(|policy| policy.is_enforced())
    }

    /// Checks a caller. One that is plaintext has no identity.
    pub fn authorize(&self, caller: Option<&Identity>, source: IpAddr, port: u16) -> Decision {
        let source = source.to_canonical();
        if caller.is_none() && self.node_addresses.contains(&source) {
            return Decision::Allowed;
        }
        let (mut policies, otherwise) = self.policies_for(caller.is_none(), port);
        match policies.any(|p| p.spec.allow.matches(p.name.namespace(), caller, source)) {
            true => Decision::Allowed,
            false => otherwise,
        }
    }

    /// The reason for a decision about a port, with every policy that had a say. `explain` and the log both give this.
    pub fn describe(&self, decision: &Decision, port: u16) -> String {
        let names =
            Vec::from_iter(self.policies_for(false, port).0.map(|policy| policy.name.as_str()));
        match (decision, &names[..]) {
            (Decision::Refused(DenyReason::Policy(_)), [_, _, ..]) => {
                format!("none of the AuthorizationPolicies {} allows the caller", names.join(", "))
            }
            (Decision::Audited(_), [_, _, ..]) => {
                format!(
                    "the AuthorizationPolicies {} would refuse the caller if they were enforced",
                    names.join(", ")
                )
            }
            _ => decision.to_string(),
        }
    }

    /// [`Self::authorize`] for plaintext, as disjoint ranges in order. Other ports are open.
    pub fn plaintext_rules(&self) -> Vec<PlaintextRule> {
        let listed = self.policies.iter().flat_map(|p| &p.spec.ports).map(|range| range.ports());
        let edges = (listed.chain(self.plaintext_ports.ranges()))
            .flat_map(|range| [Some(*range.start()), range.end().checked_add(1)]);
        let starts: BTreeSet<u16> = edges.flatten().chain([0]).collect();
        let ends = starts.iter().skip(1).map(|next| next - 1).chain([u16::MAX]);
        let mut rules: Vec<PlaintextRule> = Vec::new();
        for (&first, last) in starts.iter().zip(ends) {
            let (policies, otherwise) = self.policies_for(true, first);
            let cidrs = policies.flat_map(|p| &p.spec.allow.cidrs).map(|cidr| **cidr);
            let node = self.node_addresses.iter().copied().map(IpNet::from);
            let allowed = cidrs.chain(node).collect();
            match rules.last_mut().filter(|rule| *rule.ports.end() + 1 == first) {
                _ if otherwise == Decision::Allowed => {}
                Some(rule) if (&rule.allowed, &rule.otherwise) == (&allowed, &otherwise) => {
                    rule.ports = *rule.ports.start()..=last;
                }
                _ => rules.push(PlaintextRule { ports: first..=last, allowed, otherwise }),
            }
        }
        rules
    }

    /// The policies that can let a caller in at a port, and what happens if none does.
    ///
    /// Auditing changes no traffic, so such a policy counts only where none is enforced.
    fn policies_for(
        &self,
        plaintext: bool,
        port: u16,
    ) -> (impl Iterator<Item = &Arc<AuthorizationPolicy>>, Decision) {
        let covering = move |mode: Option<Enforcement>| {
            self.policies.iter().filter(move |p| Some(p.spec.mode) == mode && p.spec.covers(port))
        };
        let [enforce, audit] = [Enforcement::Enforce, Enforcement::Audit].map(Some);
        if plaintext && self.mode == MtlsMode::Strict && !self.plaintext_ports.contains(port) {
            (covering(None), Decision::Refused(DenyReason::Strict))
        } else if let Some(first) = covering(enforce).next() {
            (covering(enforce), Decision::Refused(DenyReason::Policy(first.name.clone())))
        } else if let Some(first) = covering(audit).next() {
            (covering(audit), Decision::Audited(first.name.clone()))
        } else {
            (covering(None), Decision::Allowed)
        }
    }
}

impl AuthorizationPolicy {
    fn is_enforced(&self) -> bool {
        self.spec.mode == Enforcement::Enforce
    }
}

impl Pod {
    /// What other nodes act on, if it accepts mTLS.
    pub(crate) fn mtls_peer(&self) -> Option<(&Identity, &[IpAddr])> {
        Some((self.identity.as_ref().filter(|_| self.accepts_mtls)?, &self.addresses))
    }
}

impl Snapshot {
    /// The mode in force in a namespace. With no trust roots it is off.
    pub fn mtls_mode(&self, settings: &Settings, namespace: &str) -> MtlsMode {
        match settings.trust.roots.is_empty() || settings.disabled {
            true => MtlsMode::Off,
            false => self.asked_mode(settings, namespace),
        }
    }

    /// Whether [`Inbound::is_enforcing`] could hold for some pod of a namespace.
    pub fn enforces_in(&self, settings: &Settings, namespace: &str) -> bool {
        self.mtls_mode(settings, namespace) == MtlsMode::Strict
            || self.authorizations_in(namespace).any(|policy| policy.is_enforced())
    }

    /// The mode that the operator has asked for.
    pub(crate) fn asked_mode(&self, settings: &Settings, namespace: &str) -> MtlsMode {
        self.namespace(namespace).and_then(|found| found.annotations.mtls).unwrap_or(settings.mtls)
    }

    /// The identity that the pod at `address` must prove, if it is to be called with mTLS.
    ///
    /// The caller's own mode and certificate are for the caller to check.
    pub fn mtls_identity_at(&self, settings: &Settings, address: IpAddr) -> Option<&Identity> {
        let (identity, _) = self.pod_at(address)?.mtls_peer()?;
        (self.mtls_mode(settings, identity.namespace()) != MtlsMode::Off).then_some(identity)
    }

    /// Every address for which [`Self::mtls_identity_at`] has an answer, in order.
    pub fn mtls_peers<'a>(
        &'a self,
        settings: &'a Settings,
    ) -> impl Iterator<Item = (IpAddr, &'a Identity)> {
        let mut last = None;
        (self.pod_addresses().filter(move |address| last.replace(*address) != Some(*address)))
            .filter_map(|address| Some((address, self.mtls_identity_at(settings, address)?)))
    }

    /// Like [`Self::inbound`], for one who has no trust roots, as the agents do: the reader of a dump, say.
    pub fn asked_inbound(&self, settings: &Settings, name: &Name, node: &str) -> Inbound {
        Inbound {
            mode: self.asked_mode(settings, name.namespace()),
            ..self.inbound(settings, name, node)
        }
    }

    /// What decides the connections to a pod of this node, which need not be in the snapshot.
    pub fn inbound(&self, settings: &Settings, name: &Name, node: &str) -> Inbound {
        let pod = self.pod(name);
        let label = |key: &str| Some(pod?.labels.get(key)?.as_str());
        let policies = self.authorizations_in(name.namespace());
        let annotations = pod.map(|pod| &pod.annotations);
        Inbound {
            mode: self.mtls_mode(settings, name.namespace()),
            plaintext_ports: self.inherited(name, annotations, |o| &o.plaintext_ports).clone(),
            policies: policies.filter(|p| p.spec.pod_selector.matches(label)).cloned().collect(),
            node_addresses: self.node(node).map(|node| node.addresses.clone()).unwrap_or_default(),
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allowed => f.write_str("nothing forbids it"),
            Self::Audited(policy) => {
                write!(
                    f,
                    "AuthorizationPolicy {policy} would refuse the caller if it were enforced"
                )
            }
            Self::Refused(DenyReason::Strict) => {
                f.write_str("the mode is strict, and the caller is plaintext")
            }
            Self::Refused(DenyReason::Policy(policy)) => {
                write!(f, "AuthorizationPolicy {policy} does not allow the caller")
            }
        }
    }
}
