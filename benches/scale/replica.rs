//! A replica of the destination service in a process of its own, so that its memory can be read.
//!
//! It is the real store and gRPC server on one thread, as in `rhumb destination`. It has no TLS, and lines on its
//! standard input stand in for the API server's watches.

use std::{
    io::{BufRead, BufReader, Write},
    net::{IpAddr, Ipv4Addr},
    ops::Range,
    process::Stdio,
    sync::Arc,
    thread,
};

use rhumb_destination::{
    Change, EndpointSlice, Node, Object, Pod, PodDetails, Settings, SliceEndpoint, Topology, Trust,
    Uid, Update,
    grpc::{SnapshotStore, serve},
};
use rhumb_fixtures::objects::{name, service, slice};
use rhumb_policy::Identity;
use rhumb_sandbox::{Host, Process, Result};

use crate::Plan;

const PODS_PER_NODE: u32 = 30;
const PODS_PER_SERVICE: u32 = 15;

/// A made-up cluster of this many nodes.
#[derive(Clone, Copy)]
pub struct Model(pub u32);

pub struct Replica {
    pub process: Process,
    pub url: String,
}

impl Replica {
    pub fn start(plan: &Plan, host: &Host, Model(nodes): Model) -> Result<Self> {
        let mut command = plan.cpus.proxy(1, std::env::current_exe()?);
        let command =
            command.arg(format!("--replica={nodes}")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut process, mut url) = (host.spawn(command)?, String::new());
        BufReader::new(process.0.stdout.take().ok_or("no output")?).read_line(&mut url)?;
        Ok(Self { process, url: url.trim().into() })
    }

    /// Has it make these [changes](Model::change), as one update.
    pub fn change(&self, Range { start, end }: Range<u32>) -> Result<()> {
        Ok(writeln!(self.process.0.stdin.as_ref().ok_or("no input")?, "{start} {end}")?)
    }
}

/// The replica's own `main`.
pub fn run(nodes: u32) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener =
        runtime.block_on(async { tokio::net::TcpListener::bind("127.0.0.1:0").await })?;
    let store = Model(nodes).store()?;
    println!("http://{}", listener.local_addr()?);
    let serving = serve(listener, store.clone(), None);
    thread::spawn(move || runtime.block_on(serving));
    for line in std::io::stdin().lines() {
        let line = line?;
        let (start, end) = line.split_once(' ').ok_or("expected two numbers")?;
        Model(nodes).change(&store, start.parse()?..end.parse()?)?;
    }
    Ok(())
}

pub fn node_name(n: u32) -> String {
    format!("aks-pool-12345678-vmss{n:06}")
}

impl Model {
    pub fn store(self) -> Result<SnapshotStore> {
        let node = |n| {
            let addresses = vec![Ipv4Addr::from(0x0ae0_0000 + n).into()];
            Object::Node(Arc::new(Node {
                name: node_name(n).as_str().into(),
                addresses,
                ..Node::default()
            }))
        };
        let deployment = |n| {
            let pods = (0..PODS_PER_SERVICE).map(move |i| self.pod(n, i, 0));
            pods.chain([
                service(&name(n), Ipv4Addr::from(0x0a00_0100 + n).into()),
                self.slice(n, 0),
            ])
        };
        let store = SnapshotStore::default();
        put(&store, (0..self.0).map(node).chain((0..self.services()).flat_map(deployment)))?;
        Ok(store)
    }

    /// Change number `n` replaces one pod of a Service, and so changes that pod and a slice.
    pub fn change(self, store: &SnapshotStore, numbers: Range<u32>) -> Result<()> {
        let objects = |n: u32| {
            [self.pod(n % self.services(), 0, n + 1), self.slice(n % self.services(), n + 1)]
        };
        put(store, numbers.flat_map(objects))
    }

    fn services(self) -> u32 {
        self.0 * PODS_PER_NODE / PODS_PER_SERVICE
    }

    /// A pod's address, UID and node. Only a Service's first pod has versions.
    fn place(self, service: u32, index: u32, version: u32) -> (IpAddr, Uid, String) {
        let number = service * PODS_PER_SERVICE + index;
        let uid = Uid(u64::from(number) << 32 | u64::from(if index == 0 { version } else { 0 }));
        (Ipv4Addr::from(0x0a80_0000 + number).into(), uid, node_name(number % self.0))
    }

    fn pod(self, service: u32, index: u32, version: u32) -> Object {
        let (address, uid, node) = self.place(service, index, version);
        let labels =
            [("app", name(service).local()), ("pod-template-hash", "5568c4b894"), ("team", "shop")]
                .map(|(key, value)| (key.into(), value.into()));
        let details = PodDetails {
            node: node.into(),
            labels: labels.into(),
            status: Some("enrolled".into()),
            ..PodDetails::default()
        };
        Object::Pod(Arc::new(Pod {
            name: format!("{}-5568c4b894-r4t{index:02}", name(service)).as_str().into(),
            uid,
            addresses: [address].into(),
            identity: Identity::new(name(service).namespace(), "default").ok(),
            accepts_mtls: true,
            details: Some(details.into()),
            ..Pod::default()
        }))
    }

    fn slice(self, service: u32, version: u32) -> Object {
        let endpoint = |index| {
            let (address, uid, node) = self.place(service, index, version);
            let place = Arc::new(Topology {
                node: node.into(),
                zone: "eastus-1".into(),
                ..Topology::default()
            });
            SliceEndpoint { address, uid, ready: true, draining: false, place }
        };
        match slice(&name(service), std::iter::empty()) {
            Object::Slice(empty) => {
                let endpoints = (0..PODS_PER_SERVICE).map(endpoint).collect();
                Object::Slice(Arc::new(EndpointSlice { endpoints, ..Arc::unwrap_or_clone(empty) }))
            }
            other => other,
        }
    }
}

fn put(store: &SnapshotStore, objects: impl Iterator<Item = Object>) -> Result<()> {
    // As large as a real root certificate.
    let settings = Settings {
        trust: Trust { roots: vec![vec![0; 450].into()], issuer: 1 },
        ..Settings::default()
    };
    Ok(store.apply(Update::Changes { settings, changes: objects.map(Change::Put).collect() })?)
}
