//! Why a call to the destination service failed, and the time limit that every call has.
//!
//! The client and its watch both report through this error.

use std::time::Duration;

use tokio::time::timeout;
use tonic::{Code, Status};

use super::wire::HEARTBEAT;

/// Why a call to the destination service failed.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The question or the flags are wrong.
    #[error("{0}")]
    Input(String),
    /// The question is about a name that only DNS can resolve.
    #[error("{0}")]
    Unresolved(String),
    /// The service cannot be reached, or refuses.
    #[error("{0}")]
    Service(String),
    /// The service is of a release that lacks the call.
    #[error("this release of the destination service has no such call")]
    Unimplemented,
}

pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, ClientError> {
    let result = timeout(limit, call)
        .await
        .map_err(|_| ClientError::Service(format!("silent for {} s", limit.as_secs())))?;
    result.map_err(|status| match (status.code(), status.message().escape_debug().to_string()) {
        (Code::InvalidArgument | Code::NotFound, message) => ClientError::Input(message),
        (Code::FailedPrecondition, message) => ClientError::Unresolved(message),
        (Code::Unimplemented, _) => ClientError::Unimplemented,
        (code, message) => ClientError::Service(format!("{code:?}: {message}")),
    })
}

/// A server that is silent for this long is given up.
pub(crate) const SILENCE_TIMEOUT: Duration = HEARTBEAT.saturating_mul(3);
