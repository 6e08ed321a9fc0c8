//! Starts the agent: makes its parts, joins them up, and runs the control loop on the calling thread.

use std::{sync::Arc, time::Instant};

use rhumb_capture::{LeaderLock, Netns, picks_sockets_too_early};
use rhumb_dataplane::{
    DnsReporting, FindingLog, Handover, NodeQuota, PodRecords, RequestWatchers, ServiceCollector,
    ServiceTable, Taps, Tracer, WorkerContext, Workers,
};
use rhumb_destination::{Feed, grpc::DnsRelays, kube::Access};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{Notify, mpsc, watch};

use crate::{
    admin::{handlers::AdminHandlers, server::AdminServer},
    agent::{Agent, Inbox},
    cache::ClusterCache,
    cni::CniServer,
    collisions::Collisions,
    discovery::PodDiscovery,
    egress::Egress,
    metrics::Metrics,
    options::{Error, ExtraOptions, Options},
    pod::{context::NodeContext, delivery, shared_sets::SharedSets},
    progress::Progress,
    reconcile::{node::NodeFirewall, reconciler::Reconciler},
    spans,
    traffic::{collector::Collector, metrics::TrafficMetrics},
    watchdog::Watchdog,
};

/// Runs the agent in the calling thread's network namespace, until SIGTERM or SIGINT.
pub fn run(options: Options, feed: Feed) -> Result<(), Error> {
    run_in_cluster(options, feed, None)
}

/// Like [`run`]. At SIGTERM it asks this cluster about its DaemonSet, and not the default one.
pub fn run_in_cluster(options: Options, feed: Feed, cluster: Option<Access>) -> Result<(), Error> {
    run_with(options, feed, ExtraOptions { cluster, ..ExtraOptions::default() })
}

/// Like [`run`], with more options.
pub fn run_with(options: Options, feed: Feed, extra: ExtraOptions) -> Result<(), Error> {
    let descriptors = raise_descriptor_limit();
    let records = PodRecords::new(NodeQuota::new(descriptors, options.connections_per_pod));
    let handover = Arc::new(Handover::new()?);
    // This comes first because it also tests the agent's capabilities.
    let leader_lock = match LeaderLock::announce(fastrand::u32(..)) {
        Ok(lock) => Some(lock.with_key(&handover.key.to_hex())),
        // The agent stays, to say so and to hold back the pods that must not run unprotected.
        Err(rhumb_capture::Error::NoOwnerFlag) => None,
        Err(error) => return Err(error.into()),
    };
    let host_netns = Arc::new(Netns::current()?);
    let node = NodeFirewall::open(&host_netns)?;
    let egress = Egress::open()?;
    let services = Arc::<ServiceTable>::default();
    let mut cache =
        ClusterCache::new(&options.node, options.pods.keys().cloned().collect(), services.clone());
    // The CNI plugin then holds only the pods that a policy must protect, wherever they are about to start.
    cache.follows_every_policy = !node.platform.can_enrol();
    cache.proxied_ports = extra.proxied_ports.clone();
    let taps = Arc::new(Taps::new(cache.subscribe()));
    let traffic = Collector::start(cache.subscribe(), cache.peers.clone())?;
    let (findings, finding_sender) = FindingLog::new();
    let metrics = Metrics::default();

    let mut registry = metrics.registry(records.clone(), &finding_sender, &handover);
    feed.signer.register(&mut registry);
    registry.register_collector(Box::new(TrafficMetrics(traffic.clone())));
    // It comes after that one, which reads the kernel path's counters.
    registry.register_collector(Box::new(ServiceCollector(services.clone())));
    registry.register_collector(Box::new(egress.metrics()));
    let (tracer, spans) = extra.otlp_endpoint.as_ref().map(|_| Tracer::new()).unzip();
    let dropped_spans = tracer.as_ref().map(|tracer| tracer.dropped.clone()).unwrap_or_default();
    registry.register(
        "spans_dropped",
        "Spans that never reached the collector",
        dropped_spans.clone(),
    );
    let (readiness, ready) = watch::channel(Err("not synced".into()));
    let (admin_tx, admin_rx) = mpsc::channel(16);
    let handlers = AdminHandlers {
        control_loop: admin_tx,
        cluster: cache.subscribe(),
        services: services.clone(),
        taps: taps.clone(),
        traffic: traffic.clone(),
        destination: extra.destination.clone(),
        host_netns: host_netns.clone(),
    };
    let watchdog = Arc::<Watchdog>::default();
    let server = AdminServer::start(registry, ready, watchdog.clone(), Some(handlers))?;
    // During an upgrade the old agent has the address, until it starts to drain.
    let (admin, admin_listener) = server
        .listen(options.admin, leader_lock.as_ref().is_none_or(LeaderLock::has_peer_agent))
        .map_err(|error| Error::Admin(options.admin, error))?;
    if let Some(path) = &options.admin_socket {
        server.listen_at(path).map_err(|error| Error::AdminSocket(path.clone(), error))?;
    }

    if let Some((endpoint, spans)) = extra.otlp_endpoint.clone().zip(spans) {
        server.spawn(spans::export(endpoint, options.node.clone(), spans, dropped_spans));
    }
    let (history_tx, mut history_rx) = mpsc::channel::<String>(1);
    let adopter = traffic.clone();
    server.spawn(async move {
        while let Some(history) = history_rx.recv().await {
            adopter.adopt(&history);
        }
    });

    let (collision_tx, collision_rx) = mpsc::channel(64);
    let kernel_news = Arc::<Notify>::default();
    let worker_context = WorkerContext {
        host_netns: host_netns.clone(),
        services,
        cluster: cache.subscribe(),
        dns: DnsReporting { collisions: collision_tx, metrics: metrics.dns.clone() },
        table_writer: delivery::start_writer(host_netns.clone())?,
        handover: handover.clone(),
        watchers: RequestWatchers { taps: taps.clone(), tracer },
        histories: history_tx,
        kernel_news: kernel_news.clone(),
    };
    let workers = Workers::start(options.workers.get(), worker_context)?;
    workers.spawn_on_each(|thread| watchdog.watch(thread).keep_beating())?;
    let context = NodeContext {
        host_netns,
        workers,
        handover,
        heartbeat: watchdog.watch("the control loop".into()),
        records,
        peers: cache.peers.clone(),
        taps,
        traffic,
        findings: finding_sender,
        signer: feed.signer.clone(),
        trust: watch::Sender::default(),
        certificate_changed: Arc::default(),
        routes_changed: Arc::default(),
        kernel_news,
        refuse_lookups: options.refuse_lookups,
        hides_source_ports: picks_sockets_too_early() && node.platform.can_rewrite,
        can_rewrite: node.platform.can_rewrite,
        dns_relays: DnsRelays::new(),
        shared_sets: SharedSets::open(),
        rank: 0,
        alias_grace: options.alias_grace,
    };
    let reconciler = Reconciler::new(options.node.clone(), node, egress, leader_lock, context);
    cache.report(reconciler.warnings(), &metrics);
    server.start_watchdog(extra.is_supervised);
    tracing::info!(node = options.node, %admin, workers = options.workers, descriptors, "started");

    let (add_tx, add_rx) = mpsc::channel(64);
    let own_namespace = options.daemon_set.as_ref().map(|name| name.namespace().into());
    let agent = Agent {
        discovery: PodDiscovery::new(
            options.pods.clone(),
            options.netns_folder.clone(),
            own_namespace,
        ),
        cni: options
            .cni
            .clone()
            .map(|installation| CniServer::new(installation, extra.lifts_taint.is_some(), add_tx)),
        options,
        extra,
        shutdown: None,
        feed,
        progress: Progress::new(Instant::now()),
        cache,
        reconciler,
        reconciled_at: Instant::now(),
        unknown_adds: Vec::new(),
        enrolling_adds: Vec::new(),
        collisions: Collisions::default(),
        findings,
        findings_policies: Vec::new(),
        metrics,
        readiness,
        admin_listener,
    };
    let inbox = Inbox { adds: add_rx, collisions: collision_rx, admin: admin_rx };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(agent.run(inbox))
}

/// Lets the process open as many descriptors as its hard limit allows, and returns that. The usual soft limit is 1,024.
pub fn raise_descriptor_limit() -> usize {
    let hard = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |count| count as usize)
}
