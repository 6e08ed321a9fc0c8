//! Connects an authorized mTLS caller to the pod's application.
//!
//! The connection is made from the caller's own address and port, so the application sees who is calling.
//! That makes its packets look just like the caller's own, and the pod needs an nftables table to keep the
//! two apart. The table costs something for every packet, so a pod gets it only when it is first called.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rhumb_capture::DELIVERY_MARK;
use rustix::io::Errno;
use tokio::sync::{mpsc, oneshot};

use crate::{
    net::{
        listener::set_transparent,
        options::{stays_in_pod, tcp_socket},
        socket::Socket,
    },
    workload::Workload,
};

const SPARE_PORTS: std::ops::Range<u16> = 10_000..30_000;
const MAX_PORT_ATTEMPTS: u32 = 16;

/// Asks for a pod's delivery table to be written. A worker never writes nftables itself, since that
/// would hold up every other connection that it has.
pub struct DeliveryTableRequest {
    /// The pod.
    pub workload: Arc<Workload>,
    /// Takes the result.
    pub written: oneshot::Sender<io::Result<()>>,
}

/// Waits until the pod has its delivery table.
pub(crate) async fn ensure_table(
    workload: &Arc<Workload>,
    writer: &mpsc::UnboundedSender<DeliveryTableRequest>,
) -> io::Result<()> {
    if workload.has_delivery_table.load(Relaxed) {
        return Ok(());
    }
    let (written, result) = oneshot::channel();
    // If the writer has stopped, the request is dropped, and that shows as the result.
    let _ = writer.send(DeliveryTableRequest { workload: workload.clone(), written });
    result.await.map_err(io::Error::other)?
}

/// Connects from the client's own port if it can, since no other connection of the client's has that.
pub(crate) async fn connect_as_client(
    workload: &Workload,
    client: SocketAddr,
    to: SocketAddr,
) -> io::Result<Socket> {
    match connect_from(workload, client, to).await {
        Err(error) if is_port_taken(&error) => {
            connect_from(workload, SocketAddr::new(client.ip(), 0), to).await
        }
        connected => connected,
    }
}

/// Connects from the client's address, where the agent's own socket already has its port and `to`.
///
/// The port is from below the ephemeral range, so that it is not one that the client will use next.
pub(crate) async fn connect_from_other_port(
    workload: &Workload,
    client: IpAddr,
    to: SocketAddr,
) -> io::Result<Socket> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        match connect_from(workload, SocketAddr::new(client, fastrand::u16(SPARE_PORTS)), to).await
        {
            Err(error) if is_port_taken(&error) && attempts < MAX_PORT_ATTEMPTS => {}
            connected => return connected,
        }
    }
}

fn is_port_taken(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL))
}

async fn connect_from(workload: &Workload, from: SocketAddr, to: SocketAddr) -> io::Result<Socket> {
    let socket = workload.marked_socket(DELIVERY_MARK, || tcp_socket(to))?;
    // A transparent socket may bind to an address that the pod does not have.
    set_transparent(&socket)?;
    stays_in_pod(&socket)?;
    socket.set_reuse_address(true)?;
    socket.bind(&from.into())?;
    Socket::connect(socket, to).await
}
