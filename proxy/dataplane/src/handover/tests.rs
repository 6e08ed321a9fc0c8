//! Two mTLS sessions on a wire in memory, which are renewed and moved at every point of their streams.

use std::{collections::VecDeque, io::IoSlice, sync::Arc};

use prost::Message;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, SanType};
use rhumb_destination_core::Trust;
use rustls::pki_types::PrivateKeyDer;

use crate::{
    identity::{
        credentials::{Credentials, TrustBundle},
        handshake::PodAuthenticator,
        store::{Side, TlsState},
    },
    net::session::{Phase, SavedSession, Session},
};

struct End {
    session: Session,
    tls: Arc<TlsState>,
    side: Side,
    /// What it has written, and the other end has not read.
    wire: VecDeque<u8>,
    sent: Vec<u8>,
    received: Vec<u8>,
}

/// One pod's certificate for each of these namespaces, from one issuer.
fn pods<const N: usize>(namespaces: [&str; N]) -> [Arc<TlsState>; N] {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let issuer = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
    let trust = Trust { roots: vec![issuer.der().clone()], issuer: 0 };
    let bundle = TrustBundle { trust, domain: "cluster.local".parse().unwrap() };
    namespaces.map(|namespace| {
        let (key, mut leaf) = (KeyPair::generate().unwrap(), CertificateParams::default());
        let uri = format!("spiffe://cluster.local/ns/{namespace}/sa/default");
        leaf.subject_alt_names = vec![SanType::URI(uri.try_into().unwrap())];
        let chain = vec![leaf.signed_by(&key, &issuer).unwrap().der().clone()];
        let key =
            Credentials::certified_key(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()));
        let tls = TlsState::new("pod".into());
        tls.credentials.store(Some(Credentials::new(&key.unwrap(), &bundle).unwrap().into()));
        Arc::new(tls)
    })
}

fn authenticator(tls: &Arc<TlsState>, side: Side) -> Box<PodAuthenticator> {
    PodAuthenticator::new(tls, side, ([10, 0, 0, 1], 80).into(), None)
}

fn connect(client: &Arc<TlsState>, server: &Arc<TlsState>) -> [End; 2] {
    let mut ends = [(client, Side::Client), (server, Side::Server)].map(|(tls, side)| {
        let session = Session::new(authenticator(tls, side)).unwrap();
        let (wire, sent, received) = Default::default();
        End { session, tls: tls.clone(), side, wire, sent, received }
    });
    settle(&mut ends);
    ends
}

impl End {
    fn flush(&mut self) {
        while self.session.wants_write() {
            self.session.write(&mut self.wire).unwrap();
        }
    }

    fn hear(&mut self, other: &mut Self, most: usize) {
        if self.session.wants_read() {
            let bytes: Vec<_> = other.wire.drain(..most.min(other.wire.len())).collect();
            let mut out = [0; 100];
            let count = self.session.decrypt(&bytes, &mut out);
            self.received.extend(&out[..count]);
            self.session.acknowledge(count);
        }
    }

    fn read(&mut self) {
        let mut out = [0; 4096];
        while let count @ 1.. = self.session.stream.read(&mut out) {
            self.received.extend(&out[..count]);
            self.session.acknowledge(count);
        }
    }

    /// Goes on in another agent, with only what a hand-over carries.
    fn restore(&mut self) -> bool {
        let Some(saved) = self.session.save() else { return false };
        let saved = SavedSession::decode(&*saved.encode_to_vec()).unwrap();
        self.session = Session::restore(saved, authenticator(&self.tls, self.side)).unwrap();
        true
    }
}

fn settle([a, b]: &mut [End; 2]) {
    for _ in 0..8 {
        a.flush();
        b.hear(a, usize::MAX);
        b.flush();
        a.hear(b, usize::MAX);
    }
}

#[test]
fn no_byte_is_lost_repeated_or_reordered_however_renewals_and_moves_interleave() {
    let ([client, server], mut moves) = (pods(["a", "b"]), 0);
    for seed in 0..30 {
        let (mut ends, mut random) = (connect(&client, &server), fastrand::Rng::with_seed(seed));
        for _ in 0..600 {
            ends.rotate_left(random.usize(..2));
            let [own, other] = &mut ends;
            match random.u16(..400) {
                ..80 if own.session.can_send() && !own.session.stream.state.has_ended => {
                    let mut bytes = vec![0; random.usize(1..2000)];
                    random.fill(&mut bytes);
                    own.session.encrypt(&[IoSlice::new(&bytes)]).unwrap();
                    own.sent.extend(bytes);
                }
                ..160 => own.flush(),
                160..300 => own.hear(other, 1 << random.u8(..14)),
                300..320 => own.read(),
                320..330 => own.session.renew(),
                330..345 => own.session.pause(),
                345..355 => own.session.resume(),
                355..399 => moves += usize::from(own.restore()),
                399.. => own.session.end(),
            }
        }
        for end in &mut ends {
            end.session.resume();
            end.session.end();
        }
        settle(&mut ends);
        ends.iter_mut().for_each(End::read);
        let [a, b] = &ends;
        assert!(a.received == b.sent && b.received == a.sent, "seed {seed}");
        for End { session, .. } in &ends {
            assert!(matches!(session.phase, Phase::Open), "seed {seed}: {:?}", session.phase);
            assert!(session.stream.state.has_peer_ended, "seed {seed}");
        }
    }
    assert!(moves > 50, "{moves}");
}

#[test]
fn a_later_handshake_must_be_with_the_same_identity() {
    let [client, server, other] = pods(["a", "b", "c"]);
    for impostor in 0..2 {
        let mut ends = connect(&client, &server);
        ends.iter_mut().for_each(|end| end.session.pause());
        settle(&mut ends);
        ends[impostor].tls = other.clone();
        assert!(ends.iter_mut().all(End::restore));
        settle(&mut ends);
        let error = ends[1 - impostor].session.check().unwrap_err();
        assert!(error.to_string().contains("c/default"), "{error}");
    }
}

#[test]
fn a_sender_waits_for_a_reader_that_has_stopped_and_no_longer_than_that() {
    let [client, server] = pods(["a", "b"]);
    let mut ends = connect(&client, &server);
    for _ in 0..100 {
        if ends[0].session.can_send() {
            ends[0].session.encrypt(&[IoSlice::new(&[0; 16 << 10])]).unwrap();
        }
    }
    settle(&mut ends);
    assert_eq!(ends[1].received.len() + ends[1].session.stream.unread().len(), 512 << 10);
    assert!(!ends[0].session.can_send());
    ends[1].read();
    settle(&mut ends);
    assert!(ends[0].session.can_send());
}
