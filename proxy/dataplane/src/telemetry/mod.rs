//! What the workers tell the operator.
//!
//! [`metrics`] is what Prometheus scrapes of Services and pods. [`tap`] is what `rhumb tap` and observe mode show.
//! [`requests`] passes single requests to the taps and to [`trace`], which alone here changes any traffic.
//! [`paths`] groups the requests that no route has taken.

pub(crate) mod metrics;
pub(crate) mod paths;
pub(crate) mod requests;
pub(crate) mod tap;
pub(crate) mod trace;
