//! Mistakes that would otherwise look healthy.

use std::time::{Duration, Instant};

use rhumb_sandbox::{Answer, CELLS, EXCLUDED, KubeProxy, Transport::Tcp, scaled_timeout};

use crate::{
    authorization::policy,
    mesh::{Layout, Mesh},
    operator::Operator,
    pki::Pair,
    support::{APP, enrol, eventually, overlap, rhumb, run},
};

/// What `check` says of a cluster's manifests, with each run of white space as one space.
fn check(cluster: &rhumb_sandbox::Cluster, args: &[&str]) -> String {
    let mut command = rhumb();
    command
        .args(["check", "--service-cidr=10.0.0.0/16", "--manifests"])
        .arg(cluster.manifests())
        .args(args);
    let printed = cluster.node.output(&mut command).unwrap().stdout;
    Vec::from_iter(String::from_utf8(printed).unwrap().split_whitespace()).join(" ")
}

fn namespace(fields: &str) -> String {
    format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: bank, {fields}}}}}")
}

#[test]
fn check_and_status_name_each_mistake_with_its_likely_meaning_until_it_is_put_right() {
    let pair = Pair::new();
    let agent = pair.enrol(&["--mtls=permissive"]);
    let operator = Operator(&pair.cluster, &agent);
    let service = format!(
        "{{apiVersion: v1, kind: Service, metadata: {{name: web}}, spec: {{clusterIP: 10.0.9.9, ports: [{{port: 80}}]}}}}\n---
{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {{name: web, labels: {{kubernetes.io/service-name: web}}}},
          ports: [{{port: 7000}}], endpoints: [{{addresses: [{}]}}]}}\n---\n",
        pair.app.addresses[0]
    );
    for (yaml, said) in [
        (
            namespace("labels: {rhumb.dev/mesh: enable}"),
            "rhumb.dev/mesh=enable is ignored; did you mean enabled?",
        ),
        (namespace("labels: {rhumb.io/mesh: enabled}"), "did you mean the label rhumb.dev/mesh?"),
        (
            namespace("annotations: {rhumb.dev/mesh: enabled}"),
            "the annotation rhumb.dev/mesh is ignored; did you mean the label",
        ),
        (
            namespace("labels: {rhumb.dev/mesh: enabled, rhumb.dev/mtls: permisive}"),
            "did you mean permissive?",
        ),
        (
            namespace("labels: {rhumb.dev/mtls: strict}"),
            "namespace bank: its mTLS mode is strict, but none of its pods is enrolled",
        ),
        (policy("allow: {serviceAccounts: [shop/defualt]}"), "did you mean shop/default?"),
        (
            policy("podSelector: {matchLabels: {app: ap}}, allow: {}"),
            "it selects no pod; did you mean app=app?",
        ),
        (
            service + &policy("ports: [80], allow: {}"),
            "80 is the port of Service default/web, and a policy takes the pods' own; did you mean 7000?",
        ),
    ] {
        for (yaml, is_wrong) in [(yaml.as_str(), true), ("# Nothing", false)] {
            pair.write(&agent, yaml);
            for text in [operator.words(&["status"]), check(&pair.cluster, &[])] {
                assert_eq!(text.contains(said), is_wrong, "{said}: {text}");
            }
        }
    }
}

#[test]
fn explain_and_the_log_name_the_same_policies_for_a_server_on_another_node() {
    let mesh = Mesh::start(Layout::TwoNodes);
    let one = |name: &str| {
        policy("podSelector: {matchLabels: {app: app}}, allow: {namespaces: [default]}")
            .replace("name: p", &format!("name: {name}"))
    };
    mesh.cluster.write_manifest("policies.yaml", &[one("a"), one("b")].join("\n---\n")).unwrap();
    let reason = "none of the AuthorizationPolicies default/a, default/b allows the caller";
    let operator = Operator(&mesh.cluster, &mesh.agents[0]);
    eventually("explain says so", || {
        operator.words(&["explain", "10.0.2.2:7000", "--from=shop/test"]).contains(reason)
    });
    eventually("the log says so", || {
        run(&mesh.client, "sh", &["-c", "curl -sm1 10.0.2.2:7000 || :"]);
        mesh.agents[1].log().contains(&format!("on port {}: {reason}", APP.1))
    });
}

#[test]
fn status_says_when_no_destination_replica_answers_and_exits_1() {
    let mut mesh = Mesh::start(Layout::Plaintext);
    let status = |mesh: &Mesh| Operator(&mesh.cluster, &mesh.agents[0]).ask(&["status"]);
    assert_eq!(status(&mesh).0, 0);
    mesh.destination = None;
    let since = Instant::now();
    while status(&mesh).0 == 0 && since.elapsed() < scaled_timeout(Duration::from_secs(40)) {
        std::thread::sleep(Duration::from_secs(1));
    }
    let (code, text) = status(&mesh);
    assert!(code == 1 && text.contains("STALE") && text.contains("no replica"), "{text}");
    mesh.start_destination(rhumb(), &[]);
    eventually("it recovers", || status(&mesh).0 == 0);
}

#[test]
fn observe_mode_check_and_explain_say_that_a_host_will_see_the_nodes_address() {
    for flags in
        [&["--exclude-cidr", EXCLUDED][..], &["--exclude-cidr", EXCLUDED, "--keep-pod-address"]]
    {
        let (network, warns) = (overlap(KubeProxy::Iptables), flags.len() == 2);
        let label = |value: &str| {
            let yaml = format!(
                "{{kind: Namespace, metadata: {{name: shop, labels: {{rhumb.dev/mesh: {value}}}}}}}"
            );
            network.cluster.write_manifest("shop.yaml", &yaml).unwrap();
        };
        label("observe");
        let agent = enrol(&network, flags);
        let (operator, host) = (Operator(&network.cluster, &agent), (CELLS[0].address, 80));
        network.client.ask(Tcp, host);
        eventually("it is observed", || operator.words(&["status"]).contains("10.0.121.215"));
        assert_eq!(operator.words(&["status"]).contains("keepPodAddress"), warns);
        assert_eq!(
            check(&network.cluster, &[&["10.0.121.215:80"], &flags[2..]].concat())
                .contains("add keepPodAddress"),
            warns
        );

        label("enabled");
        eventually(
            "it is enrolled",
            || matches!(network.client.ask(Tcp, host), Answer::From(name, _) if name == "on-prem"),
        );
        assert_eq!(
            operator
                .words(&["explain", "10.0.121.215:80", "--from=shop/test"])
                .contains("keepPodAddress"),
            warns
        );
        // It is so.
        let source = if warns { &network.cluster.node } else { &network.client }.addresses[0];
        assert_eq!(network.client.ask(Tcp, host), Answer::From("on-prem".into(), source));
    }
}
