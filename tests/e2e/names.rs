//! DNS capture, with dnsmasq as the nameserver and dig, glibc and musl as clients.

use std::{
    fs,
    net::UdpSocket,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use rhumb_sandbox::{
    Agent, EXCLUDED, Host, KubeProxy, Overlap, Process,
    Transport::{Tcp, Udp},
};

use crate::support::{applied, enrol, eventually, metric, overlap, rhumb, run};

pub const FOO: &str = "foo.default.svc.cluster.local";
pub const NAMESERVER: &str = "10.1.0.2";
pub const DOMAIN: [&str; 2] = ["--external-domain", "onprem"];
pub const EXCLUSION: [&str; 2] = ["--exclude-cidr", EXCLUDED];

const RECORDS: &str = "\
host-record=bar.onprem,10.0.121.215,fd00::121:215
host-record=foo.default.svc.cluster.local,10.0.121.215,fd00::121:215
host-record=web.default.svc.cluster.local,10.0.1.1
host-record=headless.default.svc.cluster.local,10.0.121.215
host-record=late.default.svc.cluster.local,10.0.121.216
host-record=db.corp.example,10.0.121.215
host-record=db.onprem,10.0.121.216
host-record=far.onprem,10.1.0.2
cname=by-name.default.svc.cluster.local,bar.onprem
srv-host=_http._tcp.web.default.svc.cluster.local,web.default.svc.cluster.local,80
txt-record=bar.onprem,10.0.121.215
";

/// dnsmasq, on every address of a host.
pub fn nameserver(network: &Overlap, host: &Host, records: &str) -> Process {
    let file = network.cluster.scratch.path().join(format!("{}.conf", host.name.replace('/', "-")));
    let rest = if records.contains("server=") { "" } else { "local=/#/" };
    fs::write(&file, format!("no-resolv\nno-hosts\n{rest}\nedns-packet-max=1232\n{records}"))
        .unwrap();
    let process = host
        .spawn(Command::new("dnsmasq").args(["--no-daemon", "-C"]).arg(file).stderr(Stdio::null()))
        .unwrap();
    eventually("dnsmasq listens", || host.connect(([127, 0, 0, 1], 53)).is_ok());
    process
}

pub fn company() -> (Overlap, Process) {
    let network = overlap(KubeProxy::Iptables);
    let many: String = (1..=42).map(|n| format!("host-record=many.onprem,10.0.9.{n}\n")).collect();
    let server = nameserver(&network, &network.cluster.onprem, &format!("{RECORDS}{many}"));
    network
        .cluster
        .write_manifest(
            "headless.yaml",
            "{kind: Service, metadata: {name: headless}, spec: {clusterIP: None}}",
        )
        .unwrap();
    (network, server)
}

/// All that dig prints, less what differs between any two runs.
fn dig(pod: &Host, question: &str) -> String {
    let server = if question.contains('@') { String::new() } else { format!("@{NAMESERVER} ") };
    let line = format!("{server}+nocmd +nostats +nocookie +tries=1 +qid=1 {question}");
    String::from_utf8(pod.output(Command::new("dig").args(line.split(' '))).unwrap().stdout)
        .unwrap()
}

pub fn short(pod: &Host, question: &str) -> String {
    let text = dig(pod, &format!("+short {question}"));
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines.join(" ")
}

/// Runs a program in a pod that has this resolv.conf.
pub fn resolving(network: &Overlap, pod: &Host, resolv_conf: &str, program: &[&str]) -> String {
    let file = network.cluster.scratch.path().join("resolv.conf");
    fs::write(&file, resolv_conf).unwrap();
    let script = [
        "-m",
        "sh",
        "-ec",
        r#"mount --bind "$0" /etc/resolv.conf; exec "$@""#,
        file.to_str().unwrap(),
    ];
    run(pod, "unshare", &[&script, program].concat())
}

#[test]
fn one_pod_reaches_both_owners_by_name_with_either_kind_of_rule() {
    let (network, _server) = company();
    let search = "search shop.svc.cluster.local svc.cluster.local\noptions ndots:5";
    for (rule, bar, foo) in
        [(DOMAIN, "241.0.121.215", "10.0.121.215"), (EXCLUSION, "10.0.121.215", "242.0.121.215")]
    {
        let _agent = enrol(&network, &rule);
        for way in ["+notcp", "+tcp", "@fd00:1::2", "@fd00:1::2 +tcp", "@10.0.121.216"] {
            let told =
                ["BAR.OnPrem", FOO].map(|name| short(&network.client, &format!("{way} {name}")));
            assert_eq!(told, [bar, foo], "{way}");
        }
        for family in ["-4", "-6"] {
            let urls = ["bar.onprem", "foo.default", "by-name.default"];
            let curl = [&["curl", "-sS", family][..], &urls].concat();
            let answers = resolving(
                &network,
                &network.client,
                &format!("nameserver {NAMESERVER}\n{search}"),
                &curl,
            );
            assert!(
                answers
                    .lines()
                    .map(|line| line.split(' ').next().unwrap())
                    .eq(["on-prem", "foo", "on-prem"]),
                "{answers}"
            );
        }
        assert_eq!(
            network.client.ask(Udp, (bar.parse::<std::net::IpAddr>().unwrap(), 8080)).to_string(),
            "on-prem"
        );
        assert_eq!(short(&network.client, "headless.default.svc.cluster.local"), "10.0.121.215");
        assert_eq!(short(&network.plain, "bar.onprem"), "10.0.121.215");
    }
}

#[test]
fn musl_gets_the_aliases_of_the_families_that_a_pod_has() {
    let (network, _server) = company();
    let source = r#"#include <netdb.h>
        #include <stdio.h>
        int main(int count, char **words) {
            struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_ADDRCONFIG}, *found;
            if (getaddrinfo(words[1], "80", &wanted, &found)) return 1;
            for (; found; found = found->ai_next) {
                char host[64];
                getnameinfo(found->ai_addr, found->ai_addrlen, host, sizeof host, 0, 0, NI_NUMERICHOST);
                if (!connect(socket(found->ai_family, SOCK_STREAM, 0), found->ai_addr, found->ai_addrlen)) puts(host);
            }
        }"#;
    let program = network.cluster.scratch.path().join("connects").to_str().unwrap().to_owned();
    fs::write(format!("{program}.c"), source).unwrap();
    run(&network.client, "musl-gcc", &["-static", &format!("{program}.c"), "-o", &program]);
    let Overlap { client, plain, cluster, web } = &network;
    run(plain, "ip", &["-4", "address", "flush", "eth0"]);
    web[0].0.sysctl("ipv6/conf/all/disable_ipv6", "1").unwrap();
    let _agent = Agent::start(rhumb(), cluster, &[client, plain, &web[0].0], &DOMAIN).unwrap();
    let (v4, v6) = ("241.0.121.215", "fd72:6875:6d62:241::121:215");
    for (pod, server, wanted) in [
        (client, NAMESERVER, &[v4, v6][..]),
        (plain, "fd00:1::2", &[v6]),
        (&web[0].0, NAMESERVER, &[v4]),
    ] {
        let text =
            resolving(&network, pod, &format!("nameserver {server}"), &[&program, "bar.onprem"]);
        let mut connected: Vec<_> = text.lines().collect();
        connected.sort_unstable();
        assert_eq!(connected, wanted, "{}", pod.name);
    }
}

#[test]
fn what_is_not_rewritten_is_the_same_with_capture_on_and_off() {
    let (network, _server) = company();
    let agent = enrol(&network, &[DOMAIN, EXCLUSION].concat());
    let questions = [
        "SRV _http._tcp.web.default.svc.cluster.local",
        "TXT bar.onprem",
        "-x 10.0.1.1",
        "far.onprem",
        "MX nowhere.onprem",
        "+opcode=status x",
    ];
    for (question, way) in
        questions.iter().flat_map(|question| [(question, "+notcp"), (question, "+tcp")])
    {
        let [on, off] =
            [&network.client, &network.plain].map(|pod| dig(pod, &format!("{way} {question}")));
        assert!(on == off && on.contains("HEADER"), "{on}\n{off}");
    }
    assert_eq!(metric(&agent, &network.cluster, "dns_queries_total"), 12);
    for (alias, real) in [
        ("241.0.121.215", "10.0.121.215"),
        ("242.0.1.1 +tcp", "10.0.1.1"),
        ("fd72:6875:6d62:241::121:215", "fd00::121:215"),
    ] {
        let name = short(&network.plain, &format!("-x {real}"));
        assert!(
            name.ends_with('.') && short(&network.client, &format!("-x {alias}")) == name,
            "{alias}"
        );
    }
}

#[test]
fn a_long_answer_is_cut_and_flagged_over_udp_and_whole_over_tcp() {
    let (network, _server) = company();
    let _agent = enrol(&network, &DOMAIN);
    let cut = dig(&network.client, "+noedns +ignore +stats many.onprem");
    let size: usize = cut.split("rcvd: ").nth(1).unwrap().trim().parse().unwrap();
    assert!(size <= 512 && cut.contains(" tc ") && !cut.contains("10.0.9."), "{cut}");
    let whole = short(&network.client, "+noedns many.onprem");
    assert_eq!(
        whole.split(' ').filter(|address| address.starts_with("241.0.9.")).count(),
        42,
        "{whole}"
    );
}

#[test]
fn each_pod_gets_its_own_resolvers_answer_a_link_local_one_included_and_none_is_lost() {
    let (network, _server) = company();
    let Overlap { cluster, client, plain, .. } = &network;
    cluster.node.add_address("lo", [169, 254, 20, 10].into()).unwrap();
    let _local =
        nameserver(&network, &cluster.node, "host-record=bar.onprem,10.0.121.216,fd00::121:216\n");
    let _agent = Agent::start(rhumb(), cluster, &[client, plain], &DOMAIN).unwrap();
    for (pod, server, wanted) in
        [(client, "169.254.20.10", "241.0.121.216"), (plain, NAMESERVER, "241.0.121.215")]
    {
        let hosts = resolving(
            &network,
            pod,
            &format!("nameserver {server}\nsearch onprem"),
            &["getent", "ahostsv4", "bar"],
        );
        assert!(hosts.starts_with(wanted), "{hosts}");
    }
    let ask = || {
        let socket = client.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        socket
            .connect("169.254.20.10:53")
            .and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(20))))
            .unwrap();
        for _ in 0..250 {
            for kind in [1, 28] {
                socket
                    .send(
                        &[
                            &[0, kind, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0][..],
                            b"\x03bar\x06onprem\0",
                            &[0, kind, 0, 1],
                        ]
                        .concat(),
                    )
                    .unwrap();
            }
            let mut firsts = [(); 2].map(|()| {
                let mut reply = [0; 512];
                let length = socket.recv(&mut reply).unwrap();
                reply[length - if reply[1] == 1 { 4 } else { 16 }..][..2].to_vec()
            });
            firsts.sort();
            assert_eq!(firsts, [[241, 0], [0xfd, 0x72]]);
        }
    };
    thread::scope(|scope| (0..20).for_each(|_| drop(scope.spawn(ask))));
}

#[test]
fn a_service_that_the_snapshot_lacks_is_never_sent_on_prem_and_a_collision_is_reported_once() {
    let (network, _server) = company();
    let Overlap { cluster, client, .. } = &network;
    let agent = enrol(&network, &["--exclude-cidr", "10.0.121.216"]);
    assert!(dig(client, "late.default.svc.cluster.local").contains("SERVFAIL"));
    let late = "{kind: Service, metadata: {name: late}, spec: {clusterIP: 10.0.121.216}}";
    applied(&agent, cluster, || cluster.write_manifest("late.yaml", late).unwrap());
    assert_eq!(short(client, "late.default.svc.cluster.local"), "242.0.121.216");

    (0..3).for_each(|_| assert_eq!(short(client, "db.corp.example"), "10.0.121.215"));
    eventually("it is counted", || metric(&agent, cluster, "dns_collisions_total") == 1);
    assert_eq!(agent.log().matches("set externalDomains: [corp.example]").count(), 1);

    // One that was put right is forgotten, and so is told again when it comes back.
    let fix = "{apiVersion: rhumb.dev/v1alpha1, kind: OutboundPolicy, metadata: {name: fix},
        spec: {externalDomains: [corp.example]}}";
    for (manifest, answer) in
        [(fix, "241.0.121.215"), ("{kind: Namespace, metadata: {name: other}}", "10.0.121.215")]
    {
        applied(&agent, cluster, || cluster.write_manifest("fix.yaml", manifest).unwrap());
        eventually(answer, || short(client, "db.corp.example") == answer);
    }
    eventually("it is counted anew", || metric(&agent, cluster, "dns_collisions_total") == 2);
}

#[test]
fn with_no_agent_lookups_are_refused_or_forwarded_and_a_port_that_is_kept_is_never_stuck() {
    let (network, _server) = company();
    let kept_port = "-b 10.224.81.2#5300 bar.onprem";
    assert_eq!(short(&network.client, kept_port), "10.0.121.215");
    for when_down in ["refuse", "forward"] {
        let agent = enrol(&network, &[DOMAIN, ["--dns-when-down", when_down]].concat());
        assert_eq!(short(&network.client, kept_port), "241.0.121.215");
        drop(agent);
        for way in ["+notcp", "+tcp"] {
            assert_eq!(
                dig(&network.client, &format!("+time=2 {way} bar.onprem")).contains("10.0.121.215"),
                when_down == "forward"
            );
        }
        assert_eq!(network.client.ask(Tcp, ([241, 0, 121, 215], 80)).to_string(), "on-prem");
    }
    let _agent = enrol(&network, &[]);
    assert!(!run(&network.client, "nft", &["list tables"]).contains("dns"), "no rule, no capture");
}

#[test]
fn an_alias_works_for_a_grace_period_after_its_pod_leaves() {
    let (network, _server) = company();
    let Overlap { cluster, client, plain, .. } = &network;
    let folder = cluster.scratch.path().join("netns");
    fs::create_dir(&folder).unwrap();
    [client, plain]
        .iter()
        .zip(["a", "b"])
        .for_each(|(pod, name)| std::os::unix::fs::symlink(pod.path(), folder.join(name)).unwrap());
    let label = |value: &str| {
        cluster.write_manifest("ns.yaml", &format!("{{kind: Namespace, metadata: {{name: shop, labels: {{rhumb.dev/mesh: {value}}}}}}}")).unwrap();
    };
    label("enabled");
    let flags = [
        DOMAIN,
        EXCLUSION,
        ["--netns-dir", folder.to_str().unwrap()],
        ["--alias-grace-seconds", "10"],
    ]
    .concat();
    let agent = Agent::start(rhumb(), cluster, &[], &flags).unwrap();
    assert_eq!(short(client, FOO), "242.0.121.215");
    applied(&agent, cluster, || label("disabled"));
    assert_eq!(short(client, FOO), "10.0.121.215");
    let who = |first: u8, port: u16| client.ask(Tcp, ([first, 0, 121, 215], port)).to_string();
    assert_eq!(
        [who(10, 80), who(241, 80), who(242, 80), who(242, 8080)],
        ["foo", "on-prem", "foo", "refused"]
    );
    for pod in [plain, client] {
        eventually("nothing is left", || run(pod, "nft", &["list ruleset"]).is_empty());
        assert_eq!(run(pod, "ip", &["rule"]), run(&cluster.onprem, "ip", &["rule"]));
    }
    assert_eq!(who(241, 80), "refused");
}

#[test]
fn locality_names_are_answered_with_no_nameserver() {
    let network = overlap(KubeProxy::Iptables);
    let endpoint = |n: u8, zone: &str, ready: bool| {
        format!("{{addresses: [10.224.81.{n}], zone: {zone}, conditions: {{ready: {ready}}}}},")
    };
    let endpoints = [
        endpoint(5, "East", true),
        endpoint(6, "East", true),
        endpoint(7, "East", false),
        endpoint(8, "west", true),
    ]
    .concat();
    let crowd: String = (100..200).map(|n| endpoint(n, "north", true)).collect();
    let manifests = format!(
        "{{kind: Service, metadata: {{name: db}}, spec: {{clusterIP: 10.0.121.9, ports: [{{name: sql, port: 5432}}]}}}}\n---\n\
         {{kind: EndpointSlice, metadata: {{name: db, labels: {{kubernetes.io/service-name: db}}}}, ports: [{{name: sql, port: 15432}}], endpoints: [{endpoints}{crowd}]}}"
    );
    network.cluster.write_manifest("db.yaml", &manifests).unwrap();
    let _agent = enrol(&network, &[EXCLUSION, ["--locality-domain", "mesh.example"]].concat());
    let pod = &network.client;
    for (question, wanted) in [
        ("db.default.any", "242.0.121.9"),
        ("AAAA web.default.any", "fd00::1:1"),
        ("db.default.east", "10.224.81.5 10.224.81.6"),
        ("+tcp web-3.db.default.west", "10.224.81.8"),
        ("SRV _sql._tcp.db.default.any", "0 100 5432 db.default.any.mesh.example."),
        ("SRV _sql._tcp.db.default.west", "0 100 15432 web-3.db.default.west.mesh.example."),
    ] {
        assert_eq!(short(pod, &format!("{question}.mesh.example")), wanted);
    }
    for (question, status) in [
        ("db.default.south.mesh.example", "NXDOMAIN"),
        ("web-3.db.default.east.mesh.example", "NXDOMAIN"),
        ("web-2.db.default.east.mesh.example", "NXDOMAIN"),
        ("AAAA db.default.east.mesh.example", "NOERROR"),
        ("db.default.any.mesh.example.shop.svc.cluster.local", "NXDOMAIN"),
        ("elsewhere.example", "SERVFAIL"),
    ] {
        let text = dig(pod, question);
        assert!(text.contains(status) && text.contains("ANSWER: 0"), "{text}");
    }
    assert_eq!(short(pod, "+noedns db.default.north.mesh.example").split(' ').count(), 100);
}

#[test]
fn the_cluster_dns_is_never_captured_or_refused() {
    let (mut network, _server) = company();
    let pod = network.cluster.pod("kube-system/coredns").unwrap();
    let manifest = "{kind: Pod, metadata: {name: coredns, namespace: kube-system, labels: {k8s-app: kube-dns}}}";
    network.cluster.write_manifest("dns.yaml", manifest).unwrap();
    let agent = Agent::start(rhumb(), &network.cluster, &[&pod], &DOMAIN).unwrap();
    assert_eq!(short(&pod, "bar.onprem"), "10.0.121.215");
    drop(agent);
    assert_eq!(short(&pod, "bar.onprem"), "10.0.121.215");
}

#[test]
fn a_silent_nameserver_blocks_no_other_and_an_ipv6_link_local_one_still_answers() {
    let (network, _server) = company();
    let Overlap { cluster, client, web, .. } = &network;
    let _silent = web[0].0.run(|| UdpSocket::bind("0.0.0.0:53")).unwrap();
    cluster.node.add_address("pod2", "fe80::1".parse().unwrap()).unwrap();
    let _local = nameserver(&network, &cluster.node, "host-record=far.onprem,10.1.0.2\n");
    let agent = enrol(&network, &DOMAIN);
    let socket = client.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    for sent in (100..=1200).step_by(100) {
        (0..100).for_each(|_| {
            assert_eq!(socket.send_to(b"?", (web[0].0.addresses[0], 53)).unwrap(), 1)
        });
        eventually("they are taken", || metric(&agent, cluster, "dns_queries_total") == sent);
    }
    assert_eq!(short(client, "bar.onprem"), "241.0.121.215");
    for way in ["+notcp", "+tcp"] {
        assert_eq!(short(client, &format!("@fe80::1%eth0 {way} far.onprem")), "10.1.0.2");
    }
}

#[test]
fn with_no_agent_a_lookup_is_refused_from_a_port_that_the_last_agent_used() {
    let network = overlap(KubeProxy::Iptables);
    let (pod, nameserver) = (&network.client, &network.cluster.onprem);
    nameserver.serve_names(&[(FOO, [10, 0, 121, 215])]).unwrap();
    let mut agent = enrol(&network, &EXCLUSION);
    pod.sysctl("ipv4/ip_local_port_range", "20000 20015").unwrap();
    for _ in 0..40 {
        assert_eq!(pod.look_up(FOO, nameserver).unwrap().to_string(), "242.0.121.215");
    }
    agent.process.kill().unwrap();
    let told: Vec<_> = (0..40).filter_map(|_| pod.look_up(FOO, nameserver).ok()).collect();
    assert!(told.is_empty(), "{told:?}");
}
