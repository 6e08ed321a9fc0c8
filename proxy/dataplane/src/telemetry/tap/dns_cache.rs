//! Which name a pod last looked up for each address, so that a flow can be shown by its name.
//!
//! [`super::observer`] fills it from the pod's lookups, and reads it for each flow.

use std::{collections::HashMap, net::IpAddr};

/// At least this many addresses are remembered, and at most twice as many.
const GENERATION: usize = 512;

/// For the address that the pod has, the name and the address that an enrolled pod would have.
#[derive(Default)]
pub(crate) struct DnsCache {
    recent: HashMap<IpAddr, (String, IpAddr)>,
    older: HashMap<IpAddr, (String, IpAddr)>,
}

impl DnsCache {
    pub(crate) fn note(&mut self, given: IpAddr, name: &str, meant: IpAddr) {
        if self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(given, (name.into(), meant));
    }

    pub(crate) fn find(&self, given: IpAddr) -> Option<(String, IpAddr)> {
        self.recent.get(&given).or(self.older.get(&given)).cloned()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn endless_lookups_leave_the_latest_in_bounded_memory() {
        let (mut dns_cache, address) =
            (DnsCache::default(), |n: u32| IpAddr::from(Ipv4Addr::from(n)));
        (0..50_000).for_each(|n| dns_cache.note(address(n), &n.to_string(), address(n)));
        assert!(dns_cache.recent.len() + dns_cache.older.len() <= 2 * GENERATION);
        assert_eq!(dns_cache.find(address(49_500)).unwrap().0, "49500");
        assert_eq!(dns_cache.find(address(0)), None);
    }
}
