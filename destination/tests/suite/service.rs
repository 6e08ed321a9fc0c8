//! The destination service and its client, over loopback.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use proptest::prelude::*;
use rhumb_destination::{
    grpc::{DestinationClient, SnapshotStore, serve, testing},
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

/// The names in the first batch of an agent on [`NODE`] that has what `known` has, and how many buckets are whole.
fn sent_to_agent_of(known: &SnapshotStore, hub: &SnapshotStore) -> (Vec<String>, usize) {
    let (server, address) = replica(ANY_PORT.into(), hub);
    let request = testing::WatchRequest {
        node: NODE.into(),
        digests: testing::digests(known, NODE),
        ..Default::default()
    };
    server.block_on(async {
        let mut client =
            testing::DestinationClient::connect(format!("http://{address}")).await.unwrap();
        let batch =
            client.watch(request).await.unwrap().into_inner().message().await.unwrap().unwrap();
        assert!(batch.position.is_some() && !batch.snapshot);
        let names = batch
            .put
            .into_iter()
            .map(|put| <testing::Object as prost::Message>::decode(put).unwrap().name)
            .chain(batch.delete.into_iter().map(|key| key.name));
        (names.collect(), batch.whole_buckets.len())
    })
}

#[test]
fn an_agent_from_another_replica_is_sent_what_it_missed_and_no_snapshot() {
    let namespace = |n: u32| {
        Object::Namespace(Arc::new(Namespace {
            name: format!("n{n}").as_str().into(),
            ..Namespace::default()
        }))
    };
    let [first, second, restarted] = [(); 3].map(|()| SnapshotStore::default());
    for hub in [&first, &second] {
        send(hub, (0..20_000).map(namespace).chain([slice(1, 0)]).map(Change::Put));
    }
    assert_eq!(sent_to_agent_of(&first, &second), (Vec::new(), 0));
    send(&second, [Change::Delete(namespace(7).key())]);
    assert_eq!(sent_to_agent_of(&first, &second), (vec!["n7".into()], 0));

    // One that has not seen the change happen sends the rest of that object's bucket.
    send(
        &restarted,
        (0..20_000).filter(|n| *n != 7).map(namespace).chain([slice(1, 0)]).map(Change::Put),
    );
    let (names, whole_buckets) = sent_to_agent_of(&first, &restarted);
    assert!(whole_buckets == 1 && names.len() < 50, "{names:?}");
}

#[test]
fn agents_that_stall_in_their_snapshots_do_not_keep_another_from_its_own() {
    let hub = SnapshotStore::default();
    send(&hub, (0..6000).map(|n| Change::Put(slice(n, 0))));
    let (server, address) = replica(ANY_PORT.into(), &hub);
    let stall = async |_| {
        let channel = tonic::transport::Endpoint::new(format!("http://{address}")).unwrap();
        let channel = channel.initial_stream_window_size(1024).connect().await.unwrap();
        testing::DestinationClient::new(channel)
            .watch(testing::WatchRequest::default())
            .await
            .unwrap()
    };
    let _stalled: Vec<_> = (0..20).map(|n| server.block_on(stall(n))).collect();
    reader(address).until(&server, |snapshot| snapshot.objects().count() == 6000);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20, ..world::config() })]

    #[test]
    fn an_agent_that_moves_has_what_a_new_agent_would(old in world(), new in world(), has_seen_it: bool) {
        let before: Snapshot = old.objects.into_iter().collect();
        let after: Snapshot = new.objects.into_iter().chain([slice(99, 0)]).collect();
        let (first, second) = (SnapshotStore::default(), SnapshotStore::default());
        send(&first, before.objects().map(Change::Put));
        let start = if has_seen_it { before.clone() } else { Snapshot::default() };
        send(&second, start.objects().map(Change::Put));
        send(&second, start.changes_to(&after));
        let (server, address) = replica(ANY_PORT.into(), &first);
        let mut moved = reader(address);
        moved.until(&server, |snapshot| snapshot.objects().count() > 0);
        drop(server);
        let (server, _) = replica(address, &second);
        moved.until(&server, |snapshot| snapshot.get(&slice(99, 0).key()).is_some());
        prop_assert_eq!(moved.snapshot, relayed(&after, &Settings::default()).snapshot);
    }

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
