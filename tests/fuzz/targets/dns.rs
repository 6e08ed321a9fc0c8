//! DNS, as a query and as a reply: only addresses change, and what is made up is DNS that fits.

#![no_main]

use std::{fs, sync::LazyLock};

use hickory_proto::op::Message;
use rhumb_destination::{Config, QueryAction, Resolver, Settings, Snapshot, failure, manifests};

const CLUSTER: &str = "
{kind: Service, metadata: {name: foo}, spec: {clusterIPs: [10.0.121.215, 'fd00::121:215'], ports: [{name: web, port: 80}]}}
---
{kind: Service, metadata: {name: web}, spec: {clusterIP: 10.0.1.1, ports: [{port: 80}]}}
---
{kind: EndpointSlice, metadata: {name: foo, labels: {kubernetes.io/service-name: foo}}, addressType: IPv4,
 ports: [{name: web, port: 80}], endpoints: [{addresses: [10.224.81.2], zone: a}]}
";

static WORLD: LazyLock<(Snapshot, Config)> = LazyLock::new(|| {
    let cidrs = |texts: [&str; 2]| texts.map(|text| text.parse().unwrap()).into();
    let settings = Settings {
        service_cidrs: cidrs(["10.0.0.0/16", "fd00::/96"]),
        exclude: cidrs(["10.0.121.0/24", "fd00::121:0/112"]),
        external_domains: vec!["onprem".parse().unwrap()],
        locality_domain: Some("mesh".parse().unwrap()),
        ..Settings::default()
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, CLUSTER).unwrap();
    manifests::load(file.path(), &settings).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let resolver = Resolver { snapshot: &WORLD.0, config: &WORLD.1, pod: None };
    let answers = |reply: &[u8]| {
        assert_eq!(reply[..2], bytes[..2], "the id is kept");
        let limit = Message::from_vec(bytes).unwrap().max_payload().max(512);
        assert!(reply.len() <= limit.into());
    };
    match resolver.question(bytes, true) {
        QueryAction::Forward => {}
        QueryAction::Answered(reply) => {
            Message::from_vec(&reply).unwrap();
            answers(&reply);
        }
        QueryAction::Mapped(query) => {
            Resolver::unmap(bytes, &query, true).inspect(|reply| answers(reply));
        }
    }
    failure(bytes).inspect(|reply| assert_eq!(reply[..2], bytes[..2]));

    let mut reply = bytes.to_vec();
    let found = resolver.rewrite(&mut reply);
    assert_eq!(found.aliased, reply != bytes);
    assert!(!(found.unsure && found.aliased));
    for collision in found.collisions {
        assert!(!collision.to_string().contains(char::is_control));
    }
    let mut again = reply.clone();
    resolver.rewrite(&mut again);
    assert!(!found.aliased || again[..12] == bytes[..12], "the header is kept");
    if let (Ok(before), Ok(after)) = (Message::from_vec(bytes), Message::from_vec(&reply)) {
        assert_eq!(before.queries, after.queries);
        for (old, new) in before.answers.iter().zip(&after.answers) {
            assert_eq!((old.record_type(), old.ttl), (new.record_type(), new.ttl));
        }
    }
});
