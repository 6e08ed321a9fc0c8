//! The chained CNI plugin, which holds a new pod until its rules are in.
//!
//! The plugin is the `rhumb` binary itself. It and the files that it needs lie together in the CNI binary
//! folder, so that it needs no configuration, and uninstalling leaves no folder behind.
//!
//! The agent installs it with [`Installation`]. The container runtime calls [`run_plugin`], which sends
//! the agent a [`CniAddRequest`] and waits for the [`CniAddReply`].

pub(crate) mod install;
pub(crate) mod plugin;
pub(crate) mod protocol;
pub(crate) mod records;

pub use install::Installation;
pub use plugin::run_plugin;
pub use protocol::{CniAddReply, CniAddRequest, HoldList};

#[allow(deprecated, reason = "the released names")]
pub use crate::compat::cni::*;
