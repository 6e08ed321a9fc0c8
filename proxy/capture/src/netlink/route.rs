//! The route by which a pod's packets for other hosts reach the agent's transparent sockets.
//!
//! DNS capture and mTLS delivery both need it. It is added inside the pod.

use std::io;

use netlink_bindings::{
    rt_route,
    rt_route::{PushRouteAttrs, Rtmsg},
    rt_rule,
    rt_rule::{FibRuleHdr, FrAct, PushFibRuleAttrs},
};

use super::{request::Request, socket::Socket};
use crate::marks::LOOPBACK_MARK;

/// The interface index that `lo` has in every namespace.
const LOOPBACK_INDEX: u32 = 1;
/// Right after the kernel's own rule for local addresses.
const RULE_PRIORITY: u32 = 1;

/// Adds or removes the route for `LOOPBACK_MARK`, in the namespace of `socket`. With no table to
/// mark packets it does nothing, so it may outlive the agent.
pub fn route_to_loopback(socket: &Socket, wanted: bool) -> io::Result<()> {
    for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
        for request in requests(family, wanted) {
            let Err(error) = socket.call(&request) else { continue };
            let is_done =
                matches!(error.raw_os_error(), Some(libc::EEXIST | libc::ENOENT | libc::ESRCH));
            let lacks_ipv6 = matches!(
                error.raw_os_error(),
                Some(libc::EAFNOSUPPORT | libc::EOPNOTSUPP | libc::EACCES)
            );
            if !(is_done || (lacks_ipv6 && family == libc::AF_INET6 as u8)) {
                return Err(error);
            }
        }
    }
    Ok(())
}

/// `ip route add local default dev lo table MARK` and `ip rule add fwmark MARK table MARK`, or their
/// deletions.
fn requests(family: u8, wanted: bool) -> [Request; 2] {
    let route = Rtmsg {
        rtm_family: family,
        rtm_protocol: libc::RTPROT_STATIC,
        rtm_scope: libc::RT_SCOPE_HOST,
        rtm_type: libc::RTN_LOCAL,
        ..Rtmsg::new()
    };
    let rule = FibRuleHdr { family, action: FrAct::ToTbl as u8, ..FibRuleHdr::new() };
    let describe_route = |attributes: PushRouteAttrs<&mut Vec<u8>>| {
        attributes.push_table(LOOPBACK_MARK).push_oif(LOOPBACK_INDEX);
    };
    let describe_rule = |attributes: PushFibRuleAttrs<&mut Vec<u8>>| {
        attributes
            .push_table(LOOPBACK_MARK)
            .push_fwmark(LOOPBACK_MARK)
            .push_priority(RULE_PRIORITY);
    };
    if wanted {
        let mut route = rt_route::Request::new().set_create().set_excl().op_newroute_do(&route);
        let mut rule = rt_rule::Request::new().set_create().set_excl().op_newrule_do(&rule);
        describe_route(route.encode());
        describe_rule(rule.encode());
        [Request::of(&route), Request::of(&rule)]
    } else {
        let mut route = rt_route::Request::new().op_delroute_do(&route);
        let mut rule = rt_rule::Request::new().op_delrule_do(&rule);
        describe_route(route.encode());
        describe_rule(rule.encode());
        [Request::of(&route), Request::of(&rule)]
    }
}
