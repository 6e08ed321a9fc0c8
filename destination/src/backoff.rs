//! The pause between attempts to reach the API server or the destination service.
//!
//! The pause grows with each failure, and is partly random, so that a cluster's agents do not all
//! return at once.

use std::time::Duration;

/// Pauses between attempts: longer each time, up to 5 s, and spread so that nodes do not keep step.
#[derive(Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    pub(crate) async fn pause(&mut self) {
        let longest = (100u64 << self.0.min(6)).min(5000);
        self.0 += 1;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(longest / 2..=longest))).await;
    }
}
