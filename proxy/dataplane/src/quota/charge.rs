//! Counts each descriptor and buffer against the pod whose task made it.
//!
//! Every task on a worker runs for one pod, and [`crate::scheduler`] says which with [`Account::enter`]. So
//! a socket or a buffer counts itself, however deep in a protocol it is made, and none can be forgotten.
//! Outside a pod's task, nothing is counted and nothing is refused.

use std::{cell::RefCell, io, rc::Rc, sync::Arc};

use bytes::Bytes;

use super::{Limit, Permit, PodQuota, Resource};

/// A buffer no larger than this is part of what any connection costs, and is not counted.
const SMALL_BYTES: usize = 4 << 10;
/// A buffer may grow this far even while its pod is over its limit: two reads, which any connection needs.
const NEEDED_BYTES: usize = 32 << 10;
/// What the allocator and [`Bytes`] add to the size of a copy.
const COPY_OVERHEAD: usize = 96;

thread_local! {
    static CURRENT: RefCell<Option<Rc<Account>>> = const { RefCell::new(None) };
}

/// One worker's handle on a pod's quota. Entering it takes no atomic operation.
pub(crate) struct Account(pub(crate) Arc<PodQuota>);

/// One descriptor, which counts until this is dropped.
pub(crate) struct DescriptorCharge(Option<Arc<PodQuota>>);

/// A pipe and its two descriptors, which count until this is dropped.
pub(crate) struct PipeCharge(Option<Arc<PodQuota>>);

/// The memory of a buffer, which counts until this is dropped.
#[derive(Default)]
pub(crate) struct BufferCharge(Option<Permit>);

struct CountedCopy {
    bytes: Box<[u8]>,
    _charge: BufferCharge,
}

impl Account {
    /// Runs `work` for this pod.
    pub(crate) fn enter<T>(self: &Rc<Self>, work: impl FnOnce() -> T) -> T {
        struct Leave(Option<Rc<Account>>);
        impl Drop for Leave {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _leave = Leave(CURRENT.replace(Some(self.clone())));
        work()
    }
}

/// Asks the quota of the pod that the calling task runs for.
fn with_current<T>(ask: impl FnOnce(&Arc<PodQuota>) -> T) -> Option<T> {
    CURRENT.with_borrow(|account| account.as_ref().map(|account| ask(&account.0)))
}

/// See [`PodQuota::has_spare_memory`].
pub(crate) fn has_spare_memory() -> bool {
    with_current(|quota| quota.has_spare_memory()).unwrap_or(true)
}

/// See [`PodQuota::check_memory`].
pub(crate) fn check_memory(limit: Limit) -> bool {
    with_current(|quota| quota.check_memory(limit)).unwrap_or(true)
}

/// A copy that counts for as long as any part of it is kept, with `overhead` bytes more for whatever keeps it.
///
/// A slice of a larger buffer would keep all of that alive. A copy has a size that is known.
pub(crate) fn counted_copy(bytes: &[u8], overhead: usize) -> Bytes {
    let _charge = BufferCharge::of(bytes.len() + COPY_OVERHEAD + overhead);
    Bytes::from_owner(CountedCopy { bytes: bytes.into(), _charge })
}

impl DescriptorCharge {
    pub(crate) fn new() -> Self {
        Self(with_current(|quota| {
            quota.add(Resource::Descriptors, 1);
            quota.clone()
        }))
    }
}

impl Drop for DescriptorCharge {
    fn drop(&mut self) {
        self.0.iter().for_each(|quota| quota.subtract(Resource::Descriptors, 1));
    }
}

impl PipeCharge {
    /// None if the pod has to do without.
    pub(crate) fn new() -> Option<Self> {
        let quota = with_current(Arc::clone);
        if let Some(quota) = &quota {
            quota.may_have_pipe().then_some(())?;
            quota.add(Resource::Pipes, 1);
            quota.add(Resource::Descriptors, 2);
        }
        Some(Self(quota))
    }
}

impl Drop for PipeCharge {
    fn drop(&mut self) {
        if let Some(quota) = &self.0 {
            quota.subtract(Resource::Pipes, 1);
            quota.subtract(Resource::Descriptors, 2);
        }
    }
}

impl BufferCharge {
    /// For a buffer that keeps its size.
    pub(crate) fn of(bytes: usize) -> Self {
        let bytes = bytes.try_into().unwrap_or(u32::MAX);
        Self(with_current(|quota| quota.count(Resource::Bytes, bytes)))
    }

    /// For a connection's own buffer, which has this capacity now.
    pub(crate) fn resize(&mut self, capacity: usize) {
        if capacity <= SMALL_BYTES {
            self.0 = None;
        } else if capacity != self.bytes() {
            *self = Self::of(capacity);
        }
    }

    /// Like [`Self::resize`]. It fails if the buffer has grown large while its pod is over its limit.
    pub(crate) fn try_resize(&mut self, capacity: usize) -> io::Result<()> {
        let has_grown = capacity > self.bytes().max(NEEDED_BYTES);
        self.resize(capacity);
        if has_grown && !check_memory(Limit::BufferedBytes) {
            return Err(io::Error::other("the pod has too much waiting in the agent"));
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |permit| permit.amount as usize)
    }
}

impl AsRef<[u8]> for CountedCopy {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
