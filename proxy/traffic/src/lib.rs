//! Who calls whom. Nothing here has a socket or a clock.
//!
//! In an agent, the data plane and the kernel count calls as [`Sample`]s, by address. A [`Namer`] turns the addresses
//! into workloads and hosts, and the [`Store`] keeps the result three ways: for Prometheus, for the last few
//! minutes, and as edges for a week.
//!
//! The `rhumb` command gets those from every agent as [`pages`], and adds them up: [`stat`] into rates and
//! latencies, [`graph`] into edges, and [`policy`] into AuthorizationPolicies.
//!
//! This crate is internal to the `rhumb` command, and makes no promise of a stable Rust API.

mod call;
mod counts;
pub mod graph;
mod latency;
mod naming;
pub mod pages;
mod party;
pub mod policy;
mod request;
mod resource;
mod sample;
mod sides;
pub mod stat;
mod store;

pub use call::{Call, CallError, Link, Response, Side, Transport};
pub use counts::Counts;
pub use latency::Histogram;
pub use naming::{HostNames, Named, Namer, WatchedPod};
pub use party::Party;
pub use request::{RequestEvent, RequestFilter, RequestLine, StatusFilter, path_template};
pub use resource::{CallFilter, Resource};
pub use sample::{Peer, RouteName, Sample};
pub use store::{Series, Store};
