//! The names that release 0.1.0 had for items that have since been renamed or replaced.
//!
//! Nothing in rhumb uses them. An enum is re-exported, rather than given a deprecated type alias, so
//! that `use Old::Variant` keeps working too.

use std::{fmt, io};

use crate::{
    cni::{
        install::Installation,
        protocol::{CniAddRequest, HoldList},
    },
    data_plane::{DataPlane, KubeProxyMode},
    error::Error,
    leader::LeaderLock,
    netns::Netns,
    nft::nftables::Nftables,
};

/// The released name of [`crate::LoggedFlow`].
#[deprecated(note = "renamed to `LoggedFlow`")]
pub type Flow = crate::LoggedFlow;

/// The released name of [`crate::PlaintextFilter`].
#[deprecated(note = "renamed to `PlaintextFilter`")]
pub type Gate = crate::PlaintextFilter;

/// The released name of [`crate::LeaderLock`].
#[deprecated(note = "renamed to `LeaderLock`")]
pub type Presence = LeaderLock;

/// The released name of [`crate::MTLS_DSCP`].
#[deprecated(note = "renamed to `MTLS_DSCP`")]
pub const MUTUAL_DSCP: u8 = crate::MTLS_DSCP;

/// A way of carrying Services that release 0.1.0 did not work with. [`DataPlane`] has replaced it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    /// kube-proxy in IPVS mode.
    Ipvs,
    /// Cilium in place of kube-proxy.
    CiliumSocketBalancing,
}

impl Unsupported {
    /// Looks at the calling thread's namespace, whose nftables are `node`.
    #[deprecated(note = "both are supported now; use `DataPlane::detect`")]
    pub fn detect(node: &Nftables) -> Option<Self> {
        match DataPlane::detect(node) {
            DataPlane { kube_proxy: Some(KubeProxyMode::Ipvs), .. } => Some(Self::Ipvs),
            DataPlane { kube_proxy: None, has_cilium: true } => Some(Self::CiliumSocketBalancing),
            _ => None,
        }
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ipvs => "kube-proxy is in IPVS mode",
            Self::CiliumSocketBalancing => "Cilium replaces kube-proxy here",
        })
    }
}

/// Whether kube-proxy is known to be in iptables mode.
#[deprecated(note = "use `DataPlane::detect`")]
pub fn kube_proxy_uses_iptables(node: &Nftables) -> bool {
    DataPlane::detect(node).kube_proxy == Some(KubeProxyMode::Iptables)
}

pub(crate) mod cni {
    pub use crate::cni::CniAddReply as Admission;

    /// The released name of [`crate::cni::CniAddRequest`].
    #[deprecated(note = "renamed to `CniAddRequest`")]
    pub type Arrival = crate::cni::CniAddRequest;

    /// The released name of [`crate::cni::HoldList`].
    #[deprecated(note = "renamed to `HoldList`")]
    pub type Roster = crate::cni::HoldList;
}

pub(crate) mod nft {
    /// The released name of [`crate::nft::Nftables`].
    #[deprecated(note = "renamed to `Nftables`")]
    pub type Firewall = crate::nft::Nftables;
}

impl Installation {
    /// The released name of [`Self::recorded_pods`].
    #[deprecated(note = "renamed to `recorded_pods`")]
    pub fn arrivals(&self) -> Vec<CniAddRequest> {
        self.recorded_pods()
    }

    /// The released name of [`Self::is_complete`].
    #[deprecated(note = "renamed to `is_complete`")]
    pub fn is_whole(&self) -> bool {
        self.is_complete()
    }

    /// The released name of [`Self::write_hold_list`].
    #[deprecated(note = "renamed to `write_hold_list`")]
    pub fn write_roster(&self, roster: &HoldList) -> io::Result<()> {
        self.write_hold_list(roster)
    }
}

impl LeaderLock {
    /// The released name of [`Self::has_peer_agent`].
    #[deprecated(note = "renamed to `has_peer_agent`")]
    pub fn has_company(&self) -> bool {
        self.has_peer_agent()
    }
}

impl Netns {
    /// The released name of [`Self::run_in`].
    #[deprecated(note = "renamed to `run_in`")]
    pub fn visit<T>(&self, home: &Self, work: impl FnOnce() -> T) -> Result<T, Error> {
        self.run_in(home, work)
    }

    /// The released name of [`Self::enter_sticky`].
    #[deprecated(note = "renamed to `enter_sticky`")]
    pub fn settle(&self) -> io::Result<()> {
        self.enter_sticky()
    }
}

impl Nftables {
    /// The released name of [`Self::set_standby`].
    #[deprecated(note = "renamed to `set_standby`")]
    pub fn defer(&mut self, defers: bool) {
        self.set_standby(defers)
    }
}
