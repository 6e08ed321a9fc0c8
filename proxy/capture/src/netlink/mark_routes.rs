//! Routing by mark: a rule, and a table with the mark's number that holds one default route.

use std::{io, net::IpAddr};

use netlink_bindings::{
    rt_route,
    rt_route::Rtmsg,
    rt_rule,
    rt_rule::{FibRuleHdr, FrAct, OpGetruleDump, PushFibRuleAttrs},
    traits::NetlinkRequest,
};

use super::{
    request::{Request, octets},
    socket::Socket,
};

/// From `linux/rtnetlink.h`: the gateway is on the link, whatever its address.
const RTNH_F_ONLINK: u32 = 4;

/// Where the packets of one family that have one mark go.
#[derive(Clone, Copy)]
pub(crate) struct MarkRoute {
    pub(crate) family: u8,
    pub(crate) mark: u32,
    pub(crate) mask: u32,
    pub(crate) priority: u32,
    /// With none, the kernel finds the link that `via` is on.
    pub(crate) link: Option<u32>,
    pub(crate) via: Option<IpAddr>,
}

/// Adds the route and then the rule, where they are missing. Returns whether the route was.
pub(crate) fn add(socket: &Socket, route: &MarkRoute) -> io::Result<bool> {
    let is_on_link = route.link.is_some() && route.via.is_some_and(|via| via.is_ipv4());
    let header = Rtmsg {
        rtm_family: route.family,
        rtm_protocol: libc::RTPROT_STATIC,
        rtm_scope: if route.via.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK },
        rtm_type: libc::RTN_UNICAST,
        rtm_flags: if is_on_link { RTNH_F_ONLINK } else { 0 },
        ..Rtmsg::new()
    };
    let mut request = Request::default();
    request.message(
        libc::RTM_NEWROUTE,
        libc::NLM_F_CREATE | libc::NLM_F_EXCL,
        header.as_slice(),
        |m| {
            if let Some(link) = route.link {
                m.bytes(libc::RTA_OIF, &link.to_ne_bytes());
            }
            if let Some(via) = route.via {
                m.bytes(libc::RTA_GATEWAY, &octets(via));
            }
            m.bytes(libc::RTA_TABLE, &route.mark.to_ne_bytes())
        },
    );
    let is_new = socket.call_unless(&request, &[libc::EEXIST])?;
    let mut rule =
        rt_rule::Request::new().set_create().set_excl().op_newrule_do(&rule_header(route.family));
    describe_rule(rule.encode(), route);
    socket.call_unless(&Request::of(&rule), &[libc::EEXIST])?;
    Ok(is_new)
}

/// Adds two rules for the kernel's check of a packet's source, which asks how an answer to it would be routed.
///
/// For a marked packet on its way to `link`, the first has the main table say. The check uses the mark only with
/// `src_valid_mark`, which WireGuard's tools set. A packet from `link` passes the loose check at its first lookup, but the
/// kernel then looks for a route back by `link` too, and ignores a failure. The second rule cuts that search short.
pub(crate) fn add_source_check(socket: &Socket, route: &MarkRoute, link: &str) -> io::Result<()> {
    let new_rule = |header| rt_rule::Request::new().set_create().set_excl().op_newrule_do(&header);
    let mut to_link = new_rule(rule_header(route.family));
    describe_source_check(to_link.encode().push_iifname_bytes(link.as_bytes()), route);
    let mut from_link = new_rule(unreachable_header(route.family));
    describe_unreachable(from_link.encode().push_oifname_bytes(link.as_bytes()), route);
    for rule in [to_link, from_link] {
        socket.call_unless(&Request::of(&rule), &[libc::EEXIST])?;
    }
    Ok(())
}

/// Removes the route and then the rule, by which [`list`] would find it again.
pub(crate) fn remove(socket: &Socket, route: &MarkRoute) -> io::Result<()> {
    let header =
        Rtmsg { rtm_family: route.family, rtm_scope: libc::RT_SCOPE_NOWHERE, ..Rtmsg::new() };
    let mut default = rt_route::Request::new().op_delroute_do(&header);
    default.encode().push_table(route.mark);
    let mut rule = rt_rule::Request::new().op_delrule_do(&rule_header(route.family));
    describe_rule(rule.encode(), route);
    let mut source_check = rt_rule::Request::new().op_delrule_do(&rule_header(route.family));
    describe_source_check(source_check.encode(), route);
    let mut unreachable = rt_rule::Request::new().op_delrule_do(&unreachable_header(route.family));
    describe_unreachable(unreachable.encode(), route);
    let rules = [source_check, unreachable, rule].map(|rule| Request::of(&rule));
    for request in [Request::of(&default)].into_iter().chain(rules) {
        socket.call_unless(&request, &[libc::ENOENT, libc::ESRCH])?;
    }
    Ok(())
}

/// The family and mark of each such rule that has this priority.
pub(crate) fn list(socket: &Socket, priority: u32) -> io::Result<Vec<(u8, u32)>> {
    let replies = socket.execute(&rt_rule::Request::new().op_getrule_dump(&FibRuleHdr::new()))?;
    let parse = |reply: &Vec<u8>| {
        let (header, rule) = OpGetruleDump::decode_reply(reply);
        let mark = rule.get_fwmark().ok()?;
        (rule.get_priority().ok()? == priority && rule.get_table().ok()? == mark)
            .then_some((header.family, mark))
    };
    Ok(replies.iter().filter_map(parse).collect())
}

pub(super) fn rule_header(family: u8) -> FibRuleHdr {
    FibRuleHdr { family, action: FrAct::ToTbl as u8, ..FibRuleHdr::new() }
}

fn unreachable_header(family: u8) -> FibRuleHdr {
    FibRuleHdr { action: FrAct::Unreachable as u8, ..rule_header(family) }
}

fn describe_rule(attributes: PushFibRuleAttrs<&mut Vec<u8>>, route: &MarkRoute) {
    describe_mark(attributes.push_table(route.mark).push_priority(route.priority), route);
}

fn describe_source_check(attributes: PushFibRuleAttrs<&mut Vec<u8>>, route: &MarkRoute) {
    describe_mark(
        attributes.push_table(libc::RT_TABLE_MAIN.into()).push_priority(route.priority - 1),
        route,
    );
}

/// The kernel never consults this rule's table, which only tells it from another route's.
fn describe_unreachable(attributes: PushFibRuleAttrs<&mut Vec<u8>>, route: &MarkRoute) {
    attributes
        .push_table(route.mark)
        .push_priority(route.priority + 1)
        .push_protocol(libc::RTPROT_KERNEL);
}

fn describe_mark(attributes: PushFibRuleAttrs<&mut Vec<u8>>, route: &MarkRoute) {
    attributes
        .push_fwmark(route.mark)
        .push_fwmask(route.mask)
        // systemd-networkd deletes every rule that is neither its own nor the kernel's.
        .push_protocol(libc::RTPROT_KERNEL);
}
