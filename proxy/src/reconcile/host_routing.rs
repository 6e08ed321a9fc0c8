//! Finds out whether pods' packets skip the node's netfilter, as they do under Cilium's BPF host routing.
//!
//! Nothing on the node says which routing Cilium has chosen. But the node's table refuses every Service alias that
//! gets as far as it does, so the agent dials one from a pod and waits for that refusal.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use rhumb_capture::{Netns, UPSTREAM_MARK, has_connection};
use socket2::{Domain, Socket, Type};

use crate::pod::managed::ManagedPod;

pub(super) const UNSUPPORTED: &str = "pods' calls do not reach this node's nftables, so company hosts in the \
    Service range cannot be reached. Cilium's BPF host routing does that, and is not supported: set \
    bpf.hostLegacyRouting=true. So does a NetworkPolicy that keeps every pod here from other hosts";

const INTERVAL: Duration = Duration::from_secs(30);
/// How soon a round that found the node's rules skipped is repeated.
const RETRY_INTERVAL: Duration = Duration::from_secs(8);
/// How many pods are tried at once, since NetworkPolicy may stop any one of them.
const MAX_PODS: usize = 3;
/// The discard port.
const PORT: u16 = 9;

#[derive(Default)]
pub(crate) struct HostRoutingProbe {
    /// The connects that the last check started.
    pending: Vec<Socket>,
    next_at: Option<Instant>,
    /// Where in the list of pods the next round starts.
    first_pod: usize,
    /// Whether a forwarded flow has been seen in the node's conntrack since a probe was last refused. Probes then go
    /// unanswered because of NetworkPolicy.
    is_excused: bool,
    pub(crate) skips_netfilter: bool,
}

impl HostRoutingProbe {
    /// Reads the last call's results, or starts a round if one is due. `pods` are those that need the node's rules.
    pub(super) fn check(
        &mut self,
        pods: &[&ManagedPod],
        aliases: &[IpAddr],
        (host_netns, node_addresses): (&Netns, &[IpAddr]),
        now: Instant,
    ) {
        if pods.is_empty() {
            *self = Self::default();
        } else if !self.pending.is_empty() {
            let is_refused = |socket: &Socket| matches!(socket.take_error(), Ok(Some(error)) if error.kind() == io::ErrorKind::ConnectionRefused);
            let is_forwarded = |client, server| {
                [client, server]
                    .iter()
                    .all(|end: &IpAddr| !end.is_loopback() && !node_addresses.contains(end))
            };
            let was_refused = std::mem::take(&mut self.pending).iter().any(is_refused);
            self.is_excused =
                !was_refused && (self.is_excused || has_connection(is_forwarded).unwrap_or(true));
            self.skips_netfilter = !was_refused && !self.is_excused;
            self.first_pod += if was_refused { 0 } else { MAX_PODS };
            self.next_at = Some(now + if self.skips_netfilter { RETRY_INTERVAL } else { INTERVAL });
        } else if self.next_at.is_none_or(|due| now >= due) {
            self.next_at = Some(now + INTERVAL);
            let chosen = pods.iter().cycle().skip(self.first_pod % pods.len());
            let chosen = chosen.take(MAX_PODS.min(pods.len()));
            self.pending = chosen.filter_map(|pod| dial(pod, aliases, host_netns)).collect();
        }
    }
}

/// Starts a connect to the first alias that the pod has a route to. The mark takes it past the pod's own rules.
fn dial(pod: &ManagedPod, aliases: &[IpAddr], host_netns: &Netns) -> Option<Socket> {
    let connect = |&alias: &IpAddr| {
        let target = SocketAddr::new(alias, PORT);
        let socket =
            Socket::new(Domain::for_address(target), Type::STREAM.nonblocking(), None).ok()?;
        socket.set_mark(UPSTREAM_MARK).ok()?;
        let error = socket.connect(&target.into()).err()?;
        (error.raw_os_error() == Some(rustix::io::Errno::INPROGRESS.raw_os_error()))
            .then_some(socket)
    };
    pod.workload.netns.run_in(host_netns, || aliases.iter().find_map(connect)).ok()?
}
