//! Stops the redirects of every pod at once when the agent dies.
//!
//! The kernel removes a dead agent's tables one pod at a time, and waits for an RCU grace period after each. On a
//! full node that takes seconds, in which the last pods' calls would be sent to listeners that have gone.
//!
//! The kernel also empties an array of programs as soon as its last descriptor is closed, though programs still
//! refer to it. So a lookup that would redirect a call ends by jumping to the one program in such an array.

use std::{
    cell::RefCell,
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

use super::{
    lookup::always,
    syscall::{load_program, program_array},
};

/// The array, whose only descriptor this holds.
#[derive(Debug)]
pub(crate) struct Liveness(RefCell<OwnedFd>);

impl Liveness {
    pub(crate) fn new() -> io::Result<Self> {
        program_array(&load_program(&always())?).map(RefCell::new).map(Self)
    }

    /// Makes sure that the array is emptied before the kernel starts on a socket's tables. It releases a dead
    /// process's descriptors from the highest down.
    pub(crate) fn end_before(&self, socket: RawFd) -> io::Result<()> {
        let mut array = self.0.borrow_mut();
        if array.as_raw_fd() < socket {
            *array = rustix::io::fcntl_dupfd_cloexec(&*array, socket)?;
        }
        Ok(())
    }
}

impl AsRawFd for Liveness {
    fn as_raw_fd(&self) -> RawFd {
        self.0.borrow().as_raw_fd()
    }
}
