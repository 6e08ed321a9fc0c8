//! Real programs, through a Service whose port declares nothing.

use std::{
    collections::BTreeSet,
    env, fs,
    os::unix::fs::chown,
    path::PathBuf,
    process::{Command, Stdio},
};

use rhumb_sandbox::Process;

use super::{MESHED, SETUPS, Setup, Stage, frames::answer, in_setups};
use crate::support::{eventually, metric, rhumb, run};

const NOBODY: u32 = 65534;

/// A program that `.ci/install test` keeps outside the `PATH`.
fn tool(name: &str) -> String {
    let usual = || env::home_dir().unwrap().join(".cache/rhumb/tools");
    let folder = env::var_os("RHUMB_TOOLS").map_or_else(usual, PathBuf::from);
    format!("{}/{name}/bin/{name}", folder.display())
}

/// Starts a server in the backend, and waits until it listens on port 7000.
pub fn start(stage: &Stage, server: &mut Command) -> Process {
    let backend = &stage.backends[0];
    let process = backend.spawn(server.stderr(Stdio::null())).unwrap();
    eventually("the server listens", || !run(backend, "ss", &["-Hltn", "sport = 7000"]).is_empty());
    process
}

/// Checks that the agent, if there is one, took connections and carried them as this protocol.
#[track_caller]
pub fn carried_as(stage: &Stage, protocol: &str) {
    if stage.setup != Setup::NoMesh {
        assert!(metric(stage.agent(), &stage.cluster, &format!("protocol=\"{protocol}\"")) > 0);
        let handshakes = metric(stage.agent(), &stage.cluster, "handshakes_total");
        assert_eq!(handshakes > 0, stage.setup == Setup::Both);
    }
}

#[test]
fn psql_reaches_postgresql() {
    let versions = fs::read_dir("/usr/lib/postgresql").unwrap();
    let folders = versions.map(|version| version.unwrap().path().join("bin"));
    let programs = folders.filter(|folder| folder.join("initdb").exists()).max().unwrap();
    let seen = in_setups(SETUPS, 1, &["main"], |stage| {
        let data = tempfile::tempdir().unwrap();
        chown(&data, Some(NOBODY), None).unwrap();
        // PostgreSQL refuses to run as root.
        let as_nobody = |program: &str, arguments: &str| {
            let mut command = Command::new("setpriv");
            command
                .arg(format!("--reuid={NOBODY}"))
                .arg("--pdeathsig=QUIT")
                .arg(programs.join(program));
            command.arg("-D").arg(data.path()).args(arguments.split(' ')).current_dir("/");
            command
        };
        let made =
            stage.backends[0].output(&mut as_nobody("initdb", "--no-sync --no-locale -U shop"));
        assert!(made.as_ref().unwrap().status.success(), "{made:?}");
        fs::write(data.path().join("pg_hba.conf"), "host all all all trust\n").unwrap();
        let flags = "-F -h * -p 7000 --unix_socket_directories= --shared_buffers=1MB";
        let mut server = start(stage, &mut as_nobody("postgres", flags));
        let url = format!("postgresql://shop@{}/postgres", stage.service(0));
        let psql = |more: &[&str]| {
            stage.client.output(Command::new("psql").args(["-XAt", &url]).args(more))
        };
        eventually("it has started", || psql(&["-cselect"]).unwrap().status.success());
        let output = psql(&[
            "-ccreate table t as select n, md5(n::text) from generate_series(1, 20000) n",
            "-ccopy t to stdout",
            "-cselect inet_client_addr()",
            "-cselect pg_terminate_backend(pg_backend_pid())",
        ]);
        carried_as(stage, "tcp");
        server.terminate().and_then(|()| server.0.wait()).unwrap();
        let output = output.unwrap();
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    });
    let [rows, last_words] = &seen[0];
    assert!(rows.lines().count() > 20_000 && rows.contains("\n10.224.81.2\n"));
    assert!(last_words.contains("terminating connection"), "{last_words}");
    assert!(seen.iter().all(|other| *other == seen[0]), "{:?}", seen.each_ref().map(|s| &s[1]));
}

#[test]
fn redis_cli_reaches_redis() {
    in_setups(SETUPS, 1, &["main"], |stage| {
        let flags = ["--port", "7000", "--protected-mode", "no", "--save", ""];
        let _server = start(stage, Command::new("redis-server").args(flags).stdout(Stdio::null()));
        let url = format!("redis://{}", stage.service(0));
        let cli =
            |words: &[&str]| run(&stage.client, "redis-cli", &[&["-u", &url], words].concat());
        let value = "GET / HTTP/1.1\r\n".repeat(5000);
        assert_eq!(cli(&["set", "a", &value]), "OK\n");
        assert_eq!(cli(&["get", "a"]), value + "\n");
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| cli(&["blpop", "jobs", "60"]));
            eventually("a client waits", || {
                cli(&["info", "clients"]).contains("blocked_clients:1")
            });
            cli(&["rpush", "jobs", "one"]);
            assert_eq!(waiting.join().unwrap(), "jobs\none\n");
        });
        carried_as(stage, "tcp");
    });
}

#[test]
fn curl_sends_mail_to_a_server_that_greets_first() {
    in_setups(SETUPS, 1, &["main"], |stage| {
        let [letter, inbox] =
            ["letter", "inbox"].map(|name| stage.cluster.scratch.path().join(name));
        fs::write(&letter, "Subject: hello\r\n\r\nthrough the mesh\r\n").unwrap();
        let mut server = Command::new("aiosmtpd");
        server.args(["-n", "-l", "0.0.0.0:7000"]).env("PYTHONUNBUFFERED", "1");
        let _server = start(stage, server.stdout(fs::File::create(&inbox).unwrap()));
        let url = format!("smtp://{}", stage.service(0));
        let flags = ["-sSm30", "--mail-from", "a@shop", "--mail-rcpt", "b@shop", &url, "-T"];
        run(&stage.client, "curl", &[&flags[..], &[letter.to_str().unwrap()]].concat());
        assert!(fs::read_to_string(inbox).unwrap().contains("through the mesh"));
        carried_as(stage, "tcp");
    });
}

#[test]
#[ignore = "Debian has no grpcurl; `make test-grpcurl` fetches it and runs this"]
fn grpcurl_lists_calls_and_is_refused_by_a_grpc_server() {
    let seen = in_setups(SETUPS, 1, &["main"], |stage| {
        let mut server = rhumb();
        server.args(["destination", "--listen=0.0.0.0:7000", "--manifests"]);
        let _server = start(stage, server.arg(stage.cluster.manifests()));
        let grpcurl = |body: &str, verb: &str| {
            let mut command = Command::new(tool("grpcurl"));
            command.args(["-plaintext", "-d", body, &stage.service(0).to_string(), verb]);
            let output = stage.client.output(command.env("no_proxy", "*")).unwrap();
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
        };
        let check = "grpc.health.v1.Health/Check";
        eventually("it serves", || grpcurl("{}", check).contains("\"SERVING\""));
        carried_as(stage, "http2");
        [grpcurl("", "list"), grpcurl(r#"{"service": "none"}"#, check)]
    });
    assert!(
        seen[0][0].contains("grpc.health.v1.Health") && seen[0][1].contains("NotFound"),
        "{seen:?}"
    );
    assert!(seen.iter().all(|other| *other == seen[0]), "{seen:#?}");
}

/// The cases that fail for more than an error code, with the reason.
const KNOWN: [&str; 7] = [
    // It is refused, but the suite may then wait for a ping on the closed connection.
    "client sends push promise frame",
    // The connection is closed, and the suite's next ping may then meet a reset.
    "sends goaway frame with unknown error code",
    // It is not HTTP/2, so it is relayed.
    "sends invalid connection preface",
    // They are passed on, for the server to judge.
    "sends headers frame with leading space in field value",
    "sends headers frame with trailing tab in field value",
    "sends headers frame with mismatched host authority",
    // The field is dropped.
    "sends headers frame with pseudo header in trailer",
];

#[test]
fn an_http2_conformance_suite_finds_only_the_known_differences() {
    in_setups(MESHED, 1, &["main"], |stage| {
        // The suite opens all its connections before it speaks on one. If the server spoke first
        // and the suite were slow to follow, the agent would relay, and the server would be judged.
        stage.serve((0, 0), |stream| {
            if stream.peek(&mut [0]).is_ok_and(|count| count > 0) {
                answer(stream, || ());
            }
        });
        let mut suite = Command::new(tool("httpwg"));
        // The cases run at once, so each may wait behind the one that opens too many streams.
        suite.args(["--verbose", "--connect-timeout=30000", "--frame-timeout=30000", "--address"]);
        suite.arg(stage.service(0).to_string()).env("BUFFET_NUM_BUFS", "8192");
        let report = String::from_utf8(stage.client.output(&mut suite).unwrap().stderr).unwrap();
        let lines: Vec<_> = report.lines().collect();
        let named = |label: &str, cause: &str| -> BTreeSet<_> {
            let cases =
                lines.windows(3).filter(|w| w[0].contains(label) && w.concat().contains(cause));
            cases.filter_map(|lines| lines[0].rsplit(" :: ").next()).collect()
        };
        let (all, passed) = (named("Running test: ", ""), named("Test passed: ", ""));
        // h2 refuses these, but with PROTOCOL_ERROR where RFC 9113 has a more exact code.
        let vague = named("Test failed: ", "but got ProtocolError");
        println!("of {}, {} pass and {} have a vague code", all.len(), passed.len(), vague.len());
        assert!(passed.len() >= 80, "{report}");
        let rest = &(&all - &passed) - &vague;
        assert_eq!(&rest - &KNOWN.into(), BTreeSet::new());
    });
}
