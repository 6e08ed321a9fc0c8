//! `check` on dumps. `make test-cluster` runs it on real API servers.

mod advice;
mod platforms;
mod reserve;

use std::fs;

use rhumb_sandbox::seal;
use serde_json::{Value, json};

use crate::support::rhumb;

const HOSTS: &str = "10.0.121.215 bar.onprem\n";

/// Kubernetes 1.29 with `foo` on bar.onprem's address, and `empty`, which has no endpoints.
const CLUSTER: &str = "
{kind: Node, metadata: {name: n1}, spec: {podCIDR: 10.224.80.0/24}, status: {nodeInfo: {kubeletVersion: v1.29.4,
  kernelVersion: 5.15.0-1064-azure, operatingSystem: linux, containerRuntimeVersion: 'containerd://1.7'}}}
---
{kind: Namespace, metadata: {name: default}}
---
{kind: Pod, metadata: {name: foo, namespace: default}, status: {podIP: 10.224.80.5}}
---
{kind: Service, metadata: {name: foo, namespace: default}, spec: {clusterIP: 10.0.121.215, ports: [{port: 443}]}}
---
{kind: EndpointSlice, metadata: {name: foo, labels: {kubernetes.io/service-name: foo}}, ports: [{port: 443}],
  endpoints: [{addresses: [10.224.80.5]}]}
---
{kind: Service, metadata: {name: empty, namespace: default}, spec: {clusterIP: 10.0.121.217, ports: [{port: 80}]}}
---
{kind: Service, metadata: {name: kube-dns, namespace: kube-system}, spec: {clusterIP: 10.0.0.10, ports: [{port: 53}]}}
";

const RANGE: &str = "{apiVersion: networking.k8s.io/v1, kind: ServiceCIDR, metadata: {name: k}, spec: {cidrs: [10.0.0.0/16]}}";
const SIDECAR: &str = "{kind: Pod, metadata: {name: meshed, namespace: shop}, spec: {initContainers: [{name: linkerd-proxy}]}}";

fn daemon_set(name: &str, spec: &str) -> String {
    format!(
        "{{apiVersion: apps/v1, kind: DaemonSet, metadata: {{name: {name}, namespace: kube-system}}, spec: {{template: {{spec: {spec}}}}}}}"
    )
}

fn kube_proxy(arguments: &str) -> String {
    daemon_set(
        "kube-proxy",
        &format!(
            "{{containers: [{{name: kube-proxy, command: [{arguments}]}}], volumes: [{{configMap: {{name: kube-proxy-config}}}}]}}"
        ),
    )
}

fn config_map(name: &str, data: Value) -> String {
    json!({"kind": "ConfigMap", "metadata": {"name": name, "namespace": "kube-system"}, "data": data}).to_string()
}

fn policy(spec: &str) -> String {
    format!(
        "{{apiVersion: rhumb.dev/v1alpha1, kind: OutboundPolicy, metadata: {{name: on-prem}}, spec: {spec}}}"
    )
}

struct Ran {
    code: i32,
    out: String,
    err: String,
}

/// Runs a command on [`CLUSTER`] and more objects, where no resolver can be reached.
fn run(line: &str, objects: &[&str], hosts: &str) -> Ran {
    seal().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut objects: Vec<_> = objects.iter().map(|object| object.to_string()).collect();
    if !objects.iter().any(|object| object.contains("kube-proxy")) {
        objects.push(kube_proxy("kube-proxy"));
    }
    fs::write(folder.path().join("dump"), format!("---{CLUSTER}---\n{}", objects.join("\n---\n")))
        .unwrap();
    fs::write(folder.path().join("hosts"), hosts).unwrap();
    let mut command = rhumb();
    command.current_dir(&folder).args(line.split(' ')).args(["--manifests=dump", "--hosts=hosts"]);
    if !line.contains("--service-cidr") {
        command.arg("--service-cidr=10.0.0.0/16");
    }
    let output = command.env_remove("CLICOLOR_FORCE").output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(out.starts_with('{') || out.lines().all(|line| line.chars().count() <= 80), "{out}");
    Ran { code: output.status.code().unwrap(), out, err }
}

impl Ran {
    fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{}{}", self.out, self.err))
    }

    /// Checks the exit code, and that each phrase was printed, however it was folded.
    #[track_caller]
    fn says(&self, code: i32, phrases: &[&str]) -> &Self {
        let all = format!("{}{}", self.out, self.err);
        let flat = all.split_whitespace().collect::<Vec<_>>().join(" ");
        for phrase in phrases {
            assert!(flat.contains(phrase), "no {phrase:?} in\n{all}");
        }
        assert_eq!(self.code, code, "{all}");
        self
    }

    #[track_caller]
    fn omits(&self, phrases: &[&str]) {
        assert!(!phrases.iter().any(|phrase| self.out.contains(phrase)), "{}", self.out);
    }
}

#[test]
fn the_report_names_the_collision_and_the_policy_that_fixes_it() {
    let ran = run("check", &[], "10.0.121.215 bar.onprem\n10.0.9.9\n10.1.0.2 far.onprem\n");
    let wanted = "\
ok    Kubernetes 1.29, kube-proxy in iptables mode, Linux 5.15
ok    Service range 10.0.0.0/16, as given
FAIL  bar.onprem:443 reaches Service default/foo
        at 10.0.121.215, from hosts:1
      fix: externalDomains: [onprem]
warn  1 more host could collide with a future Service; see rhumb reserve
        10.0.9.9
warn  with the policy below, its hosts in the Service range see each call come
      from the node's address, not the pod's
      fix: if their firewalls allow the pods' addresses, add keepPodAddress:
           true to it
ok    to install rhumb here, run this with the registry that has its image
        helm install rhumb deploy/helm/rhumb -n rhumb-system \\
          --create-namespace --wait --set 'serviceCIDRs={10.0.0.0/16}' \\
          --set image.repository=registry.example.com/rhumb \\
          --set image.tag=0.2.0

The policy that fixes this (-o policy prints only it):

apiVersion: rhumb.dev/v1alpha1
kind: OutboundPolicy
metadata:
  name: on-prem
spec:
  externalDomains:
  - onprem
  exclude:
  - cidr: \"10.0.9.9\"

1 failure, 2 warnings. Nothing was changed.
";
    assert_eq!((ran.code, ran.out.as_str(), ran.err.as_str()), (1, wanted, ""));
}

/// foo's port, another port, an unallocated address, and a Service with no endpoints.
const CELLS: &str = "10.0.121.215:443\n10.0.121.215:8080\n10.0.121.216:80\n10.0.121.217:80\n";

#[test]
fn each_cell_breaks_when_kube_proxy_breaks_it() {
    for (mode, wanted) in [
        ("iptables", [("today", false), ("linkerd", false), ("later", false), ("today", true)]),
        ("nftables", [("today", true); 4]),
    ] {
        let report =
            run(&format!("check -o json --kube-proxy-mode {mode}"), &[RANGE], CELLS).json();
        let mut got = report["collisions"].as_array().unwrap().clone();
        got.sort_by_key(|collision| collision["source"].to_string());
        let got: Vec<_> =
            got.iter().map(|c| (c["breaks"].as_str().unwrap(), c["needsCloak"] == true)).collect();
        assert_eq!(got, wanted, "{mode}");
    }
}

#[test]
fn the_printed_policy_leaves_nothing_broken() {
    for mode in ["iptables", "nftables"] {
        for hosts in [CELLS, HOSTS, "10.0.121.0/24", "10.0.0.10 ns.corp.example\n10.0.121.217 db"] {
            let check = |output, objects: &[&str]| {
                run(&format!("check -o {output} --kube-proxy-mode {mode}"), objects, hosts)
            };
            let fix = check("policy", &[RANGE]);
            let after = check("json", &[RANGE, &fix.out]);
            assert_eq!(
                (fix.code, after.code, &after.json()["policy"]),
                (1, 0, &Value::Null),
                "{}",
                after.out
            );
            assert_eq!(after.json()["collisions"][0]["fixedBy"], "OutboundPolicy/on-prem");
        }
    }
}

#[test]
fn a_rule_that_falls_short_is_not_taken_for_a_fix() {
    let exclusion = policy("{exclude: [{cidr: 10.0.121.0/24}, {cidr: 10.0.0.10}]}");
    run("check", &[&exclusion], "10.0.121.217")
        .says(1, &["needs the cloak", "name: on-prem-2", "cloak: true"]);
    run("check", &[&exclusion], "10.0.0.10")
        .says(1, &["no exclusion takes that Service's address"]);
    run("check", &[&exclusion], HOSTS)
        .says(0, &["shadow 2 Services", "default/foo at 10.0.121.215", "have no endpoints"]);
    let scoped = policy("{podSelector: {matchLabels: {a: b}}, externalDomains: [onprem]}");
    run("check", &[&scoped], HOSTS)
        .says(0, &["warn bar.onprem:443", "only for the pods that it selects"]);
    run("check --external-domain corp", &[], HOSTS).says(1, &["FAIL bar.onprem:443"]);
    run("check --exclude-cidr 10.0.0.0/8", &[], HOSTS).says(1, &["covers the whole Service range"]);
    run("check --external-domain onprem --kube-proxy-mode ipvs", &[], HOSTS)
        .says(0, &["kube-proxy in IPVS mode", "enrolled pods reach 1 host"]);
}

#[test]
fn another_port_is_a_failure_only_where_linkerd_runs() {
    run("check", &[], "10.0.121.215:22").says(0, &["warn 10.0.121.215 breaks only under Linkerd"]);
    run("check", &[SIDECAR], "10.0.121.215:22")
        .says(1, &["FAIL 10.0.121.215 breaks only under Linkerd"]);
    run("check --exclude-cidr 10.0.121.215", &[SIDECAR], "10.0.121.215:22")
        .says(0, &["sidecar must call these by name 10.0.121.215"]);
}

#[test]
fn hosts_that_the_cluster_mentions_are_checked_too() {
    let external = |name, target| {
        format!(
            "{{kind: Service, metadata: {{name: {name}, namespace: shop}}, spec: {{type: ExternalName, externalName: {target}, ports: [{{port: 80}}]}}}}"
        )
    };
    let network_policy = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: out, namespace: shop},
        spec: {egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0}}]}, {to: [{ipBlock: {cidr: 10.0.0.10/32}}, {ipBlock: {cidr: 10.224.80.0/24}},
          {ipBlock: {cidr: 10.0.121.208/28, except: [10.0.121.216/29]}}]}]}}";
    let objects = [
        &external("db", "db.onprem."),
        &external("own", "foo.default.svc.cluster.local"),
        &external("lost", "lost.invalid"),
        network_policy,
    ];
    run("check --no-lookups", &objects, "10.0.121.217:22 db.onprem")
        .says(1, &[
            "FAIL db.onprem:80 is refused for Service default/empty",
            "from Service shop/db",
            "warn 10.0.121.215:443 reaches Service default/foo in 10.0.121.208/29, from NetworkPolicy shop/out",
            "no address is known for 1 name lost.invalid",
            "NetworkPolicy shop/out fix: where these allow or deny a host by ipBlock, add its alias in 241.0.0.0/16",
        ])
        .omits(&["kube-dns", "shop/own", "reaches pod", "pod range", "- cidr"]);
}

#[test]
fn a_bare_name_is_looked_up_on_this_machine() {
    let service =
        "{kind: Service, metadata: {name: odd}, spec: {clusterIP: 127.0.0.1, ports: [{port: 80}]}}";
    run("check", &[service], "localhost")
        .says(1, &["localhost:80 is refused for Service default/odd"]);
    run("check --no-lookups", &[], "localhost").says(0, &["no address is known"]);
}

#[test]
fn the_mode_comes_from_flags_or_the_mounted_configuration() {
    let file = |mode| {
        config_map(
            "kube-proxy-config",
            json!({"config": format!("kind: KubeProxyConfiguration\nmode: {mode}")}),
        )
    };
    let configured = kube_proxy("kube-proxy, --proxy-mode=ipvs, --config, /c");
    let cilium = config_map("cilium-config", json!({"kube-proxy-replacement": "true"}));
    for (objects, wanted) in [
        (vec![kube_proxy("sh, -c, 'exec kube-proxy --proxy-mode ipvs'")], json!("ipvs")),
        (vec![configured.clone(), file("nftables")], json!("nftables")),
        (vec![configured.clone(), file("''")], json!("iptables")),
        (vec![configured], Value::Null),
        (vec![cilium], json!("cilium")),
    ] {
        let objects: Vec<_> = objects.iter().map(String::as_str).collect();
        let ran = run("check -o json", &objects, "10.1.0.2");
        assert_eq!(ran.json()["kubeProxyMode"], wanted);
        assert_eq!(ran.code, i32::from(wanted == "cilium"), "it has BPF host routing");
    }
}

#[test]
fn what_is_unsupported_is_named() {
    let old = "{kind: Node, metadata: {name: old}, status: {nodeInfo: {kernelVersion: 5.4.0, containerRuntimeVersion: 'cri-o://1'}}}";
    let windows = "{kind: Node, metadata: {name: win}, status: {nodeInfo: {kernelVersion: 1.0, operatingSystem: windows}}}";
    run(
        "check --service-cidr 10.0.121.0/24",
        &[old, windows],
        "10.224.80.5\n10.224.80.6\n10.0.0.0/8",
    )
    .says(
        1,
        &[
            "Linux 5.13 or later, which these nodes lack old: 5.4.0 fix",
            "old: cri-o://1",
            "outside the mesh win",
            "not all of it kube-system/kube-dns at 10.0.0.10",
            "FAIL 10.224.80.5 reaches pod default/foo",
            "1 host in a pod range",
            "these hold the whole Service range",
        ],
    );
}

#[test]
fn linkerd_resources_and_annotations_that_would_be_lost_are_listed() {
    let route = |name, parent| {
        format!(
            "{{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {{name: {name}, namespace: shop}}, spec: {{parentRefs: [{parent}]}}}}"
        )
    };
    let objects = [
        SIDECAR,
        "{apiVersion: policy.linkerd.io/v1beta3, kind: Server, metadata: {name: api, namespace: shop}}",
        "{apiVersion: policy.linkerd.io/v1beta3, kind: Server, metadata: {name: tap, namespace: a, labels: {linkerd.io/extension: viz}}}",
        "{kind: Namespace, metadata: {name: shop, annotations: {linkerd.io/inject: enabled, config.linkerd.io/opaque-ports: '1',
          config.linkerd.io/skip-outbound-ports: '2', config.linkerd.io/proxy-cpu-limit: '1', config.linkerd.io/default-inbound-policy: deny}}}",
        "{kind: Service, metadata: {name: api, namespace: shop, annotations: {retry.linkerd.io/http: 5xx}}}",
        &route("canary", "{kind: Service, group: core, name: api}"),
        &route("inbound", "{kind: Server, name: api}"),
        &route("a-edge", "{name: gateway}"),
        &config_map("linkerd-config", json!({"values": "proxy: {defaultInboundPolicy: audit}\nproxyInit: {ignoreOutboundPorts: '4567,4568'}"})),
    ];
    run("check", &objects, "10.1.0.2")
        .says(
            0,
            &[
                "sidecar is in 1 pod",
                "Server.policy.linkerd.io: shop/api fix: `rhumb convert`",
                "HTTPRoute.gateway.networking.k8s.io: shop/inbound Server",
                "config.linkerd.io/default-inbound-policy: Namespace shop warn",
                "proxy.defaultInboundPolicy: audit",
            ],
        )
        .omits(&["inject", "-ports", "cpu", "ignoreOutbound"]);
}

/// rhumb's own objects, with this many of two agents ready, and the destination's arguments.
fn installed(ready: usize, arguments: &str) -> String {
    let metadata = |part| {
        format!(
            "metadata: {{name: rhumb-{part}, namespace: mesh, labels: {{app.kubernetes.io/name: rhumb, app.kubernetes.io/component: {part}}}}}"
        )
    };
    let (agent, destination) = (metadata("agent"), metadata("destination"));
    format!("{{apiVersion: apps/v1, kind: DaemonSet, {agent}, status: {{desiredNumberScheduled: 2, updatedNumberScheduled: 2, numberReady: {ready}}}}}
---
{{kind: Pod, {agent}, spec: {{nodeName: n1}}, status: {{containerStatuses: [{{state: {{waiting: {{reason: CrashLoopBackOff}}}}}}]}}}}
---
{{apiVersion: apps/v1, kind: Deployment, {destination}, status: {{readyReplicas: {ready}}},
  spec: {{replicas: 2, template: {{spec: {{containers: [{{name: destination, args: [destination, '--listen=[::]:1', {arguments}]}}]}}}}}}}}")
}

#[test]
fn another_masquerade_is_named() {
    let other = daemon_set("azure-ip-masq-agent", "{}");
    run("check", &[&other], "10.1.0.2")
        .says(0, &["ok masquerade is left to DaemonSet kube-system/azure-ip-masq-agent"]);
    run("check", &[&other, &installed(2, "--masquerade-config-map=a/b")], "10.1.0.2").says(
        0,
        &["warn rhumb masquerades, but so does DaemonSet kube-system/azure-ip-masq-agent"],
    );
}

#[test]
fn an_installation_is_judged_with_its_chart_values() {
    let pod = |name: &str, status: Option<&str>| {
        let metadata = json!({"name": name, "labels": {"rhumb.dev/mesh": "enabled"}, "annotations": {"rhumb.dev/status": status}});
        json!({"kind": "Pod", "metadata": metadata, "status": {"podIP": "10.224.80.9"}}).to_string()
    };
    let healthy = installed(2, "--external-domain=onprem");
    run("check", &[&healthy, &pod("a", Some("enrolled"))], HOSTS).says(
        0,
        &[
            "reach 1 host by the flags or chart values",
            "ready on 2 of 2 nodes",
            "in place in 1 pod",
            "0 warnings",
        ],
    );
    run("check", &[&healthy], HOSTS).says(0, &["no pod is enrolled"]);
    run("check", &[&installed(2, "--external-domain=onprem, --disabled"), &pod("a", None)], HOSTS)
        .says(1, &["is switched off", "the kill switch is on", "1 failure"])
        .omits(&["OutboundPolicy"]);

    let refused = policy(
        "{externalDomains: [onprem]}, status: {inForce: {externalDomains: [corp]},
        conditions: [{type: Accepted, status: 'False', reason: Refused, message: too wide}]}",
    );
    let objects =
        [&*installed(1, "--cloak"), &pod("a", None), &pod("b", Some("failed: \x1b[2J")), &refused];
    run("check", &objects, HOSTS).says(
        1,
        &[
            "FAIL bar.onprem:443",
            "FAIL the agent is ready on 1 of 2 nodes n1: CrashLoopBackOff",
            "warn the destination service has 1 of 2 replicas ready",
            "FAIL no agent has enrolled 1 labelled pod default/a",
            "default/b: failed: \\u{1b}[2J",
            "not in force as written on-prem: too wide",
            "the cloak is on",
        ],
    );
}

#[test]
fn observed_pods_and_unenforced_policies_are_not_taken_for_protection() {
    let pod = "{kind: Pod, metadata: {name: a, labels: {rhumb.dev/mesh: observe}, annotations: {rhumb.dev/status: observed}},
        status: {podIP: 10.224.80.9}}";
    let policy = "{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {name: shut, namespace: default}, spec: {},
        status: {conditions: [{type: Accepted, status: 'True'}, {type: Enforced, reason: NotEnrolled, message: it selects a}]}}";
    run("check", &[&installed(2, ""), pod, policy], "10.1.0.2").says(
        0,
        &["1 pod only observed", "no pod is enrolled", "unprotected default/shut: it selects a"],
    );
}

#[test]
fn collisions_that_agents_noticed_are_passed_on() {
    let event = |source| {
        format!(
            "{{kind: Event, metadata: {{name: {source}}}, reason: Collision, source: {{component: {source}}}, message: from {source}}}"
        )
    };
    run("check", &[&installed(2, ""), &event("rhumb"), &event("stranger")], "10.1.0.2")
        .says(0, &["agents have seen pods look up these names from rhumb"])
        .omits(&["stranger"]);
}

#[test]
fn long_lists_are_cut_unless_all_is_asked_for() {
    let hosts: String =
        (1..=40).map(|n| format!("10.0.121.215 h{n}.onprem\n10.0.9.{}\n", n * 2)).collect();
    run("check", &[], &hosts)
        .says(1, &["30 more like that", "and 34 more", "is long; -o policy", "40 failures"]);
    run("check --all", &[], &hosts)
        .says(1, &["h40.onprem:443", "- cidr: \"10.0.9.80\""])
        .omits(&["--all"]);
}

#[test]
fn bad_input_exits_with_2_and_names_its_line() {
    run("check", &[], "a.b\n10.0.121.300")
        .says(2, &["hosts:2: \"10.0.121.300\" is not an address"]);
    run("check hosts", &[], HOSTS).says(2, &["pass it as --hosts"]);
    run("check", &["{kind: Service, metadata: {name: a}, spec: {clusterIP: x}}"], HOSTS)
        .says(2, &["dump:18: spec.clusterIP"]);
}

#[test]
fn the_policy_alone_comes_with_its_costs_on_stderr() {
    let ran = run("check -o policy", &[], "10.0.121.0/24");
    ran.says(1, &["shadow 2 Services", "needs the cloak"]).omits(&["warn"]);
}

#[test]
fn a_dump_of_a_release_with_service_cidrs_need_not_have_them() {
    let node = "{kind: Node, metadata: {name: n2}, status: {nodeInfo: {kubeletVersion: v1.33.1}}}";
    for (objects, wanted) in [(&[node][..], "today"), (&[], "later")] {
        let report = run("check -o json --kube-proxy-mode nftables", objects, "10.0.9.9").json();
        assert_eq!(report["collisions"][0]["breaks"], wanted);
    }
}

#[test]
fn a_wildcard_keeps_its_own_domain() {
    let report = run("check -o json", &[], "10.0.121.215 *.corp.example").json();
    assert_eq!(report["policy"]["spec"]["externalDomains"], json!(["corp.example"]));
}

#[test]
fn a_pasted_character_that_leaves_a_manifest_valid_is_refused() {
    let service = "kind: Service\nmetadata: {name: a}\nspec:\n  ports:\n  \u{2013} port: 80";
    run("check", &[service], HOSTS).says(2, &["dump:22", "an en dash"]);
    let namespace =
        "{kind: Namespace, metadata: {name: a, labels: {rhumb.dev/mesh: \u{201c}enabled\u{201d}}}}";
    run("check", &[namespace], HOSTS).says(2, &["dump:18", "a curly quote"]);
}

#[test]
fn flags_say_where_the_cluster_the_hosts_and_the_agent_are() {
    seal().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let kubeconfig =
        "{current-context: a, clusters: [{name: c, cluster: {server: 'http://127.0.0.1:1'}}],
        contexts: [{name: a, context: {cluster: gone}}, {name: b, context: {cluster: c}}]}";
    fs::write(folder.path().join("config"), kubeconfig).unwrap();
    fs::write(folder.path().join("hosts"), "10.0.0.7\n10.0.0.777").unwrap();
    for (line, wanted) in [
        ("check --kubeconfig config", "no cluster to read"),
        ("--context b check --kubeconfig config", "cannot reach the API server"),
        ("status --kubeconfig config --context typo", "typo"),
        ("check --kubeconfig config --hosts -", "-:2: \"10.0.0.777\""),
        ("status --agent ./a\x1bb", "./a\\u{1b}b"),
    ] {
        let hosts = fs::File::open(folder.path().join("hosts")).unwrap();
        let output =
            rhumb().current_dir(&folder).args(line.split(' ')).stdin(hosts).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(said.contains(wanted), "{line}: {said}");
    }
}

#[test]
fn an_address_in_the_service_range_that_is_not_understood_is_never_an_all_clear() {
    let sheet = |spare: &str| format!("host,ip,standby\nbar.onprem,10.9.0.2,{spare}\n");
    run("check", &[RANGE], &sheet("10.9.0.3")).says(0, &["no collision"]);
    for spare in ["{}", "Rack # 4,{}", "VIP:{}", "{}: standby", "{}/255.255.0.0", "10.9.0.3/{}"] {
        run("check", &[RANGE], &sheet(&spare.replace("{}", "10.0.121.215")))
            .says(1, &["default/foo", "outside the fields that were understood"]);
    }
    assert!(!run("check", &[RANGE], &sheet("10.0.121.9")).out.contains("no collision"));
}

#[test]
fn an_address_in_a_comment_is_no_collision() {
    for hosts in [
        "bar.onprem. IN A 10.9.0.2 ; was 10.0.121.215\n;old IN A 10.0.121.215\n;; SERVER: 10.0.121.215#53\n",
        "10.9.0.2 bar.onprem\t#was 10.0.121.215\n",
        "host,ip\nbar.onprem,10.9.0.2\n#old.onprem,10.0.121.215\n",
        "ip\n10.9.0.2 # was 10.0.121.215\n",
    ] {
        run("check", &[RANGE], hosts).says(0, &["no collision"]);
    }
}

#[test]
fn a_dump_that_would_be_misread_is_named() {
    let list = "{kind: LIST, items: [{kind: Service, metadata: {name: a}}]}";
    let ran = run("check", &[list], HOSTS);
    assert!(ran.code == 2 && ran.err.contains("must be List"), "{}", ran.err);

    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("a.yaml"),
        "{kind: Service, metadata: {name: a}, spec: {clusterIP: 10.0.0.7, ports: [{port: 80}]}}",
    )
    .unwrap();
    let output = rhumb()
        .args(["explain", "10.0.0.7:80", "--manifests"])
        .arg(folder.path())
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.contains("no EndpointSlice at all") && !text.contains("no ready endpoint"),
        "{text}"
    );
}

#[test]
fn an_unknown_masquerade_key_is_a_warning_and_a_near_miss_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let check = |key: &str| {
        let file = folder.path().join("config");
        fs::write(&file, format!("nonMasqueradeCIDRs: [10.0.0.0/8]\n{key}: true\n")).unwrap();
        run(&format!("check --masquerade-config {}", file.display()), &[RANGE], "10.9.0.2")
    };
    check("randomFully").says(0, &["\"randomFully\", which rhumb does not know"]);
    for key in ["masqLinkLocl", "nonMasqCIDRs", "masq-link-local"] {
        check(key).says(1, &["unknown field", key]);
    }
}
