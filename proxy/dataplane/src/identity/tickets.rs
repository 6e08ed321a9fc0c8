//! The tickets by which one pod resumes its TLS sessions.
//!
//! A ticket is used once. rustls's own store keeps eight for each peer, so of 32 connections that are opened together
//! most would make a full handshake. Here one busy peer may have all of the room.

use std::{collections::VecDeque, sync::Mutex};

use rustls::{
    NamedGroup,
    client::{ClientSessionStore, Tls12ClientSessionValue, Tls13ClientSessionValue},
    pki_types::ServerName,
};

use crate::sync::lock;

/// The most tickets that a pod keeps. The oldest makes way.
const MAX_TICKETS: usize = 512;

/// The oldest is first.
#[derive(Debug, Default)]
pub(super) struct Tickets(Mutex<VecDeque<(ServerName<'static>, Tls13ClientSessionValue)>>);

impl ClientSessionStore for Tickets {
    fn insert_tls13_ticket(&self, peer: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        let mut tickets = lock(&self.0);
        if tickets.len() == MAX_TICKETS {
            tickets.pop_front();
        }
        tickets.push_back((peer, ticket));
    }

    fn take_tls13_ticket(&self, peer: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        let mut tickets = lock(&self.0);
        let newest = tickets.iter().rposition(|(known, _)| known == peer)?;
        tickets.remove(newest).map(|(_, ticket)| ticket)
    }

    // With no hint, a peer is offered the hybrid key exchange again, in case its agent has been upgraded.
    fn set_kx_hint(&self, _: ServerName<'static>, _: NamedGroup) {}

    fn kx_hint(&self, _: &ServerName<'_>) -> Option<NamedGroup> {
        None
    }

    fn set_tls12_session(&self, _: ServerName<'static>, _: Tls12ClientSessionValue) {}

    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        None
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {}
}
