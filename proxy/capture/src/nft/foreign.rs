//! Other components' rules that change a flow's source before rhumb's masquerade sees it.
//!
//! It only reads them, so that the agent can name them in a warning.

use std::{collections::BTreeSet, ffi::CStr, io};

use netlink_bindings::{
    nftables,
    nftables::{ExprOps, IterableExprAttrs, OpGetchainDump, OpGetruleDump},
    traits::NetlinkRequest,
};

use super::{message::header, nftables::Nftables, table::MASQUERADE_PRIORITY};

/// The families of table that see IP packets, and what `nft` calls each.
pub(crate) const FAMILIES: [(i32, &str); 3] =
    [(libc::NFPROTO_IPV4, "ip"), (libc::NFPROTO_IPV6, "ip6"), (libc::NFPROTO_INET, "inet")];

/// These masquerade only what was sent to a Service or a host port.
const HARMLESS: [&str; 3] = ["KUBE-POSTROUTING", "CNI-HOSTPORT-MASQ", "cni_hostport"];

impl Nftables {
    /// The chains that do so, each as `FAMILY TABLE CHAIN`. Legacy iptables cannot be seen.
    pub fn earlier_masquerades(&self) -> io::Result<BTreeSet<String>> {
        let mut found = BTreeSet::new();
        for (family, family_name) in FAMILIES {
            let all = nftables::Request::new().op_getchain_dump(&header(family));
            let mut to_visit: Vec<_> =
                self.query(&all)?.iter().filter_map(|c| earlier(c)).collect();
            let mut seen = BTreeSet::new();
            while let Some((table, chain)) = to_visit.pop() {
                let is_harmless = HARMLESS.contains(&&*chain) || HARMLESS.contains(&&*table);
                let is_new = seen.insert((table.clone(), chain.clone()));
                if is_harmless || !is_new {
                    continue;
                }
                let mut rules = nftables::Request::new().op_getrule_dump(&header(family));
                rules
                    .encode()
                    .push_table_bytes(table.as_bytes())
                    .push_chain_bytes(chain.as_bytes());
                for reply in self.query(&rules)? {
                    let Ok(list) = OpGetruleDump::decode_reply(&reply).1.get_expressions() else {
                        continue;
                    };
                    for expression in list.get_elem() {
                        to_visit.extend(jump_target(&expression).map(|to| (table.clone(), to)));
                        if changes_source(&expression) {
                            found.insert(format!("{family_name} {table} {chain}"));
                        }
                    }
                }
            }
        }
        Ok(found)
    }
}

/// The table and name of a foreign NAT chain at postrouting, unless it comes after rhumb's.
fn earlier(reply: &[u8]) -> Option<(String, String)> {
    let (_, chain) = OpGetchainDump::decode_reply(reply);
    let hook = chain.get_hook().ok()?;
    let is_earlier = chain.get_type().ok()? == c"nat"
        && hook.get_num().ok()? == libc::NF_INET_POST_ROUTING as u32
        && hook.get_priority().ok()? <= MASQUERADE_PRIORITY;
    let table = text(chain.get_table().ok()?)?;
    let is_foreign = !table.starts_with("rhumb_") && table != "kube-proxy";
    (is_earlier && is_foreign).then_some((table, text(chain.get_name().ok()?)?))
}

/// The chain that a `jump` or `goto` leads to.
fn jump_target(expression: &IterableExprAttrs<'_>) -> Option<String> {
    let Ok(ExprOps::Immediate(immediate)) = expression.get_data() else { return None };
    text(immediate.get_data().ok()?.get_verdict().ok()?.get_chain().ok()?)
}

fn changes_source(expression: &IterableExprAttrs<'_>) -> bool {
    match expression.get_data() {
        // This is the form that iptables-nft writes.
        Ok(ExprOps::Target(target)) => {
            target.get_name().is_ok_and(|name| name == c"MASQUERADE" || name == c"SNAT")
        }
        _ => expression.get_name().is_ok_and(|name| name == c"masq" || name == c"nat"),
    }
}

pub(crate) fn text(name: &CStr) -> Option<String> {
    name.to_str().ok().map(String::from)
}
