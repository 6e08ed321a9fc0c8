//! What the requests of one client connection share.
//!
//! [`super::serve`] makes one [`Connection`] for each that it accepts, and every request on it carries
//! that through the stack.

use std::{cell::Cell, io, net::SocketAddr, rc::Rc, sync::Arc};

use futures_util::FutureExt;
use rhumb_destination_core::{PortRoutes, RouteTable};
use rhumb_traffic::Peer;

use super::pod::WorkerPod;
use crate::{
    balance::{baseline::TrafficClass, in_flight::InFlight, service::ServiceBalancer},
    clock::{Time, now},
    detect::DetectedProtocol,
    handover::message::{Kind, Moved},
    long_lived::LongLivedKind,
    net::{
        app_socket::SocketProfile,
        error::ConnectError,
        relay::{HalfDuplex, RelayEvent},
        socket::Socket,
    },
    pod_calls::ConnectionMeter,
};

/// The tracing target of the line logged for each connection, at debug level.
pub const CONNECTION_LOG: &str = "rhumb::connection";

/// A connection from a pod, to one Service port or to one other pod.
pub(crate) struct Connection {
    pub(crate) pod: Rc<WorkerPod>,
    pub(crate) balancer: Arc<ServiceBalancer>,
    /// The address that the pod asked for.
    pub(crate) dialled: SocketAddr,
    /// What is unusual about the client's socket, if anything is.
    pub(crate) profile: Option<Arc<SocketProfile>>,
    /// What it turned out to carry, for the log.
    pub(crate) protocol: Cell<DetectedProtocol>,
    /// The endpoint last used, for the log and the meter.
    pub(crate) endpoint: Cell<Option<SocketAddr>>,
}

impl Connection {
    /// The routes that its Service port has now, for any caller.
    pub(crate) fn routes(&self) -> Option<Arc<PortRoutes>> {
        self.balancer.routes.load_full()
    }

    /// Of those, the table for its pod.
    pub(crate) fn table<'a>(&self, routes: &'a Option<Arc<PortRoutes>>) -> Option<&'a RouteTable> {
        routes.as_ref()?.table_for(self.pod.workload.name.namespace())
    }

    /// Whether any route or annotation applies to its requests.
    pub(crate) fn is_routed(&self) -> bool {
        self.table(&self.routes()).is_some()
    }

    /// Whether its requests may go to other Services than the one that was called.
    pub(crate) fn has_other_backends(&self) -> bool {
        self.table(&self.routes()).is_some_and(RouteTable::has_routes)
    }

    /// Carries whatever else the two sides send as plain TCP, here or in the next agent.
    pub(crate) fn relay(
        &self,
        client: (&Socket, &mut HalfDuplex),
        server: (&Socket, &mut HalfDuplex),
        observe: impl FnMut(RelayEvent<'_>),
    ) -> impl Future<Output = io::Result<()>> {
        let describe = || self.describe(Kind::Relay);
        let counted = self.pod.workload.long_lived.count(&self.dialled, LongLivedKind::Relay);
        let relay = self.pod.handover_sender.relay(describe, client, server, observe, || {});
        // An `async fn` would hold its arguments twice, in every idle connection's task.
        relay.inspect(move |_| drop(counted))
    }

    /// A meter for this connection, if it is relayed to `server`, or if that is None and it could not be connected.
    pub(crate) fn meter(&self, server: Option<&Socket>) -> ConnectionMeter {
        let (workload, endpoint) = (&self.pod.workload, self.endpoint.get());
        let expects_mtls = || endpoint.is_some_and(|to| workload.expected_peer(to.ip()).is_some());
        workload.calls.meter(Peer::Proxied {
            called: self.balancer.address,
            service: self.balancer.called_service().cloned(),
            endpoint,
            mtls: server.map_or_else(expects_mtls, |server| server.peer().is_some()),
        })
    }

    /// What the next agent is told of it, apart from its sockets.
    pub(crate) fn describe(&self, kind: Kind) -> Moved {
        let sticky = self.pod.picker.sticky_endpoint(&self.balancer, now());
        let sticky_endpoint = sticky.map(|address| address.to_string()).unwrap_or_default();
        Moved { sticky_endpoint, ..Moved::new(kind, self.dialled) }
    }

    /// Narrows a class of traffic to this connection's pod.
    pub(crate) fn class(&self, class: TrafficClass) -> TrafficClass {
        class.called_by(self.pod.workload.netns.id())
    }
}

/// A connection to an endpoint that has carried nothing yet.
pub(crate) struct Upstream {
    pub(crate) in_flight: InFlight,
    pub(crate) socket: Socket,
    pub(crate) connected_at: Time,
}

impl Upstream {
    /// Closes it in good order.
    pub(crate) fn release(self) {
        self.socket.disarm_reset();
    }
}

/// Why a connection was reset. On a port with no route, no reply is made up in place of the server's:
/// the client sees a failed connection, as it would with no mesh.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Http2(#[from] h2::Error),
}
