//! Learns from the packets that a pod's kernel path logs: which connects fail, and how long sampled connections wait
//! for their first reply.
//!
//! The kernel gives a packet that is being sent no time stamp, so each is timed as it is read.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use rhumb_capture::{KernelEvent, KernelLog, Logged};
use tokio::{io::Interest, sync::oneshot, time::sleep};

use super::ports::KernelPorts;
use crate::{
    balance::{
        baseline::TrafficClass,
        first_reply::FirstReply,
        in_flight::{CallKind, InFlight},
        outcome::Outcome,
        service::ServiceBalancer,
    },
    clock::{Seconds, Time, now},
    detect::DetectedProtocol,
    net::options::register,
};

/// How long a sampled connect gets while its Service has other endpoints. Its second SYN then goes to one of those.
const SYN_TIMEOUT: Seconds = 0.5;
/// How long a repeated SYN gets to be answered. With the second before it, that is what the proxy gives a connect.
const REPEATED_SYN_TIMEOUT: Seconds = 0.25;
/// A sample is given up after this long, in case its last packet was lost from the log.
const SAMPLE_TIMEOUT: Seconds = 60.0;
/// The most samples of one pod that wait for a reply. The oldest makes way.
const MAX_SAMPLES: usize = 512;

/// The application's end of a connection, and the endpoint.
type Ends = (SocketAddr, SocketAddr);

/// A running sampler. Dropping this stops it.
pub struct SamplerHandle {
    pub(crate) _stop: oneshot::Sender<()>,
}

struct Sampler<'a> {
    ports: &'a KernelPorts,
    log: &'a KernelLog,
    samples: BTreeMap<Ends, FirstReply>,
    /// The connects that may not have been answered, each with the time at which it has failed.
    connecting: BTreeMap<Ends, Connecting>,
}

struct Connecting {
    deadline: Time,
    /// Whether its SYN has been repeated, and it has not been found overdue since.
    is_first_repeat: bool,
}

pub(crate) async fn run(
    ports: Arc<KernelPorts>,
    log: KernelLog,
    mut stop: oneshot::Receiver<()>,
) -> io::Result<()> {
    let log = register(log, Interest::READABLE)?;
    let (samples, connecting) = Default::default();
    let mut sampler = Sampler { ports: &ports, log: log.get_ref(), samples, connecting };
    loop {
        let wait = sampler.next_deadline().map(|at| (at - now()).max(0.0));
        tokio::select! {
            readiness = log.readable() => {
                readiness?.clear_ready();
                log.get_ref().read()?.into_iter().for_each(|event| sampler.take(event));
            }
            () = async { sleep(Duration::from_secs_f64(wait.unwrap_or_default())).await }, if wait.is_some() => {
                sampler.expire();
            }
            _ = &mut stop => break,
        }
    }
    sampler.samples.into_values().for_each(give_up);
    Ok(())
}

impl Sampler<'_> {
    fn take(&mut self, KernelEvent { what, client, endpoint, port, bytes }: KernelEvent) {
        let ends = (client, endpoint);
        if matches!(what, Logged::Refused | Logged::Connected) {
            self.connecting.remove(&ends);
        }
        match (what, self.samples.get_mut(&ends)) {
            (Logged::Refused, _) => return self.refused(ends, port),
            (Logged::Syn | Logged::RepeatedSyn | Logged::LaterSyn, _) => {
                let timeout = if what == Logged::Syn { SYN_TIMEOUT } else { REPEATED_SYN_TIMEOUT };
                let earlier =
                    self.connecting.get(&ends).is_some_and(|connect| connect.is_first_repeat);
                let is_first_repeat =
                    what == Logged::RepeatedSyn || (earlier && what == Logged::LaterSyn);
                self.connecting
                    .insert(ends, Connecting { deadline: now() + timeout, is_first_repeat });
                return;
            }
            (Logged::StaleSyn, _) => return self.log.draw_again(client, endpoint),
            (Logged::Long, _) => return self.ports.connections().follow(client, endpoint),
            (Logged::Connected, _) => return self.start_sample(ends),
            (_, None) => return,
            (Logged::ClientSent, Some(sample)) => {
                if sample.in_flight.waited().is_none() {
                    sample.in_flight.balancer().note_protocol(DetectedProtocol::of(&bytes));
                }
                return sample.in_flight.client_sent();
            }
            // It may only have closed its own direction, so the sample goes on.
            (Logged::ClientEnded, Some(sample)) => {
                sample.client_left();
                sample.in_flight.set_idle(true);
                return self.ports.announce();
            }
            (Logged::ClientReset, Some(sample)) => sample.client_left(),
            (Logged::ServerSent, Some(sample)) if sample.is_due() => sample.server_sent(&bytes),
            (Logged::ServerEnded, Some(sample)) if sample.is_due() && !sample.has_client_left => {
                sample.server_ended();
                self.ports.connections().meter(sample.in_flight.balancer(), endpoint).failed();
            }
            (Logged::ServerSent | Logged::ServerEnded | Logged::Unanswered, Some(_)) => {}
        }
        self.samples.remove(&ends).into_iter().for_each(give_up);
        self.ports.announce();
    }

    fn start_sample(&mut self, ends @ (_, to): Ends) {
        let Some(balancer) = self.balancer_of(ends) else { return };
        self.ports.connections().count_opened(&balancer, to, 1);
        let Some(endpoint) = balancer.endpoint_set().find(to) else { return };
        self.ports.note_connection(&balancer, to);
        if self.samples.len() >= MAX_SAMPLES {
            let oldest =
                self.samples.iter().min_by_key(|(_, sample)| sample.connected_at.to_bits());
            let oldest = oldest.map(|(ends, _)| *ends);
            oldest.and_then(|ends| self.samples.remove(&ends)).into_iter().for_each(give_up);
        }
        let mut in_flight = InFlight::new(balancer, endpoint);
        let class = TrafficClass::default().called_by(self.ports.workload.netns.id());
        in_flight.classify(CallKind::Connection, class);
        in_flight.set_idle(true);
        self.samples.insert(ends, FirstReply::new(in_flight, now())).into_iter().for_each(give_up);
    }

    fn refused(&self, (client, to): Ends, port: Option<SocketAddr>) {
        let Some(balancer) = port.and_then(|port| self.ports.services.at(port)) else { return };
        // An ICMP error leaves the entry, and the next SYN would follow it.
        if has_others(&balancer) && self.log.is_connecting(client, to) {
            self.log.draw_again(client, to);
        }
        self.count_failure(&balancer, to);
    }

    fn count_failure(&self, balancer: &ServiceBalancer, to: SocketAddr) {
        if let Some(endpoint) = balancer.endpoint_set().find(to) {
            balancer.count(&endpoint, Outcome::Unreachable);
            self.ports.note_failure(balancer, &endpoint);
        }
        match has_others(balancer) {
            true => balancer.stats().retried(),
            false => self.ports.connections().count_opened(balancer, to, 1).failed(),
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        let samples = self.samples.values().map(|sample| sample.connected_at + SAMPLE_TIMEOUT);
        samples
            .chain(self.connecting.values().map(|connect| connect.deadline))
            .min_by(Time::total_cmp)
    }

    fn expire(&mut self) {
        let is_old =
            |_: &Ends, sample: &mut FirstReply| sample.connected_at + SAMPLE_TIMEOUT <= now();
        self.samples.extract_if(.., is_old).for_each(|(_, sample)| give_up(sample));
        let overdue =
            Vec::from_iter(self.connecting.extract_if(.., |_, connect| connect.deadline <= now()));
        for (ends @ (client, to), Connecting { is_first_repeat, .. }) in overdue {
            let Some(balancer) = self.balancer_of(ends) else { continue };
            if !self.log.is_connecting(client, to) {
                continue;
            }
            if has_others(&balancer) || balancer.endpoint_set().find(to).is_none() {
                self.log.draw_again(client, to);
            }
            // With a lone endpoint, the connect counts as failed just once, however long it goes on.
            if has_others(&balancer) || is_first_repeat {
                self.count_failure(&balancer, to);
            }
        }
    }

    fn balancer_of(&self, (client, to): Ends) -> Option<Arc<ServiceBalancer>> {
        let dialled = self.log.dialled(client, to).ok()?;
        Some(self.ports.services.find(dialled)?.0)
    }
}

fn has_others(balancer: &ServiceBalancer) -> bool {
    balancer.endpoint_set().endpoints().len() > 1
}

/// Ends a sample with nothing more learnt.
fn give_up(mut sample: FirstReply) {
    sample.in_flight.cancel_timer();
}
