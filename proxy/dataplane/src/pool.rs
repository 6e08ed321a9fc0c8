//! Connections to endpoints that are kept for later requests.
//!
//! A pool belongs to one pod on one worker, so it needs no lock, and a server never sees one pod's
//! request on another pod's connection. How a connection is shared differs by protocol, and is in
//! [`crate::http1::pool`] and [`crate::http2::pool`].

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use crate::{
    balance::endpoint::{Endpoint, EndpointId},
    clock::Time,
};

/// A connection that a [`Pool`] can hold.
pub(crate) trait Poolable {
    /// Whether it is still open, and has been used lately.
    fn is_worth_keeping(&self, now: Time) -> bool;

    /// Closes it in good order. Requests that are still using it go on.
    fn release(self);
}

pub(crate) struct Pool<C>(RefCell<HashMap<EndpointId, Entry<C>>>);

struct Entry<C> {
    endpoint: Arc<Endpoint>,
    connections: Vec<C>,
}

impl<C> Default for Pool<C> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<C: Poolable> Pool<C> {
    /// Gives `edit` the connections to one endpoint, oldest first.
    pub(crate) fn with<T>(
        &self,
        endpoint: &Arc<Endpoint>,
        edit: impl FnOnce(&mut Vec<C>) -> T,
    ) -> T {
        let mut pool = self.0.borrow_mut();
        let empty = || Entry { endpoint: endpoint.clone(), connections: Vec::new() };
        edit(&mut pool.entry(endpoint.id).or_insert_with(empty).connections)
    }

    /// Releases the connections to an endpoint that nobody will call again.
    pub(crate) fn forget(&self, endpoint: &Endpoint) {
        let entry = self.0.borrow_mut().remove(&endpoint.id);
        entry.into_iter().flat_map(|entry| entry.connections).for_each(C::release);
    }

    /// Releases the connections that are not worth keeping, or that lead to a retired endpoint.
    pub(crate) fn sweep(&self, now: Time) {
        self.0.borrow_mut().retain(|_, Entry { endpoint, connections }| {
            let is_unwanted =
                |connection: &mut C| endpoint.is_retired() || !connection.is_worth_keeping(now);
            connections.extract_if(.., is_unwanted).for_each(C::release);
            !connections.is_empty()
        });
    }

    /// Releases every connection.
    pub(crate) fn clear(&self) {
        self.0.take().into_values().flat_map(|entry| entry.connections).for_each(C::release);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }
}
