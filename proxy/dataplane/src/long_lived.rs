//! Counts a pod's connections that cannot be asked to end, by where they were dialled to.
//!
//! An uninstall has no successor to give them to, so it names them before it resets them.

use std::{collections::BTreeMap, net::SocketAddr, sync::Mutex};

use crate::sync::lock;

/// Why a connection may outlast a drain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LongLivedKind {
    /// It is relayed as TCP.
    Relay,
    /// It is HTTP/2, and any of its streams may be a long one.
    Http2,
}

/// One pod's counts.
#[derive(Default)]
pub struct LongLived(Mutex<BTreeMap<(SocketAddr, LongLivedKind), usize>>);

/// Counts one connection until it is dropped.
pub(crate) struct Counted<'a>(&'a LongLived, &'a SocketAddr, LongLivedKind);

impl LongLived {
    /// The counts as they are now.
    pub fn counts(&self) -> BTreeMap<(SocketAddr, LongLivedKind), usize> {
        lock(&self.0).clone()
    }

    pub(crate) fn count<'a>(&'a self, dialled: &'a SocketAddr, kind: LongLivedKind) -> Counted<'a> {
        *lock(&self.0).entry((*dialled, kind)).or_default() += 1;
        Counted(self, dialled, kind)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        let (mut counts, key) = (lock(&self.0.0), (*self.1, self.2));
        match counts.get_mut(&key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.remove(&key)),
        }
    }
}
