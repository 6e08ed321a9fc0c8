//! DNS capture in a pod.
//!
//! UDP is not translated: a NAT entry would tie a resolver that keeps its port to a dead listener.
//! A query is marked, routed to the loopback interface by that mark, and handed as it is to a
//! transparent socket. Rewriting the packet would do too, but not in a user namespace.

use std::net::SocketAddr;

use super::common::{
    LIVE_TABLES, accept_link_local, accept_non_syn, everything_like, lookup, owned_table,
};
use crate::{
    marks::{LOOPBACK_MARK, REPLY_MARK, UPSTREAM_MARK},
    nft::table::{Action, Chain, DNS_PORT, Hook, Match, Rule, TCP, Table, UDP},
};

/// Ahead of iptables' raw table. A zone that is set there, as Istio's DNS proxy does, would undo `notrack`.
pub(crate) const BEFORE_RAW: i32 = -301;

/// What captures a pod's DNS while the agent runs.
#[derive(Clone, Debug, Default)]
pub struct DnsRules {
    /// The agent's transparent UDP sockets, one for each family that the pod has.
    pub udp: Vec<SocketAddr>,
    /// Its TCP listeners.
    pub tcp: Vec<SocketAddr>,
    /// Whether another mesh redirects the pod's traffic. It would send the agent's lookups back.
    pub sidecar: bool,
}

impl DnsRules {
    /// The table's name.
    pub fn name(&self) -> String {
        format!("{LIVE_TABLES}dns_{}", self.udp.first().map_or(0, SocketAddr::port))
    }

    /// The table, which the kernel removes when the agent dies.
    pub fn table(self) -> Table {
        let own = vec![Match::Mark(UPSTREAM_MARK), Match::Port(DNS_PORT)];
        let mut divert = vec![
            Rule(vec![Match::Mark(REPLY_MARK)], Action::Untrack(REPLY_MARK)),
            Rule(own.clone(), Action::Accept),
            accept_link_local(),
        ];
        divert.extend(self.udp.iter().map(|to| {
            Rule(
                [lookup(UDP), vec![Match::To(everything_like(to.ip()))]].concat(),
                Action::Untrack(LOOPBACK_MARK),
            )
        }));
        let deliver = self.udp.iter().map(|to| {
            Rule(vec![Match::Mark(LOOPBACK_MARK), Match::Protocol(UDP)], Action::Deliver(*to))
        });

        let mut redirect = vec![accept_non_syn(), accept_link_local()];
        // Translating a flow to where it is going anyway keeps later chains from it.
        redirect.extend(
            self.tcp
                .iter()
                .filter(|_| self.sidecar)
                .map(|to| Rule(own.clone(), Action::MoveTo(everything_like(to.ip())))),
        );
        redirect.push(Rule(own, Action::Accept));
        redirect.extend(self.tcp.iter().map(|to| Rule(lookup(TCP), Action::Redirect(*to))));
        Table {
            chains: vec![
                Chain::new("divert", Hook::RouteOutput, BEFORE_RAW, divert),
                Chain::new("deliver", Hook::FilterPrerouting, -150, deliver.collect()),
                Chain::new("redirect_tcp", Hook::NatOutput, -120, redirect),
            ],
            ..owned_table(self.name())
        }
    }
}
