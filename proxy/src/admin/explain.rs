//! Explains a target for one pod, and resolves a name as that pod would. All of this blocks.
//!
//! [`super::handlers`] therefore runs it off the control loop's thread. The verdict itself comes from
//! `rhumb-destination-core`.

use std::{
    collections::BTreeMap,
    fs, io,
    io::{Read, Write},
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use rhumb_capture::{Netns, Share, UPSTREAM_MARK};
use rhumb_dataplane::{ClusterState, Subscriber, Workload};
use rhumb_destination::{
    Answer, Disposition, ExplainTarget, Explanation, Membership, Name, QueryAction, ResolvConf,
    Resolver,
};
use rhumb_policy::Domain;
use socket2::{Socket, Type};

use super::{
    http::{HttpError, Query},
    request::PodLookup,
    types::{Explained, Resolution},
};

const NAMESERVER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long all the lookups for one name may take.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// What `/explain` is asked.
pub(crate) struct ExplainRequest {
    subject: ExplainTarget,
    pub(crate) from: Option<Name>,
    /// What the name is to be taken to resolve to.
    address: Option<IpAddr>,
    /// The pod's `dnsPolicy`, and then what its `dnsConfig` adds.
    dns_policy: Option<String>,
    nameservers: Vec<IpAddr>,
    search: Vec<Domain>,
    ndots: Option<usize>,
}

impl ExplainRequest {
    pub(crate) fn parse(query: Query<'_>) -> Result<Self, HttpError> {
        Ok(Self {
            subject: query.one("target")?.ok_or_else(|| HttpError::bad("target is missing"))?,
            from: query.one("from")?,
            address: query.one("address")?,
            dns_policy: query.one("dnsPolicy")?,
            nameservers: query.all("nameserver")?,
            search: query.all("search")?,
            ndots: query.one("ndots")?,
        })
    }

    pub(crate) fn explain(
        &self,
        PodLookup { source, workload, kernel_ports }: PodLookup,
        cluster: &Subscriber<ClusterState>,
        host_netns: &Netns,
    ) -> Result<Explained, HttpError> {
        let from = self.from.as_ref();
        let here = |pod| cluster.load().snapshot.pod(pod).is_some_and(|p| p.node == source.node);
        if let Some(pod) = from.filter(|pod| workload.is_none() && !here(pod)) {
            return Err(HttpError::bad(format!(
                "--from: there is no pod {pod} on node {}",
                source.node
            )));
        }
        let found = match (&self.subject, self.address) {
            (ExplainTarget::Name(name, ..), None) => {
                Some(self.resolve(name, workload.as_deref(), &cluster.load(), host_netns)?)
            }
            _ => None,
        };
        let ClusterState { snapshot, config, .. } = &**cluster.load();
        let explanation = match &found {
            Some((nameserver, answer)) => {
                let (owner, address) = &answer.addresses[0];
                // What the agent answers itself is not rewritten.
                let record = (nameserver.map(|_| owner.as_str()), *address);
                self.subject.explain_record(Resolver { snapshot, config, pod: from }, record)
            }
            None => self.subject.explain(snapshot, config, from, self.address),
        };
        let mut explanation = explanation.map_err(HttpError::bad)?;
        let pod = from.and_then(|pod| snapshot.pod(pod)).filter(|_| !source.in_force);
        explanation.notes.extend(pod.map(|pod| {
            let state = match snapshot.membership(&config.settings, pod) {
                Membership::Observe => "only observed",
                _ => "not enrolled",
            };
            format!("{} is {state}, so this is what would happen if it were enrolled", pod.name)
        }));
        explanation.notes.extend(kernel_path_note(&explanation, &kernel_ports));
        if found.is_some() && from.is_some() && workload.is_none() {
            explanation
                .notes
                .push("the name was looked up from its node, not from inside it".into());
        }
        if found.is_some() && self.dns_policy.as_deref() == Some("Default") {
            explanation.notes.push(
                "its dnsPolicy is Default, so the cluster DNS stood in for the node's nameserver; \
                 --nameserver gives the real one"
                    .into(),
            );
        }
        let resolution =
            found.map(|(nameserver, Answer { name, chain, addresses, .. })| Resolution {
                nameserver,
                names: [vec![name], chain].concat(),
                addresses: addresses.into_iter().map(|(_, address)| address).collect(),
            });
        Ok(Explained { explanation, source, resolution })
    }

    /// The pod's `resolv.conf`, put together as kubelet does.
    fn resolv_conf(
        &self,
        ClusterState { snapshot, config, .. }: &ClusterState,
        own: &str,
    ) -> ResolvConf {
        let namespace = self.from.as_ref().map_or("default", Name::namespace);
        let mut resolv_conf =
            ResolvConf::cluster_first(own, snapshot, &config.settings.cluster_domain, namespace);
        match self.dns_policy.as_deref() {
            Some("None") => {
                resolv_conf = ResolvConf { nameservers: Vec::new(), search: Vec::new(), ndots: 1 }
            }
            Some("Default") => {
                // The first three entries are the cluster's, and the rest the node's own.
                resolv_conf.search.drain(..3.min(resolv_conf.search.len()));
                resolv_conf.ndots = 1;
            }
            // Asked for by name, in place of whatever the pod has.
            None if !self.nameservers.is_empty() => resolv_conf.nameservers.clear(),
            _ => {}
        }
        resolv_conf.nameservers.extend(&self.nameservers);
        resolv_conf.search.extend(self.search.iter().map(Domain::to_string));
        ResolvConf { ndots: self.ndots.unwrap_or(resolv_conf.ndots), ..resolv_conf }
    }

    /// The first answer that has an address, and who gave it.
    fn resolve(
        &self,
        name: &Domain,
        workload: Option<&Workload>,
        cluster: &ClusterState,
        host_netns: &Netns,
    ) -> Result<(Option<SocketAddr>, Answer), HttpError> {
        let own = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        let resolv_conf = self.resolv_conf(cluster, &own);
        let (nameservers, candidates) = (&resolv_conf.nameservers, resolv_conf.candidates(name));
        let has =
            |ipv6| workload.is_none_or(|c| c.addresses.load().iter().any(|a| a.is_ipv6() == ipv6));
        let queries = candidates.iter().flat_map(|name| {
            [false, true]
                .into_iter()
                .filter(|v6| has(*v6))
                .filter_map(|v6| ResolvConf::query(name, v6))
        });
        let (start, mut failure) = (Instant::now(), None);
        for query in queries {
            let action = cluster.resolver(self.from.as_ref()).question(&query, false);
            if let QueryAction::Answered(reply) = action {
                match Answer::read(&reply).filter(|answer| !answer.addresses.is_empty()) {
                    Some(answer) => return Ok((None, answer)),
                    None => continue,
                }
            }
            for nameserver in nameservers.iter().map(|&address| SocketAddr::new(address, 53)) {
                if start.elapsed() > LOOKUP_TIMEOUT {
                    break;
                }
                match ask(workload, host_netns, nameserver, &query) {
                    Ok(Answer { fault: Some(why), .. }) => failure = Some((nameserver, why)),
                    Ok(answer) if answer.addresses.is_empty() => break,
                    Ok(answer) => return Ok((Some(nameserver), answer)),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        failure = Some((nameserver, "no reply".into()));
                    }
                    Err(error) => failure = Some((nameserver, error.to_string())),
                }
            }
        }
        Err(HttpError::bad(match (failure, nameservers.first()) {
            (_, None) => "the pod's nameserver is unknown; give it with --nameserver".into(),
            (Some((nameserver, why)), _) => format!(
                "cannot resolve {name} at {nameserver}: {why}; --address explains it without a lookup"
            ),
            (None, Some(nameserver)) => format!(
                "{nameserver} has no address for {name}, tried as {}; --address explains it without a lookup",
                candidates.join(", ")
            ),
        }))
    }
}

/// Says so if the kernel balances the pod's calls to what has been explained.
fn kernel_path_note(
    explained: &Explanation,
    kernel_ports: &BTreeMap<SocketAddr, Vec<Share>>,
) -> Option<String> {
    if explained.path != Disposition::Balanced.to_string() {
        return None;
    }
    let port = explained.target.parse::<SocketAddr>().ok()?.port();
    let shares = kernel_ports.get(&SocketAddr::new(explained.address.parse().ok()?, port))?;
    let each = shares.iter().filter(|share| !share.is_proxied && share.weight > 0.0);
    let each = Vec::from_iter(
        each.map(|share| format!("{:.1}% to {}", share.weight * 100.0, share.endpoint)),
    );
    let rest = match shares.iter().any(|share| share.is_proxied) {
        true if each.is_empty() => {
            return Some(
                "a connect has just failed, so for now the proxy carries new connections".into(),
            );
        }
        true => "; the rest go to the proxy, since a connect has failed",
        false => "",
    };
    Some(format!("the kernel carries new connections, with no proxy: {}{rest}", each.join(", ")))
}

/// Asks over UDP, and again over TCP if the reply is cut short.
fn ask(
    workload: Option<&Workload>,
    host_netns: &Netns,
    nameserver: SocketAddr,
    query: &[u8],
) -> io::Result<Answer> {
    let connect = |kind| {
        let make = || Socket::new(socket2::Domain::for_address(nameserver), kind, None);
        let socket = match workload {
            Some(workload) => {
                // This thread serves other pages next, so it must not stay in the pod.
                let socket =
                    workload.netns.run_in(host_netns, make).map_err(io::Error::other)??;
                // The mark keeps the agent from capturing the lookup, and so rewriting its answer.
                socket.set_mark(UPSTREAM_MARK)?;
                socket
            }
            None => make()?,
        };
        socket.connect_timeout(&nameserver.into(), NAMESERVER_TIMEOUT)?;
        socket.set_read_timeout(Some(NAMESERVER_TIMEOUT)).map(|()| socket)
    };
    let read = |reply: &[u8]| {
        let answer = Answer::read(reply).filter(|_| reply.get(..2) == query.get(..2));
        answer.ok_or_else(|| io::Error::other("its reply is not DNS"))
    };
    let (mut socket, mut reply) = (connect(Type::DGRAM)?, vec![0; 1 << 16]);
    socket.send(query)?;
    let length = socket.read(&mut reply)?;
    let answer = read(&reply[..length])?;
    if !answer.is_truncated {
        return Ok(answer);
    }
    let (mut socket, mut length) = (connect(Type::STREAM)?, [0; 2]);
    socket.write_all(&[&(query.len() as u16).to_be_bytes(), query].concat())?;
    socket.read_exact(&mut length)?;
    reply.truncate(u16::from_be_bytes(length).into());
    socket.read_exact(&mut reply)?;
    read(&reply)
}
