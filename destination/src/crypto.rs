//! The cryptographic parameters of the mesh's root, and of the link between agents and the destination service.
//!
//! Each is named here, so that a new default of a library's cannot change it. An issuer that the operator
//! supplies keeps its own kind of key.

use rcgen::{CertificateParams, KeyIdMethod, KeyPair};
use rustls::crypto::{
    CryptoProvider,
    aws_lc_rs::{self, kx_group},
};

/// A certificate for a new ECDSA P-256 key, signed by itself with SHA-256, and that key. Both are PEM.
pub(crate) fn self_signed(mut params: CertificateParams) -> Result<(String, String), rcgen::Error> {
    params.key_identifier_method = KeyIdMethod::Sha256;
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
}

pub(crate) fn provider() -> CryptoProvider {
    let kx_groups =
        vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() }
}

/// Makes [`provider`] the process's, since tonic takes no other. A program that has chosen its own keeps that.
pub(crate) fn install_provider() {
    let _ = provider().install_default();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_root_and_the_link_use_p256_and_a_hybrid_key_exchange() {
        let (certificate, key) = self_signed(CertificateParams::default()).unwrap();
        assert!(KeyPair::from_pem(&key).unwrap().is_compatible(&rcgen::PKCS_ECDSA_P256_SHA256));
        let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).unwrap();
        let algorithm = pem.parse_x509().unwrap().signature_algorithm.algorithm.to_owned();
        assert_eq!(algorithm, x509_parser::oid_registry::OID_SIG_ECDSA_WITH_SHA256);
        assert_eq!(provider().kx_groups[0].name(), rustls::NamedGroup::X25519MLKEM768);
    }
}
