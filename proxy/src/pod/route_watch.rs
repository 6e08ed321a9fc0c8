//! Tells the control loop when a pod has changed its links or routes, since its tables hold copies of those.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rhumb_capture::RouteEvents;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::Notify,
    task::JoinHandle,
    time::sleep,
};

/// The least time between two reports, so that a pod whose routes never settle cannot keep the loop busy.
const MIN_INTERVAL: Duration = Duration::from_millis(200);

/// A task beside the control loop, which stops when this is dropped.
pub(crate) struct RouteWatch {
    task: JoinHandle<()>,
    has_changed: Arc<AtomicBool>,
}

impl RouteWatch {
    /// Watches the calling thread's namespace, and notifies `control_loop` of each change.
    pub(crate) fn start(control_loop: Arc<Notify>) -> io::Result<Self> {
        let events = RouteEvents::open()?;
        #[allow(unsafe_code, reason = "tokio has no safe way to register an owned descriptor")]
        // SAFETY: it owns one open descriptor for its whole life, and is never taken mutably.
        let events = unsafe { AsyncFd::register_with_interest(events, Interest::READABLE) }?;
        let has_changed = Arc::<AtomicBool>::default();
        let flag = has_changed.clone();
        let task = tokio::spawn(async move {
            while let Ok(mut ready) = events.readable().await {
                ready.clear_ready();
                events.get_ref().clear();
                flag.store(true, Relaxed);
                control_loop.notify_one();
                sleep(MIN_INTERVAL).await;
            }
        });
        Ok(Self { task, has_changed })
    }

    /// Whether there has been a change since the last call.
    pub(crate) fn take_change(&self) -> bool {
        self.has_changed.swap(false, Relaxed)
    }

    /// Undoes [`Self::take_change`], for a change that could not be read.
    pub(crate) fn keep_change(&self) {
        self.has_changed.store(true, Relaxed);
    }
}

impl Drop for RouteWatch {
    fn drop(&mut self) {
        self.task.abort();
    }
}
