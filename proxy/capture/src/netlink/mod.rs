//! Netlink: how rhumb talks to the kernel, with no `nft`, `ip` or `conntrack` program.
//!
//! [`Socket`] sends a [`Request`] and collects the replies. The other modules each do one job in one
//! subsystem. nftables is large enough to have its own module, [`crate::nft`].

pub(crate) mod conntrack;
pub(crate) mod conntrack_timeouts;
pub(crate) mod link;
pub(crate) mod mark_routes;
pub(crate) mod nflog;
pub(crate) mod request;
pub(crate) mod route;
pub(crate) mod routing;
pub(crate) mod sock_diag;
pub(crate) mod socket;
pub(crate) mod socket_options;
pub(crate) mod vxlan;

pub use netlink_bindings::utils::find_attr as attribute;
pub use request::{Request, octets};
pub use socket::Socket;
