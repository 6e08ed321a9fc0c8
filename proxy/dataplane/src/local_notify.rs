//! Wakes the tasks of one worker at a rare event.
//!
//! Every connection waits for a drain and a hand-over, and so polls those waits twice for each request. tokio's
//! `Notify` takes a lock at each poll. This takes it once for each wait.

use std::{cell::Cell, future::poll_fn, pin::pin, task::Poll};

use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct LocalNotify {
    times_notified: Cell<u32>,
    waiters: Notify,
}

impl LocalNotify {
    pub(crate) fn notify_waiters(&self) {
        self.times_notified.update(|times| times.wrapping_add(1));
        self.waiters.notify_waiters();
    }

    /// Waits until it is next notified. It wakes the task that first polled it.
    pub(crate) async fn notified(&self) {
        let mut notified = pin!(self.waiters.notified());
        let mut waiting_since = None;
        poll_fn(move |cx| {
            let times = self.times_notified.get();
            match waiting_since.replace(times) {
                Some(before) if before == times => Poll::Pending,
                _ => notified.as_mut().poll(cx),
            }
        })
        .await;
    }
}
