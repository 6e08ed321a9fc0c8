//! Says what rhumb does, or would do, with a pod's lookups and flows. It changes none of them.
//!
//! Flows come from the kernel's log, so a connection that the agent carries costs nothing more.

mod journal;
mod names;

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use journal::Kind;
pub(crate) use journal::{Filter, Journal};
use names::Names;
use rhumb_capture::{
    LoggedFlow,
    nft::{TCP, UDP},
};
use rhumb_destination::{
    Answer, Collision, Disposition, DnsRewrite, Name, Protocol, Reason, Resolver, Source, Target,
    Verdict, classify,
};

use crate::{
    agent::Known,
    lock,
    report::{Decision, Event, Lookup},
};

/// One pod's witness.
pub(crate) struct Witness {
    pod: Name,
    /// Whether the pod is only observed, so that nothing of its may be changed.
    pub(crate) is_observed: bool,
    is_tapped: AtomicBool,
    names: Mutex<Names>,
    journal: Arc<Journal>,
}

impl Witness {
    pub(crate) fn new(pod: Name, is_observed: bool, journal: Arc<Journal>) -> Self {
        Self { pod, is_observed, is_tapped: false.into(), names: Mutex::default(), journal }
    }

    /// Finds out whether any tap covers the pod.
    pub(crate) fn look_for_taps(&self) {
        self.is_tapped.store(self.journal.is_tapped(&self.pod), Relaxed);
        if !self.is_wanted() {
            *lock(&self.names) = Names::default();
        }
    }

    /// Whether anyone wants to hear of the pod.
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_observed || self.is_tapped.load(Relaxed)
    }

    /// Takes a reply as its nameserver sent it, or with no `resolver` as the agent made it.
    pub(crate) fn answered(&self, reply: &[u8], resolver: Option<Resolver<'_>>) {
        let Some(Answer { name, addresses, .. }) =
            self.is_wanted().then(|| Answer::read(reply)).flatten()
        else {
            return;
        };
        for (owner, address) in addresses {
            let told = resolver
                .map_or(DnsRewrite::Same, |resolver| resolver.classify_record(&owner, address));
            let meant = if let DnsRewrite::Alias(alias) = told { alias } else { address };
            lock(&self.names).note(if self.is_observed { address } else { meant }, &name, meant);
            let (kind, finding, alias, collides_with) = match told {
                DnsRewrite::Same | DnsRewrite::Unsure => continue,
                DnsRewrite::Alias(alias) => {
                    let finding =
                        format!("{name} resolves to {address}, and would get the alias {alias}");
                    (Kind::Alias, finding, Some(alias.to_string()), None)
                }
                DnsRewrite::Collision(service) => {
                    let Ok(name) = owner.parse() else { continue };
                    let other = Some(service.to_string());
                    (Kind::Collision, Collision { name, address, service }.to_string(), None, other)
                }
            };
            if self.is_observed {
                self.journal.find(&self.pod, kind, address, finding);
            }
            self.journal.tell(&self.pod, || {
                Event::Lookup(Lookup {
                    from: self.pod.to_string(),
                    observed: self.is_observed,
                    name: name.clone(),
                    address: address.to_string(),
                    alias,
                    collides_with,
                })
            });
        }
    }

    /// Takes the start of an outbound flow, as the application sent it.
    pub(crate) fn dialled(&self, flow: LoggedFlow, Known { snapshot, config }: &Known) {
        let protocol = match flow.protocol {
            TCP => Protocol::Tcp,
            UDP => Protocol::Udp,
            132 => Protocol::Sctp,
            _ => return,
        };
        let dialled = flow.destination;
        let (name, meant) = lock(&self.names).find(dialled.ip()).unzip();
        let address = SocketAddr::new(meant.unwrap_or(dialled.ip()), dialled.port());
        let pod = snapshot.pod(&self.pod);
        let caller = Source { pod: Some(&self.pod), node: pod.map(|pod| pod.node.as_str()) };
        let verdict = classify(snapshot, config, caller, Target { address, protocol });
        // An alias from when the pod was enrolled leads where it always did.
        let is_held_alias = address == dialled && verdict.address != dialled.ip();
        if let Some(change) = change(&verdict).filter(|_| self.is_observed && !is_held_alias) {
            let what = match &name {
                Some(name) => format!("{name}:{}/{protocol} ({})", dialled.port(), dialled.ip()),
                None => format!("{dialled}/{protocol}"),
            };
            self.journal.find(&self.pod, Kind::Flow, dialled.ip(), format!("{what} {change}"));
        }
        let text = |name: &Option<Name>| name.as_ref().map(Name::to_string);
        self.journal.tell(&self.pod, || {
            Event::Flow(Decision {
                from: self.pod.to_string(),
                observed: self.is_observed,
                name,
                target: dialled.to_string(),
                protocol: protocol.to_string(),
                class: verdict.reason.class().to_string(),
                path: verdict.path.to_string(),
                reason: verdict.reason.to_string(),
                service: text(&verdict.service),
                pod: text(&verdict.pod),
                rule: verdict.rule.as_ref().map(ToString::to_string),
                shadows: text(&verdict.shadows),
            })
        });
    }
}

/// How a flow's fate with rhumb differs from its fate without. Being balanced is no difference.
fn change(verdict: &Verdict) -> Option<String> {
    let would = match (verdict.path, &verdict.pod) {
        // kube-proxy does not serve that port either.
        (Disposition::Refused, _) if verdict.reason == Reason::ServiceAlias => return None,
        (Disposition::Refused, _) => "would be refused".into(),
        (Disposition::PastKubeProxy, Some(pod)) => format!("would reach pod {pod}"),
        (Disposition::PastKubeProxy, None) => "would leave the cluster, past kube-proxy".into(),
        _ => return None,
    };
    Some(match &verdict.shadows {
        Some(service) => format!("goes to Service {service} now, and {would}"),
        None => would,
    })
}
