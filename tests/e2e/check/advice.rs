//! Advice ends once it is taken. Where the fault outlasts it, `check` says something else.

use std::time::SystemTime;

use rhumb_destination::{
    Settings,
    check::{Host, Inventory, check},
};
use serde_json::{Value, json};

use super::{HOSTS, RANGE, SIDECAR, config_map, daemon_set, installed, policy, run};

const FAR: &str = "10.1.0.2";
const NFTABLES: &str = " --kube-proxy-mode nftables";

/// A report's findings and policy, as one text.
struct Said(String);

fn said(flags: &str, objects: &[&str], hosts: &str) -> Said {
    Said::of(&run(&format!("check -o json --no-lookups{flags}"), objects, hosts).json())
}

/// For what `run` cannot show: a live cluster, or a dump that lacks some kinds or the Service range.
fn said_of(mut inventory: Inventory, objects: &[Value]) -> Said {
    for object in objects {
        let [version, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap());
        inventory.serves(version, kind);
        inventory.take(version.split_once('/').map_or("", |(group, _)| group), kind, object);
    }
    let hosts = Host::parse("10.0.121.215").unwrap();
    Said::of(&json!(check(&inventory, &Settings::default(), None, &hosts, SystemTime::now())))
}

impl Said {
    fn of(report: &Value) -> Self {
        let line = |one: &Value| {
            format!("{} {} {} {}\n", one["level"], one["message"], one["items"], one["fix"])
        };
        let findings: String = report["findings"].as_array().unwrap().iter().map(line).collect();
        Self(format!("{findings}{}", report["policy"]).replace('"', ""))
    }

    #[track_caller]
    fn has(&self, phrase: &str) -> &Self {
        assert!(self.0.contains(phrase), "no {phrase:?} in\n{}", self.0);
        self
    }

    #[track_caller]
    fn lacks(&self, phrase: &str) -> &Self {
        assert!(!self.0.contains(phrase), "{phrase:?} in\n{}", self.0);
        self
    }
}

/// Checks that the advice is given before and not after, and returns what is said after.
#[track_caller]
fn ends(advice: &str, before: Said, after: Said) -> Said {
    before.has(advice);
    after.lacks(advice);
    after
}

/// An installation whose agents' pods have this spec.
fn agents(spec: &str) -> String {
    let status = "status: {desiredNumberScheduled";
    installed(2, "").replace(status, &format!("spec: {{template: {{spec: {spec}}}}}, {status}"))
}

fn second_policy(spec: &str) -> String {
    policy(spec).replace("name: on-prem", "name: second")
}

fn by_domain() -> String {
    policy("{externalDomains: [onprem]}")
}

fn network_policy(cidrs: &[&str], ports: Value) -> String {
    let to = Value::from_iter(cidrs.iter().map(|cidr| json!({"ipBlock": {"cidr": cidr}})));
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "out", "namespace": "shop"},
        "spec": {"egress": [{"to": to, "ports": ports}]}})
    .to_string()
}

/// Cilium, whose socket balancer covers pods or leaves them alone.
fn cilium(covers_pods: bool) -> String {
    let data = json!({"kube-proxy-replacement": "true", "enable-host-legacy-routing": "true",
        "bpf-lb-sock-hostns-only": (!covers_pods).to_string()});
    config_map("cilium-config", data)
}

fn cilium_policy(name: &str, egress: &str) -> String {
    format!(
        "{{apiVersion: cilium.io/v2, kind: CiliumNetworkPolicy, metadata: {{name: {name}, namespace: shop}}, spec: {{egress: [{egress}]}}}}"
    )
}

#[test]
fn a_node_that_the_selector_leaves_out_needs_no_agent() {
    let nodes =
        "{kind: Node, metadata: {name: old}, status: {nodeInfo: {kernelVersion: 5.4.0}}}\n---
{kind: Node, metadata: {name: new, labels: {mesh: a}}, status: {nodeInfo: {kernelVersion: 6.1.0}}}";
    let with = |spec| said("", &[nodes, &agents(spec)], FAR);
    ends("agent.nodeSelector\n", with("{}"), with("{nodeSelector: {mesh: a}}"))
        .lacks("Linux 5.13")
        .has("these nodes have no agent [new]")
        .has("ok agent.nodeSelector leaves out 2 nodes");
}

#[test]
fn an_old_k3s_needs_only_its_folder() {
    let node = "{kind: Node, metadata: {name: n2, annotations: {flannel.alpha.coreos.com/backend-type: vxlan}},
        status: {nodeInfo: {kubeletVersion: v1.30.2+k3s1}}}";
    let with = |path| {
        said(
            "",
            &[
                node,
                &agents(&format!("{{volumes: [{{name: cni-bin, hostPath: {{path: {path}}}}}]}}")),
            ],
            FAR,
        )
    };
    for default in ["/var/lib/rancher/k3s/data/cni", "/opt/cni/bin"] {
        ends("set agent.cniBinDir", with(default), with("/var/lib/rancher/k3s/data/current/bin"));
    }
}

#[test]
fn a_labelled_namespace_need_have_no_pod_yet() {
    let with = |labels| {
        let namespace = format!("{{kind: Namespace, metadata: {{name: shop, labels: {labels}}}}}");
        said("", &[&installed(2, ""), &namespace], FAR)
    };
    ends("kubectl label", with("{}"), with("{rhumb.dev/mesh: enabled}")).has("no pod is enrolled");
}

#[test]
fn a_masquerade_that_runs_on_no_node_is_off() {
    let with = |nodes| {
        let other = daemon_set("ip-masq-agent", "{}").replacen(
            "spec:",
            &format!("status: {{desiredNumberScheduled: {nodes}}}, spec:"),
            1,
        );
        said("", &[&other, &installed(2, "--masquerade-config-map=a/b")], FAR)
    };
    ends("turn one of the two off", with(1), with(0));
}

#[test]
fn the_cloak_lists_only_network_policies_that_lack_an_alias() {
    let cloaked = policy("{externalDomains: [onprem], cloak: true}");
    let with = |cidrs| said(NFTABLES, &[&cloaked, &network_policy(cidrs, json!([]))], HOSTS);
    for after in [&["10.0.121.215/32", "241.0.121.215/32"][..], &[]] {
        ends("add its alias", with(&["10.0.121.215/32"]), with(after)).has("the cloak is on");
    }
}

#[test]
fn the_cloak_may_come_from_another_policy() {
    for (flags, rule, other, advice) in [
        (NFTABLES, "externalDomains: [onprem]", "exclude: [{cidr: 10.0.5.5}]", "need the cloak"),
        (NFTABLES, "exclude: [{cidr: 10.0.9.9}]", "exclude: [{cidr: 10.0.5.5}]", "need the cloak"),
        (
            "",
            "exclude: [{cidr: 10.0.121.217}]",
            "exclude: [{cidr: 10.0.5.5}]",
            "no endpoints, despite",
        ),
    ] {
        let with = |more: &str| {
            said(
                flags,
                &[
                    &policy(&format!("{{{rule}}}")),
                    &second_policy(&format!("{{cloak: true, {more}}}")),
                ],
                FAR,
            )
        };
        ends(advice, with(other), with(rule));
        with(&format!("{rule}, podSelector: {{matchLabels: {{a: b}}}}")).has(advice);
    }
}

#[test]
fn a_listed_host_settles_what_an_ip_block_only_suggests() {
    let fixed = policy("{externalDomains: [onprem], cloak: true}");
    for (flags, cluster, address, advice) in [
        ("", "", "10.0.121.215", "if a host outside is there"),
        (NFTABLES, RANGE, "10.0.9.9", "cover each with exclude"),
        ("", "", "10.0.9.9", "if an unlisted host is there, list it with --hosts"),
        ("", &*cilium(true), "10.0.121.215", "call the host by a name"),
    ] {
        let block = network_policy(&[&format!("{address}/32")], json!([]));
        let with = |hosts: &str| said(flags, &[cluster, &block, &fixed], hosts);
        ends(advice, with(FAR), with(&format!("{address} bar.onprem"))).has("pods reach 1 host");
    }
    let on_443 = network_policy(&["10.0.121.215/32"], json!([{"port": 443}]));
    said("", &[&on_443], "10.0.121.215:22").has("10.0.121.215:443 reaches Service default/foo");
    said("", &[&network_policy(&["10.0.9.9/32"], json!([]))], FAR).lacks("rhumb reserve");
}

#[test]
fn a_subnet_is_reserved_once_reserve_has_taken_what_it_can() {
    for subnet in ["10.0.0.0/30", "10.0.255.252/30", "10.0.121.212/30"] {
        let held = run("reserve", &[RANGE], subnet).out;
        ends("see rhumb reserve", said("", &[RANGE], subnet), said("", &[RANGE, &held], subnet))
            .has("1 host with a reserved address");
    }
    let some = run("reserve", &[RANGE], "10.0.0.0/30").out;
    said("", &[RANGE, &some], "10.0.0.0/29").has("see rhumb reserve");
}

fn service() -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "foo", "namespace": "default"},
        "spec": {"clusterIP": "10.0.121.215", "ports": [{"port": 443}]}})
}

#[test]
fn a_rule_that_waits_for_the_service_range_is_not_asked_for_again() {
    let rule = json!({"apiVersion": "rhumb.dev/v1alpha1", "kind": "OutboundPolicy", "metadata": {"name": "a"},
        "spec": {"exclude": [{"cidr": "10.0.121.215"}]}});
    let with = |objects| said_of(Inventory::default(), objects);
    let objects = [service(), rule];
    let other_range = |objects| said(" --service-cidr 10.0.0.0/24", objects, HOSTS);
    for after in [
        ends("exclude:", with(&objects[..1]), with(&objects)),
        ends("externalDomains:", other_range(&[]), other_range(&[&by_domain()])),
    ] {
        after
            .has(":443 reaches Service default/foo")
            .has("needs the Service range] give every range");
    }
}

#[test]
fn a_range_is_asked_for_only_where_it_can_be_given_and_was_not() {
    let outside =
        "{kind: Service, metadata: {name: b}, spec: {clusterIP: 10.5.0.1, ports: [{port: 80}]}}";
    ends("give every range", said("", &[outside], FAR), said("", &[outside, RANGE], FAR))
        .has("create a ServiceCIDR");
    let with = |argument: &str| {
        let mut live = Inventory::of_version("v1.29.4".into());
        live.probed(vec!["10.0.0.0/16".parse().unwrap()], None);
        let labels = json!({"app.kubernetes.io/name": "rhumb", "app.kubernetes.io/component": "destination"});
        let chart = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d", "labels": labels},
            "spec": {"template": {"spec": {"containers": [{"name": "destination", "args": [argument]}]}}}});
        said_of(live, &[chart])
    };
    ends("the chart needs it", with("--cloak"), with("--service-cidr=10.0.0.0/16"));
    with("--service-cidr=10.5.0.0/16").has("fail the chart's serviceCIDRs lack");
}

#[test]
fn a_dump_may_lack_a_kind_because_the_cluster_has_none() {
    said_of(Inventory::default(), &[service()]).has("shows, unless the cluster has none");
}

/// An enrolled webhook on port 9443, with its pod's and its namespace's plaintext ports.
fn webhook(of_pod: Option<&str>, of_namespace: Option<&str>) -> String {
    let [of_pod, of_namespace] = [of_pod, of_namespace]
        .map(|ports| ports.map_or(json!({}), |ports| json!({"rhumb.dev/plaintext-ports": ports})));
    format!(
        "{{kind: Namespace, metadata: {{name: hooks, labels: {{rhumb.dev/mesh: enabled}}, annotations: {of_namespace}}}}}
---
{{kind: Pod, metadata: {{name: hook, namespace: hooks, annotations: {of_pod}}}, status: {{podIP: 10.224.80.7}}}}
---
{{kind: Service, metadata: {{name: hook, namespace: hooks}}, spec: {{clusterIP: 10.0.3.3, ports: [{{port: 443}}]}}}}
---
{{kind: EndpointSlice, metadata: {{name: hook, namespace: hooks, labels: {{kubernetes.io/service-name: hook}}}}, ports: [{{port: 9443}}],
  endpoints: [{{addresses: [10.224.80.7]}}]}}
---
{{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {{name: v1.m}}, spec: {{service: {{namespace: hooks, name: hook}}}}}}"
    )
}

#[test]
fn a_webhooks_port_is_asked_for_where_the_annotation_counts() {
    let with = |flags, of_pod, of_namespace| said(flags, &[&webhook(of_pod, of_namespace)], FAR);
    let strict = " --mtls strict";
    ends("or their namespace", with(strict, None, None), with(strict, Some("9090"), Some("9443")))
        .has("add 9443 to the annotation rhumb.dev/plaintext-ports of those pods;");
    for after in [with("", Some("9443"), None), with(strict, None, Some("9443"))] {
        ends("strict mode needs", with("", None, None), after).has("ok the API server can call");
    }
}

#[test]
fn only_a_source_that_is_known_to_be_refused_is_asked_for() {
    let tunnels = "{kind: Pod, metadata: {name: konnectivity-agent-1, namespace: kube-system}, status: {podIP: 10.224.80.9}}\n---
{kind: Pod, metadata: {name: konnectivity-agent-2, namespace: kube-system}, status: {podIP: 10.224.81.9}}";
    let with = |sources, cidrs| {
        let allowed = format!(
            "{{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {{name: p, namespace: hooks}}, spec: {{allow: {{cidrs: [{cidrs}]}}}}}}"
        );
        said("", &[&webhook(None, None), sources, &allowed], FAR)
    };
    ends("add to allow.cidrs", with("", ""), with("", "172.16.0.0/24"))
        .has("warn the API server's address is not known");
    ends("such as 10.224.80.9", with(tunnels, ""), with(tunnels, "10.224.80.0/24"))
        .has("such as 10.224.81.9");
}

#[test]
fn a_rule_by_name_needs_an_alias_only_for_a_name_that_gets_one() {
    let rule = |target: &str, ports: &str| format!("{{{target}, toPorts: [{{{ports}}}]}}");
    let name = |item: &str, ports| rule(&format!("toFQDNs: [{{{item}}}]"), ports);
    let alias = |ports| rule("toCIDR: [241.0.121.215/32]", ports);
    let with = |flags, rules: &[&str], hosts| {
        said(flags, &[&cilium(false), &by_domain(), &cilium_policy("p", &rules.join(","))], hosts)
    };
    let (bar, advice) = ("matchName: bar.onprem", "in the same policy and on the same ports");
    let (https, ssh) = ("ports: [{port: '443', protocol: TCP}]", "ports: [{port: '22'}]");
    let public = name("matchName: git.example", ssh);
    for (by_name, beside) in [
        (format!("{}, {public}", name(bar, https)), alias(https)),
        (name("matchPattern: '*.onprem'", https), alias("ports: [{port: '443'}]")),
        (
            name("matchPattern: '*'", https),
            format!("{}, {}", alias(https), name("matchPattern: '*.example'", ssh)),
        ),
        (
            name(bar, "ports: [{port: '443'}, {port: '80'}]"),
            alias("ports: [{port: '80'}, {port: '443'}]"),
        ),
        (name(bar, &format!("{https}, rules: {{http: [{{method: GET}}]}}")), alias(https)),
    ] {
        let on_udp = alias("ports: [{port: '443', protocol: UDP}]");
        ends(advice, with("", &[&by_name, &on_udp], HOSTS), with("", &[&by_name, &beside], HOSTS));
    }
    // Any name may lead into an exclusion, until its address is listed.
    let excluded = " --exclude-cidr 10.0.9.0/24";
    ends(
        advice,
        with(excluded, &[&public], FAR),
        with(excluded, &[&public], "10.1.0.2 git.example"),
    );
}

#[test]
fn cidr_groups_are_asked_for_only_if_none_were_read() {
    let user = cilium_policy("p", "{toCIDRSet: [{cidrGroupSelector: {matchLabels: {a: b}}}]}");
    let group = "{apiVersion: cilium.io/v2, kind: CiliumCIDRGroup, metadata: {name: g}, spec: {externalCIDRs: [10.5.0.0/24]}}";
    let with = |groups| said("", &[&cilium(false), &user, groups], FAR);
    ends("or add them to the dump", with(""), with(group)).has("matches nothing");
}

#[test]
fn a_converted_resource_is_not_to_be_converted_again() {
    let resource = |kind, name, spec| {
        format!(
            "{{apiVersion: policy.linkerd.io/v1beta3, kind: {kind}, metadata: {{name: {name}, namespace: shop}}, spec: {spec}}}"
        )
    };
    let server = |name| resource("Server", name, "{podSelector: {}, port: 443}");
    let callers = resource(
        "ServerAuthorization",
        "c",
        "{server: {name: a}, client: {unauthenticated: true}}",
    );
    let converted = "{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, spec: {},
        metadata: {name: a, namespace: shop, annotations: {rhumb.dev/converted-from: Server/a}}}";
    let with = |more: &[&str]| said("", &[&[&*server("a")], more].concat(), FAR);
    ends("rhumb convert", with(&[]), with(&[converted])).lacks("Linkerd resources");
    ends("rhumb convert", with(&[&callers]), with(&[&callers, converted]))
        .has("nothing is left to convert");
    with(&[converted, &server("b")]).has("[Server.policy.linkerd.io: shop/b] `rhumb convert`");
}

#[test]
fn what_is_too_wide_is_to_be_replaced() {
    let (halves, upper) = ("10.0.0.0/17\n10.0.128.0/17", "10.0.128.0/17");
    let lower = |more| policy(&format!("{{exclude: [{{cidr: 10.0.0.0/17}}], {more}}}"));
    said("", &[&by_domain()], "10.0.0.0/8").lacks("use externalDomains");
    ends("replace these entries", said("", &[], "10.0.0.0/8"), said("", &[], HOSTS));
    ends("replace the widest", said("", &[&by_domain()], halves), said("", &[], upper));
    ends("will be refused", said("", &[], halves), said(" --shadow-all-services", &[], halves))
        .has("shadow 2 Services");
    ends(
        "will be refused",
        said("", &[&lower("")], upper),
        said("", &[&lower("shadowAllServices: true")], upper),
    );
}

#[test]
fn a_name_for_an_address_answers_the_call_for_one() {
    let both =
        policy("{externalDomains: [onprem], exclude: [{cidr: 10.0.0.0/24}, {cidr: 10.0.121.215}]}");
    for (cluster, bare, address, advice) in [
        ("", "10.0.0.0/24", "10.0.0.10", "list that name with its address"),
        (&*cilium(true), "10.0.121.215", "10.0.121.215", "list that name with its address"),
        (SIDECAR, "10.0.121.215", "10.0.121.215", "must call these by name"),
    ] {
        let with = |hosts: &str| said(" --cloak", &[cluster, &both], hosts);
        ends(advice, with(bare), with(&format!("{bare}\n{address} a.onprem"))).lacks("fail");
    }
    // The exclusion fixes this name's port, and does nothing for the DNS port.
    said("", &[&both], "10.0.0.0/24\n10.0.0.10:22 a.corp").has("fail 10.0.0.10:53");
}

#[test]
fn a_rule_for_some_pods_is_asked_for_again_for_all() {
    let advice = "in a policy with no selector";
    for hosts in [HOSTS, "10.0.9.9 a.onprem"] {
        let with = |selector| {
            let rule = policy(&format!(
                "{{externalDomains: [onprem], cloak: true, podSelector: {selector}}}"
            ));
            said(NFTABLES, &[RANGE, &rule], hosts)
        };
        ends(advice, with("{matchLabels: {a: b}}"), with("{}"));
    }
}

#[test]
fn a_short_name_gets_its_address_from_a_hosts_file() {
    let with = |line| said("", &[], &format!("bar\n{line}"));
    for line in ["10.1.0.2 bar.onprem bar", "10.1.0.2 db BAR", "10.1.0.2 bar.onprem b bar"] {
        ends("no address is known", with("10.1.0.2 db.onprem replaces bar"), with(line));
    }
    with("10.0.121.215 db.onprem bar").has("fail bar:443 reaches");
}
