//! The load generator: flat out, or at a fixed rate.
//!
//! At a fixed rate each request's time runs from when it was due, not from when a client was free
//! to send it. So a stall counts against every request that it delays.

use std::{
    cell::RefCell,
    fs,
    net::SocketAddr,
    num::NonZero,
    rc::Rc,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{Host, Result};
use tokio::{
    sync::Semaphore,
    task::{JoinSet, LocalSet},
    time::timeout,
};

use crate::{client::Client, cpus::Cpus, setup::Mode};

/// How long a run may overrun before what is left of it counts as failed.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Load {
    pub mode: Mode,
    pub path: &'static str,
    pub clients: usize,
    /// Requests a second. With none, each client asks again as soon as it is answered.
    pub rate: Option<u32>,
}

#[derive(Default)]
pub struct Tally {
    /// Of the requests that got a 200, in order of length.
    pub latencies: Vec<Duration>,
    pub other_statuses: usize,
    pub unanswered: usize,
    pub elapsed: Duration,
    pub cpu: Duration,
    /// What all of the machine's CPUs were busy for.
    pub machine_cpu: Duration,
    begun: u32,
}

impl Load {
    /// `cpu` is read once every client has connected, and again before any closes.
    pub fn run(
        self,
        cpus: &Cpus,
        (pod, target): (&Host, SocketAddr),
        length: Duration,
        cpu: impl Fn() -> Result<Duration> + Sync,
    ) -> Result<Tally> {
        let work = || {
            cpus.become_load()?;
            // By default a sleep may end 50 µs late, which is as long as a request takes.
            rustix::thread::set_current_timer_slack(NonZero::new(1))?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            LocalSet::new().block_on(&runtime, async {
                let clients = timeout(STALL_TIMEOUT, self.connect(target)).await;
                let clients = clients.map_err(|_| "the first requests got no answer")??;
                let (before, idle_before) = (cpu()?, idle_time()?);
                let (tally, _open) = self.drive(clients, length).await;
                let machine_cpu =
                    (tally.elapsed * online_cpus()?).saturating_sub(idle_time()? - idle_before);
                Ok(Tally { cpu: cpu()?.saturating_sub(before), machine_cpu, ..tally })
            })
        };
        thread::scope(|scope| scope.spawn(|| pod.run(work)).join())
            .map_err(|_| "the load panicked")?
    }

    async fn connect(self, target: SocketAddr) -> Result<Vec<Client>> {
        let mut clients = Client::many(self.clients, self.mode, self.path, target).await?;
        for client in &mut clients {
            client.call().await?;
        }
        Ok(clients)
    }

    async fn drive(self, clients: Vec<Client>, length: Duration) -> (Tally, Vec<Client>) {
        let (start, tally) = (Instant::now(), Rc::new(RefCell::new(Tally::default())));
        let pacer = self.rate.map(|rate| Pacer::start(start, rate, length));
        let mut tasks = JoinSet::new();
        for mut client in clients {
            let (tally, pacer) = (tally.clone(), pacer.clone());
            tasks.spawn_local(async move {
                loop {
                    let due = match &pacer {
                        Some(pacer) => pacer.next(&tally).await,
                        None => Some(Instant::now()).filter(|now| *now < start + length),
                    };
                    let Some(due) = due else { return client };
                    match client.call().await {
                        Ok(200) => tally.borrow_mut().latencies.push(due.elapsed()),
                        Ok(_) => tally.borrow_mut().other_statuses += 1,
                        Err(_) => {
                            tally.borrow_mut().unanswered += 1;
                            tokio::task::yield_now().await;
                        }
                    }
                }
            });
        }
        let mut open = Vec::new();
        let finish = async {
            while let Some(client) = tasks.join_next().await {
                open.extend(client);
            }
        };
        let _ = timeout(length + STALL_TIMEOUT, finish).await;
        let mut tally = Tally { elapsed: start.elapsed(), ..tally.take() };
        match pacer {
            Some(pacer) => {
                tally.unanswered =
                    pacer.total as usize - tally.latencies.len() - tally.other_statuses
            }
            None => tally.unanswered += self.clients - open.len(),
        }
        tally.latencies.sort_unstable();
        (tally, open)
    }
}

/// The sum over all CPUs, to 10 ms. The kernel only samples their busy time, but times each idle spell.
fn idle_time() -> Result<Duration> {
    let uptime = fs::read_to_string("/proc/uptime")?;
    Ok(Duration::from_secs_f64(uptime.split_whitespace().nth(1).unwrap_or_default().parse()?))
}

fn online_cpus() -> Result<u32> {
    let lines = fs::read_to_string("/proc/stat")?;
    Ok(lines.lines().filter(|line| line.starts_with("cpu")).count() as u32 - 1)
}

/// Lets requests go when they are due. It has a thread, since tokio's timers count milliseconds.
struct Pacer {
    start: Instant,
    gap: Duration,
    total: u32,
    released: Semaphore,
}

impl Pacer {
    fn start(start: Instant, rate: u32, length: Duration) -> Arc<Self> {
        let gap = Duration::from_secs(1) / rate;
        let total = length.div_duration_f64(gap) as u32;
        let pacer = Arc::new(Self { start, gap, total, released: Semaphore::new(0) });
        let own = pacer.clone();
        thread::spawn(move || {
            for n in 1..=total {
                thread::sleep((start + gap * n).saturating_duration_since(Instant::now()));
                own.released.add_permits(1);
            }
            // Every client wakes, and finds nothing left.
            own.released.add_permits(Semaphore::MAX_PERMITS / 2);
        });
        pacer
    }

    /// Waits for the next request, and gives the time when it was due.
    async fn next(&self, tally: &RefCell<Tally>) -> Option<Instant> {
        self.released.acquire().await.ok()?.forget();
        let begun = &mut tally.borrow_mut().begun;
        *begun += 1;
        (*begun <= self.total).then(|| self.start + self.gap * *begun)
    }
}
