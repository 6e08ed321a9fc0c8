//! The three PEM files that make an issuer: its chain, its key and the roots to trust.
//!
//! Each remembers where it came from, so that an error can name the file or the Secret's key.

use std::path::Path;

use rhumb_destination_core::input;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::certificate::X509Certificate;

use super::{error::IssuerError, issuer::new_root};

/// PEM, and where it is from.
#[derive(Clone, PartialEq)]
pub(crate) struct File {
    pub(crate) origin: String,
    pub(crate) bytes: Vec<u8>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Files {
    pub(crate) chain: File,
    pub(crate) key: File,
    pub(crate) roots: File,
}

impl Files {
    pub(crate) fn throwaway() -> Result<Self, IssuerError> {
        let file = |pem: String| File { origin: "the throwaway issuer".into(), bytes: pem.into() };
        let (certificate, key) = new_root()?;
        Ok(Self { chain: file(certificate.clone()), key: file(key), roots: file(certificate) })
    }
}

impl File {
    pub(crate) fn read(path: &Path) -> Result<Self, IssuerError> {
        let mut file = Self { origin: format!("{path:?}"), bytes: Vec::new() };
        file.bytes = input::read(path).map_err(|error| file.error(error))?;
        Ok(file)
    }

    /// The text, however an editor encoded or indented it.
    pub(crate) fn pem(&self) -> Result<Vec<u8>, IssuerError> {
        let text = input::decode(&self.bytes).map_err(|error| self.error(error.cause))?;
        let lines = text.split(['\r', '\n']).map(|line| line.trim().trim_start_matches('\u{feff}'));
        Ok(lines.flat_map(|line| line.bytes().chain([b'\n'])).collect())
    }

    pub(crate) fn error(&self, cause: impl ToString) -> IssuerError {
        IssuerError::Bad { origin: self.origin.clone(), cause: cause.to_string() }
    }

    pub(crate) fn origin(&self) -> &str {
        &self.origin
    }

    /// The certificates in the file. A file with none is an error.
    pub(crate) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, IssuerError> {
        match CertificateDer::pem_slice_iter(&self.pem()?).collect::<Result<Vec<_>, _>>() {
            Ok(all) if all.is_empty() => Err(self.error("there is no PEM certificate in it")),
            Ok(all) => Ok(all),
            Err(error) => Err(self.error(format!("broken PEM: {error}"))),
        }
    }

    pub(crate) fn authorities<'a>(
        &self,
        certificates: &'a [CertificateDer<'_>],
    ) -> Result<Vec<X509Certificate<'a>>, IssuerError> {
        let parse = |(i, der): (usize, &'a CertificateDer<'_>)| {
            let bad = |cause: &str| self.error(format!("certificate {} {cause}", i + 1));
            let (_, parsed) = x509_parser::parse_x509_certificate(der)
                .map_err(|error| bad(&format!("cannot be read: {error}")))?;
            let signs = parsed.key_usage().is_ok_and(|u| u.is_none_or(|u| u.value.key_cert_sign()));
            match parsed.is_ca() && signs {
                true => Ok(parsed),
                false => Err(bad("may not sign others; with cert-manager, set `isCA: true`")),
            }
        };
        certificates.iter().enumerate().map(parse).collect()
    }
}
