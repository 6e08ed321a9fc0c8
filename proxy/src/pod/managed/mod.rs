//! A pod that this agent serves: its listeners and its tables, kept as its [`Lifecycle`] says.
//!
//! The reconciler calls `apply_inbound` and then `apply_outbound` in each pass. This module does the
//! I/O, and the lifecycle makes the decisions.

mod dns;
mod kernel_path;
mod leaving;

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use rhumb_capture::{
    Aliases, BASE_TABLE, BaseRules, LogRules, Netns, OtherProxies, OwnNetwork, PodNetwork,
    forget_outdated, netlink,
    nft::{Nftables, Ports, Ruleset},
    random_log_group, remember_half_closed, route_bound_sockets,
};
use rhumb_dataplane::{DnsHandle, FlowObserver, OutboundHandle, Workload};
use rhumb_destination::{Inbound, Name, grpc::DnsRelays};
use rhumb_policy::{Identity, IpSet, MtlsMode};

use self::kernel_path::KernelPathState;
pub(crate) use self::leaving::DrainPlan;
use super::{
    context::NodeContext,
    delivery::add_loopback_rule,
    error::Error,
    flow_log::FlowLogState,
    inbound::{InboundState, plaintext_filters},
    lifecycle::{Facts, Lifecycle},
    renewal::Renewal,
    route_watch::RouteWatch,
};
use crate::{
    plan::{Planner, PodPlan},
    traffic::pod::PodTraffic,
};

/// What the pod's labels ask for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum EnrolmentMode {
    Enrolled,
    /// Its flows and lookups are reported, and none is changed.
    Observed,
}

/// All that a base table is made from. It is far cheaper to compare than the table.
#[derive(PartialEq)]
struct BaseInputs {
    plan: PodPlan,
    cluster: (Vec<Aliases>, Ports),
    network: PodNetwork,
    dns_relays: DnsRelays,
}

pub(crate) struct ManagedPod {
    pub(crate) workload: Arc<Workload>,
    pub(crate) mode: EnrolmentMode,
    pub(crate) lifecycle: Lifecycle,
    /// Where its network namespace was found.
    pub(crate) path: PathBuf,
    /// Whether it still had an earlier agent's rules when this one found it.
    pub(crate) is_adopted: bool,
    /// Whether another agent may have reset connections in it, whose conntrack entries name that one's listeners.
    pub(crate) has_foreign_resets: bool,
    /// Whether conntrack may have entries from an earlier enrolment, for connections that it did not see end.
    has_unseen_closes: bool,
    /// Whether this agent has given it the routing rule for marked packets.
    has_loopback_rule: bool,
    /// Whether an earlier agent's connections on the kernel path have yet to be looked for.
    may_inherit_kernel_flows: bool,
    /// The plan last applied.
    pub(crate) plan: PodPlan,
    /// The addresses that its base table sends as aliases now.
    pub(crate) bypassed: IpSet,
    /// What those were when its closed connections were last forgotten.
    forgotten_for: IpSet,
    pub(crate) inbound: InboundState,
    pub(crate) flow_log: FlowLogState,
    pub(crate) own_network: OwnNetwork,
    network: PodNetwork,
    route_watch: RouteWatch,
    /// What its base table was last made from.
    base_inputs: Option<BaseInputs>,
    /// Numbers this agent's tables in the pod, and its flow log. No other agent there has the same number.
    live_id: u16,
    nftables: Nftables,
    outbound: OutboundHandle,
    kernel_path: KernelPathState,
    dns: Option<DnsHandle>,
    observer: Arc<FlowObserver>,
    traffic: Arc<PodTraffic>,
    /// None until it first needs a certificate.
    renewal: Option<Renewal>,
}

impl ManagedPod {
    /// Listens in the pod, and starts conntrack there. No connection is redirected yet.
    pub(crate) fn new(
        name: &Name,
        path: &Path,
        netns: Netns,
        mode: EnrolmentMode,
        plan: &PodPlan,
        node: &NodeContext,
    ) -> Result<Self, Error> {
        let host_netns = &node.host_netns;
        if netns.id() == host_netns.id() {
            return Err(Error::HostNetwork);
        }
        let addresses = netns.addresses(host_netns)?;
        let mut nftables = netns.run_in(host_netns, Nftables::open)??;
        // The watch comes first, so that no change is missed.
        let watch = || RouteWatch::start(node.routes_changed.clone());
        let route_watch = netns.run_in(host_netns, watch)?.map_err(rhumb_capture::Error::Route)?;
        let network = netns.run_in(host_netns, PodNetwork::current)??;
        let workload =
            Workload::new(name.clone(), netns, host_netns, &node.records, node.peers.clone());
        let workload = Arc::new(workload.map_err(Error::Listen)?);
        workload.addresses.store(addresses.into());
        let listen = || {
            route_bound_sockets(&netlink::Socket::route()?)?;
            node.workers.serve_outbound(&workload)
        };
        let outbound = workload.netns.run_in(host_netns, listen)?.map_err(Error::Listen)?;
        // A base table left by an earlier agent stays in force until it is replaced.
        let tables = nftables.tables()?;
        let is_adopted = tables.contains_key(BASE_TABLE);
        if !is_adopted {
            nftables.apply(conntrack_only(node).table())?;
        }
        // In an adopted pod conntrack has been running, and knows the UDP flows already.
        let has_unknown_flows =
            !is_adopted && !plan.bypass.is_empty() && workload.netns.has_udp_sockets(host_netns)?;
        let lifecycle = Lifecycle::new(Instant::now(), has_unknown_flows);
        let is_observed = mode == EnrolmentMode::Observed;
        if !is_observed {
            // A kernel that lacks the module for this has been reported.
            let _ = workload.netns.run_in(host_netns, remember_half_closed)?;
        }
        if is_adopted && !is_observed {
            // The earlier agent may have given it an alias a moment ago.
            workload.last_alias_at.store(Some(Instant::now().into()));
        }
        let observer =
            FlowObserver::new(name.clone(), is_observed, node.taps.clone(), node.findings.clone());
        let is_free = |id: &u16| !tables.keys().any(|name| name.ends_with(&format!("_{id}")));
        let live_id = std::iter::repeat_with(random_log_group).find(is_free).unwrap_or_default();
        let inbound = InboundState::new(workload.clone(), network.clone(), &nftables, node)?;
        let traffic = PodTraffic::start(
            &workload,
            &outbound.kernel_ports,
            inbound.config.subscribe(),
            (&mut nftables, live_id),
            host_netns,
        );
        let mut pod = Self {
            inbound,
            traffic: node.traffic.watch(traffic),
            own_network: OwnNetwork::default(),
            network,
            route_watch,
            base_inputs: None,
            live_id,
            workload,
            mode,
            lifecycle,
            path: path.into(),
            is_adopted,
            has_foreign_resets: is_adopted,
            has_unseen_closes: !is_adopted,
            has_loopback_rule: false,
            may_inherit_kernel_flows: false,
            plan: PodPlan::default(),
            bypassed: IpSet::default(),
            forgotten_for: IpSet::default(),
            flow_log: FlowLogState::default(),
            nftables,
            outbound,
            kernel_path: KernelPathState::default(),
            dns: None,
            observer: observer.into(),
            renewal: None,
        };
        pod.inspect_own_network(node);
        Ok(pod)
    }

    /// Looks at what the pod has done to its own network. If that cannot be read, the last findings stand.
    /// Returns whether its tables have to follow.
    pub(crate) fn inspect_own_network(&mut self, node: &NodeContext) -> bool {
        let findings = |own: &OwnNetwork| [own.has_obstacles(), own.may_forward_callers()];
        let before = findings(&self.own_network);
        let has_addresses = !self.addresses().is_empty();
        if let Err(error) = self.own_network.refresh(
            &self.workload.netns,
            &node.host_netns,
            &self.nftables,
            has_addresses,
        ) {
            tracing::debug!(pod = %self.name(), %error, "cannot read the pod's own rules");
        }
        self.own_network.is_sandboxed || findings(&self.own_network) != before
    }

    /// Reads the pod's links and routes again if they have changed, and returns whether its tables have to follow.
    pub(crate) fn refresh_network(&mut self, node: &NodeContext) -> bool {
        if !self.route_watch.take_change() {
            return false;
        }
        let found = self.workload.netns.run_in(&node.host_netns, PodNetwork::current).flatten();
        if found.is_err() {
            self.route_watch.keep_change();
        }
        let Some(network) = found.ok().filter(|network| *network != self.network) else {
            return false;
        };
        self.inbound.network = network.clone();
        self.network = network;
        true
    }

    pub(crate) fn name(&self) -> &Name {
        &self.workload.name
    }

    /// The addresses of its interfaces, which are known before the API shows them.
    pub(crate) fn addresses(&self) -> Arc<Vec<IpAddr>> {
        self.workload.addresses.load_full()
    }

    /// Whether its path still leads to the namespace that was enrolled.
    pub(crate) fn is_current(&self) -> bool {
        self.workload.netns.is_at(&self.path)
    }

    pub(crate) fn captures_dns(&self) -> bool {
        self.dns.is_some()
    }

    /// Who it accepts mTLS as, if it does and means to go on.
    pub(crate) fn identity(&self) -> Option<Identity> {
        let credentials = self.workload.tls.credentials.load_full()?;
        self.lifecycle.offers_mtls().then(|| credentials.identity.clone())
    }

    /// Whether its rules call for mTLS, and it does not speak it yet.
    pub(crate) fn lacks_mtls(&self) -> bool {
        self.inbound.rules().mode != MtlsMode::Off && self.identity().is_none()
    }

    /// Whether its first request for a certificate is still unanswered.
    pub(crate) fn is_certificate_pending(&self) -> bool {
        self.renewal.as_ref().is_some_and(Renewal::is_pending)
    }

    /// Why it should speak mTLS and cannot.
    pub(crate) fn certificate_error(&self) -> Option<String> {
        if self.inbound.rules().mode == MtlsMode::Off || self.lifecycle.awaits_certificate() {
            return None;
        }
        let what = match &*self.workload.tls.credentials.load() {
            None => "it has no certificate",
            Some(held) if held.expires.elapsed().is_ok() => "its certificate has expired",
            Some(_) => return None,
        };
        Some(match self.renewal.as_ref().and_then(Renewal::error) {
            Some(why) => format!("{what}: {why}"),
            None => format!("{what} yet"),
        })
    }

    /// While this is set, the tables that outlive an agent are left to another writer.
    pub(crate) fn set_standby(&mut self, is_standby: bool) {
        self.nftables.set_standby(is_standby);
    }

    /// Puts back the tables that someone has changed, and returns their names.
    pub(crate) fn repair(&mut self) -> Result<Vec<String>, Error> {
        Ok(self.nftables.repair()?)
    }

    /// Whether something has changed that no update of the snapshot tells of.
    pub(crate) fn needs_reconcile(&self, node: &NodeContext) -> bool {
        let is_logged_in_vain = self.flow_log.logs_outbound()
            && self.mode == EnrolmentMode::Enrolled
            && !node.taps.is_tapped(self.name());
        is_logged_in_vain || self.inbound.has_new_delivery_table(&self.nftables)
    }

    /// Moves the lifecycle on, and then puts the inbound rules in force unless it says to wait.
    ///
    /// `is_certificate_pending` is whether there is a request that this pod should wait for.
    pub(crate) fn apply_inbound(
        &mut self,
        rules: &Inbound,
        is_certificate_pending: bool,
        planner: &Planner<'_>,
        node: &NodeContext,
        now: Instant,
    ) -> Result<(), Error> {
        let wants_mtls = rules.mode != MtlsMode::Off;
        self.lifecycle
            .advance(now, Facts { wants_mtls, is_certificate_pending, ..self.facts(planner) });
        if self.lifecycle.awaits_certificate() {
            if self.renewal.is_none() {
                self.renewal = Some(Renewal::start(&self.workload, node));
            }
            return Ok(());
        }
        self.observer.refresh_taps();
        self.traffic.follow(planner.snapshot);
        self.apply_flow_log(rules, self.observer.is_active(), node);
        let enforced = self.inbound.enforce(rules, &mut self.nftables, node);
        // An mTLS call that the pod's own NAT sends on is marked before any delivery.
        let may_forward = self.network.may_have_guests || self.own_network.may_forward_callers();
        if wants_mtls && may_forward {
            self.ensure_loopback_rule(node)?;
        }
        // The filters come first, so that no caller is let in by an older rule.
        let had_mtls = self.workload.has_mtls();
        let result = self.follow_mtls_state(enforced, node);
        // The pass may fail before it comes to the pod's own calls, which must not stay in plaintext.
        if self.workload.has_mtls() != had_mtls {
            self.plan_kernel_path(planner, node);
        }
        result
    }

    /// Writes the rules for the pod's own calls. `neighbours` are this agent's pods that accept mTLS.
    pub(crate) fn apply_outbound(
        &mut self,
        plan: &PodPlan,
        neighbours: &Ports,
        planner: &Planner<'_>,
        node: &NodeContext,
    ) -> Result<(), Error> {
        self.plan = plan.clone();
        let is_serving = !self.lifecycle.is_draining();
        if is_serving {
            let neighbours = self.lifecycle.offers_mtls().then_some(neighbours);
            let live = planner.live(plan, self.live_id, &self.outbound.listeners, neighbours);
            self.start_kernel_path(planner, node);
            self.apply_owned(self.network.live(live, plan.has_socket_balancer), node)?;
        }
        // A tap needs the names too. Where there is no overlap rule, capture changes no answer.
        let captures_dns =
            plan.captures_dns || (self.observer.is_active() && !planner.is_dns(self.name()));
        // DNS is captured before an exclusion starts, and released only after it has ended. In between,
        // a Service's name would resolve to an address that leads out of the cluster.
        if captures_dns && is_serving {
            self.capture_dns(node)?;
        }
        self.apply_base(plan, planner, node)?;
        if captures_dns { Ok(()) } else { self.release_dns(None) }
    }

    fn facts(&self, planner: &Planner<'_>) -> Facts {
        Facts {
            has_certificate: self.workload.tls.credentials.load().is_some(),
            is_announced: planner.snapshot.pod(self.name()).is_some_and(|pod| pod.accepts_mtls),
            ..Facts::default()
        }
    }

    /// Starts or stops accepting mTLS as the lifecycle says, if `filters` were written, and tells the workers.
    fn follow_mtls_state(
        &mut self,
        filters: Result<(), Error>,
        node: &NodeContext,
    ) -> Result<(), Error> {
        let result = filters.and_then(|()| match self.lifecycle.accepts_mtls() {
            true => self.inbound.start_accepting(&mut self.nftables, node),
            false => self.inbound.stop_accepting(&mut self.nftables),
        });
        if self.lifecycle.accepts_mtls() && !self.inbound.is_accepting(&self.nftables) {
            self.lifecycle.accept_failed();
        }
        // The last requests of a draining pod go as its earlier ones did.
        if !self.lifecycle.is_draining() {
            self.workload.set_mtls_enabled(self.lifecycle.offers_mtls());
        }
        self.inbound.set_phase(self.lifecycle.inbound_phase());
        result
    }

    fn ensure_loopback_rule(&mut self, node: &NodeContext) -> Result<(), Error> {
        if !self.has_loopback_rule {
            add_loopback_rule(&self.workload, &node.host_netns)?;
            self.has_loopback_rule = true;
        }
        Ok(())
    }

    /// Writes a table that hands the pod's calls or lookups to this agent.
    fn apply_owned(&mut self, ruleset: Ruleset, node: &NodeContext) -> Result<(), Error> {
        let ruleset = node.shared_sets.bind(ruleset, &self.nftables).map_err(Error::Program)?;
        Ok(self.nftables.apply_ruleset(ruleset)?)
    }

    fn apply_base(
        &mut self,
        plan: &PodPlan,
        planner: &Planner<'_>,
        node: &NodeContext,
    ) -> Result<(), Error> {
        let inputs = Some(BaseInputs {
            plan: plan.clone(),
            cluster: planner.base_inputs(),
            network: self.network.clone(),
            dns_relays: node.dns_relays.clone(),
        });
        let is_written = self.base_inputs.take() == inputs && self.nftables.manages(BASE_TABLE);
        if !is_written {
            self.write_base(plan, planner, node)?;
        }
        self.base_inputs = inputs;
        self.bypassed = plan.bypass.clone();
        Ok(())
    }

    fn write_base(
        &mut self,
        plan: &PodPlan,
        planner: &Planner<'_>,
        node: &NodeContext,
    ) -> Result<(), Error> {
        let refuse_lookups = plan.has_overlap_rule && node.refuse_lookups;
        let base = BaseRules { refuse_lookups, ..planner.base(plan, node.host_netns.id()) };
        let others = OtherProxies {
            has_other_mesh: plan.sidecar,
            has_socket_balancer: plan.has_socket_balancer,
        };
        Ok(self.nftables.apply_ruleset(self.network.base(base, others, &node.dns_relays))?)
    }

    fn apply_flow_log(&mut self, rules: &Inbound, outbound: bool, node: &NodeContext) {
        let id = self.live_id;
        let start_reader = || {
            let (workload, observer) = (self.workload.clone(), self.observer.clone());
            let serve = || {
                node.workers.serve_flow_log(id, workload, observer, self.inbound.config.subscribe())
            };
            Ok(self.workload.netns.run_in(&node.host_netns, serve)??)
        };
        let log = LogRules { id, gates: plaintext_filters(rules), outbound };
        self.flow_log.apply(
            &self.workload.name,
            log,
            &self.network,
            &mut self.nftables,
            start_reader,
        );
    }

    /// Forgets the closed connections to addresses that have led to their other owner since this was last called,
    /// any that another agent has reset, and any that ended while the pod was out of the mesh.
    ///
    /// It reads through the whole machine's conntrack table. So a pass writes every pod's rules first.
    pub(crate) fn forget_outdated(&mut self, node: &NodeContext) {
        let before = std::mem::replace(&mut self.forgotten_for, self.bypassed.clone());
        let resets = std::mem::take(&mut self.has_foreign_resets);
        let own = if std::mem::take(&mut self.has_unseen_closes) {
            self.addresses()
        } else {
            Arc::default()
        };
        let has_changed = |address| before.contains(address) != self.bypassed.contains(address);
        if (resets || !own.is_empty() || before != self.bypassed)
            && let Ok(Err(error)) = self
                .workload
                .netns
                .run_in(&node.host_netns, || forget_outdated(has_changed, resets, &own))
        {
            tracing::warn!(pod = %self.name(), %error, "cannot forget closed connections");
        }
    }
}

/// A base table that translates nothing, and only keeps conntrack and NAT running.
fn conntrack_only(node: &NodeContext) -> BaseRules {
    BaseRules { node: node.host_netns.id(), ..BaseRules::default() }
}
