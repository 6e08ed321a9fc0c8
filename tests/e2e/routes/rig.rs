//! Two callers in different namespaces, some echo servers, and Services over them.

use std::{
    net::{SocketAddr, TcpListener},
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Request, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Process, Service, scaled_timeout, seal};
use tokio::runtime::Handle;

use super::echo::{Echoes, Seen, header};
use crate::{
    pki::Issuer,
    support::{applied, eventually, listen, metric, rhumb},
};

pub type Address = ([u8; 4], u16);

/// Over the pods `v1` and `v2`.
pub const ECHO: Address = ([10, 0, 3, 1], 80);
pub const V1: Address = ([10, 0, 3, 2], 80);
pub const V2: Address = ([10, 0, 3, 3], 80);
/// It has no selector and no endpoints.
pub const FRONT: Address = ([10, 0, 3, 4], 80);
/// Over `v1`, with the ports `web` (80), `admin` (9000), `tcp-db` (9001) and `other` (9002).
pub const PORTS: [u8; 4] = [10, 0, 3, 9];
/// Where the test plays the server itself, in `v1` or in `v2`. The Service `raw` leads to the first, and `raw2`
/// to the second.
pub const RAW: Address = ([10, 0, 3, 6], 7000);
pub const DESTINATION: &str = "http://10.224.90.11:8443";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    Http1,
    Http2,
}

pub const VERSIONS: [Version; 2] = [Version::Http1, Version::Http2];

pub struct Rig {
    pub cluster: Cluster,
    /// In the Services' namespace.
    pub local: Host,
    /// In the namespace `shop`.
    pub remote: Host,
    /// `v1`, `v2` and `copy`.
    pub servers: [Host; 3],
    pub echoes: Arc<Echoes>,
    pub agent: Agent,
    destination: Option<Process>,
    runtime: Handle,
}

/// One connection.
pub struct Client<'a> {
    sender: Sender,
    to: SocketAddr,
    rig: &'a Rig,
}

enum Sender {
    Http1(conn::http1::SendRequest<Full<Bytes>>),
    Http2(conn::http2::SendRequest<Full<Bytes>>),
}

#[derive(Debug)]
pub struct Reply {
    /// Zero if no head came.
    pub status: u16,
    /// With the trailers.
    pub headers: HeaderMap,
    /// None if it was cut off.
    pub body: Option<String>,
    /// Each time that a server saw the request.
    pub seen: Vec<Seen>,
    pub id: String,
}

/// Runs a test for each HTTP version, with and without mTLS, under these routes.
pub fn in_every_setup(routes: &[String], test: impl Fn(&Rig, Version)) {
    for has_mtls in [false, true] {
        let rig = Rig::start(has_mtls, routes);
        for version in VERSIONS {
            println!("{version:?}, mTLS: {has_mtls}");
            test(&rig, version);
        }
        if rig.metric("rhumb_requests_total") > 0 {
            assert_eq!(rig.metric("rhumb_handshakes_total") > 0, has_mtls);
        }
    }
}

/// An HTTPRoute of the namespace `default`, for every port of a Service there.
pub fn route(parent: &str, rules: &str) -> String {
    object("HTTPRoute", &format!("name: {parent}"), &format!("name: {parent}"), rules)
}

/// A route with these fields in its metadata and in its one parent.
pub fn object(kind: &str, metadata: &str, parent: &str, rules: &str) -> String {
    format!(
        "{{apiVersion: gateway.networking.k8s.io/v1, kind: {kind}, metadata: {{{metadata}}},
          spec: {{parentRefs: [{{group: '', kind: Service, {parent}}}], rules: [{rules}]}}}}"
    )
}

/// The `backendRefs` field for one Service.
pub fn to(service: &str) -> String {
    format!("backendRefs: [{{name: {service}, port: 80}}]")
}

/// The `matches` field for one prefix.
pub fn under(prefix: &str) -> String {
    format!("matches: [{{path: {{value: {prefix}}}}}]")
}

impl Rig {
    /// With mTLS, the mode is strict and the routes come through a destination service.
    pub fn start(has_mtls: bool, routes: &[String]) -> Self {
        Self::start_with(rhumb(), has_mtls, routes)
    }

    pub fn start_with(agent: Command, has_mtls: bool, routes: &[String]) -> Self {
        seal().unwrap();
        let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
        let [local, remote] =
            ["default/local", "shop/remote"].map(|name| cluster.pod(name).unwrap());
        let names = ["v1", "v2", "copy"];
        let servers = names.map(|name| cluster.pod(&format!("default/{name}")).unwrap());
        let [v1, v2, copy] = &servers;
        cluster.services = vec![
            Service::new("echo", ECHO, [v1, v2]),
            Service::new("v1", V1, [v1]),
            Service::new("v2", V2, [v2]),
            Service::new("front", FRONT, []),
            Service::new("copy", ([10, 0, 3, 5], 80), [copy]),
            Service::new("raw", RAW, [v1]),
            Service::new("raw2", ([10, 0, 3, 7], RAW.1), [v2]),
        ];
        cluster.publish().unwrap();
        cluster.write_manifest("ports.yaml", &with_ports(v1, "")).unwrap();
        cluster.write_manifest("routes.yaml", &documents(routes)).unwrap();

        let (runtime, echoes) = (background_runtime(), Arc::<Echoes>::default());
        for (name, host) in names.into_iter().zip(&servers) {
            runtime.spawn(echoes.clone().serve(name, listen(host, 80)));
        }
        let destination = has_mtls.then(|| {
            let mut command = rhumb();
            command.args(["destination", "--listen=0.0.0.0:8443", "--mtls=strict", "--manifests"]);
            command.arg(cluster.manifests()).arg(Issuer::new(&cluster, "mesh").flag());
            cluster.node.spawn(command.stderr(Stdio::null())).unwrap()
        });
        let agent =
            start_agent(agent, &cluster, [&local, &remote], has_mtls.then_some(&servers), &[]);
        let rig = Self { cluster, local, remote, servers, echoes, agent, destination, runtime };
        eventually("the servers are announced", || {
            // The last release has no such metric, so a call has to show it.
            !has_mtls
                || rig.metric("rhumb_mtls_addresses") == 10
                || rig.agent_is_released() && rig.reaches_both()
        });
        rig
    }

    /// Starts a second agent for the same pods.
    pub fn second_agent(&self) -> Agent {
        self.second_agent_with(&[])
    }

    pub fn second_agent_with(&self, flags: &[&str]) -> Agent {
        let servers = self.destination.as_ref().map(|_| &self.servers);
        start_agent(rhumb(), &self.cluster, [&self.local, &self.remote], servers, flags)
    }

    /// Replaces the routes with others, and waits until the agent has them.
    pub fn set_routes(&self, routes: &[String]) {
        applied(&self.agent, &self.cluster, || {
            self.cluster.write_manifest("routes.yaml", &documents(routes)).unwrap()
        });
    }

    /// Gives the Service at [`PORTS`] these annotations.
    pub fn annotate(&self, annotations: &str) {
        let manifest = with_ports(&self.servers[0], annotations);
        applied(&self.agent, &self.cluster, || {
            self.cluster.write_manifest("ports.yaml", &manifest).unwrap()
        });
    }

    pub fn metric(&self, series: &str) -> u64 {
        metric(&self.agent, &self.cluster, series)
    }

    pub fn listen(&self, server: usize) -> TcpListener {
        listen(&self.servers[server], RAW.1)
    }

    /// A connection from the pod in the Services' namespace.
    pub fn client(&self, version: Version, to: impl Into<SocketAddr>) -> Client<'_> {
        self.client_in(&self.local, version, to)
    }

    pub fn client_in(&self, pod: &Host, version: Version, to: impl Into<SocketAddr>) -> Client<'_> {
        let to = to.into();
        let stream = pod.connect(to).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream.set_nodelay(true).unwrap();
        let sender = self.runtime.block_on(async {
            let io = TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap());
            match version {
                Version::Http1 => {
                    let (sender, driver) = conn::http1::handshake(io).await.unwrap();
                    tokio::spawn(driver);
                    Sender::Http1(sender)
                }
                Version::Http2 => {
                    let (sender, driver) =
                        conn::http2::handshake(TokioExecutor::new(), io).await.unwrap();
                    tokio::spawn(driver);
                    Sender::Http2(sender)
                }
            }
        });
        Client { sender, to, rig: self }
    }

    fn agent_is_released(&self) -> bool {
        !self.agent.get(&self.cluster, "/metrics").unwrap().1.contains("rhumb_mtls_addresses")
    }

    fn reaches_both(&self) -> bool {
        [V1, V2]
            .into_iter()
            .all(|to| self.local.http(to).and_then(|mut client| client.get("/")).is_ok())
    }
}

impl Client<'_> {
    pub fn get(&mut self, target: &str) -> Reply {
        self.send(&format!("GET {target}"), &[], b"")
    }

    /// A GET with these `name: value` lines.
    pub fn get_with(&mut self, target: &str, headers: &[&str]) -> Reply {
        self.send(&format!("GET {target}"), headers, b"")
    }

    /// A gRPC call with one empty message.
    pub fn call(&mut self, method: &str, headers: &[&str]) -> Reply {
        self.send(
            &format!("POST {method}"),
            &[&["content-type: application/grpc"], headers].concat(),
            &[0; 5],
        )
    }

    /// `line` is the method and the target. The host is `echo`, unless `headers` has another.
    pub fn send(&mut self, line: &str, headers: &[&str], body: &[u8]) -> Reply {
        let ((method, target), id) = (line.split_once(' ').unwrap(), fastrand::u64(..).to_string());
        let (hosts, headers): (Vec<_>, Vec<_>) = headers
            .iter()
            .map(|line| line.split_once(": ").unwrap())
            .partition(|(name, _)| *name == "host");
        let host = hosts
            .first()
            .map_or(format!("echo:{}", self.to.port()).replace(":80", ""), |host| host.1.into());
        let request = headers
            .into_iter()
            .fold(Request::builder(), |all, (name, value)| all.header(name, value));
        let (request, body) = (request.method(method).header("id", &id), Full::from(body.to_vec()));
        let exchange = async {
            let response = match &mut self.sender {
                Sender::Http1(sender) => {
                    sender.ready().await.ok()?;
                    sender
                        .send_request(request.uri(target).header("host", host).body(body).unwrap())
                        .await
                }
                Sender::Http2(sender) => {
                    sender
                        .send_request(
                            request.uri(format!("http://{host}{target}")).body(body).unwrap(),
                        )
                        .await
                }
            };
            let (mut head, body) = response.ok()?.into_parts();
            let body = body.collect().await.ok();
            head.headers.extend(
                body.as_ref().and_then(|body| body.trailers().cloned()).unwrap_or_default(),
            );
            Some((
                head.status.as_u16(),
                head.headers,
                body.map(|body| String::from_utf8(body.to_bytes().into()).unwrap()),
            ))
        };
        let limited =
            async { tokio::time::timeout(scaled_timeout(Duration::from_secs(20)), exchange).await };
        let answered = self.rig.runtime.block_on(limited);
        let (status, headers, body) =
            answered.unwrap_or_else(|_| panic!("{line} hung")).unwrap_or_default();
        Reply { status, headers, body, seen: self.rig.echoes.with_id(&id), id }
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> String {
        header(&self.headers, name)
    }

    /// The pod that answered, or else the agent's own status.
    pub fn who(&self) -> String {
        Some(self.header("pod")).filter(|pod| !pod.is_empty()).unwrap_or(self.status.to_string())
    }

    /// A header as the first server saw it.
    pub fn sent(&self, name: &str) -> String {
        header(&self.seen[0].headers, name)
    }
}

fn start_agent(
    command: Command,
    cluster: &Cluster,
    callers: [&Host; 2],
    servers: Option<&[Host; 3]>,
    more_flags: &[&str],
) -> Agent {
    let pods: Vec<_> = callers.into_iter().chain(servers.into_iter().flatten()).collect();
    let flags = ["--workers=1", "--drain-seconds=60", "--destination", DESTINATION];
    let flags = [&flags[..if servers.is_some() { 4 } else { 2 }], more_flags].concat();
    Agent::start(command, cluster, &pods, &flags).unwrap()
}

fn documents(routes: &[String]) -> String {
    format!("# Routes\n{}", routes.join("\n---\n"))
}

fn with_ports(pod: &Host, annotations: &str) -> String {
    let ports = |numbers: [u16; 4]| {
        let named = ["web", "admin", "tcp-db", "other"].into_iter().zip(numbers);
        Vec::from_iter(named.map(|(name, port)| format!("{{name: {name}, port: {port}}}")))
            .join(", ")
    };
    format!(
        "{{apiVersion: v1, kind: Service, metadata: {{name: ports, annotations: {{{annotations}}}}},
          spec: {{clusterIP: {}, ports: [{}]}}}}\n---
{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {{name: ports, labels: {{kubernetes.io/service-name: ports}}}},
          ports: [{}], endpoints: [{{addresses: [{}]}}]}}",
        std::net::Ipv4Addr::from(PORTS),
        ports([80, 9000, 9001, 9002]),
        ports([80, 80, 80, RAW.1]),
        pod.addresses[0],
    )
}

/// A runtime that a thread of its own drives, so that the servers answer while the test blocks.
pub fn background_runtime() -> Handle {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
}
