//! Splits a [`Rule`] into the rules that the kernel needs: one for each address family that it tells apart, and one for
//! each way of refusing.

use std::collections::BTreeSet;

use super::{
    ruleset::{Extension, LOCAL_SET, Ruleset},
    table::{Action, Family, Hook, Lookup, Match, Rule},
};

/// One rule as the kernel needs it: for one family, and with one way of refusing.
#[derive(Clone, Copy)]
pub(crate) struct Variant<'a> {
    pub(super) rule: &'a Rule,
    pub(super) extensions: &'a [Extension],
    pub(super) family: Option<Family>,
    pub(super) reset: bool,
    pub(super) local_test: LocalTest,
}

/// How a rule tells whether a packet is for its own namespace.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LocalTest {
    /// It has been routed, and so leaves by the loopback interface.
    LeavesByLoopback,
    /// Its destination is in [`LOCAL_SET`].
    InSet,
    /// `fib` says so. Some kernels lack that, so this is only for the tables of other programs.
    ByRoute,
}

impl Rule {
    pub(crate) fn tests_local(&self) -> bool {
        self.0.iter().any(|condition| matches!(condition, Match::Local | Match::NotLocal))
    }

    pub(crate) fn variants<'a>(
        &'a self,
        extensions: &'a [Extension],
        local_test: LocalTest,
    ) -> Vec<Variant<'a>> {
        let Self(conditions, action) = self;
        let later = extensions.iter().filter_map(|extension| match extension {
            Extension::Also(condition) => Some(condition),
            _ => None,
        });
        let conditions = Vec::from_iter(conditions.iter().chain(later));
        let fixed = conditions.iter().find_map(|condition| match condition {
            Match::To(net) | Match::OriginallyTo(net) | Match::SeenIn(net) => Some(net.addr()),
            _ => None,
        });
        let fixed = fixed.or(extensions.iter().find_map(|extension| match extension {
            Extension::From(net) => Some(net.addr()),
            _ => None,
        }));
        let fixed = fixed.or(match action {
            Action::Redirect(to)
            | Action::Take(to, _)
            | Action::Translate(to)
            | Action::Deliver(to) => Some(to.ip()),
            Action::MoveTo(net) | Action::Disguise(net) => Some(net.addr()),
            _ => None,
        });
        let needs_family = conditions.iter().any(|condition| {
            matches!(
                condition,
                Match::FromSet(_)
                    | Match::ToSet(_)
                    | Match::ToPort(_)
                    | Match::ToHost(_)
                    | Match::Dscp(_)
            )
        }) || extensions.iter().any(|extension| {
            matches!(
                extension,
                Extension::NotFromSet(_)
                    | Extension::FromHost(_)
                    | Extension::Count(..)
                    | Extension::AtMostPerEndpoint(..)
                    | Extension::RememberDialled(..)
            )
        }) || (local_test == LocalTest::InSet && self.tests_local());
        let families = match fixed {
            None if needs_family => Family::BOTH.map(Some).to_vec(),
            fixed => vec![fixed.map(Family::of)],
        };
        let resets: &[bool] = if *action == Action::Refuse { &[true, false] } else { &[false] };
        let each = |family| {
            resets.iter().map(move |&reset| Variant {
                rule: self,
                extensions,
                family,
                reset,
                local_test,
            })
        };
        families.into_iter().flat_map(each).collect()
    }
}

impl Hook {
    /// Whether the packet has been given the interface that it is to leave by.
    pub(crate) fn is_leaving(self) -> bool {
        use Hook::{FilterOutput, FilterPostrouting, NatOutput, NatPostrouting, RouteOutput};
        matches!(self, NatOutput | FilterOutput | RouteOutput | NatPostrouting | FilterPostrouting)
    }
}

impl Ruleset {
    pub(crate) fn local_test(&self, hook: Hook) -> LocalTest {
        match self.table.ranges.iter().any(|(name, _)| name == LOCAL_SET) {
            _ if hook.is_leaving() => LocalTest::LeavesByLoopback,
            true => LocalTest::InSet,
            false => LocalTest::ByRoute,
        }
    }

    /// Each lookup in a set of ports that its chains' own rules make, with the set's name.
    pub(crate) fn lookups(&self) -> BTreeSet<(String, Lookup)> {
        let rules = self.table.chains.iter().flat_map(|chain| &chain.rules);
        let mut lookups = BTreeSet::new();
        for Variant { rule, family, .. } in
            rules.flat_map(|rule| rule.variants(&[], LocalTest::ByRoute))
        {
            let mut seen_in = None;
            for condition in &rule.0 {
                if let Match::SeenIn(net) = condition {
                    seen_in = Some(*net);
                }
                lookups.extend(family.and_then(|family| condition.lookup(family, seen_in)));
            }
        }
        lookups
    }
}
