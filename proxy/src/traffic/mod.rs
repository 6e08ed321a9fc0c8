//! Gathers who calls whom on this node, for the metrics and for `rhumb stat`, `edges` and `dashboard`.
//!
//! [`collector`] asks each [`pod`] for what the workers and the kernel have counted, names it, and keeps it in a
//! `rhumb_traffic::Store`. [`departed`] helps it to name pods that have just gone, and [`metrics`] writes the series.

pub(crate) mod collector;
mod departed;
pub(crate) mod metrics;
pub(crate) mod pod;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
