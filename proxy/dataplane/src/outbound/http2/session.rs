//! Ties a client's connection to the servers behind it.
//!
//! An HTTP/2 client takes the server's SETTINGS to mean that somebody is there, and an open connection to
//! mean that they still are. gRPC's `wait_for_ready` and its own balancers rely on both. So the agent
//! greets a client only once a server has greeted the agent, and sends GOAWAY when no server is left.
//!
//! A port with routes is different. Its requests may go to any backend or be answered by the agent, so the
//! client's connection depends on no server.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use h2::Reason;
use http::HeaderMap;
use tokio::{sync::Notify, time::sleep};

use crate::{
    balance::{endpoint::Endpoint, in_flight::InFlight, picker::endpoints_left},
    clock::{Seconds, now},
    http2::{
        coalesce::Coalescer,
        escape,
        peer::{GoAway, Greeting},
        pool::{Needs, Pool, StreamSlot},
        settings::Settings,
    },
    net::{error::ConnectError, socket::Socket},
    outbound::{
        connection::{Connection, Upstream},
        stack,
        stack::{
            policy::Cause,
            request::{Blame, Failure, Message, Request, ResponseClass, SendError},
        },
    },
};

/// How long a server may take to send its SETTINGS, while there are other endpoints to try.
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a request that was sent without waiting for SETTINGS is held for them. A server that shares a
/// port between protocols may need to see a request first.
const EAGER_CLIENT_TIMEOUT: Duration = Duration::from_millis(250);
/// A connection that its server closes within this long of a request was not closed for being idle.
const BUSY_PERIOD: Seconds = 1.0;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// What the streams of one client connection share.
pub(crate) struct Session {
    pub(crate) connection: Rc<Connection>,
    pub(crate) pool: Pool,
    mirror_pool: OnceCell<Rc<Pool>>,
    pub(crate) coalescer: Rc<Coalescer>,
    /// Notified when a stream finds that no endpoint can be reached.
    pub(crate) no_endpoints: Notify,
}

/// Why no server has greeted the agent.
pub(crate) enum NoServer {
    Unreachable(ConnectError),
    /// The server hung up, or kept silent.
    Silent,
    /// The server speaks another protocol, and said this.
    NotHttp2(Vec<u8>),
}

/// A connection with no request, as the stack sees it. The server's SETTINGS are its response.
struct Http2Connect<'a> {
    session: &'a Session,
    /// The connection that was made before the client spoke, for the first attempt.
    preconnected: Cell<Option<Socket>>,
    /// How many endpoints have been tried.
    attempts: Cell<usize>,
}

impl Session {
    pub(crate) fn new(connection: Rc<Connection>) -> Self {
        Self {
            connection,
            pool: Pool::default(),
            mirror_pool: OnceCell::new(),
            coalescer: Rc::default(),
            no_endpoints: Notify::new(),
        }
    }

    /// The connections that carry the copies of its requests.
    pub(crate) fn mirror_pool(&self) -> Rc<Pool> {
        self.mirror_pool.get_or_init(Rc::default).clone()
    }

    /// Connects to some endpoint, and returns its settings.
    pub(crate) async fn connect(&self, upstream: Option<Upstream>) -> Result<Settings, NoServer> {
        let (in_flight, socket) =
            upstream.map(|upstream| (upstream.in_flight, upstream.socket)).unzip();
        let request = Request::new(
            &self.connection,
            Http2Connect { session: self, preconnected: Cell::new(socket), attempts: Cell::new(0) },
        );
        request.preselected.set(in_flight);
        match stack::call(&request).await {
            Ok(response) => Ok(response.body),
            Err(Failure::Connect { error, .. }) => Err(NoServer::Unreachable(error)),
            Err(Failure::Send { error, .. }) => Err(error.detail),
            Err(Failure::Timeout { .. }) => Err(NoServer::Silent),
        }
    }

    /// Looks after the connections to servers, until the client is to be sent this GOAWAY.
    pub(crate) async fn keep_connected(&self) -> GoAway {
        let graceful = GoAway { reason: Reason::NO_ERROR, debug_data: Vec::new() };
        loop {
            tokio::select! {
                () = self.pool.changed() => {}
                () = async { sleep(SWEEP_INTERVAL).await }, if self.pool.len() > 1 => {}
            }
            let ended = self.pool.sweep(now(), self.connection.pod.is_short_of_descriptors());
            let was_last =
                !ended.is_empty() && self.pool.len() == 0 && !self.connection.has_other_backends();
            // A gRPC client that is told that it pings too often slows down. No other server would cure that.
            let is_for_client = |goaway: &GoAway| {
                goaway.reason == Reason::ENHANCE_YOUR_CALM
                    || (was_last && goaway.reason != Reason::NO_ERROR)
            };
            let mut goaways =
                ended.iter().filter_map(|conn| conn.state.server.goaway.borrow().clone());
            if let Some(goaway) = goaways.find(is_for_client) {
                return goaway;
            }
            let was_busy = ended
                .iter()
                .any(|conn| conn.used_at.get().is_some_and(|at| now() - at < BUSY_PERIOD));
            drop(ended);
            if was_last && !(was_busy && Box::pin(self.connect(None)).await.is_ok()) {
                return graceful;
            }
        }
    }
}

/// What a request with these fields needs of a connection to `endpoint`.
pub(super) fn needs(connection: &Connection, endpoint: &Endpoint, fields: &HeaderMap) -> Needs {
    let peer = connection.pod.workload.expected_peer(endpoint.backend.address.ip());
    Needs { peer, restores: escape::has_carriers(fields) }
}

impl Message for Http2Connect<'_> {
    type Upstream = StreamSlot;
    type Body = Settings;
    type Error = NoServer;

    const MAX_RESENDS: u8 = 0;

    fn is_idempotent(&self) -> bool {
        true
    }

    fn can_replay(&self) -> bool {
        true
    }

    async fn checkout(
        &self,
        endpoint: &Arc<Endpoint>,
        _is_first_attempt: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<StreamSlot, ConnectError> {
        self.attempts.update(|count| count + 1);
        let slot = self
            .session
            .pool
            .reserve(endpoint, needs(&self.session.connection, endpoint, &HeaderMap::new()));
        let connect = async || match self.preconnected.take() {
            Some(socket) => Ok(socket),
            None => connect().await,
        };
        slot.sender(connect).await?;
        Ok(slot)
    }

    async fn send(
        &self,
        slot: StreamSlot,
        in_flight: &mut InFlight,
    ) -> Result<(ResponseClass, Settings), SendError<NoServer>> {
        in_flight.client_sent();
        let has_choice =
            self.attempts.get() < endpoints_left(&self.session.connection.balancer, &[]);
        let impatient_client = async {
            self.session.pool.client().has_sent_request.wait().await;
            sleep(EAGER_CLIENT_TIMEOUT).await;
        };
        let defaults = Greeting::Settings(Settings::default());
        let greeting = tokio::select! {
            biased;
            greeting = slot.state.server.greeting.wait() => greeting,
            () = impatient_client => &defaults,
            () = sleep(SETTINGS_TIMEOUT), if has_choice => &Greeting::None,
        };
        let (cause, detail) = match greeting {
            Greeting::Settings(settings) => {
                in_flight.pass();
                return Ok((ResponseClass::Opaque, settings.clone()));
            }
            Greeting::Other(bytes) => (Cause::Failed, NoServer::NotHttp2(bytes.clone())),
            Greeting::None => (Cause::Unreachable, NoServer::Silent),
        };
        slot.close();
        Err(SendError { cause, blame: Blame::Refusal, detail })
    }
}
