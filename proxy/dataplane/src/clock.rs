//! The monotonic clock, as plain seconds.
//!
//! Logic takes a [`Time`] as a parameter, so that tests can supply their own.

use std::{sync::LazyLock, time::Instant};

/// Seconds since some fixed moment.
pub type Time = f64;

/// A length of time.
pub(crate) type Seconds = f64;

pub(crate) fn now() -> Time {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64()
}
