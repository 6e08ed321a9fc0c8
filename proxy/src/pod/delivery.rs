//! Writes a pod's delivery table and its routing rule, when a worker is about to deliver the pod's first mTLS connection.
//!
//! It has a thread of its own. A worker that wrote the table would stall its other connections, and the
//! control loop may be in the middle of writing a hundred pods' rules.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
};

use rhumb_capture::{Error, Netns, delivery_table, netlink, nft::Nftables, route_to_loopback};
use rhumb_dataplane::{DeliveryTableRequest, Workload};
use tokio::sync::mpsc;

/// Starts the thread, which ends when the last sender is dropped.
pub(crate) fn start_writer(
    host_netns: Arc<Netns>,
) -> io::Result<mpsc::UnboundedSender<DeliveryTableRequest>> {
    let (sender, mut requests) = mpsc::unbounded_channel();
    thread::Builder::new().name("delivery-tables".into()).spawn(move || {
        while let Some(DeliveryTableRequest { workload, written }) = requests.blocking_recv() {
            let _ = written.send(write(&workload, &host_netns).map_err(io::Error::other));
        }
    })?;
    Ok(sender)
}

/// The control loop notices the flag later, and keeps the table in repair from then on.
fn write(workload: &Workload, host_netns: &Netns) -> Result<(), Error> {
    // Several connections can ask before the first is answered.
    if !workload.has_delivery_table.load(Relaxed) {
        add_loopback_rule(workload, host_netns)?;
        workload.netns.run_in(host_netns, Nftables::open)??.apply(delivery_table())?;
        workload.has_delivery_table.store(true, Relaxed);
    }
    Ok(())
}

/// Adds the routing rule that takes marked packets to the agent. DNS capture needs it too.
pub(super) fn add_loopback_rule(workload: &Workload, host_netns: &Netns) -> Result<(), Error> {
    let add = || route_to_loopback(&netlink::Socket::route()?, true);
    workload.netns.run_in(host_netns, add)?.map_err(Error::Route)
}
