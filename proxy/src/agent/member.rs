//! One enrolled or observed pod: its listeners and its tables.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rhumb_capture::{
    BASE_TABLE, BaseRules, DnsRules, LiveRules, LogRules, Netns, forget_closed, netlink,
    nft::{Nftables, Ports},
    route_to_loopback,
};
use rhumb_destination::{Inbound, Name, Signer};
use rhumb_policy::{IpSet, MtlsMode};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{
    Known,
    lookout::Lookout,
    reception::{Reception, gates},
};
use crate::{
    caller::Caller,
    dns,
    limits::Capacity,
    lock,
    mtls::{Anchors, Peers, inbound::Phase},
    plan::{Planner, PodPlan},
    witness::{Journal, Witness},
    worker::{Serving, Workers},
};

/// Why a pod is not enrolled.
#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Kernel(#[from] rhumb_capture::Error),
    #[error("cannot listen on its loopback interface: {0}")]
    Listen(io::Error),
    #[error("cannot capture its DNS, which needs CAP_NET_RAW too: {0}")]
    Dns(io::Error),
    #[error("{0}, so the older agent keeps it")]
    Uncertified(String),
    #[error("that is the node's own network namespace")]
    HostNetwork,
    #[error("no network namespace on the node is known to be its own")]
    Lost,
    #[error("it is not in the snapshot, so policies with a podSelector cannot be applied to it")]
    Unlisted,
    #[error("pod {0} has the same network namespace")]
    Shared(Name),
}

pub(super) struct Member {
    pub(super) caller: Arc<Caller>,
    pub(super) serving: Serving,
    pub(super) reception: Reception,
    /// What its base table sends as aliases now.
    pub(super) bypassed: IpSet,
    pub(super) path: PathBuf,
    /// The plan last applied.
    pub(super) plan: PodPlan,
    nftables: Nftables,
    pub(super) witness: Arc<Witness>,
    pub(super) lookout: Lookout,
    dns: Option<dns::Capture>,
    alias_given: dns::AliasGiven,
    has_left: bool,
    /// Once it has left, until when it may still dial an alias.
    aliases_until: Option<Instant>,
}

/// What every member needs of its node.
pub(super) struct Surroundings {
    pub(super) host_netns: Arc<Netns>,
    pub(super) workers: Workers,
    pub(super) dns: dns::Context,
    pub(super) known: watch::Receiver<Known>,
    pub(super) journal: Arc<Journal>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) peers: Arc<Peers>,
    pub(super) signer: Signer,
    pub(super) anchors: watch::Sender<Option<Anchors>>,
    /// Told when a pod gets its first certificate.
    pub(super) certified: Arc<Notify>,
    /// Whether the kernel lets mTLS be marked by its SYN's window too.
    pub(super) sets_window: bool,
    /// Whether a pod with an overlap rule is refused lookups while no agent runs.
    pub(super) refuse_lookups: bool,
    pub(super) alias_grace: Duration,
}

impl Member {
    /// Listens in the pod, and starts conntrack there. Nothing is translated until [`Self::apply`].
    pub(super) fn new(
        name: &Name,
        path: &Path,
        (netns, is_observed): (Netns, bool),
        Surroundings { host_netns, workers, capacity, peers, journal, .. }: &Surroundings,
    ) -> Result<Self, Error> {
        if netns.id() == host_netns.id() {
            return Err(Error::HostNetwork);
        }
        let addresses = netns.addresses(host_netns)?;
        let mut nftables = netns.run_in(host_netns, Nftables::open)??;
        let caller = Arc::new(Caller::new(capacity.usage(name, netns.id()), netns, peers.clone()));
        caller.addresses.store(addresses.into());
        let serving =
            caller.netns.run_in(host_netns, || workers.serve(&caller))?.map_err(Error::Listen)?;
        // A base table left by an earlier agent stays in force until it is replaced.
        let is_adopted = nftables.tables()?.contains_key(BASE_TABLE);
        if !is_adopted {
            nftables.apply(BaseRules { node: host_netns.id(), ..BaseRules::default() }.table())?;
        }
        Ok(Self {
            reception: Reception::new(caller.clone(), &nftables)?,
            lookout: Lookout::default(),
            witness: Witness::new(name.clone(), is_observed, journal.clone()).into(),
            caller,
            serving,
            bypassed: IpSet::default(),
            plan: PodPlan::default(),
            path: path.into(),
            nftables,
            dns: None,
            // That agent may have given it one a moment ago.
            alias_given: Arc::new((is_adopted && !is_observed).then(Instant::now).into()),
            has_left: false,
            aliases_until: None,
        })
    }

    /// What its interfaces have, which is known before the API shows it.
    pub(super) fn addresses(&self) -> Arc<Vec<IpAddr>> {
        self.caller.addresses.load_full()
    }

    /// Puts its inbound rules in force.
    pub(super) fn receive(
        &mut self,
        rules: Inbound,
        planner: &Planner<'_>,
        site: &Surroundings,
    ) -> Result<(), Error> {
        let is_announced =
            planner.snapshot.pod(&self.caller.name).is_some_and(|pod| pod.accepts_mtls);
        self.witness.look_for_taps();
        // Once it has left, the pod's next member is the one to tell of its flows.
        let outbound = self.witness.is_wanted() && !self.has_left;
        let log = LogRules { id: self.live_id(), gates: gates(&rules), outbound };
        self.lookout.post(log, &mut self.nftables, (&self.reception, &self.witness), site);
        self.reception.apply(rules, is_announced, &mut self.nftables, site)
    }

    /// Names are mended before an exclusion starts, and for as long as lookups are refused.
    pub(super) fn apply(
        &mut self,
        planner: &Planner<'_>,
        (plan, neighbours): (&PodPlan, &Ports),
        site: &Surroundings,
    ) -> Result<(), Error> {
        self.plan = plan.clone();
        let (listeners, neighbours) =
            (&self.serving.listeners, self.reception.identity().map(|_| neighbours));
        self.nftables.apply(planner.live(plan, self.live_id(), listeners, neighbours).table())?;
        // A witness needs the names, and where there is no rule no answer is changed.
        let captures_dns =
            plan.captures_dns || (self.witness.is_wanted() && !planner.is_dns(&self.caller.name));
        if captures_dns {
            self.capture_dns(site)?;
        }
        let refuse_lookups = plan.has_overlap_rule && site.refuse_lookups;
        self.nftables.apply(
            BaseRules { refuse_lookups, ..planner.base(plan, site.host_netns.id()) }.table(),
        )?;
        self.now_bypasses(plan.bypass.clone(), site)?;
        if captures_dns { Ok(()) } else { self.release_dns() }
    }

    /// Notes a new base table, and forgets closed connections to addresses that have changed hands.
    fn now_bypasses(&mut self, bypass: IpSet, site: &Surroundings) -> Result<(), Error> {
        if bypass != self.bypassed {
            let has_changed = |address| bypass.contains(address) != self.bypassed.contains(address);
            if let Err(error) =
                self.caller.netns.run_in(&site.host_netns, || forget_closed(has_changed))?
            {
                tracing::warn!(pod = %self.caller.name, %error, "cannot forget closed connections");
            }
            self.bypassed = bypass;
        }
        Ok(())
    }

    fn live_id(&self) -> u16 {
        self.serving.listeners.first().map_or(0, SocketAddr::port)
    }

    fn capture_dns(&mut self, site: &Surroundings) -> Result<(), Error> {
        if self.dns.is_none() {
            let open = || {
                let (service, capture) = dns::Service::open(
                    site.dns.clone(),
                    self.caller.clone(),
                    self.witness.clone(),
                    self.alias_given.clone(),
                )?;
                route_to_loopback(&netlink::Socket::route()?, true)?;
                site.workers.serve_dns(service).map(|()| capture)
            };
            self.dns = Some(self.caller.netns.run_in(&site.host_netns, open)?.map_err(Error::Dns)?);
        }
        let rules = self
            .dns
            .iter()
            .map(|capture| DnsRules { sidecar: self.plan.sidecar, ..capture.rules.clone() });
        Ok(rules.into_iter().try_for_each(|rules| self.nftables.apply(rules.table()))?)
    }

    /// Captures no more lookups. Those under way are still answered.
    pub(super) fn release_dns(&mut self) -> Result<(), Error> {
        Ok(self
            .dns
            .take()
            .map_or(Ok(false), |capture| self.nftables.remove(&capture.rules.name()))
            .map(drop)?)
    }

    pub(super) fn captures_dns(&self) -> bool {
        self.dns.is_some()
    }

    /// Whether its path still leads to the namespace that was enrolled.
    pub(super) fn is_current(&self) -> bool {
        self.caller.netns.is_at(&self.path)
    }

    pub(super) fn defer(&mut self, defers: bool) {
        self.nftables.set_standby(defers);
    }

    /// Puts back what someone has changed, and returns the tables' names.
    pub(super) fn repair(&mut self) -> Result<Vec<String>, Error> {
        Ok(self.nftables.repair()?)
    }

    /// Ends its exclusions and its DNS capture. Conntrack and NAT stay on, for the connections that
    /// are open, and aliases keep working for a grace period after the last that it was given.
    pub(super) fn leave(
        &mut self,
        planner: &Planner<'_>,
        site: &Surroundings,
    ) -> Result<(), Error> {
        self.has_left = true;
        self.aliases_until = lock(&self.alias_given).map(|given| given + site.alias_grace);
        let mut restore = || {
            let bare = BaseRules { node: site.host_netns.id(), ..BaseRules::default() };
            self.nftables.apply(bare.table())?;
            self.now_bypasses(IpSet::default(), site)?;
            self.release_dns()?;
            self.linger(planner, site)
        };
        let restored = restore();
        // Only now: idle listeners close soon after, and would refuse what was still redirected.
        self.serving.drain();
        restored
    }

    /// Keeps a former member's Service aliases up to date while it may hold one, and accepts mTLS
    /// until its callers know better.
    pub(super) fn linger(
        &mut self,
        planner: &Planner<'_>,
        site: &Surroundings,
    ) -> Result<(), Error> {
        match self.holds_aliases() {
            true => {
                self.nftables.apply(planner.live(&self.plan, self.live_id(), &[], None).table())?
            }
            false => self.drain()?,
        }
        self.receive(Inbound { mode: MtlsMode::Off, ..Inbound::default() }, planner, site)?;
        if self.reception.is_leaving() { Ok(()) } else { self.close() }
    }

    /// Takes no more mTLS.
    pub(super) fn close(&mut self) -> Result<(), Error> {
        self.reception.close(&mut self.nftables)
    }

    /// Whether the connections that it made, and those that it accepted, have all ended.
    pub(super) fn is_drained(&self) -> bool {
        self.serving.is_drained() && self.reception.is_drained(self.lookout.is_posted().into())
    }

    pub(super) fn holds_aliases(&self) -> bool {
        self.aliases_until.is_some_and(|until| Instant::now() < until)
    }

    /// Gives new connections back to kube-proxy, and asks the open ones to end.
    pub(super) fn drain(&mut self) -> Result<(), Error> {
        let name = LiveRules { id: self.live_id(), ..LiveRules::default() }.name();
        let removed = self.nftables.remove(&name);
        self.serving.drain();
        self.reception.enter(Phase::Leaving);
        Ok(removed.map(drop)?)
    }
}
