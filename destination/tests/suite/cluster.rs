//! What a real API server cannot be made to do on cue. `make test-cluster` covers the rest.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use rhumb_destination::{Config, Settings, kube};
use serde_json::{Value, json};

use crate::{Reader, load, runtime};

const SILENT: u8 = 0;
const EXPIRED: u8 = 1;

/// Lists Services `a` and `b`, and then goes silent. Later, the watch has expired and `a` is gone.
fn answer(mut stream: TcpStream, phase: &AtomicU8) {
    let head: Vec<_> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let (path, phase) = (head.first().cloned().unwrap_or_default(), phase.load(Relaxed));
    let failure = |code: u16| json!({"kind": "Status", "status": "Failure", "code": code, "message": "no", "reason": "No"});
    let mut reply = |status: u16, body: Option<Value>| {
        let body = body.map(|body| format!("{body}\n")).unwrap_or_default();
        let _ = write!(
            stream,
            "HTTP/1.1 {status} \r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{body}"
        );
    };
    if path.contains("servicecidrs") {
        reply(404, Some(failure(404)));
    } else if !path.contains("watch=true") {
        let names = if path.contains("/services") { &["a", "b"][phase.into()..] } else { &[] };
        let items: Vec<_> = names
            .iter()
            .map(|name| json!({"metadata": {"name": name, "namespace": "default"}}))
            .collect();
        reply(
            200,
            Some(json!({"metadata": {"resourceVersion": format!("1{phase}")}, "items": items})),
        );
    } else if phase == EXPIRED && path.contains("resourceVersion=10") {
        reply(200, Some(json!({"type": "ERROR", "object": failure(410)})));
    } else if phase == SILENT {
        thread::sleep(Duration::from_secs(5));
    } else {
        reply(200, None);
        thread::sleep(Duration::from_millis(200));
    }
}

#[test]
fn a_silent_api_server_ages_the_state_and_a_relist_drops_what_was_deleted() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let access =
        kube::Access::at(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    let phase = Arc::new(AtomicU8::new(SILENT));
    let shared = phase.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let phase = shared.clone();
            thread::spawn(move || answer(stream, &phase));
        }
    });
    let options = kube::Options {
        watch_period: Duration::from_secs(1),
        ..kube::Options::new(Settings::default())
    };
    let (mut reader, runtime) = (Reader::new(kube::follow(access, options).unwrap()), runtime());
    reader.until_aged(&runtime, Duration::from_secs(2));
    assert_eq!(reader.snapshot.services().len(), 2);
    phase.store(EXPIRED, Relaxed);
    reader.until(&runtime, |snapshot| {
        snapshot.services().map(|service| service.name.local()).eq(["b"])
    });
    assert_eq!(reader.changes, 3);
}

/// Always lists one AuthorizationPolicy, and answers each watch of those with a 404.
fn answer_while_starting(mut stream: TcpStream, lists: &AtomicU8) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = head.first().cloned().unwrap_or_default();
    let list = |items| json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string();
    let (status, body) = match (path.contains("authorizationpolicies"), path.contains("watch=true")) {
        (true, false) => {
            lists.fetch_add(1, Relaxed);
            let metadata = json!({"name": "closed", "namespace": "shop"});
            (200, list(json!([{"metadata": metadata, "spec": {"allow": []}}])))
        }
        (true, true) => (404, json!({"kind": "Status", "status": "Failure", "code": 404, "reason": "NotFound", "message": "no"}).to_string()),
        (false, false) => (200, list(json!([]))),
        (false, true) => (200, String::new()),
    };
    let _ = write!(
        stream,
        "HTTP/1.1 {status} \r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{body}"
    );
}

#[test]
fn a_404_for_a_watch_drops_no_policy() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let access =
        kube::Access::at(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    let lists = Arc::new(AtomicU8::new(0));
    let shared = lists.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            answer_while_starting(stream, &shared);
        }
    });
    let feed = kube::follow(access, kube::Options::new(Settings::default())).unwrap();
    let mut reader = Reader::new(feed);
    reader.read(&runtime(), |reader| reader.changes > 0 && lists.load(Relaxed) >= 3);
    assert_eq!((reader.snapshot.authorizations_in("shop").count(), reader.changes), (1, 1));
}

#[test]
fn pod_ranges_come_from_nodes_and_flags_or_else_from_live_pods() {
    let pod = |n: u8| {
        format!("---\n{{kind: Pod, metadata: {{name: p{n}}}, status: {{podIP: 10.224.{n}.9}}}}\n")
    };
    let pods = [80, 81, 84].map(pod).concat();
    let ranges = |text: &str, flag: Option<&str>| {
        let snapshot = load(text).unwrap();
        let settings = Settings {
            cluster_networks: flag.map(|f| f.parse().unwrap()).into_iter().collect(),
            ..Settings::default()
        };
        format!("{:?}", Config::resolve(&settings, &snapshot).pod_ranges(&snapshot))
    };
    assert_eq!(ranges(&pods, None), "[10.224.80.0/23, 10.224.84.0/24]");
    assert_eq!(ranges(&pods, Some("10.224.80.0/21")), "[10.224.80.0/21]");
    assert_eq!(
        ranges(
            &format!(
                "{pods}---\n{{kind: Node, metadata: {{name: n}}, spec: {{podCIDR: 10.9.0.0/24}}}}"
            ),
            None
        ),
        "[10.9.0.0/24]"
    );
}

#[test]
fn the_charts_definition_is_the_generated_one() {
    assert_eq!(
        include_str!("../../../deploy/helm/rhumb/templates/crd.yaml"),
        kube::crd(),
        "run `make crd`"
    );
}
