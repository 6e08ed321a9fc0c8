//! Why the certificate authority has no issuer.
//!
//! The modules that read and validate the issuer all report through this one error.

use std::io;

/// The Secret that holds the issuer when the operator gives none.
pub(crate) const SECRET: &str = "rhumb-issuer";

/// Why there is no issuer.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum IssuerError {
    #[error("{origin}: {cause}")]
    Bad { origin: String, cause: String },
    #[error("cannot get the Secret {SECRET}: {0}")]
    Api(#[from] crate::kube::api::Error),
    #[error("cannot make an issuer: {0}")]
    Make(#[from] rcgen::Error),
    #[error("cannot start the signer: {0}")]
    Start(#[from] io::Error),
}
