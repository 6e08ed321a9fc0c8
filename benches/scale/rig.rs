//! A node with real pods, and a destination service that can be told of any number of made-up objects.

use std::{
    process::Command,
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

use rhumb_destination::{
    Authority, Change, IssuerSource, Object, Settings, Update,
    grpc::{SnapshotStore, serve},
    manifests,
};
use rhumb_policy::MtlsMode;
use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Result, Service, sum_of_series};
use tokio::sync::oneshot;

use crate::measure::time_until;

pub const PORT: u16 = 80;

pub struct Rig {
    pub cluster: Cluster,
    hub: SnapshotStore,
    /// With the trust roots, once the hub has them.
    settings: Arc<Mutex<Settings>>,
    _stop: oneshot::Sender<()>,
}

/// The address of a cluster's Service number `n`.
pub fn service_address(n: u8) -> ([u8; 4], u16) {
    ([10, 0, 250, n + 1], PORT)
}

/// A cluster that has these pods, and a Service for each of `servers`.
pub fn cluster<const N: usize>(
    clients: u32,
    servers: [&str; N],
) -> Result<(Cluster, Vec<Host>, [Host; N])> {
    let mut cluster = Cluster::new(KubeProxy::Iptables)?;
    let clients =
        (0..clients).map(|n| cluster.pod(&format!("shop/p{n}"))).collect::<Result<_>>()?;
    let mut pods = Vec::new();
    for (n, name) in (0..).zip(servers) {
        let pod = pods.push_mut(cluster.pod(&format!("default/{name}"))?);
        cluster.services.push(Service::new(name, service_address(n), [&*pod]));
    }
    cluster.publish()?;
    Ok((cluster, clients, pods.try_into().map_err(|_| "a pod is missing")?))
}

impl Rig {
    /// Runs the real gRPC server and signer on the node. This process stands in for the API server's watches.
    pub fn new(cluster: Cluster, mtls: MtlsMode) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = cluster
            .node
            .run(|| runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:8443")))?;
        let authority = Authority::new(Duration::from_secs(3600));
        let feed =
            manifests::follow(&cluster.manifests(), Settings { mtls, ..Settings::default() })?;
        let mut feed = runtime.block_on(authority.attach(feed, IssuerSource::Throwaway))?;
        let (hub, settings) =
            (SnapshotStore::signing_with(authority), Arc::<Mutex<Settings>>::default());
        let (store, latest, (_stop, stopped)) = (hub.clone(), settings.clone(), oneshot::channel());
        let work = async move {
            tokio::spawn(serve(listener, store.clone(), None));
            tokio::spawn(async move {
                while let Some(update) = feed.updates.recv().await {
                    if let Update::Changes { settings, .. } = &update {
                        *latest.lock().unwrap_or_else(PoisonError::into_inner) = settings.clone();
                    }
                    let _ = store.apply(update);
                }
            });
            stopped.await
        };
        thread::spawn(move || runtime.block_on(work));
        time_until(|| Ok(()), || Ok(hub.is_synced()))?;
        Ok(Self { cluster, hub, settings, _stop })
    }

    pub fn put(&self, objects: impl IntoIterator<Item = Object>) -> Result<()> {
        let settings = self.settings.lock().unwrap_or_else(PoisonError::into_inner).clone();
        Ok(self.hub.apply(Update::Changes {
            settings,
            changes: objects.into_iter().map(Change::Put).collect(),
        })?)
    }

    pub fn agent<'a>(
        &self,
        rhumb: Command,
        pods: impl IntoIterator<Item = &'a Host>,
        flags: &[&str],
    ) -> Result<Agent> {
        let flags = [&["--destination", "http://127.0.0.1:8443"], flags].concat();
        Agent::start(rhumb, &self.cluster, &Vec::from_iter(pods), &flags)
    }

    /// The sum of an agent's series whose lines start with `series`.
    pub fn metric(&self, agent: &Agent, series: &str) -> Result<f64> {
        let (_, page) = agent.get(&self.cluster, "/metrics")?;
        sum_of_series(&page, |line| line.starts_with(series))
    }
}

/// Whether a GET from the pod gets a 200.
pub fn is_answered(pod: &Host, target: ([u8; 4], u16)) -> bool {
    pod.http(target).and_then(|mut client| client.get("/")).is_ok_and(|(status, _)| status == 200)
}
