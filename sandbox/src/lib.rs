//! Sealed networks of namespaces, for the demo, the tests and the benchmarks.
//!
//! Every host is a new network namespace with no link to the machine's own, so nothing here can
//! reach or change the real network. No root and no other program is needed.
//!
//! This crate is internal to the `rhumb` command, and makes no promise of a stable Rust API.

mod agent;
mod client;
mod cluster;
mod dns;
mod host;
mod link;
mod overlap;
mod seal;
mod server;
mod shop;
mod timeout;

pub use agent::{Agent, sum_of_series};
pub use client::{Answer, HttpClient, Transport};
pub use cluster::{Cluster, KubeProxy, Service, twin};
pub use host::{Host, Process, raise_descriptor_limit};
pub use overlap::{CELLS, Cell, EXCLUDED, Overlap, WEB};
pub use seal::seal;
pub use server::Server;
pub use shop::Shop;
pub use timeout::scaled_timeout;

/// The sandbox's failures are only ever shown, so they need no types of their own.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
