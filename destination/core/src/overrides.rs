//! Which labels and annotations are in force for an object.
//!
//! A pod or Service can set its own value, and otherwise inherits its namespace's. [`crate::annotations`]
//! parses one object's values. This module needs the whole snapshot, to find the namespace.

use std::net::SocketAddr;

use rhumb_policy::PortSet;

use crate::{
    annotations::{Annotations, Membership, Overrides},
    endpoints::Backend,
    name::Name,
    object::{AppProtocol, Namespace, Pod, Service, ServicePort},
    settings::Settings,
    snapshot::Snapshot,
};

impl Namespace {
    /// What its label makes of the pods that have none of their own.
    pub fn membership(&self, settings: &Settings) -> Membership {
        Membership::chosen_by(&self.labels).filter(|_| !settings.disabled).unwrap_or_default()
    }
}

impl Snapshot {
    /// What the pod's label, or else its namespace's, makes of it. Needs the pod's details.
    pub fn membership(&self, settings: &Settings, pod: &Pod) -> Membership {
        (Membership::chosen_by(&pod.labels).filter(|_| !settings.disabled))
            .or_else(|| Some(self.namespace(pod.name.namespace())?.membership(settings)))
            .unwrap_or_default()
    }

    /// The Service ports that this pod leaves to kube-proxy.
    pub fn skipped_ports(&self, pod: &Name) -> &PortSet {
        let own = self.pod(pod).map(|pod| &pod.annotations);
        self.inherited(pod, own, |overrides| &overrides.skip_outbound_ports)
    }

    /// What a Service port speaks: what it declares, unless an annotation makes it plain TCP.
    ///
    /// It can change with the Service, its namespace, and the pod of any of `backends`.
    pub fn app_protocol(
        &self,
        service: &Service,
        port: &ServicePort,
        backends: &[Backend],
    ) -> AppProtocol {
        let by_pod = |backend: &Backend| self.is_opaque_at(backend.address);
        if self.is_opaque(&service.name, &service.annotations, port.number)
            || backends.iter().any(by_pod)
        {
            AppProtocol::Opaque
        } else {
            port.app
        }
    }

    /// Whether an annotation keeps this port of a Service off the kernel path.
    pub fn is_kept_in_proxy(&self, service: &Service, port: u16) -> bool {
        let inherited = || self.namespace(service.name.namespace())?.annotations.proxied_ports();
        service
            .annotations
            .proxied_ports()
            .or_else(inherited)
            .is_some_and(|ports| ports.contains(port))
    }

    /// Whether the pod at this address serves the port as plain TCP.
    pub fn is_opaque_at(&self, address: SocketAddr) -> bool {
        let pod = self.pod_at(address.ip());
        pod.is_some_and(|pod| self.is_opaque(&pod.name, &pod.annotations, address.port()))
    }

    fn is_opaque(&self, name: &Name, own: &Annotations, port: u16) -> bool {
        self.inherited(name, Some(own), |overrides| &overrides.opaque_ports).contains(port)
    }

    /// An object's own list of ports, or else its namespace's.
    pub(crate) fn inherited<'a>(
        &'a self,
        name: &Name,
        own: Option<&'a Annotations>,
        pick: fn(&Overrides) -> &Option<PortSet>,
    ) -> &'a PortSet {
        (own.and_then(|own| pick(own).as_ref()))
            .or_else(|| pick(&self.namespace(name.namespace())?.annotations).as_ref())
            .unwrap_or(PortSet::EMPTY)
    }
}
