//! The netlink messages that edit one nftables table.
//!
//! [`Edits`] collects them, and [`transaction`] makes the kernel apply all of them or none.

use std::{collections::BTreeMap, net::IpAddr, ops::RangeInclusive};

use netlink_bindings::{
    nftables,
    nftables::{Nfgenmsg, PushSetelemListAttrs, SetElemFlags, SetFlags, TableFlags, VerdictCode},
    traits::{NetlinkRequest, Pusher},
};

use super::{
    ruleset::{ExtendedRule, Ruleset, rules_chain},
    table::{Chain, Family, Hook, Port, Table},
    variant::{LocalTest, Variant},
};
use crate::netlink::request::{Request, octets};

/// Keeps one message's elements under an attribute's 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 1000;

const COUNTER_TIMEOUT_MILLISECONDS: u64 = 60_000;
/// How often the kernel frees the expired keys of a set. Until then they take up its room.
const COUNTER_SWEEP_MILLISECONDS: u32 = 10_000;

// From `linux/netfilter/nf_tables.h`.
const NFTA_SET_DESC: u16 = 9;
const NFTA_SET_TIMEOUT: u16 = 11;
const NFTA_SET_GC_INTERVAL: u16 = 12;
const NFTA_SET_DESC_SIZE: u16 = 1;

// The numbers by which the `nft` program knows a set's type. The kernel only stores them.
const TYPE_IPV4_ADDRESS: u32 = 7;
const TYPE_IPV6_ADDRESS: u32 = 8;
const TYPE_PROTOCOL: u32 = 12;
const TYPE_PORT: u32 = 13;
/// How many bits each field's type takes in the type of a concatenation.
const TYPE_BITS: u32 = 6;

/// The start of every message about a table of this family.
pub(crate) fn header(family: i32) -> Nfgenmsg {
    Nfgenmsg { nfgen_family: family as u8, ..Nfgenmsg::new() }
}

/// The header for rhumb's own tables, which are all of the `inet` family.
pub(crate) fn inet() -> Nfgenmsg {
    header(libc::NFPROTO_INET)
}

/// Messages that take effect together, or not at all.
pub(crate) fn transaction(messages: &[Request]) -> Request {
    let mut header = Nfgenmsg::new();
    header.set_res_id(libc::NFNL_SUBSYS_NFTABLES as u16);
    let mut request = Request::of(&nftables::Request::new().op_batch_begin_do(&header));
    for message in messages {
        request.raw(message.as_bytes());
    }
    request.raw(Request::of(&nftables::Request::new().op_batch_end_do(&header)).as_bytes());
    request
}

/// Whether elements go into a set or out of it.
#[derive(Clone, Copy)]
pub(crate) enum SetEdit {
    Add,
    Delete,
}

/// What a set holds.
#[derive(Clone, Copy)]
enum SetKind {
    Keys,
    /// Unless it is empty, such a set takes 16 KiB in a recent kernel, however few its ranges.
    Ranges,
    /// The kernel makes the hash table for `max_keys` at once. With none, it grows the table up to 65,535 keys.
    Counters {
        max_keys: Option<u32>,
    },
}

/// One element of a set.
struct Element {
    key: Vec<u8>,
    /// Whether it is the first key after a range, in a set of ranges.
    ends_interval: bool,
}

/// A list of edits to one table.
pub(crate) struct Edits<'a> {
    table: &'a [u8],
    pub(crate) messages: Vec<Request>,
}

impl<'a> Edits<'a> {
    pub(crate) fn new(table: &'a str) -> Self {
        Self { table: table.as_bytes(), messages: Vec::new() }
    }

    pub(crate) fn add_table(&mut self, table: &Table) {
        // The form in which `nft` stores a comment: type 0, a length, and the text.
        let comment =
            [&[0, table.comment.len() as u8 + 1], table.comment.as_bytes(), &[0]].concat();
        let flags = if table.owned { TableFlags::Owner as u32 } else { 0 };
        let mut op = nftables::Request::new().set_create().op_newtable_do(&inet());
        op.encode().push_name_bytes(self.table).push_flags(flags).push_userdata(&comment);
        self.push(&op);
    }

    pub(crate) fn delete_table(&mut self) {
        let mut op = nftables::Request::new().op_deltable_do(&inet());
        op.encode().push_name_bytes(self.table);
        self.push(&op);
    }

    /// Deletes the rules of every chain.
    pub(crate) fn delete_rules(&mut self) {
        let mut op = nftables::Request::new().op_delrule_do(&inet());
        op.encode().push_table_bytes(self.table);
        self.push(&op);
    }

    pub(crate) fn delete_chain(&mut self, name: &[u8]) {
        let mut op = nftables::Request::new().op_delchain_do(&inet());
        op.encode().push_table_bytes(self.table).push_name_bytes(name);
        self.push(&op);
    }

    pub(crate) fn delete_set(&mut self, name: &[u8]) {
        let mut op = nftables::Request::new().op_delset_do(&inet());
        op.encode().push_table_bytes(self.table).push_name_bytes(name);
        self.push(&op);
    }

    /// Adds a ruleset's chains, with their rules.
    pub(crate) fn add_chains(&mut self, ruleset: &Ruleset) {
        self.edit_regular_chains(&BTreeMap::new(), ruleset);
        ruleset.table.chains.iter().for_each(|chain| self.add_chain(chain, ruleset));
    }

    /// Turns the `old` chains with no hook into the ruleset's.
    pub(crate) fn edit_regular_chains(
        &mut self,
        old: &BTreeMap<String, Vec<ExtendedRule>>,
        ruleset: &Ruleset,
    ) {
        let new = &ruleset.regular_chains;
        // A chain must be there before a rule leads to it, and no rule may lead to one that is deleted.
        new.keys()
            .filter(|name| !old.contains_key(*name))
            .for_each(|name| self.add_regular_chain(name));
        for (name, rules) in new.iter().filter(|(name, rules)| old.get(*name) != Some(rules)) {
            if old.contains_key(name) {
                let mut op = nftables::Request::new().op_delrule_do(&inet());
                op.encode().push_table_bytes(self.table).push_chain_bytes(name.as_bytes());
                self.push(&op);
            }
            let variants = rules.iter().flat_map(|ExtendedRule { rule, extensions }| {
                rule.variants(extensions, LocalTest::InSet)
            });
            self.add_rules(name, &Vec::from_iter(variants), ruleset);
        }
        old.keys()
            .filter(|name| !new.contains_key(*name))
            .for_each(|name| self.delete_chain(name.as_bytes()));
    }

    fn add_regular_chain(&mut self, name: &str) {
        let mut op = nftables::Request::new().set_create().op_newchain_do(&inet());
        op.encode().push_table_bytes(self.table).push_name_bytes(name.as_bytes());
        self.push(&op);
    }

    fn add_chain(&mut self, chain: &Chain, ruleset: &Ruleset) {
        let (kind, hook) = match chain.hook {
            Hook::NatPrerouting => (c"nat", libc::NF_INET_PRE_ROUTING),
            Hook::NatOutput => (c"nat", libc::NF_INET_LOCAL_OUT),
            Hook::NatPostrouting => (c"nat", libc::NF_INET_POST_ROUTING),
            Hook::FilterPrerouting => (c"filter", libc::NF_INET_PRE_ROUTING),
            Hook::RouteOutput => (c"route", libc::NF_INET_LOCAL_OUT),
            Hook::FilterInput if ruleset.nat_input.contains(&chain.name) => {
                (c"nat", libc::NF_INET_LOCAL_IN)
            }
            Hook::FilterInput => (c"filter", libc::NF_INET_LOCAL_IN),
            Hook::FilterOutput => (c"filter", libc::NF_INET_LOCAL_OUT),
            Hook::FilterPostrouting => (c"filter", libc::NF_INET_POST_ROUTING),
            Hook::FilterForward => (c"filter", libc::NF_INET_FORWARD),
        };
        let name = chain.name.as_bytes();
        let mut op = nftables::Request::new().set_create().op_newchain_do(&inet());
        op.encode()
            .push_table_bytes(self.table)
            .push_name_bytes(name)
            .push_policy(VerdictCode::Accept as u32)
            .push_type(kind)
            .nested_hook()
            .push_num(hook as u32)
            .push_priority(chain.priority);
        self.push(&op);
        let local_test = ruleset.local_test(chain.hook);
        let [entries, mut rules] = [&ruleset.entries, &ruleset.leading].map(|listed| {
            let own = listed.iter().filter(|(name, _)| *name == chain.name);
            Vec::from_iter(own.flat_map(|(_, ExtendedRule { rule, extensions })| {
                rule.variants(extensions, local_test)
            }))
        });
        rules.extend(chain.rules.iter().flat_map(|rule| rule.variants(&[], local_test)));
        if entries.is_empty() {
            return self.add_rules(&chain.name, &rules, ruleset);
        }
        let name = rules_chain(&chain.name);
        self.add_regular_chain(&name);
        self.add_rules(&name, &rules, ruleset);
        self.add_rules(&chain.name, &entries, ruleset);
    }

    fn add_rules(&mut self, chain: &str, rules: &[Variant<'_>], ruleset: &Ruleset) {
        for (number, variant) in (1..).zip(rules) {
            let mut op = nftables::Request::new().set_create().set_append().op_newrule_do(&inet());
            variant.compile(
                ruleset,
                number == rules.len(),
                op.encode()
                    .push_table_bytes(self.table)
                    .push_chain_bytes(chain.as_bytes())
                    .nested_expressions()
                    .as_vec_mut(),
            );
            self.push(&op);
        }
    }

    /// Adds a set of address ranges, with its elements.
    pub(crate) fn add_range_set(&mut self, name: &str, ranges: &[RangeInclusive<IpAddr>]) {
        for family in Family::BOTH {
            let set = family.set(name);
            let key_type = family.pick(TYPE_IPV4_ADDRESS, TYPE_IPV6_ADDRESS);
            self.add_set(&set, SetKind::Ranges, key_type, family.pick(4, 16));
            // A range is its first address, and an end mark on the address after its last.
            let mut bounds = Vec::new();
            for range in ranges.iter().filter(|range| Family::of(*range.start()) == family) {
                bounds.push(Element { key: octets(*range.start()), ends_interval: false });
                let after = successor(octets(*range.end()));
                bounds.extend(after.map(|key| Element { key, ends_interval: true }));
            }
            self.edit_elements(SetEdit::Add, &set, &bounds);
        }
    }

    /// Adds an empty set whose keys are an address, a protocol and a port.
    pub(crate) fn add_port_set(&mut self, name: &str) {
        self.add_port_set_as(name, SetKind::Keys);
    }

    /// Adds a set that the rules fill, and from which a key goes when it has not been counted for a while.
    ///
    /// `nft` has no type for a hop limit in a key, so it prints one as the protocol with that number.
    pub(crate) fn add_counter_set(&mut self, name: &str, max_keys: u32) {
        self.add_port_set_as(name, SetKind::Counters { max_keys: Some(max_keys) });
    }

    /// Adds a set like that, whose keys are two addresses with their ports, and one byte.
    pub(crate) fn add_flow_set(&mut self, name: &str) {
        for family in Family::BOTH {
            let address = family.pick(TYPE_IPV4_ADDRESS, TYPE_IPV6_ADDRESS);
            let key_type = concatenation(&[address, TYPE_PORT, address, TYPE_PORT, TYPE_PROTOCOL]);
            let kind = SetKind::Counters { max_keys: None };
            self.add_set(&family.set(name), kind, key_type, family.pick(20, 44));
        }
    }

    fn add_port_set_as(&mut self, name: &str, kind: SetKind) {
        for family in Family::BOTH {
            let address = family.pick(TYPE_IPV4_ADDRESS, TYPE_IPV6_ADDRESS);
            let key_type = concatenation(&[address, TYPE_PROTOCOL, TYPE_PORT]);
            self.add_set(&family.set(name), kind, key_type, family.pick(12, 24));
        }
    }

    pub(crate) fn edit_ports<'p>(
        &mut self,
        edit: SetEdit,
        name: &str,
        ports: impl Iterator<Item = &'p Port>,
    ) {
        let mut by_family = [Vec::new(), Vec::new()];
        for port in ports {
            // Each field of a key is padded to four bytes.
            let [high, low] = port.port.to_be_bytes();
            let key =
                [&octets(port.address)[..], &[port.protocol, 0, 0, 0, high, low, 0, 0]].concat();
            by_family[Family::of(port.address) as usize]
                .push(Element { key, ends_interval: false });
        }
        for family in Family::BOTH {
            self.edit_elements(edit, &family.set(name), &by_family[family as usize]);
        }
    }

    fn add_set(&mut self, name: &str, kind: SetKind, key_type: u32, key_bytes: u32) {
        let flags = match kind {
            SetKind::Keys => 0,
            SetKind::Ranges => SetFlags::Interval as u32,
            SetKind::Counters { .. } => (libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT) as u32,
        };
        // The kernel wants an id that no other new set of the transaction has.
        let id = self.messages.len() as u32;
        let mut op = nftables::Request::new().set_create().op_newset_do(&inet());
        let set = op
            .encode()
            .push_table_bytes(self.table)
            .push_name_bytes(name.as_bytes())
            .push_flags(flags)
            .push_key_type(key_type)
            .push_key_len(key_bytes)
            .push_id(id)
            .end_nested();
        if let SetKind::Counters { max_keys } = kind {
            let mut limits = Request::default();
            limits.bytes(NFTA_SET_TIMEOUT, &COUNTER_TIMEOUT_MILLISECONDS.to_be_bytes());
            limits.bytes(NFTA_SET_GC_INTERVAL, &COUNTER_SWEEP_MILLISECONDS.to_be_bytes());
            if let Some(max_keys) = max_keys {
                limits.nested(NFTA_SET_DESC, |description| {
                    description.bytes(NFTA_SET_DESC_SIZE, &max_keys.to_be_bytes())
                });
            }
            set.extend(limits.as_bytes());
        }
        self.push(&op);
    }

    fn edit_elements(&mut self, edit: SetEdit, set: &str, elements: &[Element]) {
        for chunk in elements.chunks(ELEMENTS_PER_MESSAGE) {
            match edit {
                SetEdit::Add => {
                    let mut op = nftables::Request::new().set_create().op_newsetelem_do(&inet());
                    self.list_elements(op.encode(), set, chunk);
                    self.push(&op);
                }
                SetEdit::Delete => {
                    let mut op = nftables::Request::new().op_delsetelem_do(&inet());
                    self.list_elements(op.encode(), set, chunk);
                    self.push(&op);
                }
            }
        }
    }

    fn list_elements(
        &self,
        message: PushSetelemListAttrs<&mut Vec<u8>>,
        set: &str,
        elements: &[Element],
    ) {
        let mut list =
            message.push_table_bytes(self.table).push_set_bytes(set.as_bytes()).nested_elements();
        for Element { key, ends_interval } in elements {
            let mut element = list.nested_elem().nested_key().push_value(key).end_nested();
            if *ends_interval {
                element = element.push_flags(&(SetElemFlags::IntervalEnd as u32).to_be_bytes());
            }
            list = element.end_nested();
        }
    }

    fn push(&mut self, operation: &impl NetlinkRequest) {
        self.messages.push(Request::of(operation));
    }
}

/// The type of a key that has fields of these types.
fn concatenation(types: &[u32]) -> u32 {
    types.iter().fold(0, |all, next| all << TYPE_BITS | next)
}

/// The next big-endian number, if there is one.
fn successor(mut number: Vec<u8>) -> Option<Vec<u8>> {
    let carry_stops = number.iter().rposition(|byte| *byte != 0xff)?;
    number[carry_stops] += 1;
    number[carry_stops + 1..].fill(0);
    Some(number)
}
