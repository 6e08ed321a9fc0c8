//! Changes issuers and roots in an order that fails no connection. It reads no clock of its own.
//!
//! A new root is handed out before anything is signed under it. [`super::authority`] feeds this module
//! the issuers that it reads, and the time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rhumb_destination_core::Trust;
use rustls::pki_types::CertificateDer;

use super::issuer::{Issuer, IssuerBundle};

/// How long a new root has to reach every agent, before anything is signed under it.
const ROOT_PROPAGATION_DELAY: Duration = Duration::from_secs(5);
/// How long a root outlasts its last use, for agents to renew what was signed under it.
const ROOT_GRACE: Duration = Duration::from_secs(30);

pub(crate) struct Rotation {
    issuer: Arc<Issuer>,
    roots: Vec<Root>,
}

struct Root {
    certificate: CertificateDer<'static>,
    usable_from: Instant,
    trusted_until: Instant,
}

impl Rotation {
    pub(crate) fn new(first: IssuerBundle, now: Instant) -> Self {
        let mut rotation = Self { issuer: first.issuer.clone(), roots: Vec::new() };
        rotation.advance(&first, now);
        rotation
    }

    pub(crate) fn advance(&mut self, wanted: &IssuerBundle, now: Instant) {
        for certificate in wanted.roots.iter().chain(&self.issuer.roots) {
            match self.roots.iter_mut().find(|root| root.certificate == *certificate) {
                Some(root) => root.trusted_until = now + ROOT_GRACE,
                None => self.roots.push(Root {
                    certificate: certificate.clone(),
                    usable_from: now + ROOT_PROPAGATION_DELAY,
                    trusted_until: now + ROOT_GRACE,
                }),
            }
        }
        self.roots.retain(|root| now < root.trusted_until);
        // Replicas list them alike, so an agent that moves to the other sees no change.
        self.roots.sort_by(|a, b| a.certificate.cmp(&b.certificate));
        let mut own = self.roots.iter().filter(|r| wanted.issuer.roots.contains(&r.certificate));
        if own.any(|root| root.usable_from <= now) {
            self.issuer = wanted.issuer.clone();
        }
    }

    pub(crate) fn issuer(&self) -> &Arc<Issuer> {
        &self.issuer
    }

    pub(crate) fn trust(&self) -> Trust {
        let roots = self.roots.iter().map(|root| root.certificate.clone()).collect();
        Trust { roots, issuer: self.issuer.digest }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ca::pem::Files;

    #[test]
    fn a_root_is_trusted_before_its_first_use_and_after_its_last() {
        let [old, new] = [(); 2].map(|()| Files::throwaway().unwrap().load().unwrap());
        let start = Instant::now();
        let mut rotation = Rotation::new(old.clone(), start);
        let mut at = |second| {
            rotation.advance(&new, start + Duration::from_secs(second));
            let Trust { roots, issuer } = rotation.trust();
            let trusts = |material: &IssuerBundle| roots.contains(&material.roots[0]);
            (trusts(&old), trusts(&new), issuer == new.issuer.digest)
        };
        assert_eq!([at(100), at(104)], [(true, true, false); 2]);
        assert_eq!([at(105), at(134)], [(true, true, true); 2]);
        assert_eq!(at(135), (false, true, true));
    }

    #[test]
    fn an_issuer_whose_root_is_already_trusted_is_used_at_once() {
        let [mut old, new] = [(); 2].map(|()| Files::throwaway().unwrap().load().unwrap());
        old.roots.extend(new.roots.clone());
        let start = Instant::now();
        let mut rotation = Rotation::new(old, start);
        rotation.advance(&new, start + ROOT_PROPAGATION_DELAY);
        assert_eq!(rotation.trust().issuer, new.issuer.digest);
    }
}
