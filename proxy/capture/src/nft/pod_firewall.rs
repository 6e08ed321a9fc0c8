//! Reads a pod's own nftables rules, for those that stand in the way of rhumb's.
//!
//! iptables writes to nftables too, unless it is the legacy one, which [`crate::legacy_iptables`] reads.
//! Nothing here changes a rule. [`crate::own_network`] reports what is found.

use std::io;

use netlink_bindings::{
    nftables,
    nftables::{CtKeys, ExprOps, IterableExprAttrs, OpGetchainDump, OpGetruleDump, VerdictCode},
    traits::NetlinkRequest,
};

use super::{foreign::text, message::header, nftables::Nftables};

/// A rule whose comment has this word shows that the firewall's owner has allowed for rhumb.
const ALLOWANCE_COMMENT: &[u8] = b"rhumb";

/// What is in the way, each as `FAMILY TABLE CHAIN`.
#[derive(Default)]
pub(crate) struct Obstacles {
    /// The input and output chains that drop whatever they do not know.
    pub(crate) default_drops: Vec<String>,
    /// The chains that hide every packet from conntrack.
    pub(crate) untracking: Vec<String>,
    /// Whether it has any chain at prerouting, which may send its callers on to another host.
    pub(crate) has_prerouting_chain: bool,
}

/// What one rule does, as far as that matters here.
#[derive(Default)]
struct Effect {
    is_conditional: bool,
    drops: bool,
    untracks: bool,
    allows_for_rhumb: bool,
}

impl Nftables {
    pub(crate) fn obstacles(&self) -> io::Result<Obstacles> {
        let mut found = Obstacles::default();
        for (family, family_name) in super::foreign::FAMILIES {
            for reply in self.query(&nftables::Request::new().op_getchain_dump(&header(family)))? {
                let (_, chain) = OpGetchainDump::decode_reply(&reply);
                let names =
                    chain.get_table().ok().and_then(text).zip(chain.get_name().ok().and_then(text));
                let hook = chain.get_hook().and_then(|hook| hook.get_num());
                let (Some((table, name)), Ok(hook)) = (names, hook) else { continue };
                if table.starts_with("rhumb_") {
                    continue;
                }
                found.has_prerouting_chain |= hook as i32 == libc::NF_INET_PRE_ROUTING;
                let effects = self.effects(family, &table, &name)?;
                let always = |does: fn(&Effect) -> bool| {
                    effects.iter().any(|e| !e.is_conditional && does(e))
                };
                let place = format!("{family_name} {table} {name}");
                let drops =
                    chain.get_policy().is_ok_and(|policy| policy == VerdictCode::Drop as u32)
                        || always(|e| e.drops);
                let is_local =
                    matches!(hook as i32, libc::NF_INET_LOCAL_IN | libc::NF_INET_LOCAL_OUT);
                if always(|effect| effect.untracks) {
                    found.untracking.push(place);
                } else if is_local && drops && !effects.iter().any(|effect| effect.allows_for_rhumb)
                {
                    found.default_drops.push(place);
                }
            }
        }
        Ok(found)
    }

    fn effects(&self, family: i32, table: &str, chain: &str) -> io::Result<Vec<Effect>> {
        let mut rules = nftables::Request::new().op_getrule_dump(&header(family));
        rules.encode().push_table_bytes(table.as_bytes()).push_chain_bytes(chain.as_bytes());
        let effect = |reply: &Vec<u8>| {
            let mut effect =
                Effect { allows_for_rhumb: has_allowance_comment(reply), ..Effect::default() };
            if let Ok(list) = OpGetruleDump::decode_reply(reply).1.get_expressions() {
                list.get_elem().for_each(|expression| effect.add(&expression));
            }
            effect
        };
        Ok(self.query(&rules)?.iter().map(effect).collect())
    }
}

impl Effect {
    fn add(&mut self, expression: &IterableExprAttrs<'_>) {
        match (expression.get_name().unwrap_or_default().to_bytes(), expression.get_data()) {
            (b"counter" | b"log", _) => {}
            (b"reject", _) => self.drops = true,
            (b"notrack", _) => self.untracks = true,
            (_, Ok(ExprOps::Immediate(immediate))) => {
                let verdict = immediate.get_data().and_then(|data| data.get_verdict()?.get_code());
                self.drops |= verdict.is_ok_and(|code| code == VerdictCode::Drop as u32);
            }
            // This is the form that iptables writes.
            (_, Ok(ExprOps::Target(target))) => {
                let name = target.get_name().unwrap_or_default();
                self.drops |= name == c"REJECT";
                self.untracks |= name == c"NOTRACK";
            }
            (_, data) => {
                let is_status = |key| key == CtKeys::Status as u32;
                self.allows_for_rhumb |=
                    matches!(data, Ok(ExprOps::Ct(ct)) if ct.get_key().is_ok_and(is_status));
                self.is_conditional = true;
            }
        }
    }
}

/// Whether some rules, in the form that the kernel gives them, have the [`ALLOWANCE_COMMENT`].
pub(crate) fn has_allowance_comment(rules: &[u8]) -> bool {
    rules.windows(ALLOWANCE_COMMENT.len()).any(|word| word == ALLOWANCE_COMMENT)
}
