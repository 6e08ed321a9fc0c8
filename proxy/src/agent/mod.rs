//! The agent's control loop: updates and new pods in, routes and kernel rules out.

mod door;
mod ending;
mod kernel;
mod lookout;
mod member;
mod options;
mod reception;
mod reporting;
mod roll;
mod view;

use std::{sync::Arc, time::Duration};

use door::{Door, Visitor};
use kernel::Kernel;
use member::Surroundings;
pub use options::{Error, Options};
use rhumb_capture::{LeaderLock, Netns, can_set_window, cni::CniAddReply, nft::Nftables};
use rhumb_destination::{Collision, Feed, Membership, Name, OutboundPolicy, Pod, Update};
use roll::Roll;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, mpsc, watch},
    task::AbortHandle,
    time::{Instant, Interval, MissedTickBehavior, interval},
};
pub(crate) use view::Known;
use view::View;

use crate::{
    admin::{Admin, Desk, Inquiry, Readiness},
    balance::Routes,
    dns,
    limits::Capacity,
    metrics::Metrics,
    witness::Journal,
    worker::{Directory, Workers},
};

/// How often the kernel is checked for what changes with no event.
const INSPECT: Duration = Duration::from_secs(2);
/// How often the CNI configuration is.
const TEND: Duration = Duration::from_millis(500);

/// Runs the agent in the calling thread's network namespace, until SIGTERM or SIGINT.
pub fn run(options: Options, feed: Feed) -> Result<(), Error> {
    // Each connection takes two descriptors, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });

    let (routes, metrics) = (Arc::<Routes>::default(), Metrics::default());
    let (readiness, ready) = watch::channel(Err("not synced".into()));
    let descriptors =
        getrlimit(Resource::Nofile).current.map_or(usize::MAX, |count| count as usize);
    let capacity = Capacity::new(descriptors, options.connections_per_pod);
    let leader_lock = LeaderLock::announce(fastrand::u32(..))?;
    let (view, journal) = (View::new(&options.node, routes.clone()), Arc::<Journal>::default());
    let mut registry = metrics.registry(routes.clone(), capacity.clone(), &journal);
    feed.signer.register(&mut registry);
    let (inquire, inquiries) = mpsc::channel(16);
    let desk = Desk {
        inquiries: inquire,
        known: view.known.subscribe(),
        routes: routes.clone(),
        journal: journal.clone(),
    };
    let server = Admin::start(registry, ready, Some(desk))?;
    // During an upgrade the old agent has the address, until it starts to drain.
    let (admin, listening) = (server.listen(options.admin, leader_lock.has_peer_agent()))
        .map_err(|error| Error::Admin(options.admin, error))?;
    if let Some(path) = &options.admin_socket {
        server.listen_at(path).map_err(|error| Error::AdminSocket(path.clone(), error))?;
    }
    let (noticed, collisions) = mpsc::channel(64);
    let (directory, certified) =
        (Directory { routes, known: view.known.subscribe() }, Arc::<Notify>::default());
    let host_netns = Arc::new(Netns::current()?);
    let kernel = Kernel::open(
        options.node.clone(),
        leader_lock,
        Surroundings {
            capacity,
            peers: view.peers.clone(),
            signer: feed.signer.clone(),
            anchors: watch::Sender::default(),
            certified: certified.clone(),
            sets_window: can_set_window(&Nftables::open()?),
            workers: Workers::start(options.workers.get(), &directory, &host_netns)?,
            host_netns,
            dns: dns::Context::new(view.known.subscribe(), noticed, metrics.clone()),
            known: view.known.subscribe(),
            journal: journal.clone(),
            refuse_lookups: options.refuse_lookups,
            alias_grace: options.alias_grace,
        },
    )?;
    tracing::info!(node = options.node, %admin, workers = options.workers, descriptors, "started");
    let own_namespace = options.daemon_set.as_ref().map(|name| name.namespace().into());
    let agent = Agent {
        view,
        collisions: Vec::new(),
        roll: Roll::new(options.pods.clone(), options.netns_folder.clone(), own_namespace),
        options,
        feed,
        kernel,
        door: None,
        waiting: Vec::new(),
        metrics,
        readiness,
        listening,
        synced: false,
        node_fault: None,
        rejected: None,
        heard: (Instant::now(), Duration::ZERO),
        journal,
        judged_by: Vec::new(),
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(agent.run(collisions, inquiries, &certified))
}

struct Agent {
    options: Options,
    feed: Feed,
    view: View,
    roll: Roll,
    kernel: Kernel,
    door: Option<Door>,
    /// New pods that are not in the snapshot yet.
    waiting: Vec<Visitor>,
    /// What the operator has been told of.
    collisions: Vec<Collision>,
    metrics: Metrics,
    readiness: watch::Sender<Readiness>,
    /// The task that holds the admin address.
    listening: AbortHandle,
    /// Until this is set, nothing on the node is changed.
    synced: bool,
    /// Why the last attempt to write the node's rules failed, if it did.
    node_fault: Option<String>,
    /// Why the source's latest state was bad, if it was.
    rejected: Option<String>,
    /// When the source last spoke, and how old the snapshot was then.
    heard: (Instant, Duration),
    journal: Arc<Journal>,
    /// The policies that the journal's findings were made under.
    judged_by: Vec<Arc<OutboundPolicy>>,
}

impl Agent {
    async fn run(
        mut self,
        mut collisions: mpsc::Receiver<Collision>,
        mut inquiries: mpsc::Receiver<Inquiry>,
        certified: &Notify,
    ) -> Result<(), Error> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut stop =
            async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        let (mut inspect, mut tend) = (every(INSPECT), every(TEND));
        let (bell, mut visitors) = mpsc::channel(64);
        self.door = self.options.cni.clone().map(|cni| Door::new(cni, bell));
        loop {
            tokio::select! {
                update = self.feed.updates.recv() => self.update(update.ok_or(Error::SourceStopped)?  ).await?,
                Some(visitor) = visitors.recv() => self.waiting.push(visitor),
                Some(collision) = collisions.recv() => self.notice(collision),
                Some(inquiry) = inquiries.recv() => self.answer(inquiry).await,
                () = certified.notified() => self.sync().await,
                _ = inspect.tick(), if self.synced => self.inspect().await,
                _ = tend.tick(), if self.door.is_some() => self.tend(),
                () = stop() => break,
            }
            self.admit().await;
            self.publish();
        }
        // The plugin goes by the roster from here on.
        drop((visitors, inquiries, std::mem::take(&mut self.waiting)));
        self.journal.hang_up();
        self.end(stop()).await
    }

    async fn update(&mut self, update: Update) -> Result<(), Error> {
        match update {
            Update::Fatal(reason) => return Err(Error::Configuration(reason)),
            Update::Age(age) => {
                self.heard = (Instant::now(), age);
                self.metrics.snapshot_age.set(age.as_secs_f64());
            }
            Update::Rejected(reason) => {
                tracing::error!("keeping the last good state: {reason}");
                self.metrics.rejected_updates.inc();
                self.rejected = Some(reason);
            }
            Update::Changes { settings, changes } => {
                tracing::debug!(changes = changes.len(), "update");
                self.heard.0 = Instant::now();
                let first = !std::mem::replace(&mut self.synced, true);
                if first {
                    self.kernel.lead()?;
                }
                self.roll.settings.clone_from(&settings);
                if self.view.apply(&settings, changes, |pod| self.roll.named.contains_key(pod))
                    || first
                {
                    self.sync().await;
                }
                if first {
                    self.kernel
                        .release_abandoned(&Vec::from_iter(self.roll.named.values().cloned()));
                    tracing::info!(
                        services = self.view.known.borrow().snapshot.services().len(),
                        "synced"
                    );
                }
                if self.rejected.take().is_some() {
                    tracing::info!("the configuration is good again");
                }
                self.metrics.updates.inc();
            }
        }
        Ok(())
    }

    /// Answers the plugin for each new pod whose labels are known by now, or that has waited enough.
    async fn admit(&mut self) {
        let (mut due, mut is_observed) = (Vec::new(), false);
        for visitor in std::mem::take(&mut self.waiting) {
            let (name, snapshot) =
                (Name::from(visitor.arrival.pod.as_str()), &self.view.known.borrow().snapshot);
            let is_late = Instant::now() >= visitor.deadline;
            let known = |pod: &&Arc<Pod>| {
                roll::is_of(&visitor.arrival, pod)
                    && (is_late || snapshot.namespace(name.namespace()).is_some())
            };
            match snapshot.pod(&name).filter(known) {
                None if self.synced && !is_late => self.waiting.push(visitor),
                None => drop(visitor.answer.send(CniAddReply::Unknown)),
                Some(pod) if self.roll.selects(snapshot, pod) => due.push((name, visitor.answer)),
                // An observed pod is not held, so its very first flows may go unseen.
                Some(pod) => {
                    is_observed |= self.roll.membership(snapshot, pod) == Membership::Observe;
                    drop(visitor.answer.send(CniAddReply::Start));
                }
            }
        }
        if is_observed || !due.is_empty() {
            // Lets the answers so far go out first.
            tokio::task::yield_now().await;
            self.sync().await;
        }
        for (name, answer) in due {
            let _ =
                answer.send(self.fault_of(&name).map_or(CniAddReply::Start, CniAddReply::Failed));
        }
    }

    fn tend(&mut self) {
        self.kernel.look_around();
        let act = if self.kernel.superseded { Door::step_aside } else { Door::tend };
        self.door.iter_mut().for_each(act);
    }

    async fn inspect(&mut self) {
        let (repairs, stale) = self.kernel.inspect();
        self.metrics.repairs.inc_by(repairs);
        if stale || self.node_fault.is_some() {
            self.roll.forget();
            self.sync().await;
        }
        self.journal.pulse(self.kernel.members.keys());
        // Repeated until the snapshot shows it, so a report that is lost does no harm.
        self.report();
    }

    async fn sync(&mut self) {
        // Only this thread writes it, so holding it makes nobody wait.
        let known = self.view.known.borrow();
        let snapshot = &known.snapshot;
        if let Some(door) = &mut self.door
            && door.post(self.roll.hold_list(snapshot, self.view.local_pods(snapshot)))
            && !self.kernel.superseded
        {
            door.tend();
        }
        let arrivals =
            self.door.iter().flat_map(|door| door.installation.recorded_pods()).collect();
        let mut wanted = self.roll.wanted(
            snapshot,
            self.view.local_pods(snapshot),
            arrivals,
            self.kernel.host_netns(),
        );
        self.kernel.recall(&mut wanted);
        let written = self.kernel.sync(&self.view.planner(&known), &wanted).await;
        drop(known);
        self.node_fault = written.err().map(|error| error.to_string());
        if let Some(error) = &self.node_fault {
            tracing::error!(error, "cannot write the node's rules");
        }
        self.review_findings();
        self.review_collisions();
        self.view.report(self.kernel.warnings(), &self.metrics);
        self.report();
    }
}

fn every(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
