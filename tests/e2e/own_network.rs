//! Pods that do networking of their own: NAT, firewalls, guests, tunnels and other runtimes.

use std::{
    io::ErrorKind::{ConnectionRefused, ConnectionReset},
    net::{IpAddr, SocketAddr},
};

use rhumb_sandbox::{
    Agent, Answer, CELLS, EXCLUDED, Host, KubeProxy, Server, Service,
    Transport::{Tcp, Udp},
    WEB, twin,
};
use serde_json::json;

use crate::{
    authorization::{STRICT, policy},
    names::{DOMAIN, EXCLUSION, FOO, company, short},
    pki::{Pair, edit_app},
    support::{APP, applied, enrol, eventually, metric, overlap, run},
};

/// A container or virtual machine inside `pod`, which routes for it and masquerades it.
pub fn guest(pod: &Host, address: [u8; 4]) -> Host {
    let guest = pod.guest("guest", twin(address)).unwrap();
    nft(pod, "chain s { type nat hook postrouting priority 100; oif eth0 masquerade; }");
    guest
}

fn nft(pod: &Host, chains: &str) {
    run(pod, "nft", &[&format!("table inet own {{ {chains}; }}")]);
}

fn status(pair: &Pair, agent: &Agent, pod: &str) -> String {
    let (_, page) = agent.get(&pair.cluster, "/status").unwrap();
    let page: serde_json::Value = serde_json::from_str(&page).unwrap();
    let listed = page["pods"].as_array().unwrap().iter().find(|listed| listed["name"] == pod);
    listed.map_or("", |listed| listed["status"].as_str().unwrap()).into()
}

#[test]
fn a_guest_reaches_both_owners_by_name_as_its_pod_does() {
    let (network, _server) = company();
    let guest = guest(&network.client, [10, 99, 0, 2]);
    let fetch = |way: &str, kind: &str, name: &str| {
        let address: IpAddr = short(&guest, &format!("{way} {kind} {name}")).parse().unwrap();
        guest.ask(Tcp, (address, 80)).to_string()
    };
    assert_eq!(fetch("+notcp", "A", "bar.onprem"), "foo");
    for rule in [DOMAIN, EXCLUSION] {
        let agent = enrol(&network, &rule);
        for way in ["+notcp", "+tcp", "@fd00:1::2 +notcp", "@fd00:1::2 +tcp"] {
            for kind in ["A", "AAAA"] {
                assert_eq!(
                    ["bar.onprem", FOO].map(|name| fetch(way, kind, name)),
                    ["on-prem", "foo"],
                    "{way} {kind}"
                );
            }
        }
        assert!(guest.ask(Tcp, WEB).to_string().starts_with("web"));
        drop(agent);
        for way in ["+notcp", "+tcp"] {
            assert!(short(&guest, &format!("{way} bar.onprem")).contains("refused"), "{way}");
        }
    }
    assert_eq!(guest.ask(Udp, (CELLS[0].address, 80)).to_string(), "on-prem");
}

#[test]
fn an_address_that_the_pod_routes_elsewhere_stays_there() {
    let network = overlap(KubeProxy::Iptables);
    let guest = guest(&network.client, CELLS[0].address);
    Server::start(&guest, "guest", &guest.addresses, &[80]).unwrap();
    network.client.add_address("lo", WEB.0.into()).unwrap();
    Server::start(&network.client, "itself", &[WEB.0.into()], &[80]).unwrap();
    let answers =
        || [CELLS[0].address, WEB.0].map(|to| network.client.ask(Tcp, (to, 80)).to_string());
    assert_eq!(answers(), ["guest", "itself"]);
    for rule in [&[][..], &["--exclude-cidr", EXCLUDED]] {
        let _agent = enrol(&network, rule);
        assert_eq!(answers(), ["guest", "itself"]);
    }
}

#[test]
fn an_enrolled_caller_goes_where_the_pods_own_nat_sends_it() {
    let mut pair = Pair::new();
    let guest = guest(&pair.app, [10, 99, 0, 2]);
    Server::start(&guest, "guest", &guest.addresses, &[90]).unwrap();
    pair.cluster.services.extend([80, 81].map(|port| {
        Service::new(&format!("s{port}"), ([10, 0, 3, port as u8], port), [&pair.app])
    }));
    pair.cluster.publish().unwrap();
    let agent = pair.enrol(&[]);
    let [v4, v6] = guest.addresses;
    nft(
        &pair.app,
        &format!(
            "chain d {{ type nat hook prerouting priority -100; iif eth0 tcp dport 80 redirect to :7000; \
         tcp dport 81 dnat ip to {v4}:90; tcp dport 81 dnat ip6 to [{v6}]:90; }}"
        ),
    );
    let answers = |from: &Host| {
        [(80, 0), (80, 1), (81, 0), (81, 1)].map(|(port, family)| {
            let answer = from.ask(Tcp, (twin([10, 0, 3, port as u8])[family], port));
            assert!(
                !matches!(answer, Answer::From(_, seen) if seen != from.addresses[family]),
                "{answer:?}"
            );
            matches!(answer, Answer::From(..)).then(|| answer.to_string()).unwrap_or_default()
        })
    };
    let (all, none) = (["app", "app", "guest", "guest"], [""; 4]);
    assert_eq!([&pair.plain, &pair.client].map(answers), [all; 2]);
    assert_eq!(pair.handshakes(&agent), 4);

    // A policy holds whether it names the port that is dialled or the one that is listened on.
    pair.write(&agent, &policy("ports: [80, 81], allow: {namespaces: [shop]}"));
    assert_eq!([&pair.plain, &pair.client].map(answers), [none, all]);
    pair.write(&agent, &policy("ports: [7000], allow: {}"));
    assert_eq!([&pair.plain, &pair.client].map(answers), [["", "", "guest", "guest"]; 2]);
}

#[test]
fn a_caller_whom_the_pods_own_nat_sends_on_is_closed_refused_and_logged_like_any_other() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    nft(
        &pair.app,
        "chain d { type nat hook prerouting priority -100; tcp dport 80 redirect to :7000; }",
    );
    let mut open = pair.plain.http(pair.at(80)).unwrap();
    open.get("/").unwrap();
    pair.write(&agent, &policy("ports: [80], allow: {}"));
    assert_eq!(open.get("/").unwrap_err().kind(), ConnectionReset);

    pair.write(&agent, STRICT);
    assert_eq!(pair.plain.ask(Tcp, pair.at(80)), Answer::Refused);
    eventually("it is counted", || pair.refusals(&agent, "plaintext") > 0);
    assert_eq!(pair.refusals(&agent, "plaintext"), 1);
    // With no agent to take it, a SYN that claims to be mTLS must not reach the application.
    drop(agent);
    assert_eq!(pair.forge(80).unwrap_err().kind(), ConnectionRefused);
}

#[test]
fn strict_mode_keeps_a_masqueraded_client_from_a_pods_guest() {
    let pair = Pair::new();
    let guest = guest(&pair.app, [10, 99, 0, 2]);
    Server::start(&guest, "guest", &guest.addresses, &[90]).unwrap();
    let dnat = |port, to| {
        format!(
            "chain d {{ type nat hook prerouting priority -100; tcp dport {port} dnat ip to {to}; }}"
        )
    };
    nft(&pair.app, &dnat(81, SocketAddr::new(guest.addresses[0], 90)));
    let node = &pair.cluster.node;
    nft(node, &dnat(30000, pair.at(81)));
    nft(node, "chain s { type nat hook postrouting priority 100; ct status dnat masquerade; }");
    let outsider = || pair.cluster.onprem.ask(Tcp, (node.addresses[0], 30000));
    assert_eq!(outsider().to_string(), "guest");
    let _agent = pair.enrol(&["--mtls=strict"]);
    assert_eq!(outsider(), Answer::Refused);
    assert_eq!(node.ask(Tcp, pair.at(81)).to_string(), "guest");
}

#[test]
fn a_pod_that_puts_its_link_in_a_bridge_stays_in_the_mesh() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    let (own, node) = (pair.client.addresses[0], pair.cluster.node.addresses[0]);
    let script = format!(
        "ip link add br0 type bridge; ip link set eth0 master br0; ip -4 address flush eth0; ip link set br0 up; \
         ip address add {own}/32 dev br0; ip route replace default via {node} dev br0 onlink"
    );
    run(&pair.client, "sh", &["-ec", &script]);
    eventually("its calls have mTLS", || {
        pair.client.ask(Tcp, APP).to_string() == "app" && pair.handshakes(&agent) > 0
    });
}

#[test]
fn the_pods_own_nat_judges_its_applications_calls_and_not_the_agents() {
    let pair = Pair::new();
    Server::start(&pair.client, "local proxy", &[[127, 0, 0, 1].into()], &[3128]).unwrap();
    let agent = pair.enrol(&[]);
    let redirect = |to: IpAddr| {
        run(&pair.client, "nft", &["add table inet own; delete table inet own"]);
        nft(
            &pair.client,
            &format!(
                "chain o {{ type nat hook output priority -100; ip daddr {to} tcp dport 7000 redirect to :3128; }}"
            ),
        );
        pair.client.http(APP).unwrap().get("/").unwrap().1
    };
    assert!(redirect(APP.0.into()).starts_with("local proxy"));
    assert!(redirect(pair.app.addresses[0]).starts_with("app"));
    assert_eq!(pair.handshakes(&agent), 1);
}

#[test]
fn a_firewall_that_drops_by_default_is_named_with_what_to_allow_and_that_is_enough() {
    let pair = Pair::new();
    let agent = pair.enrol(&["--exclude-cidr", EXCLUDED]);
    Server::start(&pair.cluster.onprem, "on-prem", &[CELLS[2].address.into()], &[80]).unwrap();
    for pod in [&pair.client, &pair.app] {
        nft(
            pod,
            "chain i { type filter hook input priority 0; policy drop; iif lo accept; ct state established accept; tcp dport 7000 accept; }; \
                  chain o { type filter hook output priority 0; oif lo accept; ct state established accept; ip daddr 10.0.0.0/8 accept; counter reject; }",
        );
        eventually("it is named", || status(&pair, &agent, &pod.name).starts_with("degraded"));
        let status = status(&pair, &agent, &pod.name);
        assert!(
            ["`inet own i`", "`inet own o`", "ct status dnat", "241.0.0.0/16"]
                .iter()
                .all(|part| status.contains(part)),
            "{status}"
        );
        assert!(status.len() <= 512, "an annotation is cut there");
        run(
            pod,
            "nft",
            &[
                "insert rule inet own i ct status dnat accept; insert rule inet own o ct status dnat accept",
            ],
        );
    }
    assert_eq!(pair.client.ask(Tcp, APP).to_string(), "app");
    assert_eq!(pair.client.ask(Tcp, (CELLS[2].address, 80)).to_string(), "on-prem");
    assert_eq!(pair.handshakes(&agent), 1);
    eventually("it is no longer named", || status(&pair, &agent, "default/app") == "enrolled");
}

#[test]
fn a_firewall_is_found_whichever_iptables_wrote_it() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    let becomes =
        |start| eventually(start, || status(&pair, &agent, "default/app").starts_with(start));
    for program in ["iptables-nft", "iptables-legacy"] {
        let iptables = |line: &str| run(&pair.app, program, &line.split(' ').collect::<Vec<_>>());
        iptables("-A OUTPUT -p udp --dport 9 -j DROP");
        for (close, open) in [
            ("-P INPUT DROP", "-P INPUT ACCEPT"),
            (
                "-A OUTPUT -j REJECT",
                "-I OUTPUT -m conntrack --ctstate DNAT -m comment --comment rhumb -j ACCEPT",
            ),
        ] {
            iptables(close);
            becomes("degraded");
            iptables(open);
            becomes("enrolled");
        }
    }
}

#[test]
fn a_pods_own_conntrack_rules_lose_no_lookup_and_lead_to_no_wrong_host() {
    let (network, _server) = company();
    let _agent = enrol(&network, &EXCLUSION);
    let pod = &network.client;
    // As Istio's DNS proxy has.
    nft(pod, "chain z { type filter hook output priority -300; udp dport 53 ct zone set 2; }");
    assert_eq!(short(pod, FOO), "242.0.121.215");
    nft(
        pod,
        "chain n { type filter hook output priority -300; notrack; }; chain p { type filter hook prerouting priority -300; notrack; }",
    );
    for transport in [Tcp, Udp] {
        for address in twin(CELLS[0].address) {
            assert_eq!(pod.ask(transport, (address, 80)).to_string(), "on-prem");
        }
    }
}

#[test]
fn a_lookup_from_a_socket_that_is_bound_to_a_device_is_mended_too() {
    let (network, _server) = company();
    let _agent = enrol(&network, &DOMAIN);
    for nameserver in network.cluster.onprem.addresses {
        let nameserver = SocketAddr::new(nameserver, 53);
        let new = || {
            socket2::Socket::new(
                socket2::Domain::for_address(nameserver),
                socket2::Type::DGRAM,
                None,
            )
        };
        let socket = network.client.run(new).unwrap();
        socket.bind_device(Some(b"eth0")).unwrap();
        let socket = std::net::UdpSocket::from(socket);
        socket.set_read_timeout(Some(std::time::Duration::from_secs(5))).unwrap();
        socket
            .send_to(b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x03bar\x06onprem\0\0\x01\0\x01", nameserver)
            .unwrap();
        let mut reply = [0; 512];
        let length = socket.recv(&mut reply).unwrap();
        assert!(reply[..length].ends_with(&[241, 0, 121, 215]), "{nameserver}");
    }
}

#[test]
fn a_pod_with_a_network_stack_of_its_own_is_skipped_and_called_in_plaintext() {
    let pair = Pair::new();
    let agent = pair.enrol(&[]);
    let is_skipped = |why: &str| {
        eventually(why, || {
            status(&pair, &agent, "default/app").starts_with(&format!("skipped: its runtime {why}"))
        });
        eventually("its callers know", || {
            let before = metric(&agent, &pair.cluster, "side=\"client\",resumed");
            pair.client.ask(Tcp, pair.at(APP.1)).to_string() == "app"
                && metric(&agent, &pair.cluster, "side=\"client\",resumed") == before
        });
    };
    let set_class = |class: &str| {
        applied(&agent, &pair.cluster, || {
            edit_app(&pair, |pod| pod["spec"]["runtimeClassName"] = json!(class))
        })
    };
    for class in ["kata-mshv-vm-isolation", "gvisor"] {
        set_class(class);
        is_skipped(&format!("class {class}"));
    }
    set_class("nvidia");
    eventually("it is enrolled", || status(&pair, &agent, "default/app") == "enrolled");
    // Whatever its class is called, Kata gives the pod this link.
    run(&pair.app, "ip", &["tuntap", "add", "tap0_kata", "mode", "tap"]);
    is_skipped("has");
}

#[test]
fn a_pod_of_istios_ambient_mode_is_left_to_it() {
    let namespace =
        "{kind: Namespace, metadata: {name: default, labels: {istio.io/dataplane-mode: ambient}}}";
    for (labels, annotations, more, is_ambient) in [
        (json!({"istio.io/dataplane-mode": "ambient"}), json!({}), "", true),
        (json!({}), json!({"ambient.istio.io/redirection": "enabled"}), "", true),
        (json!({}), json!({}), namespace, true),
        (json!({"istio.io/dataplane-mode": "none"}), json!({}), namespace, false),
    ] {
        let pair = Pair::new();
        edit_app(&pair, |pod| {
            (pod["metadata"]["labels"], pod["metadata"]["annotations"]) = (labels, annotations)
        });
        pair.cluster.write_manifest("more.yaml", more).unwrap();
        let agent = pair.enrol(&[]);
        assert_eq!(status(&pair, &agent, "default/app").contains("names only"), is_ambient);
        assert_eq!(
            pair.app.ask(Tcp, APP).to_string() == "app",
            !is_ambient,
            "only the agent lets a pod here call itself"
        );
    }
}
