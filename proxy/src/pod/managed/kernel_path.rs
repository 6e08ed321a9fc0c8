//! Keeps a pod's table for the kernel path in step with the cluster and with the endpoints' estimates.
//!
//! Whatever this table lacks goes to the proxy. So a port that does not fit, or a kernel that refuses the table, costs
//! only speed.

use std::{
    collections::{BTreeMap, BTreeSet},
    error::Error,
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use rhumb_capture::{
    KernelCounter, KernelFlow, KernelPathRules, Share, kernel_flows, open_connections, open_log,
};
use rhumb_dataplane::SamplerHandle;

use super::ManagedPod;
use crate::{plan::Planner, pod::context::NodeContext};

/// The most endpoints in one pod's table. Each is a rule.
const MAX_ENDPOINTS: usize = 1000;
/// A share that has changed by this factor is written at once.
const LARGE_CHANGE: f32 = 3.0;
/// One that has changed by this factor is written once the table has stood for [`SETTLING_TIME`].
const SMALL_CHANGE: f32 = 1.2;
const SETTLING_TIME: Duration = Duration::from_millis(900);
/// Shares well under this count as equal.
const NEGLIGIBLE_SHARE: f32 = 0.0002;

type PortShares = BTreeMap<SocketAddr, Vec<Share>>;

#[derive(Default)]
pub(super) enum KernelPathState {
    /// The pod's calls are not this agent's to take: not yet, or no longer.
    #[default]
    Off,
    /// No port has needed the table.
    Empty,
    Written(Box<WrittenTable>),
    /// The kernel has refused the table. That has been reported, and is not tried again.
    Failed,
}

pub(super) struct WrittenTable {
    rules: KernelPathRules,
    /// The ports that there was no room for.
    left_out: BTreeSet<SocketAddr>,
    at: Instant,
    _sampler: SamplerHandle,
}

impl ManagedPod {
    /// The ClusterIPs and ports whose new connections the kernel balances.
    pub(crate) fn kernel_ports(&self) -> PortShares {
        self.written_table().map(|table| table.rules.ports.clone()).unwrap_or_default()
    }

    /// Whether the kernel path has made a connection that is still open.
    pub(crate) fn has_kernel_connections(&self, node: &NodeContext) -> bool {
        if self.outbound.kernel_ports.called().is_empty() {
            return false;
        }
        let flows = self.kernel_flows(node);
        // Conntrack keeps a half-closed flow long after its socket has gone.
        let with_sockets = || self.workload.netns.run_in(&node.host_netns, open_connections);
        let is_kernels =
            |ends| flows.iter().any(|flow| flow.is_open && (flow.dialled, flow.endpoint) == ends);
        !flows.is_empty() && with_sockets().into_iter().flatten().flatten().any(is_kernels)
    }

    /// Follows an update that has touched these ClusterIPs and pod addresses.
    pub(crate) fn follow_addresses(
        &mut self,
        changed: &BTreeSet<IpAddr>,
        planner: &Planner<'_>,
        node: &NodeContext,
    ) {
        let is_written = |(port, shares): (&SocketAddr, &Vec<Share>)| {
            changed.contains(&port.ip())
                || shares.iter().any(|share| changed.contains(&share.endpoint.ip()))
        };
        let is_concerned = self.written_ports().any(is_written)
            || self.outbound.kernel_ports.called().iter().any(|port| changed.contains(&port.ip()))
            || changed
                .iter()
                .any(|address| planner.declared.concerns(self.name().namespace(), *address));
        if is_concerned {
            self.plan_kernel_path(planner, node);
        }
    }

    /// Follows the estimates, and returns whether any share may go on changing. With `needs_news`, it does nothing
    /// unless there is some.
    pub(crate) fn follow_estimates(
        &mut self,
        needs_news: bool,
        planner: &Planner<'_>,
        node: &NodeContext,
    ) -> bool {
        let has_news = self.outbound.kernel_ports.take_news();
        if needs_news && !has_news {
            return false;
        }
        let (written, mut active) = (self.written_table(), self.outbound.kernel_ports.active());
        // These have yet to go back to equal shares, or hold an affinity that will end.
        let is_uneven = |shares: &[Share]| {
            shares.iter().any(|share| share.is_proxied || share.weight != shares[0].weight)
        };
        active.extend(
            self.written_ports().filter(|(_, shares)| is_uneven(shares)).map(|(port, _)| *port),
        );
        let is_settled = written.is_none_or(|table| table.at.elapsed() >= SETTLING_TIME);
        let factor = if is_settled { SMALL_CHANGE } else { LARGE_CHANGE };
        let is_outdated = |port: &SocketAddr| match (
            written.and_then(|table| table.rules.ports.get(port)),
            self.shares(*port, planner),
        ) {
            (Some(old), Some(new)) => differ(old, &new, factor),
            // One that found no room is tried again only as time passes.
            (None, Some(_)) => {
                !needs_news || written.is_none_or(|table| !table.left_out.contains(port))
            }
            (old, None) => old.is_some(),
        };
        if active.iter().any(is_outdated) {
            self.plan_kernel_path(planner, node);
        }
        !active.is_empty()
    }

    /// For a pod whose calls the live table is about to take, or goes on taking.
    pub(super) fn start_kernel_path(&mut self, planner: &Planner<'_>, node: &NodeContext) {
        if matches!(self.kernel_path, KernelPathState::Off) {
            self.kernel_path = KernelPathState::Empty;
            self.may_inherit_kernel_flows = self.is_adopted;
        }
        self.plan_kernel_path(planner, node);
    }

    /// Goes on from the connections that an earlier agent's kernel path has made, once this one's has started.
    ///
    /// It reads through the whole machine's conntrack table. So a pass writes every pod's rules first.
    pub(crate) fn adopt_kernel_flows(&mut self, planner: &Planner<'_>, node: &NodeContext) {
        if !std::mem::take(&mut self.may_inherit_kernel_flows) {
            return;
        }
        let earlier = self.kernel_flows(node);
        if !earlier.is_empty() {
            self.outbound.kernel_ports.adopt(&earlier);
            self.plan_kernel_path(planner, node);
            // The counter comes with the table.
            self.outbound.kernel_ports.connections().adopt(&earlier);
        }
    }

    /// Makes no more connections. Those that are open go on.
    pub(super) fn stop_kernel_path(&mut self) -> Result<(), rhumb_capture::Error> {
        self.kernel_path = KernelPathState::Off;
        self.outbound.kernel_ports.connections().set_counter(None);
        let name = KernelPathRules::name(self.live_id);
        if self.nftables.manages(&name) {
            self.nftables.remove(&name)?;
        }
        Ok(())
    }

    pub(super) fn plan_kernel_path(&mut self, planner: &Planner<'_>, node: &NodeContext) {
        if matches!(self.kernel_path, KernelPathState::Off | KernelPathState::Failed) {
            return;
        }
        let (mut called, active) =
            (self.outbound.kernel_ports.called(), self.outbound.kernel_ports.active());
        // A port that is in use keeps its room, or ports that cannot all fit would take turns.
        let is_written =
            |port| self.written_table().is_some_and(|table| table.rules.ports.contains_key(&port));
        called.sort_by_key(|port| !(active.contains(port) && is_written(*port)));
        let (mut ports, mut left_out, mut room) =
            (PortShares::new(), BTreeSet::new(), MAX_ENDPOINTS);
        let preloaded = planner.declared.preloaded(self.name().namespace()).into_iter();
        for port in called.iter().copied().chain(preloaded.filter(|port| !called.contains(port))) {
            match self.shares(port, planner) {
                Some(shares) if shares.len() <= room => {
                    room -= shares.len();
                    ports.insert(port, shares);
                }
                Some(_) => _ = left_out.insert(port),
                None => {}
            }
        }
        // The table has two chains that every packet passes, so a pod that cannot need it has none.
        let state = if ports.is_empty() && called.is_empty() {
            self.stop_kernel_path().map(|()| KernelPathState::Empty).map_err(Box::from)
        } else {
            self.write_kernel_path(ports, left_out, planner, node).map(KernelPathState::Written)
        };
        self.kernel_path = state.unwrap_or_else(|error| {
            tracing::warn!(pod = %self.name(), %error, "cannot balance in the kernel, so the proxy carries all its calls");
            // The kernel must not go on by rules that nobody keeps up to date.
            let _ = self.nftables.remove(&KernelPathRules::name(self.live_id));
            self.outbound.kernel_ports.connections().set_counter(None);
            KernelPathState::Failed
        });
    }

    fn write_kernel_path(
        &mut self,
        ports: PortShares,
        left_out: BTreeSet<SocketAddr>,
        planner: &Planner<'_>,
        node: &NodeContext,
    ) -> Result<Box<WrittenTable>, Box<dyn Error>> {
        let mut table = match std::mem::take(&mut self.kernel_path) {
            KernelPathState::Written(table) => table,
            _ => self.workload.netns.run_in(&node.host_netns, || self.start_sampler(node))??,
        };
        self.outbound.kernel_ports.set_written(ports.keys().copied().collect());
        table.rules.aliases = planner.aliases();
        table.rules.sources = self.addresses().to_vec();
        table.rules.ports = ports;
        table.left_out = left_out;
        table.at = Instant::now();
        self.nftables.apply_ruleset(self.network.kernel_path(&table.rules))?;
        Ok(table)
    }

    /// It runs in the pod's namespace.
    fn start_sampler(&self, node: &NodeContext) -> io::Result<Box<WrittenTable>> {
        let ports = &self.outbound.kernel_ports;
        ports.connections().set_counter(Some(KernelCounter::open(self.live_id)?));
        let serve = |log| node.workers.serve_kernel_log(log, &self.workload, ports.clone());
        let (log, _sampler) = open_log(self.live_id, serve)?;
        let (id, can_rewrite) = (self.live_id, node.can_rewrite);
        let rules = KernelPathRules { id, log, can_rewrite, ..KernelPathRules::default() };
        Ok(Box::new(WrittenTable {
            rules,
            left_out: BTreeSet::new(),
            at: Instant::now(),
            _sampler,
        }))
    }

    /// None unless the kernel would send each connection just where the proxy would.
    fn shares(&self, port: SocketAddr, planner: &Planner<'_>) -> Option<Vec<Share>> {
        let has_family = self.addresses().iter().any(|own| own.is_ipv4() == port.is_ipv4());
        if !has_family || !planner.balances(&self.plan, port) || self.own_network.has_obstacles() {
            return None;
        }
        let is_direct = |share: &Share| {
            !planner.may_translate(share.endpoint.ip())
                && !self.network.diverts(share.endpoint.ip())
        };
        self.outbound.kernel_ports.shares(port).filter(|shares| shares.iter().all(is_direct))
    }

    fn kernel_flows(&self, node: &NodeContext) -> Vec<KernelFlow> {
        let flows = self.workload.netns.run_in(&node.host_netns, kernel_flows);
        flows.ok().and_then(Result::ok).unwrap_or_default()
    }

    fn written_table(&self) -> Option<&WrittenTable> {
        match &self.kernel_path {
            KernelPathState::Written(table) => Some(table),
            _ => None,
        }
    }

    fn written_ports(&self) -> impl Iterator<Item = (&SocketAddr, &Vec<Share>)> {
        self.written_table().into_iter().flat_map(|table| &table.rules.ports)
    }
}

/// Whether some connection would go another way, or some share has changed by this factor.
fn differ(old: &[Share], new: &[Share], factor: f32) -> bool {
    let differs = |(old, new): (&Share, &Share)| {
        let ratio = (old.weight + NEGLIGIBLE_SHARE) / (new.weight + NEGLIGIBLE_SHARE);
        (old.endpoint, old.is_proxied) != (new.endpoint, new.is_proxied)
            || ratio.max(1.0 / ratio) > factor
    };
    old.len() != new.len() || old.iter().zip(new).any(differs)
}
