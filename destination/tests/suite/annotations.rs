//! Labels and annotations, from manifests to their effect.

use rhumb_destination::*;

use crate::{load, service::relayed};

/// Pod `shop/test`, and Service `db/db` on 80 and 5432, whose pod listens on 8080 and 15432.
fn cluster([shop, test, namespace, service, pod]: [&str; 5]) -> Snapshot {
    let text = format!(
        "{{kind: Namespace, metadata: {{name: shop, {shop}}}}}
---
{{kind: Pod, metadata: {{namespace: shop, name: test, {test}}}, spec: {{nodeName: here}}}}
---
{{kind: Namespace, metadata: {{name: db, {namespace}}}}}
---
{{kind: Service, metadata: {{namespace: db, name: db, {service}}},
  spec: {{clusterIP: 10.0.0.5, ports: [{{name: http, port: 80}}, {{name: sql, port: 5432}}]}}}}
---
{{kind: EndpointSlice, metadata: {{namespace: db, name: db, labels: {{kubernetes.io/service-name: db}}}},
  ports: [{{name: http, port: 8080}}, {{name: sql, port: 15432}}], endpoints: [{{addresses: [10.1.0.5]}}]}}
---
{{kind: Pod, metadata: {{namespace: db, name: db-0, {pod}}}, status: {{podIP: 10.1.0.5}},
  spec: {{nodeName: there, containers: [{{name: main, ports: [{{name: pg, containerPort: 15432}}]}}]}}}}"
    );
    relayed(&load(text).unwrap(), &Settings::default()).snapshot
}

fn explained(snapshot: &Snapshot, port: u16) -> Explanation {
    let config = Config::resolve(&Settings::default(), snapshot);
    let target = format!("10.0.0.5:{port}").parse().unwrap();
    explain(snapshot, &config, Some(&"shop/test".into()), target).unwrap()
}

#[test]
fn a_pods_label_outranks_its_namespaces_and_the_kill_switch_outranks_both() {
    let label = |value| format!("labels: {{rhumb.dev/mesh: '{value}'}}");
    let disabled = Settings { disabled: true, ..Settings::default() };
    for (namespace, pod, want) in [
        ("enabled", "", Membership::Enrolled),
        ("observe", "", Membership::Observe),
        ("enabled", "observe", Membership::Observe),
        ("observe", "enabled", Membership::Enrolled),
        ("observe", "disabled", Membership::Out),
        ("", "", Membership::Out),
    ] {
        let snapshot = cluster([&label(namespace), &label(pod), "", "", ""]);
        let test = snapshot.pod(&"shop/test".into()).unwrap();
        assert_eq!(snapshot.membership(&Settings::default(), test), want, "{namespace} {pod}");
        assert_eq!(snapshot.membership(&disabled, test), Membership::Out);
    }
    assert!(relayed(&cluster([""; 5]), &disabled).settings.disabled);
}

#[test]
fn skipped_ports_are_left_to_kube_proxy() {
    let linkerd = "annotations: {config.linkerd.io/skip-outbound-ports: '25, 5000-6000'}";
    for (namespace, pod, want) in [
        ("", "", ["balanced", "balanced"]),
        (linkerd, "", ["balanced", "kube-proxy"]),
        (linkerd, "annotations: {rhumb.dev/skip-outbound-ports: 80}", ["kube-proxy", "balanced"]),
        (linkerd, "annotations: {rhumb.dev/skip-outbound-ports: ''}", ["balanced", "balanced"]),
    ] {
        let snapshot = cluster([namespace, pod, "", "", ""]);
        let explanations = [80, 5432].map(|port| explained(&snapshot, port));
        assert_eq!(explanations.each_ref().map(|e| &e.path), want, "{namespace} {pod}");
        for e in explanations {
            assert_eq!(e.notes.concat().contains("skip-outbound-ports"), e.path == "kube-proxy");
        }
    }
}

#[test]
fn a_bad_annotation_is_named_and_the_rest_of_it_applies() {
    let pod = r#"annotations: {rhumb.dev/skip-outbound-ports: "80,\e[2J"}"#;
    let explanation = explained(&cluster(["", pod, "", "", ""]), 80);
    assert_eq!(explanation.path, "kube-proxy");
    assert!(explanation.notes[0].contains(r#""\u{1b}[2J" is not a port"#), "{explanation:?}");
}

#[test]
fn a_service_its_namespace_or_its_pod_can_declare_a_port_opaque() {
    use AppProtocol::*;
    let opaque = |ports| format!("annotations: {{config.linkerd.io/opaque-ports: '{ports}'}}");
    for (namespace, service, pod, want) in [
        ("", "", "", [Http, Unknown]),
        (&*opaque("80"), "", "", [Opaque, Unknown]),
        (&opaque("15432"), "", "", [Http, Opaque]),
        (&opaque("80"), &*opaque("sql"), "", [Http, Opaque]),
        ("", "", &*opaque("80,pg"), [Http, Opaque]),
    ] {
        let snapshot = cluster(["", "", namespace, service, pod]);
        let db = snapshot.service(&"db/db".into()).unwrap();
        let got = db.ports.iter().map(|port| {
            snapshot.app_protocol(db, port, &snapshot.backends(db, db.cluster_ips[0], port, None))
        });
        assert_eq!(got.collect::<Vec<_>>(), want, "{namespace} {service} {pod}");
    }
}

#[test]
fn a_service_or_its_namespace_can_keep_a_port_in_the_proxy() {
    let proxied = |ports| format!("annotations: {{rhumb.dev/proxied-ports: '{ports}'}}");
    for (namespace, service, want) in [
        ("", "", [false, false]),
        (&*proxied("1-65535"), "", [true, true]),
        (&proxied("80"), &*proxied("sql"), [false, true]),
        (&proxied("1-65535"), &proxied(""), [false, false]),
    ] {
        let snapshot = cluster(["", "", namespace, service, ""]);
        let says_so =
            |port| explained(&snapshot, port).notes.concat().contains("keeps it in the proxy");
        assert_eq!([80, 5432].map(says_so), want, "{namespace} {service}");
    }
    let snapshot = cluster(["", "", "", &proxied("5432,sequel"), ""]);
    let notes = explained(&snapshot, 5432).notes.concat();
    assert!(notes.contains("keeps it in the proxy") && notes.contains("sequel"), "{notes}");
}
