//! What reaches one pod: its plaintext filters, its mTLS listeners, and the workers' config.
//!
//! The same rules are enforced in two places. Workers check mTLS callers. Plaintext never meets the agent,
//! so for that the rules are compiled to nftables.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use rhumb_capture::{
    DELIVERY_TABLE, INBOUND_TABLE, InboundRules, PlaintextFilter, PodNetwork, accepting_table,
    close_accepted, close_masqueraded, delivery_table, hide_source_ports, nft::Nftables,
};
use rhumb_dataplane::{
    HandoverKey, InboundConfig, InboundHandle, InboundPhase, Publisher, Workload,
};
use rhumb_destination::{Decision, Inbound};
use rhumb_policy::MtlsMode;

use super::{context::NodeContext, error::Error};

pub(crate) struct InboundState {
    workload: Arc<Workload>,
    pub(crate) network: PodNetwork,
    pub(crate) config: Publisher<InboundConfig>,
    /// None until the pod first accepts mTLS.
    listeners: Option<InboundHandle>,
    /// Whether the pod has the table for its filters. Once it does, that must be kept true, if only by
    /// emptying it.
    has_filter_table: bool,
    hides_source_ports: bool,
}

impl InboundState {
    /// Takes over whatever tables an earlier agent left in the pod.
    pub(crate) fn new(
        workload: Arc<Workload>,
        network: PodNetwork,
        nftables: &Nftables,
        node: &NodeContext,
    ) -> Result<Self, Error> {
        let tables = nftables.tables()?;
        workload.has_delivery_table.store(tables.contains_key(DELIVERY_TABLE), Relaxed);
        let has_filter_table = tables.contains_key(INBOUND_TABLE);
        Ok(Self {
            workload,
            network,
            config: Publisher::default(),
            listeners: None,
            has_filter_table,
            hides_source_ports: node.hides_source_ports,
        })
    }

    /// The rules that the workers go by.
    pub(crate) fn rules(&self) -> Arc<Inbound> {
        self.config.load().rules.clone()
    }

    /// Puts `rules` in force for mTLS and plaintext, and closes the open connections that they forbid.
    pub(crate) fn enforce(
        &mut self,
        rules: &Inbound,
        nftables: &mut Nftables,
        node: &NodeContext,
    ) -> Result<(), Error> {
        let is_changed = *self.rules() != *rules;
        self.authorize_by(rules);
        self.write_tables(rules, nftables)?;
        if is_changed && plaintext_filters(rules).iter().any(|filter| filter.enforced) {
            self.close_forbidden(rules, node)?;
        }
        Ok(())
    }

    /// Has the workers check the pod's mTLS connections by `rules`, the open ones included.
    pub(crate) fn authorize_by(&self, rules: &Inbound) {
        let config = self.config.load();
        if *config.rules != *rules {
            self.config.publish(InboundConfig { rules: Arc::new(rules.clone()), ..**config });
        }
    }

    pub(crate) fn set_phase(&self, phase: InboundPhase) {
        let config = self.config.load();
        if config.phase != phase {
            self.config.publish(InboundConfig { phase, ..InboundConfig::clone(&config) });
        }
    }

    /// Has the workers move the pod's open connections to this agent, or to none.
    pub(crate) fn set_successor(&self, successor: Option<HandoverKey>) {
        let config = self.config.load();
        if config.successor != successor {
            self.config.publish(InboundConfig { successor, ..InboundConfig::clone(&config) });
        }
    }

    /// Writes the tables that outlive the agent.
    pub(crate) fn write_tables(
        &mut self,
        rules: &Inbound,
        nftables: &mut Nftables,
    ) -> Result<(), Error> {
        let filters = plaintext_filters(rules);
        self.has_filter_table |= rules.mode != MtlsMode::Off || !filters.is_empty();
        if self.has_filter_table {
            let mut ruleset = self.network.inbound(InboundRules { gates: filters });
            if self.hides_source_ports {
                hide_source_ports(&mut ruleset);
            }
            nftables.apply_ruleset(ruleset)?;
        }
        if self.workload.has_delivery_table.load(Relaxed) {
            nftables.apply(delivery_table())?;
        }
        Ok(())
    }

    /// Whether the pod has got its delivery table since [`Self::write_tables`] last ran.
    pub(crate) fn has_new_delivery_table(&self, nftables: &Nftables) -> bool {
        self.workload.has_delivery_table.load(Relaxed) && !nftables.manages(DELIVERY_TABLE)
    }

    /// Redirects marked SYNs to the workers, who start to listen if they have not yet.
    pub(crate) fn start_accepting(
        &mut self,
        nftables: &mut Nftables,
        node: &NodeContext,
    ) -> Result<(), Error> {
        let handle = match &self.listeners {
            Some(handle) => handle,
            None => {
                let listen = || node.workers.serve_inbound(&self.workload, &self.config);
                let handle = self.workload.netns.run_in(&node.host_netns, listen)?;
                self.listeners.insert(handle.map_err(Error::Listen)?)
            }
        };
        Ok(nftables.apply_ruleset(self.network.accepting(&handle.listeners))?)
    }

    /// Removes the redirect, so that marked SYNs are refused. Open connections go on.
    pub(crate) fn stop_accepting(&self, nftables: &mut Nftables) -> Result<(), Error> {
        if let Some(table) = self.redirect_table().filter(|table| nftables.manages(table)) {
            nftables.remove(&table)?;
        }
        Ok(())
    }

    /// Whether marked SYNs are redirected to the workers now.
    pub(crate) fn is_accepting(&self, nftables: &Nftables) -> bool {
        self.redirect_table().is_some_and(|table| nftables.manages(&table))
    }

    fn redirect_table(&self) -> Option<String> {
        self.listeners.as_ref().map(|handle| accepting_table(&handle.listeners).name)
    }

    /// Whether the workers have finished with the pod's inbound connections.
    pub(crate) fn is_drained(&self) -> bool {
        self.listeners.as_ref().is_none_or(InboundHandle::is_drained)
    }

    /// Closes the plaintext connections that `rules` forbid. The workers do the same for mTLS.
    fn close_forbidden(&self, rules: &Inbound, node: &NodeContext) -> Result<(), Error> {
        let pod = &self.workload.name;
        let forbids =
            |source, port| matches!(rules.authorize(None, source, port), Decision::Refused(_));
        let direct = self.workload.netns.run_in(&node.host_netns, || close_accepted(forbids))?;
        let strictly = rules.for_masqueraded();
        let forbids =
            |source, port| matches!(strictly.authorize(None, source, port), Decision::Refused(_));
        let masqueraded = close_masqueraded(
            &self.workload.netns,
            &node.host_netns,
            &rules.node_addresses,
            forbids,
        )?;
        match direct.and_then(|count| Ok(count + masqueraded?)) {
            Ok(0) => {}
            Ok(count) => {
                tracing::warn!(%pod, count, "closed plaintext connections that are now forbidden")
            }
            Err(error) => {
                tracing::warn!(%pod, %error, "cannot close forbidden connections, so they stay open; this needs a kernel with \
                CONFIG_INET_DIAG_DESTROY")
            }
        }
        Ok(())
    }
}

/// Rules that let everyone in, and ask for no mTLS.
pub(crate) fn no_rules() -> Inbound {
    Inbound { mode: MtlsMode::Off, ..Inbound::default() }
}

/// Rules that let everyone in, and keep whatever mTLS these have.
pub(crate) fn opened(rules: &Inbound) -> Inbound {
    Inbound { mode: rules.mode.min(MtlsMode::Permissive), ..Inbound::default() }
}

/// What `rules` mean for plaintext, in the form that nftables takes.
pub(crate) fn plaintext_filters(rules: &Inbound) -> Vec<PlaintextFilter> {
    let filters = rules.plaintext_rules().into_iter().map(|rule| PlaintextFilter {
        ports: rule.ports,
        allowed: rule.allowed.ranges().collect(),
        enforced: matches!(rule.otherwise, Decision::Refused(_)),
    });
    filters.collect()
}
