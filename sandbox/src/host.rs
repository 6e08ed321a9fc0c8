//! A host: a network namespace, and ways to do things in it.
//!
//! Nodes, pods and on-prem machines are all hosts. [`crate::Cluster`] joins them up.

use std::{
    fs, io,
    net::IpAddr,
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::CommandExt,
    },
    path::PathBuf,
    process::{Child, Command, ExitStatus, Output},
    thread,
    time::Duration,
};

use rhumb_capture::Netns;
use rustix::{
    process::{
        Pid, Resource, Rlimit, Signal, getrlimit, kill_process, set_parent_process_death_signal,
        setrlimit,
    },
    thread::UnshareFlags,
};

use crate::{Result, seal::unshare};

/// A network namespace with its loopback interface up.
#[derive(Debug)]
pub struct Host {
    /// Its name, which for a pod is `namespace/name`.
    pub name: String,
    /// Its IPv4 address, then its IPv6 one.
    pub addresses: [IpAddr; 2],
    pub(crate) netns: Netns,
}

/// A program that is killed when this is dropped, or when the thread that started it ends.
#[derive(Debug)]
pub struct Process(pub Child);

impl Host {
    pub(crate) fn new(name: &str, addresses: [IpAddr; 2]) -> Result<Self> {
        let make = || -> Result<Netns> {
            unshare(UnshareFlags::NEWNET)?;
            Ok(Netns::current()?)
        };
        let netns = thread::spawn(make).join().map_err(|_| "cannot make a namespace")??;
        let host = Self { name: name.into(), addresses, netns };
        // Duplicate address detection and ICMP rate limits would only add seconds and chance.
        for setting in
            ["ipv6/conf/default/accept_dad", "ipv4/icmp_ratelimit", "ipv6/icmp/ratelimit"]
        {
            host.sysctl(setting, "0")?;
        }
        // The kernel has a second limit, for all peers together, which can drop one of two errors that
        // are sent at the same moment. It applies only to the ICMP types in these masks.
        host.sysctl("ipv4/icmp_ratemask", "0")?;
        host.sysctl("ipv6/icmp/ratemask", "\n")?;
        host.raise("lo")?;
        Ok(host)
    }

    /// Runs `work` in the host. The sockets and threads that it makes stay there.
    ///
    /// # Panics
    ///
    /// Outside the sandbox, where the thread has no right to enter.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let visited = Netns::current().and_then(|host_netns| self.netns.run_in(&host_netns, work));
        visited.expect("the sandbox's maker can enter its hosts")
    }

    /// Sets a value under `/proc/sys/net`.
    pub fn sysctl(&self, name: &str, value: &str) -> Result<()> {
        let written = self.run(|| fs::write(format!("/proc/sys/net/{name}"), value));
        Ok(written.map_err(|error| format!("cannot set net/{name} in {}: {error}", self.name))?)
    }

    /// Leaves the host this many ephemeral ports, from 20000. That is below the usual range, so no
    /// listener that the kernel has given a port holds one of them.
    pub fn ephemeral_ports(&self, count: u16) -> Result<()> {
        self.sysctl("ipv4/ip_local_port_range", &format!("20000 {}", 19_999 + u32::from(count)))
    }

    /// Keeps each of the host's TCP sockets to 128 KiB each way, so that thousands of stalled ones fit in memory.
    pub fn limit_tcp_buffers(&self) -> Result<()> {
        ["ipv4/tcp_rmem", "ipv4/tcp_wmem"]
            .into_iter()
            .try_for_each(|name| self.sysctl(name, "4096 65536 131072"))
    }

    /// A path by which other processes can open the namespace.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.netns.as_fd().as_raw_fd()).into()
    }

    /// Starts a program in the host.
    pub fn spawn(&self, command: &mut Command) -> Result<Process> {
        #[allow(unsafe_code, reason = "there is no safe way to tie a child to its parent")]
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        Ok(Process(self.run(|| command.spawn()).map_err(|error| cannot_run(command, &error))?))
    }

    /// Runs a program in the host, to its end.
    pub fn output(&self, command: &mut Command) -> Result<Output> {
        Ok(self.run(|| command.output()).map_err(|error| cannot_run(command, &error))?)
    }
}

/// Lets this process, and those that it starts, open all the descriptors that the machine allows.
/// That must be at least `needed`.
pub fn raise_descriptor_limit(needed: u64) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Some(limit) = maximum.filter(|limit| *limit < needed) {
        return Err(format!(
            "this needs {needed} descriptors for a process, and the hard limit (ulimit -Hn) is {limit}"
        )
        .into());
    }
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

fn cannot_run(command: &Command, error: &io::Error) -> String {
    format!("cannot run {}: {error}", command.get_program().display())
}

impl Process {
    /// The CPU time that its threads have had, in the kernel too.
    pub fn cpu(&self) -> Result<Duration> {
        let mut total = 0;
        for task in fs::read_dir(format!("/proc/{}/task", self.0.id()))? {
            let stat = fs::read_to_string(task?.path().join("schedstat"))?;
            total += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        Ok(Duration::from_nanos(total))
    }

    /// Its resident memory, in bytes.
    pub fn resident(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let value =
            status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(value.ok_or("the process has ended")?.parse::<u64>()? << 10)
    }

    /// What each of its descriptors is open on, such as `socket:[1234]`.
    pub fn descriptors(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.0.id()))?.flatten();
        let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
        Ok(targets.map(|target| target.display().to_string()).collect())
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) -> io::Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), Signal::TERM)?)
    }

    /// Sends SIGKILL, and waits for the end.
    pub fn kill(&mut self) -> io::Result<ExitStatus> {
        self.0.kill().and_then(|()| self.0.wait())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}
