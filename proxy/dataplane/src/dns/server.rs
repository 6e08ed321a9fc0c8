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
use crate::net::listener::{listen, loopbacks, set_transparent};

/// How long a query that was captured just before the end may take to arrive.
const DRAIN_POLL: Duration = Duration::from_millis(50);

/// One pod's DNS sockets.
pub(crate) struct DnsServer {
    udp: Vec<udp::Listener>,
    tcp: Vec<socket2::Socket>,
    stop: oneshot::Receiver<()>,
}

/// A running DNS server. Dropping this stops it, once the lookups under way are answered.
pub struct DnsHandle {
    /// The rules that send the pod's lookups to it.
    pub rules: DnsRules,
    _stop: oneshot::Sender<()>,
}

impl DnsServer {
    /// Makes the sockets in the calling thread's namespace, which must be the pod's.
    pub(crate) fn bind() -> io::Result<(Self, DnsHandle)> {
        let mut rules = DnsRules { udp: loopbacks()?, tcp: loopbacks()?, sidecar: false };
        let udp = rules.udp.iter_mut().map(udp::Listener::bind).collect::<io::Result<_>>()?;
        let tcp: Vec<_> = rules.tcp.iter_mut().map(listen).collect::<io::Result<_>>()?;
        // For the lookups of the pod's guests.
        tcp.iter().try_for_each(set_transparent)?;
        let (_stop, stop) = oneshot::channel();
        Ok((Self { udp, tcp, stop }, DnsHandle { rules, _stop }))
    }

    pub(crate) async fn run(self, lookups: Lookups) {
        let lookups = Rc::new(lookups);
        let mut listeners = JoinSet::new();
        for listener in self.udp {
            listeners.spawn_local(listener.serve(lookups.clone()));
        }
        listeners.spawn_local(tcp::serve(self.tcp, lookups.clone()));
        tokio::select! {
            _ = self.stop => {}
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
