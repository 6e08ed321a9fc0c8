//! The lines of a tap and the findings of observe mode, as the admin pages send them in JSON.
//!
//! A missing field has its default, so that a command and an agent of different releases get on.

#![allow(missing_docs, reason = "where a field has none, its name says it")]

use serde::{Deserialize, Serialize};

/// One line of a tap.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "camelCase")]
#[allow(clippy::large_enum_variant, reason = "each is written out as soon as it is made")]
pub enum Event {
    /// A new outbound flow.
    Flow(Decision),
    /// An answer that got an alias, or that collides.
    Lookup(Lookup),
    /// The tap is in place in this many pods, and has lost this many events since it last said so.
    Pulse { pods: usize, lost: u64 },
    /// What a later release has added.
    #[serde(other)]
    Unknown,
}

/// What became of a flow. For an observed pod, what would have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Decision {
    pub from: String,
    pub observed: bool,
    /// The name that the pod last looked up and got this address for.
    pub name: Option<String>,
    /// The address and port, as the pod dialled them.
    pub target: String,
    pub protocol: String,
    pub class: String,
    pub path: String,
    pub reason: String,
    pub service: Option<String>,
    pub pod: Option<String>,
    pub rule: Option<String>,
    pub shadows: Option<String>,
}

/// What became of an address record. For an observed pod, what would have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lookup {
    pub from: String,
    pub observed: bool,
    pub name: String,
    pub address: String,
    pub alias: Option<String>,
    /// The Service that has the address, where no rule says who is meant.
    pub collides_with: Option<String>,
}

/// One thing that rhumb would have done or said, had a pod been enrolled.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Finding {
    /// `flow`, `alias` or `collision`.
    pub kind: String,
    pub message: String,
    /// The last pod that it was seen in. The pods of a namespace share their findings.
    pub pod: String,
    pub count: u64,
}

/// A value as one line of JSON.
pub fn json_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default() + "\n"
}
