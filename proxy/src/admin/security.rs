//! Completes what `/explain` says of encryption and authorization, for a server on another node.
//!
//! Policies select pods by their labels, and an agent has only its own node's. The destination service has them all.

use std::{net::SocketAddr, time::Duration};

use rhumb_destination::{ExplainTarget, Explanation, Name, Snapshot, grpc::DestinationClient};
use tokio::time::timeout;

const ASK_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn complete_security(
    own: &mut Explanation,
    from: &Name,
    snapshot: &Snapshot,
    destination: &DestinationClient,
) {
    let by_address = own
        .endpoints
        .iter()
        .filter_map(|endpoint| snapshot.pod_at(endpoint.parse::<SocketAddr>().ok()?.ip()));
    let named = own.pod.iter().filter_map(|pod| snapshot.pod(&pod.as_str().into()));
    let is_remote = by_address.chain(named).any(|server| server.details.is_none());
    let Some(target) = own
        .target
        .parse::<ExplainTarget>()
        .ok()
        .filter(|_| is_remote && own.authorization.is_some())
    else {
        return;
    };
    match timeout(ASK_TIMEOUT, destination.classify(Some(from), &target, None)).await {
        Ok(Ok(whole)) => {
            (own.encryption, own.encryption_reason) = (whole.encryption, whole.encryption_reason);
            (own.authorization, own.authorization_reason) = (whole.authorization, whole.authorization_reason);
        }
        _ => own.notes.push(
            "the destination service did not answer, so policies that select another node's pods by label are left out".into(),
        ),
    }
}
