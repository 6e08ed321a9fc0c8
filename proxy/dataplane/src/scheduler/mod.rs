//! Shares each worker's time between its pods.
//!
//! tokio runs ready tasks in order, so a pod with 500 busy connections would get 500 turns to another pod's one.
//! Here every task is wrapped in a [`Scheduled`], which times its polls against its pod's time slice. Once that is
//! used up, the pod's tasks wait in its own [`RunQueue`]. A dispatcher task lets the worker poll its sockets and run
//! the other pods, and then wakes them in order. This is deficit round robin, with time as the cost, so bytes,
//! handshakes, accepts and lookups all count alike. Nothing waits on a timer: a pod that is alone gets the whole worker.
//! Whenever the worker runs out of tasks, every pod has had its turn, and so starts a new slice with no dispatcher.
//!
//! A task cannot be stopped in the middle of a poll. So each loop that a pod can keep busy asks [`is_slice_over`].

mod run_queue;

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    io,
    pin::Pin,
    rc::{Rc, Weak},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use pin_project_lite::pin_project;
use tokio::{
    runtime::{Builder, LocalOptions, LocalRuntime},
    task::{AbortHandle, JoinHandle, JoinSet},
};
use tracing::{Instrument, Span};

use self::run_queue::{Next, RunQueue, Ticket};
use crate::{
    clock,
    quota::{PodQuota, charge::Account},
};

thread_local! {
    /// The share of each pod that has a task on this worker.
    static SHARES: RefCell<Vec<Weak<Share>>> = const { RefCell::new(Vec::new()) };
    /// That of the task that is running.
    static CURRENT: RefCell<Option<Rc<Share>>> = const { RefCell::new(None) };
    /// When its time slice ends.
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
    /// The latest poll's pod and start. It is taken to end when the next begins, which saves a look at the clock.
    static UNCHARGED: Cell<Option<(Rc<Share>, Instant)>> = const { Cell::new(None) };
    /// How often the worker has run out of tasks.
    static ROUND: Cell<u64> = const { Cell::new(0) };
    /// Which pods have used up a time slice since the worker last ran out of tasks.
    static BUSY: Cell<BusyPods> = const { Cell::new(BusyPods::None) };
}

/// The most tasks that run between two polls of the sockets. tokio's 61 would split what one poll has woken.
const EVENT_INTERVAL: u32 = 256;

/// One pod, on one worker.
struct Share {
    account: Rc<Account>,
    queue: RefCell<RunQueue<Waker>>,
}

#[derive(Clone, Copy)]
enum BusyPods {
    None,
    /// The address only names the pod, and is never followed.
    One(*const Share),
    Several,
}

pin_project! {
    /// A task that runs in its pod's time, and whose sockets and buffers count against that pod.
    pub(crate) struct Scheduled<F> {
        // None only while it is being dropped.
        #[pin]
        task: Option<F>,
        // None for a task of no pod's.
        share: Option<Rc<Share>>,
        ticket: Option<Ticket>,
    }

    impl<F> PinnedDrop for Scheduled<F> {
        // A socket that is dropped may leave a task to close it, which is the same pod's.
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            if let Some(share) = this.share {
                share.enter(None, || this.task.set(None));
            }
        }
    }
}

/// A runtime for the calling thread, on which pods' tasks can run.
pub(crate) fn runtime() -> io::Result<LocalRuntime> {
    let end_round = || {
        UNCHARGED.set(None);
        BUSY.set(BusyPods::None);
        ROUND.set(ROUND.get() + 1);
    };
    Builder::new_current_thread()
        .enable_all()
        .event_interval(EVENT_INTERVAL)
        .on_thread_park(end_round)
        .build_local(LocalOptions::default())
}

/// Makes a pod's first task on the calling worker. The tasks that it starts from here on are that pod's too.
pub(crate) fn for_pod<F>(quota: &Arc<PodQuota>, task: F) -> Scheduled<F> {
    let share = SHARES.with_borrow_mut(|shares| {
        shares.retain(|share| share.strong_count() > 0);
        let mut known = shares.iter().filter_map(Weak::upgrade);
        known.find(|share| Arc::ptr_eq(&share.account.0, quota)).unwrap_or_else(|| {
            let account = Rc::new(Account(quota.clone()));
            let share = Rc::new(Share { account, queue: RefCell::default() });
            shares.push(Rc::downgrade(&share));
            share
        })
    });
    Scheduled { task: Some(task), share: Some(share), ticket: None }
}

/// Makes a task of the pod that the calling task runs for.
pub(crate) fn scheduled<F>(task: F) -> Scheduled<F> {
    Scheduled { task: Some(task), share: CURRENT.with_borrow(Option::clone), ticket: None }
}

/// Starts a task of the pod that the calling task runs for.
pub(crate) fn spawn<T: 'static>(task: impl Future<Output = T> + 'static) -> JoinHandle<T> {
    tokio::task::spawn_local(scheduled(task))
}

/// Like [`spawn`], for a connection's task. A disabled span would still add its size to every idle connection.
pub(crate) fn spawn_in_span<T: 'static>(
    tasks: &mut JoinSet<T>,
    span: Span,
    task: impl Future<Output = T> + 'static,
) -> AbortHandle {
    if span.is_disabled() {
        tasks.spawn_local(scheduled(task))
    } else {
        tasks.spawn_local(scheduled(task.instrument(span)))
    }
}

/// Whether the calling task should let the others run.
pub(crate) fn is_slice_over() -> bool {
    DEADLINE.get().is_some_and(|deadline| Instant::now() >= deadline)
}

/// Whether the calling task would wait for another pod's time slice, if it let the other tasks run.
pub(crate) fn is_another_pod_busy() -> bool {
    let own = CURRENT.with_borrow(|share| share.as_ref().map(Rc::as_ptr));
    BUSY.get().has_other_than(own)
}

/// Lets the other tasks run, if the time slice is over.
pub(crate) async fn yield_if_due() {
    if is_slice_over() {
        requeue().await;
    }
}

/// Goes behind the tasks that are ready. Unlike tokio's `yield_now`, it does not wait for the sockets to be polled.
pub(crate) async fn requeue() {
    let mut has_waited = false;
    let wait = |cx: &mut Context<'_>| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    };
    poll_fn(wait).await;
}

impl<F: Future> Future for Scheduled<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let Some(task) = this.task.as_pin_mut() else { return Poll::Pending };
        let Some(share) = this.share else { return task.poll(cx) };
        let last_end = charge_last_poll();
        share.queue.borrow_mut().enter_round(ROUND.get());
        if !share.queue.borrow().may_run(*this.ticket) {
            this.ticket.get_or_insert_with(|| share.enqueue(cx.waker()));
            return Poll::Pending;
        }
        *this.ticket = None;
        let start = last_end.unwrap_or_else(Instant::now);
        let deadline = start + share.queue.borrow().time_left();
        let result = share.enter(Some(deadline), || clock::during_poll(start, || task.poll(cx)));
        UNCHARGED.set(Some((share.clone(), start)));
        result
    }
}

/// Counts the latest poll against its pod, unless that has been done. Returns the time, if it had to look.
fn charge_last_poll() -> Option<Instant> {
    let (share, start) = UNCHARGED.take()?;
    let end = Instant::now();
    share.queue.borrow_mut().charge(end - start);
    Some(end)
}

impl BusyPods {
    fn with(self, pod: *const Share) -> Self {
        if self.has_other_than(Some(pod)) { Self::Several } else { Self::One(pod) }
    }

    fn has_other_than(self, pod: Option<*const Share>) -> bool {
        match self {
            Self::None => false,
            Self::One(busy) => Some(busy) != pod,
            Self::Several => true,
        }
    }
}

impl Share {
    fn enter<T>(self: &Rc<Self>, deadline: Option<Instant>, work: impl FnOnce() -> T) -> T {
        struct Leave(Option<Rc<Share>>, Option<Instant>);
        impl Drop for Leave {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
                DEADLINE.set(self.1);
            }
        }
        let _leave = Leave(CURRENT.replace(Some(self.clone())), DEADLINE.replace(deadline));
        self.account.enter(work)
    }

    fn enqueue(self: &Rc<Self>, task: &Waker) -> Ticket {
        BUSY.set(BUSY.get().with(Rc::as_ptr(self)));
        let (ticket, needs_dispatcher) = self.queue.borrow_mut().push(task.clone());
        if needs_dispatcher {
            tokio::task::spawn_local(self.clone().dispatch());
        }
        ticket
    }

    async fn dispatch(self: Rc<Self>) {
        loop {
            charge_last_poll();
            let next = self.queue.borrow_mut().next();
            match next {
                Next::Run(task) => {
                    task.wake();
                    requeue().await;
                }
                Next::Yield => {
                    tokio::task::yield_now().await;
                    self.queue.borrow_mut().start_slice();
                }
                Next::Stop => break,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quota::NodeQuota;

    #[test]
    fn a_quiet_pods_task_waits_for_a_few_of_a_busy_pods_polls_and_not_for_all() {
        let node = NodeQuota::new(1000, 1000);
        let [busy, quiet] =
            ["a/busy", "a/quiet"].map(|pod| PodQuota::new(pod.into(), node.clone()));
        let polls = Rc::new(Cell::new(0));
        let most_waited = runtime().unwrap().block_on(async {
            let mut tasks = JoinSet::new();
            for _ in 0..200 {
                let polls = polls.clone();
                tasks.spawn_local(for_pod(&busy, async move {
                    loop {
                        while !is_slice_over() {}
                        polls.update(|count| count + 1);
                        yield_if_due().await;
                    }
                }));
            }
            let polls = polls.clone();
            let call = for_pod(&quiet, async move {
                let mut most = 0;
                while polls.get() < 400 {
                    let before = polls.get();
                    tokio::task::yield_now().await;
                    most = most.max(polls.get() - before);
                }
                most
            });
            tokio::task::spawn_local(call).await.unwrap()
        });
        // If the machine stalls in one of its own polls, it sits out four rounds.
        assert!(most_waited <= 8, "{most_waited}");
    }

    #[test]
    fn a_busy_pod_sees_another_that_is_busy_and_never_itself() {
        let node = NodeQuota::new(1000, 1000);
        for (pods, expected) in [(1, false), (2, true)] {
            let seen = runtime().unwrap().block_on(async {
                BUSY.set(BusyPods::None);
                let mut tasks = JoinSet::new();
                for pod in 0..pods {
                    let quota = PodQuota::new(format!("a/{pod}").as_str().into(), node.clone());
                    tasks.spawn_local(for_pod(&quota, async {
                        for _ in 0..5 {
                            while !is_slice_over() {}
                            yield_if_due().await;
                        }
                        is_another_pod_busy()
                    }));
                }
                tasks.join_all().await
            });
            assert_eq!(seen, vec![expected; pods]);
        }
    }
}
