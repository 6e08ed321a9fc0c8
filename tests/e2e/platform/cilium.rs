//! Cilium in place of kube-proxy. It is a stand-in, `cilium.bpf.c`, and not Cilium itself.

use std::{
    fs,
    net::IpAddr,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use ipnet::Ipv4Net;
use rhumb_sandbox::{Agent, Overlap, Process, Service};
use serde_json::{Value, json};

use super::{WEB_NAME, assert_balanced_with_mtls, enrol_all, shell, status_of, status_page};
use crate::{
    enrolment::{MAIN_CNI, Node},
    names::{DOMAIN, EXCLUSION, FOO, company, nameserver},
    own_network::guest,
    pki::edit_pod,
    support::{Stop, applied, eventually, metric, rhumb, run},
};

const CLUSTER_DNS: &str = "10.0.0.10";

#[derive(Clone, Copy)]
struct Settings<'a> {
    host_only: bool,
    host_routing: bool,
    /// The `ipBlock`s of a NetworkPolicy on every pod.
    allowed: &'a [&'a str],
}

const HOST_ONLY: Settings =
    Settings { host_only: true, host_routing: false, allowed: &["0.0.0.0/0"] };
const COVERS_PODS: Settings = Settings { host_only: false, ..HOST_ONLY };

struct Cilium {
    network: Overlap,
    /// A cgroup of the test's own. Only the programs that are started in it meet the socket balancer.
    cgroup: Cgroup,
    _nameservers: [Process; 2],
}

struct Cgroup(PathBuf);

impl Cgroup {
    fn new() -> Self {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let mount =
            mounts.lines().find(|line| line.contains(" cgroup2 ")).expect("cgroup v2 is mounted");
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = own.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
        let path =
            format!("{}{own}/rhumb-test-{:x}", mount.split(' ').nth(1).unwrap(), fastrand::u64(..));
        fs::create_dir(&path).unwrap();
        Self(path.into())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", r#"echo $$ >"$0/cgroup.procs"; exec "$@""#]).arg(&self.0).arg(program);
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

impl Cilium {
    fn new(settings: Settings) -> Self {
        let (mut network, outside) = company();
        let dns = network.cluster.pod("kube-system/coredns").unwrap();
        let inside = nameserver(&network, &dns, "server=/#/10.1.0.2\n");
        network.cluster.services.push(Service::new("dns", ([10, 0, 0, 10], 53), [&dns]));
        network.cluster.publish().unwrap();
        // Here every port is for UDP too, and most Services' are not.
        let file = network.cluster.manifests().join("cluster.json");
        let mut list: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        for web in list["items"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .filter(|item| item["metadata"]["name"] == "web")
        {
            web["spec"]["ports"].as_array_mut().unwrap().truncate(1);
        }
        network.cluster.write_manifest("cluster.json", &list.to_string()).unwrap();
        // AKS leaves an empty legacy NAT table.
        shell(
            &network.cluster.node,
            "nft delete table inet nat; iptables-legacy -t nat -L; ip link add cilium_host type veth peer name cilium_net",
        );
        let cilium = Self { network, cgroup: Cgroup::new(), _nameservers: [outside, inside] };
        cilium.load(settings);
        cilium
    }

    /// Attaches the programs, in place of any earlier ones.
    fn load(&self, settings: Settings) {
        let cluster = &self.network.cluster;
        let number =
            |address: IpAddr| address.to_string().parse::<std::net::Ipv4Addr>().unwrap().to_bits();
        let services = cluster.services.iter().map(|service| {
            let endpoints: String =
                service.endpoints.iter().map(|pod| format!("{},", number(pod[0]))).collect();
            format!(
                "{{{},{},{},{{{endpoints}0}}}},",
                service.cluster_ip.to_bits(),
                service.port,
                service.endpoints.len()
            )
        });
        let blocks = settings.allowed.iter().map(|block| block.parse::<Ipv4Net>().unwrap());
        let blocks = blocks
            .map(|net| format!("{{{}u,{}u}},", net.network().to_bits(), net.netmask().to_bits()));
        let script = format!(
            r#"cd {scratch}; mkdir -p bpf; mount -t bpf bpf bpf
            clang -O2 -g -Wall -Werror -target bpf -I/usr/include/$(uname -m)-linux-gnu -c {source} -o cilium.o \
              -DSERVICES='{services}' -DALLOWED_BLOCKS='{blocks}' -DHOST_ONLY={host_only} -DHOST_ROUTING={host_routing}
            bpftool prog loadall cilium.o bpf/all
            for hook in connect4 connect6 sendmsg4 recvmsg4 getpeername4; do bpftool cgroup attach {cgroup} $hook pinned bpf/all/$hook; done
            for link in $(ip -o link | grep -o 'pod[0-9]*'); do
              tc qdisc replace dev $link clsact
              tc filter replace dev $link ingress pref 1 handle 1 bpf direct-action pinned bpf/all/from_pod
              tc filter replace dev $link egress pref 1 handle 1 bpf direct-action pinned bpf/all/to_pod
            done"#,
            scratch = cluster.scratch.path().display(),
            source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/platform/cilium.bpf.c"),
            services = services.collect::<String>(),
            blocks = blocks.collect::<String>(),
            host_only = u8::from(settings.host_only),
            host_routing = u8::from(settings.host_routing),
            cgroup = self.cgroup.0.display(),
        );
        run(&cluster.node, "unshare", &["--mount", "sh", "-ec", &script]);
    }

    fn enrol(&self, flags: &[&str]) -> Agent {
        enrol_all(&self.network, self.cgroup.command(env!("CARGO_BIN_EXE_rhumb")), flags)
    }

    /// What a program prints in the client's pod, or else its exit status.
    fn client(&self, program: &str, arguments: &[&str]) -> String {
        let output = self
            .network
            .client
            .output(self.cgroup.command(program).args(arguments).env("no_proxy", "*"))
            .unwrap();
        match output.status.code().unwrap() {
            0 => String::from_utf8(output.stdout).unwrap().trim().into(),
            code => format!("{program} exits {code}"),
        }
    }

    fn told(&self, name: &str) -> String {
        let answers = ["+notcp", "+tcp"].map(|way| {
            self.client("dig", &[&format!("@{CLUSTER_DNS}"), "+short", "+tries=1", way, name])
        });
        assert_eq!(answers[0], answers[1]);
        answers[0].clone()
    }

    fn who(&self, target: &str) -> String {
        match self.client("curl", &["-s", "--connect-timeout", "2", target]).as_str() {
            "curl exits 7" => "refused".into(),
            "curl exits 28" => "dropped".into(),
            answer => answer.split([' ', '-']).next().unwrap().into(),
        }
    }

    fn who_by_name(&self, name: &str) -> String {
        self.who(&self.told(name))
    }

    fn cells(&self) -> [String; 4] {
        ["10.0.121.215", "10.0.121.215:8080", "10.0.121.216", "10.0.121.217"]
            .map(|target| self.who(target))
    }

    fn assert_web_is_balanced(&self, agent: &Agent) {
        let fetch =
            || self.client("curl", &["-sS", &format!("http://{}/[1-100]", self.told(WEB_NAME))]);
        assert_balanced_with_mtls(&self.network, agent, fetch);
    }

    fn explain(&self, agent: &Agent, target: &str) -> Value {
        let admin = agent.admin.to_string();
        let arguments = ["explain", target, "--from=shop/test", "--agent", &admin, "-o=json"];
        serde_json::from_str(&run(
            &self.network.cluster.node,
            env!("CARGO_BIN_EXE_rhumb"),
            &arguments,
        ))
        .unwrap()
    }
}

#[test]
fn with_socket_balancing_for_the_host_only_everything_works_with_no_cloak() {
    let cilium = Cilium::new(HOST_ONLY);
    assert_eq!(cilium.cells(), ["foo", "on", "on", "dropped"]);
    for rule in [DOMAIN, EXCLUSION] {
        let agent = cilium.enrol(&rule);
        assert_eq!(["bar.onprem", FOO].map(|name| cilium.who_by_name(name)), ["on", "foo"]);
        assert_eq!(cilium.told(WEB_NAME), "10.0.1.1");
        cilium.assert_web_is_balanced(&agent);
        assert_eq!(status_of(&cilium.network, &agent, "shop/test"), "enrolled");
        assert_eq!(
            status_page(&cilium.network, &agent)["problems"],
            json!([]),
            "it is not taken for kube-proxy"
        );
    }
    // The agent has gone.
    assert_eq!(cilium.cells(), ["on"; 4]);
    assert_eq!(["242.0.121.215", "10.0.1.1"].map(|target| cilium.who(target)), ["foo", "web"]);
}

#[test]
fn with_socket_balancing_in_pods_names_reach_both_owners_and_a_bare_cluster_ip_is_ciliums() {
    let cilium = Cilium::new(COVERS_PODS);
    assert_eq!(cilium.cells(), ["foo", "on", "on", "refused"]);
    for rule in [DOMAIN, EXCLUSION] {
        let agent = cilium.enrol(&rule);
        let told = ["bar.onprem", "db.onprem", WEB_NAME, FOO].map(|name| cilium.told(name));
        assert_eq!(
            told,
            ["241.0.121.215", "241.0.121.216", "242.0.1.1", "10.0.121.215"],
            "foo has a UDP port"
        );
        assert_eq!(told.map(|address| cilium.who(&address)), ["on", "on", "web", "foo"]);
        cilium.assert_web_is_balanced(&agent);
        assert!(status_of(&cilium.network, &agent, "shop/test").starts_with("enrolled: by name"));

        assert_eq!(cilium.cells(), ["foo", "on", "on", "refused"]);
        let count = |series| metric(&agent, &cilium.network.cluster, series);
        let before = [count("side=\"server\",resumed"), count("rhumb_requests_total")];
        assert_eq!(cilium.who("10.0.1.1"), "web");
        assert_eq!(count("side=\"server\",resumed"), before[0] + 1, "a bare ClusterIP gets mTLS");
        assert_eq!(count("rhumb_requests_total"), before[1], "but Cilium picks its endpoint");
        let explained = cilium.explain(&agent, "10.0.121.215:80");
        assert_eq!(
            (&explained["service"], &explained["path"]),
            (&json!("default/foo"), &json!("kube-proxy"))
        );
        assert!(explained["notes"].to_string().contains("socket balancer"), "{explained}");
    }
    // With no agent, no alias may reach the wrong owner.
    let who = ["241.0.121.215", "242.0.121.215", "242.0.1.1", "10.0.1.1"]
        .map(|target| cilium.who(target));
    assert_eq!(who, ["on", "refused", "refused", "web"]);
}

#[test]
fn the_agent_follows_the_socket_balancer_and_carries_aliases_for_a_pod_that_has_left() {
    let cilium = Cilium::new(HOST_ONLY);
    let cluster = &cilium.network.cluster;
    let mut agent = cilium.enrol(&[]);
    assert_eq!(cilium.told(WEB_NAME), "10.0.1.1");
    cilium.load(COVERS_PODS);
    eventually("it is noticed", || {
        status_of(&cilium.network, &agent, "shop/test").contains("by name")
    });
    assert_eq!(cilium.told(WEB_NAME), "242.0.1.1");
    // Nothing would translate this ClusterIP, and the company has that address too.
    assert_eq!(cilium.who("242.0.121.217"), "refused");

    let label = |pod: &mut Value| pod["metadata"]["labels"]["rhumb.dev/mesh"] = json!("observe");
    applied(&agent, cluster, || edit_pod(cluster, "test", label));
    assert_eq!([cilium.told(WEB_NAME), cilium.who("242.0.1.1")], ["10.0.1.1", "web"]);
    agent.process.kill().unwrap();
}

#[test]
fn a_socket_balancer_is_seen_to_come_and_go_in_a_cluster_that_has_only_ipv6() {
    let cilium = Cilium::new(COVERS_PODS);
    let file = cilium.network.cluster.manifests().join("cluster.json");
    let mut list: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    for service in
        list["items"].as_array_mut().unwrap().iter_mut().filter(|item| item["kind"] == "Service")
    {
        service["spec"]["clusterIPs"].as_array_mut().unwrap().remove(0);
    }
    fs::write(file, list.to_string()).unwrap();
    let agent = cilium.enrol(&[]);
    let status = || status_of(&cilium.network, &agent, "shop/test");
    assert!(status().contains("by name"), "{}", status());
    cilium.load(HOST_ONLY);
    eventually("it is seen to go", || status() == "enrolled");
}

#[test]
fn a_container_nested_in_a_pod_is_left_to_the_socket_balancer() {
    let mut cilium = Cilium::new(COVERS_PODS);
    let _agent = cilium.enrol(&EXCLUSION);
    let nested = guest(&cilium.network.client, [10, 99, 0, 2]);
    let _pod = std::mem::replace(&mut cilium.network.client, nested);
    assert_eq!(
        ["bar.onprem", FOO, WEB_NAME].map(|name| cilium.who_by_name(name)),
        ["on", "foo", "web"]
    );
}

#[test]
fn bpf_host_routing_is_found_beside_a_sidecar_and_no_service_alias_leaves_the_node() {
    let cilium = Cilium::new(Settings { host_routing: true, ..COVERS_PODS });
    let agent = cilium.enrol(&EXCLUSION);
    drop(agent);
    assert_eq!(cilium.who("242.0.121.215"), "refused");
    let cluster = &cilium.network.cluster;
    edit_pod(cluster, "test", |pod| pod["spec"]["containers"] = json!([{"name": "linkerd-proxy"}]));
    let agent = Agent::start(rhumb(), cluster, &[&cilium.network.client], &EXCLUSION).unwrap();
    eventually("it is named", || {
        status_of(&cilium.network, &agent, "shop/test").contains("host routing")
    });
}

#[test]
fn bpf_host_routing_is_reported_as_unsupported_and_reaches_no_wrong_host() {
    let cilium = Cilium::new(Settings { host_routing: true, ..HOST_ONLY });
    let agent = cilium.enrol(&EXCLUSION);
    let status = || status_of(&cilium.network, &agent, "shop/test");
    eventually("it is named", || status().starts_with("degraded"));
    assert!(status().contains("bpf.hostLegacyRouting") && status().len() <= 512, "{}", status());
    assert!(
        status_page(&cilium.network, &agent)["problems"].to_string().contains("BPF host routing")
    );
    assert_ne!(cilium.who_by_name("bar.onprem"), "foo");
    cilium.load(HOST_ONLY);
    eventually("it is no longer named", || status() == "enrolled");
}

#[test]
fn a_network_policy_at_tc_sees_the_alias_and_the_amendment_that_check_prints_restores_it() {
    let blocks = ["10.1.0.0/24", "10.0.121.0/24"];
    let cilium = Cilium::new(Settings { allowed: &blocks, ..HOST_ONLY });
    assert_eq!(cilium.who("10.0.121.216"), "on");
    let agent = cilium.enrol(&EXCLUSION);
    assert_eq!(cilium.who("10.0.121.216"), "dropped");

    let cluster = &cilium.network.cluster;
    let to = blocks.map(|cidr| json!({"ipBlock": {"cidr": cidr}}));
    let objects = json!({"kind": "List", "items": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "kube-system", "name": "cilium-config"}, "data": {}},
        {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "shop", "name": "out"},
         "spec": {"podSelector": {}, "egress": [{"to": to}]}},
    ]});
    cluster.write_manifest("policy.json", &objects.to_string()).unwrap();
    let report = rhumb()
        .args(["check", "-o=json", "--manifests"])
        .arg(cluster.manifests())
        .args(EXCLUSION)
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&report.stdout).unwrap();
    let finding = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .find(|finding| finding["check"] == "network-policy-alias")
        .unwrap();
    let patch: Value =
        serde_json::from_str(finding["fix"].as_str().unwrap().split('\'').nth(1).unwrap()).unwrap();
    let added = patch.as_array().unwrap().iter().filter(|step| step["op"] == "add");
    let amended: Vec<_> = added
        .map(|step| step["value"]["ipBlock"]["cidr"].as_str().unwrap())
        .chain(blocks)
        .collect();
    assert_eq!(amended[0], "241.0.121.0/24");
    cilium.load(Settings { allowed: &amended, ..HOST_ONLY });
    assert_eq!(cilium.cells(), ["on"; 4]);
    // The policy stops the agent's own probe too, which must not be taken for BPF host routing.
    thread::sleep(Duration::from_secs(5));
    eventually("it is not", || status_of(&cilium.network, &agent, "shop/test") == "enrolled");
}

#[test]
fn the_agent_does_not_fight_cni_exclusive_and_names_the_setting() {
    let node = Node::new();
    let (file, undone, is_done) =
        (node.at("conf/10-main.conflist"), AtomicUsize::new(0), AtomicBool::new(false));
    let readiness = || node.agent.get(&node.network.cluster, "/ready").unwrap().1;
    thread::scope(|scope| {
        let _stop = Stop(&is_done);
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                if fs::read_to_string(&file).unwrap() != MAIN_CNI {
                    fs::write(node.at("draft"), MAIN_CNI).unwrap();
                    fs::rename(node.at("draft"), &file).unwrap();
                    undone.fetch_add(1, Relaxed);
                }
                thread::sleep(Duration::from_millis(10));
            }
        });
        eventually("the setting is named", || readiness().contains("cni.exclusive"));
        thread::sleep(Duration::from_millis(200));
        let before = undone.load(Relaxed);
        thread::sleep(Duration::from_secs(3));
        assert_eq!(undone.load(Relaxed), before);
    });
    assert_eq!(status_of(&node.network, &node.agent, "shop/test"), "enrolled");
}
