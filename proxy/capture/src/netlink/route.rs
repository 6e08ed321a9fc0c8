//! The routes by which a pod's packets reach the agent's sockets.
//!
//! DNS capture and mTLS delivery need one for packets to other hosts. A socket that is bound to a device needs
//! its own, since it ignores every route through `lo`. They are all added inside the pod.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use netlink_bindings::{
    rt_route,
    rt_route::{PushRouteAttrs, Rtmsg},
    rt_rule,
    rt_rule::PushFibRuleAttrs,
};

use super::{
    link::{self, Link},
    mark_routes::rule_header,
    request::{Request, octets},
    socket::Socket,
};
use crate::marks::LOOPBACK_MARK;

/// Right after the kernel's own rule for local addresses.
const RULE_PRIORITY: u32 = 1;
/// Higher than that of any route that the kernel or the agent has through `lo`.
const BOUND_METRIC: u32 = 4096;

/// Adds or removes the routes and the rule, in the calling thread's namespace, which is that of `socket`. With no
/// table to send packets there they do nothing, so they may outlive the agent.
///
/// Once a namespace has had a routing rule, each of its route lookups is slower. A translated flow needs one for every
/// packet. So a pod gets this only when something marks its packets.
pub fn route_to_loopback(socket: &Socket, wanted: bool) -> io::Result<()> {
    in_each_family(socket, |family| {
        requests(family, wanted).into_iter().chain(bound_routes(family, wanted)).collect()
    })
}

/// The part of [`route_to_loopback`] that every pod needs: it lets a socket that is bound to `eth0` be redirected.
pub fn route_bound_sockets(socket: &Socket) -> io::Result<()> {
    in_each_family(socket, |family| bound_routes(family, true))
}

fn in_each_family(socket: &Socket, requests: impl Fn(u8) -> Vec<Request>) -> io::Result<()> {
    let is_done = [libc::EEXIST, libc::ENOENT, libc::ESRCH];
    let lacks_ipv6 = [libc::EAFNOSUPPORT, libc::EOPNOTSUPP, libc::EACCES];
    for (family, harmless) in [
        (libc::AF_INET as u8, is_done.to_vec()),
        (libc::AF_INET6 as u8, [is_done, lacks_ipv6].concat()),
    ] {
        for request in requests(family) {
            socket.call_unless(&request, &harmless)?;
        }
    }
    Ok(())
}

/// The index of an interface of the calling thread's namespace.
pub(crate) fn link_index(name: &str) -> Option<u32> {
    Link::named(&Socket::route().ok()?, name).map(|link| link.index)
}

/// The index of the interface that joins the calling thread's pod to its node. Container runtimes call that
/// `eth0`. If the pod has made it a port of a bridge, the bridge is what the pod's IP traffic uses.
pub(crate) fn uplink_index() -> Option<u32> {
    Link::named(&Socket::route().ok()?, "eth0").map(|link| link.master.unwrap_or(link.index))
}

/// Sets the loopback interface up.
pub(crate) fn raise_loopback() -> io::Result<()> {
    let mut request = Request::default();
    request.message(libc::RTM_NEWLINK, 0, &link::header(link::LOOPBACK_INDEX, true), |m| m);
    Socket::route()?.call(&request).map(drop)
}

/// `ip route add local 127.0.0.1 dev eth0 table local` and `ip route add local default dev eth0 table MARK`,
/// or their deletions. Their metric keeps every other socket off them.
fn bound_routes(family: u8, wanted: bool) -> Vec<Request> {
    let Some(uplink) = link_index("eth0") else { return Vec::new() };
    let loopback = match i32::from(family) {
        libc::AF_INET => IpNet::from(IpAddr::from(Ipv4Addr::LOCALHOST)),
        _ => IpNet::from(IpAddr::from(Ipv6Addr::LOCALHOST)),
    };
    let route = |(table, prefix_len): (u32, u8)| {
        let header = Rtmsg { rtm_dst_len: prefix_len, ..local_route(family) };
        let (kind, flags) = match wanted {
            true => (libc::RTM_NEWROUTE, libc::NLM_F_CREATE | libc::NLM_F_EXCL),
            false => (libc::RTM_DELROUTE, 0),
        };
        let mut request = Request::default();
        request.message(kind, flags, header.as_slice(), |m| {
            if prefix_len > 0 {
                m.bytes(libc::RTA_DST, &octets(loopback.addr()));
            }
            m.bytes(libc::RTA_TABLE, &table.to_ne_bytes())
                .bytes(libc::RTA_OIF, &uplink.to_ne_bytes())
                .bytes(libc::RTA_PRIORITY, &BOUND_METRIC.to_ne_bytes())
        });
        request
    };
    [(libc::RT_TABLE_LOCAL.into(), loopback.prefix_len()), (LOOPBACK_MARK, 0)].map(route).into()
}

fn local_route(family: u8) -> Rtmsg {
    Rtmsg {
        rtm_family: family,
        rtm_protocol: libc::RTPROT_STATIC,
        rtm_scope: libc::RT_SCOPE_HOST,
        rtm_type: libc::RTN_LOCAL,
        ..Rtmsg::new()
    }
}

/// `ip route add local default dev lo table MARK` and `ip rule add fwmark MARK table MARK`, or their
/// deletions.
fn requests(family: u8, wanted: bool) -> [Request; 2] {
    let route = local_route(family);
    let rule = rule_header(family);
    let describe_route = |attributes: PushRouteAttrs<&mut Vec<u8>>| {
        attributes.push_table(LOOPBACK_MARK).push_oif(link::LOOPBACK_INDEX);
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
