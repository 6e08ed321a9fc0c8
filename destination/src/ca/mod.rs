//! The certificate authority that gives each pod its SPIFFE identity.
//!
//! [`source`] reads the issuer's [`pem`] files and notices when they change, and [`validate`] checks
//! them. [`rotation`] decides when a new issuer takes over. [`authority`] decides who may have which
//! certificate, and [`leaf`] writes it.

pub(crate) mod authority;
pub(crate) mod error;
pub(crate) mod issuer;
pub(crate) mod leaf;
pub(crate) mod pem;
pub(crate) mod rotation;
pub(crate) mod source;
pub(crate) mod validate;
