//! Who a pod is, and how it proves that with mTLS.
//!
//! The control loop gets each pod a certificate, and puts it in the pod's [`store`] as
//! [`credentials`]. [`peers`] says which addresses expect mTLS, and [`handshake`] checks each peer.

pub(crate) mod credentials;
pub(crate) mod handshake;
pub(crate) mod peers;
pub(crate) mod store;
mod tickets;
