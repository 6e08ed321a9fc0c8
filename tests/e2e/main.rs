//! The real binary on real kernel networking, in sealed namespaces.

#![allow(clippy::unwrap_used, reason = "test code")]

mod authorization;
mod balancing;
mod check;
mod churn;
mod cli;
mod enrolment;
mod fidelity;
mod http1;
mod http2;
mod lifecycle;
mod limits;
mod masquerade;
mod monitoring;
mod mtls;
mod names;
mod observe;
mod overlap;
mod own_network;
mod pki;
mod right_host;
mod soak;
mod support;
mod tcp;
mod tools;
mod upgrade;
