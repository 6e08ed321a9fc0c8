//! One enrolled or observed pod.
//!
//! [`lifecycle`] is the pod's state machine, and decides what should be true of it now. [`managed`] makes
//! that true, with [`inbound`] for what reaches the pod, [`flow_log`] for taps and observe mode,
//! [`renewal`] for its certificate and [`delivery`] for the table that mTLS deliveries need.

pub(crate) mod context;
pub(crate) mod delivery;
pub(crate) mod error;
pub(crate) mod flow_log;
pub(crate) mod inbound;
pub(crate) mod lifecycle;
pub(crate) mod managed;
pub(crate) mod renewal;
pub(crate) mod route_watch;
pub(crate) mod shared_sets;
pub(crate) mod translated;
