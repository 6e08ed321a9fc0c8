//! The chained CNI plugin, which holds a new pod until its rules are in.
//!
//! The plugin is the `rhumb` binary itself. It and the files that it needs lie together in the
//! CNI binary folder, so that it needs no configuration, and uninstalling leaves no folder behind.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

/// The plugin's type in a network configuration, and so its file's name.
pub(crate) const PLUGIN: &str = "rhumb";
/// Where the agent listens for the plugin.
pub(crate) const SOCKET: &str = "rhumb.sock";
/// The [`HoldList`].
pub(crate) const HOLD_LIST: &str = "rhumb.roster";

/// The folder of [`CniAddRequest`]s.
pub(crate) const RECORDS: &str = "rhumb.pods";

/// A new pod, as the plugin tells the agent: one line of JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CniAddRequest {
    /// Its `namespace/name`.
    pub pod: String,
    /// Its UID. Not every runtime gives it.
    pub uid: Option<String>,
    /// Its network namespace.
    pub netns: PathBuf,
}

/// The agent's answer: one line of JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CniAddReply {
    /// Its rules are in, or it needs none.
    Start,
    /// It should be enrolled, and could not be, for this reason.
    Failed(String),
    /// The agent does not know the pod's labels.
    Unknown,
}

/// Who is to be enrolled, as the agent last knew. The plugin goes by it when no agent can say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HoldList {
    /// The labelled namespaces.
    pub namespaces: BTreeSet<String>,
    /// The node's pods that differ from their namespace.
    pub pods: BTreeMap<String, bool>,
}
