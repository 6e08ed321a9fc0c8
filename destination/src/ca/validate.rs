//! Turns PEM files into an issuer that is known to work.
//!
//! A bad issuer would give every pod a certificate that its peers refuse. So before one is used, it
//! signs a trial certificate, which is verified as a peer would verify it.

use std::sync::Arc;

use rhumb_destination_core::Uid;
use rustls::{
    RootCertStore,
    crypto::aws_lc_rs::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::SigningKey,
};
use x509_parser::{certificate::X509Certificate, extensions::ParsedExtension};

use super::{
    error::IssuerError,
    issuer::{DAY, Issuer, IssuerBundle},
    leaf,
    leaf::Claims,
    pem::Files,
};
use crate::crypto::provider;

/// Every update to every agent carries the roots, and a public bundle would trust the world.
const MAX_ROOTS: usize = 8;

impl Files {
    /// Checks everything that a peer would, by signing a certificate and verifying it.
    pub(crate) fn load(&self) -> Result<IssuerBundle, IssuerError> {
        let (chain_der, mut roots) = (self.chain.certificates()?, self.roots.certificates()?);
        let chain = self.chain.authorities(&chain_der)?;
        if let Some(bad) = chain.iter().find(|certificate| !certificate.validity().is_valid()) {
            let (from, to) = (bad.validity().not_before, bad.validity().not_after);
            let cause =
                format!("{:?} is valid only from {from} to {to}", bad.subject().to_string());
            return Err(self.chain.error(cause));
        }
        let is_root =
            |certificate: &X509Certificate<'_>| certificate.subject() == certificate.issuer();
        let below_root = chain_der.iter().zip(&chain).filter(|(_, parsed)| !is_root(parsed));
        let intermediates: Vec<_> = below_root.map(|(der, _)| der.clone()).collect();
        if self.roots == self.chain {
            roots.retain(|root| !intermediates.contains(root));
        }
        if roots.len() > MAX_ROOTS {
            return Err(self.roots.error(format!("it has more than {MAX_ROOTS} roots")));
        }
        let own = &chain[0];
        let end = |certificate: &X509Certificate<'_>| certificate.validity().not_after.timestamp();
        let mut issuer = Issuer {
            key: self.private_key(own)?,
            name: own.subject().as_raw().into(),
            subject: own.subject().to_string(),
            key_id: own.iter_extensions().find_map(|extension| {
                match extension.parsed_extension() {
                    ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.into()),
                    _ => None,
                }
            }),
            intermediates,
            roots: Vec::new(),
            expires: chain.iter().map(end).min().unwrap_or_default(),
            digest: Uid::of_bytes(&chain_der[0]).0,
        };
        let claims = Claims { uri: "spiffe://trial/trial".into(), names: Vec::new() };
        let trial = leaf::issue(&issuer, own.public_key().raw, &claims, DAY);
        let trial = trial.map_err(|cause| self.chain.error(cause))?.certificates;
        let (mut cause, mut root_ends) = ("the root is missing".to_owned(), None);
        for (root, parsed) in roots.iter().zip(self.roots.authorities(&roots)?) {
            match verify(&trial, root) {
                Ok(()) if parsed.validity().is_valid() => {
                    issuer.roots.push(root.clone());
                    root_ends = root_ends.max(Some(end(&parsed)));
                }
                Ok(()) => cause = "its root has expired, or is not valid yet".into(),
                Err(error) => cause = error,
            }
        }
        let no_root = format!("it leads to no root in {}: {cause}", self.roots.origin());
        issuer.expires = issuer.expires.min(root_ends.ok_or_else(|| self.chain.error(no_root))?);
        Ok(IssuerBundle { issuer: Arc::new(issuer), roots })
    }

    fn private_key(&self, own: &X509Certificate<'_>) -> Result<Arc<dyn SigningKey>, IssuerError> {
        let unread = |error| self.key.error(format!("no unencrypted PEM private key: {error}"));
        let key = PrivateKeyDer::from_pem_slice(&self.key.pem()?).map_err(unread)?;
        let key = any_supported_type(&key).map_err(|_| {
            self.key.error("the key is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")
        })?;
        match key.public_key().is_none_or(|public| *public == *own.public_key().raw) {
            true => Ok(key),
            false => Err(self.key.error(format!(
                "it is not the key of the first certificate in {}",
                self.chain.origin()
            ))),
        }
    }
}

fn verify(chain: &[CertificateDer<'_>], root: &CertificateDer<'_>) -> Result<(), String> {
    let mut store = RootCertStore::empty();
    store.add(root.clone()).map_err(|error| error.to_string())?;
    let verifier = WebPkiClientVerifier::builder_with_provider(store.into(), provider().into());
    let verifier = verifier.build().map_err(|error| error.to_string())?;
    let verified = verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now());
    verified.map(drop).map_err(|error| error.to_string())
}
