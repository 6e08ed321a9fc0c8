//! What the operator gave on the command line, or in the chart's values.
//!
//! The destination service sends its [`Settings`] to every agent with each update.
//! [`crate::config`] combines them with the cluster's objects into the policy in force.

use rhumb_policy::{Cidr, Domain, MtlsMode};
use rustls_pki_types::CertificateDer;

use crate::{alias::AliasPrefixes, masquerade::Masquerade};

/// What the operator gave on the command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The kill switch: no pod is in the mesh, whatever its labels. Masquerade stays.
    pub disabled: bool,
    /// The mode of namespaces that name none. [`crate::Snapshot::mtls_mode`] gives the one in force.
    pub mtls: MtlsMode,
    /// The domain in every SPIFFE ID.
    pub trust_domain: Domain,
    /// Whom to trust, which the certificate authority fills in.
    pub trust: Trust,
    /// External domains for every pod.
    pub external_domains: Vec<Domain>,
    /// The domain of the cluster's own names.
    pub cluster_domain: Domain,
    /// The domain of locality names, if they are on.
    pub locality_domain: Option<Domain>,
    /// The masquerade, if it is on.
    pub masquerade: Option<Masquerade>,
    /// Exclusions for every pod.
    pub exclude: Vec<Cidr>,
    /// The Service ranges, where no ServiceCIDR object gives them.
    pub service_cidrs: Vec<Cidr>,
    /// The pod ranges, beside those that Nodes give.
    pub cluster_networks: Vec<Cidr>,
    /// What aliases are made from.
    pub alias_prefixes: AliasPrefixes,
    /// `shadowAllServices` for every policy.
    pub shadow_all_services: bool,
    /// `keepPodAddress` for every policy.
    pub keep_pod_address: bool,
    /// `cloak` for every policy.
    pub cloak: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let local: Domain = "cluster.local".parse().expect("that is a domain");
        Self {
            disabled: false,
            mtls: MtlsMode::default(),
            trust_domain: local.clone(),
            trust: Trust::default(),
            external_domains: Vec::new(),
            cluster_domain: local,
            locality_domain: None,
            masquerade: None,
            exclude: Vec::new(),
            service_cidrs: Vec::new(),
            cluster_networks: Vec::new(),
            alias_prefixes: AliasPrefixes::default(),
            shadow_all_services: false,
            keep_pod_address: false,
            cloak: false,
        }
    }
}

/// Whom to trust.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trust {
    /// The roots. With none, mTLS is off.
    pub roots: Vec<CertificateDer<'static>>,
    /// A digest of the issuer that signs now. When it changes, renew every certificate at once:
    /// the last issuer's root may be trusted for only 30 s more.
    pub issuer: u64,
}
