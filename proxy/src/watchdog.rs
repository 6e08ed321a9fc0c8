//! Notices a thread that has stopped running.
//!
//! The control loop and each worker give a [`Heartbeat`] every second. The watchdog counts the checks that
//! each has missed, and not the time, so a whole machine that was paused is not taken for stuck.

use std::{
    io::{Write, stdout},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicI32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::sleep;

const BEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How often the watchdog checks, and how often the supervisor expects to hear from it.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// While a thread has missed more checks than this, the supervisor hears nothing.
const LATE_CHECKS: i32 = 4;
/// A thread that has missed this many is stuck.
const STUCK_CHECKS: i32 = 10;
/// How many more a task may miss that grows with the cluster.
const LONG_TASK_CHECKS: i32 = 120;

/// The threads that are watched.
#[derive(Default)]
pub(crate) struct Watchdog(Mutex<Vec<(String, Heartbeat)>>);

/// How many checks one thread has missed.
#[derive(Clone, Default)]
pub(crate) struct Heartbeat(Arc<AtomicI32>);

impl Heartbeat {
    pub(crate) fn beat(&self) {
        self.0.store(0, Relaxed);
    }

    /// Allows a minute until the next beat.
    pub(crate) fn expect_long_task(&self) {
        self.0.store(-LONG_TASK_CHECKS, Relaxed);
    }

    /// Beats for as long as the calling thread runs its tasks.
    pub(crate) async fn keep_beating(self) {
        loop {
            self.beat();
            sleep(BEAT_INTERVAL).await;
        }
    }
}

impl Watchdog {
    pub(crate) fn watch(&self, thread: String) -> Heartbeat {
        let heartbeat = Heartbeat::default();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push((thread, heartbeat.clone()));
        heartbeat
    }

    /// A thread that is stuck, if any is.
    pub(crate) fn stuck(&self) -> Option<String> {
        let threads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (thread, _) =
            threads.iter().find(|(_, missed)| missed.0.load(Relaxed) >= STUCK_CHECKS)?;
        Some(thread.clone())
    }

    /// Checks for ever. A supervisor reads the agent's standard output, and gets a line for each good check.
    pub(crate) async fn run(self: Arc<Self>, is_supervised: bool) {
        loop {
            if self.check() && is_supervised {
                // If the supervisor has gone, the kernel is about to end this process.
                let _ = writeln!(stdout());
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Whether every thread has beaten lately.
    fn check(&self) -> bool {
        let mut is_well = true;
        for (thread, heartbeat) in self.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            let missed = heartbeat.0.fetch_add(1, Relaxed) + 1;
            if missed == STUCK_CHECKS {
                tracing::error!("{thread} is stuck");
            }
            is_well &= missed <= LATE_CHECKS;
        }
        is_well
    }
}
