//! Builds the bytes of netlink requests.
//!
//! Most messages are netlink-bindings' typed operations. The untyped methods are for the few that it
//! lacks, and for the sandbox's links.

use std::net::IpAddr;

use netlink_bindings::{
    traits::{NetlinkRequest, Protocol},
    utils::{align, finalize_nested_header, push_header, push_nested_header},
};

/// One or more messages, to be sent in one call.
#[derive(Debug, Default)]
pub struct Request(Vec<u8>);

impl Request {
    /// A request of one typed operation.
    pub(crate) fn of(operation: &impl NetlinkRequest) -> Self {
        let Protocol::Raw { request_type, .. } = operation.protocol() else {
            unreachable!("rhumb uses no generic netlink family");
        };
        let mut request = Self::default();
        request.message(request_type, operation.flags().into(), operation.payload(), |m| m);
        request
    }

    /// Appends a message with its family's fixed `header`, and the attributes that `body` adds.
    pub fn message(
        &mut self,
        kind: u16,
        flags: i32,
        header: &[u8],
        body: impl FnOnce(&mut Self) -> &mut Self,
    ) {
        let start = self.0.len();
        let flags = (flags | libc::NLM_F_REQUEST) as u16;
        self.raw(&[0; 4])
            .raw(&kind.to_ne_bytes())
            .raw(&flags.to_ne_bytes())
            .raw(&[0; 8])
            .raw(header);
        body(self);
        // The kernel looks for the next message at a multiple of four bytes.
        align(&mut self.0);
        let length = (self.0.len() - start) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
    }

    /// Appends bytes that are not an attribute.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Appends an attribute.
    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        push_header(&mut self.0, kind, value.len() as u16);
        self.0.extend_from_slice(value);
        align(&mut self.0);
        self
    }

    /// Appends a string attribute.
    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    /// Appends an attribute that holds the ones that `body` adds, 64 KiB at most.
    pub fn nested(&mut self, kind: u16, body: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = push_nested_header(&mut self.0, kind);
        body(self);
        finalize_nested_header(&mut self.0, start);
        self
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The reverse of [`octets`].
pub(crate) fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

/// An address as it stands in a packet or an attribute.
pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// An address's family, as netlink's headers have it.
pub(crate) fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}
