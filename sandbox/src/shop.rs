//! A small shop with one of each kind of call, for the dashboard's demo and for tests.
//!
//! ```text
//! on-prem ─▶ traefik ─▶ front ─▶ api ─▶ db ◀─ report
//!                     billing ──▶ └──▶ bar.onprem
//! ```
//!
//! Traefik dials the front end's pods by their addresses. `billing` is not enrolled. The Service `foo` has the
//! address of `bar.onprem`.

use std::{sync::Arc, time::Duration};

use crate::{CELLS, Cluster, Host, HttpClient, KubeProxy, Result, Server, Service};

const NAMES: [(&str, [u8; 4]); 2] =
    [("bar.onprem", CELLS[0].address), ("mail.example.com", [10, 1, 0, 2])];

/// The shop, with its servers running.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shop {
    /// The cluster.
    pub cluster: Cluster,
    /// The pod of `ingress/deploy/traefik`.
    pub traefik: Host,
    /// The pods of `shop/deploy/front`, and their servers.
    pub front: Vec<(Host, Arc<Server>)>,
    /// Those of `shop/deploy/api`.
    pub api: Vec<(Host, Arc<Server>)>,
    /// The pod of `shop/sts/db`.
    pub db: Host,
    /// The pod of `shop/cronjob/report`.
    pub report: Host,
    /// The pod of `legacy/deploy/billing`.
    pub billing: Host,
}

impl Shop {
    /// The port of Traefik's and the front end's pods.
    pub const HTTP_PORT: u16 = 8000;
    /// The Service `shop/api`.
    pub const API: ([u8; 4], u16) = ([10, 0, 4, 2], 8080);
    /// The Service `shop/db`, whose port is declared as TCP.
    pub const DB: ([u8; 4], u16) = ([10, 0, 4, 3], 5432);

    /// Builds it. The process must be [sealed](crate::seal()).
    pub fn new() -> Result<Self> {
        let mut cluster = Cluster::new(KubeProxy::Iptables)?;
        let mut serving = |namespace, kind, name, suffixes: &[&str], port| {
            let start = |suffix: &&str| {
                let pod = cluster.workload_pod(namespace, kind, name, suffix)?;
                let server = Server::start(&pod, name, &pod.addresses, &[port])?;
                Ok((pod, server))
            };
            suffixes.iter().map(start).collect::<Result<Vec<_>>>()
        };
        let (traefik, _) =
            serving("ingress", "Deployment", "traefik", &["x2k4q"], Self::HTTP_PORT)?.remove(0);
        let front = serving("shop", "Deployment", "front", &["gxwr8", "vlrkh"], Self::HTTP_PORT)?;
        let api = serving("shop", "Deployment", "api", &["2xzl6", "m7tbn"], Self::API.1)?;
        let (db, _) = serving("shop", "StatefulSet", "db", &["0"], Self::DB.1)?.remove(0);
        let report = cluster.workload_pod("shop", "CronJob", "report", "q9d5w")?;
        let billing = cluster.workload_pod("legacy", "Deployment", "billing", "c4hjs")?;
        cluster.services = vec![
            Service::new(
                "shop/front",
                ([10, 0, 4, 1], Self::HTTP_PORT),
                front.iter().map(|(pod, _)| pod),
            ),
            Service::new("shop/api", Self::API, api.iter().map(|(pod, _)| pod)),
            Service { port_name: "tcp-db".into(), ..Service::new("shop/db", Self::DB, [&db]) },
            Service::new("foo", (CELLS[0].address, 80), [&billing]),
        ];
        cluster.publish()?;
        Server::start(
            &cluster.onprem,
            "on-prem",
            &NAMES.map(|(_, address)| address.into()),
            &[80, 587],
        )?;
        cluster.onprem.serve_names(&NAMES)?;
        Ok(Self { cluster, traefik, front, api, db, report, billing })
    }

    /// Every pod but `billing`.
    pub fn enrolled(&self) -> Vec<&Host> {
        let servers = self.front.iter().chain(&self.api).map(|(pod, _)| pod);
        servers.chain([&self.traefik, &self.db, &self.report]).collect()
    }

    /// A connection to the database from each pod of the API, each of which has been used.
    pub fn open_pool(&self) -> Result<Vec<HttpClient>> {
        let open = |(pod, _): &(Host, _)| {
            let mut connection = pod.http(Self::DB)?;
            connection.get("/")?;
            Ok(connection)
        };
        self.api.iter().map(open).collect()
    }

    /// Makes one of each call. The front end's last pod fails its checkout if `is_failing`.
    pub fn call_everything(&self, is_failing: bool) -> Result<()> {
        let onprem = &self.cluster.onprem;
        onprem.http((self.traefik.addresses[0], Self::HTTP_PORT))?.get("/")?;
        for (index, (pod, server)) in self.front.iter().enumerate() {
            let mut from_traefik = self.traefik.http((pod.addresses[0], Self::HTTP_PORT))?;
            for path in ["/", "/products/1042", "/products/77"] {
                from_traefik.get(path)?;
            }
            let fails = is_failing && index + 1 == self.front.len();
            server.behave(Duration::from_millis(12), if fails { 503 } else { 200 });
            from_traefik.get("/checkout?card=4111")?;
            server.behave(Duration::ZERO, 200);
            let mut to_api = pod.http(Self::API)?;
            to_api.get("/v1/items/7")?;
            to_api.get("/v1/orders")?;
        }
        self.billing.http(Self::API)?.get("/v1/invoices")?;
        self.report.http(Self::DB)?.get("/")?;
        for (pod, name, port) in
            [(&self.api[0].0, "bar.onprem", 80), (&self.report, "mail.example.com", 587)]
        {
            pod.http((pod.look_up(name, onprem)?, port))?.get("/")?;
        }
        Ok(())
    }
}
