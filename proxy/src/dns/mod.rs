//! Serves a pod's captured DNS: asks the resolver that the pod chose, and mends what would mislead.

mod tcp;
mod udp;

use std::{
    io,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhumb_capture::DnsRules;
use rhumb_destination::{Collision, QueryAction, Resolver, failure};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    agent::Known, caller::Caller, lock, metrics::Metrics, witness::Witness, worker::loopbacks,
};

/// How long a reply waits for the snapshot to show a Service that it names.
const SERVICE_WAIT: Duration = Duration::from_secs(1);
/// How long a nameserver is waited for. glibc has given up by then.
const PATIENCE: Duration = Duration::from_secs(6);
/// How long a query that was captured may take to arrive.
const STRAGGLERS: Duration = Duration::from_millis(50);
/// The most lookups, and the most TCP connections, that one pod has open in each family.
const MOST_OPEN: usize = 1024;

/// What every pod's lookups share.
#[derive(Clone)]
pub(crate) struct Context {
    known: watch::Receiver<Known>,
    collisions: mpsc::Sender<Collision>,
    metrics: Metrics,
    /// Counts the copies of this.
    copies: Arc<()>,
}

impl Context {
    pub(crate) fn new(
        known: watch::Receiver<Known>,
        collisions: mpsc::Sender<Collision>,
        metrics: Metrics,
    ) -> Self {
        Self { known, collisions, metrics, copies: Arc::default() }
    }

    /// Whether a [`Service`] made from this is still running.
    pub(crate) fn is_serving(&self) -> bool {
        Arc::strong_count(&self.copies) > 1
    }
}

/// When a pod was last given an alias.
pub(crate) type AliasGiven = Arc<Mutex<Option<Instant>>>;

/// One pod's sockets, on their way to a worker.
pub(crate) struct Service {
    lookups: Lookups,
    udp: Vec<udp::Listener>,
    tcp: Vec<socket2::Socket>,
    stop: oneshot::Receiver<()>,
}

/// A running [`Service`]. Dropping it stops that, once the lookups under way are answered.
pub(crate) struct Capture {
    pub(crate) rules: DnsRules,
    _stop: oneshot::Sender<()>,
}

struct Lookups {
    context: Context,
    caller: Arc<Caller>,
    witness: Arc<Witness>,
    alias_given: AliasGiven,
}

impl Service {
    /// Makes the sockets, in the calling thread's namespace, which must be `caller`'s.
    pub(crate) fn open(
        context: Context,
        caller: Arc<Caller>,
        witness: Arc<Witness>,
        alias_given: AliasGiven,
    ) -> io::Result<(Self, Capture)> {
        let mut rules = DnsRules { udp: loopbacks()?, tcp: loopbacks()?, sidecar: false };
        let udp = rules.udp.iter_mut().map(udp::Listener::bind).collect::<io::Result<_>>()?;
        let tcp = rules.tcp.iter_mut().map(crate::worker::listen).collect::<io::Result<_>>()?;
        let (_stop, stop) = oneshot::channel();
        Ok((
            Self { lookups: Lookups { context, caller, witness, alias_given }, udp, tcp, stop },
            Capture { rules, _stop },
        ))
    }

    pub(crate) async fn run(self) {
        let (lookups, mut tasks) = (Rc::new(self.lookups), JoinSet::new());
        for listener in self.udp {
            tasks.spawn_local(listener.serve(lookups.clone()));
        }
        tasks.spawn_local(tcp::serve(self.tcp, lookups.clone()));
        tokio::select! {
            _ = self.stop => {}
            Some(Ok(Err(error))) = tasks.join_next() => {
                return tracing::error!(pod = %lookups.caller.name, %error, "cannot serve DNS");
            }
        }
        // Each task that serves a lookup has a reference, as does each that listens.
        let (listening, deadline) = (1 + tasks.len(), Instant::now() + PATIENCE);
        loop {
            sleep(STRAGGLERS).await;
            if Rc::strong_count(&lookups) <= listening || Instant::now() >= deadline {
                break;
            }
        }
    }
}

impl Lookups {
    fn question(&self, query: &[u8], udp: bool) -> QueryAction {
        self.context.metrics.dns_queries.inc();
        if self.witness.is_observed {
            return QueryAction::Forward;
        }
        let question = self.resolver(&self.context.known.borrow()).question(query, udp);
        if let QueryAction::Answered(reply) = &question {
            self.witness.answered(reply, None);
        }
        // A locality name's address may be an alias, and it is cheaper to assume so than to look.
        self.note_alias(matches!(question, QueryAction::Answered(_)));
        question
    }

    /// The reply as the pod should have it.
    async fn mend(&self, mut reply: Vec<u8>, nameserver: SocketAddr) -> Option<Vec<u8>> {
        let (mut known, deadline) = (self.context.known.clone(), Instant::now() + SERVICE_WAIT);
        let original = self.witness.is_wanted().then(|| reply.clone());
        loop {
            let found = self.resolver(&known.borrow_and_update()).rewrite(&mut reply);
            if !found.unsure || self.witness.is_observed {
                // One that does not fit is noticed at the next lookup.
                for collision in found.collisions {
                    drop(self.context.collisions.try_send(collision));
                }
                if let Some(original) = original {
                    self.witness.answered(&original, Some(self.resolver(&known.borrow())));
                    if self.witness.is_observed {
                        return Some(original);
                    }
                }
                self.context.metrics.dns_aliased.inc_by(found.aliased.into());
                self.note_alias(found.aliased);
                return Some(reply);
            }
            if Instant::now() >= deadline
                || !matches!(timeout_at(deadline, known.changed()).await, Ok(Ok(())))
            {
                return self.fail(&reply, nameserver, "it names a Service that the snapshot lacks");
            }
        }
    }

    fn fail(&self, message: &[u8], nameserver: SocketAddr, why: &str) -> Option<Vec<u8>> {
        self.context.metrics.dns_failures.inc();
        tracing::debug!(pod = %self.caller.name, %nameserver, why, "answering SERVFAIL");
        failure(message)
    }

    fn note_alias(&self, given: bool) {
        if given {
            *lock(&self.alias_given) = Some(Instant::now());
        }
    }

    fn resolver<'a>(&'a self, Known { snapshot, config }: &'a Known) -> Resolver<'a> {
        Resolver { snapshot, config, pod: Some(&self.caller.name) }
    }
}
