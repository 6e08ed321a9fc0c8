//! Takes a pod's mTLS connections, and delivers those that it allows to its application.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    io,
    net::{IpAddr, SocketAddr},
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use rhumb_capture::{DELIVERY_MARK, delivery_table, nft::Nftables};
use rhumb_destination::Inbound;
use rustix::io::Errno;
use tokio::{
    io::Interest,
    sync::watch,
    task::{self, AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use super::{Refusal, Side, Verdict};
use crate::{
    balance::{Time, now},
    caller::Caller,
    limits::{Limit, Permit},
    lock,
    relay::{Flow, relay},
    socket::{self, Signal, Socket},
    worker::{STRAGGLERS, accept},
};

const HANDSHAKE: Duration = Duration::from_secs(10);
/// A handshake that has taken this many seconds
const SLOW_HANDSHAKE: Time = 2.0;
/// is dropped once this many connections have come after it, and any after the second.
const ARRIVALS: (usize, usize) = (512, 4096);
/// The same while the node has too many.
const CROWDED_ARRIVALS: usize = 64;
/// How long the application may take to accept. The caller has given up by then.
const DELIVERY: Duration = Duration::from_secs(30);

/// What the workers are to do for the pod. When its sender is dropped, they reset its connections.
#[derive(Clone, PartialEq)]
pub(crate) struct Orders {
    pub(crate) rules: Arc<Inbound>,
    pub(crate) phase: Phase,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Phase {
    Serving,
    /// Callers are asked to send no new request on the connections that they have.
    Leaving,
    /// The same, and the last connection's end is the end.
    Closing,
}

/// One pod's listeners, on their way to a worker.
pub(crate) struct Service {
    pub(crate) caller: Arc<Caller>,
    pub(crate) listeners: Vec<socket2::Socket>,
    pub(crate) orders: watch::Receiver<Orders>,
}

/// One pod, on one worker.
struct Host {
    caller: Arc<Caller>,
    orders: watch::Receiver<Orders>,
    /// New orders are carried out from here, so that no connection has to watch for them.
    guests: RefCell<HashMap<task::Id, Guest>>,
    has_complained: Cell<bool>,
}

struct Guest {
    task: AbortHandle,
    /// Once it has been let in, its socket, and where it is from and to.
    admitted: Option<(Weak<Socket>, SocketAddr, u16)>,
}

impl Service {
    pub(crate) async fn run(self) {
        let Self { caller, listeners, mut orders } = self;
        let listeners = listeners.into_iter().map(|l| socket::register(l, Interest::READABLE));
        let listeners = match listeners.collect::<io::Result<Vec<_>>>() {
            Ok(listeners) => listeners,
            Err(error) => return tracing::error!(pod = %caller.name, %error, "cannot listen"),
        };
        let host = Rc::new(Host {
            caller,
            orders: orders.clone(),
            guests: RefCell::default(),
            has_complained: Cell::new(false),
        });
        let (mut tasks, mut strangers) = (JoinSet::new(), VecDeque::new());
        loop {
            let is_over = tasks.is_empty() && orders.borrow().phase == Phase::Closing;
            tokio::select! {
                (client, dialled) = accept(&listeners) => {
                    let task = tasks.spawn_local(host.clone().serve(client, dialled));
                    strangers.push_back((task.id(), now()));
                    host.guests.borrow_mut().insert(task.id(), Guest { task, admitted: None });
                    host.make_room(&mut strangers);
                }
                Some(ended) = tasks.join_next_with_id() => {
                    host.guests.borrow_mut().remove(&ended.map_or_else(|e| e.id(), |(id, _)| id));
                }
                () = async { sleep(STRAGGLERS).await }, if is_over => return,
                changed = orders.changed() => match changed {
                    Ok(()) => host.guests.borrow().values().for_each(|guest| host.review(guest)),
                    Err(_) => return,
                },
            }
        }
    }
}

impl Host {
    async fn serve(self: Rc<Self>, client: Socket, dialled: SocketAddr) -> Option<()> {
        let (client, application, _permit) = Box::pin(self.admit(client, dialled)).await?;
        let (mut up, mut down) = (Flow::new(Vec::new()), Flow::new(Vec::new()));
        relay((&client, &mut up), (&application, &mut down), |_| {}).await.ok()
    }

    async fn admit(
        &self,
        client: Socket,
        dialled: SocketAddr,
    ) -> Option<(Rc<Socket>, Socket, Permit)> {
        let (record, _counted) = (&self.caller.record, self.caller.usage.handshake());
        let source = client.plain().peer_addr().ok()?.as_socket()?;
        let credentials = record.credentials.load_full()?;
        let session = credentials.server().ok()?;
        let shaken = timeout(HANDSHAKE, client.handshake(session)).await;
        let identified = shaken
            .unwrap_or(Err(io::ErrorKind::TimedOut.into()))
            .and_then(|shaken| credentials.identify(&shaken).map(|identity| (shaken, identity)));
        let (shaken, identity) = identified
            .inspect_err(|error| {
                let silent = (error.kind() == io::ErrorKind::TimedOut).then_some(Refusal::NotTls);
                let refusal = Refusal::of(error).or(silent);
                refusal.iter().for_each(|why| record.refused(*why, Side::Server, source, error));
            })
            .ok()?;
        record.shook_hands(Side::Server, &shaken);
        let client = Rc::new(shaken.with_peer(identity));
        let refuse = |verdict: Verdict| {
            client.signal(Signal::Verdict, verdict as u8);
            client.finish();
            None
        };
        if !self.allows(&client, source, dialled.port(), true) {
            return refuse(Verdict::Forbidden);
        }
        let Some(permit) = self.caller.usage.permit(Limit::InboundConnections) else {
            return refuse(Verdict::Undeliverable);
        };
        let admitted = Some((Rc::downgrade(&client), source, dialled.port()));
        self.guests.borrow_mut().get_mut(&task::id())?.admitted = admitted;
        // What was dialled to the listener itself was not translated, and is for no application.
        if client.plain().local_addr().ok()?.as_socket()?.port() == dialled.port() {
            return refuse(Verdict::Undeliverable);
        }
        let Ok(Ok(application)) = timeout(DELIVERY, self.deliver(source, dialled)).await else {
            return refuse(Verdict::Undeliverable);
        };
        client.signal(Signal::Verdict, Verdict::Delivered as u8);
        if self.orders.borrow().phase >= Phase::Leaving {
            client.signal(Signal::Leaving, 0);
        }
        Some((client, application, permit))
    }

    /// Connects from the client's own port if it can, since no other connection of the client's has that.
    async fn deliver(&self, source: SocketAddr, to: SocketAddr) -> io::Result<Socket> {
        self.prepare().inspect_err(|error| {
            if !self.has_complained.replace(true) {
                tracing::error!(pod = %self.caller.name, %error, "cannot deliver mTLS connections");
            }
        })?;
        let connect = async |from: SocketAddr| {
            let socket = self.caller.marked_socket(DELIVERY_MARK, || socket::tcp(to))?;
            match from.ip() {
                IpAddr::V4(_) => socket.set_ip_transparent_v4(true)?,
                IpAddr::V6(_) => socket.set_ip_transparent_v6(true)?,
            }
            socket.set_reuse_address(true)?;
            socket.bind(&from.into())?;
            Socket::connect(socket, to).await
        };
        match connect(source).await {
            Err(e)
                if matches!(
                    Errno::from_io_error(&e),
                    Some(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL)
                ) =>
            {
                connect(SocketAddr::new(source.ip(), 0)).await
            }
            connected => connected,
        }
    }

    /// Writes the table that deliveries need, the first time. The control loop may be busy.
    fn prepare(&self) -> io::Result<()> {
        let mut has_deliveries = lock(&self.caller.has_deliveries);
        if !*has_deliveries {
            self.caller.netns.enter_sticky()?;
            let written = Nftables::open().and_then(|mut pod| pod.apply(delivery_table()));
            written.map_err(io::Error::other)?;
            *has_deliveries = true;
        }
        Ok(())
    }

    /// Drops the oldest of too many unfinished handshakes. Anyone can start one, so they count
    /// against no limit of the pod's, and a newcomer is never the one that is turned away.
    fn make_room(&self, arrivals: &mut VecDeque<(task::Id, Time)>) {
        let guests = self.guests.borrow();
        while let Some((id, since)) = arrivals.front() {
            if let Some(stranger) = guests.get(id).filter(|guest| guest.admitted.is_none()) {
                let most = if now() - since > SLOW_HANDSHAKE { ARRIVALS.0 } else { ARRIVALS.1 };
                let most = if self.caller.usage.is_crowded() { CROWDED_ARRIVALS } else { most };
                if arrivals.len() <= most {
                    break;
                }
                stranger.task.abort();
                self.caller.usage.refused(Limit::InboundConnections);
            }
            arrivals.pop_front();
        }
    }

    fn review(&self, Guest { task, admitted }: &Guest) {
        let Some((socket, source, port)) = admitted else { return };
        let Some(socket) = socket.upgrade() else { return };
        if !self.allows(&socket, *source, *port, false) {
            task.abort();
        } else if self.orders.borrow().phase >= Phase::Leaving {
            socket.signal(Signal::Leaving, 0);
        }
    }

    fn allows(&self, client: &Socket, source: SocketAddr, port: u16, is_new: bool) -> bool {
        let decision = self.orders.borrow().rules.authorize(client.peer(), source.ip(), port);
        let is_known = !is_new && !matches!(decision, rhumb_destination::Decision::Refused(_));
        is_known
            || client
                .peer()
                .is_some_and(|who| self.caller.record.admits(&decision, who, source, port))
    }
}
