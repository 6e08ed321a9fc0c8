//! The egress table's chains and sets, and the conditions that its rules share.
//!
//! Every packet that a node forwards meets three or four of these chains. So each deals with the packets of open
//! flows first, and with first packets and faults after them.

use super::{
    mark::{EgressMark, MarkKind},
    plan::{TUNNEL_PORT, TUNNELS},
};
use crate::nft::{
    ruleset::{Extension, Ruleset},
    table::{Hook, Match, UDP},
};

/// A chain's name, hook and priority.
pub(super) struct Chain(pub(super) &'static str, Hook, i32);

/// The tunnels' own packets. These two are ahead of conntrack, and of iptables' raw table.
pub(super) const RECEIVE: Chain = Chain("receive", Hook::FilterPrerouting, -310);
pub(super) const SEND: Chain = Chain("send", Hook::FilterOutput, -310);
/// Ahead of the node's other table, and of kube-proxy.
pub(super) const KEEP_DESTINATION: Chain = Chain("keep_destination", Hook::NatPrerouting, -111);
/// After NAT and the node's other chains, but before an alias is shown to IPVS mode's route lookup.
pub(super) const STEER: Chain = Chain("steer", Hook::FilterPrerouting, 290);
pub(super) const STEER_OWN: Chain = Chain("steer_own", Hook::RouteOutput, 290);
/// After that chain has had the packet routed anew.
pub(super) const ENCAPSULATE: Chain = Chain("encapsulate", Hook::FilterOutput, 291);
/// Between the guard of the node's other table, which refuses aliases, and kube-proxy's earliest filter.
pub(super) const FORWARD: Chain = Chain("check_route", Hook::FilterForward, -111);
/// Ahead of IPVS.
pub(super) const INPUT: Chain = Chain("deliver_locally", Hook::FilterInput, -390);
/// Ahead of every masquerade, rhumb's own at 90 included.
pub(super) const SOURCE_NAT: Chain = Chain("source_nat", Hook::NatPostrouting, 80);
/// After NAT. Only a gateway has it.
pub(super) const LEAVE: Chain = Chain("leave", Hook::FilterPostrouting, 210);

pub(super) const NODES: &str = "nodes";
pub(super) const IN_CLUSTER: &str = "in_cluster";
pub(super) const IN_CLUSTER_PODS: &str = "in_cluster_pods";

impl Chain {
    pub(super) fn add_to(&self, ruleset: &mut Ruleset) {
        ruleset.add_chain(self.0, self.1, self.2);
    }
}

/// The destinations that no policy takes.
pub(super) fn in_cluster() -> [Match; 2] {
    [Match::ToSet(IN_CLUSTER.into()), Match::ToHost(IN_CLUSTER_PODS.into())]
}

pub(super) fn tunnel_port() -> [Match; 2] {
    [Match::Port(TUNNEL_PORT), Match::Protocol(UDP)]
}

pub(super) fn from_tunnel() -> Extension {
    Extension::ArrivedByName(TUNNELS.into(), true)
}

pub(super) fn into_tunnel() -> Extension {
    Extension::LeavingByName(TUNNELS.into())
}

pub(super) fn flow_is(kind: MarkKind) -> Extension {
    Extension::FlowMarkIs(kind.bits())
}

pub(super) fn flow_has(mark: EgressMark) -> Extension {
    Extension::FlowMarkIs(mark.bits())
}
