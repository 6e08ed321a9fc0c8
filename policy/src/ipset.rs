//! Sets of addresses of both families.
//!
//! Exclusions and masquerade are worked out as an [`IpSet`], which then becomes a set in nftables.

use std::{
    cmp::Ordering,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
    sync::Arc,
};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

/// A set of addresses, held as sorted ranges that neither overlap nor touch.
///
/// A clone shares the ranges, and is compared or intersected with its original in constant time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct IpSet(Arc<Vec<(IpAddr, IpAddr)>>);

impl IpSet {
    /// Whether the set has no address.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `address` is in the set.
    pub fn contains(&self, address: IpAddr) -> bool {
        let index = self.0.partition_point(|(_, last)| *last < address);
        self.0.get(index).is_some_and(|(first, _)| *first <= address)
    }

    /// The ranges in order. None spans both families.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<IpAddr>> + '_ {
        self.0.iter().map(|&(first, last)| first..=last)
    }

    /// The fewest CIDRs that make up the set.
    pub fn cidrs(&self) -> Vec<crate::Cidr> {
        let nets = self.0.iter().filter_map(|range| match *range {
            (IpAddr::V4(first), IpAddr::V4(last)) => {
                Some(IpSubnets::V4(Ipv4Subnets::new(first, last, 0)))
            }
            (IpAddr::V6(first), IpAddr::V6(last)) => {
                Some(IpSubnets::V6(Ipv6Subnets::new(first, last, 0)))
            }
            _ => None,
        });
        nets.flatten().map(Into::into).collect()
    }

    /// The addresses in either set.
    pub fn union(&self, other: &Self) -> Self {
        Self::union_of([self.clone(), other.clone()])
    }

    /// The addresses in any of the sets. It sorts once, where a chain of unions would sort for each.
    pub fn union_of(sets: impl IntoIterator<Item = Self>) -> Self {
        let mut ranges = Vec::new();
        sets.into_iter().for_each(|set| ranges.extend_from_slice(&set.0));
        Self::normalised(ranges)
    }

    /// The addresses in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        if self == other { self.clone() } else { self.without(&self.without(other)) }
    }

    /// The addresses of this set that `other` lacks.
    pub fn without(&self, other: &Self) -> Self {
        let mut kept = Vec::new();
        for &(first, last) in self.0.iter() {
            let mut rest = Some(first);
            let from = other.0.partition_point(|(_, end)| *end < first);
            for &(start, end) in other.0[from..].iter().take_while(|(start, _)| *start <= last) {
                kept.extend(rest.zip(step(start, -1)).filter(|(from, to)| from <= to));
                rest = step(end, 1);
            }
            kept.extend(rest.filter(|from| *from <= last).map(|from| (from, last)));
        }
        Self(kept.into())
    }

    fn normalised(mut ranges: Vec<(IpAddr, IpAddr)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1 || step(kept.1, 1) == Some(next.0);
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        Self(ranges.into())
    }
}

impl Ord for IpSet {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { self.0.cmp(&other.0) }
    }
}

impl PartialOrd for IpSet {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromIterator<IpNet> for IpSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(nets: I) -> Self {
        Self::normalised(nets.into_iter().map(|net| (net.network(), net.broadcast())).collect())
    }
}

impl From<IpNet> for IpSet {
    fn from(net: IpNet) -> Self {
        Self::from_iter([net])
    }
}

/// The neighbouring address, unless that would leave the family.
fn step(address: IpAddr, by: i8) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(a) => Ipv4Addr::from(a.to_bits().checked_add_signed(by.into())?).into(),
        IpAddr::V6(a) => Ipv6Addr::from(a.to_bits().checked_add_signed(by.into())?).into(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Sixteen addresses at each end of each family, where stepping overflows.
    fn address(index: u8) -> IpAddr {
        let low = index % 16;
        match index / 16 {
            0 => Ipv4Addr::from(u32::from(low)).into(),
            1 => Ipv4Addr::from(u32::MAX - u32::from(low)).into(),
            2 => Ipv6Addr::from(u128::from(low)).into(),
            _ => Ipv6Addr::from(u128::MAX - u128::from(low)).into(),
        }
    }

    fn nets() -> impl Strategy<Value = Vec<IpNet>> {
        let net = (0..64u8, 0..5u8).prop_map(|(index, bits)| {
            let host = IpNet::from(address(index));
            IpNet::new(host.addr(), host.max_prefix_len() - bits).unwrap().trunc()
        });
        prop::collection::vec(net, 0..10)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn set_algebra_agrees_with_lists(a in nets(), b in nets()) {
            let (x, y) = (IpSet::from_iter(a.clone()), IpSet::from_iter(b.clone()));
            for ip in (0..64).map(address) {
                let [in_a, in_b] = [&a, &b].map(|nets| nets.iter().any(|net| net.contains(&ip)));
                prop_assert_eq!(x.union(&y).contains(ip), in_a || in_b);
                prop_assert_eq!(x.intersection(&y).contains(ip), in_a && in_b);
                prop_assert_eq!(x.without(&y).contains(ip), in_a && !in_b);
            }
            prop_assert_eq!(&x.cidrs().iter().map(|cidr| **cidr).collect::<IpSet>(), &x);
            prop_assert_eq!(x.without(&y).union(&x.intersection(&y)), x);
        }
    }
}
