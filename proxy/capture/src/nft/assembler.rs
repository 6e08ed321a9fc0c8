//! Writes single nftables expressions, as netlink-bindings' typed attributes.
//!
//! The kernel runs a rule as a small program: load something into a register, compare it, and act. Each
//! method here is one such instruction. Unless it takes a register, it works on [`REGISTER`].

use std::{
    ffi::CStr,
    net::{IpAddr, SocketAddr},
    os::fd::RawFd,
};

use netlink_bindings::{
    nftables::{
        CmpOps, CtDirection, CtKeys, FibFlags, MetaKeys, NatRangeFlags, NumgenTypes, PayloadBase,
        PushExprAttrs, PushExprListAttrs, PushExprMasqAttrs, Registers, RejectInetCode,
        RejectTypes, VerdictCode,
    },
    traits::Pusher,
    utils::{finalize_nested_header, push_nested_header},
};

use super::table::Family;
use crate::netlink::request::{Request, octets};

/// The first 32-bit register. A value takes as many as it needs from here.
pub(crate) const REGISTER: u32 = Registers::Reg3200 as u32;
/// The first register beyond an IPv6 address.
const PORT_REGISTER: u32 = Registers::Reg3204 as u32;

// netlink-bindings has no `redir`, `exthdr`, `match`, `limit`, `dynset`, `rt` or `objref`, and its numbers for `lookup`'s registers
// and for `FibResult` are not the kernel's. These are from `linux/netfilter/nf_tables.h`.
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_DYNSET_SET_NAME: u16 = 1;
const NFTA_DYNSET_OP: u16 = 3;
const NFTA_DYNSET_SREG_KEY: u16 = 4;
const NFTA_DYNSET_TIMEOUT: u16 = 6;
const NFTA_DYNSET_EXPR: u16 = 7;
const NFTA_LOOKUP_SET: u16 = 1;
const NFTA_LOOKUP_SREG: u16 = 2;
const NFTA_LOOKUP_FLAGS: u16 = 5;
const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;
const NFTA_REDIR_FLAGS: u16 = 3;
const NFTA_LIMIT_RATE: u16 = 1;
const NFTA_LIMIT_UNIT: u16 = 2;
const NFTA_LIMIT_BURST: u16 = 3;
const NFTA_EXTHDR_DREG: u16 = 1;
const NFTA_EXTHDR_TYPE: u16 = 2;
const NFTA_EXTHDR_OFFSET: u16 = 3;
const NFTA_EXTHDR_LEN: u16 = 4;
const NFTA_EXTHDR_FLAGS: u16 = 5;
const NFTA_EXTHDR_OP: u16 = 6;
const NFTA_EXTHDR_SREG: u16 = 7;
const NFTA_RT_DREG: u16 = 1;
const NFTA_RT_KEY: u16 = 2;
const NFT_RT_NEXTHOP4: u32 = 1;
const NFT_RT_NEXTHOP6: u32 = 2;
const NFT_RT_TCPMSS: u32 = 3;
const NFTA_BYTEORDER_SREG: u16 = 1;
const NFTA_BYTEORDER_DREG: u16 = 2;
const NFTA_BYTEORDER_OP: u16 = 3;
const NFTA_BYTEORDER_LEN: u16 = 4;
const NFTA_BYTEORDER_SIZE: u16 = 5;
const NFTA_OBJREF_IMM_TYPE: u16 = 1;
const NFTA_OBJREF_IMM_NAME: u16 = 2;
pub(crate) const NFT_OBJECT_COUNTER: u32 = 1;
const NFTA_MATCH_NAME: u16 = 1;
const NFTA_MATCH_REV: u16 = 2;
const NFTA_MATCH_INFO: u16 = 3;
const NFT_EXTHDR_F_PRESENT: u32 = 1;
const NFT_EXTHDR_OP_TCPOPT: u32 = 1;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const NFT_PAYLOAD_L4CSUM_PSEUDOHDR: u32 = 1;

const TCP_OPTION_MSS: u8 = 2;

// These two are from `linux/netfilter/xt_bpf.h`.
const XT_BPF_MODE_FD_ELF: u16 = 2;
const XT_BPF_INFO_V1_BYTES: usize = 528;

/// Some bytes of a packet's headers.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    header: PayloadBase,
    offset: u32,
    length: u32,
}

/// The two bytes that hold the DSCP, in either family.
pub(crate) const TRAFFIC_CLASS: Field = Field::network(0, 2);
const IPV4_SOURCE: Field = Field::network(12, 4);
const IPV6_SOURCE: Field = Field::network(8, 16);
const IPV4_DESTINATION: Field = Field::network(16, 4);
const IPV6_DESTINATION: Field = Field::network(24, 16);
const IPV4_TTL: Field = Field::network(8, 1);
const IPV6_HOP_LIMIT: Field = Field::network(7, 1);
const IPV4_CHECKSUM: Field = Field::network(10, 2);
pub(crate) const SOURCE_PORT: Field = Field::transport(0, 2);
pub(crate) const DESTINATION_PORT: Field = Field::transport(2, 2);
pub(crate) const TCP_ACKNOWLEDGEMENT: Field = Field::transport(8, 4);
/// The byte whose upper half is the TCP header's length, in units of four bytes.
pub(crate) const TCP_DATA_OFFSET: Field = Field::transport(12, 1);
pub(crate) const TCP_FLAGS: Field = Field::transport(13, 1);
/// The four bytes that have the flags as their second.
pub(crate) const TCP_FLAGS_WORD: Field = Field::transport(12, 4);
pub(crate) const TCP_WINDOW: Field = Field::transport(14, 2);
const TCP_CHECKSUM: Field = Field::transport(16, 2);
pub(crate) const ICMP_TYPE: Field = Field::transport(0, 1);
const ICMPV6_CHECKSUM: Field = Field::transport(2, 2);
// These are in the IP header that an ICMP error quotes, after its own eight bytes.
const QUOTED_IPV4_SOURCE: Field = Field::transport(8 + 12, 4);
const QUOTED_IPV4_CHECKSUM: Field = Field::transport(8 + 10, 2);
const QUOTED_IPV6_SOURCE: Field = Field::transport(8 + 8, 16);
/// `ANCOUNT`, in a DNS message that follows a UDP header.
pub(crate) const DNS_ANSWER_COUNT: Field = Field::transport(14, 2);

impl Field {
    pub(crate) fn source(family: Family) -> Self {
        family.pick(IPV4_SOURCE, IPV6_SOURCE)
    }

    pub(crate) fn destination(family: Family) -> Self {
        family.pick(IPV4_DESTINATION, IPV6_DESTINATION)
    }

    const fn network(offset: u32, length: u32) -> Self {
        Self { header: PayloadBase::NetworkHeader, offset, length }
    }

    const fn transport(offset: u32, length: u32) -> Self {
        Self { header: PayloadBase::TransportHeader, offset, length }
    }
}

/// Appends expressions to one rule, for one address family.
pub(crate) struct Assembler<'a> {
    out: &'a mut Vec<u8>,
    family: Family,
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

    /// Loads one byte, which is 1 if the packet has this TCP option.
    pub(crate) fn load_has_tcp_option(&mut self, kind: u8) -> &mut Self {
        let mut data = Request::default();
        data.bytes(NFTA_EXTHDR_DREG, &REGISTER.to_be_bytes());
        data.bytes(NFTA_EXTHDR_TYPE, &[kind]);
        data.bytes(NFTA_EXTHDR_OFFSET, &0u32.to_be_bytes());
        data.bytes(NFTA_EXTHDR_LEN, &1u32.to_be_bytes());
        data.bytes(NFTA_EXTHDR_FLAGS, &NFT_EXTHDR_F_PRESENT.to_be_bytes());
        data.bytes(NFTA_EXTHDR_OP, &NFT_EXTHDR_OP_TCPOPT.to_be_bytes());
        self.untyped(c"exthdr", data.as_bytes());
        self
    }

    pub(crate) fn load_next_hop(&mut self) -> &mut Self {
        self.load_from_route(self.family.pick(NFT_RT_NEXTHOP4, NFT_RT_NEXTHOP6))
    }

    /// Turns the loaded number, of this many bytes, into one that compares by its size.
    pub(crate) fn make_big_endian(&mut self, bytes: u32) -> &mut Self {
        let mut data = Request::default();
        for (attribute, value) in [
            (NFTA_BYTEORDER_SREG, REGISTER),
            (NFTA_BYTEORDER_DREG, REGISTER),
            (NFTA_BYTEORDER_OP, libc::NFT_BYTEORDER_HTON as u32),
            (NFTA_BYTEORDER_LEN, bytes),
            (NFTA_BYTEORDER_SIZE, bytes),
        ] {
            data.bytes(attribute, &value.to_be_bytes());
        }
        self.untyped(c"byteorder", data.as_bytes());
        self
    }

    /// Lowers a SYN's maximum segment size to what its routes carry. The kernel never raises it.
    pub(crate) fn clamp_segment_size(&mut self) -> &mut Self {
        let mut store = Request::default();
        store.bytes(NFTA_EXTHDR_TYPE, &[TCP_OPTION_MSS]);
        for (attribute, value) in [
            (NFTA_EXTHDR_SREG, REGISTER),
            (NFTA_EXTHDR_OFFSET, 2),
            (NFTA_EXTHDR_LEN, 2),
            (NFTA_EXTHDR_OP, NFT_EXTHDR_OP_TCPOPT),
        ] {
            store.bytes(attribute, &value.to_be_bytes());
        }
        self.load_from_route(NFT_RT_TCPMSS).make_big_endian(2);
        self.untyped(c"exthdr", store.as_bytes());
        self
    }

    pub(crate) fn count_as(&mut self, counter: &str) -> &mut Self {
        let mut data = Request::default();
        data.bytes(NFTA_OBJREF_IMM_TYPE, &NFT_OBJECT_COUNTER.to_be_bytes());
        data.text(NFTA_OBJREF_IMM_NAME, counter);
        self.untyped(c"objref", data.as_bytes());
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

    /// The rule goes on only if the loaded key is in the set.
    pub(crate) fn lookup(&mut self, set: &str) -> &mut Self {
        self.lookup_with_flags(set, 0)
    }

    /// The rule goes on only if the loaded key is not in the set.
    pub(crate) fn lookup_absent(&mut self, set: &str) -> &mut Self {
        self.lookup_with_flags(set, libc::NFT_LOOKUP_F_INV as u32)
    }

    /// Adds the loaded key to the set or renews it there, and counts the packet against it.
    pub(crate) fn count_in(&mut self, set: &str) -> &mut Self {
        self.update_in(set, |data| {
            data.nested(NFTA_DYNSET_EXPR, |each| each.text(NFTA_EXPR_NAME, "counter"))
        })
    }

    /// Adds or renews the loaded key likewise. The rule goes on at most this often for each key.
    pub(crate) fn limit_in(&mut self, set: &str, per_second: u32) -> &mut Self {
        self.update_in(set, |data| {
            data.nested(NFTA_DYNSET_EXPR, |each| {
                each.text(NFTA_EXPR_NAME, "limit")
                    .nested(NFTA_EXPR_DATA, |data| data.raw(limit(per_second).as_bytes()))
            })
        })
    }

    /// Adds or renews the loaded key, for this long.
    pub(crate) fn remember_in(&mut self, set: &str, milliseconds: u64) -> &mut Self {
        self.update_in(set, |data| data.bytes(NFTA_DYNSET_TIMEOUT, &milliseconds.to_be_bytes()))
    }

    /// The rule goes on only if this BPF program does not return 0. The rule keeps the program loaded.
    pub(crate) fn run_program(&mut self, program: RawFd) -> &mut Self {
        let mut info = [0; XT_BPF_INFO_V1_BYTES];
        info[..2].copy_from_slice(&XT_BPF_MODE_FD_ELF.to_ne_bytes());
        info[4..8].copy_from_slice(&program.to_ne_bytes());
        let mut data = Request::default();
        data.text(NFTA_MATCH_NAME, "bpf");
        data.bytes(NFTA_MATCH_REV, &1u32.to_be_bytes());
        data.bytes(NFTA_MATCH_INFO, &info);
        self.untyped(c"match", data.as_bytes());
        self
    }

    /// The rule goes on at most this often.
    pub(crate) fn limit(&mut self, per_second: u32) -> &mut Self {
        self.untyped(c"limit", limit(per_second).as_bytes());
        self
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

    pub(crate) fn notrack(&mut self) -> &mut Self {
        self.untyped(c"notrack", &[]);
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

    pub(crate) fn redirect(&mut self, port: u16) -> &mut Self {
        self.constant(REGISTER, &port.to_be_bytes());
        let mut data = Request::default();
        data.bytes(NFTA_REDIR_REG_PROTO_MIN, &REGISTER.to_be_bytes());
        data.bytes(NFTA_REDIR_FLAGS, &(NatRangeFlags::ProtoSpecified as u32).to_be_bytes());
        self.untyped(c"redir", data.as_bytes());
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

    pub(crate) fn masquerade(&mut self) -> &mut Self {
        // Sequential ports collide when many flows start at once, and the losers are dropped.
        let data =
            PushExprMasqAttrs::new(Vec::new()).push_flags(NatRangeFlags::ProtoRandomFully as u32);
        self.untyped(c"masq", &data.end_nested());
        self
    }

    /// Adds the loaded key to the set or renews it there. `more` adds to the expression's attributes.
    fn update_in(
        &mut self,
        set: &str,
        more: impl FnOnce(&mut Request) -> &mut Request,
    ) -> &mut Self {
        let mut data = Request::default();
        data.text(NFTA_DYNSET_SET_NAME, &self.family.set(set));
        data.bytes(NFTA_DYNSET_OP, &libc::NFT_DYNSET_OP_UPDATE.to_be_bytes());
        data.bytes(NFTA_DYNSET_SREG_KEY, &REGISTER.to_be_bytes());
        more(&mut data);
        self.untyped(c"dynset", data.as_bytes());
        self
    }

    fn load_from_route(&mut self, key: u32) -> &mut Self {
        let mut data = Request::default();
        data.bytes(NFTA_RT_DREG, &REGISTER.to_be_bytes());
        data.bytes(NFTA_RT_KEY, &key.to_be_bytes());
        self.untyped(c"rt", data.as_bytes());
        self
    }

    fn lookup_with_flags(&mut self, set: &str, flags: u32) -> &mut Self {
        let mut data = Request::default();
        data.text(NFTA_LOOKUP_SET, &self.family.set(set));
        data.bytes(NFTA_LOOKUP_SREG, &REGISTER.to_be_bytes());
        if flags != 0 {
            data.bytes(NFTA_LOOKUP_FLAGS, &flags.to_be_bytes());
        }
        self.untyped(c"lookup", data.as_bytes());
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
    fn expression(&mut self) -> PushExprAttrs<PushExprListAttrs<&mut Vec<u8>>> {
        PushExprListAttrs::new(&mut *self.out).nested_elem()
    }

    /// An expression that netlink-bindings has no builder for. `data` is its attributes.
    fn untyped(&mut self, name: &CStr, data: &[u8]) {
        let mut expression = self.expression().push_name(name);
        let out = expression.as_vec_mut();
        let start = push_nested_header(out, NFTA_EXPR_DATA);
        out.extend(data);
        finalize_nested_header(out, start);
    }
}

/// The attributes of a limit that allows a second's worth at once.
fn limit(per_second: u32) -> Request {
    let mut data = Request::default();
    data.bytes(NFTA_LIMIT_RATE, &u64::from(per_second).to_be_bytes());
    data.bytes(NFTA_LIMIT_UNIT, &1u64.to_be_bytes());
    data.bytes(NFTA_LIMIT_BURST, &per_second.to_be_bytes());
    data
}
