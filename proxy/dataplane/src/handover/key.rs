//! How the two agents of a hand-over know each other.
//!
//! The successor writes its key into the node's nftables, which takes `CAP_NET_ADMIN` on the node. It listens
//! inside each pod's network namespace, which takes the right to enter that. A host-network pod lacks the
//! second, and the pod's own processes lack the first. The key encrypts nothing.

use std::{
    io,
    os::{linux::net::SocketAddrExt, unix::net},
    str::FromStr,
};

use aws_lc_rs::{hmac, rand};

/// The length of a [`Proofs`] value.
pub(crate) const PROOF_BYTES: usize = 32;

/// One agent's secret, which lasts as long as its process.
#[derive(Clone, Copy, PartialEq)]
pub struct HandoverKey([u8; 16]);

/// What a channel carries.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    /// A connection that a pod has made.
    Outbound,
    /// One that it has accepted.
    Inbound,
    /// A connection to a nameserver.
    Dns,
    /// The counts of the whole node's traffic.
    Traffic,
}

/// What a key gives for one pod and direction. None of it says anything of another pod's.
pub(crate) struct Proofs {
    /// The abstract name of the successor's listener. It cannot be guessed, so nothing can take it first.
    pub(crate) name: String,
    /// What the stopping agent says first.
    pub(crate) of_sender: [u8; PROOF_BYTES],
    /// What the successor answers.
    pub(crate) of_successor: [u8; PROOF_BYTES],
}

impl HandoverKey {
    /// A new random one.
    pub fn generate() -> io::Result<Self> {
        let random = rand::generate(&rand::SystemRandom::new());
        Ok(Self(random.map_err(|_| io::Error::other("the kernel gives no random bytes"))?.expose()))
    }

    /// The form that [`FromStr`] reads.
    pub fn to_hex(self) -> String {
        hex::encode(self.0)
    }

    /// `netns` is the id of the pod's network namespace.
    pub(crate) fn proofs(self, netns: u64, direction: Direction) -> Proofs {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.0);
        let direction = ["outbound", "inbound", "dns", "traffic"][direction as usize];
        let derive = |purpose: &str| {
            let mut value = [0; PROOF_BYTES];
            let tag = hmac::sign(&key, format!("{purpose} {direction} {netns}").as_bytes());
            value.copy_from_slice(tag.as_ref());
            value
        };
        Proofs {
            name: format!("rhumb-handover-{}", hex::encode(&derive("name")[..16])),
            of_sender: derive("sender"),
            of_successor: derive("successor"),
        }
    }
}

impl Proofs {
    /// Listens in the calling thread's network namespace.
    pub(crate) fn listen(&self) -> io::Result<net::UnixListener> {
        let address = net::SocketAddr::from_abstract_name(&self.name)?;
        let listener = net::UnixListener::bind_addr(&address)?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }
}

impl FromStr for HandoverKey {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are from `openssl dgst -sha256 -mac hmac`. Every release must derive the same.
    #[test]
    fn the_proofs_are_those_of_hmac_sha256() {
        let key: HandoverKey = "000102030405060708090a0b0c0d0e0f".parse().unwrap();
        let proofs = key.proofs(4026531840, Direction::Inbound);
        assert_eq!(proofs.name, "rhumb-handover-4c6b97b473880079ecaf8d06ca6db5fa");
        assert_eq!(hex::encode(&proofs.of_sender[..8]), "82cb77e31a7af390");
        assert_eq!(hex::encode(&proofs.of_successor[..8]), "fa591aac30e4acc0");
    }
}
