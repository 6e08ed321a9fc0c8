//! HTTPRoutes and GRPCRoutes, between real clients and servers.

mod attachment;
mod commands;
mod connections;
mod convert;
mod echo;
mod filters;
mod matching;
mod mirrors;
mod resilience;
pub mod rig;
mod wire;
