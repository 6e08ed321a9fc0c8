//! A long mTLS connection is authenticated again before its certificates end.

use std::{io::ErrorKind::ConnectionReset, thread, time::Duration};

use crate::{
    handover::transfer::Transfer,
    mesh::{Layout, Mesh, previous_release},
    support::{carries, ending, rhumb},
};

const LIFETIME: Duration = Duration::from_secs(12);

fn with_short_certificates() -> Mesh {
    let mut mesh = Mesh::new(Layout::TwoNodes);
    mesh.start_destination(rhumb(), &[&format!("--certificate-lifetime={}s", LIFETIME.as_secs())]);
    mesh
}

#[test]
fn idle_busy_and_stalled_connections_outlive_their_certificates_until_there_are_no_new_ones() {
    let mut mesh = with_short_certificates();
    mesh.start_agents(rhumb);
    let [idle, busy, stalled] = [(); 3].map(|()| mesh.open("\0"));
    let transfers = [
        Transfer::flowing(&busy.0, &busy.1),
        Transfer::flowing(&busy.1, &busy.0),
        Transfer::stalled(&stalled.0, &stalled.1),
        Transfer::stalled(&stalled.1, &stalled.0),
    ];
    thread::sleep(LIFETIME + Duration::from_secs(1));
    transfers.into_iter().for_each(Transfer::finish);
    carries(&idle.0, &idle.1, "authenticated again");
    assert!(mesh.metric(1, "handshakes_total") >= 6);

    mesh.destination = None;
    assert_eq!((ending(&idle.0), ending(&idle.1)), (Some(ConnectionReset), Some(ConnectionReset)));
}

#[test]
fn a_connection_with_an_agent_that_cannot_handshake_again_ends_with_its_certificate() {
    for releases in [[rhumb, previous_release], [previous_release, rhumb]] {
        let mut mesh = with_short_certificates();
        mesh.agents = vec![mesh.start_agent(0, releases[0]()), mesh.start_agent(1, releases[1]())];
        mesh.wait_for_mtls();
        let (client, server) = mesh.open("\0");
        let upload = Transfer::flowing(&client, &server);
        assert!(
            std::io::Read::read(&mut &client, &mut [0])
                .map_or_else(|e| e.kind() == ConnectionReset, |n| n == 0)
        );
        assert!(upload.end().is_err());
    }
}

#[test]
fn a_connection_follows_a_certificate_that_is_shorter_than_its_last() {
    let mut mesh = Mesh::start(Layout::TwoNodes);
    let (client, server) = mesh.open("\0");
    mesh.start_destination(rhumb(), &[&format!("--certificate-lifetime={}s", LIFETIME.as_secs())]);
    mesh.upgrade(&[0], rhumb);
    thread::sleep(LIFETIME + Duration::from_secs(1));
    carries(&client, &server, "authenticated again");
}
