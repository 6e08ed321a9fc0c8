//! The packet marks that rhumb uses inside a pod's network namespace. [`crate::EgressMark`] has those on the node.
//!
//! A mark on a socket is how the pod's rules tell the agent's own traffic from the application's.

/// Marks the agent's own sockets, so that they are not redirected back to it.
pub const UPSTREAM_MARK: u32 = 0x1000;

/// Marks the agent's DNS replies, which bear the nameserver's address.
pub const REPLY_MARK: u32 = 0x2000;

/// Marks packets for other hosts that must reach a transparent socket of the agent.
/// It also numbers their routing table and its rule.
pub(crate) const LOOPBACK_MARK: u32 = 0x3000;

/// Marks the sockets by which the agent delivers a client's connection to the application.
pub const DELIVERY_MARK: u32 = 0x4000;

/// The `SO_PRIORITY` that stands in for [`UPSTREAM_MARK`], on a socket that bears its application's own mark.
pub const AGENT_PRIORITY: u32 = 0x7268_0000;

/// What the conntrack mark of a flow on the [kernel path](crate::kernel_path) has. Its last byte is the flow's state.
pub(crate) const KERNEL_PATH: Bits = Bits { mask: !0xff, value: 0x7000 };

/// Some bits of a mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bits {
    pub(crate) mask: u32,
    pub(crate) value: u32,
}
