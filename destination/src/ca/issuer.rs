//! From PEM to an issuer that is known to work.
//!
//! [`super::source`] reads the PEM, and [`super::authority`] signs with the result.

use std::{sync::Arc, time::Duration};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyUsagePurpose};
use rustls::{pki_types::CertificateDer, sign::SigningKey};
use x509_parser::time::ASN1Time;

use crate::crypto;

pub(crate) const DAY: Duration = Duration::from_secs(86_400);

/// An issuer, and the roots to trust.
#[derive(Clone)]
pub(crate) struct IssuerBundle {
    pub(crate) issuer: Arc<Issuer>,
    pub(crate) roots: Vec<CertificateDer<'static>>,
}

pub(crate) struct Issuer {
    pub(crate) key: Arc<dyn SigningKey>,
    /// Its name in DER, and for people.
    pub(crate) name: Vec<u8>,
    pub(crate) subject: String,
    pub(crate) key_id: Option<Vec<u8>>,
    /// What a peer needs between a pod's certificate and a root.
    pub(crate) intermediates: Vec<CertificateDer<'static>>,
    /// The trusted roots that it leads to.
    pub(crate) roots: Vec<CertificateDer<'static>>,
    /// When the first certificate of the chain ends, in Unix time.
    pub(crate) expires: i64,
    pub(crate) digest: u64,
}

/// A new self-signed root that lasts ten years, and its key, in PEM.
pub(crate) fn new_root() -> Result<(String, String), rcgen::Error> {
    let mut params = CertificateParams::default();
    let name = format!("rhumb root {:08x}", fastrand::u32(..));
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let now = ASN1Time::now().to_datetime();
    params.not_before = now - DAY;
    params.not_after = now + 3653 * DAY;
    crypto::self_signed(params)
}
