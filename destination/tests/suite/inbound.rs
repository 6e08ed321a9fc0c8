//! Modes and AuthorizationPolicies, from manifests to verdicts.

use std::sync::Arc;

use ipnet::IpNet;
use proptest::prelude::*;
use rhumb_destination::*;
use rhumb_policy::*;

use crate::{
    load,
    service::relayed,
    world::{self, NODE, address},
};

fn settings(mtls: MtlsMode) -> Settings {
    Settings {
        mtls,
        trust: Trust { roots: vec![vec![1].into()], issuer: 1 },
        ..Settings::default()
    }
}

/// Pod `db/db-0` on this node and behind a Service, and `shop/test`, which calls it.
fn cluster(namespace: &str, policies: &[&str]) -> String {
    let pod = |namespace, name, account, address| {
        format!(
            "---\n{{kind: Pod, metadata: {{namespace: {namespace}, name: {name}, labels: {{app: {account}, rhumb.dev/mesh: enabled}},
  annotations: {{rhumb.dev/identity: x}}}}, spec: {{nodeName: here, serviceAccountName: {account}}}, status: {{podIP: {address}}}}}\n"
        )
    };
    let policies = policies.iter().enumerate().map(|(i, spec)| {
        format!("---\n{{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {{namespace: db, name: p{i}}}, spec: {{{spec}}}}}\n")
    });
    format!(
        "{{kind: Namespace, metadata: {{name: db, {namespace}}}}}
{}---
{{kind: Node, metadata: {{name: here}}, status: {{addresses: [{{address: 10.2.0.1}}]}}}}
---
{{kind: Service, metadata: {{namespace: db, name: db}}, spec: {{clusterIP: 10.0.0.5, ports: [{{port: 80}}]}}}}
---
{{kind: EndpointSlice, metadata: {{namespace: db, name: db, labels: {{kubernetes.io/service-name: db}}}},
  ports: [{{port: 8080}}], endpoints: [{{addresses: [10.1.0.5]}}]}}
{}{}",
        policies.collect::<String>(),
        pod("db", "db-0", "db", "10.1.0.5"),
        pod("shop", "test", "web", "10.1.0.9"),
    )
}

/// As the agent has it, by way of the destination service.
fn inbound(text: &str, mode: MtlsMode) -> Inbound {
    let reader = relayed(&load(text).unwrap(), &settings(mode));
    reader.snapshot.inbound(&reader.settings, &"db/db-0".into(), NODE)
}

fn refused_by(policy: &str) -> Decision {
    Decision::Refused(DenyReason::Policy(policy.into()))
}

#[test]
fn policies_add_up_on_the_pods_and_ports_that_they_select() {
    let policies = [
        "ports: [80, 8000-8100], allow: {serviceAccounts: [shop/web, backup]}",
        "podSelector: {matchLabels: {app: db}}, ports: [80], allow: {namespaces: [ops], cidrs: [10.9.0.0/16]}",
        "podSelector: {matchLabels: {app: other}}",
        "ports: [80, 90], mode: audit, allow: {namespaces: ['*']}",
    ];
    let inbound = inbound(&cluster("", &policies), MtlsMode::Permissive);
    for (caller, source, port, want) in [
        ("shop/web", "10.1.0.9", 8100, Decision::Allowed),
        ("db/backup", "10.1.0.9", 80, Decision::Allowed),
        ("shop/backup", "10.1.0.9", 80, refused_by("db/p0")),
        ("ops/any", "10.1.0.9", 80, Decision::Allowed),
        ("ops/any", "10.1.0.9", 8000, refused_by("db/p0")),
        ("", "10.1.0.9", 80, refused_by("db/p0")),
        ("", "::ffff:10.9.0.1", 80, Decision::Allowed),
        ("", "10.2.0.1", 8000, Decision::Allowed),
        ("", "10.1.0.9", 8101, Decision::Allowed),
        ("", "10.1.0.9", 90, Decision::Audited("db/p3".into())),
        ("any/any", "10.1.0.9", 90, Decision::Allowed),
    ] {
        let got = inbound.authorize(caller.parse().ok().as_ref(), source.parse().unwrap(), port);
        assert_eq!(got, want, "{caller} {source} {port}");
    }
}

#[test]
fn strict_mode_refuses_plaintext_but_for_the_node_and_exempt_ports() {
    let namespace = "annotations: {rhumb.dev/plaintext-ports: '9090'}";
    let policy = "allow: {cidrs: [10.1.0.0/16]}";
    let inbound = inbound(&cluster(namespace, &[policy]), MtlsMode::Strict);
    let plaintext = |source: &str, port| inbound.authorize(None, source.parse().unwrap(), port);
    assert_eq!(plaintext("10.1.0.9", 80), Decision::Refused(DenyReason::Strict));
    assert_eq!(plaintext("10.2.0.1", 80), Decision::Allowed);
    assert_eq!(plaintext("10.1.0.9", 9090), Decision::Allowed);
    assert_eq!(plaintext("10.3.0.9", 9090), refused_by("db/p0"));
}

#[test]
fn a_namespace_overrides_the_mode_and_a_slip_never_weakens_it() {
    use MtlsMode::*;
    for (namespace, default, want) in [
        ("", Permissive, Permissive),
        ("labels: {rhumb.dev/mtls: off}", Strict, Off),
        ("annotations: {rhumb.dev/mtls: ' Strict'}", Off, Strict),
        ("labels: {rhumb.dev/mtls: strcit}", Permissive, Strict),
        (
            "labels: {rhumb.dev/mtls: off}, annotations: {rhumb.dev/mtls: permissive}",
            Off,
            Permissive,
        ),
    ] {
        let reader = relayed(&load(cluster(namespace, &[])).unwrap(), &settings(default));
        let (snapshot, settings) = (&reader.snapshot, &reader.settings);
        assert_eq!(snapshot.mtls_mode(settings, "db"), want, "{namespace}");
        let peers: Vec<_> = snapshot.mtls_peers(settings).map(|(_, id)| id.to_string()).collect();
        assert_eq!(peers.contains(&"db/db".into()), want != Off, "{namespace}");
        assert_eq!(snapshot.mtls_mode(&Settings::default(), "db"), Off, "with no roots");
    }
}

#[test]
fn a_bad_policy_is_named_with_its_line_and_another_meshs_is_passed_over() {
    let good = "apiVersion: rhumb.dev/v1alpha1\nkind: AuthorizationPolicy\nmetadata: {name: p}\nspec:
  ports:\n  - 80\n  - 90-99\n  mode: audit\n  allow:\n    serviceAccounts: [shop/web]\n    cidrs: [10.1.0.0/16]\n";
    assert_eq!(load(good).unwrap().authorizations_in("default").count(), 1);
    for (from, to, line, cause) in [
        ("90-99", "99-90", 7, "not a port"),
        ("- 80", "- 0", 6, "not a port"),
        ("audit", "adit", 8, "`enforce` or `audit`"),
        ("allow", "alow", 9, "unknown field"),
        ("shop/web", "shop/web/x", 10, "not NAME or NAMESPACE/NAME"),
        ("0.0/16", "0.1/16", 11, "host bits"),
        ("rhumb.dev", "rumb.dev", 1, "needs rhumb.dev/v1alpha1"),
    ] {
        let error = load(good.replace(from, to)).unwrap_err();
        assert!(error.starts_with(&format!("m.yaml:{line}: ")) && error.contains(cause), "{error}");
    }
    let linkerd = good.replace("rhumb.dev", "policy.linkerd.io");
    assert_eq!(load(linkerd).unwrap().objects().count(), 0);
}

#[test]
fn explain_gives_identities_encryption_and_the_verdict() {
    let ask = |text: &str| {
        let snapshot = load(text).unwrap();
        let config = Config::resolve(&Settings::default(), &snapshot);
        let from = Some("shop/test".into());
        explain(&snapshot, &config, from.as_ref(), "10.0.0.5:80".parse().unwrap()).unwrap()
    };
    let open = cluster("", &["ports: [8080], allow: {serviceAccounts: [shop/web]}"]);
    let explanation = ask(&open);
    assert_eq!(explanation.client_identity(), "spiffe://cluster.local/ns/shop/sa/web");
    assert_eq!(explanation.server_identities, ["spiffe://cluster.local/ns/db/sa/db"]);
    for (from, to, want, reason) in [
        ("", "", ["mtls", "allowed"], "both pods accept it"),
        ("shop/web", "shop/other", ["mtls", "refused"], "AuthorizationPolicy db/p0"),
        ("web]}", "other]}, mode: audit", ["mtls", "audited"], "if it were enforced"),
        ("web, rhumb.dev/mesh: enabled", "web", ["plaintext", "refused"], "test is not enrolled"),
        ("db, rhumb.dev/mesh: enabled", "db", ["plaintext", "allowed"], "nothing is enforced"),
        ("rhumb.dev/identity", "other", ["plaintext", "refused"], "holds no certificate"),
        ("db, }", "db, labels: {rhumb.dev/mtls: off}}", ["plaintext", "refused"], "is off in"),
        ("5]}]", "5]}, {addresses: [10.7.0.1]}]", ["mixed", "allowed"], "is not a pod"),
    ] {
        let e = ask(&open.replace(from, to));
        assert_eq!([e.encryption(), e.authorization()], want, "{e:?}");
        assert!(
            [e.encryption_reason(), e.authorization_reason()].concat().contains(reason),
            "{e:?}"
        );
    }
}

/// Ports at both ends of the range, where the arithmetic could overflow.
const PORTS: [u16; 10] = [1, 2, 3, 4, 5, 6, 65532, 65533, 65534, 65535];

fn ranges() -> impl Strategy<Value = Vec<PortRange>> {
    let range = (0..PORTS.len(), 0..PORTS.len())
        .prop_map(|(a, b)| PortRange::new(PORTS[a.min(b)], PORTS[a.max(b)]).unwrap());
    prop::collection::vec(range, 0..3)
}

fn spec() -> impl Strategy<Value = AuthorizationSpec> {
    let cidr = (0..32u8, 0..4u8).prop_map(|(index, bits)| {
        let host = IpNet::from(address(index));
        IpNet::new(host.addr(), host.prefix_len() - bits).unwrap().into()
    });
    (ranges(), prop::collection::vec(cidr, 0..3), any::<bool>()).prop_map(
        |(ports, cidrs, audit)| AuthorizationSpec {
            ports,
            allow: Allow { cidrs, namespaces: vec!["*".into()], ..Allow::default() },
            mode: if audit { Enforcement::Audit } else { Enforcement::Enforce },
            ..AuthorizationSpec::default()
        },
    )
}

proptest! {
    #![proptest_config(world::config())]

    #[test]
    fn the_plaintext_rules_agree_with_authorize(
        specs in prop::collection::vec(spec(), 0..5), exempt in ranges(), strict: bool, node in 0..32u8,
    ) {
        let policy = |(i, spec)| Arc::new(AuthorizationPolicy { name: Name::new("db", &format!("p{i}")), spec });
        let inbound = Inbound {
            mode: if strict { MtlsMode::Strict } else { MtlsMode::Permissive },
            plaintext_ports: exempt.into_iter().collect(),
            policies: specs.into_iter().enumerate().map(policy).collect(),
            node_addresses: vec![address(node)],
        };
        let rules = inbound.plaintext_rules();
        prop_assert!(rules.windows(2).all(|pair| pair[0].ports.end() < pair[1].ports.start()));
        let mut unaudited = inbound.clone();
        unaudited.policies.retain(|policy| policy.spec.mode == Enforcement::Enforce);
        for (port, source) in PORTS.into_iter().chain([0, 7, 999]).flat_map(|port| (0..32).map(move |i| (port, address(i)))) {
            let rule = rules.iter().find(|rule| rule.ports.contains(&port) && !rule.allowed.contains(source));
            let decision = inbound.authorize(None, source, port);
            prop_assert_eq!(rule.map_or(&Decision::Allowed, |rule| &rule.otherwise), &decision);
            let passes = |decision| !matches!(decision, Decision::Refused(_));
            prop_assert_eq!(passes(decision), passes(unaudited.authorize(None, source, port)));
        }
    }
}
