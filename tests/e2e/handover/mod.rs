//! Open connections move from an agent to its successor.

mod connections;
mod faults;
mod release;
mod reporting;
pub mod transfer;
