//! What `check` says of Cilium, of policy engines at tc, of webhooks and of each cloud.

use std::{net::IpAddr, process::Command};

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{HOSTS, RANGE, config_map, daemon_set, run};

fn cilium(more: Value) -> String {
    let mut data = json!({"kube-proxy-replacement": "true", "enable-host-legacy-routing": "true", "bpf-lb-sock-hostns-only": "true"});
    data.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config_map("cilium-config", data)
}

fn findings(line: &str, objects: &[&str], check: &str) -> Vec<Value> {
    let report = run(&format!("{line} -o json"), objects, "10.1.0.2").json();
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|found| found["check"] == check)
        .cloned()
        .collect()
}

/// The words that a shell makes of the command that is printed after `start`.
fn pasted(out: &str, start: &str) -> Vec<String> {
    let mut lines = out.lines().skip_while(|line| !line.trim_start().starts_with(start));
    let first = lines.next().unwrap_or_else(|| panic!("{out}"));
    let rest: Vec<_> = lines.take_while(|line| line.starts_with("          ")).collect();
    let script = format!("printf '%s\\0' {first}\n{}", rest.join("\n"));
    let output = Command::new("sh").args(["-ec", &script]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().split_terminator('\0').map(String::from).collect()
}

#[test]
fn each_of_ciliums_settings_that_matters_is_named() {
    let legacy_off = |more: Value| {
        let mut all = json!({"enable-host-legacy-routing": "false"});
        all.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        all
    };
    for (settings, wanted) in [
        (json!({}), None),
        (legacy_off(json!({})), Some(("fail", "bpf.hostLegacyRouting=true"))),
        (legacy_off(json!({"enable-ipv4-masquerade": "true"})), None),
        (
            legacy_off(json!({"enable-ipv4-masquerade": "true", "enable-bpf-masquerade": "true"})),
            Some(("fail", "hostLegacyRouting")),
        ),
        (legacy_off(json!({"kube-proxy-replacement": "false"})), None),
        (json!({"cni-exclusive": "true"}), Some(("fail", "cni.exclusive=false"))),
        (
            json!({"install-no-conntrack-iptables-rules": "true"}),
            Some(("fail", "installNoConntrack")),
        ),
        (
            json!({"bpf-lb-sock-hostns-only": "false", "bpf-lb-sock": "false"}),
            Some(("warn", "socketLB.hostNamespaceOnly")),
        ),
    ] {
        let found = findings("check", &[&cilium(settings.clone())], "cilium");
        assert_eq!(found.len(), usize::from(wanted.is_some()), "{settings}: {found:?}");
        for (found, (level, fix)) in found.iter().zip(wanted) {
            assert!(
                found["level"] == level && found["fix"].as_str().unwrap().contains(fix),
                "{found}"
            );
        }
    }
    run("check", &[&daemon_set("cilium", "{}")], "10.1.0.2")
        .says(0, &["its settings could not be read"]);
}

#[test]
fn under_a_socket_balancer_only_a_name_fixes_a_collision_and_neither_it_nor_ipvs_needs_the_cloak() {
    let covers_pods = cilium(json!({"bpf-lb-sock-hostns-only": "false"}));
    let line = "check --exclude-cidr 10.0.121.0/24";
    run(line, &[&covers_pods], HOSTS).says(0, &["enrolled pods reach 1 host"]).omits(&["shadow"]);
    run(line, &[&covers_pods], "10.0.121.215:22").says(0, &["enrolled pods reach 1 host"]);
    run(line, &[&covers_pods], "10.0.121.215:443")
        .says(1, &["call the host by a name"])
        .omits(&["OutboundPolicy"]);
    run(line, &[&cilium(json!({}))], "10.0.121.215:443\n10.0.121.217:80")
        .says(0, &["reach 2 hosts", "shadow"])
        .omits(&["cloak"]);
    run("check --kube-proxy-mode ipvs", &[], "10.0.121.217:22")
        .says(1, &["exclude:"])
        .omits(&["cloak"]);
}

/// Applies a JSON patch that only adds.
fn amend(policy: &mut Value, patch: &str) {
    for step in serde_json::from_str::<Vec<Value>>(patch).unwrap() {
        let (parent, last) = step["path"].as_str().unwrap().rsplit_once('/').unwrap();
        match (policy.pointer_mut(parent).unwrap(), last) {
            (Value::Array(list), "-") => list.push(step["value"].clone()),
            (object, key) => object[key] = step["value"].clone(),
        }
    }
}

fn allows(rule: &Value, address: [u8; 4]) -> bool {
    let has = |cidr: &Value| {
        cidr.as_str().unwrap().parse::<IpNet>().unwrap().contains(&IpAddr::from(address))
    };
    let blocks = rule["to"].as_array().unwrap().iter().map(|peer| &peer["ipBlock"]);
    blocks.filter(|block| block.is_object()).any(|block| {
        has(&block["cidr"]) && !block["except"].as_array().into_iter().flatten().any(has)
    })
}

#[test]
fn an_amended_network_policy_matches_each_alias_as_it_does_the_host() {
    let (mut random, engine) = (fastrand::Rng::with_seed(15), cilium(json!({})));
    let wide = [
        "0.0.0.0/0",
        "10.0.0.0/8",
        "10.0.0.0/16",
        "10.0.120.0/23",
        "128.0.0.0/1",
        "192.168.0.0/16",
    ];
    let narrow = ["10.0.0.0/9", "10.0.121.0/24", "10.0.121.215/32", "10.0.5.0/24"];
    let mut amended = 0;
    for _ in 0..25 {
        let mut peer = || {
            let cidr: IpNet = random.choice(wide).unwrap().parse().unwrap();
            let except: Vec<_> = narrow
                .iter()
                .filter(|inner| cidr.contains(&inner.parse::<IpNet>().unwrap()) && random.bool())
                .collect();
            let block = if except.is_empty() {
                json!({"cidr": cidr.to_string()})
            } else {
                json!({"cidr": cidr.to_string(), "except": except})
            };
            json!({"ipBlock": block})
        };
        let egress = json!([{"to": [{"podSelector": {}}, peer(), peer()]}, {"to": [peer()]}]);
        let mut policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"namespace": "shop", "name": "out"}, "spec": {"egress": egress}});
        let check = |policy: &Value| {
            run("check --external-domain onprem", &[&engine, &policy.to_string()], HOSTS).out
        };
        let out = check(&policy);
        if out.contains("kubectl patch") {
            let words = pasted(&out, "kubectl patch");
            assert_eq!(
                words[..9].join(" "),
                "kubectl patch networkpolicy out -n shop --type json -p"
            );
            amend(&mut policy, &words[9]);
            amended += 1;
        }
        for (before, after) in
            egress.as_array().unwrap().iter().zip(policy["spec"]["egress"].as_array().unwrap())
        {
            for [c, d] in [[121, 215], [121, 216], [120, 1], [5, 5], [200, 0]] {
                let wanted = allows(before, [10, 0, c, d]);
                assert_eq!(
                    [10, 241].map(|a| allows(after, [a, 0, c, d])),
                    [wanted; 2],
                    "{before} became {after}"
                );
            }
        }
        assert!(!check(&policy).contains("kubectl patch"), "{policy}");
    }
    assert!(amended > 15);
}

#[test]
fn policies_are_listed_only_where_an_engine_at_tc_enforces_them() {
    let policy = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: shop, name: out},
        spec: {egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}]}]}}";
    let eks = |is_on| {
        daemon_set(
            "aws-node",
            &format!(
                "{{containers: [{{name: aws-eks-nodeagent, args: [--enable-network-policy={is_on}]}}]}}"
            ),
        )
    };
    for (engine, count) in [
        (eks(true), 1),
        (eks(false), 0),
        (cilium(json!({})), 1),
        (cilium(json!({"enable-policy": "never"})), 0),
    ] {
        assert_eq!(
            findings("check", &[&engine, policy], "network-policy-alias").len(),
            count,
            "{engine}"
        );
    }
    let ingress_only = policy.replace("spec: {", "spec: {policyTypes: [Ingress], ");
    assert_eq!(findings("check", &[&eks(true), &ingress_only], "network-policy-alias").len(), 0);

    let own = "{apiVersion: cilium.io/v2, kind: CiliumClusterwideNetworkPolicy, metadata: {name: \"it's; odd\"},
        specs: [{egress: [{toFQDNs: [{matchName: bar.onprem}]}]}]}
---
{apiVersion: cilium.io/v2, kind: CiliumNetworkPolicy, metadata: {namespace: shop, name: \"it's\"}, spec: {egressDeny: [{toCIDR: [10.0.121.215/32]}]}}";
    let ran = run("check --external-domain onprem", &[&cilium(json!({})), own], HOSTS);
    ran.says(
        0,
        &["toFQDNs allows a host's real address", "CiliumClusterwideNetworkPolicy it's; odd"],
    );
    let words = pasted(&ran.out, "kubectl patch");
    assert_eq!(words[2..4], ["ciliumnetworkpolicy", "it's"]);
    let step =
        json!([{"op": "add", "path": "/spec/egressDeny/0/toCIDR/-", "value": "241.0.121.215/32"}]);
    assert_eq!(serde_json::from_str::<Value>(&words[9]).unwrap(), step);
}

#[test]
fn ciliums_denials_cover_every_alias_of_what_they_deny_and_no_other() {
    let denial = |cidr| {
        format!(
            "{{apiVersion: cilium.io/v2, kind: CiliumClusterwideNetworkPolicy, metadata: {{name: no}}, spec: {{egressDeny: [{{toCIDR: [{cidr}]}}]}}}}"
        )
    };
    let enrolled = "{kind: Pod, metadata: {name: p, labels: {rhumb.dev/mesh: enabled}}}";
    let patch = |cidr| {
        let ran = run("check", &[&cilium(json!({})), &denial(cidr), enrolled], "10.1.0.2");
        serde_json::from_str::<Value>(
            pasted(&ran.says(1, &[]).out, "kubectl patch").last().unwrap(),
        )
        .unwrap()
    };
    assert_eq!(
        patch("10.0.0.0/8"),
        json!([{"op": "add", "path": "/spec/egressDeny/0/toCIDR/-", "value": "241.0.0.0/16"}])
    );
    let converted = json!([
        {"op": "remove", "path": "/spec/egressDeny/0/toCIDR"},
        {"op": "add", "path": "/spec/egressDeny/0/toCIDRSet", "value": [{"cidr": "240.0.0.0/4"}]},
        {"op": "add", "path": "/spec/egressDeny/0/toCIDRSet/0/except", "value": ["241.0.0.0/16"]},
    ]);
    assert_eq!(patch("240.0.0.0/4"), converted);
}

#[test]
fn a_cidr_group_that_an_egress_rule_names_or_selects_is_amended() {
    let objects = |cidrs: &str, list: &str, item: &str| {
        format!(
            "{{apiVersion: cilium.io/v2alpha1, kind: CiliumCIDRGroup, metadata: {{name: corp, labels: {{site: hq}}}}, spec: {{externalCIDRs: [{cidrs}]}}}}
---
{{apiVersion: cilium.io/v2, kind: CiliumNetworkPolicy, metadata: {{namespace: shop, name: out}}, spec: {{{list}: [{{toCIDRSet: [{item}]}}]}}}}"
        )
    };
    let check = |line, objects: String| run(line, &[&cilium(json!({})), &objects], "10.1.0.2");
    let (by_name, by_label) =
        ("{cidrGroupRef: corp}", "{cidrGroupSelector: {matchLabels: {site: hq}}}");
    let widened =
        json!([{"op": "add", "path": "/spec/externalCIDRs/-", "value": "241.0.121.0/24"}]);
    let narrowed = json!([{"op": "replace", "path": "/spec/externalCIDRs", "value": ["10.0.0.0/17", "241.0.0.0/17", "241.1.0.0/16"]}]);
    let both = json!([
        {"op": "replace", "path": "/spec/externalCIDRs", "value": ["241.1.0.0/16", "fd00:96::/112"]},
        {"op": "add", "path": "/spec/externalCIDRs/-", "value": "fd72:6875:6d62:241::/112"},
    ]);
    let dual_stack = "check --service-cidr 10.0.0.0/16,fd00:96::/112";
    for (line, cidrs, list, item, patch) in [
        ("check", "10.0.121.0/24", "egressDeny", by_name, &widened),
        ("check", "10.0.121.0/24", "egressDeny", by_label, &widened),
        ("check --external-domain onprem", "10.0.121.0/24", "egress", by_name, &widened),
        ("check", "10.0.0.0/17, 241.0.0.0/15", "egress", by_name, &narrowed),
        (dual_stack, "241.0.0.0/15, 'fd00:96::/112'", "egressDeny", by_name, &both),
    ] {
        let words = pasted(&check(line, objects(cidrs, list, item)).out, "kubectl patch");
        assert_eq!(words[2..7].join(" "), "ciliumcidrgroup corp --type json -p");
        assert_eq!(&serde_json::from_str::<Value>(&words[7]).unwrap(), patch);
    }
    for (cidrs, list) in [
        ("10.0.121.0/24, 241.0.121.0/24", "egressDeny"),
        ("10.0.0.0/17, 241.0.0.0/17, 241.1.0.0/16", "egressDeny"),
        ("10.0.121.0/24", "egress"),
    ] {
        check("check", objects(cidrs, list, by_name)).omits(&["kubectl patch", "CiliumCIDRGroup"]);
    }
    for item in ["{cidrGroupRef: other}", "{cidrGroupSelector: {matchLabels: {site: other}}}"] {
        check("check", objects("10.0.121.0/24", "egressDeny", item))
            .says(0, &["CiliumCIDRGroup that was not found", "CiliumNetworkPolicy shop/out"])
            .omits(&["kubectl patch"]);
    }
}

#[test]
fn a_rule_by_name_is_listed_until_another_allows_aliases_on_its_ports() {
    let rule = |target: &str, port: u16| {
        format!("{{{target}, toPorts: [{{ports: [{{port: '{port}'}}]}}]}}")
    };
    let by_name = rule("toFQDNs: [{matchName: db.onprem}]", 5432);
    for (rest, is_listed) in [
        (format!(", {}]", rule("toCIDR: [0.0.0.0/0]", 443)), true),
        (format!(", {}]", rule("toCIDR: [241.0.121.215/32]", 443)), true),
        (", {toCIDRSet: [{cidr: 0.0.0.0/0, except: [10.0.0.0/8]}]}]".into(), true),
        ("], egressDeny: [{toCIDR: [241.0.5.5/32]}]".into(), true),
        (format!(", {}]", rule("toCIDR: [241.0.121.215/32]", 5432)), false),
        (", {toCIDR: [0.0.0.0/0]}]".into(), false),
    ] {
        let policy = format!(
            "{{apiVersion: cilium.io/v2, kind: CiliumNetworkPolicy, metadata: {{namespace: shop, name: out}}, spec: {{egress: [{by_name}{rest}}}}}"
        );
        let out = run("check --external-domain onprem", &[&cilium(json!({})), &policy], HOSTS).out;
        assert_eq!(out.contains("toFQDNs"), is_listed, "{policy}\n{out}");
    }
}

#[test]
fn a_webhook_is_judged_by_the_address_that_konnectivity_calls_from() {
    let objects = |mesh: &str, cidr: &str| {
        format!(
            "{{kind: Pod, metadata: {{name: hook, namespace: hooks, labels: {{rhumb.dev/mesh: {mesh}}}}}, status: {{podIP: 10.224.80.7}}}}
---
{{kind: Pod, metadata: {{name: konnectivity-agent-1, namespace: kube-system}}, status: {{podIP: 10.224.80.9}}}}
---
{{kind: Service, metadata: {{name: hook, namespace: hooks}}, spec: {{clusterIP: 10.0.3.3, ports: [{{port: 443}}]}}}}
---
{{kind: EndpointSlice, metadata: {{name: hook, namespace: hooks, labels: {{kubernetes.io/service-name: hook}}}}, ports: [{{port: 9443}}],
  endpoints: [{{addresses: [10.224.80.7]}}]}}
---
{{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {{name: v1.metrics}}, spec: {{service: {{namespace: hooks, name: hook}}}}}}
---
{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: things}},
  spec: {{conversion: {{strategy: Webhook, webhook: {{clientConfig: {{service: {{namespace: hooks, name: hook}}}}}}}}}}}}
---
{{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {{name: p, namespace: hooks}}, spec: {{allow: {{cidrs: [{cidr}]}}}}}}"
        )
    };
    for (line, mesh, cidr, level, words) in [
        ("check", "enabled", "10.224.80.0/24", "ok", "port 9443"),
        ("check", "enabled", "10.1.0.0/24", "fail", "such as 10.224.80.9"),
        ("check --mtls strict", "enabled", "10.224.80.0/24", "fail", "add 9443"),
        (
            "check --mtls strict",
            "enabled",
            "10.224.80.0/24",
            "fail",
            "CustomResourceDefinition things",
        ),
        ("check --mtls strict", "observe", "10.224.80.0/24", "warn", "would refuse"),
    ] {
        let found = json!(findings(line, &[&objects(mesh, cidr)], "webhook"));
        assert!(found[0]["level"] == level && found.to_string().contains(words), "{found}");
    }
    assert_eq!(
        findings("check --mtls strict", &[&objects("disabled", "10.1.0.0/24")], "webhook").len(),
        0
    );
}

#[test]
fn aks_own_ip_masq_agent_is_not_to_be_turned_off_and_can_undo_keep_pod_address() {
    let agent = daemon_set("azure-ip-masq-agent", "{}");
    let reconciled = config_map(
        "azure-ip-masq-agent-config-reconciled",
        json!({"ip-masq-agent-reconciled": "nonMasqueradeCIDRs: [10.224.0.0/16]"}),
    );
    let own = |cidr| {
        config_map(
            "azure-ip-masq-agent-config",
            json!({"ip-masq-agent": format!("nonMasqueradeCIDRs: [{cidr}]")}),
        )
    };
    let line = "check --exclude-cidr 10.0.121.0/24 --keep-pod-address";
    run(line, &[&agent, &reconciled, &own("10.0.121.0/25")], HOSTS).says(
        0,
        &[
            "despite keepPodAddress",
            "10.0.121.128/25",
            "in the ConfigMap kube-system/azure-ip-masq-agent-config",
        ],
    );
    run(line, &[&agent, &reconciled, &own("10.0.121.0/24")], HOSTS)
        .omits(&["despite keepPodAddress"]);
    run("check --masquerade-config dump", &[&agent, &reconciled], "10.1.0.2")
        .says(0, &["AKS puts its own back"]);
}

/// What k3s's own CNI leaves on a Node.
const FLANNEL: &str = "annotations: {flannel.alpha.coreos.com/backend-type: vxlan}";

#[test]
fn k3s_folders_are_given_only_with_its_own_cni_and_a_release_that_lacks_them_is_named() {
    for (version, metadata, has_folders, is_old) in [
        ("v1.29.4", "", false, false),
        ("v1.29.4", FLANNEL, true, true),
        ("v1.29.10", FLANNEL, true, false),
        ("v1.31.1", FLANNEL, true, true),
        ("v1.32.0", FLANNEL, true, false),
    ] {
        let node = format!(
            "{{kind: Node, metadata: {{name: n2, {metadata}}}, status: {{nodeInfo: {{kubeletVersion: {version}+k3s1}}}}}}"
        );
        let out = run("check", &[&node], "10.1.0.2").out;
        let seen = ["platform=k3s", "upgrade k3s"].map(|phrase| out.contains(phrase));
        assert_eq!(seen, [has_folders, is_old], "{out}");
    }
}

#[test]
fn the_install_line_has_a_place_for_the_masquerades_config_map() {
    let map = config_map("ip-masq-agent", json!({"config": "nonMasqueradeCIDRs: [10.224.0.0/16]"}));
    let out = run("check --masquerade-config dump", &[&map], "10.1.0.2").out;
    assert!(
        pasted(&out, "helm install").contains(&"masquerade.configMaps={NAMESPACE/NAME}".into())
    );
}

#[test]
fn the_install_line_names_the_platform_and_carries_the_flags() {
    for (platform, metadata, rest) in [
        ("aks", "labels: {kubernetes.azure.com/cluster: c}", ""),
        ("eks", "", "status: {nodeInfo: {kubeletVersion: v1.30.4-eks-a737599}}"),
        ("gke", "", "status: {nodeInfo: {kubeletVersion: v1.30.5-gke.1014001}}"),
        ("k3s", FLANNEL, "status: {nodeInfo: {kubeletVersion: v1.31.2+k3s1}}"),
        ("kind", "", "spec: {providerID: 'kind://docker/kind/n2'}"),
    ] {
        let node = format!("{{kind: Node, metadata: {{name: n2, {metadata}}}, {rest}}}");
        let out =
            run("check --external-domain onprem,corp.example --cloak", &[&node, RANGE], HOSTS).out;
        let wanted = format!(
            "helm install rhumb deploy/helm/rhumb -n rhumb-system --create-namespace --wait --set platform={platform} \
             --set externalDomains={{onprem,corp.example}} --set cloak=true --set image.repository=registry.example.com/rhumb \
             --set image.tag={}",
            env!("CARGO_PKG_VERSION")
        );
        assert_eq!(pasted(&out, "helm install").join(" "), wanted);
    }
}
