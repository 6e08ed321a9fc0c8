//! Load balancing: which endpoint of a Service gets the next call.
//!
//! The [`table`] has a [`service::ServiceBalancer`] for each ClusterIP and port, and each of those has
//! its [`endpoint`]s. A call is [`in_flight`] on one endpoint, and ends in an [`outcome`], from which
//! both the endpoint's [`ewma`] estimate and the Service's [`stats`] learn. The estimate learns only how
//! the call differed from the [`baseline`] of like calls to the other endpoints.
//!
//! All of a node's pods and workers share this state, so they all learn from each other's calls. Only the
//! [`picker`] is each pod's own.

pub(crate) mod activity;
pub(crate) mod baseline;
pub(crate) mod direct;
pub(crate) mod endpoint;
pub(crate) mod ewma;
pub(crate) mod first_reply;
pub(crate) mod in_flight;
pub(crate) mod keep_alive;
pub(crate) mod outcome;
pub(crate) mod picker;
pub(crate) mod service;
pub(crate) mod stats;
pub(crate) mod table;
