//! The node's side of EgressPolicies: flows leave by a gateway or a next hop, and never meet the agent.
//!
//! A flow's first packet is given an [`EgressMark`], which conntrack keeps for the rest. The mark names the flow's
//! path, and numbers the routing table for it.
//!
//! ```text
//! pod ─▶ its node: mark, filters, SNAT to the node ═ VXLAN ═▶ gateway: SNAT to the source address ─▶ host
//! ```
//!
//! [`EgressRules`] is the nftables table, and [`EgressRouting`] the tunnels, routes and routing rules. All outlive
//! the agent. What carries a marked flow needs no knowledge of its policy, so a flow keeps its path when that policy
//! changes or goes.

mod chains;
mod flows;
mod gateway;
mod mark;
mod plan;
mod routing;
mod rules;

pub use flows::{EgressFlow, egress_counters, egress_flows, failed_translations, forget_flows};
pub use mark::{EgressMark, MarkKind};
pub use plan::{
    EGRESS_TABLE, EgressPath, EgressRules, PolicyRules, Served, SteeredPods, TUNNEL_PORT,
    tunnel_name,
};
pub use routing::EgressRouting;
