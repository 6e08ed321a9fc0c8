//! Makes the kernel hold a node's tunnels, and a routing rule and table for each mark.
//!
//! What is no longer wanted is found by asking the kernel, and stays until conntrack has no flow that needs it. So an
//! agent needs no memory of what an earlier one has made.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, Ipv6Addr},
};

use super::{
    flows::{egress_flows, forget_flows},
    mark::{EgressMark, MarkKind, OWN_BITS},
    plan::{EgressRules, PolicyRules, TUNNEL_PORT, TUNNELS, tunnel_name},
};
use crate::{
    netlink::{
        mark_routes::{self, MarkRoute},
        request::{family, octets},
        socket::Socket,
        vxlan::{self, Mac, Vxlan},
    },
    nft::table::TCP,
};

/// After the rule for the node's own addresses, which Cilium moves to 100, and before those of network plugins.
const RULE_PRIORITY: u32 = 102;
/// The outer IP, UDP and VXLAN headers, and the inner Ethernet one.
const OVERHEAD_IN_IPV4: u32 = 50;
const OVERHEAD_IN_IPV6: u32 = 70;
const USUAL_MTU: u32 = 1500;
/// A link with less would lose IPv6.
const MIN_MTU: u32 = 1280;

/// The calling thread's namespace's routing for egress flows.
#[derive(Debug, Default)]
pub struct EgressRouting {
    /// The peers that each link has been given, by its index.
    peers: BTreeMap<u32, BTreeSet<Vec<IpAddr>>>,
}

impl EgressRouting {
    /// Adds whatever is missing, and returns why not for each policy that it cannot do so for, by its number.
    pub fn apply(&mut self, rules: &EgressRules) -> BTreeMap<u32, String> {
        let apply =
            |policy: &PolicyRules| Some((policy.number, self.apply_policy(rules, policy).err()?));
        rules.policies.iter().filter_map(apply).collect()
    }

    /// Removes what `rules` do not call for, unless a flow still needs it and `spares_flows`. Returns whether any is left.
    pub fn remove_unwanted(&mut self, rules: &EgressRules, spares_flows: bool) -> io::Result<bool> {
        let socket = Socket::route()?;
        let unwanted = unwanted_rules(&socket, rules)?;
        let mut in_use = BTreeSet::new();
        if spares_flows && !unwanted.is_empty() {
            egress_flows(|flow| {
                // A probe is an ICMP flow, and may go on for as long as it is answered.
                if flow.is_open_connection || (flow.protocol != TCP && !is_icmp(flow.protocol)) {
                    in_use.extend(flow.mark);
                }
            })?;
        }
        let (kept, removed): (Vec<_>, Vec<_>) =
            unwanted.into_iter().partition(|(_, mark)| in_use.contains(mark));
        if !removed.is_empty() {
            // A closed connection can still send a late packet, which must not be let through as one of an open flow.
            let forgotten = forget_flows(|flow| {
                removed
                    .iter()
                    .any(|&(of, mark)| (of, Some(mark)) == (family(flow.client), flow.mark))
            });
            // An uninstall must go on where the kernel has no netlink for conntrack.
            if spares_flows {
                forgotten?;
            }
        }
        for (family, mark) in removed {
            mark_routes::remove(&socket, &route(family, mark))?;
        }
        let is_any_left = !kept.is_empty();
        let wanted = rules.policies.iter().filter(|policy| policy.needs_tunnel());
        let wanted = BTreeSet::from_iter(wanted.map(|policy| tunnel_name(policy.number)));
        for (name, index) in vxlan::list(&socket)?.into_iter().filter(|_| !is_any_left) {
            if name.starts_with(TUNNELS) && !wanted.contains(&name) {
                vxlan::delete(&socket, index)?;
                self.peers.remove(&index);
            }
        }
        Ok(is_any_left)
    }

    fn apply_policy(&mut self, rules: &EgressRules, policy: &PolicyRules) -> Result<(), String> {
        let socket = Socket::route().map_err(|error| error.to_string())?;
        for path in policy.paths.iter().filter(|path| path.mark.is(MarkKind::NextHop)) {
            let route =
                MarkRoute { via: Some(path.address), ..route(family(path.address), path.mark) };
            mark_routes::add(&socket, &route).map_err(|error| {
                format!("cannot route to the next hop {}, which must be on one of this node's links: {error}", path.address)
            })?;
        }
        if !policy.needs_tunnel() {
            return Ok(());
        }
        self.apply_tunnel(&socket, rules, policy).map_err(|error| match error.raw_os_error() {
            Some(libc::EOPNOTSUPP) => {
                "cannot make its tunnel: this kernel lacks VXLAN (CONFIG_VXLAN)".into()
            }
            Some(libc::EADDRINUSE) => {
                format!("cannot make its tunnel: another program has UDP port {TUNNEL_PORT}")
            }
            _ => format!("cannot make its tunnel: {error}"),
        })
    }

    fn apply_tunnel(
        &mut self,
        socket: &Socket,
        rules: &EgressRules,
        policy: &PolicyRules,
    ) -> io::Result<()> {
        let &local =
            rules.own.first().ok_or_else(|| io::Error::other("this node's Node has no address"))?;
        let tunnels =
            Vec::from_iter(policy.paths.iter().filter(|path| path.mark.is(MarkKind::Tunnel)));
        let is_gateway = |peer: &[IpAddr]| tunnels.iter().any(|path| peer.contains(&path.address));
        let outer = |peer: &[IpAddr]| {
            peer.iter().copied().find(|address| address.is_ipv4() == local.is_ipv4())
        };
        let peers = rules.peers.iter().filter(|peer| policy.served.is_some() || is_gateway(peer));
        let peers = Vec::from_iter(peers.filter_map(|peer| Some((peer, outer(peer)?))));

        let overhead = if local.is_ipv4() { OVERHEAD_IN_IPV4 } else { OVERHEAD_IN_IPV6 };
        let outer_mtu = peers.first().and_then(|(_, outer)| vxlan::mtu_towards(socket, *outer));
        let link = vxlan::ensure(
            socket,
            &Vxlan {
                name: tunnel_name(policy.number),
                vni: policy.number,
                local,
                port: TUNNEL_PORT,
                mac: mac(policy.key, local),
                mtu: outer_mtu.unwrap_or(USUAL_MTU).saturating_sub(overhead).max(MIN_MTU),
            },
        )?;

        let on_link =
            |address: IpAddr, mark| MarkRoute { link: Some(link), ..route(family(address), mark) };
        let sources = policy.served.iter().flat_map(|served| &served.sources);
        let returns = sources.map(|source| on_link(*source, policy.mark(MarkKind::Served)));
        let outward = tunnels.iter().filter_map(|path| {
            let (_, outer) = peers.iter().find(|(peer, _)| peer.contains(&path.address))?;
            let via = if path.address.is_ipv4() {
                path.address
            } else {
                link_local(mac(policy.key, *outer))
            };
            Some(MarkRoute { via: Some(via), ..on_link(path.address, path.mark) })
        });
        let known = self.peers.entry(link).or_default();
        for route in returns.chain(outward) {
            // A link that has been down has lost its neighbours along with its routes.
            if mark_routes::add(socket, &route)? {
                known.clear();
            }
            if i32::from(route.family) == libc::AF_INET {
                mark_routes::add_source_check(socket, &route, &tunnel_name(policy.number))?;
            }
        }
        for &(peer, outer) in peers.iter().filter(|(peer, _)| !known.contains(*peer)) {
            let mac = mac(policy.key, outer);
            let is_shared = |address: &IpAddr| rules.own_like(*address).is_some();
            let inner = peer.iter().copied().chain([link_local(mac)]).filter(is_shared);
            vxlan::add_peer(socket, link, mac, outer, inner)?;
        }
        known.extend(peers.into_iter().map(|(peer, _)| peer.clone()));
        Ok(())
    }
}

/// The family and mark of each routing rule of ours that `rules` do not call for.
fn unwanted_rules(socket: &Socket, rules: &EgressRules) -> io::Result<Vec<(u8, EgressMark)>> {
    let paths = rules.policies.iter().flat_map(|policy| &policy.paths);
    let served = rules.served().flat_map(|(policy, served)| {
        served.sources.iter().map(|source| (family(*source), policy.mark(MarkKind::Served)))
    });
    let wanted =
        BTreeSet::from_iter(paths.map(|path| (family(path.address), path.mark)).chain(served));
    let found = mark_routes::list(socket, RULE_PRIORITY)?.into_iter();
    let ours = found.filter_map(|(family, mark)| Some((family, EgressMark::parse(mark)?)));
    Ok(ours.filter(|rule| !wanted.contains(rule)).collect())
}

fn route(family: u8, mark: EgressMark) -> MarkRoute {
    MarkRoute {
        family,
        mark: mark.value(),
        mask: OWN_BITS,
        priority: RULE_PRIORITY,
        link: None,
        via: None,
    }
}

/// A node's MAC address in a policy's tunnel. Every node works it out alike, so none has to ask.
fn mac(key: u64, node: IpAddr) -> Mac {
    let [mut mac @ .., _, _] = key.to_be_bytes();
    for (index, byte) in octets(node).into_iter().rev().enumerate() {
        mac[5 - index % 5] ^= byte;
    }
    // Unicast, and locally administered.
    mac[0] = mac[0] & 0xfc | 2;
    mac
}

/// IPv6 takes a gateway that is not on the link only if no other link has a route to it, as the node's own would.
fn link_local(mac: Mac) -> IpAddr {
    let mut address = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0).octets();
    address[10..].copy_from_slice(&mac);
    address.into()
}

fn is_icmp(protocol: u8) -> bool {
    [libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6].contains(&protocol.into())
}
