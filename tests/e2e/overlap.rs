//! Who answers at a contested address.

use std::net::{IpAddr, SocketAddr};

use rhumb_sandbox::{
    Agent, Answer, CELLS, EXCLUDED, Host, KubeProxy, Overlap, Server, Service,
    Transport::{Tcp, Udp},
    twin,
};

use crate::support::{abort, applied, enrol, metric, overlap, rhumb, run};

const FOO: ([u8; 4], u16) = (CELLS[0].address, 80);
pub const EXTERNAL_ALIAS: [&str; 2] = ["241.0.121.215", "fd72:6875:6d62:241::121:215"];
pub const SERVICE_ALIAS: [&str; 2] = ["242.0.121.215", "fd72:6875:6d62:242::121:215"];

/// Checks the four cells over TCP and UDP, in both families.
#[track_caller]
pub fn assert_cells(pod: &Host, wanted: [&str; 4]) {
    let ways = [(Tcp, 0), (Udp, 0), (Tcp, 1), (Udp, 1)];
    let rows = std::thread::scope(|scope| {
        ways.map(|(transport, family)| scope.spawn(move || pod.ask_cells(transport, family)))
            .map(|row| row.join().unwrap())
    });
    for (way, row) in ways.iter().zip(rows) {
        assert_eq!(row.map(|answer| answer.to_string()), wanted, "{way:?}");
    }
}

#[track_caller]
pub fn assert_alias(pod: &Host, aliases: [&str; 2], port: u16, wanted: &str) {
    for (alias, transport) in aliases.into_iter().flat_map(|alias| [(alias, Tcp), (alias, Udp)]) {
        let answer = pod.ask(transport, (alias.parse::<IpAddr>().unwrap(), port));
        assert_eq!(answer.to_string(), wanted, "{alias} {port} {transport:?}");
    }
}

fn every_cell_is_fixed(mode: KubeProxy, unmeshed: [&str; 4]) {
    let network = overlap(mode);
    let Overlap { client, plain, cluster, .. } = &network;
    assert_cells(client, unmeshed);

    let uncloaked = enrol(&network, &["--exclude-cidr", EXCLUDED]);
    let same_port = if mode == KubeProxy::Iptables { "on-prem" } else { "refused" };
    assert_cells(client, [same_port, unmeshed[1], unmeshed[2], unmeshed[3]]);
    assert!(
        uncloaked.log().contains("--cloak")
            && uncloaked.log().contains("shadows Service default/foo")
    );
    drop(uncloaked);

    let agent = enrol(&network, &["--exclude-cidr", EXCLUDED, "--cloak"]);
    assert_cells(client, ["on-prem"; 4]);
    assert_eq!(run(client, "curl", &["-sS", "http://10.0.121.215/"]), "on-prem 10.224.90.11\n");
    assert_eq!(
        run(client, "curl", &["-sS", "http://[fd00::121:217]/"]),
        "on-prem fd00:224::90:11\n"
    );
    assert_alias(client, EXTERNAL_ALIAS, 80, "on-prem");
    assert_eq!(
        metric(&agent, cluster, "connections_total"),
        0,
        "external traffic stays in the kernel"
    );
    assert_alias(client, SERVICE_ALIAS, 80, "foo");
    assert_alias(client, SERVICE_ALIAS, 8080, "refused");

    assert_cells(plain, unmeshed);
    assert_alias(plain, EXTERNAL_ALIAS, 80, "refused");
    assert_alias(plain, SERVICE_ALIAS, 80, "refused");
    assert_alias(&cluster.node, EXTERNAL_ALIAS, 80, "refused");

    // Killed, it leaves exclusions and aliases working, and nothing for foo leaks on-prem.
    drop(agent);
    assert_cells(client, ["on-prem"; 4]);
    assert_alias(client, SERVICE_ALIAS, 80, "foo");
    assert_alias(client, SERVICE_ALIAS, 8080, "refused");
}

#[test]
fn every_cell_reaches_the_host_past_iptables_mode() {
    every_cell_is_fixed(KubeProxy::Iptables, ["foo", "on-prem", "on-prem", "refused"]);
}

#[test]
fn every_cell_reaches_the_host_past_nftables_mode() {
    every_cell_is_fixed(KubeProxy::Nftables, ["foo", "refused", "dropped", "refused"]);
}

#[test]
fn the_cloak_hides_only_the_flows_that_need_it() {
    let network = overlap(KubeProxy::Iptables);
    let policy = "table inet t { chain c { type filter hook forward priority 0; ct state new ip daddr 10.0.121.0/24 reject; }; }";
    run(&network.cluster.node, "nft", &[policy]);
    let _agent = enrol(&network, &["--exclude-cidr", EXCLUDED, "--cloak"]);
    let answers = network.client.ask_cells(Udp, 0).map(|answer| answer.to_string());
    assert_eq!(answers, ["refused", "refused", "refused", "on-prem"]);
}

#[test]
fn policies_apply_live_to_the_pods_that_they_select_and_survive_a_bad_edit() {
    let Overlap { cluster, client, plain, .. } = &overlap(KubeProxy::Iptables);
    let agent = Agent::start(rhumb(), cluster, &[client, plain], &[]).unwrap();
    let set = |spec: &str| {
        let text = format!(
            "apiVersion: rhumb.dev/v1alpha1\nkind: OutboundPolicy\nmetadata: {{name: p}}\nspec:\n  {spec}\n"
        );
        applied(&agent, cluster, || cluster.write_manifest("policy.yaml", &text).unwrap());
        [client, plain].map(|pod| pod.ask(Tcp, FOO))
    };
    let from = |name: &str, host: &Host| Answer::From(name.into(), host.addresses[0]);
    let selected = "podSelector: {matchLabels: {app: test}}\n  exclude: [{cidr: 10.0.121.0/24}]";
    let fixed = [from("on-prem", &cluster.node), from("foo", plain)];
    assert_eq!(set(selected), fixed);

    assert_eq!(set("exclude: [{cidr: 10.0.121.0/42}]"), fixed);
    assert_eq!(set("exclude: [{cidr: 10.0.0.0/8}]"), fixed);
    assert!(agent.log().contains("policy.yaml:5: spec.exclude[0].cidr"), "{}", agent.log());
    assert_eq!(
        (metric(&agent, cluster, "config_problems"), agent.get(cluster, "/ready").unwrap().0),
        (1, 200)
    );

    assert_eq!(
        set("{keepPodAddress: true, exclude: [{cidr: 10.0.121.215}]}"),
        [from("on-prem", client), from("on-prem", plain)]
    );
    assert_eq!(
        set("exclude: [{cidr: 10.0.121.0/24, except: [10.0.121.215]}]"),
        [from("foo", client), from("foo", plain)]
    );
    assert_eq!(metric(&agent, cluster, "config_problems"), 0);
}

#[test]
fn the_api_server_and_pods_are_reached_as_ever_under_the_widest_exclusion() {
    let mut network = overlap(KubeProxy::Nftables);
    let api = network.cluster.pod("default/api").unwrap();
    Server::start(&api, "api", &api.addresses, &[443]).unwrap();
    network.cluster.services.push(Service::new("kubernetes", ([10, 0, 0, 1], 443), [&api]));
    network.cluster.publish().unwrap();
    let agent =
        enrol(&network, &["--exclude-cidr", "10.0.0.0/8,fd00::/16", "--shadow-all-services"]);
    let Overlap { client, cluster, web, .. } = &network;
    for family in [0, 1] {
        for (name, to, port) in [
            ("api", twin([10, 0, 0, 1]), 443),
            ("web-3", web[3].0.addresses, 80),
            ("on-prem", cluster.onprem.addresses, 80),
        ] {
            let answer = client.ask(Tcp, SocketAddr::new(to[family], port));
            assert_eq!(answer, Answer::From(name.into(), client.addresses[family]));
        }
    }
    assert_eq!(metric(&agent, cluster, "connections_total"), 0);
}

#[test]
fn a_closed_connections_translation_does_not_outlive_its_rule_but_an_open_ones_does() {
    let network = overlap(KubeProxy::Iptables);
    let Overlap { cluster, client, .. } = &network;
    let agent = enrol(&network, &[]);
    let set = |exclude: &str| {
        let policy = format!(
            "{{apiVersion: rhumb.dev/v1alpha1, kind: OutboundPolicy, metadata: {{name: p}}, spec: {{exclude: [{exclude}]}}}}"
        );
        applied(&agent, cluster, || cluster.write_manifest("policy.yaml", &policy).unwrap());
    };
    set("{cidr: 10.0.121.0/24}");
    let mut open = client.http(FOO).unwrap();
    // Conntrack misses this one's end, as it does when it doubts a reset.
    let closed = client.connect(FOO).unwrap();
    let entry = format!("sport={} dport=80", closed.local_addr().unwrap().port());
    run(
        client,
        "nft",
        &[
            "table inet t { chain c { type filter hook output priority -300; tcp flags rst drop; }; }",
        ],
    );
    abort(closed);
    let is_tracked = || run(client, "conntrack", &["-L"]).contains(&entry);
    assert!(is_tracked());
    set("");
    assert!(!is_tracked());
    assert!(open.get("/").unwrap().1.starts_with("on-prem"));
    assert_eq!(client.ask(Tcp, FOO).to_string(), "foo");
}
