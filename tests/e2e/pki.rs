//! Certificates made by openssl, and two enrolled pods to try them on.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::Command,
    sync::Arc,
    time::Duration,
};

use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Server, Service, seal};
use serde_json::Value;

use crate::support::{APP, applied, metric, rhumb};

/// A folder as cert-manager writes a Secret.
pub struct Issuer(pub PathBuf);

impl Issuer {
    pub fn new(cluster: &Cluster, name: &str) -> Self {
        Self::on_curve(cluster, name, "P-256")
    }

    pub fn on_curve(cluster: &Cluster, name: &str, curve: &str) -> Self {
        let new_key = NEW_KEY.replace("P-256", curve);
        let issuer = Self(cluster.scratch.path().join(name));
        fs::create_dir(&issuer.0).unwrap();
        issuer
            .openssl(&format!("req -x509 {new_key} -keyout tls.key -out tls.crt -subj /CN={name}"));
        fs::copy(issuer.0.join("tls.crt"), issuer.0.join("ca.crt")).unwrap();
        issuer
    }

    pub fn flag(&self) -> String {
        format!("--issuer={}", self.0.display())
    }

    /// The flags that make openssl present a certificate of the namespace's default account.
    pub fn presenting(&self, namespace: &str, days: i32) -> Vec<String> {
        let name = format!("{namespace}{days}");
        let uri = format!("spiffe://cluster.local/ns/{namespace}/sa/default");
        self.openssl(&format!(
            "req {NEW_KEY} -keyout {name}.key -out {name}.csr -subj /CN=leaf -addext subjectAltName=URI:{uri}"
        ));
        self.openssl(&format!(
            "x509 -req -in {name}.csr -CA tls.crt -CAkey tls.key -copy_extensions copy -days {days} -out {name}.crt"
        ));
        let path = |ending| self.0.join(format!("{name}.{ending}")).display().to_string();
        vec!["-cert".into(), path("crt"), "-key".into(), path("key")]
    }

    fn openssl(&self, arguments: &str) {
        let output =
            Command::new("openssl").args(arguments.split(' ')).current_dir(&self.0).output();
        assert!(
            output.as_ref().is_ok_and(|output| output.status.success()),
            "{arguments}: {output:?}"
        );
    }
}

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

/// `shop/test` and `default/app` are enrolled, and `other/plain` is not. The Service leads to `app`.
pub struct Pair {
    pub cluster: Cluster,
    pub client: Host,
    pub app: Host,
    pub plain: Host,
    /// On the Service's port and the next.
    pub server: Arc<Server>,
    pub issuer: Issuer,
}

impl Pair {
    pub fn new() -> Self {
        seal().unwrap();
        let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
        let [client, app, plain] =
            ["shop/test", "default/app", "other/plain"].map(|name| cluster.pod(name).unwrap());
        let server = Server::start(&app, "app", &app.addresses, &[APP.1, APP.1 + 1]).unwrap();
        cluster.services.push(Service::new("app", APP, [&app]));
        cluster.publish().unwrap();
        let issuer = Issuer::new(&cluster, "mesh");
        Self { cluster, client, app, plain, server, issuer }
    }

    pub fn enrol(&self, flags: &[&str]) -> Agent {
        let issuer = self.issuer.flag();
        let flags = [&["--workers=1", &issuer], flags].concat();
        Agent::start(rhumb(), &self.cluster, &[&self.client, &self.app], &flags).unwrap()
    }

    /// The application's own address, in IPv4.
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.app.addresses[0], port).into()
    }

    pub fn write(&self, agent: &Agent, yaml: &str) {
        applied(agent, &self.cluster, || self.cluster.write_manifest("more.yaml", yaml).unwrap());
    }

    pub fn refusals(&self, agent: &Agent, reason: &str) -> u64 {
        metric(agent, &self.cluster, &format!("reason=\"{reason}\""))
    }

    pub fn handshakes(&self, agent: &Agent) -> u64 {
        metric(agent, &self.cluster, "handshakes_total{workload=\"default/app\",side=\"server\"")
    }

    /// A connection from the pod that is not enrolled, whose SYN is marked as an agent's is.
    pub fn forge(&self, port: u16) -> std::io::Result<TcpStream> {
        let new = || socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None);
        let socket = self.plain.run(new)?;
        socket.set_tos_v4(0x17 << 2)?;
        socket.set_read_timeout(Some(Duration::from_secs(15)))?;
        socket.connect(&self.at(port).into()).map(|()| socket.into())
    }
}

/// Changes the application's Pod object.
pub fn edit_app(pair: &Pair, edit: impl FnOnce(&mut Value)) {
    edit_pod(&pair.cluster, "app", edit);
}

pub fn edit_pod(cluster: &Cluster, name: &str, edit: impl FnOnce(&mut Value)) {
    let text = fs::read_to_string(cluster.manifests().join("cluster.json")).unwrap();
    let mut list: Value = serde_json::from_str(&text).unwrap();
    let mut items = list["items"].as_array_mut().unwrap().iter_mut();
    edit(items.find(|item| item["kind"] == "Pod" && item["metadata"]["name"] == name).unwrap());
    cluster.write_manifest("cluster.json", &list.to_string()).unwrap();
}
