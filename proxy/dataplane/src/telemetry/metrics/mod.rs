//! Prometheus collectors for the counters that connections add to.
//!
//! A request only adds to atomic counters. Labels are made here, when the agent is scraped.

pub(crate) mod pods;
pub(crate) mod services;
