//! How the kernel path marks its flows, and which of them a pod has.

use std::{io, net::SocketAddr};

use crate::{
    marks::{Bits, KERNEL_PATH},
    netlink::conntrack::visit_entries,
};

// The bits in the last byte of a flow's mark.
/// The endpoint has not answered the SYN yet.
pub(super) const CONNECTING: u32 = 0x01;
/// The Service has other endpoints, so a refusal is hidden from the caller.
pub(super) const HAS_OTHER_ENDPOINTS: u32 = 0x02;
/// A repeat of the SYN has been logged.
pub(super) const REPEAT_LOGGED: u32 = 0x04;
/// Its packets are logged until the server's first bytes.
pub(super) const SAMPLED: u32 = 0x08;
/// One of the caller's writes. The bits from this one up count those of a sampled flow.
pub(super) const WRITE: u32 = 0x10;
/// No rule follows it any more, and its bytes are read from conntrack's own counters.
pub(super) const LONG: u32 = 0x80;

/// A connection that the kernel path has made. It may have closed a moment ago.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelFlow {
    /// The application's own end.
    pub client: SocketAddr,
    /// The ClusterIP or Service alias, and the port.
    pub dialled: SocketAddr,
    /// Where it leads.
    pub endpoint: SocketAddr,
    /// Whether it has been answered, and has not closed.
    pub is_open: bool,
    pub(super) is_long: bool,
}

/// Those of the calling thread's namespace. It reads through the whole machine's conntrack table.
pub fn kernel_flows() -> io::Result<Vec<KernelFlow>> {
    let mut flows = Vec::new();
    let connected = Bits { mask: KERNEL_PATH.mask | CONNECTING, ..KERNEL_PATH };
    visit_entries(Some(connected), |entry| {
        flows.push(KernelFlow {
            client: entry.original.client,
            dialled: entry.original.server,
            endpoint: entry.reply.client,
            is_open: entry.is_open_connection(),
            is_long: entry.mark & LONG != 0,
        });
        false
    })?;
    Ok(flows)
}
