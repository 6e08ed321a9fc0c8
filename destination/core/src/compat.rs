//! The names that release 0.1.0 had for methods that have since been renamed. Nothing in rhumb uses them.
//!
//! The released names of types are in `rhumb-destination`, which is where they were exported.

use std::net::IpAddr;

use crate::dns::resolver::{DnsRewrite, Resolver};

impl Resolver<'_> {
    /// The released name of [`Self::classify_record`].
    #[deprecated(note = "renamed to `classify_record`")]
    pub fn judge(self, name: &str, address: IpAddr) -> DnsRewrite {
        self.classify_record(name, address)
    }
}
