//! The names that release 0.1.0 had for items that have since been renamed.
//!
//! Nothing in rhumb uses them. An enum is re-exported, rather than given a deprecated type alias, so
//! that `use Old::Variant` keeps working too.

pub use rhumb_destination_core::{
    DenyReason as Refusal, Disposition as Path, DnsRewrite as Told, ExplainTarget as Subject,
    HandledBy as Steward, QueryAction as Question,
};

/// The released name of [`rhumb_destination_core::AuthorizationPolicy`].
#[deprecated(note = "renamed to `AuthorizationPolicy`")]
pub type Authorization = rhumb_destination_core::AuthorizationPolicy;

/// The released name of [`rhumb_destination_core::Source`].
#[deprecated(note = "renamed to `Source`")]
pub type Caller<'a> = rhumb_destination_core::Source<'a>;

/// The released name of [`rhumb_destination_core::Topology`].
#[deprecated(note = "renamed to `Topology`")]
pub type Place = rhumb_destination_core::Topology;

/// The released name of [`rhumb_destination_core::OutboundPolicy`].
#[deprecated(note = "renamed to `OutboundPolicy`")]
pub type Policy = rhumb_destination_core::OutboundPolicy;

/// The released name of [`rhumb_destination_core::EndpointSlice`].
#[deprecated(note = "renamed to `EndpointSlice`")]
pub type Slice = rhumb_destination_core::EndpointSlice;

/// The released name of [`rhumb_destination_core::ResolvConf`].
#[deprecated(note = "renamed to `ResolvConf`")]
pub type Stub = rhumb_destination_core::ResolvConf;

/// The released name of [`crate::kube`].
pub mod cluster {
    pub use crate::kube::{Access, AgentPod, Api, Error, Options, Placement, crd, follow};
}

pub(crate) mod grpc {
    pub use crate::grpc::error::ClientError as LinkError;

    /// The released name of [`crate::grpc::server::ServerAuth`].
    #[deprecated(note = "renamed to `ServerAuth`")]
    pub type Guard = crate::grpc::server::ServerAuth;

    /// The released name of [`crate::grpc::store::SnapshotStore`].
    #[deprecated(note = "renamed to `SnapshotStore`")]
    pub type Hub = crate::grpc::store::SnapshotStore;

    /// The released name of [`crate::grpc::client::DestinationClient`].
    #[deprecated(note = "renamed to `DestinationClient`")]
    pub type Link = crate::grpc::client::DestinationClient;
}

impl crate::kube::api::Api {
    /// The released name of [`Self::inventory`].
    #[deprecated(note = "renamed to `inventory`")]
    pub async fn survey(
        &self,
        scope: crate::check::Scope,
        progress: &dyn Fn(&str),
    ) -> Result<crate::check::Inventory, crate::kube::api::Error> {
        self.inventory(scope, progress).await
    }
}
