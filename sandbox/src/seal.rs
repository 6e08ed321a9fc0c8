//! Leaves the machine's network for good, and gains the right to build others.
//!
//! A process calls this before it builds any network, so that nothing it builds can reach a real one.

use std::{fs, io};

use rustix::{
    process::{getegid, geteuid},
    thread::{UnshareFlags, unshare_unsafe},
};

use crate::Result;

/// Moves the calling thread, and those that it starts, into an empty network namespace.
///
/// Without root that takes a user namespace, for which the process must have no other thread.
pub fn seal() -> Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // Root needs no user namespace.
    let sealed = unshare(UnshareFlags::NEWNET).or_else(|_| {
        unshare(UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
        unshare(UnshareFlags::NEWNET)
    });
    sealed.map_err(|error| {
        format!(
            "cannot make a user namespace: {error}\n\
             The sandbox builds its network inside one, so that it needs no root. This machine forbids that.\n\
             Run it with sudo, or allow user namespaces:\n  \
             Ubuntu 23.10 and later  sysctl kernel.apparmor_restrict_unprivileged_userns=0\n  \
             older Debian            sysctl kernel.unprivileged_userns_clone=1\n  \
             others                  sysctl user.max_user_namespaces=10000\n  \
             in a container          docker run --privileged"
        )
        .into()
    })
}

pub(crate) fn unshare(flags: UnshareFlags) -> io::Result<()> {
    assert!((UnshareFlags::NEWUSER | UnshareFlags::NEWNET).contains(flags));
    #[allow(unsafe_code, reason = "there is no safe wrapper")]
    // SAFETY: only unsharing the descriptor table is unsound, and the assertion rules that out.
    Ok(unsafe { unshare_unsafe(flags) }?)
}
