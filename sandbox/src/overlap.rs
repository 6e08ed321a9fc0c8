//! The problem that rhumb solves, ready built.
//!
//! It is a cluster whose Service range overlaps an on-prem network. The demo and most end-to-end tests
//! start from it.

use std::{net::SocketAddr, sync::Arc, thread};

use crate::{Answer, Cluster, Host, KubeProxy, Result, Server, Service, Transport, twin};

/// The on-prem network, as `--exclude-cidr` takes it.
pub const EXCLUDED: &str = "10.0.121.0/24,fd00::121:0/112";

/// The ClusterIP and port of the Service `web`.
pub const WEB: ([u8; 4], u16) = ([10, 0, 1, 1], 80);

/// One way in which an on-prem address can meet the Service range.
#[derive(Clone, Copy, Debug)]
pub struct Cell {
    /// What the cluster takes the address for.
    pub what: &'static str,
    /// The address.
    pub address: [u8; 4],
    /// The port.
    pub port: u16,
}

/// All four ways. The on-prem host listens at each.
pub const CELLS: [Cell; 4] = [
    Cell { what: "foo's ClusterIP, same port", address: [10, 0, 121, 215], port: 80 },
    Cell { what: "foo's ClusterIP, other port", address: [10, 0, 121, 215], port: 8080 },
    Cell { what: "unallocated", address: [10, 0, 121, 216], port: 80 },
    Cell { what: "a Service with no endpoints", address: [10, 0, 121, 217], port: 80 },
];

/// A cluster whose Services `foo` and `empty` have on-prem addresses, and whose `web` has five pods.
#[derive(Debug)]
pub struct Overlap {
    /// The cluster.
    pub cluster: Cluster,
    /// The pod `shop/test`, which is there to be enrolled.
    pub client: Host,
    /// The pod `shop/plain`, which is there not to be.
    pub plain: Host,
    /// The pods of `web`, and their servers `web-0` to `web-4` on port 80.
    pub web: Vec<(Host, Arc<Server>)>,
}

impl Overlap {
    /// Builds it, and starts its servers.
    pub fn new(mode: KubeProxy) -> Result<Self> {
        let mut cluster = Cluster::new(mode)?;
        let (client, plain) = (cluster.pod("shop/test")?, cluster.pod("shop/plain")?);
        let contested: Vec<_> = (215..=217)
            .flat_map(|n| twin([10, 0, 121, n]))
            .chain(cluster.onprem.addresses)
            .collect();
        Server::start(&cluster.onprem, "on-prem", &contested, &[80, 8080])?;
        let mut backend = |name: &str| {
            let pod = cluster.pod(&format!("default/{name}"))?;
            let server = Server::start(&pod, name, &pod.addresses, &[80])?;
            Ok((pod, server))
        };
        let (shadowed, _) = backend("foo")?;
        let web = (0..5).map(|i| backend(&format!("web-{i}"))).collect::<Result<Vec<_>>>()?;
        cluster.services = vec![
            Service::new("foo", (CELLS[0].address, 80), [&shadowed]),
            Service::new("empty", (CELLS[3].address, 80), []),
            Service::new("web", WEB, web.iter().map(|(pod, _)| pod)),
        ];
        cluster.publish()?;
        Ok(Self { cluster, client, plain, web })
    }
}

impl Host {
    /// Dials all the [`CELLS`] at once. `family` is 0 for IPv4, and 1 for IPv6.
    pub fn ask_cells(&self, transport: Transport, family: usize) -> [Answer; 4] {
        thread::scope(|scope| {
            let target = |cell: Cell| SocketAddr::new(twin(cell.address)[family], cell.port);
            let asking = CELLS.map(|cell| scope.spawn(move || self.ask(transport, target(cell))));
            asking.map(|thread| thread.join().unwrap_or(Answer::Failed("panicked".into())))
        })
    }
}
