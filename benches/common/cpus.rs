//! What runs on which CPU.

use std::{
    ffi::OsStr,
    process::{Command, Stdio},
};

use rhumb_sandbox::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The CPUs that this process may use. Proxies take the first, and the load the last.
pub struct Cpus(Vec<usize>);

impl Cpus {
    pub fn allowed() -> Result<Self> {
        let set = sched_getaffinity(None)?;
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect();
        if cpus.len() < 2 { Err("the benchmark needs two CPUs".into()) } else { Ok(Self(cpus)) }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn proxy(&self, workers: usize, program: impl AsRef<OsStr>) -> Command {
        pinned(&self.0[..workers], program)
    }

    /// A backend shares the load's CPU unless there are four.
    pub fn backend(&self, program: &str) -> Command {
        pinned(&[self.0[self.count() - if self.count() < 4 { 1 } else { 2 }]], program)
    }

    pub fn load(&self, program: &str) -> Command {
        pinned(&[self.last()], program)
    }

    /// Moves the calling thread, and those that it starts, to the load's CPU.
    pub fn become_load(&self) -> Result<()> {
        let mut set = CpuSet::new();
        set.set(self.last());
        Ok(sched_setaffinity(None, &set)?)
    }

    fn last(&self) -> usize {
        self.0[self.count() - 1]
    }
}

fn pinned(cpus: &[usize], program: impl AsRef<OsStr>) -> Command {
    let list: Vec<_> = cpus.iter().map(usize::to_string).collect();
    let mut command = Command::new("taskset");
    command.args(["-c", &list.join(",")]).arg(program).stdin(Stdio::null());
    command
}
