//! `rhumb agent --supervise`: a parent process that keeps an agent running.
//!
//! The kubelet waits longer after each crash of a container, up to five minutes. The supervisor does not, and
//! it also replaces an agent whose [watchdog](crate::watchdog) has gone silent. It holds two files in memory,
//! in which each agent leaves its snapshot for the next.

use std::{
    env,
    fs::File,
    io,
    os::{fd::AsRawFd, unix::process::ExitStatusExt},
    process::{ExitCode, ExitStatus, Stdio},
    time::Duration,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Pid, Signal, kill_process, set_parent_process_death_signal},
};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    signal::unix::{self, SignalKind},
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::watchdog::CHECK_INTERVAL;

/// Tells a child that it is one, and the paths of the two files.
const VARIABLE: &str = "RHUMB_SUPERVISED";
/// Tells a child that the last one had been asked to stop.
const STOPPING_VARIABLE: &str = "RHUMB_STOPPING";
/// An agent that is silent for this many of the watchdog's checks is killed.
const MAX_SILENT_CHECKS: u32 = 10;
/// The same, before it has first been heard from.
const MAX_STARTING_CHECKS: u32 = 60;
/// How long a killed agent has to go. One that is stuck in the kernel may never.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);
/// An agent that fails by itself sooner than this is not started again until this has passed.
const MIN_LIFETIME: Duration = Duration::from_secs(1);
/// The exit code for bad flags or input, which a restart would not mend.
const BAD_INPUT: i32 = 2;

/// What an agent has from its supervisor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Supervised {
    /// Whether the last agent died after it had been asked to stop. It may have had a node to clean up.
    pub is_stopping: bool,
    /// They outlast the agent.
    pub snapshot_files: [File; 2],
}

/// How one agent's life ended.
struct Ending {
    status: ExitStatus,
    was_heard: bool,
    was_asked_to_stop: bool,
}

impl Supervised {
    /// None unless this process is a supervisor's child. If it is, it now ends when that does.
    pub fn find() -> io::Result<Option<Self>> {
        let Ok(paths) = env::var(VARIABLE) else { return Ok(None) };
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let (first, second) = paths.split_once(':').ok_or(io::ErrorKind::InvalidInput)?;
        let open = |path| File::options().read(true).write(true).open(path);
        let is_stopping = env::var_os(STOPPING_VARIABLE).is_some();
        Ok(Some(Self { is_stopping, snapshot_files: [open(first)?, open(second)?] }))
    }
}

/// Runs this program again with the same arguments, until that is asked to stop or cannot start.
pub async fn supervise() -> io::Result<ExitCode> {
    let create = || memfd_create("rhumb-snapshot", MemfdFlags::empty()).map(File::from);
    let files = [create()?, create()?];
    let paths = files.each_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(VARIABLE, paths.join(":")).stdout(Stdio::piped());
    // In a group of its own, or it would get a terminal's Ctrl-C twice, and take that as a call to hurry.
    command.process_group(0);
    let mut signals =
        [unix::signal(SignalKind::terminate())?, unix::signal(SignalKind::interrupt())?];
    let mut is_last = false;
    loop {
        let started = Instant::now();
        let Ending { status, was_heard, was_asked_to_stop } =
            watch(command.spawn()?, &mut signals).await?;
        match status.code() {
            Some(code) if matches!(code, 0 | BAD_INPUT) || !was_heard || is_last => {
                return Ok(ExitCode::from(code as u8));
            }
            None if is_last => return Ok(ExitCode::FAILURE),
            _ => tracing::error!("the agent has ended ({status}); starting another"),
        }
        if was_asked_to_stop {
            is_last = true;
            command.env(STOPPING_VARIABLE, "1");
            continue;
        }
        let was_killed = status.signal() == Some(Signal::KILL.as_raw());
        if !was_killed && started.elapsed() < MIN_LIFETIME {
            // The snapshot may be what it failed on.
            files.iter().try_for_each(|file| file.set_len(0))?;
            sleep_until(started + MIN_LIFETIME).await;
        }
    }
}

/// Passes signals on to an agent until it ends, and kills it if it falls silent.
async fn watch(mut agent: Child, signals: &mut [unix::Signal; 2]) -> io::Result<Ending> {
    let mut heartbeats = agent.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let pid = agent.id().and_then(|id| Pid::from_raw(id as i32)).ok_or(io::ErrorKind::NotFound)?;
    let [terminate, interrupt] = signals;
    let (mut was_heard, mut was_asked_to_stop) = (false, false);
    let (mut checks_left, mut lines) = (MAX_STARTING_CHECKS, [0; 64]);
    let status = loop {
        let stop = async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        };
        tokio::select! {
            biased;
            Ok(1..) = heartbeats.read(&mut lines) => {
                was_heard = true;
                checks_left = MAX_SILENT_CHECKS;
            }
            status = agent.wait() => break status?,
            () = stop => {
                was_asked_to_stop = true;
                kill_process(pid, Signal::TERM)?;
            }
            () = sleep(CHECK_INTERVAL) => checks_left -= 1,
        }
        if checks_left == 0 {
            tracing::error!("the agent is stuck; killing it");
            agent.start_kill()?;
            let killed = ExitStatus::from_raw(Signal::KILL.as_raw());
            break timeout(KILL_TIMEOUT, agent.wait()).await.unwrap_or(Ok(killed))?;
        }
    };
    Ok(Ending { status, was_heard, was_asked_to_stop })
}
