//! The destination service, with thousands of simulated agents.
//!
//! Each has its own connection and stream, and reads all that it is sent. It decodes and keeps no object.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use rhumb_destination::grpc::{
    SnapshotStore,
    testing::{DestinationClient, WatchRequest, digests},
};
use rhumb_sandbox::{Cluster, KubeProxy, Result};
use tokio::{task::JoinSet, time::sleep};

use crate::{
    Plan,
    measure::{milliseconds, peak_mebibytes, quantile, resident_mebibytes},
    replica::{Model, Replica, node_name},
    report::Row,
};

const CHANGES: u32 = 9;
/// How many pods are replaced while the agents move to the other replica.
const MISSED_CHANGES: u32 = 50;
const TIMEOUT: Duration = Duration::from_secs(600);

/// Dropping it ends their streams.
struct Agents {
    tasks: JoinSet<Result<()>>,
    /// How many batches have come that were an agent's first, or changed anything.
    batches: Arc<AtomicU32>,
    count: u32,
}

pub fn measure(plan: &Plan) -> Result<Vec<Row>> {
    let (host, model) = (Cluster::new(KubeProxy::Iptables)?.node, Model(plan.size(5000)));
    let replicas = [Replica::start(plan, &host, model)?, Replica::start(plan, &host, model)?];
    plan.cpus.become_load()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    host.run(|| runtime.block_on(run(model, replicas)))
}

async fn run(model: Model, [first, second]: [Replica; 2]) -> Result<Vec<Row>> {
    let (nodes, known) = (model.0, model.store()?);
    let alone = resident_mebibytes(&first.process)?;
    let mut agents = Agents::connect(&first, requests(nodes, Some(&known)));
    agents.until_batch(1).await?;
    let (mut times, cpu) = (Vec::new(), first.process.cpu()?);
    for n in 0..CHANGES {
        let start = Instant::now();
        first.change(n..n + 1)?;
        agents.until_batch(n + 2).await?;
        times.push(milliseconds(start.elapsed()));
    }
    let change_cpu = milliseconds(first.process.cpu()? - cpu) / f64::from(CHANGES);
    let serving = resident_mebibytes(&first.process)?;

    model.change(&known, 0..CHANGES)?;
    second.change(0..CHANGES)?;
    second.change(CHANGES..CHANGES + MISSED_CHANGES)?;
    drop((first, agents));
    let moving = requests(nodes, Some(&known));
    let start = Instant::now();
    let mut agents = Agents::connect(&second, moving);
    agents.until_batch(1).await?;
    let (moved, moved_peak) = (start.elapsed(), peak_mebibytes(&second.process)?);

    let start = Instant::now();
    let mut new = Agents::connect(&second, requests(nodes / 10, None));
    new.until_batch(1).await?;
    Ok(vec![
        Row::new("A replica's memory with no agent, MiB", alone),
        Row::new("With every agent, MiB", serving),
        Row::new("One pod's change reaches them all, median ms", quantile(&mut times, 0.5)),
        Row::new("The replica's CPU for that, ms", change_cpu),
        Row::new("All move to the other replica at once, s", moved.as_secs_f64()),
        Row::new("Its peak memory, MiB", moved_peak),
        Row::new("A tenth as many then start with nothing, s", start.elapsed().as_secs_f64()),
        Row::new("Its peak memory, MiB", peak_mebibytes(&second.process)?),
    ])
}

/// For agents that have what `known` has, or else nothing.
fn requests(count: u32, known: Option<&SnapshotStore>) -> Vec<WatchRequest> {
    let request = |node: String| {
        let digests = known.map(|store| digests(store, &node)).unwrap_or_default();
        WatchRequest { node, position: None, digests, keeps_settings: true }
    };
    (0..count).map(node_name).map(request).collect()
}

impl Agents {
    fn connect(replica: &Replica, requests: Vec<WatchRequest>) -> Self {
        let mut agents =
            Self { tasks: JoinSet::new(), batches: Arc::default(), count: requests.len() as u32 };
        for request in requests {
            agents.tasks.spawn(follow(replica.url.clone(), request, agents.batches.clone()));
        }
        agents
    }

    /// Waits until each has had this many.
    async fn until_batch(&mut self, count: u32) -> Result<()> {
        let start = Instant::now();
        while self.batches.load(Relaxed) < count * self.count {
            if let Some(ended) = self.tasks.try_join_next() {
                return ended?.and(Err("a stream has ended".into()));
            }
            if start.elapsed() > TIMEOUT {
                return Err("some agent got no batch".into());
            }
            sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }
}

async fn follow(url: String, request: WatchRequest, batches: Arc<AtomicU32>) -> Result<()> {
    let open = |url: String, request| async move {
        Result::Ok(DestinationClient::connect(url).await?.watch(request).await?)
    };
    let mut pauses = [100, 200, 400, 800, 1600, 3200].into_iter();
    let mut stream = loop {
        match open(url.clone(), request.clone()).await {
            Ok(response) => break response.into_inner(),
            // As an agent does, if the replica's queue of connections has overflowed.
            Err(error) => sleep(Duration::from_millis(pauses.next().ok_or(error)?)).await,
        }
    };
    drop(request);
    let mut position = None;
    while let Some(response) = stream.message().await? {
        if response.position.is_some() && response.position != position {
            position = response.position;
            batches.fetch_add(1, Relaxed);
        }
    }
    Ok(())
}
