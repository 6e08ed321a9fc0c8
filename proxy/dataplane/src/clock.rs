//! The monotonic clock, as plain seconds.
//!
//! Logic takes a [`Time`] as a parameter, so that tests can supply their own.

use std::{cell::Cell, sync::LazyLock, time::Instant};

/// Seconds since some fixed moment.
pub type Time = f64;

/// A length of time.
pub(crate) type Seconds = f64;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

thread_local! {
    static POLL_START: Cell<Option<(Instant, Time)>> = const { Cell::new(None) };
}

/// Within a pod's task, this is when the task's present poll began. One request asks about ten times.
pub(crate) fn now() -> Time {
    POLL_START.get().map_or_else(|| START.elapsed().as_secs_f64(), |(_, time)| time)
}

/// The same moment as [`now`], for a timer.
pub(crate) fn instant() -> tokio::time::Instant {
    POLL_START.get().map_or_else(tokio::time::Instant::now, |(start, _)| start.into())
}

/// Runs one poll of a task, during which [`now`] stays at `start`.
pub(crate) fn during_poll<T>(start: Instant, poll: impl FnOnce() -> T) -> T {
    struct Leave(Option<(Instant, Time)>);
    impl Drop for Leave {
        fn drop(&mut self) {
            POLL_START.set(self.0);
        }
    }
    let time = start.duration_since(*START).as_secs_f64();
    let _leave = Leave(POLL_START.replace(Some((start, time))));
    poll()
}
