//! One redirected connection: finds its Service, detects its protocol, and hands it to that.
//!
//! Most connections are idle most of the time, so the size of their task is what they cost. Whatever is
//! not needed while a connection idles is boxed, which keeps it out of the task.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use rhumb_destination_core::{AppProtocol, Reason};
use tokio::time::{sleep, timeout};

use super::{
    connection::{CONNECTION_LOG, Connection, Error, Upstream},
    http1, http2,
    pod::WorkerPod,
    tcp,
    tcp::LatencyProbe,
};
use crate::{
    balance::service::ServiceBalancer,
    clock::now,
    detect::{DetectedProtocol, is_http2_settings},
    net::{
        options::FirstSpeaker,
        socket::{SCRATCH, Socket},
    },
    quota::Limit,
};

/// How long the client of an HTTP port may be silent, before an endpoint is dialled anyway.
/// Chart templates name every port `http`, including those of servers that speak first.
const HTTP_CLIENT_TIMEOUT: Duration = Duration::from_millis(10);

/// How long a client has to show that it speaks HTTP/2, once the server has.
const HTTP2_PREFACE_TIMEOUT: Duration = Duration::from_millis(250);

/// Serves a connection to its end. `dialled` is the address that the pod asked for.
pub(crate) async fn serve(pod: Rc<WorkerPod>, client: Socket, dialled: SocketAddr) {
    let Some(_permit) = pod.workload.quota.permit(Limit::Connections) else { return };
    let Some((balancer, reason)) = pod.services.find(dialled).or_else(|| direct(&pod, dialled))
    else {
        tracing::debug!(target: CONNECTION_LOG, pod = %pod.workload.name, %dialled, "reset: not a Service port");
        return;
    };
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
    let result = proxy(&connection, client).await;
    let Connection { pod, balancer, protocol, endpoint, .. } = &*connection;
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

async fn proxy(connection: &Rc<Connection>, client: Socket) -> Result<(), Error> {
    let mut first = Vec::new();
    let (protocol, upstream) = Box::pin(detect(connection, &client, &mut first)).await?;
    connection.protocol.set(protocol);
    connection.balancer.carried_http.store(protocol != DetectedProtocol::Tcp, Relaxed);
    connection.balancer.stats().connection(protocol);
    match protocol {
        DetectedProtocol::Http1 => {
            Box::pin(http1::server::serve(connection, &client, first, upstream)).await
        }
        DetectedProtocol::Http2 => {
            Box::pin(http2::server::serve(connection, client, first, upstream)).await
        }
        DetectedProtocol::Tcp => {
            tcp::serve(connection, &client, first, upstream, LatencyProbe::FirstBytes).await
        }
    }
}

/// Lets the side that speaks first decide the protocol, and reads the client's first bytes into `first`.
///
/// The server cannot speak before it is connected to, so an endpoint is dialled if the client is
/// silent. That connection is returned too.
async fn detect(
    connection: &Connection,
    client: &Socket,
    first: &mut Vec<u8>,
) -> Result<(DetectedProtocol, Option<Upstream>), Error> {
    let app = connection.balancer.endpoint_set().options.app;
    // Under load the client has nearly always spoken already, and the runtime has not heard yet.
    SCRATCH.with_borrow_mut(|scratch| match client.recv_now(scratch) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        read => read.map(|count| first.extend_from_slice(&scratch[..count])),
    })?;
    if app == AppProtocol::Opaque {
        return Ok((DetectedProtocol::Tcp, None));
    }
    if !first.is_empty() {
        return Ok((DetectedProtocol::of(first), None));
    }
    // Dialling for each HTTP client would fill the pool, and never use it.
    let expects_http = app == AppProtocol::Http || connection.balancer.carried_http.load(Relaxed);
    let client_spoke =
        expects_http && timeout(HTTP_CLIENT_TIMEOUT, client.readable()).await.is_ok();
    let mut upstream = None;
    if !client_spoke {
        let dialled = tcp::dial(connection, FirstSpeaker::Either).await?;
        tokio::select! {
            biased;
            () = client.readable() => upstream = Some(dialled),
            () = server_speaks_first(&dialled.socket) => return Ok((DetectedProtocol::Tcp, Some(dialled))),
        }
    }
    poll_fn(|cx| client.poll_append(cx, first)).await?;
    Ok((DetectedProtocol::of(first), upstream))
}

async fn server_speaks_first(server: &Socket) {
    server.readable().await;
    // An HTTP/2 server may speak first too, but its client does not wait for that.
    if is_http2_settings(server.peek(&mut [0; 9])) {
        sleep(HTTP2_PREFACE_TIMEOUT).await;
    }
}

/// A balancer for a connection that was dialled to a pod's own address. HTTP is still parsed, so
/// that an upgrade of the agent can end the connection between requests.
fn direct(pod: &WorkerPod, dialled: SocketAddr) -> Option<(Arc<ServiceBalancer>, Reason)> {
    let cluster = pod.cluster.load();
    let snapshot = &cluster.snapshot;
    let is_pod = snapshot.pod_at(dialled.ip()).is_some()
        || pod.workload.expected_peer(dialled.ip()).is_some();
    let app =
        if snapshot.is_opaque_at(dialled) { AppProtocol::Opaque } else { AppProtocol::default() };
    is_pod.then(|| (ServiceBalancer::direct(dialled, app).into(), Reason::PodAddress))
}
