//! How long the sandbox and the tests wait, on a machine that may be an emulated one.

use std::{env, time::Duration};

/// A time limit, multiplied by `RHUMB_SLOWDOWN` if that is set.
pub fn scaled_timeout(limit: Duration) -> Duration {
    limit * env::var("RHUMB_SLOWDOWN").ok().and_then(|factor| factor.parse().ok()).unwrap_or(1)
}
