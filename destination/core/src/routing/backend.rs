//! Finds the Service port that a route sends to.
//!
//! The agent asks again whenever the cluster changes, so a route follows its backends as they come and go. In a mesh,
//! a backend in another namespace needs no ReferenceGrant: the caller could have dialled it anyway.

use std::{net::IpAddr, sync::Arc};

use rhumb_policy::route::BackendRef;

use crate::{
    name::Name,
    object::{HandledBy, Protocol, Service, ServicePort},
    snapshot::Snapshot,
};

/// Why a backend is invalid.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct BackendError {
    /// As the `ResolvedRefs` condition has it.
    pub(super) reason: &'static str,
    pub(super) message: String,
}

impl Snapshot {
    /// The Service and port of a backend of a route in `namespace`.
    pub fn route_backend(
        &self,
        backend: &BackendRef,
        namespace: &str,
    ) -> Result<(&Arc<Service>, &ServicePort), BackendError> {
        let name = Name::new(backend.namespace(namespace), &backend.name);
        let invalid = |reason, why: &str| {
            let message = format!("the backend {} {why}", name.as_str().escape_debug());
            BackendError { reason, message }
        };
        let not_found = |why: &str| invalid("BackendNotFound", why);
        if let Some(kind) = backend.other_kind() {
            return Err(invalid(
                "InvalidKind",
                &format!("is a {}, not a Service", kind.escape_debug()),
            ));
        }
        let service = self.service(&name).ok_or_else(|| not_found("does not exist"))?;
        let number = backend.port.ok_or_else(|| not_found("needs a port"))?.get();
        if service.cluster_ips.is_empty() {
            return Err(not_found("has no ClusterIP"));
        }
        if service.steward != HandledBy::Mesh {
            return Err(not_found("is a Service whose traffic rhumb does not carry"));
        }
        let port = service.port(number, Protocol::Tcp);
        Ok((service, port.ok_or_else(|| not_found(&format!("has no TCP port {number}")))?))
    }
}

impl Service {
    /// Its ClusterIP in the family of `dialled`, or else its only one.
    pub fn cluster_ip_for(&self, dialled: IpAddr) -> Option<IpAddr> {
        self.cluster_ips.iter().copied().min_by_key(|own| own.is_ipv4() != dialled.is_ipv4())
    }
}
