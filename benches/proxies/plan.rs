//! Who runs, how often and in what order.

use std::{path::PathBuf, time::Duration};

use crate::cpus::Cpus;

pub struct Plan {
    pub builds: Vec<Build>,
    pub rounds: u32,
    /// Of one run.
    pub length: Duration,
    pub cpus: Cpus,
}

/// A `rhumb` binary.
pub struct Build {
    pub name: &'static str,
    pub path: PathBuf,
}

impl Plan {
    /// For the cases that start afresh each round, which take longer and vary less.
    pub fn slow_rounds(&self) -> u32 {
        self.rounds.div_ceil(5)
    }
}
