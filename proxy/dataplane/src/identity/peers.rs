//! Which addresses are called with mTLS, and who must answer there.
//!
//! The control loop swaps in new maps, so a worker's lookup never waits.

use std::{net::IpAddr, sync::Arc};

use arc_swap::ArcSwap;
use imbl::OrdMap;
use rhumb_policy::Identity;

/// The identity of a pod, by each of its addresses.
pub type PeerMap = OrdMap<IpAddr, Identity>;

/// The pods that accept mTLS.
#[derive(Default)]
pub struct Peers {
    announced: ArcSwap<PeerMap>,
    local: ArcSwap<PeerMap>,
}

impl Peers {
    /// Sets the pods whose agents have announced, through the snapshot, that they accept mTLS.
    pub fn set_announced(&self, peers: PeerMap) {
        self.announced.store(Arc::new(peers));
    }

    /// Sets this agent's own pods, which it knows about before any announcement comes back.
    pub fn set_local(&self, peers: PeerMap) {
        self.local.store(Arc::new(peers));
    }

    /// Who the pod at this address is, if it accepts mTLS.
    pub fn at(&self, address: IpAddr) -> Option<Identity> {
        let local = self.local.load().get(&address).cloned();
        local.or_else(|| self.announced.load().get(&address).cloned())
    }
}
