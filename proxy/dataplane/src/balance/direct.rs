//! The pods that are called by their own addresses, as an ingress controller calls them.
//!
//! Each such connection has a balancer of its own, so that nothing of it is shared or pooled. Only its
//! [`Activity`] is kept here by address, for `rhumb top`.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use foldhash::HashMap;

use super::{
    activity::Activity,
    endpoint::{EndpointId, EndpointSnapshot, next_id},
};
use crate::{
    clock::{Seconds, Time, now},
    sync::lock,
};

const MAX_ADDRESSES: usize = 4096;
/// An address is forgotten once it has had no connection for this long.
const IDLE_TIMEOUT: Seconds = 120.0;

/// Every address that has lately been called.
#[derive(Default)]
pub struct DirectCalls(Mutex<Addresses>);

#[derive(Default)]
struct Addresses {
    all: HashMap<SocketAddr, Called>,
    swept_at: Time,
}

struct Called {
    id: EndpointId,
    /// Each open connection holds it.
    activity: Arc<Mutex<Activity>>,
    last_used: Time,
}

impl DirectCalls {
    /// What a new connection to `address` counts its calls in. None if there is no room for another address.
    pub(crate) fn activity(&self, address: SocketAddr) -> Option<Arc<Mutex<Activity>>> {
        let (addresses, now) = (&mut *lock(&self.0), now());
        addresses.sweep(now);
        if addresses.all.len() >= MAX_ADDRESSES && !addresses.all.contains_key(&address) {
            return None;
        }
        let new = || Called { id: next_id(), activity: Arc::default(), last_used: now };
        let called = addresses.all.entry(address).or_insert_with(new);
        called.last_used = now;
        Some(called.activity.clone())
    }

    /// Each address as it is now. Its open connections count as its calls in flight.
    pub fn snapshots(&self) -> Vec<(EndpointId, SocketAddr, EndpointSnapshot)> {
        let (addresses, now) = (&mut *lock(&self.0), now());
        addresses.sweep(now);
        let read = |(address, Called { id, activity, .. }): (&SocketAddr, &Called)| {
            let (in_flight, activity) = (Arc::strong_count(activity) as u32 - 1, lock(activity));
            let (counters, hung) = (activity.counters, activity.hung(now));
            (
                *id,
                *address,
                EndpointSnapshot { counters, hung, in_flight, cost: None, is_ejected: false },
            )
        };
        addresses.all.iter().map(read).collect()
    }
}

impl Addresses {
    fn sweep(&mut self, now: Time) {
        if now - self.swept_at < IDLE_TIMEOUT / 4.0 {
            return;
        }
        self.swept_at = now;
        self.all.retain(|_, called| {
            if Arc::strong_count(&called.activity) > 1 {
                called.last_used = now;
            }
            now - called.last_used < IDLE_TIMEOUT
        });
    }
}
