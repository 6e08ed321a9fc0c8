//! The NetworkPolicies whose meaning aliases change, and the amendment that restores each.
//!
//! This is one section of [`crate::report`]. An engine that works at tc sees a packet between the pod's rules and the
//! node's, when its destination is an alias. So an egress rule must match an alias exactly where it matches the host.

use ipnet::IpNet;
use rhumb_destination_core::{AliasRange, Membership, Name, OutboundPolicy};
use rhumb_policy::IpSet;
use serde_json::{Value, json};

use crate::{
    cilium,
    context::Context,
    finding::{
        Finding,
        Level::{Fail, Warn},
    },
    format::shell_words,
    inventory::Inventory,
    json::{each, text, words},
};

const CHECK: &str = "network-policy-alias";
const KINDS: [&str; 3] = ["NetworkPolicy", "CiliumNetworkPolicy", "CiliumClusterwideNetworkPolicy"];

/// One range that a rule names.
struct Block {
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
struct Amendment {
    /// Those that write a rule in another form, for the others to act on.
    conversions: Vec<Value>,
    /// Those that make a rule match the aliases of hosts that it matches.
    widening: Vec<Value>,
    /// Those that keep it from matching the aliases of hosts that it does not.
    narrowing: Vec<Value>,
}

/// The engine that enforces NetworkPolicy at tc, if there is one.
fn engine(inventory: &Inventory) -> Option<&'static str> {
    let containers =
        inventory.all("DaemonSet").flat_map(|(_, set)| each(set, "/spec/template/spec/containers"));
    let has_flag = containers.flat_map(words).any(|word| word == "--enable-network-policy=true");
    let has_controller = inventory
        .config_map("amazon-vpc-cni")
        .is_some_and(|map| text(map, "/enable-network-policy-controller") == "true");
    (cilium::enforces_policy(inventory).then_some("Cilium"))
        .or((has_flag || has_controller).then_some("EKS's network policy agent"))
}

/// `suggested` is the policy that the check prints.
pub(crate) fn findings(context: &Context<'_>, suggested: &OutboundPolicy) -> Vec<Finding> {
    let Context { inventory, config, .. } = context;
    let Some(engine) = engine(inventory) else { return Vec::new() };
    let policies = config.policies.iter().map(|policy| &**policy).chain([suggested]);
    let aliased = IpSet::union_of(policies.map(|policy| context.aliased_by(policy)));
    let alias_ranges: IpSet = config.aliases.iter().map(|range| range.external).collect();
    let (mut found, mut by_name) = (Vec::new(), Vec::new());
    for (kind, (name, policy)) in
        KINDS.iter().flat_map(|kind| inventory.all(kind).map(move |one| (kind, one)))
    {
        let mut amendment = Amendment::default();
        let (mut has_names, mut has_aliases) = (false, false);
        for (pointer, rule) in egress_rules(policy) {
            let blocks = blocks(&pointer, rule);
            // An enrolled pod can dial any alias, so a denial must cover them all.
            let hosts =
                if pointer.contains("/egressDeny/") { &context.service_ranges } else { &aliased };
            amendment.add_rule(&pointer, &blocks, &config.aliases, hosts);
            has_names |= each(rule, "/toFQDNs").next().is_some();
            has_aliases |=
                blocks.iter().any(|block| !block.matched.intersection(&alias_ranges).is_empty());
        }
        found.extend(amendment.finding(context, engine, kind, name));
        by_name.extend(
            (has_names && !has_aliases && !aliased.is_empty()).then(|| format!("{kind} {name}")),
        );
    }
    let ranges: Vec<_> = config.aliases.iter().map(|range| range.external.to_string()).collect();
    found.extend(
        Finding::new(
            Warn,
            CHECK,
            "toFQDNs allows a host's real address, and not the alias that an enrolled pod calls",
        )
        .about(by_name)
        .fix(format!(
            "for each such host in the Service range, add its alias in {} as toCIDR",
            ranges.join(" or ")
        ))
        .if_any(),
    );
    found
}

/// Each egress rule that is in force, with its JSON pointer.
fn egress_rules(policy: &Value) -> Vec<(String, &Value)> {
    let mut types = each(policy, "/spec/policyTypes").peekable();
    if types.peek().is_some() && types.all(|kind| kind != "Egress") {
        return Vec::new();
    }
    let more_specs = (0..each(policy, "/specs").count()).map(|index| format!("/specs/{index}"));
    let specs = ["/spec".to_owned()].into_iter().chain(more_specs);
    let lists =
        specs.flat_map(|spec| ["egress", "egressDeny"].map(|list| format!("{spec}/{list}")));
    let rules = |list: String| {
        each(policy, &list).enumerate().map(move |(index, rule)| (format!("{list}/{index}"), rule))
    };
    lists.flat_map(rules).collect()
}

fn blocks(pointer: &str, rule: &Value) -> Vec<Block> {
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

impl Amendment {
    fn add_rule(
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
        let to_aliases = |hosts: &IpSet| -> IpSet {
            let inside = hosts.intersection(&range.real.into()).cidrs().into_iter();
            inside
                .filter_map(|net| {
                    IpNet::new(range.external_alias(net.addr()), net.prefix_len()).ok()
                })
                .collect()
        };
        let matched = IpSet::union_of(blocks.iter().map(|block| block.matched.clone()));
        let step = |path: String, value| json!({"op": "add", "path": path, "value": value});
        for cidr in to_aliases(&matched.intersection(aliased)).without(&matched).cidrs() {
            let value = match first.form {
                Form::Peer => json!({"ipBlock": {"cidr": cidr}}),
                Form::Set => json!({"cidr": cidr}),
                Form::Text => json!(cidr),
            };
            self.widening.push(step(format!("{}/-", first.list), value));
        }
        // An enrolled pod can dial any alias, so this is for the whole range. One that is named by itself is meant.
        let unmatched = IpSet::from(range.external).without(&to_aliases(&matched));
        for block in blocks.iter().filter(|block| !range.external.contains(&block.cidr)) {
            let excess = block.matched.intersection(&unmatched).cidrs();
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

    fn finding(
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
        let message = format!(
            "{engine} sees enrolled pods call aliases, so the egress rules of {kind} {name} {}",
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
        // The spaces are where a line may be broken.
        let patch = json!([self.conversions, self.widening, self.narrowing].concat())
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
