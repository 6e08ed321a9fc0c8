//! Stops the redirects and the DNS capture of every pod at once when the agent dies.
//!
//! The kernel removes a dead agent's tables one pod at a time, and waits for an RCU grace period after each. On a
//! full node that takes seconds, in which the last pods' calls would be sent to listeners that have gone.
//!
//! The kernel also empties an array of programs as soon as its last descriptor is closed, though programs still
//! refer to it. So each rule that hands a packet to the agent first runs a program that matches only by jumping into
//! such an array.

use std::{
    cell::RefCell,
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

use super::{
    instruction::{Code, Operation::Move, Register::R0},
    syscall::{load_program, program_array},
};
use crate::nft::ruleset::Program;

#[derive(Debug)]
pub(crate) struct Liveness {
    /// It matches every packet while the array has a descriptor, and none after that.
    pub(crate) program: Program,
    /// The array's only descriptor.
    array: RefCell<OwnedFd>,
}

impl Liveness {
    pub(crate) fn new() -> io::Result<Self> {
        let array = program_array(&load_program(&Code::default().constant(Move, R0, 1).exit().0)?)?;
        let program = load_program(
            &Code::default().jump_to_first_of(array.as_raw_fd()).constant(Move, R0, 0).exit().0,
        )?;
        Ok(Self { program: Program(program.into()), array: array.into() })
    }

    /// Makes sure that the array is emptied before the kernel starts on a socket's tables. It releases a dead
    /// process's descriptors from the highest down.
    pub(crate) fn end_before(&self, socket: RawFd) -> io::Result<()> {
        let mut array = self.array.borrow_mut();
        if array.as_raw_fd() < socket {
            *array = rustix::io::fcntl_dupfd_cloexec(&*array, socket)?;
        }
        Ok(())
    }
}
