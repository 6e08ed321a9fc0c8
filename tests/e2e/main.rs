//! The real binary on real kernel networking, in sealed namespaces.

#![allow(clippy::unwrap_used, reason = "test code")]

mod authorization;
mod balancing;
mod check;
mod churn;
mod cli;
mod egress;
mod enrolment;
mod fidelity;
mod handover;
mod http1;
mod http2;
mod kernel_path;
mod lifecycle;
mod limits;
mod masquerade;
mod mesh;
mod mistakes;
mod monitoring;
mod mtls;
mod names;
mod neighbours;
mod no_agent;
mod observe;
mod operator;
mod overlap;
mod own_network;
mod pki;
mod platform;
mod renewal;
mod right_host;
mod routes;
mod shared_sets;
mod soak;
mod supervise;
mod support;
mod tcp;
mod tools;
mod traffic;
mod uninstall;
mod upgrade;
