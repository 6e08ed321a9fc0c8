//! Aliases: second addresses that say which owner of a contested address is meant.
//!
//! An alias is the address with its leading bits replaced by a prefix, so it holds no state.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use rhumb_policy::Cidr;

/// The ranges that mean something to every host, and what each is.
const SPECIAL_RANGES: [(&str, &str); 12] = [
    ("0.0.0.0/8", "the range for \"this network\""),
    ("127.0.0.0/8", "the loopback range"),
    ("168.63.129.16/32", "Azure's address for DNS and health probes"),
    ("169.254.0.0/16", "the link-local range"),
    ("192.0.0.0/24", "the range for protocol assignments"),
    ("224.0.0.0/4", "the multicast range"),
    ("255.255.255.255/32", "the broadcast address"),
    ("::/96", "the unspecified and loopback addresses"),
    ("::ffff:0:0/96", "the IPv4-mapped range"),
    ("64:ff9b::/96", "the NAT64 range"),
    ("fe80::/10", "the link-local range"),
    ("ff00::/8", "the multicast range"),
];

/// The prefixes that aliases are made from. The last of each family counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AliasPrefixes {
    /// For the host outside the cluster.
    pub external: Vec<Cidr>,
    /// For the Service.
    pub service: Vec<Cidr>,
}

/// A Service range and its two alias ranges, all of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AliasRange {
    /// The Service range.
    pub real: IpNet,
    /// Its addresses as external aliases.
    pub external: IpNet,
    /// Its addresses as Service aliases.
    pub service: IpNet,
}

/// Why aliases cannot be made from some prefixes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum AliasError {
    #[error("the alias prefix {prefix} is too small for the Service range {range}")]
    TooSmall { prefix: IpNet, range: IpNet },
    #[error("the Service ranges {0} and {1} would share aliases under {2}")]
    Ambiguous(IpNet, IpNet, IpNet),
    #[error("the alias prefix {prefix} overlaps {user}")]
    InUse { prefix: IpNet, user: String },
}

impl AliasRange {
    /// The ClusterIP that `alias` stands for, if it is one of this range's Service aliases.
    pub fn cluster_ip(&self, alias: IpAddr) -> Option<IpAddr> {
        self.service.contains(&alias).then(|| replace_prefix(self.real, alias))
    }

    /// The external alias of an address in this range.
    pub fn external_alias(&self, address: IpAddr) -> IpAddr {
        replace_prefix(self.external, address)
    }

    /// The Service alias of an address in this range.
    pub fn service_alias(&self, address: IpAddr) -> IpAddr {
        replace_prefix(self.service, address)
    }
}

impl Default for AliasPrefixes {
    fn default() -> Self {
        let pair = |v4: u8, v6: u16| {
            vec![
                IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(v4, 0, 0, 0), 8)).into(),
                // A unique local prefix that spells "rhumb".
                IpNet::V6(Ipv6Net::new_assert(
                    Ipv6Addr::new(0xfd72, 0x6875, 0x6d62, v6, 0, 0, 0, 0),
                    64,
                ))
                .into(),
            ]
        };
        Self { external: pair(241, 0x241), service: pair(242, 0x242) }
    }
}

impl AliasPrefixes {
    /// Refuses a prefix that lies in a special range, whatever the Service ranges turn out to be.
    pub fn validate(&self) -> Result<(), AliasError> {
        let mut prefixes = self.external.iter().chain(&self.service);
        prefixes
            .try_for_each(|prefix| refuse_special(**prefix, |special| special.contains(&**prefix)))
    }

    /// The external and Service prefixes for the family of `range`.
    pub(crate) fn of_family(&self, range: IpNet) -> Option<[IpNet; 2]> {
        let last = |prefixes: &[Cidr]| {
            prefixes.iter().map(|p| **p).rfind(|p| p.addr().is_ipv4() == range.addr().is_ipv4())
        };
        Some([last(&self.external)?, last(&self.service)?])
    }

    /// The aliases of Service ranges that do not overlap.
    pub(crate) fn ranges(&self, service_ranges: &[IpNet]) -> Result<Vec<AliasRange>, AliasError> {
        let mut made: Vec<AliasRange> = Vec::new();
        for &real in service_ranges {
            let Some(prefixes @ [external, service]) = self.of_family(real) else { continue };
            if overlap(external, service) {
                let user = format!("the Service alias prefix {service}");
                return Err(AliasError::InUse { prefix: external, user });
            }
            let image = |prefix: IpNet| {
                IpNet::new(replace_prefix(prefix, real.addr()), real.prefix_len())
                    .ok()
                    .filter(|_| prefix.prefix_len() <= real.prefix_len())
                    .ok_or(AliasError::TooSmall { prefix, range: real })
            };
            let new = AliasRange { real, external: image(external)?, service: image(service)? };
            for (prefix, aliases) in [(external, new.external), (service, new.service)] {
                refuse_special(prefix, |special| overlap(special, aliases))?;
            }
            for old in &made {
                let overlapping =
                    [overlap(old.external, new.external), overlap(old.service, new.service)];
                if let Some((prefix, _)) =
                    prefixes.iter().zip(overlapping).find(|(_, overlaps)| *overlaps)
                {
                    return Err(AliasError::Ambiguous(old.real, real, *prefix));
                }
            }
            made.push(new);
        }
        Ok(made)
    }
}

fn refuse_special(prefix: IpNet, is_hit: impl Fn(IpNet) -> bool) -> Result<(), AliasError> {
    match SPECIAL_RANGES.iter().find(|(range, _)| range.parse().is_ok_and(&is_hit)) {
        Some((range, what)) => Err(AliasError::InUse { prefix, user: format!("{what}, {range}") }),
        None => Ok(()),
    }
}

/// `address` with its leading bits replaced by those of `prefix`.
pub(crate) fn replace_prefix(prefix: IpNet, address: IpAddr) -> IpAddr {
    match (prefix, address) {
        (IpNet::V4(p), IpAddr::V4(a)) => (p.network() | (a & p.hostmask())).into(),
        (IpNet::V6(p), IpAddr::V6(a)) => (p.network() | (a & p.hostmask())).into(),
        _ => address,
    }
}

/// Whether two networks have an address in common.
pub fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(prefixes: &AliasPrefixes, real: &[&str]) -> Result<Vec<AliasRange>, AliasError> {
        prefixes.ranges(&real.iter().map(|net| net.parse().unwrap()).collect::<Vec<_>>())
    }

    #[test]
    fn an_alias_keeps_the_low_bits() {
        let made =
            ranges(&AliasPrefixes::default(), &["10.96.0.0/12", "fd00:10::1:0/112"]).unwrap();
        assert_eq!(made[0].external.to_string(), "241.96.0.0/12");
        assert_eq!(made[0].service.to_string(), "242.96.0.0/12");
        assert_eq!(made[1].external.to_string(), "fd72:6875:6d62:241::1:0/112");
    }

    #[test]
    fn no_alias_is_in_a_special_range() {
        let with = |prefix: &str| {
            let mut prefixes = AliasPrefixes::default();
            prefixes.service.push(prefix.parse().unwrap());
            prefixes
        };
        for prefix in [
            "0.0.0.0/8",
            "127.0.0.0/8",
            "127.1.0.0/16",
            "169.254.0.0/16",
            "232.0.0.0/8",
            "fe80::/64",
            "ff02::/64",
            "64:ff9b::/96",
        ] {
            assert!(with(prefix).validate().is_err(), "{prefix}");
        }
        for prefix in ["126.0.0.0/7", "169.0.0.0/8", "255.0.0.0/8"] {
            assert!(ranges(&with(prefix), &["11.254.0.0/15"]).is_err(), "{prefix}");
        }
        for prefix in ["100.64.0.0/10", "198.18.0.0/15", "255.0.0.0/8"] {
            assert!(
                with(prefix).validate().is_ok() && ranges(&with(prefix), &["10.0.0.0/16"]).is_ok()
            );
        }
    }

    #[test]
    fn two_ranges_never_share_an_alias() {
        let error = ranges(&AliasPrefixes::default(), &["10.16.0.0/16", "172.16.0.0/20"]);
        assert!(matches!(error, Err(AliasError::Ambiguous(..))), "{error:?}");
    }

    #[test]
    fn a_prefix_must_hold_the_range_and_differ_from_the_other() {
        for (prefix, cause) in [("198.18.0.0/17", "too small"), ("242.0.0.0/9", "overlaps")] {
            let mut prefixes = AliasPrefixes::default();
            prefixes.external.push(prefix.parse().unwrap());
            let error = ranges(&prefixes, &["10.0.0.0/16"]).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
