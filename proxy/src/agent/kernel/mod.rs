//! Keeps the node's and its pods' tables in step with the view.

mod departures;
mod inspection;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    path::Path,
    sync::Arc,
    time::Duration,
};

use rhumb_capture::{
    Error, LeaderLock, MASQUERADE_TABLE, Netns, NodeRules, Unsupported, can_cloak,
    kube_proxy_uses_iptables, masquerade_table,
    nft::{Nftables, Port, Ports},
};
use rhumb_destination::{Inbound, Name};
use rhumb_policy::{IpSet, MtlsMode};
use tokio::time::{Instant, timeout_at};

use super::{
    member::{self, Member, Surroundings},
    reception::gates,
    roll::Wanted,
};
use crate::{
    mtls::Anchors,
    plan::{Planner, PodPlan},
};

/// How long conntrack runs in a pod before NAT starts, so that busy UDP flows keep their host.
const UDP_NOTICE: Duration = Duration::from_millis(500);
/// How long new members wait for certificates, so that their first calls have mTLS.
const CERTIFICATE_WAIT: Duration = Duration::from_secs(2);

const NEEDS_CLOAK: &str = "kube-proxy refuses excluded addresses of Services with no endpoints, and in \
    nftables mode the whole Service range; `cloak` (--cloak) gets past that, and hides those flows' \
    destination from NetworkPolicy";
const CANNOT_CLOAK: &str = "kube-proxy will refuse some excluded addresses, and the cloak cannot work \
    here: this kernel lets no rule rewrite a packet in a user namespace";

pub(super) struct Kernel {
    site: Surroundings,
    node: Nftables,
    /// The node's name, and what its interfaces have.
    name: String,
    addresses: Vec<IpAddr>,
    leader_lock: LeaderLock,
    /// Whether a newer agent keeps what outlives them both. This one then only carries traffic.
    pub(super) superseded: bool,
    /// Whether another agent was here at the last look, whose pods could not be judged abandoned.
    had_company: bool,
    /// Whether abandoned pods are still to be looked for.
    owes_release: bool,
    iptables: bool,
    can_cloak: bool,
    pub(super) members: BTreeMap<Name, Member>,
    /// Former members whose connections are still open.
    leaving: Vec<Member>,
    pub(super) unsupported: Option<Unsupported>,
    /// The pods that should be members in good order and are not, with the reason.
    pub(super) failures: BTreeMap<Name, String>,
    /// The members, and the failures, that are only to be observed.
    pub(super) observed: BTreeSet<Name>,
    /// Why kube-proxy will refuse some of what the members exclude, if it will.
    cloak_warning: Option<&'static str>,
}

impl Kernel {
    /// No flow is touched yet.
    pub(super) fn open(
        name: String,
        leader_lock: LeaderLock,
        site: Surroundings,
    ) -> Result<Self, Error> {
        let node = Nftables::open()?;
        Ok(Self {
            name,
            addresses: site.host_netns.addresses(&site.host_netns)?,
            site,
            superseded: leader_lock.is_superseded(),
            owes_release: false,
            had_company: leader_lock.has_peer_agent(),
            leader_lock,
            iptables: kube_proxy_uses_iptables(&node),
            can_cloak: can_cloak(&node),
            unsupported: Unsupported::detect(&node),
            leaving: Vec::new(),
            node,
            members: BTreeMap::new(),
            failures: BTreeMap::new(),
            observed: BTreeSet::new(),
            cloak_warning: None,
        })
    }

    /// Takes over from any older agent.
    pub(super) fn lead(&mut self) -> Result<(), Error> {
        self.leader_lock.claim().map(|()| self.superseded = false)
    }

    /// Whether this agent has failed to enrol a pod that an older one still serves.
    pub(super) fn leaves_to_older(&self, pod: &Name) -> bool {
        self.had_company && self.failures.contains_key(pod)
    }

    /// Enrols the `wanted` pods, and writes whatever differs. An error is the node's, not a pod's.
    pub(super) async fn sync(
        &mut self,
        planner: &Planner<'_>,
        wanted: &Wanted,
    ) -> Result<(), Error> {
        self.look_around();
        self.dismiss(planner, wanted);
        self.masquerade(planner)?;
        let lost = wanted.lost.iter().map(|name| (name.clone(), member::Error::Lost.to_string()));
        let mut failures: BTreeMap<_, _> = lost.collect();
        let selects_pods =
            planner.config.policies.iter().any(|policy| !policy.spec.pod_selector.is_empty());
        let mut plans = BTreeMap::new();
        let mut has_udp_flows = false;
        for (name, path) in &wanted.found {
            if selects_pods && planner.snapshot.pod(name).is_none() {
                failures.insert(name.clone(), member::Error::Unlisted.to_string());
            }
            let is_observed = wanted.observed.contains(name);
            let mut plan = if is_observed { planner.observed_pod(name) } else { planner.pod(name) };
            // Without the cloak some flows are refused. Without the rest, they reach the wrong host.
            if !self.can_cloak {
                plan.cloak = IpSet::default();
            }
            if !self.members.contains_key(name) {
                match self.admit(name, path, is_observed) {
                    Ok(udp) => has_udp_flows |= udp && !plan.bypass.is_empty(),
                    Err(error) => drop(failures.insert(name.clone(), error.to_string())),
                }
            }
            plans.insert(name, plan);
        }
        self.receive(planner, &plans, &mut failures).await;
        let neighbours = self.neighbours();
        if has_udp_flows {
            tokio::time::sleep(UDP_NOTICE).await;
        }
        // The node must know an alias before a pod sends it, and guards an address only after.
        self.write_node(planner, &plans)?;
        for (name, member) in &mut self.members {
            // It would send plaintext where the older agent sends mTLS.
            if let Some(fault) = member.reception.fault().filter(|_| self.had_company) {
                failures.insert(name.clone(), member::Error::Uncertified(fault).to_string());
            } else if let Some(Err(error)) =
                plans.get(name).map(|plan| member.apply(planner, (plan, &neighbours), &self.site))
            {
                failures.insert(name.clone(), error.to_string());
            }
        }
        self.write_node(planner, &plans)?;
        for (pod, error) in
            failures.iter().filter(|(pod, error)| self.failures.get(pod) != Some(error))
        {
            let what = if wanted.observed.contains(pod) { "observe" } else { "enrol" };
            tracing::error!(%pod, error, "cannot {what} the pod");
        }
        self.observed.clone_from(&wanted.observed);
        self.failures = failures;
        let lacks_cloak = plans.values().any(|plan| planner.lacks_cloak(plan, self.iptables));
        self.cloak_warning =
            lacks_cloak.then_some(if self.can_cloak { NEEDS_CLOAK } else { CANNOT_CLOAK });
        Ok(())
    }

    /// Puts the members' inbound rules in force, with certificates if they come soon.
    async fn receive(
        &mut self,
        planner: &Planner<'_>,
        plans: &BTreeMap<&Name, PodPlan>,
        failures: &mut BTreeMap<Name, String>,
    ) {
        let settings = &planner.config.settings;
        let anchors =
            Anchors { trust: settings.trust.clone(), domain: settings.trust_domain.clone() };
        let anchors = Some(anchors).filter(|anchors| !anchors.trust.roots.is_empty());
        self.site.anchors.send_if_modified(|old| std::mem::replace(old, anchors) != *old);
        let rules = |name: &Name| {
            // Another mesh's sidecar decides what reaches its pod.
            if plans.get(name).is_none_or(|plan| plan.sidecar || plan.observed) {
                return Inbound { mode: MtlsMode::Off, ..Inbound::default() };
            }
            let mut rules = planner.snapshot.inbound(settings, name, &self.name);
            // A probe comes from whichever of them is on the way to the pod, such as a bridge's.
            rules.node_addresses.extend(&self.addresses);
            rules
        };
        let mutual = self.members.iter_mut().filter(|(name, _)| rules(name).mode != MtlsMode::Off);
        let applications: Vec<_> = mutual
            .filter_map(|(_, member)| member.reception.apply_for_certificate(&self.site))
            .collect();
        let deadline = Instant::now() + CERTIFICATE_WAIT;
        for application in applications {
            let _ = timeout_at(deadline, application).await;
        }
        for (name, member) in &mut self.members {
            if let Err(error) = member.receive(rules(name), planner, &self.site) {
                failures.insert(name.clone(), error.to_string());
            }
        }
        for former in &mut self.leaving {
            former.reception.follow(self.members.get(&former.caller.name).map(|m| &m.reception));
        }
    }

    /// Tells the workers which members accept mTLS, and returns their addresses.
    fn neighbours(&self) -> Ports {
        let mut local = HashMap::new();
        for member in self.members.values() {
            let identity = member.reception.identity();
            local.extend(member.addresses().iter().filter_map(|&a| Some((a, identity.clone()?))));
        }
        let addresses = Arc::new(local.keys().copied().map(Port::host).collect());
        self.site.peers.local.store(local.into());
        addresses
    }

    pub(super) fn host_netns(&self) -> &Netns {
        &self.site.host_netns
    }

    /// What the operator should know about this node.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.unsupported
            .map(|plane| plane.to_string())
            .or(self.cloak_warning.map(String::from))
            .into_iter()
    }

    fn masquerade(&mut self, planner: &Planner<'_>) -> Result<(), Error> {
        match planner.config.settings.masquerade.as_ref().map(|masquerade| &masquerade.destinations)
        {
            Some(Some(cidrs)) => self.node.apply(masquerade_table(
                cidrs.iter().map(|cidr| **cidr).collect::<IpSet>().ranges().collect(),
            )),
            Some(None) => Ok(()),
            None if !self.superseded && self.node.tables()?.contains_key(MASQUERADE_TABLE) => {
                self.node.remove(MASQUERADE_TABLE).map(drop)
            }
            None => Ok(()),
        }
    }

    /// Makes a pod a member, and says whether it has UDP sockets.
    fn admit(
        &mut self,
        name: &Name,
        path: &Path,
        is_observed: bool,
    ) -> Result<bool, member::Error> {
        let netns = Netns::open(path)?;
        if let Some((other, _)) =
            self.members.iter().find(|(_, m)| m.caller.netns.id() == netns.id())
        {
            return Err(member::Error::Shared(other.clone()));
        }
        let has_udp = netns.has_udp_sockets(&self.site.host_netns)?;
        let mut member = Member::new(name, path, (netns, is_observed), &self.site)?;
        member.defer(self.superseded);
        let what = if is_observed { "observing" } else { "enrolling" };
        tracing::info!(pod = %name, addresses = ?member.addresses(), "{what}");
        self.members.insert(name.clone(), member);
        Ok(has_udp)
    }

    fn write_node(
        &mut self,
        planner: &Planner<'_>,
        plans: &BTreeMap<&Name, PodPlan>,
    ) -> Result<(), Error> {
        let enrolled = |name: &Name| plans.get(name).filter(|plan| !plan.observed);
        let pods = (self.members.iter())
            .filter_map(|(name, m)| Some((m.addresses(), enrolled(name)?, &m.bypassed)));
        let former = self.leaving.iter().filter(|member| {
            let name = &member.caller.name;
            member.holds_aliases() && !(self.members.contains_key(name) && enrolled(name).is_some())
        });
        let pods: Vec<_> =
            pods.chain(former.map(|m| (m.addresses(), &m.plan, &m.bypassed))).collect();
        let pods =
            pods.iter().map(|(addresses, plan, bypassed)| (&addresses[..], *plan, *bypassed));
        // Under IPVS an alias would lead to the Service. With no pods, the node refuses them all.
        let pods = pods.filter(|_| self.unsupported != Some(Unsupported::Ipvs));
        let gated = self.members.values().filter_map(|member| {
            let rules = Inbound {
                node_addresses: Vec::new(),
                ..(*member.reception.orders.borrow().rules).clone()
            };
            let addresses = member.addresses().iter().map(|&address| address..=address).collect();
            Some((addresses, gates(&rules)))
                .filter(|(_, gates)| gates.iter().any(|gate| gate.enforced))
        });
        self.node.apply(
            NodeRules {
                gated: gated.collect(),
                sets_window: self.site.sets_window,
                ..planner.node(pods, self.iptables)
            }
            .table(),
        )
    }
}
