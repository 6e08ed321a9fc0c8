//! Every link of the last eight days, and the workloads whose pods they were seen in. Policies are written from these.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use foldhash::{HashMap, HashSet};
use rhumb_destination_core::{Membership, Snapshot};
use smol_str::SmolStr;

use crate::{
    call::{Link, Side},
    counts::Counts,
    latency::Histogram,
    naming::Named,
    pages::{Details, Edge, EdgesPage, Workload},
    party::{OTHER_HOSTS, Party},
};

/// A little over a week, so that a weekly job is never forgotten.
const IDLE_SECONDS: f64 = 8.0 * 86_400.0;
/// When a limit is reached, what has been idle for this long makes room. Pods with no controller leave much behind.
const CROWDED_IDLE_SECONDS: f64 = 3600.0;
const MAX_EDGES: usize = 10_000;
const MAX_WORKLOADS: usize = 2_000;
/// The most that one of the node's workloads has on each side.
const MAX_EDGES_PER_WORKLOAD: usize = 1_000;
/// The most external hosts that one has on each side. Any others share one name.
const MAX_HOSTS_PER_WORKLOAD: usize = 64;
const MAX_SOURCES: usize = 256;
/// How often the idle ones are looked for.
const SWEEP_SECONDS: f64 = 60.0;

#[derive(Default)]
pub(super) struct Edges {
    records: HashMap<Link, Record>,
    workloads: BTreeMap<SmolStr, (Workload, Seen)>,
    /// When a caller of each workload may last have gone unrecorded. That matters for as long as its edge would.
    missed_at: HashMap<SmolStr, f64>,
    /// What each of the node's workloads has on each side.
    usage: HashMap<(SmolStr, Side), Usage>,
    /// The links that had a connection open at the last collection.
    open: Vec<Link>,
    added_at: f64,
    swept_at: f64,
}

#[derive(Clone, Copy)]
struct Seen {
    first: f64,
    last: f64,
}

#[derive(Default)]
struct Usage {
    edges: usize,
    hosts: HashSet<SmolStr>,
}

struct Record {
    details: Details,
    total: Counts,
    seen: Seen,
    /// When its latest connection was opened. None if all are from before the pod was watched.
    opened_at: Option<f64>,
    sources: BTreeSet<IpAddr>,
    open_sources: BTreeSet<IpAddr>,
}

impl Edges {
    /// It also renames the hosts that are over their limit, for the other parts of the store.
    pub(super) fn add(&mut self, now: f64, calls: &mut [Named], workloads: Vec<Workload>) {
        let previous = std::mem::replace(&mut self.added_at, now);
        if now - self.swept_at >= SWEEP_SECONDS {
            self.sweep(now);
        }
        for workload in workloads {
            // The time in which it had no pod here was not watched.
            let known = self.workloads.get_mut(&workload.name).map(|(_, seen)| seen);
            if let Some(seen) = known.filter(|seen| seen.last < previous) {
                seen.first += now - seen.last;
            }
            self.note_workload(workload, Seen { first: now, last: now });
        }
        for link in self.open.drain(..) {
            if let Some(record) = self.records.get_mut(&link) {
                (record.total.open, record.open_sources) = Default::default();
            }
        }
        for Named { call, details, counts, .. } in calls {
            let Some(record) = self.record(&mut call.link, now) else { continue };
            record.add(now, details, counts);
            self.open.extend((counts.open > 0).then(|| call.link.clone()));
        }
    }

    pub(super) fn list(
        &self,
        now: f64,
        snapshot: &Snapshot,
        accepts_mtls: impl Fn(IpAddr) -> bool,
    ) -> (Vec<Edge>, Vec<Workload>) {
        let mut has_mtls = HashMap::default();
        let edges = self.records.iter().map(|(link, record)| {
            let is_plaintext_caller = link.side == Side::Server && !link.mtls;
            let stays_plaintext = is_plaintext_caller && {
                let from = &link.from;
                let has_mtls = *has_mtls
                    .entry(from)
                    .or_insert_with(|| all_have_mtls(from, snapshot, &accepts_mtls));
                self.stays_plaintext(link, record, has_mtls)
            };
            Edge {
                link: link.clone(),
                details: record.details.clone(),
                total: record.total.clone(),
                recent: Counts::default(),
                first_seen_seconds_ago: now - record.seen.first,
                last_seen_seconds_ago: now - record.seen.last,
                sources: record.sources.clone(),
                open_sources: record.open_sources.clone(),
                stays_plaintext,
                needs_exemption: stays_plaintext
                    && (record.details.ignored_mtls || !can_enrol(&link.from, snapshot)),
            }
        });
        let workloads = (self.workloads.values()).map(|(workload, seen)| Workload {
            watched_seconds: (seen.last - seen.first)
                .min(IDLE_SECONDS - (now - seen.last))
                .max(0.0),
            may_lack_callers: self.missed_at.contains_key(&workload.name),
            has_pod: seen.last == self.added_at,
            ..workload.clone()
        });
        (edges.collect(), workloads.collect())
    }

    pub(super) fn adopt(&mut self, now: f64, EdgesPage { edges, workloads, .. }: EdgesPage) {
        for workload in workloads {
            let seen = Seen { first: now - workload.watched_seconds, last: now };
            self.note_workload(workload, seen);
        }
        for Edge {
            mut link,
            details,
            total,
            sources,
            first_seen_seconds_ago,
            last_seen_seconds_ago,
            ..
        } in edges
        {
            let last = now - last_seen_seconds_ago;
            let Some(record) = self.record(&mut link, last) else { continue };
            if record.total == Counts::default() {
                record.details = details;
            }
            record.seen.first = record.seen.first.min(now - first_seen_seconds_ago);
            record.opened_at = record.opened_at.or((total.connections > 0).then_some(last));
            record.total.add_earlier(&total);
            record
                .sources
                .extend(sources.into_iter().take(MAX_SOURCES.saturating_sub(record.sources.len())));
        }
    }

    /// `has_mtls` says whether all of the caller's pods have it now, and is None if it has no pod.
    fn stays_plaintext(&self, link: &Link, record: &Record, has_mtls: Option<bool>) -> bool {
        let with_mtls = self.records.get(&Link { mtls: true, ..link.clone() });
        let has_used_mtls_since = with_mtls.is_some_and(|later| later.opened_at > record.opened_at);
        match has_mtls {
            Some(false) => true,
            Some(true) => record.details.ignored_mtls && !has_used_mtls_since,
            // A pod with no controller does not come back, as a CronJob's does.
            None if matches!(Party::of(&link.from), Party::Workload { kind: "pod", .. }) => false,
            None => !has_used_mtls_since,
        }
    }

    /// The record of a link, which is made if there is room.
    fn record(&mut self, link: &mut Link, now: f64) -> Option<&mut Record> {
        if !self.records.contains_key(link) {
            let usage = self.usage.entry((link.own_end().clone(), link.side)).or_default();
            let peer = link.peer_mut();
            if matches!(Party::of(peer), Party::Host(_)) && !usage.hosts.contains(peer) {
                match usage.hosts.len() < MAX_HOSTS_PER_WORKLOAD {
                    true => drop(usage.hosts.insert(peer.clone())),
                    false => *peer = OTHER_HOSTS.into(),
                }
            }
            if !self.records.contains_key(link) {
                if self.records.len() >= MAX_EDGES || usage.edges >= MAX_EDGES_PER_WORKLOAD {
                    self.note_missing(link);
                    return None;
                }
                usage.edges += 1;
                self.records.insert(link.clone(), Record::new(now));
            }
        }
        self.records.get_mut(link)
    }

    fn note_workload(&mut self, workload: Workload, mut seen: Seen) {
        match self.workloads.get(&workload.name) {
            Some((_, before)) => seen.first = seen.first.min(before.first),
            None if self.workloads.len() >= MAX_WORKLOADS => return,
            None => {}
        }
        if workload.may_lack_callers {
            self.missed_at.insert(workload.name.clone(), seen.last);
        }
        self.workloads.insert(workload.name.clone(), (workload, seen));
    }

    fn note_missing(&mut self, link: &Link) {
        if link.side == Side::Server && self.workloads.contains_key(&link.to) {
            self.missed_at.insert(link.to.clone(), self.added_at);
        }
    }

    fn sweep(&mut self, now: f64) {
        self.swept_at = now;
        let is_crowded = self.records.len() >= MAX_EDGES || self.workloads.len() >= MAX_WORKLOADS;
        let limit = if is_crowded { CROWDED_IDLE_SECONDS } else { IDLE_SECONDS };
        self.workloads.retain(|_, (_, seen)| now - seen.last < limit);
        self.missed_at
            .retain(|name, at| now - *at < IDLE_SECONDS && self.workloads.contains_key(name));
        let expired = self.records.extract_if(|_, record| now - record.seen.last >= limit);
        let expired = Vec::from_iter(expired.map(|(link, _)| link));
        expired.iter().filter(|_| is_crowded).for_each(|link| self.note_missing(link));
        self.usage.clear();
        for mut link in self.records.keys().cloned() {
            let usage = self.usage.entry((link.own_end().clone(), link.side)).or_default();
            usage.edges += 1;
            let peer = std::mem::take(link.peer_mut());
            if matches!(Party::of(&peer), Party::Host(_)) {
                usage.hosts.insert(peer);
            }
        }
    }
}

impl Record {
    fn new(now: f64) -> Self {
        let (details, total, opened_at, sources, open_sources) = Default::default();
        Self {
            details,
            total,
            seen: Seen { first: now, last: now },
            opened_at,
            sources,
            open_sources,
        }
    }

    fn add(&mut self, now: f64, details: &Details, counts: &Counts) {
        let is_new_connection = counts.connections > 0;
        let ignored_mtls =
            if is_new_connection { details.ignored_mtls } else { self.details.ignored_mtls };
        self.details = Details { ignored_mtls, ..details.clone() };
        self.total.add(&Counts { latency: Histogram::default(), ..counts.clone() });
        self.seen.last = now;
        if is_new_connection {
            self.opened_at = Some(now);
        }
        if let Some(source) = details.source {
            if self.sources.len() < MAX_SOURCES {
                self.sources.insert(source);
            }
            self.open_sources.extend((counts.open > 0).then_some(source));
        }
    }
}

/// Whether each running pod of a party has mTLS. None for a workload that has no pod now.
fn all_have_mtls(
    party: &str,
    snapshot: &Snapshot,
    accepts_mtls: impl Fn(IpAddr) -> bool,
) -> Option<bool> {
    let Some(namespace) = Party::of(party).namespace() else { return Some(false) };
    let running =
        snapshot.pods_of(namespace).filter(|pod| !pod.addresses.is_empty() && !pod.terminating);
    running
        .filter(|pod| pod.workload() == party)
        .map(|pod| pod.addresses.iter().copied().any(&accepts_mtls))
        .reduce(|all, one| all && one)
}

/// Whether labelling a party's namespace would enrol it, and override nobody's choice.
fn can_enrol(party: &str, snapshot: &Snapshot) -> bool {
    let Some(namespace) = Party::of(party).namespace() else { return false };
    let chosen =
        snapshot.namespace(namespace).and_then(|known| Membership::chosen_by(&known.labels));
    matches!(chosen, None | Some(Membership::Observe))
}
