//! The signer: in process, and behind the destination service.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    thread,
    time::{Duration, SystemTime},
};

use prometheus_client::{encoding::text::encode, registry::Registry};
use rhumb_destination::{
    grpc::{DestinationClient, ServerAuth, SnapshotStore, serve},
    *,
};
use serde_json::{Value, json};
use tokio::{runtime::Runtime, sync::mpsc};

use crate::{
    Reader, load,
    pki::{P256, Pki},
    runtime,
};

const HOUR: Duration = Duration::from_secs(3600);
const CLUSTER: &str = "
{kind: Node, metadata: {name: here, labels: {topology.kubernetes.io/zone: East-1}}}
---
{kind: Service, metadata: {namespace: shop, name: web}, spec: {selector: {app: web}}}
---
{kind: Service, metadata: {namespace: shop, name: db}, spec: {selector: {app: db}}}
---
{kind: Pod, metadata: {namespace: shop, name: test, labels: {app: web}},
  spec: {nodeName: here, serviceAccountName: web}, status: {podIP: 10.1.0.9}}
---
{kind: Pod, metadata: {namespace: shop, name: far}, spec: {nodeName: there}}
---
{kind: Pod, metadata: {namespace: shop, name: done}, spec: {nodeName: here}, status: {phase: Succeeded}}
---
{kind: Pod, metadata: {namespace: rhumb-system, name: agent, uid: u}, spec: {nodeName: here}}";

fn update(text: &str) -> Update {
    let changes = load(text).unwrap().objects().map(Change::Put).collect();
    let locality_domain = "zones.example".parse().ok();
    Update::Changes { settings: Settings { locality_domain, ..Settings::default() }, changes }
}

/// A request that asks for more than it may have.
fn request() -> Vec<u8> {
    let mut params = rcgen::CertificateParams::new(["bank.example".into()]).unwrap();
    params.distinguished_name.push(rcgen::DnType::CommonName, "bank.example");
    params.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().der().to_vec()
}

fn attach(
    authority: &Authority,
    source: IssuerSource,
) -> Result<(Feed, mpsc::Sender<Update>), String> {
    let (sender, updates) = mpsc::channel(1);
    sender.try_send(update(CLUSTER)).unwrap();
    let feed = runtime().block_on(authority.attach(Feed::without_reports(updates), source));
    Ok((feed.map_err(|error| error.to_string())?, sender))
}

fn folder(folder: PathBuf) -> IssuerSource {
    IssuerSource::Folder { folder, bundle: None }
}

/// An agent's view, and the way into its source.
struct Agent {
    runtime: Runtime,
    reader: Reader,
    source: mpsc::Sender<Update>,
    registry: Registry,
    url: String,
}

impl Agent {
    fn local(issuer: IssuerSource, lifetime: Duration) -> Self {
        let (feed, source) = attach(&Authority::new(lifetime), issuer).unwrap();
        let mut registry = Registry::with_prefix("rhumb");
        feed.signer.register(&mut registry);
        let (runtime, mut reader) = (runtime(), Reader::new(feed));
        reader.until(&runtime, |snapshot| snapshot.objects().count() > 0);
        Self { runtime, reader, source, registry, url: String::new() }
    }

    /// With `guarded`, the service checks tokens, and the link's files are kept there.
    fn remote(guarded: Option<&Pki>) -> Self {
        let (authority, runtime) = (Authority::new(HOUR), runtime());
        let (mut feed, source) = attach(&authority, IssuerSource::Throwaway).unwrap();
        let hub = SnapshotStore::signing_with(authority);
        let guard = guarded.map(|pki| {
            let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
            fs::write(pki.at("ca.crt"), made.cert.pem()).unwrap();
            fs::write(pki.at("token"), "bound").unwrap();
            let identity = (made.cert.pem().into(), made.signing_key.serialize_pem().into());
            ServerAuth { api: runtime.block_on(async { api_server().api().unwrap() }), identity }
        });
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let scheme = if guard.is_some() { "https" } else { "http" };
        let (url, registry) =
            (format!("{scheme}://{}", listener.local_addr().unwrap()), hub.registry());
        hub.apply(feed.updates.blocking_recv().unwrap()).unwrap();
        runtime.spawn(serve(listener, hub.clone(), guard));
        runtime.spawn(async move {
            while let Some(update) = feed.updates.recv().await {
                hub.apply(update).unwrap();
            }
        });
        let file = |name| guarded.map(|pki| pki.at(name));
        let link = DestinationClient::new(&url, file("ca.crt"), file("token")).unwrap();
        let mut reader = Reader::new(link.follow("here").unwrap());
        reader.until(&runtime, |snapshot| snapshot.objects().count() > 0);
        Self { runtime, reader, source, registry, url }
    }

    fn sign(&self, pod: &str, csr: &[u8]) -> Result<Chain, SignError> {
        self.runtime.block_on(self.reader.feed.signer.sign(&pod.into(), csr))
    }

    fn chain(&self) -> Chain {
        self.sign("shop/test", &request()).unwrap()
    }

    fn refusal(&self, pod: &str, csr: &[u8]) -> String {
        let Err(SignError::Refused(reason)) = self.sign(pod, csr) else { panic!("not refused") };
        reason
    }

    fn trust(&self) -> Trust {
        self.reader.settings.trust.clone()
    }

    fn has_metric(&self, line: &str) -> bool {
        let mut text = String::new();
        encode(&mut text, &self.registry).unwrap();
        text.contains(&format!("\nrhumb_signer_{line}\n"))
    }

    fn await_metric(&self, line: &str) {
        let seen = (0..1200).any(|_| {
            thread::sleep(Duration::from_millis(50));
            self.has_metric(line)
        });
        assert!(seen, "{line}");
    }
}

/// Allows everything, and says that the token `bound` is the agent pod's.
fn api_server() -> kube::Access {
    let answer = |mut stream: TcpStream| {
        let mut reader = BufReader::new(&stream);
        let head =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let length = head.filter_map(|l| l.strip_prefix("content-length: ")?.parse().ok()).last();
        let mut review: Value = serde_json::from_reader(reader.take(length.unwrap())).unwrap();
        let extra = json!({"authentication.kubernetes.io/pod-name": ["agent"], "authentication.kubernetes.io/pod-uid": ["u"]});
        let extra = (review["spec"]["token"] == "bound").then_some(extra);
        let user =
            json!({"username": "system:serviceaccount:rhumb-system:rhumb-agent", "extra": extra});
        review["status"] = json!({"allowed": true, "authenticated": true, "user": user});
        write!(stream, "HTTP/1.1 201 \r\nConnection: close\r\n\r\n{review}").unwrap();
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().flatten().for_each(answer));
    kube::Access::at(url.parse().unwrap())
}

#[test]
fn a_certificate_names_the_pod_and_nothing_that_the_request_asked_for() {
    let (agent, pki) = (Agent::remote(None), Pki::new());
    let before = SystemTime::now() - Duration::from_secs(1);
    let chain = agent.chain();
    assert!((before + HOUR..=SystemTime::now() + HOUR).contains(&chain.expires));
    let text = pki.verify(&chain, &agent.trust().roots[0]);
    let names = "URI:spiffe://cluster.local/ns/shop/sa/web, DNS:test.web.shop.any.zones.example, \
        DNS:web.shop.any.zones.example, DNS:test.web.shop.east-1.zones.example, DNS:web.shop.east-1.zones.example\n";
    assert!(text.contains(names) && text.contains("CA:FALSE") && !text.contains("bank"), "{text}");
    let a_minute_ago = before.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs() - 60;
    pki.openssl(&format!("verify -attime {a_minute_ago} -trusted root.pem chain.pem"));

    let mut forged = request();
    *forged.last_mut().unwrap() ^= 1;
    assert!(agent.refusal("shop/test", &forged).contains("signature"));
    assert!(agent.refusal("shop/test", b"junk").contains("PKCS#10"));
    assert!(agent.has_metric("issued_total 1") && agent.has_metric("refused_total 2"));
}

#[test]
fn an_agent_gets_only_the_identities_of_its_own_nodes_running_pods() {
    let pki = Pki::new();
    let agent = Agent::remote(Some(&pki));
    agent.chain();
    assert_eq!(agent.refusal("shop/far", &request()), "pod shop/far is not on node here");
    assert_eq!(agent.refusal("shop/done", &request()), "pod shop/done has finished");
    fs::write(pki.at("token"), "unbound").unwrap();
    assert!(agent.refusal("shop/test", &request()).contains("not bound to a pod"));
    assert!(agent.has_metric("issued_total 1") && agent.has_metric("refused_total 3"));
}

#[test]
fn a_pod_that_the_signer_has_not_seen_yet_is_waited_for() {
    let agent = Agent::local(IssuerSource::Throwaway, HOUR);
    let (name, csr, arrival) = (
        "shop/new".into(),
        request(),
        update("{kind: Pod, metadata: {namespace: shop, name: new}}"),
    );
    let (signed, _) = agent.runtime.block_on(async {
        tokio::join!(biased; agent.reader.feed.signer.sign(&name, &csr), agent.source.send(arrival))
    });
    assert!(Pki::new().verify(&signed.unwrap(), &agent.trust().roots[0]).contains("/sa/default\n"));
    assert_eq!(agent.refusal("shop/never", &csr), "pod shop/never is not known");
}

#[test]
fn issuers_of_every_key_format_work_and_no_certificate_outlasts_one() {
    let pki = Pki::new();
    pki.authority("root", P256, None);
    pki.authority("middle", P256, Some("root"));
    for (key, label) in [
        ("genrsa -traditional -out KEY 2048", "RSA PRIVATE KEY"),
        ("genrsa -out KEY 2048", "BEGIN PRIVATE KEY"),
        (P256, "EC PRIVATE KEY"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384 -out KEY", "BEGIN PRIVATE KEY"),
        ("genpkey -algorithm ed25519 -out KEY", "BEGIN PRIVATE KEY"),
    ] {
        pki.authority("issuer", key, Some("middle"));
        assert!(pki.read("issuer.key").contains(label), "{key}");
        let mount = pki.mount(&["issuer", "middle", "root"], "issuer", "root");
        let agent = Agent::local(folder(mount), 1000 * HOUR);
        let chain = agent.chain();
        assert_eq!(chain.certificates.len(), 3, "{key}");
        assert!(chain.expires <= SystemTime::now() + 48 * HOUR);
        pki.verify(&chain, &agent.trust().roots[0]);
    }
}

#[test]
fn a_bad_issuer_is_refused_with_its_file_and_cause() {
    let pki = Pki::new();
    ["a", "b"].iter().for_each(|name| pki.authority(name, P256, None));
    pki.authority("middle", P256, Some("a"));
    pki.openssl("req -x509 -key a.key -out leaf.crt -subj /CN=x -addext basicConstraints=CA:FALSE");
    fs::write(pki.at("junk.crt"), "junk").unwrap();
    fs::write(pki.at("junk.key"), "junk").unwrap();
    fs::write(pki.at("empty.crt"), "").unwrap();
    for (chain, key, root, want) in [
        ("a", "b", "a", "tls.key\": it is not the key of"),
        ("a", "junk", "a", "tls.key\": no unencrypted PEM private key"),
        ("a", "a", "b", "tls.crt\": it leads to no root in"),
        ("middle", "middle", "empty", "the root is missing"),
        ("a", "a", "junk", "ca.crt\": there is no PEM certificate"),
        ("leaf", "a", "a", "isCA: true"),
    ] {
        let error =
            attach(&Authority::new(HOUR), folder(pki.mount(&[chain], key, root))).unwrap_err();
        assert!(error.contains(want), "{error}");
    }
}

#[test]
fn a_swapped_issuer_signs_only_after_its_root_is_out_and_a_bad_one_never() {
    let pki = Pki::new();
    ["old", "new"].iter().for_each(|name| pki.authority(name, P256, None));
    let mut agent = Agent::local(folder(pki.mount(&["old"], "old", "old")), HOUR);
    let first = agent.trust();
    pki.mount(&["new"], "old", "new");
    agent.await_metric("issuer_faulty 1");
    pki.verify(&agent.chain(), &first.roots[0]);

    pki.mount(&["new"], "new", "new");
    agent.reader.read(&agent.runtime, |reader| reader.settings.trust != first);
    assert_eq!((agent.trust().roots.len(), agent.trust().issuer), (2, first.issuer));
    agent.reader.read(&agent.runtime, |reader| reader.settings.trust.issuer != first.issuer);
    let new_root = agent.trust().roots.into_iter().find(|root| *root != first.roots[0]).unwrap();
    pki.verify(&agent.chain(), &new_root);
    assert_eq!(pki.read("root.pem"), pki.read("new.crt"));
    agent.await_metric("issuer_faulty 0");
}

#[test]
fn a_bundle_holds_two_roots_however_it_was_saved() {
    let pki = Pki::new();
    ["old", "new"].iter().for_each(|name| pki.authority(name, P256, None));
    let text = format!("\u{feff}{}# next\n{}", pki.read("old.crt"), pki.read("new.crt"));
    let pasted = text.replace('\n', " \r\n  ");
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into_bytes(), pasted.into_bytes(), utf16] {
        fs::write(pki.at("bundle"), bytes).unwrap();
        let (folder, bundle) = (pki.mount(&["old"], "old", "old"), Some(pki.at("bundle")));
        assert_eq!(
            Agent::local(IssuerSource::Folder { folder, bundle }, HOUR).trust().roots.len(),
            2
        );
    }
}

#[test]
fn with_no_api_server_other_agents_still_see_what_one_reports() {
    let agent = Agent::remote(None);
    let mut other = Reader::new(
        DestinationClient::new(&agent.url, None, None).unwrap().follow("there").unwrap(),
    );
    let (name, address) = (Name::from("shop/test"), "10.1.0.9".parse().unwrap());
    let pod = agent.reader.snapshot.pod(&name).unwrap();
    let report = |identity| {
        let pods = vec![PodReport { name: name.clone(), uid: pod.uid, status: None, identity }];
        agent.reader.feed.reports.send_replace(Reports { pods, collisions: Vec::new() });
    };
    let peer =
        |reader: &Reader| reader.snapshot.mtls_identity_at(&reader.settings, address).cloned();
    report(pod.identity.clone());
    other.read(&agent.runtime, |reader| peer(reader) == "shop/web".parse().ok());

    let edited = CLUSTER.replace("serviceAccountName: web", "serviceAccountName: next");
    agent.source.try_send(update(&edited)).unwrap();
    other.read(&agent.runtime, |reader| peer(reader) == "shop/next".parse().ok());
    report(None);
    other.read(&agent.runtime, |reader| peer(reader).is_none());
}
