//! Shows a draining agent's traffic in its successor's metrics and `top`.
//!
//! The successor has the node's admin address by then. So the draining agent sends it what has changed, several
//! times a second, and the successor adds that to its own counts.
//!
//! Each report is a line with a JSON array. One line with an object comes first, and has the edges that the agent
//! remembers. A successor that knows nothing of those skips it.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    os::unix::net,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixListener,
    sync::mpsc,
    time::sleep,
};

use super::{channel::Channel, key::Proofs};
use crate::{balance::table::ServiceTable, net::listener::ACCEPT_BACKOFF};

/// Less than the time for which an agent outlasts its last connection, so that nothing goes uncounted.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// The counts that say what is open now. They are sent whole at first, and taken back when the sender has gone.
const GAUGES: [&str; 2] = ["open", "in_flight"];

/// A Service's address, one of its endpoints or none, and the name of one of their counts.
type Series = (SocketAddr, Option<SocketAddr>, String);

/// Reports to the successor, in the calling thread's network namespace, for as long as that listens.
pub(crate) async fn send(
    proofs: Proofs,
    services: Arc<ServiceTable>,
    history: String,
) -> io::Result<()> {
    // What came before has been in this agent's own metrics.
    let mut last = totals(&services);
    last.retain(|series, _| !is_gauge(series));
    let mut stream = Channel::connect(&proofs).await?.into_stream();
    stream.write_all((history + "\n").as_bytes()).await?;
    loop {
        let now = totals(&services);
        let changes =
            now.iter().map(|(series, count)| (series, count - last.get(series).unwrap_or(&0)));
        let changes: Vec<_> =
            changes.filter(|(series, by)| *by > 0 || (*by < 0 && is_gauge(series))).collect();
        if !changes.is_empty() {
            stream.write_all(format!("{}\n", serde_json::to_string(&changes)?).as_bytes()).await?;
        }
        last.extend(now);
        sleep(REPORT_INTERVAL).await;
    }
}

/// Takes the reports of any number of draining agents.
pub(crate) async fn receive(
    listener: net::UnixListener,
    proofs: Proofs,
    services: Arc<ServiceTable>,
    histories: mpsc::Sender<String>,
) -> io::Result<()> {
    let listener = UnixListener::from_std(listener)?;
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        // One at a time, so that strangers can hold only one descriptor.
        if let Ok(channel) = Channel::accept(stream, &proofs).await {
            tokio::task::spawn_local(add_reports(channel, services.clone(), histories.clone()));
        }
    }
}

async fn add_reports(
    channel: Channel,
    services: Arc<ServiceTable>,
    histories: mpsc::Sender<String>,
) {
    let (mut lines, mut open) = (BufReader::new(channel.into_stream()).lines(), BTreeMap::new());
    while let Ok(Some(line)) = lines.next_line().await {
        if line.starts_with('{') {
            let _ = histories.send(line).await;
            continue;
        }
        for (series, by) in serde_json::from_str::<Vec<(Series, i64)>>(&line).unwrap_or_default() {
            add(&services, &series, by);
            if is_gauge(&series) {
                *open.entry(series).or_insert(0) += by;
            }
        }
    }
    open.iter().for_each(|(series, count)| add(&services, series, -count));
}

fn totals(services: &ServiceTable) -> BTreeMap<Series, i64> {
    let mut totals = BTreeMap::new();
    for balancer in services.used() {
        let stats = balancer.stats();
        // Counters that several Service ports share would be sent once for each.
        for (name, count) in stats.named().filter(|_| stats.series_slot.is_some()) {
            totals.insert((balancer.address, None, name), count.load(Relaxed) as i64);
        }
        for endpoint in balancer.endpoint_set().endpoints() {
            let address = Some(endpoint.backend.address);
            let named = endpoint.named().into_iter();
            totals.extend(
                named.map(|(name, count)| ((balancer.address, address, name.into()), count)),
            );
        }
    }
    totals
}

fn add(services: &ServiceTable, (service, endpoint, name): &Series, by: i64) {
    let Some((balancer, _)) = services.find(*service) else { return };
    let stats = balancer.stats();
    if let Some(address) = endpoint {
        balancer.endpoint_set().find(*address).inspect(|endpoint| endpoint.add(name, by));
    } else if let Some((_, count)) = stats.named().find(|(known, _)| known == name) {
        // A gauge may be taken back from a Service that has been made anew since.
        count.update(Relaxed, Relaxed, |count| count.saturating_add_signed(by));
    }
}

fn is_gauge((_, _, name): &Series) -> bool {
    GAUGES.contains(&name.as_str())
}
