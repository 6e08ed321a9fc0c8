//! Counts header fields and trailers against their pod.
//!
//! No window holds fields back, and h2 queues them for a receiver that has stopped reading, even after their
//! stream's task has ended. So the count is put inside the fields themselves, and ends when h2 lets go of them.

use http::{HeaderMap, HeaderValue};

use crate::quota::{
    Limit,
    charge::{check_memory, counted_copy},
};

/// What a field takes in a `HeaderMap` beside its text, with the map's spare room.
const FIELD_OVERHEAD: usize = 160;
/// Fields that take less than this in all are part of what any stream costs.
const SMALL_BYTES: usize = 2 << 10;

/// About how much memory the fields take. Compressed, they may have been thousands of times less.
pub(crate) fn size(fields: &HeaderMap) -> usize {
    fields.iter().map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD).sum()
}

/// Counts fields that are about to be given to h2. Returns false if the pod then has too much in the agent.
pub(crate) fn count(fields: &mut HeaderMap) -> bool {
    if size(fields) < SMALL_BYTES {
        return true;
    }
    for (name, value) in fields.iter_mut() {
        let copy = counted_copy(value.as_bytes(), name.as_str().len() + FIELD_OVERHEAD);
        if let Ok(mut counted) = HeaderValue::from_maybe_shared(copy) {
            counted.set_sensitive(value.is_sensitive());
            *value = counted;
        }
    }
    check_memory(Limit::StreamBytes)
}
