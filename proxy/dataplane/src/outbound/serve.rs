//! One redirected connection: finds its Service, detects its protocol, and hands it to that.
//!
//! Most connections are idle most of the time, so the size of their task is what they cost. Whatever is
//! not needed while a connection idles is boxed, which keeps it out of the task.

use std::{cell::Cell, io, net::SocketAddr, rc::Rc, sync::Arc};

use rhumb_destination_core::{AppProtocol, Reason};

use super::{
    connection::{CONNECTION_LOG, Connection, Error, Upstream},
    first_bytes::detect,
    http1, http2,
    pod::WorkerPod,
    tcp,
};
use crate::{
    balance::{in_flight::InFlight, service::ServiceBalancer},
    clock::{Time, now},
    detect::DetectedProtocol,
    handover::{
        message::Kind,
        receiver::{Offer, ReceivedConnection},
    },
    net::{relay::HalfDuplex, socket::Socket},
};

/// A balancer, and the classifier's reason for choosing it.
type Destination = (Arc<ServiceBalancer>, Reason);

/// Serves a connection to its end. `dialled` is the address that the pod asked for.
pub(crate) async fn serve(pod: Rc<WorkerPod>, client: Socket, dialled: SocketAddr) {
    let Some(_permit) = pod.admit() else { return };
    let Some(found) = destination(&pod, dialled) else {
        tracing::debug!(target: CONNECTION_LOG, pod = %pod.workload.name, %dialled, "reset: not a Service port");
        return;
    };
    let carry = async |connection: &Rc<Connection>, client| proxy(connection, client, None).await;
    run(pod, client, dialled, found, carry).await;
}

/// Takes a connection over from the previous agent, and serves it to its end. One that is not taken stays there.
pub(crate) async fn resume(pod: Rc<WorkerPod>, offer: impl Future<Output = io::Result<Offer>>) {
    let Some(_permit) = pod.admit() else { return };
    let Ok(offer) = offer.await else { return };
    let (dialled, has_server) = (offer.connection.dialled, offer.connection.server.is_some());
    let found = match destination(&pod, dialled) {
        Some(found) => found,
        // A connection to an endpoint outlasts its Service.
        None if has_server => direct(&pod, dialled, AppProtocol::Opaque),
        None => return,
    };
    if let Some(endpoint) = offer.connection.sticky_endpoint {
        pod.picker.stick_to(&found.0, endpoint, now());
    }
    let Ok(ReceivedConnection { kind, client: (client, up), server, .. }) = offer.confirm() else {
        return;
    };
    let carry = async |connection: &Rc<Connection>, client| {
        Box::pin(proxy_moved(connection, kind, (client, up), server)).await
    };
    run(pod, client, dialled, found, carry).await;
}

/// Counts a connection as open while `carry` runs, and then logs it.
async fn run(
    pod: Rc<WorkerPod>,
    client: Socket,
    dialled: SocketAddr,
    (balancer, reason): Destination,
    carry: impl AsyncFnOnce(&Rc<Connection>, Socket) -> Result<(), Error>,
) {
    let started = now();
    pod.budgets.deposit(balancer.address);
    let profile = pod.workload.sockets.profile(&client, dialled, &pod.workload.addresses.load());
    let connection = Rc::new(Connection {
        pod,
        balancer,
        dialled,
        profile,
        protocol: Cell::default(),
        endpoint: Cell::new(None),
    });
    let _open = connection.balancer.stats().open();
    let result = carry(&connection, client).await;
    let Connection { pod, balancer, protocol, endpoint, .. } = &*connection;
    // With HTTP/1, a request was waiting for that connect, and has been counted.
    if matches!(result, Err(Error::Connect(_))) && protocol.get() != DetectedProtocol::Http1 {
        connection.meter(None).opened().failed();
    }
    // A direct balancer is this connection's own, so nobody else can use what it left in the pool.
    if reason == Reason::PodAddress {
        balancer.endpoint_set().endpoints().iter().for_each(|endpoint| pod.forget(endpoint));
    }
    tracing::debug!(
        target: CONNECTION_LOG,
        pod = %pod.workload.name,
        %dialled,
        class = %reason.class(),
        reason = reason.to_string(),
        service = (reason != Reason::PodAddress).then(|| tracing::field::display(&balancer.service)),
        protocol = %protocol.get().name(),
        endpoint = endpoint.get().map(tracing::field::display),
        milliseconds = ((now() - started) * 1e3) as u64,
        error = result.err().map(|error| error.to_string()),
        "connection closed"
    );
}

async fn proxy(
    connection: &Rc<Connection>,
    client: Socket,
    upstream: Option<Box<Upstream>>,
) -> Result<(), Error> {
    let mut first = Vec::new();
    let (protocol, upstream) = Box::pin(detect(connection, &client, upstream, &mut first)).await?;
    connection.protocol.set(protocol);
    connection.balancer.note_protocol(protocol);
    connection.balancer.stats().connection(protocol);
    match protocol {
        DetectedProtocol::Http1 => {
            Box::pin(http1::server::serve(connection, &client, first, upstream)).await
        }
        DetectedProtocol::Http2 => {
            Box::pin(http2::server::serve(connection, client, first, upstream)).await
        }
        DetectedProtocol::Tcp => {
            Box::pin(tcp::serve(connection, &client, first, upstream, None)).await
        }
    }
}

/// Goes on from where the previous agent had got to.
async fn proxy_moved(
    connection: &Rc<Connection>,
    kind: Kind,
    (client, mut up): (Socket, HalfDuplex),
    server: Option<(Socket, HalfDuplex)>,
) -> Result<(), Error> {
    let Some((server, mut down)) = server else {
        if kind == Kind::Undetected {
            return Box::pin(proxy(connection, client, None)).await;
        }
        connection.protocol.set(DetectedProtocol::Http1);
        let first = up.pending()?.into();
        return Box::pin(http1::server::serve(connection, &client, first, None)).await;
    };
    connection.endpoint.set(server.tcp.peer_address());
    let balancer = &connection.balancer;
    let endpoint = connection.endpoint.get().and_then(|at| balancer.endpoint_set().find(at));
    let mut in_flight = endpoint.map(|endpoint| InFlight::new(balancer.clone(), endpoint));
    in_flight.iter_mut().for_each(|in_flight| in_flight.set_idle(true));
    match in_flight {
        Some(in_flight) if kind == Kind::Undetected => {
            // It was connected too long ago for a greeting to say anything of the endpoint.
            let upstream = Upstream { in_flight, socket: server, connected_at: Time::MIN };
            Box::pin(proxy(connection, client, Some(upstream.into()))).await
        }
        _ => {
            let meter = connection.meter(Some(&server));
            Ok(connection
                .relay((&client, &mut up), (&server, &mut down), |event| meter.observe(&event))
                .await?)
        }
    }
}

/// A Service port's balancer, or else one for a pod's own address. HTTP to a pod is still parsed, so that an
/// agent with no successor can end the connection between requests.
fn destination(pod: &WorkerPod, dialled: SocketAddr) -> Option<Destination> {
    pod.services.find(dialled).or_else(|| {
        let snapshot = &pod.cluster.load().snapshot;
        let is_pod = snapshot.pod_at(dialled.ip()).is_some()
            || pod.workload.expected_peer(dialled.ip()).is_some();
        let is_opaque = snapshot.is_opaque_at(dialled);
        let app = if is_opaque { AppProtocol::Opaque } else { AppProtocol::default() };
        is_pod.then(|| direct(pod, dialled, app))
    })
}

fn direct(pod: &WorkerPod, dialled: SocketAddr, app: AppProtocol) -> Destination {
    (ServiceBalancer::direct(dialled, app, &pod.services.direct).into(), Reason::PodAddress)
}
