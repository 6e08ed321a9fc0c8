//! One BPF map for the node, which the rules of all its pods consult.
//!
//! An nftables set belongs to one network namespace, so each pod would need its own copy of every Service port
//! in the cluster. A BPF map belongs to none. In place of a set lookup, a pod's rule runs a small program
//! through the kernel's `xt_bpf` match, and the program looks the packet's destination up in the map.
//!
//! The programs are put together at run time, so building rhumb needs no BPF compiler.

mod instruction;
pub(crate) mod liveness;
pub(crate) mod lookup;
pub(crate) mod syscall;
