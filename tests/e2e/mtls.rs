//! Mutual TLS between enrolled pods.

use std::{
    fs, io,
    io::Write,
    net::{Shutdown, SocketAddr, TcpListener},
    os::unix::fs::symlink,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{Agent, Answer, Service, Transport::Tcp, twin};
use serde_json::json;

use crate::{
    pki::{Issuer, Pair, edit_app},
    support::{APP, accept, applied, ending, eventually, metric, rhumb, run},
};

#[test]
fn services_and_pods_are_called_with_mtls_from_the_clients_own_address() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    for family in 0..2 {
        for to in [twin(APP.0)[family], pair.app.addresses[family]] {
            let before = pair.handshakes(&agent);
            assert_eq!(
                pair.client.ask(Tcp, (to, APP.1)),
                Answer::From("app".into(), pair.client.addresses[family])
            );
            assert_eq!(pair.handshakes(&agent), before + 1, "{to}");
            assert_eq!(
                pair.plain.ask(Tcp, (to, APP.1)),
                Answer::From("app".into(), pair.plain.addresses[family])
            );
            assert_eq!(pair.handshakes(&agent), before + 1, "{to}");
        }
    }
    assert!(metric(&agent, &pair.cluster, r#"side="client",resumed="true""#) >= 2);
    // A pod that calls itself never leaves itself.
    assert_eq!(pair.app.ask(Tcp, APP).to_string(), "app");
    assert_eq!(pair.app.ask(Tcp, pair.at(APP.1)).to_string(), "app");
    assert!((80_000..=86_400).contains(&metric(
        &agent,
        &pair.cluster,
        r#"expiry_seconds{workload="shop/test""#
    )));
}

#[test]
fn http_connections_are_pooled_and_ports_are_reused_without_a_hitch() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    (0..100).for_each(|_| assert_eq!(pair.client.ask(Tcp, APP).to_string(), "app"));
    assert!(pair.handshakes(&agent) < 50);
    // Each delivery has its client's port, which an earlier one had a moment ago.
    pair.client.ephemeral_ports(50).unwrap();
    pair.client.sysctl("ipv4/tcp_max_tw_buckets", "0").unwrap();
    for _ in 0..300 {
        let mut client = pair.client.connect(pair.at(APP.1)).unwrap();
        client.write_all(b"\r\n").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        assert!(io::read_to_string(client).unwrap().contains("app"));
    }
}

#[test]
fn the_mark_survives_a_network_that_clears_dscp_and_a_port_filter_keeps_its_meaning() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    let rules = format!(
        "table ip net {{ chain f {{ type filter hook forward priority 10; ip dscp set 0;
         ct state established accept; ip saddr {} tcp dport {} accept; meta l4proto tcp reject with tcp reset; }}; }}",
        pair.client.addresses[0], APP.1
    );
    run(&pair.cluster.node, "nft", &[&rules]);
    assert_eq!(pair.client.ask(Tcp, APP).to_string(), "app");
    assert_eq!(pair.handshakes(&agent), 1);
    assert!(!matches!(pair.client.ask(Tcp, pair.at(APP.1 + 1)), Answer::From(..)));
    assert_eq!(pair.plain.ask(Tcp, APP), Answer::Refused);
}

/// What `openssl s_client` prints, having sent a request with these flags on a marked connection.
fn openssl_client(pair: &Pair, flags: &[String]) -> String {
    let listener = pair.plain.run(|| TcpListener::bind("127.0.0.1:0")).unwrap();
    let mut command = Command::new("openssl");
    command.args(["s_client", "-ign_eof", "-alpn", "rhumb/1", "-verify_return_error", "-CAfile"]);
    command
        .arg(pair.issuer.0.join("ca.crt"))
        .args(flags)
        .arg(listener.local_addr().unwrap().to_string());
    let mut openssl = pair
        .plain
        .spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()))
        .unwrap();
    openssl.0.stdin.take().unwrap().write_all(b"\0\x02\r\n").unwrap();
    let (near, far) = (accept(&listener), pair.forge(APP.1).unwrap());
    far.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &near, &mut &far));
        let _ = io::copy(&mut &far, &mut &near);
        let _ = near.shutdown(Shutdown::Both);
    });
    let mut printed = Vec::new();
    io::copy(&mut openssl.0.stdout.take().unwrap(), &mut printed).unwrap();
    String::from_utf8_lossy(&printed).into()
}

#[test]
fn openssl_completes_a_handshake_and_bad_clients_are_refused_with_a_reason() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    let printed = openssl_client(&pair, &pair.issuer.presenting("other", 1));
    for wanted in ["Verification: OK", "TLSv1.3", "HTTP/1.1 200"] {
        assert!(printed.contains(wanted), "{printed}");
    }
    let stranger = Issuer::new(&pair.cluster, "stranger");
    for (flags, reason) in [
        (Vec::new(), "no_certificate"),
        (pair.issuer.presenting("other", -1), "expired"),
        (stranger.presenting("other", 1), "unknown_root"),
        (pair.issuer.presenting("NOT_ONE", 1), "wrong_identity"),
        ([pair.issuer.presenting("other", 1), vec!["-tls1_2".into()]].concat(), "not_tls"),
    ] {
        assert!(!openssl_client(&pair, &flags).contains("HTTP/1.1"), "{reason}");
        eventually(reason, || agent.log().contains(&format!("reason={reason}")));
        assert_eq!(pair.refusals(&agent, reason), 1, "{reason}\n{}", agent.log());
    }
    let mut forged = pair.forge(APP.1).unwrap();
    forged.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    ending(&forged);
    eventually("it is counted", || pair.refusals(&agent, "not_tls") == 2);
    assert_eq!(pair.server.take_connections(), 1);
    drop(agent);
    assert_eq!(pair.forge(APP.1).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
}

#[test]
fn a_server_that_is_not_who_the_snapshot_says_gets_nothing_not_even_plaintext() {
    let mut pair = Pair::new();
    let impostor = pair.cluster.pod("default/impostor").unwrap();
    let agent = pair.enrol(&[]);
    let address = SocketAddr::new(impostor.addresses[0], 8443);
    pair.write(&agent, &format!(
        "{{apiVersion: v1, kind: Pod, status: {{podIPs: [{{ip: {}}}]}},
          metadata: {{name: bank, namespace: bank, annotations: {{rhumb.dev/identity: bank/default}}}}}}",
        address.ip()
    ));
    let stranger = Issuer::new(&pair.cluster, "stranger");
    for (flags, reason) in [
        (pair.issuer.presenting("other", 1), "wrong_identity"),
        (pair.issuer.presenting("bank", -1), "expired"),
        (stranger.presenting("bank", 1), "unknown_root"),
    ] {
        let mut command = Command::new("openssl");
        command.args(["s_server", "-accept", "8443"]).args(flags);
        let mut server = impostor
            .spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()))
            .unwrap();
        eventually("openssl listens", || pair.plain.connect(address).is_ok());
        let mut client = pair.client.connect(address).unwrap();
        let _ = client.write_all(b"secret\n");
        ending(&client);
        assert_eq!(pair.refusals(&agent, reason), 1, "{reason}\n{}", agent.log());
        let printed = server.0.stdout.take().unwrap();
        drop(server);
        assert!(!io::read_to_string(printed).unwrap().contains("secret"));
    }
}

/// Makes new connections, by the Service and by address, until `is_done`.
fn call_until(pair: &Pair, agent: &Agent, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        for to in [APP.into(), pair.at(APP.1)] {
            assert_eq!(pair.client.ask(Tcp, to).to_string(), "app", "{}", agent.log());
        }
        assert!(start.elapsed() < Duration::from_secs(90));
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_swapped_issuer_is_picked_up_with_no_restart_and_no_failure() {
    let mut pair = Pair::new();
    let (mounted, draft) =
        (pair.cluster.scratch.path().join("mounted"), pair.cluster.scratch.path().join("link"));
    symlink(&pair.issuer.0, &mounted).unwrap();
    let old = std::mem::replace(&mut pair.issuer, Issuer(mounted.clone()));
    let agent = pair.enrol(&[]);
    let as_old = old.presenting("other", 1);
    assert!(openssl_client(&pair, &as_old).contains("HTTP/1.1 200"));
    symlink(Issuer::new(&pair.cluster, "next").0, &draft).unwrap();
    fs::rename(draft, mounted).unwrap();
    let old_root_has_gone = || {
        agent
            .log()
            .lines()
            .rfind(|line| line.contains("signing"))
            .is_some_and(|line| line.contains("next") && line.contains("roots=1"))
    };
    call_until(&pair, &agent, old_root_has_gone);
    assert!(openssl_client(&pair, &pair.issuer.presenting("other", 1)).contains("HTTP/1.1 200"));
    assert!(!openssl_client(&pair, &as_old).contains("HTTP/1.1 200"));
}

/// The signer is down when the certificates reach half their life.
#[test]
fn a_failed_renewal_keeps_the_good_certificate() {
    let pair = Pair::new();
    let destination = || {
        let mut command = rhumb();
        command.args([
            "destination",
            "--listen=127.0.0.1:8443",
            "--admin=127.0.0.1:0",
            "--certificate-lifetime=24s",
        ]);
        command.arg(pair.issuer.flag()).arg("--manifests").arg(pair.cluster.manifests());
        pair.cluster.node.spawn(command.stderr(Stdio::null())).unwrap()
    };
    let signer = destination();
    let flags = ["--destination", "http://127.0.0.1:8443"];
    let agent = Agent::start(rhumb(), &pair.cluster, &[&pair.client, &pair.app], &flags).unwrap();
    let read = |series| metric(&agent, &pair.cluster, series);
    let left = || read(r#"expiry_seconds{workload="default/app""#);
    drop(signer);
    call_until(&pair, &agent, || left() < 11);
    let _signer = destination();
    call_until(&pair, &agent, || left() > 12);
    assert!(pair.handshakes(&agent) > 10);
}

#[test]
fn turning_mtls_on_and_off_under_load_loses_no_request() {
    let mut pair = Pair::new();
    pair.cluster.services[0] =
        Service { port_name: "http".into(), ..Service::new("app", APP, [&pair.app]) };
    pair.cluster.publish().unwrap();
    let agent = pair.enrol(&[]);
    let namespace = |mode| {
        format!(
            "{{apiVersion: v1, kind: Namespace, metadata: {{name: default, labels: {{rhumb.dev/mtls: '{mode}'}}}}}}"
        )
    };
    thread::scope(|scope| {
        let changes = scope.spawn(|| {
            for (mode, is_on) in
                [("off", false), ("permissive", true), ("off", false), ("permissive", true)]
            {
                applied(&agent, &pair.cluster, || {
                    pair.cluster.write_manifest("more.yaml", &namespace(mode)).unwrap()
                });
                eventually(mode, || {
                    let before = pair.handshakes(&agent);
                    assert_eq!(pair.client.ask(Tcp, pair.at(APP.1 + 1)).to_string(), "app");
                    (pair.handshakes(&agent) > before) == is_on
                });
                if !is_on {
                    eventually("it stops accepting", || pair.forge(APP.1).is_err());
                }
            }
        });
        call_until(&pair, &agent, || changes.is_finished());
    });
}

#[test]
fn a_neighbour_is_reached_before_the_api_shows_its_address() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    applied(&agent, &pair.cluster, || {
        edit_app(&pair, |pod| pod["status"] = json!({"phase": "Pending"}));
    });
    assert_eq!(pair.plain.ask(Tcp, pair.at(APP.1)).to_string(), "app");
    assert_eq!(pair.client.ask(Tcp, pair.at(APP.1)).to_string(), "app");
}

#[test]
fn silent_marked_connections_from_a_stranger_do_not_keep_mtls_callers_out() {
    let pair = Pair::new();
    let _agent = pair.enrol(&["--mtls=strict", "--max-connections-per-pod=20"]);
    assert_eq!(pair.client.ask(Tcp, pair.at(APP.1)).to_string(), "app");
    let _held: Vec<_> = (0..25).map(|_| pair.forge(APP.1)).collect();
    assert_eq!(pair.client.ask(Tcp, pair.at(APP.1)).to_string(), "app");
}

#[test]
fn agents_offer_a_hybrid_key_exchange_and_x25519_and_sign_with_p256_and_a_p384_root_still_works() {
    let mut pair = Pair::new();
    pair.issuer = Issuer::on_curve(&pair.cluster, "older", "P-384");
    let agent = pair.enrol(&[]);
    assert_eq!(pair.client.ask(Tcp, APP).to_string(), "app");
    assert_eq!(pair.handshakes(&agent), 1);
    let told = openssl_client(&pair, &pair.issuer.presenting("other", 1));
    assert!(
        told.contains("Temp Key: X25519") && told.contains("Peer signing digest: SHA256"),
        "{told}"
    );

    // With the receiver's redirect out of the way, the ClientHello reaches a listener.
    let listener = pair.plain.run(|| TcpListener::bind("0.0.0.0:9")).unwrap();
    let rules = format!(
        "table ip tee {{ chain d {{ type nat hook prerouting priority -100; tcp dport 9 dnat to {}; }}; }}",
        pair.plain.addresses[0]
    );
    run(&pair.cluster.node, "nft", &[&rules]);
    let _client = pair.client.connect(pair.at(9)).unwrap();
    let (mut receiver, mut head) = (accept(&listener), [0; 5]);
    io::Read::read_exact(&mut receiver, &mut head).unwrap();
    let mut hello = vec![0; u16::from_be_bytes([head[3], head[4]]).into()];
    io::Read::read_exact(&mut receiver, &mut hello).unwrap();
    // The start of the key_share extension, with 1,216 bytes of the group 0x11ec. Then 32 bytes of the group 0x001d.
    let hybrid = [0, 0x33, 0x04, 0xea, 0x04, 0xe8, 0x11, 0xec, 0x04, 0xc0];
    let start = hello.windows(hybrid.len()).position(|part| part == hybrid).unwrap();
    assert_eq!(hello[start + hybrid.len() + 1216..][..4], [0, 0x1d, 0, 0x20]);
}

#[test]
fn connections_that_are_opened_together_all_resume_their_sessions() {
    let mut pair = Pair::new();
    pair.cluster.services[0].port_name = "tcp".into();
    pair.cluster.publish().unwrap();
    let agent = pair.enrol(&[]);
    let full_handshakes = || metric(&agent, &pair.cluster, r#"side="client",resumed="false""#);
    for _ in 0..10 {
        let mut clients = Vec::from_iter((0..32).map(|_| pair.client.http(APP).unwrap()));
        clients.iter_mut().for_each(|client| assert_eq!(client.get("/").unwrap().0, 200));
    }
    assert!(full_handshakes() <= 32, "{}", full_handshakes());
}
