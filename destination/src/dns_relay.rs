//! Answers the lookups of enrolled pods whose node has no agent, as that agent would.
//!
//! The rules that an agent leaves in a pod send such lookups here. That hides which nameserver the pod asked, so
//! each port stands for one nameserver. The service tells the agents which, with each update.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use rhumb_destination_core::{
    Config, EnrolmentStatus, Membership, Name, QueryAction, Resolver, Snapshot, failure, refusal,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::grpc::store::SnapshotStore;

/// How long a nameserver is waited for, and a TCP client's next query.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(6);
/// How long a response waits for the snapshot to show a Service that it names.
const NEW_SERVICE_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// The most UDP lookups and TCP connections that are open on one port. Each takes one or two descriptors.
const MAX_OPEN: usize = 256;
/// The most of those that are one pod's.
const MAX_OPEN_FOR_POD: usize = 64;
const MAX_DATAGRAM_BYTES: usize = 1 << 16;

/// One port's sockets.
pub struct DnsRelayServer {
    udp: Arc<UdpSocket>,
    tcp: TcpListener,
    nameserver: SocketAddr,
    open: Arc<Semaphore>,
    open_by_pod: Mutex<HashMap<IpAddr, Arc<Semaphore>>>,
}

/// One enrolled pod's view of the cluster, at one moment.
struct PodView {
    snapshot: Snapshot,
    config: Arc<Config>,
    pod: Name,
    /// The digest of the exclusions that apply to it now.
    exclusions: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Udp,
    Tcp,
}

impl DnsRelayServer {
    /// Listens on UDP and TCP, for the lookups that pods send to `nameserver`.
    pub async fn bind(address: SocketAddr, nameserver: IpAddr) -> io::Result<Self> {
        Ok(Self {
            udp: UdpSocket::bind(address).await?.into(),
            tcp: TcpListener::bind(address).await?,
            nameserver: (nameserver, 53).into(),
            open: Semaphore::new(MAX_OPEN).into(),
            open_by_pod: Mutex::default(),
        })
    }

    /// Serves until the future is dropped.
    pub async fn serve(self, store: SnapshotStore) -> Infallible {
        let (nameserver, mut datagram) = (self.nameserver, vec![0; MAX_DATAGRAM_BYTES]);
        loop {
            tokio::select! {
                received = self.udp.recv_from(&mut datagram) => {
                    let Ok((length, client)) = received else { continue };
                    let (query, store) = (datagram[..length].to_vec(), store.clone());
                    if PodView::of(&store, client).is_none() {
                        // It is no larger than the query, so it is of no use in flooding a forged address.
                        let _ = refusal(&query).map(|reply| self.udp.try_send_to(&reply, client));
                    } else if let Some(permits) = self.admit(client) {
                        let udp = self.udp.clone();
                        tokio::spawn(async move {
                            let _permits = permits;
                            let reply = resolve(&store, client, &query, nameserver, Transport::Udp).await?;
                            udp.send_to(&reply, client).await.ok()
                        });
                    }
                }
                accepted = self.tcp.accept() => {
                    let Ok((stream, client)) = accepted else {
                        sleep(ACCEPT_BACKOFF).await;
                        continue;
                    };
                    if let Some(permits) = PodView::of(&store, client).and_then(|_| self.admit(client)) {
                        let store = store.clone();
                        tokio::spawn(async move {
                            let _permits = permits;
                            serve_connection(&store, stream, client, nameserver).await
                        });
                    }
                }
            }
        }
    }

    fn admit(&self, client: SocketAddr) -> Option<[OwnedSemaphorePermit; 2]> {
        let mut pods = self.open_by_pod.lock().unwrap_or_else(PoisonError::into_inner);
        pods.retain(|_, open| Arc::strong_count(open) > 1);
        let own =
            pods.entry(client.ip()).or_insert_with(|| Semaphore::new(MAX_OPEN_FOR_POD).into());
        Some([own.clone().try_acquire_owned().ok()?, self.open.clone().try_acquire_owned().ok()?])
    }
}

impl PodView {
    /// None unless `client` is an enrolled pod. One that has lost its label keeps its rules until it has an agent.
    fn of(store: &SnapshotStore, client: SocketAddr) -> Option<Self> {
        let (snapshot, config) = store.cluster()?;
        let pod = snapshot.pod_at(client.ip().to_canonical())?;
        let has_rules = matches!(
            pod.enrolment(),
            Some(
                EnrolmentStatus::Enrolled
                    | EnrolmentStatus::BesideSidecar
                    | EnrolmentStatus::ByName
                    | EnrolmentStatus::Degraded(_)
            )
        );
        let is_labelled = snapshot.membership(&config.settings, pod) == Membership::Enrolled;
        let pod = (has_rules || is_labelled).then(|| pod.name.clone())?;
        Some(Self { exclusions: store.exclusions_of(&pod), snapshot, config, pod })
    }

    /// None if the pod's rules are for other exclusions than those in force, so that an answer could mislead.
    fn resolver(&self) -> Option<Resolver<'_>> {
        let Self { snapshot, config, pod, exclusions } = self;
        let resolver = Resolver { snapshot, config, pod: Some(pod) };
        let applied = snapshot.pod(pod)?.applied_exclusions();
        (applied.is_none() || applied == exclusions.as_deref()).then_some(resolver)
    }
}

async fn serve_connection(
    store: &SnapshotStore,
    mut stream: TcpStream,
    client: SocketAddr,
    nameserver: SocketAddr,
) -> io::Result<()> {
    loop {
        let query = timeout(LOOKUP_TIMEOUT, read_message(&mut stream)).await??;
        let reply = resolve(store, client, &query, nameserver, Transport::Tcp).await;
        let reply = reply.ok_or(io::ErrorKind::InvalidData)?;
        timeout(LOOKUP_TIMEOUT, write_message(&mut stream, &reply)).await??;
    }
}

/// The reply for the pod. None if the nameserver is silent, or the query is not DNS.
async fn resolve(
    store: &SnapshotStore,
    client: SocketAddr,
    query: &[u8],
    nameserver: SocketAddr,
    transport: Transport,
) -> Option<Vec<u8>> {
    let is_udp = transport == Transport::Udp;
    let view = PodView::of(store, client)?;
    let mapped = match view.resolver().map(|resolver| resolver.question(query, is_udp)) {
        None => return failure(query),
        Some(QueryAction::Answered(reply)) => return Some(reply),
        Some(QueryAction::Mapped(mapped)) => Some(mapped),
        Some(QueryAction::Forward) => None,
    };
    let asked = ask(mapped.as_deref().unwrap_or(query), nameserver, transport);
    let Ok(mut reply) = timeout(LOOKUP_TIMEOUT, asked).await.ok()? else { return failure(query) };
    if mapped.is_some() {
        return Resolver::unmap(query, &reply, is_udp);
    }
    let (mut state, deadline) = (store.state.subscribe(), Instant::now() + NEW_SERVICE_TIMEOUT);
    loop {
        let view = PodView::of(store, client)?;
        if view.resolver().is_some_and(|resolver| !resolver.rewrite(&mut reply).unsure) {
            return Some(reply);
        }
        // The cluster DNS may have heard of a new Service before this replica has.
        if timeout_at(deadline, state.changed()).await.is_err() || Instant::now() >= deadline {
            return failure(query);
        }
    }
}

/// A socket for each query, so that its port is as hard to guess as the pod's own.
async fn ask(query: &[u8], nameserver: SocketAddr, transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(nameserver).await?;
        write_message(&mut stream, query).await?;
        return read_message(&mut stream).await;
    }
    let any: IpAddr = if nameserver.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(nameserver).await?;
    socket.send(query).await?;
    let mut reply = Vec::with_capacity(MAX_DATAGRAM_BYTES);
    socket.recv_buf(&mut reply).await?;
    Ok(reply)
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}
