//! Reads a namespace's routes and routing rules for [`crate::routing`], and tells when they change.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::{AsFd, AsRawFd, RawFd},
};

use ipnet::IpNet;
use netlink_bindings::{
    rt_route,
    rt_route::{OpGetrouteDump, Rtmsg},
    rt_rule,
    rt_rule::{FibRuleHdr, FrAct, OpGetruleDump},
    traits::NetlinkRequest,
};
use rustix::net::netlink::SocketAddrNetlink;

use super::{request::family, socket::Socket};
use crate::routing::{Hop, Route, Routing, RoutingRule};

/// The most routes that are read of each family. A pod that speaks BGP could have a million.
const MAX_ROUTES: usize = 1000;
/// The most rules that are read of each family.
const MAX_RULES: usize = 32;
/// From `linux/fib_rules.h`.
const FIB_RULE_INVERT: u32 = 2;
/// Where a `struct rtnexthop` has its interface.
const NEXT_HOP_INTERFACE: usize = 4;
const GROUPS: [u32; 5] = [
    // A link that goes down loses its IPv4 routes with no word of them.
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
];

/// A socket that becomes readable when its namespace's links or routing change.
#[derive(Debug)]
pub struct RouteEvents(Socket);

impl RouteEvents {
    /// For the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        let socket = Socket::route()?;
        let groups = GROUPS.iter().map(|group| 1 << (group - 1)).sum();
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        // Only the fact of a change matters, so the kernel may as well drop all but the first few.
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        Ok(Self(socket))
    }

    /// Discards the events so far.
    pub fn clear(&self) {
        let _ = self.0.receive();
    }
}

impl AsRawFd for RouteEvents {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl Routing {
    /// That of the calling thread's namespace, which has these addresses. They count as local even if there are
    /// too many routes to read.
    pub(crate) fn read(addresses: &[IpAddr]) -> io::Result<Self> {
        let local = |&address: &IpAddr| Route {
            table: libc::RT_TABLE_LOCAL.into(),
            to: address.into(),
            metric: 0,
            hop: Hop::Local,
        };
        let mut routing = Self { routes: addresses.iter().map(local).collect(), ..Self::default() };
        for any in [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()] {
            let rules = match rules(any) {
                Err(_) if any.is_ipv6() && !addresses.iter().any(IpAddr::is_ipv6) => continue,
                rules => rules?,
            };
            let routes = routes(any)?;
            routing.is_partial |= rules.len() == MAX_RULES || routes.len() == MAX_ROUTES;
            routing.rules.extend(rules.into_iter().flatten());
            routing.routes.extend(routes.into_iter().flatten());
        }
        Ok(routing)
    }
}

/// The rules of the family whose unspecified address is `any`. None stands for one that decides no route.
pub(crate) fn rules(any: IpAddr) -> io::Result<Vec<Option<RoutingRule>>> {
    let header = FibRuleHdr { family: family(any), ..FibRuleHdr::new() };
    let replies =
        Socket::route()?.dump(&rt_rule::Request::new().op_getrule_dump(&header), MAX_RULES)?;
    let parse = |reply: &Vec<u8>| {
        let (header, rule) = OpGetruleDump::decode_reply(reply);
        let table = match FrAct::from_value(header.action.into())? {
            FrAct::ToTbl => Some(rule.get_table().ok()?),
            FrAct::Blackhole | FrAct::Unreachable | FrAct::Prohibit => None,
            _ => return None,
        };
        let selectors = [
            header.tos != 0,
            rule.get_fwmark().is_ok(),
            rule.get_iifname().is_ok(),
            rule.get_oifname().is_ok(),
            rule.get_uid_range().is_ok(),
            rule.get_ip_proto().is_ok(),
            rule.get_sport_range().is_ok(),
            rule.get_dport_range().is_ok(),
        ];
        Some(RoutingRule {
            from: IpNet::new(rule.get_src().unwrap_or(any), header.src_len).ok()?,
            to: IpNet::new(rule.get_dst().unwrap_or(any), header.dst_len).ok()?,
            has_other_selector: selectors.contains(&true),
            is_inverted: header.flags & FIB_RULE_INVERT != 0,
            table,
            suppressed_length: rule.get_suppress_prefixlen().ok().and_then(|n| n.try_into().ok()),
        })
    };
    Ok(replies.iter().map(parse).collect())
}

fn routes(any: IpAddr) -> io::Result<Vec<Option<Route>>> {
    let header = Rtmsg { rtm_family: family(any), ..Rtmsg::new() };
    let replies =
        Socket::route()?.dump(&rt_route::Request::new().op_getroute_dump(&header), MAX_ROUTES)?;
    let parse = |reply: &Vec<u8>| {
        let (header, route) = OpGetrouteDump::decode_reply(reply);
        let first_of_several = || {
            let hops = route.get_multipath().ok()?;
            Some(u32::from_ne_bytes(*hops.get(NEXT_HOP_INTERFACE..)?.first_chunk()?))
        };
        let hop = match header.rtm_type {
            libc::RTN_LOCAL => Hop::Local,
            libc::RTN_THROW => Hop::Throw,
            libc::RTN_BLACKHOLE | libc::RTN_UNREACHABLE | libc::RTN_PROHIBIT => Hop::Unreachable,
            _ => Hop::Link(route.get_oif().ok().or_else(first_of_several)?),
        };
        // The dump has cached exceptions too, such as a path's MTU.
        (header.rtm_flags & libc::RTM_F_CLONED == 0).then_some(())?;
        Some(Route {
            table: route.get_table().ok()?,
            to: IpNet::new(route.get_dst().unwrap_or(any), header.rtm_dst_len).ok()?,
            metric: route.get_priority().unwrap_or_default(),
            hop,
        })
    };
    Ok(replies.iter().map(parse).collect())
}
