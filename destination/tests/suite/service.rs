//! The destination service and its client, over loopback.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use proptest::prelude::*;
use rhumb_destination::{
    grpc::{DestinationClient, SnapshotStore, serve},
    *,
};
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{
    Reader, runtime,
    world::{self, NODE, world},
};

/// Runs a replica until the runtime is dropped, connections and all.
fn replica(address: SocketAddr, hub: &SnapshotStore) -> (Runtime, SocketAddr) {
    let runtime = runtime();
    let listener = runtime.block_on(TcpListener::bind(address)).unwrap();
    let address = listener.local_addr().unwrap();
    runtime.spawn(serve(listener, hub.clone(), None));
    (runtime, address)
}

pub fn reader(address: SocketAddr) -> Reader {
    Reader::new(
        DestinationClient::new(&format!("http://{address}"), None, None)
            .unwrap()
            .follow(NODE)
            .unwrap(),
    )
}

/// What an agent has once the service has sent it this state.
pub fn relayed(snapshot: &Snapshot, settings: &Settings) -> Reader {
    let (hub, changes) = (SnapshotStore::default(), snapshot.objects().map(Change::Put).collect());
    hub.apply(Update::Changes { settings: settings.clone(), changes }).unwrap();
    let (server, address) = replica(ANY_PORT.into(), &hub);
    let mut reader = reader(address);
    reader.until(&server, |snapshot| snapshot.objects().count() > 0);
    reader
}

fn send(hub: &SnapshotStore, changes: impl IntoIterator<Item = Change>) {
    hub.apply(Update::Changes {
        settings: Settings::default(),
        changes: changes.into_iter().collect(),
    })
    .unwrap();
}

fn slice(name: u32, version: u32) -> Object {
    let endpoint = |n: u32| SliceEndpoint {
        address: n.to_be_bytes().into(),
        uid: Uid(version.into()),
        ready: true,
        draining: false,
        place: Arc::new(Topology {
            node: NODE.into(),
            zone: "east".into(),
            hints: Hints { zones: vec!["east".into()], nodes: Vec::new() },
        }),
    };
    let name = Name::new("default", &format!("s{name}"));
    Object::Slice(Arc::new(EndpointSlice {
        service: name.clone(),
        name,
        ports: Vec::new(),
        endpoints: (0..20).map(endpoint).collect(),
    }))
}

const ANY_PORT: ([u8; 4], u16) = ([127, 0, 0, 1], 0);

#[test]
fn a_subscriber_that_never_reads_holds_up_nobody_and_ends_at_the_final_state() {
    let hub = SnapshotStore::default();
    send(&hub, [Change::Put(slice(0, 0))]);
    let (server, address) = replica(ANY_PORT.into(), &hub);
    let (mut eager, mut idle) = (reader(address), reader(address));
    for reader in [&mut eager, &mut idle] {
        reader.until(&server, |snapshot| snapshot.objects().count() == 1);
    }
    for version in 1..=10_000 {
        send(&hub, [Change::Put(slice(version % 100, version))]);
        if version % 100 == 0 {
            let last = slice(0, version);
            eager.until(&server, |snapshot| snapshot.get(&last.key()).as_ref() == Some(&last));
        }
    }
    idle.until(&server, |snapshot| *snapshot == eager.snapshot);
    assert!(idle.changes < 9_000, "all {} changes were queued for it", idle.changes);
}

#[test]
fn another_replica_costs_the_reader_only_what_differs() {
    let (first, second) = (SnapshotStore::default(), SnapshotStore::default());
    send(&first, (0..500).map(|n| Change::Put(slice(n, 0))));
    send(&second, (1..500).map(|n| Change::Put(slice(n, u32::from(n == 7)))));
    let (server, address) = replica(ANY_PORT.into(), &first);
    let mut reader = reader(address);
    reader.until(&server, |snapshot| snapshot.objects().count() == 500);
    drop(server);
    reader.until_aged(&runtime(), Duration::from_millis(100));
    let (server, _) = replica(address, &second);
    reader.until(&server, |snapshot| snapshot.objects().count() == 499);
    assert_eq!((reader.changes, reader.snapshot.get(&slice(7, 1).key())), (502, Some(slice(7, 1))));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20, ..world::config() })]

    #[test]
    fn an_agent_classifies_as_the_service_does(old in world(), new in world()) {
        let hub = SnapshotStore::default();
        let (server, address) = replica(ANY_PORT.into(), &hub);
        let before: Snapshot = old.objects.into_iter().collect();
        send(&hub, before.objects().map(Change::Put));
        let mut reader = reader(address);
        reader.until(&server, |snapshot| snapshot.objects().count() > 0);
        let after: Snapshot = new.objects.into_iter().chain([slice(99, 0)]).collect();
        hub.apply(Update::Changes { settings: new.settings.clone(), changes: before.changes_to(&after) }).unwrap();
        reader.until(&server, |snapshot| snapshot.get(&slice(99, 0).key()).is_some());

        prop_assert_eq!(&reader.settings, &new.settings);
        let pod = world::CALLER.into();
        let configs = [&reader.snapshot, &after].map(|snapshot| (snapshot, Config::resolve(&new.settings, snapshot)));
        for (target, ..) in world::targets() {
            let [theirs, ours] = configs.each_ref().map(|(snapshot, config)| explain(snapshot, config, Some(&pod), target).unwrap());
            prop_assert_eq!(theirs, ours);
        }
    }
}
