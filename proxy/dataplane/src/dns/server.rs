//! Serves one pod's DNS, over UDP and TCP and in both families, on one worker.
//!
//! The control loop holds the [`DnsHandle`], and drops it to stop capturing.

use std::{io, rc::Rc, time::Duration};

use rhumb_capture::DnsRules;
use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{
    lookups::{Lookups, NAMESERVER_TIMEOUT},
    tcp, udp,
};
use crate::{
    handover::{key::HandoverKey, receiver::HandoverListener},
    net::listener::{listen, loopbacks, set_transparent},
    scheduler::scheduled,
};

/// How long a query that was captured just before the end may take to arrive.
const DRAIN_POLL: Duration = Duration::from_millis(50);

/// One pod's DNS sockets.
pub(crate) struct DnsServer {
    udp: Vec<udp::Listener>,
    tcp: Vec<socket2::Socket>,
    stop: oneshot::Receiver<HandoverKey>,
}

/// A running DNS server. Dropping this stops it, once the lookups under way are answered.
pub struct DnsHandle {
    /// The rules that send the pod's lookups to it.
    pub rules: DnsRules,
    stop: oneshot::Sender<HandoverKey>,
}

impl DnsHandle {
    /// Stops it, and moves its TCP connections to the agent that has this key.
    pub fn hand_over(self, successor: HandoverKey) {
        // It may have stopped already, on an error.
        let _ = self.stop.send(successor);
    }
}

impl DnsServer {
    /// Makes the sockets in the calling thread's namespace, which must be the pod's.
    pub(crate) fn bind() -> io::Result<(Self, DnsHandle)> {
        let mut rules = DnsRules { udp: loopbacks()?, tcp: loopbacks()?, sidecar: false };
        let udp = rules.udp.iter_mut().map(udp::Listener::bind).collect::<io::Result<_>>()?;
        let tcp: Vec<_> = rules.tcp.iter_mut().map(listen).collect::<io::Result<_>>()?;
        // For the lookups of the pod's guests.
        tcp.iter().try_for_each(set_transparent)?;
        let (stop, stopped) = oneshot::channel();
        Ok((Self { udp, tcp, stop: stopped }, DnsHandle { rules, stop }))
    }

    pub(crate) fn descriptors(&self) -> usize {
        2 * self.udp.len() + self.tcp.len()
    }

    pub(crate) async fn run(self, lookups: Lookups, handover_listener: HandoverListener) {
        let lookups = Rc::new(lookups);
        let mut listeners = JoinSet::new();
        for listener in self.udp {
            listeners.spawn_local(scheduled(listener.serve(lookups.clone())));
        }
        listeners.spawn_local(scheduled(tcp::serve(self.tcp, handover_listener, lookups.clone())));
        tokio::select! {
            successor = self.stop => lookups.handover_sender.announce(successor.ok()),
            Some(Ok(Err(error))) = listeners.join_next() => {
                return tracing::error!(pod = %lookups.workload.name, %error, "cannot serve DNS");
            }
        }
        let deadline = Instant::now() + NAMESERVER_TIMEOUT;
        loop {
            sleep(DRAIN_POLL).await;
            if lookups.in_flight.is_empty() || Instant::now() >= deadline {
                break;
            }
        }
    }
}
