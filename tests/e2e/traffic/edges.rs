//! `edges`, and the policies that it writes.

use rhumb_sandbox::{Answer, Host, Server, Shop, Transport::Tcp};

use super::{enrol, lines, shop};
use crate::{
    mesh::exits,
    operator::Operator,
    own_network::guest,
    pki::Pair,
    support::{applied, becomes, eventually, run},
};

const ALL: [&str; 8] = [
    "10.1.0.2 ingress/deploy/traefik 8000 false []",
    r#"ingress/deploy/traefik shop/deploy/front 8000 true ["ingress/traefik"]"#,
    "legacy/deploy/billing shop/deploy/api 8080 false []",
    "shop/cronjob/report mail.example.com 587 false []",
    r#"shop/cronjob/report shop/sts/db 5432 true ["shop/report"]"#,
    "shop/deploy/api bar.onprem 80 false []",
    "shop/deploy/api shop/sts/db 5432 false []",
    r#"shop/deploy/front shop/deploy/api 8080 true ["shop/front"]"#,
];

fn edges(operator: Operator<'_>, args: &[&str]) -> Vec<String> {
    let page = operator.json(&[&["edges"], args].concat());
    lines(&page["edges"], &["/from", "/to", "/port", "/mtls", "/clientIdentities"])
}

fn is_answered(from: &Host, to: &Host, port: u16) -> bool {
    matches!(from.ask(Tcp, (to.addresses[0], port)), Answer::From(..))
}

#[test]
fn edges_has_hosts_by_name_plaintext_callers_and_a_pool_from_before_enrolment() {
    let (shop, agent, pool) = shop();
    let operator = Operator(&shop.cluster, &agent);
    shop.call_everything(false).unwrap();
    becomes(|| edges(operator, &[]), ALL);
    assert_eq!(edges(operator, &["--to=sts/db", "--from=deploy/api"]), [ALL[6]]);
    assert_eq!(edges(operator, &["--to=bar.onprem"]), [ALL[5]]);
    assert_eq!(edges(operator, &["--to=svc/api"]), [ALL[2], ALL[7]]);
    for to in ["svc/api", &shop.api[0].0.name, &shop.api[1].0.name] {
        let policies = operator.ask(&["edges", "--to", to, "-o", "policy"]).1;
        assert!(
            policies.matches("\n---\n").count() == 2 && policies.contains("deploy-api-8080"),
            "{policies}"
        );
        assert!(operator.words(&["edges", "--to", to]).contains("kubectl label namespace legacy"));
    }
    assert!(
        operator.words(&["edges"]).contains("bar.onprem:80, at the address of Service default/foo")
    );

    let cuts = || {
        let page = operator.json(&["edges", "-n", "shop"]);
        lines(&page["strictWouldCut"], &["/from", "/openConnections", "/staysPlaintext"])
    };
    becomes(cuts, ["legacy/deploy/billing 0 true", "shop/deploy/api 2 false"]);
    drop(pool);
    becomes(cuts, ["legacy/deploy/billing 0 true"]);

    // Someone has chosen to keep that namespace out.
    let legacy = "{kind: Namespace, metadata: {name: legacy, labels: {rhumb.dev/mesh: disabled}}}";
    applied(&agent, &shop.cluster, || shop.cluster.write_manifest("legacy.yaml", legacy).unwrap());
    let said = operator.words(&["edges", "--to=deploy/api"]);
    assert!(
        said.contains(r#"plaintext-ports": "8080""#) && !said.contains("label namespace"),
        "{said}"
    );
}

#[test]
fn the_written_policies_fail_no_call_at_any_step_and_refuse_a_stranger() {
    let (shop, agent, mut pool) = shop();
    let operator = Operator(&shop.cluster, &agent);
    shop.call_everything(false).unwrap();
    becomes(|| edges(operator, &[]), ALL);
    let strangers = || {
        let front = &shop.front[0].0;
        [
            (&shop.traefik, &shop.db, Shop::DB.1),
            (&shop.billing, &shop.db, Shop::DB.1),
            (&shop.report, front, Shop::HTTP_PORT),
        ]
        .map(|(from, to, port)| is_answered(from, to, port))
    };

    let policies = operator.ask(&["edges", "-o", "policy"]).1;
    assert!(
        policies.starts_with("# These policies let in the callers that were seen over the last ")
    );
    // Enforcing the API's would lock out billing, which has no identity.
    assert_eq!(policies.matches("mode: audit").count(), 2, "{policies}");
    assert_eq!(strangers(), [true; 3]);
    let documents = Vec::from_iter(policies.split("\n---\n"));
    assert_eq!(documents.len(), 10, "{policies}");
    for end in 2..=documents.len() {
        let so_far = documents[..end].join("\n---\n");
        applied(&agent, &shop.cluster, || {
            shop.cluster.write_manifest("policies.yaml", &so_far).unwrap()
        });
        shop.call_everything(false).unwrap();
        pool.iter_mut().for_each(|connection| assert_eq!(connection.get("/").unwrap().0, 200));
    }
    assert_eq!(strangers(), [false; 3]);
    // The pool's replacement has mTLS, and an identity that no call has shown yet.
    shop.open_pool().unwrap();
}

#[test]
fn a_refused_caller_earns_no_place_in_a_policy() {
    let (shop, agent, _pool) = shop();
    let operator = Operator(&shop.cluster, &agent);
    let only_report = "{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {name: p, namespace: shop},
        spec: {podSelector: {matchLabels: {app: front}}, allow: {serviceAccounts: [report]}}}";
    applied(&agent, &shop.cluster, || shop.cluster.write_manifest("p.yaml", only_report).unwrap());
    let front = &shop.front[0].0;
    let answered = [&shop.traefik, &shop.billing, &shop.report]
        .map(|from| is_answered(from, front, Shop::HTTP_PORT));
    assert_eq!(answered, [false, false, true]);
    let policies = || operator.ask(&["edges", "--to=deploy/front", "-o", "policy"]).1;
    eventually("the call is seen", || policies().contains("shop/report"));
    assert!(!policies().contains("traefik") && !policies().contains("billing"), "{}", policies());
}

#[test]
fn one_agent_of_several_writes_policies_that_only_audit() {
    let pair = Pair::new();
    let agent = pair.enrol(&["--mtls=permissive"]);
    assert!(is_answered(&pair.client, &pair.app, 7000));
    let policies =
        || Operator(&pair.cluster, &agent).ask(&["edges", "--to=default/app", "-o", "policy"]).1;
    assert!(policies().contains("mode: enforce"), "{}", policies());
    let remote = "{apiVersion: v1, kind: Pod, metadata: {name: remote, namespace: default},
        spec: {nodeName: other}, status: {phase: Running, podIP: 10.224.99.9}}";
    let nodes = "{apiVersion: v1, kind: Node, metadata: {name: one}}\n---\n\
        {apiVersion: v1, kind: Node, metadata: {name: other}}";
    for elsewhere in [remote, nodes] {
        pair.write(&agent, elsewhere);
        let policies = policies();
        assert!(policies.contains("not every agent was asked"), "{policies}");
        assert!(!policies.contains("mode: enforce"), "{policies}");
    }
}

#[test]
fn an_upgrade_keeps_the_edges() {
    let (shop, mut old, _pool) = shop();
    shop.call_everything(false).unwrap();
    becomes(|| edges(Operator(&shop.cluster, &old), &[]), ALL);
    let new = enrol(&shop);
    old.process.terminate().unwrap();
    exits(&mut old);
    becomes(|| edges(Operator(&shop.cluster, &new), &[]), ALL);
}

#[test]
fn a_pods_own_nat_locks_no_caller_out() {
    let pair = Pair::new();
    let guest = guest(&pair.app, [172, 17, 0, 2]);
    let _server = Server::start(&guest, "guest", &guest.addresses, &[80]).unwrap();
    let rules = "table ip own { chain c { type nat hook prerouting priority -100;
        tcp dport 81 redirect to 7000; tcp dport 82 dnat to 172.17.0.2:80; }; }";
    run(&pair.app, "nft", &[rules]);
    for (from, port, mode) in [
        (&pair.client, 81, "enforce"),
        (&pair.client, 82, "enforce"),
        (&pair.plain, 81, "audit"),
        (&pair.plain, 82, "audit"),
    ] {
        let agent = pair.enrol(&["--mtls=permissive"]);
        assert!(is_answered(from, &pair.app, port));
        let policies =
            Operator(&pair.cluster, &agent).ask(&["edges", "--to=default/app", "-o", "policy"]).1;
        assert!(
            policies.ends_with(&format!("mode: {mode}\n  allow: {{}}\n")),
            "{port}: {policies}"
        );
        pair.write(&agent, &policies);
        assert!(is_answered(from, &pair.app, port), "{port}: {policies}");
        pair.write(&agent, "# None");
    }
}
