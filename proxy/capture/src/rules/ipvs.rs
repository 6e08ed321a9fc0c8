//! The node's rules that take external aliases past kube-proxy's IPVS mode.
//!
//! That mode makes each ClusterIP an address of the node. A flow that has been translated to such an address would
//! never leave, and its replies would be dropped for having the node's own address as their source. So the route
//! lookup is shown the alias, and the real address is put back before any filter sees the packet.

use super::common::Aliases;
use crate::nft::{
    ruleset::{Extension, Ruleset},
    table::{Action, Chain, Hook, Match},
};

/// After NAT, and after any other chain that a node usually has at prerouting.
const BEFORE_ROUTING: i32 = 300;
/// Ahead of every other chain at forward.
const AFTER_ROUTING: i32 = -400;
/// Ahead of IPVS at input, whose priority is 98.
const BEFORE_IPVS: i32 = -400;

pub(super) fn route_by_alias(node: &mut Ruleset, aliases: &[Aliases]) {
    for (name, hook, priority) in [
        ("show_alias", Hook::FilterPrerouting, BEFORE_ROUTING),
        ("restore_address", Hook::FilterForward, AFTER_ROUTING),
        ("guard_ipvs", Hook::FilterInput, BEFORE_IPVS),
    ] {
        node.table.chains.push(Chain::new(name, hook, priority, Vec::new()));
    }
    for &Aliases { real, external, .. } in aliases {
        let aliased = Match::OriginallyTo(external);
        for (chain, from, to) in
            [("show_alias", real, external), ("restore_address", external, real)]
        {
            let call = [Extension::Translated, Extension::IsReply(false)];
            node.lead(chain, &[aliased.clone(), Match::To(from)], &call, Action::Disguise(to));
            let reply =
                [Extension::IsReply(true), Extension::From(from), Extension::DisguiseSource(to)];
            node.lead(chain, std::slice::from_ref(&aliased), &reply, Action::Accept);
        }
        // Should a later chain undo the above, the call must still not reach the Service.
        let call = [Extension::Translated, Extension::IsReply(false)];
        node.lead("guard_ipvs", &[aliased, Match::To(real)], &call, Action::Drop);
    }
}
