//! How state gets from the control loop to the workers.
//!
//! The control loop builds a new value and swaps it in. A worker reads whichever value is current, and
//! never waits for the control loop, however long that takes over the next one.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arc_swap::{ArcSwap, Guard};
use tokio::sync::watch;

/// The writing end of a shared value.
#[derive(Default)]
pub struct Publisher<T> {
    value: Arc<ArcSwap<T>>,
    changed: watch::Sender<()>,
}

/// A reading end of a shared value.
pub struct Subscriber<T> {
    value: Arc<ArcSwap<T>>,
    changed: watch::Receiver<()>,
}

impl<T> Publisher<T> {
    /// Replaces the value, and wakes the subscribers that wait for a change.
    pub fn publish(&self, value: T) {
        self.value.store(Arc::new(value));
        self.changed.send_replace(());
    }

    /// The current value.
    pub fn load(&self) -> Guard<Arc<T>> {
        self.value.load()
    }

    /// A new reading end.
    pub fn subscribe(&self) -> Subscriber<T> {
        Subscriber { value: self.value.clone(), changed: self.changed.subscribe() }
    }
}

impl<T> Subscriber<T> {
    /// The current value.
    pub fn load(&self) -> Guard<Arc<T>> {
        self.value.load()
    }

    /// Whether there is a value that this has not been told of yet.
    pub(crate) fn take_change(&mut self) -> bool {
        let has_changed = self.changed.has_changed().unwrap_or(true);
        if has_changed {
            self.changed.mark_unchanged();
        }
        has_changed
    }

    /// Waits for a value that this has not been woken for yet. Fails once the publisher is dropped.
    pub(crate) async fn changed(&mut self) -> Result<(), watch::error::RecvError> {
        self.changed.changed().await
    }
}

impl<T> Clone for Subscriber<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), changed: self.changed.clone() }
    }
}

/// Locks plain data, which a panic elsewhere cannot have left half made.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
