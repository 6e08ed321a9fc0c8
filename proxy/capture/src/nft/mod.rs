//! nftables: tables as plain values, and [`Nftables`], which makes the kernel hold them.
//!
//! A [`Table`] can be compared and tested with no kernel. To write one, `variant` splits each rule as the kernel
//! needs, `expression` compiles it, `message` wraps the result in netlink messages, and [`Nftables`] sends them as
//! one transaction.

pub(crate) mod assembler;
pub(crate) mod counter;
pub(crate) mod counter_set;
pub(crate) mod expression;
pub(crate) mod foreign;
pub(crate) mod message;
pub(crate) mod nftables;
pub(crate) mod packet_field;
pub(crate) mod pod_firewall;
pub(crate) mod raw_expression;
pub(crate) mod ruleset;
pub(crate) mod table;
pub(crate) mod variant;

pub use nftables::Nftables;
pub use ruleset::Ruleset;
pub use table::{Action, Chain, Hook, Match, Port, Ports, Ranges, Rule, TCP, Table, UDP};

#[allow(deprecated, reason = "the released names")]
pub use crate::compat::nft::*;
