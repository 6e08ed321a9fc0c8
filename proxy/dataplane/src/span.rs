//! Runs a long-lived task inside a tracing span, without paying for the span when it is off.
//!
//! The outbound and inbound listeners start each connection's task through it.

use tokio::task::{AbortHandle, JoinSet};
use tracing::{Instrument, Span};

/// A disabled span would still add its own size to the task of every idle connection.
pub(crate) fn spawn_in_span<T: 'static>(
    tasks: &mut JoinSet<T>,
    span: Span,
    task: impl Future<Output = T> + 'static,
) -> AbortHandle {
    if span.is_disabled() {
        tasks.spawn_local(task)
    } else {
        tasks.spawn_local(task.instrument(span))
    }
}
