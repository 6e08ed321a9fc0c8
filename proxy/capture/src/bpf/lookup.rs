//! The map's keys, and the programs that make the same key from a packet.

use std::{net::IpAddr, os::fd::RawFd};

use super::instruction::{
    Code, Condition,
    Operation::{Add, And, Move, Or, ShiftLeft},
    Register::{R0, R1, R6, R7, R8},
    Width,
};
use crate::{
    netlink::request::octets,
    nft::table::{Family, Lookup, Port},
};

/// A key is these words: how many of its bits count, its set and family, its protocol and port, and its address.
pub(crate) type Key = [u32; 7];
const PORT_WORD: usize = 2;
const ADDRESS_WORD: usize = 3;
const KEY_BITS: u32 = (size_of::<Key>() as u32 - 4) * 8;

/// The IPv6 extension headers that a pod's socket can put before the transport's: hop-by-hop options,
/// routing, and destination options.
const EXTENSION_HEADERS: [i32; 3] = [0, 43, 60];
/// Destination options may come twice.
const MAX_EXTENSION_HEADERS: usize = 4;

/// The key of a member of the set with this number.
pub(crate) fn key(set: u8, Port { address, protocol, port }: Port) -> Key {
    let mut key = key_without_port(set, Family::of(address));
    key[PORT_WORD] = u32::from(protocol) << 16 | u32::from(port);
    key[ADDRESS_WORD..].iter_mut().zip(words(address)).for_each(|(to, word)| *to = word);
    key
}

/// A program that returns 1 if `map` has the packet's destination in the set with this number, and else 0.
pub(crate) fn program(
    map: RawFd,
    set: u8,
    Lookup { family, has_port, seen_in }: Lookup,
) -> Vec<[u8; 8]> {
    let mut code = Code::default();
    code.register(Move, R6, R1);
    for (index, word) in key_without_port(set, family).into_iter().enumerate() {
        code.constant(Move, R0, word as i32).store(on_stack(index));
    }
    for index in 0..family.pick(1, 4) {
        code.load(Width::Word, family.pick(16, 24) + 4 * index as i32);
        if let Some(net) = seen_in {
            code.constant(And, R0, words(net.hostmask())[index] as i32);
            code.constant(Or, R0, words(net.network())[index] as i32);
        }
        code.store(on_stack(ADDRESS_WORD + index));
    }
    if has_port {
        find_transport(&mut code, family);
        code.constant(ShiftLeft, R8, 16);
        code.load_after(Width::Half, R7, 2).register(Or, R0, R8).store(on_stack(PORT_WORD));
    }
    code.look_up(map, on_stack(0));
    code.skip_if(R0, Condition::Equal, 0, 1).constant(Move, R0, 1).exit();
    code.0
}

/// Puts the transport header's position in `R7`, and its protocol in `R8`.
fn find_transport(code: &mut Code, family: Family) {
    if family == Family::V4 {
        code.load(Width::Byte, 0)
            .constant(And, R0, 0xf)
            .constant(ShiftLeft, R0, 2)
            .register(Move, R7, R0);
        code.load(Width::Byte, 9).register(Move, R8, R0);
        return;
    }
    code.constant(Move, R7, 40).load(Width::Byte, 6).register(Move, R8, R0);
    // A header starts with the next one's type, and then has its own length in units of 8 bytes, less one.
    let mut step = Code::default();
    step.load_after(Width::Byte, R7, 0).register(Move, R8, R0);
    step.load_after(Width::Byte, R7, 1)
        .constant(Add, R0, 1)
        .constant(ShiftLeft, R0, 3)
        .register(Add, R7, R0);
    let [first, second, third] = EXTENSION_HEADERS;
    for _ in 0..MAX_EXTENSION_HEADERS {
        code.skip_if(R8, Condition::Equal, first, 2);
        code.skip_if(R8, Condition::Equal, second, 1);
        code.skip_if(R8, Condition::NotEqual, third, step.0.len());
        code.0.extend(&step.0);
    }
}

fn key_without_port(set: u8, family: Family) -> Key {
    [KEY_BITS, u32::from(set) << 8 | u32::from(family.number()), 0, 0, 0, 0, 0]
}

/// Where the program keeps a word of its key.
fn on_stack(word: usize) -> i16 {
    4 * word as i16 - size_of::<Key>() as i16
}

fn words(address: IpAddr) -> Vec<u32> {
    octets(address).as_chunks().0.iter().copied().map(u32::from_be_bytes).collect()
}
