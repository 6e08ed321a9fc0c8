//! Worker threads. Each has its own runtime, and its own listeners and pools in every pod.

use std::{
    cell::Cell,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    rc::Rc,
    sync::Arc,
    thread,
    time::Duration,
};

use rhumb_capture::{Netns, UPSTREAM_MARK};
use rustix::{
    io::Errno,
    net::{SocketFlags, accept_with, sockopt},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::{Builder, LocalOptions},
    sync::{Notify, mpsc, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};

use crate::{
    agent::Known,
    balance::{Endpoint, Routes, Time, now},
    caller::Caller,
    connection, dns, http1, http2,
    mtls::inbound,
    socket::{self, Socket},
};

const BACKLOG: i32 = 4096;
const SWEEP: Duration = Duration::from_secs(1);
/// How long accepting pauses when descriptors or memory have run out.
const STARVED: Duration = Duration::from_millis(100);
/// The least seconds between a worker's warnings of that.
const STARVED_WARNINGS: Time = 10.0;
/// How long a draining pod's listeners stay open, for connections already on their way.
pub(crate) const STRAGGLERS: Duration = Duration::from_millis(200);

/// The pool of workers.
pub(crate) struct Workers(Vec<mpsc::UnboundedSender<Job>>);

/// The workers' service of one pod. Dropping it resets the pod's connections.
pub(crate) struct Serving {
    /// The listening address of each family that the pod has.
    pub(crate) listeners: Vec<SocketAddr>,
    draining: watch::Sender<bool>,
}

enum Job {
    Connections(Assignment),
    Lookups(dns::Service),
    Inbound(inbound::Service),
}

struct Assignment {
    caller: Arc<Caller>,
    listeners: Vec<socket2::Socket>,
    draining: watch::Receiver<bool>,
}

/// Where a redirected connection's target is looked up.
#[derive(Clone)]
pub(crate) struct Directory {
    pub(crate) routes: Arc<Routes>,
    pub(crate) known: watch::Receiver<Known>,
}

/// One pod, on one worker.
pub(crate) struct Site {
    pub(crate) caller: Arc<Caller>,
    pub(crate) directory: Directory,
    pub(crate) http1: http1::Pool,
    pub(crate) http2: http2::Pool,
    is_draining: Cell<bool>,
    drain: Notify,
}

impl Workers {
    pub(crate) fn start(
        count: usize,
        directory: &Directory,
        host_netns: &Arc<Netns>,
    ) -> io::Result<Self> {
        let start = |index| {
            let (assign, mut assignments) = mpsc::unbounded_channel::<Job>();
            let (started, has_started) = std::sync::mpsc::channel();
            let (directory, host_netns) = (directory.clone(), host_netns.clone());
            thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                match Builder::new_current_thread()
                    .enable_all()
                    .build_local(LocalOptions::default())
                {
                    Err(error) => drop(started.send(error)),
                    Ok(runtime) => runtime.block_on(async move {
                        drop(started);
                        while let Some(job) = assignments.recv().await {
                            tokio::task::spawn_local(
                                job.run(directory.clone(), host_netns.clone()),
                            );
                        }
                    }),
                }
            })?;
            has_started.recv().map_or(Ok(assign), Err)
        };
        (0..count).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// Makes each worker listen in the calling thread's namespace, which must be `caller`'s.
    pub(crate) fn serve(&self, caller: &Arc<Caller>) -> io::Result<Serving> {
        let mut addresses = loopbacks()?;
        let (sender, draining) = watch::channel(false);
        for worker in &self.0 {
            let listeners = addresses.iter_mut().map(listen).collect::<io::Result<_>>()?;
            let assignment =
                Assignment { caller: caller.clone(), listeners, draining: draining.clone() };
            worker
                .send(Job::Connections(assignment))
                .map_err(|_| io::Error::other("a worker has stopped"))?;
        }
        Ok(Serving { listeners: addresses, draining: sender })
    }

    /// The same for the pod's mTLS, on every address. Returns where the listeners are.
    pub(crate) fn serve_inbound(
        &self,
        caller: &Arc<Caller>,
        orders: &watch::Sender<inbound::Orders>,
    ) -> io::Result<Vec<SocketAddr>> {
        let mut addresses = loopbacks()?;
        let everywhere = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        addresses.iter_mut().zip(everywhere).for_each(|(address, ip)| address.set_ip(ip));
        for worker in &self.0 {
            let listeners: Vec<_> = addresses.iter_mut().map(listen).collect::<io::Result<_>>()?;
            // What they accept inherits the mark, which tells it from the application's own.
            listeners.iter().try_for_each(|listener| listener.set_mark(UPSTREAM_MARK))?;
            let service =
                inbound::Service { caller: caller.clone(), listeners, orders: orders.subscribe() };
            worker
                .send(Job::Inbound(service))
                .map_err(|_| io::Error::other("a worker has stopped"))?;
        }
        Ok(addresses)
    }

    /// Gives one pod's DNS to one of the workers.
    pub(crate) fn serve_dns(&self, service: dns::Service) -> io::Result<()> {
        let sent =
            fastrand::choice(&self.0).and_then(|worker| worker.send(Job::Lookups(service)).ok());
        sent.ok_or_else(|| io::Error::other("a worker has stopped"))
    }
}

impl Job {
    async fn run(self, directory: Directory, host_netns: Arc<Netns>) {
        match self {
            Self::Connections(assignment) => Box::pin(serve(assignment, directory)).await,
            Self::Lookups(service) => Box::pin(service.run()).await,
            Self::Inbound(service) => Box::pin(service.run()).await,
        }
        // A worker stays in the pod where it last made a socket, and would keep a deleted one alive.
        let _ = host_netns.enter_sticky();
    }
}

/// The loopback address of each family that the calling thread's namespace has, IPv4's first.
pub(crate) fn loopbacks() -> io::Result<Vec<SocketAddr>> {
    let [v4, v6]: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()];
    match std::net::UdpSocket::bind(v6) {
        Ok(_) => Ok(vec![v4, v6]),
        Err(e)
            if matches!(
                Errno::from_io_error(&e),
                Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)
            ) =>
        {
            Ok(vec![v4])
        }
        Err(error) => Err(error),
    }
}

/// Listens on `address`, and fills in its port. The kernel spreads connections over the listeners.
pub(crate) fn listen(address: &mut SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket::tcp(*address)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    // Set before a bind to port 0, this could pick a port that another agent is listening on.
    socket.set_reuse_port(address.port() != 0)?;
    socket.bind(&(*address).into())?;
    socket.set_reuse_port(true)?;
    socket.listen(BACKLOG)?;
    *address = socket.local_addr()?.as_socket().unwrap_or(*address);
    Ok(socket)
}

impl Serving {
    /// Asks HTTP clients to connect again. Other connections go on until this is dropped.
    pub(crate) fn drain(&self) {
        self.draining.send_replace(true);
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.draining.is_closed()
    }
}

impl Site {
    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.get()
    }

    pub(crate) async fn draining(&self) {
        if !self.is_draining() {
            self.drain.notified().await;
        }
    }

    /// Closes the idle connections to an endpoint that nobody will call again.
    pub(crate) fn forget(&self, endpoint: &Endpoint) {
        self.http1.forget(endpoint);
        self.http2.forget(endpoint);
    }

    fn sweep(&self, all: bool) {
        self.http1.sweep(all);
        self.http2.sweep(all);
        self.caller.sweep();
    }
}

async fn serve(Assignment { caller, listeners, mut draining }: Assignment, directory: Directory) {
    let site = Rc::new(Site {
        caller,
        directory,
        http1: http1::Pool::default(),
        http2: http2::Pool::default(),
        is_draining: Cell::new(false),
        drain: Notify::new(),
    });
    let listeners: Vec<_> =
        match listeners.into_iter().map(|l| socket::register(l, Interest::READABLE)).collect() {
            Ok(listeners) => listeners,
            Err(error) => return tracing::error!(pod = %site.caller.name, %error, "cannot listen"),
        };
    let mut connections = JoinSet::new();
    let mut sweep = interval(SWEEP);
    sweep.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let has_pooled = !(site.http1.is_empty() && site.http2.is_empty());
        tokio::select! {
            (client, dialled) = accept(&listeners) => {
                connections.spawn_local(connection::serve(site.clone(), client, dialled));
            }
            Some(_) = connections.join_next() => {}
            _ = sweep.tick(), if has_pooled || !connections.is_empty() => site.sweep(false),
            () = async { sleep(STRAGGLERS).await }, if site.is_draining() && connections.is_empty() => break,
            changed = draining.changed() => match changed {
                Ok(()) => {
                    site.is_draining.set(true);
                    site.drain.notify_waiters();
                }
                Err(_) => break,
            },
        }
    }
    site.sweep(true);
}

/// The next connection, and the address that it was dialled to before the redirect.
pub(crate) async fn accept(listeners: &[AsyncFd<socket2::Socket>]) -> (Socket, SocketAddr) {
    thread_local!(static WARNED: Cell<Time> = const { Cell::new(Time::MIN) });
    loop {
        let (is_v4, mut readiness) = std::future::poll_fn(|cx| {
            let mut polls = listeners
                .iter()
                .enumerate()
                .map(|(i, l)| l.poll_read_ready(cx).map(|r| (i == 0, r)));
            polls.find(|poll| poll.is_ready()).unwrap_or(std::task::Poll::Pending)
        })
        .await;
        let Ok(readiness) = &mut readiness else { return std::future::pending().await };
        let socket = match accept_with(
            readiness.get_inner(),
            SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        ) {
            Ok(socket) => socket,
            Err(Errno::AGAIN) => {
                readiness.clear_ready();
                continue;
            }
            Err(Errno::CONNABORTED) => continue,
            Err(error) => {
                if now() - WARNED.get() > STARVED_WARNINGS {
                    WARNED.set(now());
                    tracing::warn!(%error, "cannot accept a connection");
                }
                sleep(STARVED).await;
                continue;
            }
        };
        // If it fails, the socket keeps its listener's times.
        let _ = socket::stagger_keepalive(&socket);
        let dialled = match is_v4 {
            true => sockopt::ip_original_dst(&socket).map(SocketAddr::V4),
            false => sockopt::ipv6_original_dst(&socket).map(SocketAddr::V6),
        };
        if let (Ok(dialled), Ok(socket)) = (dialled, Socket::new(socket.into())) {
            return (socket, dialled);
        }
    }
}
