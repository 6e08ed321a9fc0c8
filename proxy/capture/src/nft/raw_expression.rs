//! The expressions that netlink-bindings has no builder for, or one with the wrong numbers, as it does for `lookup`.
//!
//! They are further methods of the [`Assembler`], and write their attributes one by one.

use std::{ffi::CStr, os::fd::RawFd};

use netlink_bindings::{
    nftables::{NatRangeFlags, PushExprMasqAttrs},
    traits::Pusher,
    utils::{finalize_nested_header, push_nested_header},
};

use super::assembler::{Assembler, REGISTER};
use crate::netlink::request::Request;

// From `linux/netfilter/nf_tables.h`.
const NFTA_EXPR_NAME: u16 = 1;
pub(super) const NFTA_EXPR_DATA: u16 = 2;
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

const TCP_OPTION_MSS: u8 = 2;

// These two are from `linux/netfilter/xt_bpf.h`.
const XT_BPF_MODE_FD_ELF: u16 = 2;
const XT_BPF_INFO_V1_BYTES: usize = 528;

impl Assembler<'_> {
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

    pub(crate) fn notrack(&mut self) -> &mut Self {
        self.untyped(c"notrack", &[]);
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
