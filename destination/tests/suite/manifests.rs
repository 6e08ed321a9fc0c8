//! Reading manifests, and following them.

use std::{fs, os::unix::fs::symlink};

use rhumb_destination::{Change, Settings, Update, manifests};

use crate::load;

/// `kubectl get` of every kind that rhumb reads and some that it does not, on Kubernetes 1.34.
const DUMP_YAML: &str = include_str!("fixtures/dump.yaml");
const DUMP_JSON: &str = include_str!("fixtures/dump.json");

const POLICY: &str = "\
apiVersion: rhumb.dev/v1alpha1
kind: OutboundPolicy
metadata:
  name: on-prem
spec:
  exclude:
    - cidr: 10.0.121.0/24
      except:
        - 10.0.121.8/29
";

fn service(name: &str, last: u8) -> String {
    format!(
        r#"{{"apiVersion": "v1", "kind": "Service", "metadata": {{"name": "{name}"}}, "spec": {{"clusterIP": "10.0.0.{last}"}}}}"#
    )
}

#[test]
fn a_real_dump_reads_alike_as_yaml_and_json() {
    let snapshot = load(DUMP_YAML).unwrap();
    assert_eq!(snapshot, load(DUMP_JSON).unwrap());
    let dns = snapshot.service_at([10, 0, 0, 10].into()).unwrap();
    assert_eq!(
        (dns.name.as_str(), dns.steward),
        ("kube-system/kube-dns", rhumb_destination::HandledBy::Cluster)
    );
    let backends = snapshot.backends(dns, dns.cluster_ips[0], &dns.ports[0], None);
    let pod = snapshot.pod_at(backends[0].address.ip()).unwrap();
    assert_eq!((pod.name.as_str(), pod.uid), ("kube-system/coredns", backends[0].uid));
    assert_eq!(snapshot.nodes().count(), 2);
}

#[test]
fn every_way_of_holding_several_objects_is_read() {
    let (a, b) = (service("a", 1), service("b", 2));
    let bare = |text: &str| text.replace(r#""apiVersion": "v1", "kind": "Service", "#, "");
    let knative =
        r#"{"apiVersion": "serving.knative.dev/v1", "kind": "Service", "spec": {"ports": 1}}"#;
    for text in [
        format!("{a}\n{b}"),
        format!("[{a}, {b}]"),
        format!("---\n# nothing\n---\n{a}\n---\n{knative}\n---\n{b}\n---\n{a}\n---\n"),
        format!("items:\n- {a}\n- kind: List\n  items: [{b}]\nkind: List"),
        format!(
            r#"{{"apiVersion": "v1", "kind": "ServiceList", "items": [{}, {}]}}"#,
            bare(&a),
            bare(&b)
        ),
    ] {
        assert_eq!(load(&text).unwrap().services().len(), 2, "{text}");
    }
}

#[test]
fn encodings_and_line_ends_make_no_difference() {
    let windows = format!("\u{feff}{}", POLICY.replace('\n', "\r\n"));
    let utf16 =
        |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(load(bytes).unwrap(), load(POLICY).unwrap());
    }
}

#[test]
fn bad_input_is_named_with_file_line_and_cause() {
    for (from, to, line, cause) in [
        ("10.0.121.0/24", "10.0.121.0/33", 7, "prefix length"),
        ("10.0.121.0/24", "", 7, "blank"),
        ("10.0.121.0/24", "10.0.0.0/8", 7, ""),
        ("10.0.121.0/24", "\u{201c}10.0.121.0/24\u{201d}", 7, "curly quote"),
        ("- 10.0.121.8/29", "-", 9, "blank"),
        ("10.0.121.8/29", "10.0.122.8/29", 9, "not a smaller range inside"),
        ("- 10.0.121.8/29", "\u{2013} 10.0.121.8/29", 9, "en dash"),
        ("- cidr", "\u{2013} cidr", 7, "en dash"),
        ("except:", "excpet:", 8, "unknown field `excpet`"),
        ("spec:", "specs:", 5, "unknown field `specs`"),
        ("  exclude:", "  cloak: true\n  cloak: false\n  exclude:", 7, "duplicate"),
        ("OutboundPolicy", "OutboundPolicies", 2, "no kind"),
        ("OutboundPolicy", "Service.", 2, "not a kind"),
        ("v1alpha1", "v1.", 1, "not an API version"),
        ("v1alpha1", "v2", 1, "needs rhumb.dev/v1alpha1"),
        ("on-prem", "\"a\\e[2J\"", 4, "not a Kubernetes name"),
        ("  name", "\tname", 4, "tab"),
    ] {
        let mut text = POLICY.replace(from, to);
        if cause.is_empty() {
            text = text.replace("10.0.121.8/29", "10.9.0.0/16");
        }
        let cause = if cause.is_empty() { "whole Service range 10.0.0.0/16" } else { cause };
        for (before, lines) in
            [(String::new(), 0), (format!("---\n---\n{}\n---\n", service("a", 1)), 4)]
        {
            let error = load(before + &text).unwrap_err();
            assert!(
                error.starts_with(&format!("m.yaml:{}: ", line + lines)) && error.contains(cause),
                "{to}: {error}"
            );
            assert!(!error.contains('\x1b'));
        }
    }
}

#[test]
fn a_fault_deep_in_a_dump_has_its_own_line() {
    for (dump, from, to) in [
        (DUMP_YAML, "- 10.0.0.10\n", "- 10.0.0.300\n"),
        (DUMP_JSON, "\"10.0.0.10\"\n", "\"10.0.0.300\"\n"),
    ] {
        let line = dump[..dump.find(from).unwrap()].lines().count();
        let error = load(dump.replace(from, to)).unwrap_err();
        assert!(error.starts_with(&format!("m.yaml:{line}: spec.clusterIPs[0]: ")), "{error}");
    }
}

#[test]
fn contradictions_and_junk_are_refused() {
    let pod_in_prefix = "{kind: Pod, metadata: {name: p}, status: {podIP: 241.1.2.3}}";
    let halves = POLICY
        .replace("10.0.121.0/24", "10.0.0.0/17")
        .replace("      except:\n        - 10.0.121.8/29\n", "");
    let other_half = halves.replace("10.0.0.0/17", "10.0.128.0/17").replace("on-prem", "rest");
    for (text, cause) in [
        (
            format!("{}\n{}", service("a", 1), service("a", 2)),
            "m.yaml:2: Service default/a is defined twice",
        ),
        (format!("{}\n{}", service("a", 1), service("b", 1)), "both have the ClusterIP 10.0.0.1"),
        (
            format!("{halves}---\n{other_half}"),
            "OutboundPolicy/rest covers the whole Service range",
        ),
        (pod_in_prefix.into(), "241.0.0.0/8 overlaps pod default/p"),
        (DUMP_YAML[..DUMP_YAML.find("kind: List").unwrap()].into(), "no `kind`"),
        (DUMP_JSON[..500].into(), "EOF"),
        (String::new(), "empty"),
        ("[".repeat(10_000), "m.yaml:1"),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.contains(cause), "{cause}: {error}");
    }
    assert!(load(pod_in_prefix.replace("241", "240")).is_ok());
}

#[test]
fn edits_are_followed_and_bad_ones_change_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let at = |name: &str| dir.path().join(name);
    // As a ConfigMap is mounted: links into a hidden folder that is swapped whole.
    let mount = |version: &str, text: &str| {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("m.json"), text).unwrap();
        symlink(version, at("..new")).unwrap();
        fs::rename(at("..new"), at("..data")).unwrap();
    };
    mount("..1", &service("a", 1));
    symlink("..data/m.json", at("m.json")).unwrap();
    let mut updates = manifests::follow(dir.path(), Settings::default()).unwrap().updates;
    let mut next = || match updates.blocking_recv().unwrap() {
        Update::Rejected(reason) => reason,
        other @ (Update::Age(_) | Update::Fatal(_)) => panic!("{other:?}"),
        Update::Changes { changes, .. } => (changes.iter())
            .map(|change| match change {
                Change::Put(object) => format!("+{}", object.key().name.local()),
                Change::Delete(key) => format!("-{}", key.name.local()),
            })
            .collect(),
    };
    assert_eq!(next(), "+a");
    mount("..2", &service("b", 2));
    assert_eq!(next(), "-a+b");
    fs::write(at("more.yaml"), service("c", 3)).unwrap();
    assert_eq!(next(), "+c");
    fs::write(at("more.yaml"), "").unwrap();
    assert!(next().contains("more.yaml: the file is now empty"));
    fs::write(at("more.yaml"), POLICY).unwrap();
    assert!(next().contains("pass --service-cidr"));
    fs::remove_file(at("more.yaml")).unwrap();
    assert_eq!(next(), "-c");
}

#[test]
fn manifests_that_are_too_deep_or_expand_too_far_are_refused_by_name() {
    let nested =
        |open: &str, close: &str| format!("{}1{}", open.repeat(100_000), close.repeat(100_000));
    let laughs: String = (1..30)
        .map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)))
        .collect();
    let merges: String =
        (1..30).map(|n| format!("a{n}: &a{n} {{<<: [*a{0}, *a{0}], k{n}: 1}}\n", n - 1)).collect();
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a, ".repeat(90));
    let documents = format!(
        "kind: A\na: &a [{}]\nb: &b [{}]\nc: [{}]\n---\n",
        "1, ".repeat(300),
        "*a, ".repeat(50),
        "*b, ".repeat(40)
    )
    .repeat(40);
    for (text, cause) in [
        (nested("[", "]"), "recursion limit"),
        (nested("{\"a\":", "}"), "recursion limit"),
        (format!("a: {}", nested("{a: ", "}")), "Depth"),
        ("- ".repeat(100_000), "Depth"),
        (format!("a0: &a0 x\n{laughs}"), "too complex"),
        (format!("a0: &a0 {{k: 1}}\n{merges}"), "too complex"),
        ("a: &a [*a]".into(), "Recursive reference"),
        (wide, "ScalarBytes"),
        (documents, "Nodes"),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.starts_with("m.yaml:") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_file_past_the_size_limit_is_refused_by_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((256 << 20) + 1).unwrap();
    let error = manifests::load(file.path(), &Settings::default()).unwrap_err();
    assert!(error.cause.contains("larger than 256 MiB"), "{error}");
}
