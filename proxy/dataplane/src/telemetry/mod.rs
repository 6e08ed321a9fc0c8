//! What the workers tell the operator. None of it changes any traffic.
//!
//! [`metrics`] is what Prometheus scrapes. [`tap`] is what `rhumb tap` and observe mode show.

pub(crate) mod metrics;
pub(crate) mod tap;
