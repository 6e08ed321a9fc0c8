//! One worker's accept loop for one pod's mTLS connections.
//!
//! Each connection is authenticated, authorized and delivered, and then relayed as TCP whatever it carries.
//! The caller is told how that went in the first frame, before it has sent any of the application's bytes.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    io,
    net::SocketAddr,
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use rhumb_destination_core::Decision;
use rhumb_traffic::Peer;
use tokio::{
    sync::mpsc,
    task,
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use super::{
    config::{InboundConfig, InboundPhase},
    deliver::{DeliveryTableRequest, connect_as_client, connect_from_other_port, ensure_table},
    renewal::keep_authenticated,
};
use crate::{
    clock::{Seconds, Time, now},
    handover::{
        message::{Kind, Moved},
        receiver::{HandoverListener, Offer, ReceivedConnection},
        sender::HandoverSender,
    },
    identity::{
        handshake::{ConnectStatus, PodAuthenticator},
        store::{RejectReason, Side},
    },
    net::{
        app_socket::follow_options,
        frame::ControlFrame,
        listener::{DRAIN_GRACE, accept, register_all},
        relay::HalfDuplex,
        socket::Socket,
    },
    pod_calls::ConnectionMeter,
    quota::{Limit, Permit, Resource},
    scheduler::spawn_in_span,
    sync::Subscriber,
    workload::Workload,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the application may take to accept. The caller has given up by then.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(30);
/// An unfinished handshake is dropped once this many connections have come after it.
const MAX_PENDING_HANDSHAKES: usize = 4096;
/// A handshake that has taken longer than this counts as slow.
const SLOW_HANDSHAKE: Seconds = 2.0;
/// A slow handshake is dropped once this many connections have come after it.
const MAX_PENDING_IF_SLOW: usize = 512;
/// While the whole node has too many handshakes, one is dropped once this many have come after it.
const MAX_PENDING_IF_CROWDED: usize = 64;

/// One pod, on one worker.
pub(crate) struct InboundProxy {
    workload: Arc<Workload>,
    config: Subscriber<InboundConfig>,
    table_writer: mpsc::UnboundedSender<DeliveryTableRequest>,
    handover_sender: HandoverSender,
    /// A new config is applied to these from the accept loop, so that no connection has to watch for it.
    connections: RefCell<HashMap<task::Id, InboundConn>>,
    has_logged_table_error: Cell<bool>,
    /// The ports that it listens on.
    ports: Vec<u16>,
}

struct InboundConn {
    task: AbortHandle,
    /// None until it has been let in.
    admitted: Option<Admitted>,
}

struct Admitted {
    socket: Weak<Socket>,
    source: SocketAddr,
    /// The port that was dialled, and the one that it leads to.
    ports: [u16; 2],
}

/// Recent connections and when they came, oldest first. Some may have finished their handshakes.
type PendingHandshakes = VecDeque<(task::Id, Time)>;

impl InboundProxy {
    pub(crate) fn new(
        workload: Arc<Workload>,
        config: Subscriber<InboundConfig>,
        table_writer: mpsc::UnboundedSender<DeliveryTableRequest>,
        handover_sender: HandoverSender,
    ) -> Self {
        Self {
            workload,
            config,
            table_writer,
            handover_sender,
            connections: RefCell::default(),
            has_logged_table_error: Cell::new(false),
            ports: Vec::new(),
        }
    }

    /// Serves until the pod is closing and its last connection has ended, or its config is dropped.
    pub(crate) async fn run(
        mut self,
        listeners: Vec<socket2::Socket>,
        handover_listener: HandoverListener,
    ) -> io::Result<()> {
        self.ports = listeners
            .iter()
            .filter_map(|listener| Some(listener.local_addr().ok()?.as_socket()?.port()))
            .collect();
        let listeners = register_all(listeners)?;
        let mut config = self.config.clone();
        let proxy = Rc::new(self);
        let mut tasks = JoinSet::new();
        let mut pending_handshakes = PendingHandshakes::new();
        loop {
            let is_drained = tasks.is_empty() && proxy.phase() == InboundPhase::Closing;
            tokio::select! {
                (client, dialled) = accept(&listeners) => {
                    let span = tracing::debug_span!("inbound", pod = %proxy.workload.name, %dialled);
                    let task = spawn_in_span(&mut tasks, span, proxy.clone().serve(client, dialled));
                    pending_handshakes.push_back((task.id(), now()));
                    proxy.connections.borrow_mut().insert(task.id(), InboundConn { task, admitted: None });
                    proxy.shed_handshakes(&mut pending_handshakes);
                }
                offer = handover_listener.accept(&proxy.workload), if proxy.phase() < InboundPhase::Closing => {
                    let span = tracing::debug_span!("inbound", pod = %proxy.workload.name);
                    let task = spawn_in_span(&mut tasks, span, proxy.clone().resume(offer));
                    proxy.connections.borrow_mut().insert(task.id(), InboundConn { task, admitted: None });
                }
                Some(ended) = tasks.join_next_with_id() => {
                    let id = ended.map_or_else(|error| error.id(), |(id, _)| id);
                    proxy.connections.borrow_mut().remove(&id);
                }
                () = async { sleep(DRAIN_GRACE).await }, if is_drained => return Ok(()),
                changed = config.changed() => match changed {
                    Ok(()) => proxy.follow_config(),
                    Err(_) => return Ok(()),
                },
            }
        }
    }

    async fn serve(self: Rc<Self>, client: Socket, dialled: SocketAddr) -> Option<()> {
        let (client, application, _permit) = Box::pin(self.admit(client, dialled)).await?;
        let (mut up, mut down) = (HalfDuplex::new(Vec::new()), HalfDuplex::new(Vec::new()));
        let meter = self.meter(&client)?.opened();
        self.relay(dialled, &meter, (&client, &mut up), (&application, &mut down)).await.ok()
    }

    /// Takes a connection over from the previous agent, if this one's rules allow it too.
    async fn resume(self: Rc<Self>, offer: impl Future<Output = io::Result<Offer>>) -> Option<()> {
        let _permit = self.workload.quota.inbound_connection()?;
        let offer = offer.await.ok()?;
        let ReceivedConnection { kind, dialled, target_port, client: (client, _), server, .. } =
            &offer.connection;
        // A socket that has closed both ways has no peer, but the delivery has the same address.
        let source = client.tcp.peer_address().or(server.as_ref()?.0.tcp.local_address())?;
        let ports = [dialled.port(), *target_port];
        let is_refused = matches!(self.authorize(client, source, ports), Decision::Refused(_));
        if *kind != Kind::Relay || client.peer().is_none() || is_refused {
            return None;
        }
        let ReceivedConnection { dialled, client: (client, mut up), server, .. } =
            offer.confirm().ok()?;
        let (client, (application, mut down)) = (Rc::new(client), server?);
        let admitted = Admitted { socket: Rc::downgrade(&client), source, ports };
        self.connections.borrow_mut().get_mut(&task::id())?.admitted = Some(admitted);
        let meter = self.meter(&client)?;
        self.relay(dialled, &meter, (&client, &mut up), (&application, &mut down)).await.ok()
    }

    /// A meter for this task's connection, once that has been let in.
    fn meter(&self, client: &Socket) -> Option<ConnectionMeter> {
        let connections = self.connections.borrow();
        let Admitted { source, ports: [dialled, delivered], .. } =
            connections.get(&task::id())?.admitted.as_ref()?;
        let meter = |port| {
            let (address, identity) = (source.ip().to_canonical(), client.peer().cloned());
            self.workload.calls.meter(Peer::Caller { address, port, identity, was_routed: true })
        };
        // Where the pod's own NAT changes the port, a policy has to allow the caller on both.
        if dialled != delivered {
            drop(meter(*dialled).opened());
        }
        Some(meter(*delivered))
    }

    /// Carries a connection that has been let in, for as long as its caller stays authenticated.
    async fn relay(
        &self,
        dialled: SocketAddr,
        meter: &ConnectionMeter,
        (client, up): (&Socket, &mut HalfDuplex),
        (application, down): (&Socket, &mut HalfDuplex),
    ) -> io::Result<()> {
        let describe = || {
            let connections = self.connections.borrow();
            let admitted = connections.get(&task::id()).and_then(|open| open.admitted.as_ref());
            let target_port = admitted.map_or(dialled.port(), |admitted| admitted.ports[1]);
            Moved { target_port: target_port.into(), ..Moved::new(Kind::Relay, dialled) }
        };
        let ask_to_leave = || client.send_control(ControlFrame::Leaving, 0);
        let relay = self.handover_sender.relay(
            describe,
            (client, up),
            (application, down),
            |event| meter.observe(&event),
            ask_to_leave,
        );
        let look_after = async {
            let ends = || Some((application.tcp.peer_address()?, application.tcp.local_address()?));
            follow_options(&self.workload.sockets, ends, client).await;
            keep_authenticated(client).await
        };
        // A busy relay may leave the task none of its budget.
        tokio::select! {
            biased;
            result = relay => result,
            error = task::unconstrained(look_after) => Err(error),
        }
    }

    /// Returns the client's socket and the application's, or None if the client was turned away.
    async fn admit(
        &self,
        client: Socket,
        dialled: SocketAddr,
    ) -> Option<(Rc<Socket>, Socket, Permit)> {
        let _counted = self.workload.quota.count(Resource::Handshakes, 1);
        let source = client.tcp.peer_address()?;
        // If the pod's own NAT has translated the flow, its socket has the address that it was sent on to.
        let local = client.tcp.local_address()?;
        let translated = (!self.ports.contains(&local.port())).then_some(local);
        let client = Rc::new(self.authenticate(client, source).await?);
        let refuse = |status: ConnectStatus| {
            client.send_control(ControlFrame::Status, status as u8);
            client.disarm_reset();
            None
        };
        let ports = [dialled.port(), translated.unwrap_or(dialled).port()];
        let decision = self.authorize(&client, source, ports);
        self.workload.tls.record_decision(
            (&self.config.load().rules, &decision),
            client.peer()?,
            source,
            dialled.port(),
        );
        if matches!(decision, Decision::Refused(_)) {
            return refuse(ConnectStatus::Forbidden);
        }
        let Some(permit) = self.workload.quota.inbound_connection() else {
            return refuse(ConnectStatus::Undeliverable);
        };
        let admitted = Admitted { socket: Rc::downgrade(&client), source, ports };
        self.connections.borrow_mut().get_mut(&task::id())?.admitted = Some(admitted);
        // What was dialled to the listener itself was not translated, and is for no application.
        if translated.is_none() && local.port() == dialled.port() {
            return refuse(ConnectStatus::Undeliverable);
        }
        let Ok(Ok(application)) =
            timeout(DELIVERY_TIMEOUT, self.deliver(source, dialled, translated)).await
        else {
            return refuse(ConnectStatus::Undeliverable);
        };
        if let Some((local, remote)) =
            application.tcp.peer_address().zip(application.tcp.local_address())
        {
            self.workload.sockets.copy_current(local, remote, &client);
        }
        client.send_control(ControlFrame::Status, ConnectStatus::Delivered as u8);
        if self.asks_to_leave() {
            client.send_control(ControlFrame::Leaving, 0);
        }
        Some((client, application, permit))
    }

    /// Finishes the TLS handshake, and reads the client's identity from its certificate.
    async fn authenticate(&self, client: Socket, source: SocketAddr) -> Option<Socket> {
        let tls = &self.workload.tls;
        let handshake = client.handshake(PodAuthenticator::new(tls, Side::Server, source, None));
        match timeout(HANDSHAKE_TIMEOUT, handshake).await {
            Ok(finished) => finished.ok(),
            Err(silent) => {
                tls.refused(RejectReason::NotTls, Side::Server, source, &io::Error::from(silent));
                None
            }
        }
    }

    /// The stricter of the decisions for two ports.
    fn authorize(&self, client: &Socket, source: SocketAddr, ports: [u16; 2]) -> Decision {
        let rules = &self.config.load().rules;
        match ports.map(|port| rules.authorize(client.peer(), source.ip(), port)) {
            [Decision::Allowed, decision]
            | [_, decision @ Decision::Refused(_)]
            | [decision, _] => decision,
        }
    }

    async fn deliver(
        &self,
        source: SocketAddr,
        dialled: SocketAddr,
        translated: Option<SocketAddr>,
    ) -> io::Result<Socket> {
        if let Err(error) = ensure_table(&self.workload, &self.table_writer).await {
            if !self.has_logged_table_error.get() {
                self.has_logged_table_error.set(true);
                tracing::error!(pod = %self.workload.name, %error, "cannot deliver mTLS connections");
            }
            return Err(error);
        }
        match translated {
            None => connect_as_client(&self.workload, source, dialled).await,
            Some(to) => connect_from_other_port(&self.workload, source.ip(), to).await,
        }
    }

    /// Drops the oldest of too many unfinished handshakes. Anyone can start one, so they count
    /// against no limit of the pod's, and a newcomer is never the one that is turned away.
    fn shed_handshakes(&self, pending: &mut PendingHandshakes) {
        let connections = self.connections.borrow();
        while let Some((id, since)) = pending.front() {
            if let Some(unfinished) = connections.get(id).filter(|open| open.admitted.is_none()) {
                let max_pending = if self.workload.quota.is_crowded() {
                    MAX_PENDING_IF_CROWDED
                } else if now() - since > SLOW_HANDSHAKE {
                    MAX_PENDING_IF_SLOW
                } else {
                    MAX_PENDING_HANDSHAKES
                };
                if pending.len() <= max_pending {
                    break;
                }
                unfinished.task.abort();
                self.workload.quota.refused(Limit::InboundConnections);
            }
            pending.pop_front();
        }
    }

    fn follow_config(&self) {
        self.handover_sender.announce(self.config.load().successor);
        self.connections.borrow().values().for_each(|open| self.recheck(open));
    }

    fn asks_to_leave(&self) -> bool {
        let config = self.config.load();
        config.phase >= InboundPhase::Leaving && config.successor.is_none()
    }

    /// Applies a new config to a connection that is open.
    fn recheck(&self, InboundConn { task, admitted }: &InboundConn) {
        let Some(Admitted { socket, source, ports }) = admitted else { return };
        let Some(socket) = socket.upgrade() else { return };
        let decision = self.authorize(&socket, *source, *ports);
        // A connection that is only audited was counted when it came, and is not counted again.
        if let (Decision::Refused(_), Some(caller)) = (&decision, socket.peer()) {
            self.workload.tls.record_decision(
                (&self.config.load().rules, &decision),
                caller,
                *source,
                ports[0],
            );
            task.abort();
        } else if self.asks_to_leave() {
            socket.send_control(ControlFrame::Leaving, 0);
        }
    }

    fn phase(&self) -> InboundPhase {
        self.config.load().phase
    }
}
