//! The JSON patch that makes an egress rule match an alias exactly where it matches the host.

use ipnet::IpNet;
use rhumb_destination_core::{AliasRange, Membership, Name};
use rhumb_policy::IpSet;
use serde_json::{Value, json};

use super::{CHECK, cidr_group};
use crate::{
    context::Context,
    finding::{
        Finding,
        Level::{Fail, Warn},
    },
    format::shell_words,
    json::each,
};

/// One range that a rule names.
pub(super) struct Block {
    cidr: IpNet,
    /// What it matches: `cidr`, less its exceptions.
    matched: IpSet,
    /// The JSON pointer of the list that it is in, and its index there.
    list: String,
    index: usize,
    form: Form,
    has_exceptions: bool,
}

/// How a list's items are written.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// `{ipBlock: {cidr, except}}`, as in a NetworkPolicy.
    Peer,
    /// `{cidr, except}`, as in Cilium's `toCIDRSet`.
    Set,
    /// The range itself, as in Cilium's `toCIDR`.
    Text,
}

/// The steps of a JSON patch.
#[derive(Default)]
pub(super) struct Patch {
    /// Those that write a rule in another form, for the others to act on.
    conversions: Vec<Value>,
    /// Those that make a rule match the aliases of hosts that it matches.
    widening: Vec<Value>,
    /// Those that keep it from matching the aliases of hosts that it does not.
    narrowing: Vec<Value>,
}

pub(super) fn blocks(pointer: &str, rule: &Value) -> Vec<Block> {
    let net = |value: &Value| Some(value.as_str()?.parse::<IpNet>().ok()?.trunc());
    let mut blocks = Vec::new();
    for (list, form) in [("/to", Form::Peer), ("/toCIDRSet", Form::Set), ("/toCIDR", Form::Text)] {
        for (index, item) in each(rule, list).enumerate() {
            let block = if form == Form::Peer { &item["ipBlock"] } else { item };
            let Some(cidr) = net(if form == Form::Text { block } else { &block["cidr"] }) else {
                continue;
            };
            let matched =
                IpSet::from(cidr).without(&each(block, "/except").filter_map(net).collect());
            let (list, has_exceptions) = (format!("{pointer}{list}"), block["except"].is_array());
            blocks.push(Block { cidr, matched, list, index, form, has_exceptions });
        }
    }
    blocks
}

fn matched_by(blocks: &[Block]) -> IpSet {
    IpSet::union_of(blocks.iter().map(|block| block.matched.clone()))
}

fn aliases_of(hosts: &IpSet, range: &AliasRange) -> IpSet {
    let inside = hosts.intersection(&range.real.into()).cidrs().into_iter();
    inside
        .filter_map(|net| IpNet::new(range.external_alias(net.addr()), net.prefix_len()).ok())
        .collect()
}

/// The aliases that a rule does not match, of those `aliased` hosts that it does.
fn missing(matched: &IpSet, range: &AliasRange, aliased: &IpSet) -> IpSet {
    aliases_of(&matched.intersection(aliased), range).without(matched)
}

/// The aliases that each block matches, of hosts that its rule does not. `matched` is all that the rule matches.
fn excess<'a>(blocks: &'a [Block], matched: &IpSet, range: &AliasRange) -> Vec<(&'a Block, IpSet)> {
    // An enrolled pod can dial any alias, so this is for the whole range. One that is named by itself is meant.
    let unmatched = IpSet::from(range.external).without(&aliases_of(matched, range));
    let wide = blocks.iter().filter(|block| !range.external.contains(&block.cidr));
    wide.map(|block| (block, block.matched.intersection(&unmatched))).collect()
}

impl Block {
    /// Whether it names aliases by themselves, or matches them all and their hosts too.
    pub(super) fn is_meant_for_aliases(&self, range: &AliasRange) -> bool {
        let both = IpSet::from_iter([range.real, range.external]);
        range.external.contains(&self.cidr) || both.without(&self.matched).is_empty()
    }
}

impl Patch {
    pub(super) fn is_empty(&self) -> bool {
        self.widening.is_empty() && self.narrowing.is_empty()
    }

    /// Amends a CiliumCIDRGroup. It has no exceptions, so a range that covers too much is split.
    pub(super) fn of_group(group: &Value, ranges: &[AliasRange], aliased: &IpSet) -> Self {
        let blocks = blocks("", &json!({"toCIDR": group.pointer(cidr_group::CIDRS)}));
        let matched = matched_by(&blocks);
        let missing = ranges.iter().flat_map(|range| missing(&matched, range, aliased).cidrs());
        let append =
            |cidr| json!({"op": "add", "path": format!("{}/-", cidr_group::CIDRS), "value": cidr});
        let excess = ranges.iter().flat_map(|range| excess(&blocks, &matched, range));
        let excess = IpSet::union_of(excess.map(|(_, aliases)| aliases));
        let kept: Vec<_> =
            blocks.iter().flat_map(|block| block.matched.without(&excess).cidrs()).collect();
        let replace = json!({"op": "replace", "path": cidr_group::CIDRS, "value": kept});
        Self {
            conversions: Vec::new(),
            widening: missing.map(append).collect(),
            narrowing: Vec::from_iter((!excess.is_empty()).then_some(replace)),
        }
    }

    pub(super) fn add_rule(
        &mut self,
        pointer: &str,
        blocks: &[Block],
        ranges: &[AliasRange],
        aliased: &IpSet,
    ) {
        let amend = |blocks: &[Block]| {
            let mut own = Self::default();
            ranges.iter().for_each(|range| own.add(blocks, range, aliased));
            own
        };
        let mut own = amend(blocks);
        // `toCIDR` has no exceptions, and a rule cannot have both it and `toCIDRSet`.
        if !own.narrowing.is_empty() && blocks.iter().all(|block| block.form == Form::Text) {
            let set: Vec<_> =
                blocks.iter().map(|block| json!({"cidr": block.cidr.to_string()})).collect();
            own = amend(&self::blocks(pointer, &json!({"toCIDRSet": set})));
            self.conversions.extend([
                json!({"op": "remove", "path": format!("{pointer}/toCIDR")}),
                json!({"op": "add", "path": format!("{pointer}/toCIDRSet"), "value": set}),
            ]);
        }
        self.widening.extend(own.widening);
        self.narrowing.extend(own.narrowing);
    }

    /// Amends one rule for one Service range. `aliased` are the hosts that pods reach by alias.
    fn add(&mut self, blocks: &[Block], range: &AliasRange, aliased: &IpSet) {
        let Some(first) = blocks.first() else { return };
        let matched = matched_by(blocks);
        let step = |path: String, value| json!({"op": "add", "path": path, "value": value});
        for cidr in missing(&matched, range, aliased).cidrs() {
            let value = match first.form {
                Form::Peer => json!({"ipBlock": {"cidr": cidr}}),
                Form::Set => json!({"cidr": cidr}),
                Form::Text => json!(cidr),
            };
            self.widening.push(step(format!("{}/-", first.list), value));
        }
        for (block, aliases) in excess(blocks, &matched, range) {
            let excess = aliases.cidrs();
            let inner = if block.form == Form::Peer { "/ipBlock" } else { "" };
            let path = format!("{}/{}{inner}/except", block.list, block.index);
            let is_listed =
                block.has_exceptions || self.narrowing.iter().any(|step| step["path"] == path);
            match is_listed {
                true => self
                    .narrowing
                    .extend(excess.iter().map(|cidr| step(format!("{path}/-"), json!(cidr)))),
                false => {
                    self.narrowing.extend((!excess.is_empty()).then(|| step(path, json!(excess))))
                }
            }
        }
    }

    pub(super) fn finding(
        self,
        Context { inventory, config, .. }: &Context<'_>,
        engine: &str,
        kind: &str,
        name: &Name,
    ) -> Option<Finding> {
        let effects = [
            (&self.widening, "no longer match company hosts that they name"),
            (&self.narrowing, "now match company hosts that they leave out"),
        ];
        let effects: Vec<_> = effects
            .iter()
            .filter(|(steps, _)| !steps.is_empty())
            .map(|(_, effect)| *effect)
            .collect();
        effects.first()?;
        let relation = if kind == cidr_group::KIND { "that use" } else { "of" };
        let message = format!(
            "{engine} sees enrolled pods call aliases, so the egress rules {relation} {kind} {name} {}",
            effects.join(", and ")
        );
        let snapshot = &inventory.snapshot;
        let namespaces: Vec<_> = match name.namespace() {
            "" => snapshot.namespaces().map(|namespace| namespace.name.as_str()).collect(),
            own => vec![own],
        };
        let mut pods = namespaces.into_iter().flat_map(|namespace| snapshot.pods_of(namespace));
        let is_enrolled =
            pods.any(|pod| snapshot.membership(&config.settings, pod) == Membership::Enrolled);
        // Narrowing replaces a group's whole list, so it comes before widening. The spaces are where a line may be broken.
        let patch = json!([self.conversions, self.narrowing, self.widening].concat())
            .to_string()
            .replace(',', ", ");
        let (kind, namespace) = (kind.to_ascii_lowercase(), name.namespace());
        let mut command = vec!["kubectl", "patch", &kind, name.local()];
        command.extend(["-n", namespace].into_iter().filter(|_| !namespace.is_empty()));
        command.extend(["--type", "json", "-p", &patch]);
        Some(
            Finding::new(if is_enrolled { Fail } else { Warn }, CHECK, message)
                .fix(shell_words(&command)),
        )
    }
}
