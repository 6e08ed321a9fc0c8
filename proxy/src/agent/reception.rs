//! What reaches one enrolled pod: its certificate, its mTLS listeners and its gates.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use rhumb_capture::{
    DELIVERY_TABLE, INBOUND_TABLE, InboundRules, PlaintextFilter, accepting_table, close_accepted,
    delivery_table, netlink, nft::Nftables, route_to_loopback,
};
use rhumb_destination::{Decision, Inbound};
use rhumb_policy::{Identity, MtlsMode};
use tokio::{sync::watch, time::Instant};

use super::member::{Error, Surroundings};
use crate::{
    caller::Caller,
    lock,
    mtls::{
        Renewal,
        inbound::{Orders, Phase},
    },
};

/// How long a pod goes on accepting mTLS once the snapshot no longer says that it does, for the
/// agents that are a little behind. The second is the most that it waits for the snapshot.
const GRACE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(30));

pub(super) struct Reception {
    pub(super) caller: Arc<Caller>,
    pub(super) orders: watch::Sender<Orders>,
    renewal: Option<Renewal>,
    /// Empty until the pod first has a certificate.
    listeners: Vec<SocketAddr>,
    /// Whether marked SYNs go to the listeners.
    is_open: bool,
    /// While it is open and no longer wanted, since when, and when it was last announced.
    leaving: Option<(Instant, Instant)>,
    /// Whether the pod has the table for its gates, which must be emptied when it has none.
    has_table: bool,
    /// Whether the table that a worker wrote for deliveries is being kept in repair.
    keeps_deliveries: bool,
    /// Whether its orders are a later member's rules, since its pod has left and come back.
    follows: bool,
}

impl Reception {
    pub(super) fn new(caller: Arc<Caller>, nftables: &Nftables) -> Result<Self, Error> {
        let tables = nftables.tables()?;
        *lock(&caller.has_deliveries) = tables.contains_key(DELIVERY_TABLE);
        Ok(Self {
            keeps_deliveries: false,
            follows: false,
            caller,
            orders: watch::Sender::new(Orders { rules: Arc::default(), phase: Phase::Serving }),
            renewal: None,
            listeners: Vec::new(),
            is_open: false,
            leaving: None,
            has_table: tables.contains_key(INBOUND_TABLE),
        })
    }

    /// Starts to get certificates, and returns what tells when the first attempt has ended.
    pub(super) fn apply_for_certificate(
        &mut self,
        site: &Surroundings,
    ) -> Option<impl Future + use<>> {
        if self.renewal.is_some() {
            return None;
        }
        let (Caller { name, record, .. }, from) =
            (&*self.caller, (site.signer.clone(), site.anchors.subscribe()));
        let renewal = Renewal::start(name.clone(), record.clone(), from, site.certified.clone());
        let mut outcome = self.renewal.insert(renewal).outcome.clone();
        Some(async move { drop(outcome.wait_for(Option::is_some).await) })
    }

    /// Who it accepts mTLS as, if it does and means to go on.
    pub(super) fn identity(&self) -> Option<Identity> {
        let credentials = self.caller.record.credentials.load();
        Some(
            credentials
                .as_ref()
                .filter(|_| self.is_open && self.leaving.is_none())?
                .identity
                .clone(),
        )
    }

    /// Why it should speak mTLS and cannot.
    pub(super) fn fault(&self) -> Option<String> {
        if self.orders.borrow().rules.mode == MtlsMode::Off {
            return None;
        }
        let credentials = self.caller.record.credentials.load();
        let what = match credentials.as_ref().map(|held| held.expires.elapsed().is_ok()) {
            Some(false) => return None,
            Some(true) => "its certificate has expired",
            None => "it has no certificate",
        };
        let outcome = self.renewal.as_ref().and_then(|renewal| renewal.outcome.borrow().clone());
        Some(
            outcome
                .and_then(Result::err)
                .map_or(format!("{what} yet"), |why| format!("{what}: {why}")),
        )
    }

    /// Puts `rules` in force. `is_announced` is whether other agents are told to send it mTLS.
    pub(super) fn apply(
        &mut self,
        rules: Inbound,
        is_announced: bool,
        nftables: &mut Nftables,
        site: &Surroundings,
    ) -> Result<(), Error> {
        let (is_wanted, gates) = (rules.mode != MtlsMode::Off, gates(&rules));
        let is_changed = !self.follows && *self.orders.borrow().rules != rules;
        if is_changed {
            self.orders.send_modify(|orders| orders.rules = rules.into());
        }
        self.has_table |= is_wanted || !gates.is_empty();
        let is_stricter = is_changed && gates.iter().any(|gate| gate.enforced);
        if self.has_table {
            nftables.apply(InboundRules { gates }.table())?;
        }
        self.keeps_deliveries = *lock(&self.caller.has_deliveries);
        if self.keeps_deliveries {
            nftables.apply(delivery_table())?;
        }
        if is_stricter {
            self.close_forbidden(site)?;
        }
        if is_wanted && self.caller.record.credentials.load().is_some() {
            self.leaving = None;
            self.open(nftables, site)?;
        } else if self.is_open {
            let (since, announced) = self.leaving.get_or_insert((Instant::now(), Instant::now()));
            if is_announced && since.elapsed() < GRACE.1 {
                *announced = Instant::now();
            }
            if announced.elapsed() >= GRACE.0 {
                self.shut(nftables)?;
            }
        }
        self.caller.set_mutual(self.identity().is_some());
        self.enter(if self.identity().is_some() { Phase::Serving } else { Phase::Leaving });
        Ok(())
    }

    /// Judges a former member's connections as its pod's present member would, if there is one.
    pub(super) fn follow(&mut self, successor: Option<&Self>) {
        self.follows = successor.is_some();
        let rules = successor.map(|next| next.orders.borrow().rules.clone()).unwrap_or_default();
        self.orders
            .send_if_modified(|orders| std::mem::replace(&mut orders.rules, rules) != orders.rules);
    }

    /// Whether [`Self::apply`] must be called again, though the snapshot has not changed.
    pub(super) fn is_stale(&self) -> bool {
        self.is_leaving() || self.keeps_deliveries != *lock(&self.caller.has_deliveries)
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.is_open && self.leaving.is_some()
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.orders.send_if_modified(|orders| {
            orders.phase != Phase::Closing && std::mem::replace(&mut orders.phase, phase) != phase
        });
    }

    /// Takes no more connections, for good.
    pub(super) fn close(&mut self, nftables: &mut Nftables) -> Result<(), Error> {
        // First, since idle listeners close soon after they are told.
        let shut = self.shut(nftables);
        self.enter(Phase::Closing);
        shut
    }

    /// Whether the workers have finished with it. `others` is how many else follow its orders.
    pub(super) fn is_drained(&self, others: usize) -> bool {
        self.orders.receiver_count() <= others
    }

    fn open(&mut self, nftables: &mut Nftables, site: &Surroundings) -> Result<(), Error> {
        if self.listeners.is_empty() {
            let listen = || {
                route_to_loopback(&netlink::Socket::route()?, true)?;
                site.workers.serve_inbound(&self.caller, &self.orders)
            };
            let listeners: io::Result<_> = self.caller.netns.run_in(&site.host_netns, listen)?;
            self.listeners = listeners.map_err(Error::Listen)?;
        }
        nftables.apply(accepting_table(&self.listeners))?;
        self.is_open = true;
        Ok(())
    }

    fn shut(&mut self, nftables: &mut Nftables) -> Result<(), Error> {
        if self.is_open {
            nftables.remove(&accepting_table(&self.listeners).name)?;
        }
        self.is_open = false;
        Ok(())
    }

    /// The workers do the same for mTLS connections.
    fn close_forbidden(&self, site: &Surroundings) -> Result<(), Error> {
        let (rules, pod) = (self.orders.borrow().rules.clone(), &self.caller.name);
        let forbids =
            |source, port| matches!(rules.authorize(None, source, port), Decision::Refused(_));
        match self.caller.netns.run_in(&site.host_netns, || close_accepted(forbids))? {
            Ok(0) => {}
            Ok(count) => {
                tracing::warn!(%pod, count, "closed plaintext connections that are now forbidden")
            }
            Err(error) => {
                tracing::warn!(%pod, %error, "cannot close forbidden connections; this needs CONFIG_INET_DIAG_DESTROY")
            }
        }
        Ok(())
    }
}

pub(super) fn gates(rules: &Inbound) -> Vec<PlaintextFilter> {
    let gates = rules.plaintext_rules().into_iter().map(|rule| PlaintextFilter {
        ports: rule.ports,
        allowed: rule.allowed.ranges().collect(),
        enforced: matches!(rule.otherwise, Decision::Refused(_)),
    });
    gates.collect()
}
