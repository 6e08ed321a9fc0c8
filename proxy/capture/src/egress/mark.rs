//! The marks of egress flows, which are the only ones that rhumb uses on the node.
//!
//! A flow has its mark for life. A packet has it only for the route lookup, and loses it again before the node's
//! filters run.

use crate::marks::Bits;

/// Every bit but kube-proxy's two and the one of AWS's network plugin, which must survive the route lookup.
pub(super) const OWN_BITS: u32 = !0xc080;
/// The five highest bits tell these marks from any other.
pub(super) const ANY: Bits = Bits { mask: 0xf800_0000, value: 0x7000_0000 };
/// A packet that has none of these marks.
pub(super) const NONE: Bits = Bits { mask: OWN_BITS, value: 0 };
/// Cilium routes a packet to its proxy or to IPsec if the mark has one of these under the mask. Its rules come before
/// ours.
const CILIUM_MARKS: [u32; 5] = [0x200, 0xa00, 0xb00, 0xd00, 0xe00];
const CILIUM_MASK: u32 = 0xf00;
const KIND_SHIFT: u32 = 24;

/// What a mark says of its flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MarkKind {
    /// It goes through a tunnel to a gateway.
    Tunnel = 1,
    /// It has come through a tunnel to this gateway.
    Served,
    /// It is from a pod on the gateway itself.
    Local,
    /// It is routed to a next hop.
    NextHop,
    /// It has no way out.
    Refused,
    /// Marks no flow, and only names the count of those that would have borrowed a source address.
    Borrowed,
    /// Marks no flow, but a packet of the node's own that is entering a tunnel. No program can mark its own so without
    /// privileges.
    Encapsulated,
}

/// A kind, and the number of a policy or of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EgressMark(u32);

impl MarkKind {
    /// The mark of this kind with a number under [`EgressMark::NUMBERS`].
    pub fn with(self, number: u32) -> EgressMark {
        // The number's bits go around those that are not ours.
        let (low, middle, high) = (number & 0x7f, number >> 7 & 0x3f, number >> 13 & 0xff);
        EgressMark(self.bits().value | high << 16 | middle << 8 | low)
    }

    /// What every mark of this kind has.
    pub(super) fn bits(self) -> Bits {
        Bits { mask: 0xff << KIND_SHIFT, value: ANY.value | (self as u32) << KIND_SHIFT }
    }
}

impl EgressMark {
    /// How many numbers there are.
    pub const NUMBERS: u32 = 1 << 21;

    /// Whether another program's routing rules would take the marks that have this number.
    pub fn is_reserved(number: u32) -> bool {
        CILIUM_MARKS.contains(&(MarkKind::Tunnel.with(number).0 & CILIUM_MASK))
    }

    /// None if a mark from the kernel is not one of these.
    pub(super) fn parse(mark: u32) -> Option<Self> {
        (mark & ANY.mask == ANY.value).then_some(Self(mark & OWN_BITS))
    }

    /// As `SO_MARK` takes it. It also numbers the routing table.
    pub fn value(self) -> u32 {
        self.0
    }

    /// Whether it is of this kind.
    pub fn is(self, kind: MarkKind) -> bool {
        self.0 & kind.bits().mask == kind.bits().value
    }

    pub(super) fn bits(self) -> Bits {
        Bits { mask: OWN_BITS, value: self.0 }
    }

    /// The name of its nftables counter.
    pub(super) fn counter(self) -> String {
        format!("mark_{:x}", self.0)
    }

    /// The reverse of [`Self::counter`].
    pub(super) fn of_counter(name: &str) -> Option<Self> {
        Self::parse(u32::from_str_radix(name.strip_prefix("mark_")?, 16).ok()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_has_a_mark_of_its_own_that_leaves_other_programs_bits_alone() {
        let marks = (0..EgressMark::NUMBERS).map(|number| MarkKind::Served.with(number));
        assert!(marks.clone().is_sorted_by(|a, b| a < b));
        assert!(marks.into_iter().all(|mark| {
            mark.is(MarkKind::Served) && EgressMark::parse(mark.value() | !OWN_BITS) == Some(mark)
        }));
    }
}
