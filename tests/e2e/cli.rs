//! The commands as a user runs them.

use std::{
    fs,
    io::Write,
    os::unix::fs::{PermissionsExt, symlink},
    process::{Command, Stdio},
};

use rhumb_sandbox::{KubeProxy, Overlap, seal};
use serde_json::{Value, json};

use crate::support::{overlap, rhumb};

/// The exit code, and all that was printed.
fn command(Overlap { cluster, .. }: &Overlap, line: &str) -> (i32, String) {
    let output = cluster
        .node
        .output(rhumb().args(line.split(' ')).arg("--manifests").arg(cluster.manifests()))
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn bad_mtls_flags_stop_the_agent_and_the_destination_service() {
    let network = overlap(KubeProxy::Iptables);
    for (flags, cause) in [
        ("--mtls strcit", "is not off, permissive or strict"),
        ("--certificate-lifetime 24", "such as 90s"),
        ("--issuer /nowhere", "/nowhere/tls.crt"),
        ("--trust-bundle /nowhere", "needs --issuer"),
    ] {
        for program in ["agent --node-name node1", "destination"] {
            let (code, text) = command(&network, &format!("{program} {flags}"));
            assert!(code == 2 && text.contains(cause), "{program} {flags}: {text}");
        }
    }
}

#[test]
fn explain_gives_each_row_its_class_and_names() {
    let network = overlap(KubeProxy::Iptables);
    for (target, wanted) in [
        (
            "10.0.121.215:80",
            json!({"class": "external", "shadows": "default/foo", "rule": "--exclude-cidr 10.0.121.0/24"}),
        ),
        (
            "241.0.121.215:80/udp",
            json!({"class": "external", "shadows": "default/foo", "path": "past-kube-proxy"}),
        ),
        (
            "242.0.121.215:80",
            json!({"class": "service", "service": "default/foo", "path": "balanced"}),
        ),
        ("242.0.121.215:81", json!({"class": "service", "service": null, "path": "refused"})),
        (
            "foo.default:80",
            json!({"class": "service", "service": "default/foo", "dns": "242.0.121.215"}),
        ),
        (
            "bar.onprem:80 --address 10.0.1.1 --external-domain onprem",
            json!({"class": "external", "shadows": "default/web", "dns": "241.0.1.1", "rule": "--external-domain onprem"}),
        ),
        (
            "bar.onprem:80 --address 10.0.1.1",
            json!({"class": "service", "name": "bar.onprem", "dns": "10.0.1.1"}),
        ),
        ("10.224.81.3:1", json!({"class": "endpoint", "pod": "shop/plain"})),
        (
            "[fd00::1:1]:80/udp",
            json!({"class": "service", "service": "default/web", "path": "kube-proxy"}),
        ),
        (
            "10.0.1.1:81",
            json!({"class": "external", "rule": null, "shadows": null, "path": "as-dialled"}),
        ),
    ] {
        let (code, text) = command(
            &network,
            &format!("explain {target} --from shop/test --exclude-cidr 10.0.121.0/24 -o json"),
        );
        let got: Value = serde_json::from_str(&text).unwrap();
        assert!(code == 0 && got["reason"].is_string(), "{text}");
        wanted
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| assert_eq!(&got[key], value, "{target}: {text}"));
    }
    assert!(
        command(&network, "explain 10.0.1.1:80")
            .1
            .starts_with("SERVICE  10.0.1.1:80, balanced by EWMA\n")
    );
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    let network = overlap(KubeProxy::Iptables);
    for (line, cause) in [
        ("agent --node-name n --locality-domain local", "own names"),
        ("explain bar.onprem", "bar.onprem:443"),
        ("explain bar.onprem:80", "--address"),
        ("explain 10.0.1.1", "10.0.1.1:443"),
        ("explain 10.0.1.1:80 --from shop/nobody", "no pod shop/nobody"),
        ("explain 10.0.1.1:80 --exclude-cidr 10.0.121.5/24", "host bits"),
        ("agent --node-name n --exclude-cidr 10.0.0.0/8", "--shadow-all-services"),
        ("agent --node-name n --service-alias-prefix 10.0.0.0/8", "overlaps the Service range"),
        ("agent --node-name n --pod a/b=/nowhere", "No such file"),
        ("agent --node-name n --pod a/b=/dev/null", "not a namespace"),
        ("agent --node-name n --pod a/b=/proc/self/ns/pid", "not a network namespace"),
        ("agent --node-name n --pod a/b=/proc/self/ns/net", "of the node"),
    ] {
        let (code, text) = command(&network, line);
        assert!(code == 2 && text.contains(cause), "{line}: {code} {text}");
    }
}

/// A copy of the binary that anyone may run, outside the checkout.
fn installed() -> (tempfile::TempDir, std::path::PathBuf) {
    seal().unwrap();
    let dir = tempfile::tempdir().unwrap();
    fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
    // Copied by another process, or a test that forks meanwhile would hold it open for writing.
    assert!(
        Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_rhumb"))
            .arg(dir.path())
            .status()
            .unwrap()
            .success()
    );
    let path = dir.path().join("rhumb");
    (dir, path)
}

#[test]
fn the_demo_runs_with_no_root_and_no_other_program_and_opens_a_shell() {
    let (dir, rhumb) = installed();
    let mut demo = Command::new("setpriv");
    demo.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "env",
        "-i",
        "SHELL=/bin/sh",
        "PATH=/nowhere",
    ]);
    demo.arg(rhumb)
        .args(["demo", "--shell"])
        .current_dir(&dir)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut demo = demo.spawn().unwrap();
    demo.stdin.take().unwrap().write_all(b"/usr/bin/curl -s 242.0.121.215").unwrap();
    let output = demo.wait_with_output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("stand-in"), "{text}");
    let row = text.lines().find(|line| line.contains("same port")).unwrap();
    assert!(row.split_whitespace().rev().take(2).eq(["on-prem", "foo"]), "{text}");
    let row = |name| {
        text.lines().find(|line| line.starts_with(name) && !line.contains("resolves")).unwrap()
    };
    assert!(
        row("  bar.onprem").ends_with("on-prem") && row("  foo.default").ends_with("foo"),
        "{text}"
    );
    let is_cloaked = !text.contains("takes the cloak");
    let readme = include_str!("../../README.md");
    for shown in readme.lines().filter(|line| line.starts_with("  10.0.121.")).take(4) {
        // Older kernels let the cloak work with no root, as the README says.
        let cloaked = shown.replace("refused        refused", "refused        on-prem");
        assert!(text.contains(if is_cloaked { &cloaked } else { shown }), "{shown}\n{text}");
    }
    assert!(text.ends_with("foo 10.224.81.2\n"), "{text}");
    assert!(
        text.lines().all(|line| line.chars().count() <= 80 || line.contains("$RHUMB")),
        "{text}"
    );
}

#[test]
fn the_demo_explains_itself_where_user_namespaces_are_forbidden() {
    let (_dir, rhumb) = installed();
    let forbid = "echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all \"$0\" demo";
    let output =
        Command::new("unshare").args(["-Urn", "sh", "-c", forbid]).arg(rhumb).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && text.contains("user.max_user_namespaces"), "{text}");
}

#[test]
fn the_demo_prints_json() {
    let output =
        Command::new(env!("CARGO_BIN_EXE_rhumb")).args(["demo", "-o", "json"]).output().unwrap();
    let seen: Value = serde_json::from_slice(&output.stdout).unwrap();
    let answers = ["without", "with"].map(|run| seen[run]["addresses"][0]["answer"].clone());
    assert_eq!(answers, ["foo", "on-prem"]);
}

#[test]
fn completions_work_in_bash() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(rhumb check --hos); COMP_CWORD=2
        _rhumb rhumb --hos check; echo "${COMPREPLY[@]}""#;
    let output =
        Command::new("bash").args(["-c", script]).arg(rhumb().get_program()).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "--hosts\n");
}

#[test]
fn as_a_kubectl_plugin_its_usage_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = folder.path().join("kubectl-rhumb");
    symlink(rhumb().get_program(), &plugin).unwrap();
    let help = Command::new(plugin).args(["check", "--help"]).output().unwrap().stdout;
    assert!(String::from_utf8(help).unwrap().contains("Usage: kubectl rhumb check"));
}
