//! The threads that carry traffic, and how the control loop gives them pods to serve.
//!
//! Each worker has its own single-threaded runtime, and its own listeners and pools in every pod. A
//! connection stays on the worker that accepted it, so nothing about it needs a lock.
//!
//! Each `serve_` method makes its sockets in the calling thread's network namespace, which must be the
//! pod's, and then sends them to the workers.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    thread,
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use rhumb_capture::{FlowLog, KernelLog, Netns, UPSTREAM_MARK};
use rhumb_destination_core::Name;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_util::task::TaskTracker;

use crate::{
    balance::{picker::EndpointPicker, table::ServiceTable},
    cluster::ClusterState,
    dns::{
        lookups::{DnsReporting, Lookups},
        server::{DnsHandle, DnsServer},
    },
    handover::{
        key::{Direction, HandoverKey},
        receiver::{Handover, HandoverListener},
        traffic,
    },
    http1::pool::Pool,
    inbound::{config::InboundConfig, deliver::DeliveryTableRequest, proxy::InboundProxy},
    kernel_path::{ports::KernelPorts, sampler, sampler::SamplerHandle},
    net::{
        listener::{listen, loopbacks, set_transparent},
        options::stays_in_pod,
        tls::CLOSING,
    },
    outbound,
    outbound::{
        backends::BackendCache,
        budget::RetryBudgets,
        pod::{Drain, OutboundPhase, WorkerPod},
    },
    quota::{PodQuota, Resource},
    scheduler,
    sync::{Publisher, Subscriber},
    telemetry::{
        requests::RequestWatchers,
        tap::{
            flow_log::{FlowLogHandle, FlowLogTask},
            observer::FlowObserver,
        },
    },
    workload::Workload,
};

/// What the workers share with the control loop.
pub struct WorkerContext {
    /// The node's own network namespace.
    pub host_netns: Arc<Netns>,
    /// Where a call to a Service is looked up.
    pub services: Arc<ServiceTable>,
    /// The cluster, for everything else.
    pub cluster: Subscriber<ClusterState>,
    /// What DNS lookups report to.
    pub dns: DnsReporting,
    /// Where to ask for a pod's delivery table.
    pub table_writer: mpsc::UnboundedSender<DeliveryTableRequest>,
    /// How connections come from the previous agent, and go to the next.
    pub handover: Arc<Handover>,
    /// Who hears of single requests.
    pub watchers: RequestWatchers,
    /// Is given what an earlier agent remembered of who calls whom.
    pub histories: mpsc::Sender<String>,
    /// Is notified when some pod's [`KernelPorts`] have news.
    pub kernel_news: Arc<Notify>,
}

/// The pool of workers.
pub struct Workers {
    queues: Vec<mpsc::UnboundedSender<Job>>,
    context: WorkerContext,
    dns_servers: TaskTracker,
}

/// Makes a task. It runs on the worker, since the task itself cannot be sent between threads.
type Job = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

/// The pod that a worker's task is for.
struct Owner {
    quota: Arc<PodQuota>,
    /// How many the task listens on.
    descriptors: usize,
}

/// The workers' service of one pod's outbound connections. Dropping it resets them.
pub struct OutboundHandle {
    /// The listening address of each family that the pod has.
    pub listeners: Vec<SocketAddr>,
    /// The pod's calls that need no worker.
    pub kernel_ports: Arc<KernelPorts>,
    phase: watch::Sender<OutboundPhase>,
    accept_loops: TaskTracker,
}

/// The workers' service of one pod's inbound connections. It lasts as long as their config says.
pub struct InboundHandle {
    /// The listening address of each family that the pod has.
    pub listeners: Vec<SocketAddr>,
    accept_loops: TaskTracker,
}

impl Workers {
    /// Starts `count` threads. The calling thread must be in the node's network namespace.
    pub fn start(count: usize, context: WorkerContext) -> io::Result<Self> {
        let queues = (0..count)
            .map(|index| start_worker(index, context.host_netns.clone()))
            .collect::<io::Result<_>>()?;
        let workers = Self { queues, context, dns_servers: TaskTracker::new() };
        let WorkerContext { handover, host_netns, services, histories, .. } = &workers.context;
        let proofs = handover.key.proofs(host_netns.id(), Direction::Traffic);
        let receive =
            traffic::receive(proofs.listen()?, proofs, services.clone(), histories.clone());
        spawn(workers.any_queue(), &TaskTracker::new(), || receive.map(drop))?;
        Ok(workers)
    }

    /// Has every worker take the pod's redirected connections, on its loopback interface.
    pub fn serve_outbound(&self, workload: &Arc<Workload>) -> io::Result<OutboundHandle> {
        let (picker, budgets) = (Arc::new(EndpointPicker::new()), Arc::new(RetryBudgets::new()));
        let WorkerContext { services, kernel_news, .. } = &self.context;
        let kernel_ports = KernelPorts::new(
            workload.clone(),
            services.clone(),
            picker.clone(),
            kernel_news.clone(),
        );
        let mut handle = OutboundHandle {
            listeners: loopbacks()?,
            kernel_ports: kernel_ports.into(),
            phase: watch::Sender::default(),
            accept_loops: TaskTracker::new(),
        };
        let moved = self.context.handover.listen(workload.netns.id(), Direction::Outbound)?;
        for queue in &self.queues {
            let listeners: Vec<_> =
                handle.listeners.iter_mut().map(listen).collect::<io::Result<_>>()?;
            listeners.iter().try_for_each(stays_in_pod)?;
            let owner = Owner { quota: workload.quota.clone(), descriptors: listeners.len() + 1 };
            let (workload, picker, budgets) = (workload.clone(), picker.clone(), budgets.clone());
            let (services, cluster) = (self.context.services.clone(), self.context.cluster.clone());
            let (phase, moved) = (handle.phase.subscribe(), moved.clone());
            let kernel_ports = handle.kernel_ports.clone();
            let (handover, watchers) =
                (self.context.handover.clone(), self.context.watchers.clone());
            owner.spawn(queue, &handle.accept_loops, async move || {
                let name = workload.name.clone();
                let pod = WorkerPod {
                    handover_sender: handover.sender(&workload, Direction::Outbound),
                    workload,
                    picker,
                    budgets,
                    kernel_ports,
                    http1: Pool::default(),
                    backends: BackendCache::new(services.clone(), cluster.clone()).into(),
                    services,
                    cluster,
                    drain: Drain::default(),
                    paths: Default::default(),
                    watchers,
                };
                let run = async {
                    let handover_listener =
                        HandoverListener::new(moved, handover, Direction::Outbound)?;
                    outbound::listener::run(pod, listeners, handover_listener, phase).await
                };
                log_failure(&name, run.await);
            })?;
        }
        Ok(handle)
    }

    /// Has every worker take the pod's mTLS connections, on all of its addresses.
    pub fn serve_inbound(
        &self,
        workload: &Arc<Workload>,
        config: &Publisher<InboundConfig>,
    ) -> io::Result<InboundHandle> {
        let loopbacks = loopbacks()?;
        let mut handle =
            InboundHandle { listeners: loopbacks.clone(), accept_loops: TaskTracker::new() };
        for address in &mut handle.listeners {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            });
        }
        let moved = self.context.handover.listen(workload.netns.id(), Direction::Inbound)?;
        for queue in &self.queues {
            let listeners = listen_for_mtls(&mut handle.listeners, &loopbacks)?;
            let owner = Owner { quota: workload.quota.clone(), descriptors: listeners.len() + 1 };
            let (workload, config) = (workload.clone(), config.subscribe());
            let table_writer = self.context.table_writer.clone();
            let (handover, moved) = (self.context.handover.clone(), moved.clone());
            owner.spawn(queue, &handle.accept_loops, async move || {
                let name = workload.name.clone();
                let handover_sender = handover.sender(&workload, Direction::Inbound);
                let proxy = InboundProxy::new(workload, config, table_writer, handover_sender);
                let run = async {
                    proxy
                        .run(listeners, HandoverListener::new(moved, handover, Direction::Inbound)?)
                        .await
                };
                log_failure(&name, run.await);
            })?;
        }
        Ok(handle)
    }

    /// Has one of the workers serve the pod's DNS.
    pub fn serve_dns(
        &self,
        workload: Arc<Workload>,
        observer: Arc<FlowObserver>,
    ) -> io::Result<DnsHandle> {
        let (server, handle) = DnsServer::bind()?;
        let (cluster, reporting) = (self.context.cluster.clone(), self.context.dns.clone());
        let handover = self.context.handover.clone();
        let moved = handover.listen(workload.netns.id(), Direction::Dns)?;
        let handover_sender = handover.sender(&workload, Direction::Dns);
        let in_flight = TaskTracker::new();
        let owner = Owner { quota: workload.quota.clone(), descriptors: server.descriptors() + 1 };
        let lookups =
            Lookups { workload, observer, cluster, reporting, handover_sender, in_flight };
        owner.spawn(
            self.any_queue(),
            &self.dns_servers,
            async move || match HandoverListener::new(moved, handover, Direction::Dns) {
                Ok(handover_listener) => server.run(lookups, handover_listener).await,
                Err(error) => log_failure(&lookups.workload.name, Err(error)),
            },
        )?;
        Ok(handle)
    }

    /// Has one of the workers read the pod's flow log `id`.
    pub fn serve_flow_log(
        &self,
        id: u16,
        workload: Arc<Workload>,
        observer: Arc<FlowObserver>,
        inbound: Subscriber<InboundConfig>,
    ) -> io::Result<FlowLogHandle> {
        let (_stop, stop) = oneshot::channel();
        let cluster = self.context.cluster.clone();
        let owner = Owner { quota: workload.quota.clone(), descriptors: 0 };
        let task =
            FlowLogTask { log: FlowLog::open(id)?, workload, observer, inbound, cluster, stop };
        owner.spawn(self.any_queue(), &TaskTracker::new(), move || task.run())?;
        Ok(FlowLogHandle { _stop })
    }

    /// Has one of the workers read the log of the pod's kernel path, which is this group.
    pub fn serve_kernel_log(
        &self,
        group: u16,
        workload: &Workload,
        ports: Arc<KernelPorts>,
    ) -> io::Result<SamplerHandle> {
        let (log, name, (_stop, stop)) =
            (KernelLog::open(group)?, workload.name.clone(), oneshot::channel());
        // The log, conntrack and the counters.
        let owner = Owner { quota: workload.quota.clone(), descriptors: 3 };
        owner.spawn(self.any_queue(), &TaskTracker::new(), async move || {
            log_failure(&name, sampler::run(ports, log, stop).await)
        })?;
        Ok(SamplerHandle { _stop })
    }

    /// Has this agent's traffic counted by its successor too, from now on. `history` is a JSON object on one line.
    pub fn report_traffic_to(&self, successor: HandoverKey, history: String) -> io::Result<()> {
        let (host_netns, services) =
            (self.context.host_netns.clone(), self.context.services.clone());
        spawn(self.any_queue(), &TaskTracker::new(), async move || {
            // It fails only if the successor has gone.
            if host_netns.enter_sticky().is_ok() {
                let proofs = successor.proofs(host_netns.id(), Direction::Traffic);
                let _ = traffic::send(proofs, services, history).await;
            }
        })
    }

    /// Runs a task on each worker. `make` is given the name of the worker's thread.
    pub fn spawn_on_each<F: Future<Output = ()> + Send + 'static>(
        &self,
        make: impl Fn(String) -> F,
    ) -> io::Result<()> {
        self.queues.iter().enumerate().try_for_each(|(index, queue)| {
            let task = make(thread_name(index));
            spawn(queue, &TaskTracker::new(), || task)
        })
    }

    /// Whether any pod's DNS is still being served, if only to finish the lookups under way.
    pub fn is_serving_dns(&self) -> bool {
        !self.dns_servers.is_empty()
    }

    /// Whether any connection that has ended is still delivering its last bytes.
    pub fn is_closing(&self) -> bool {
        !CLOSING.is_empty()
    }

    fn any_queue(&self) -> &mpsc::UnboundedSender<Job> {
        &self.queues[fastrand::usize(..self.queues.len())]
    }
}

impl OutboundHandle {
    /// Asks HTTP clients to connect again. Other connections go on until this is dropped.
    pub fn drain(&self) {
        self.enter(OutboundPhase::Draining);
    }

    /// Moves the connections to the agent that has this key. Those that cannot move are drained.
    pub fn hand_over(&self, successor: HandoverKey) {
        self.enter(OutboundPhase::HandingOver(successor));
    }

    fn enter(&self, phase: OutboundPhase) {
        self.phase.send_if_modified(|current| std::mem::replace(current, phase) != phase);
    }

    /// Whether every worker has closed its listeners, which it does after its last connection.
    pub fn is_drained(&self) -> bool {
        self.accept_loops.is_empty()
    }
}

impl InboundHandle {
    /// Whether every worker has closed its listeners, which it does after its last connection.
    pub fn is_drained(&self) -> bool {
        self.accept_loops.is_empty()
    }
}

impl Owner {
    /// Like [`spawn`], in this pod's share of the worker.
    fn spawn<F: Future<Output = ()> + 'static>(
        self,
        queue: &mpsc::UnboundedSender<Job>,
        tracker: &TaskTracker,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> io::Result<()> {
        let standing = self.quota.count(Resource::StandingDescriptors, self.descriptors as u32);
        spawn(queue, tracker, move || {
            scheduler::for_pod(&self.quota, make()).map(|()| drop(standing))
        })
    }
}

fn log_failure(pod: &Name, served: io::Result<()>) {
    if let Err(error) = served {
        tracing::error!(%pod, %error, "cannot listen");
    }
}

/// Makes one worker's mTLS listeners on these wildcard addresses, and fills in their ports.
///
/// Each has a transparent twin on loopback, for the flows that nftables hands over untranslated. Redirected
/// flows must not reach a transparent socket. Two from one source port have the same addresses until NAT gives
/// the second another port. By then the kernel has picked the first one's socket for it, and if that is
/// transparent it does not look again.
fn listen_for_mtls(
    addresses: &mut [SocketAddr],
    loopbacks: &[SocketAddr],
) -> io::Result<Vec<socket2::Socket>> {
    let mut listeners = Vec::new();
    for (address, loopback) in addresses.iter_mut().zip(loopbacks) {
        listeners.push(listen(address)?);
        let transparent = listen(&mut SocketAddr::new(loopback.ip(), address.port()))?;
        set_transparent(&transparent)?;
        listeners.push(transparent);
    }
    // What they accept inherits the mark, which tells it from the application's own.
    listeners.iter().try_for_each(|listener| listener.set_mark(UPSTREAM_MARK))?;
    Ok(listeners)
}

/// Runs a task on a worker. `tracker` counts it from now until it ends.
fn spawn<F: Future<Output = ()> + 'static>(
    queue: &mpsc::UnboundedSender<Job>,
    tracker: &TaskTracker,
    make: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    let token = tracker.token();
    let job = move || {
        async move {
            make().await;
            drop(token);
        }
        .boxed_local()
    };
    queue.send(Box::new(job)).map_err(|_| io::Error::other("a worker has stopped"))
}

fn thread_name(index: usize) -> String {
    format!("worker-{index}")
}

fn start_worker(index: usize, host_netns: Arc<Netns>) -> io::Result<mpsc::UnboundedSender<Job>> {
    let (queue, jobs) = mpsc::unbounded_channel();
    let (report, started) = std::sync::mpsc::channel();
    // The runtime is built on its own thread, because a local runtime cannot be moved to another.
    thread::Builder::new().name(thread_name(index)).spawn(move || match scheduler::runtime() {
        Ok(runtime) => {
            let _ = report.send(Ok(()));
            runtime.block_on(run_jobs(jobs, host_netns));
        }
        Err(error) => {
            let _ = report.send(Err(error));
        }
    })?;
    started.recv().map_err(io::Error::other)??;
    Ok(queue)
}

async fn run_jobs(mut jobs: mpsc::UnboundedReceiver<Job>, host_netns: Arc<Netns>) {
    while let Some(job) = jobs.recv().await {
        let host_netns = host_netns.clone();
        tokio::task::spawn_local(async move {
            job().await;
            // A worker stays in the pod where it last made a socket, and would keep a deleted one alive.
            let _ = host_netns.enter_sticky();
        });
    }
}
