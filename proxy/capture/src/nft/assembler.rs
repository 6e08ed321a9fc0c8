//! Writes single nftables expressions, as netlink-bindings' typed attributes.
//!
//! The kernel runs a rule as a small program: load something into a register, compare it, and act. Each
//! method here is one such instruction. Unless it takes a register, it works on [`REGISTER`].
//! [`super::raw_expression`] has the rest.

use std::net::{IpAddr, SocketAddr};

use netlink_bindings::nftables::{
    CmpOps, CtDirection, CtKeys, FibFlags, MetaKeys, NatRangeFlags, NumgenTypes, PushExprAttrs,
    PushExprListAttrs, Registers, RejectInetCode, RejectTypes, VerdictCode,
};

use super::{
    packet_field::{
        Field, ICMPV6_CHECKSUM, IPV4_CHECKSUM, IPV4_TTL, IPV6_HOP_LIMIT, QUOTED_IPV4_CHECKSUM,
        QUOTED_IPV4_SOURCE, QUOTED_IPV6_SOURCE, TCP_CHECKSUM,
    },
    table::Family,
};
use crate::netlink::request::octets;

/// The first 32-bit register. A value takes as many as it needs from here.
pub(crate) const REGISTER: u32 = Registers::Reg3200 as u32;
/// The first register beyond an IPv6 address.
const PORT_REGISTER: u32 = Registers::Reg3204 as u32;

// From `linux/netfilter/nf_tables.h`. netlink-bindings' numbers for `FibResult` are not the kernel's.
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const NFT_PAYLOAD_L4CSUM_PSEUDOHDR: u32 = 1;

/// Appends expressions to one rule, for one address family.
pub(crate) struct Assembler<'a> {
    out: &'a mut Vec<u8>,
    pub(super) family: Family,
}

impl<'a> Assembler<'a> {
    pub(crate) fn new(out: &'a mut Vec<u8>, family: Family) -> Self {
        Self { out, family }
    }

    pub(crate) fn constant(&mut self, register: u32, value: &[u8]) -> &mut Self {
        self.expression()
            .nested_data_immediate()
            .push_dreg(register)
            .nested_data()
            .push_value(value);
        self
    }

    pub(crate) fn load(&mut self, field: Field, register: u32) -> &mut Self {
        self.expression()
            .nested_data_payload()
            .push_dreg(register)
            .push_base(field.header as u32)
            .push_offset(field.offset)
            .push_len(field.length);
        self
    }

    pub(crate) fn load_destination(&mut self) -> &mut Self {
        self.load(Field::destination(self.family), REGISTER);
        self
    }

    pub(crate) fn load_source(&mut self) -> &mut Self {
        self.load(Field::source(self.family), REGISTER)
    }

    pub(crate) fn load_quoted_source(&mut self) -> &mut Self {
        self.load(self.family.pick(QUOTED_IPV4_SOURCE, QUOTED_IPV6_SOURCE), REGISTER)
    }

    pub(crate) fn load_hop_limit(&mut self, register: u32) -> &mut Self {
        self.load(self.family.pick(IPV4_TTL, IPV6_HOP_LIMIT), register)
    }

    pub(crate) fn load_meta(&mut self, key: MetaKeys, register: u32) -> &mut Self {
        self.expression().nested_data_meta().push_dreg(register).push_key(key as u32);
        self
    }

    pub(crate) fn load_ct(&mut self, key: CtKeys) -> &mut Self {
        self.expression().nested_data_ct().push_dreg(REGISTER).push_key(key as u32);
        self
    }

    /// Loads what conntrack has for the flow's original direction.
    pub(crate) fn load_original_ct(&mut self, key: CtKeys) -> &mut Self {
        self.load_original_ct_into(key, REGISTER)
    }

    pub(crate) fn load_original_ct_into(&mut self, key: CtKeys, register: u32) -> &mut Self {
        self.expression()
            .nested_data_ct()
            .push_dreg(register)
            .push_key(key as u32)
            .push_direction(CtDirection::Original as u8);
        self
    }

    /// Loads what the routing table says that the destination is, such as `RTN_LOCAL`.
    pub(crate) fn load_address_type(&mut self) -> &mut Self {
        self.expression()
            .nested_data_fib()
            .push_dreg(REGISTER)
            .push_result(NFT_FIB_RESULT_ADDRTYPE)
            .push_flags(FibFlags::Daddr as u32);
        self
    }

    pub(crate) fn load_random(&mut self, below: u32) -> &mut Self {
        // netlink-bindings writes this one register in the host's byte order, and the kernel wants the
        // network's.
        self.expression()
            .nested_data_numgen()
            .push_dreg(REGISTER.to_be())
            .push_modulus(below)
            .push_type(NumgenTypes::Random as u32);
        self
    }

    pub(crate) fn mask(&mut self, and: &[u8], xor: &[u8]) -> &mut Self {
        self.expression()
            .nested_data_bitwise()
            .push_sreg(REGISTER)
            .push_dreg(REGISTER)
            .push_len(and.len() as u32)
            .nested_mask()
            .push_value(and)
            .end_nested()
            .nested_xor()
            .push_value(xor);
        self
    }

    /// The rule goes on only if the comparison holds.
    pub(crate) fn compare(&mut self, operator: CmpOps, value: &[u8]) -> &mut Self {
        self.expression()
            .nested_data_cmp()
            .push_sreg(REGISTER)
            .push_op(operator as u32)
            .nested_data()
            .push_value(value);
        self
    }

    pub(crate) fn equals(&mut self, value: &[u8]) -> &mut Self {
        self.compare(CmpOps::Eq, value)
    }

    pub(crate) fn differs(&mut self, value: &[u8]) -> &mut Self {
        self.compare(CmpOps::Neq, value)
    }

    pub(crate) fn accept(&mut self) -> &mut Self {
        self.verdict(VerdictCode::Accept)
    }

    pub(crate) fn set_mark(&mut self, mark: u32) -> &mut Self {
        self.constant(REGISTER, &mark.to_ne_bytes()).store_mark()
    }

    pub(crate) fn store_mark(&mut self) -> &mut Self {
        self.expression().nested_data_meta().push_key(MetaKeys::Mark as u32).push_sreg(REGISTER);
        self
    }

    pub(crate) fn set_ct_mark(&mut self, mark: u32) -> &mut Self {
        self.constant(REGISTER, &mark.to_ne_bytes()).store_ct_mark()
    }

    pub(crate) fn store_ct_mark(&mut self) -> &mut Self {
        self.expression().nested_data_ct().push_key(CtKeys::Mark as u32).push_sreg(REGISTER);
        self
    }

    pub(crate) fn set_original_zone(&mut self, zone: u16) -> &mut Self {
        self.constant(REGISTER, &zone.to_ne_bytes());
        self.expression()
            .nested_data_ct()
            .push_key(CtKeys::Zone as u32)
            .push_direction(CtDirection::Original as u8)
            .push_sreg(REGISTER);
        self
    }

    pub(crate) fn store_in_tcp_header(&mut self, field: Field) -> &mut Self {
        self.store(field, Some(TCP_CHECKSUM), 0);
        self
    }

    /// Rewrites the packet itself, unknown to conntrack.
    pub(crate) fn store_destination(&mut self) -> &mut Self {
        self.store_address(Field::destination(self.family))
    }

    /// Likewise.
    pub(crate) fn store_source(&mut self) -> &mut Self {
        self.store_address(Field::source(self.family))
    }

    /// Likewise. Correcting a quoted IPv4 header's checksum keeps the ICMP message's right too.
    pub(crate) fn store_quoted_source(&mut self) -> &mut Self {
        let (field, checksum) = self.family.pick(
            (QUOTED_IPV4_SOURCE, QUOTED_IPV4_CHECKSUM),
            (QUOTED_IPV6_SOURCE, ICMPV6_CHECKSUM),
        );
        self.store(field, Some(checksum), 0);
        self
    }

    fn store_address(&mut self, field: Field) -> &mut Self {
        // IPv6 has no header checksum. The transport's checksum covers the address in both families.
        let checksum = self.family.pick(Some(IPV4_CHECKSUM), None);
        self.store(field, checksum, NFT_PAYLOAD_L4CSUM_PSEUDOHDR);
        self
    }

    pub(crate) fn log(&mut self, group: u16) -> &mut Self {
        self.expression().nested_data_log().push_group(group);
        self
    }

    pub(crate) fn log_as(&mut self, group: u16, prefix: &str) -> &mut Self {
        self.expression().nested_data_log().push_group(group).push_prefix_bytes(prefix.as_bytes());
        self
    }

    pub(crate) fn verdict(&mut self, code: VerdictCode) -> &mut Self {
        self.expression()
            .nested_data_immediate()
            .push_dreg(Registers::RegVerdict as u32)
            .nested_data()
            .nested_verdict()
            .push_code(code as u32);
        self
    }

    pub(crate) fn go_to(&mut self, chain: &str) -> &mut Self {
        self.expression()
            .nested_data_immediate()
            .push_dreg(Registers::RegVerdict as u32)
            .nested_data()
            .nested_verdict()
            .push_code(VerdictCode::Goto as u32)
            .push_chain_bytes(chain.as_bytes());
        self
    }

    pub(crate) fn reject_with_reset(&mut self) -> &mut Self {
        self.expression().nested_data_reject().push_type(RejectTypes::TcpRst as u32);
        self
    }

    pub(crate) fn reject_as_unreachable(&mut self) -> &mut Self {
        self.expression()
            .nested_data_reject()
            .push_type(RejectTypes::IcmpxUnreach as u32)
            .push_icmp_code(RejectInetCode::IcmpxPortUnreach as u8);
        self
    }

    /// Translates the destination to the loaded address, and keeps the port.
    pub(crate) fn dnat_to_register(&mut self) -> &mut Self {
        let family = self.family.number().into();
        self.expression()
            .nested_data_nat()
            .push_type(libc::NFT_NAT_DNAT as u32)
            .push_family(family)
            .push_reg_addr_min(REGISTER);
        self
    }

    pub(crate) fn dnat_to(&mut self, to: SocketAddr) -> &mut Self {
        let family = self.family.number().into();
        self.load_socket_address(to);
        self.expression()
            .nested_data_nat()
            .push_type(libc::NFT_NAT_DNAT as u32)
            .push_family(family)
            .push_reg_addr_min(REGISTER)
            .push_reg_proto_min(PORT_REGISTER)
            .push_flags(NatRangeFlags::ProtoSpecified as u32);
        self
    }

    /// It picks the port at random, for the reason that [`Self::masquerade`] does.
    pub(crate) fn snat_to(&mut self, address: IpAddr) -> &mut Self {
        let family = self.family.number().into();
        self.constant(REGISTER, &octets(address));
        self.expression()
            .nested_data_nat()
            .push_type(libc::NFT_NAT_SNAT as u32)
            .push_family(family)
            .push_reg_addr_min(REGISTER)
            .push_flags(NatRangeFlags::ProtoRandomFully as u32);
        self
    }

    pub(crate) fn tproxy(&mut self, to: SocketAddr) -> &mut Self {
        let family = self.family.number().into();
        self.load_socket_address(to);
        self.expression()
            .nested_data_tproxy()
            .push_family(family)
            .push_reg_addr(REGISTER)
            .push_reg_port(PORT_REGISTER);
        self
    }

    fn load_socket_address(&mut self, address: SocketAddr) {
        self.constant(REGISTER, &octets(address.ip()));
        self.constant(PORT_REGISTER, &address.port().to_be_bytes());
    }

    /// Writes the register over a field of the packet, and corrects `checksum`.
    fn store(&mut self, field: Field, checksum: Option<Field>, checksum_flags: u32) {
        let checksum_type = match checksum {
            Some(_) => libc::NFT_PAYLOAD_CSUM_INET,
            None => libc::NFT_PAYLOAD_CSUM_NONE,
        };
        self.expression()
            .nested_data_payload()
            .push_sreg(REGISTER)
            .push_base(field.header as u32)
            .push_offset(field.offset)
            .push_len(field.length)
            .push_csum_type(checksum_type as u32)
            .push_csum_offset(checksum.map_or(0, |checksum| checksum.offset))
            .push_csum_flags(checksum_flags);
    }

    /// Starts the next expression. It is complete once the returned builder is dropped.
    pub(super) fn expression(&mut self) -> PushExprAttrs<PushExprListAttrs<&mut Vec<u8>>> {
        PushExprListAttrs::new(&mut *self.out).nested_elem()
    }
}
