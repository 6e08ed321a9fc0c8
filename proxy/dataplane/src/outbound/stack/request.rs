//! What passes through the stack, and what a protocol must provide for that.
//!
//! A request goes down as a `&Request`, which tower's retry layer can copy for each attempt. Its body is
//! a stream that cannot be cloned, so each protocol keeps what it has read, and replays that.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use rhumb_policy::route::Retry;
use rhumb_traffic::CallError;

use super::{
    deadline::{CallLimits, Timeout},
    policy::Cause,
};
use crate::{
    balance::{
        baseline::TrafficClass,
        endpoint::{Endpoint, EndpointId},
        in_flight::{CallKind, InFlight},
        service::ServiceBalancer,
    },
    clock::now,
    net::{error::ConnectError, options::FirstSpeaker, socket::Socket},
    outbound::{connection::Connection, record::RequestRecord},
    quota::Limit,
};

/// One request in its protocol's own form. A TCP connection counts as one request with no response.
pub(crate) trait Message {
    /// A connection to an endpoint, or a place on one.
    type Upstream;
    /// What is needed to stream the rest of the response. Every layer moves it, so what is large is boxed.
    type Body;
    /// What is needed to tell the client of an attempt that failed.
    type Error;

    /// How often it may be sent again. Failed connects do not count, since they sent nothing.
    const MAX_RESENDS: u8;

    /// Whether a server that acts on it twice does no harm.
    fn is_idempotent(&self) -> bool;

    /// Whether it can still be sent from its beginning, and the client has seen nothing of a response.
    fn can_replay(&self) -> bool;

    /// Whether its client is known to have gone, or to have ended its stream as one that has gone does.
    fn has_client_left(&self) -> bool {
        false
    }

    /// Where what becomes of it is noted. None for what is no request of a client's, such as a mirror's copy.
    fn record(&self) -> Option<&RequestRecord<'_>> {
        None
    }

    /// What kind of call it is, and which of its pod's other calls it is like.
    fn class(&self) -> (CallKind, TrafficClass) {
        (CallKind::Connection, TrafficClass::default())
    }

    /// An endpoint to which its client has a connection of its own that is still open.
    fn connected_endpoint(&self) -> Option<Arc<Endpoint>> {
        None
    }

    /// Who speaks first on a new connection for it.
    fn first_speaker(&self) -> FirstSpeaker {
        FirstSpeaker::Client
    }

    /// Takes a connection from the protocol's pool, or else makes one with `connect`.
    async fn checkout(
        &self,
        endpoint: &Arc<Endpoint>,
        is_first_attempt: bool,
        connect: impl AsyncFnOnce() -> Result<Socket, ConnectError>,
    ) -> Result<Self::Upstream, ConnectError>;

    /// Sends it, starts the timer of `in_flight`, and waits for the response's head.
    async fn send(
        &self,
        upstream: Self::Upstream,
        in_flight: &mut InFlight,
    ) -> Result<(ResponseClass, Self::Body), SendError<Self::Error>>;

    /// The status in a response's head, for its record and for a route that retries some.
    fn status(_body: &Self::Body) -> Option<Status> {
        None
    }

    /// Lets go of a response that the client will not see, because there is to be another attempt.
    fn discard(&self, _body: Self::Body, _endpoint: &Arc<Endpoint>) {}
}

/// What a response's head says of the outcome.
pub(crate) struct Status {
    pub(crate) http: u16,
    /// A gRPC call that fails at once has its status in the head.
    pub(crate) grpc: Option<u8>,
}

/// A message, with where it comes from and what has been tried for it.
pub(crate) struct Request<'a, M> {
    pub(crate) connection: &'a Connection,
    /// The Service port that it goes to: the one that was called, unless a route has chosen another.
    pub(crate) balancer: &'a Arc<ServiceBalancer>,
    /// None on a port with no route.
    pub(crate) limits: Option<&'a CallLimits<'a>>,
    pub(crate) message: M,
    pub(crate) history: RefCell<History>,
    /// The endpoint that was dialled before the client spoke. The first attempt goes there.
    pub(crate) preselected: Cell<Option<InFlight>>,
}

/// What the earlier attempts of a request have shown.
#[derive(Default)]
pub(crate) struct History {
    /// The endpoints that could not be connected to. They are not tried again.
    pub(crate) unreachable: Vec<EndpointId>,
    /// The endpoints that reset or failed the request. They are tried again only if no other is left.
    pub(crate) failed_by: Vec<EndpointId>,
    pub(crate) resends: u8,
    /// How often it has been tried again because its route says so.
    pub(crate) route_retries: u32,
    /// Whether the next retry has been taken from the budget already.
    pub(crate) is_retry_paid: bool,
    /// Whether some server may have acted on the request.
    pub(crate) may_have_been_processed: bool,
}

/// A request, and the endpoint that has been picked for it.
pub(crate) struct Attempt<'a, M> {
    pub(crate) request: &'a Request<'a, M>,
    pub(crate) in_flight: InFlight,
}

/// An attempt, and the connection to send it on.
pub(crate) struct Connected<'a, M: Message> {
    pub(crate) attempt: Attempt<'a, M>,
    pub(crate) upstream: M::Upstream,
}

/// A response whose head has come.
pub(crate) struct Response<M: Message> {
    pub(crate) body: M::Body,
    /// Keep this until the body has ended, so that the request counts as load until then.
    pub(crate) in_flight: InFlight,
}

/// What the head of a response says of the endpoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ResponseClass {
    Success,
    Failure,
    /// It is gRPC, which gives its status in the trailers. The protocol records the outcome then.
    AwaitingTrailers,
    /// There is no head, because the connection is relayed as TCP.
    Opaque,
}

/// Why an attempt got no response.
pub(crate) enum Failure<M: Message> {
    /// Nothing was sent. There is no endpoint if the Service has none left to try.
    Connect { error: ConnectError, endpoint: Option<EndpointId> },
    /// The request was sent, or sending it failed.
    Send { error: SendError<M::Error>, in_flight: InFlight },
    /// A route's time ran out. There is an endpoint if the limit was on one attempt.
    Timeout { timeout: Timeout, endpoint: Option<EndpointId> },
}

/// A protocol's account of a request that got no response.
pub(crate) struct SendError<E> {
    /// Decides whether the request may be sent again.
    pub(crate) cause: Cause,
    /// Decides what the balancer and the metrics learn.
    pub(crate) blame: Blame,
    pub(crate) detail: E,
}

/// What a request that got no response says of its endpoint.
#[derive(Clone, Copy)]
pub(crate) enum Blame {
    /// The endpoint failed it.
    Endpoint,
    /// It crossed the close of an idle connection. That is nobody's fault, so it counts as a
    /// failure only if the client is going to see one.
    EndpointUnlessRetried,
    /// The endpoint turned it away at once.
    Refusal,
    /// It says nothing.
    Nobody,
    /// Its client gave up. What that says depends on how long it had waited.
    Abandoned,
}

impl<'a, M> Request<'a, M> {
    pub(crate) fn new(connection: &'a Connection, message: M) -> Self {
        let (balancer, history, preselected) =
            (&connection.balancer, RefCell::default(), Cell::new(None));
        Self { connection, balancer, limits: None, message, history, preselected }
    }

    /// A request for which a route has chosen the backend and the limits.
    pub(crate) fn routed(
        connection: &'a Connection,
        balancer: &'a Arc<ServiceBalancer>,
        limits: &'a CallLimits<'a>,
        message: M,
    ) -> Self {
        Self { balancer, limits: Some(limits), ..Self::new(connection, message) }
    }
}

impl<'a, M: Message> Request<'a, M> {
    /// When its route says that it is tried again. That is only for a client that is still waiting.
    pub(crate) fn route_retry(&self) -> Option<&'a Retry> {
        self.limits?.policy.retry.as_ref().filter(|_| !self.message.has_client_left())
    }

    pub(crate) fn has_route_retries_left(&self) -> bool {
        self.route_retry().is_some_and(|retry| self.history.borrow().route_retries < retry.limit)
    }

    /// Takes one retry from the pod's budget, and says whether there was one.
    pub(crate) fn pay_for_retry(&self) -> bool {
        let pod = &self.connection.pod;
        pod.workload.quota.check(pod.budgets.withdraw(self.balancer.address, now()), Limit::Retries)
    }

    /// Where the request goes when the Service has no endpoint left for it. With no mesh, a client's
    /// connection stays with its pod for as long as that keeps it open, in the Service or not.
    pub(crate) fn last_resort(&self, history: &History) -> Option<Arc<Endpoint>> {
        // Under a route, that pod may be another backend's.
        if self.limits.is_some() {
            return None;
        }
        self.message.connected_endpoint().filter(|own| !history.unreachable.contains(&own.id))
    }
}

impl<M: Message> Failure<M> {
    /// What it comes to for the client, if there is no further attempt.
    pub(crate) fn error(&self) -> CallError {
        match self {
            Self::Connect { error: ConnectError::Overflow | ConnectError::Local(_), .. } => {
                CallError::Rejected
            }
            Self::Connect { .. } => CallError::Unreachable,
            Self::Timeout { .. } => CallError::Timeout,
            Self::Send { error: SendError { blame: Blame::Abandoned, .. }, .. }
            | Self::Send { error: SendError { cause: Cause::Local, .. }, .. } => {
                CallError::Abandoned
            }
            Self::Send { .. } => CallError::Reset,
        }
    }
}

impl History {
    pub(crate) fn is_first_attempt(&self) -> bool {
        self.resends == 0 && self.unreachable.is_empty()
    }
}

impl ResponseClass {
    pub(crate) fn of_status(status: Option<u16>) -> Self {
        if status.is_some_and(rhumb_traffic::Response::is_failure_status) {
            Self::Failure
        } else {
            Self::Success
        }
    }
}
