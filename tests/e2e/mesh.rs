//! A caller and a server whose agents follow a destination service, and can be replaced.

use std::{
    env,
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Process, Service, seal};

use crate::{
    pki::Issuer,
    support::{APP, accept, eventually, expect, listen, rhumb, run, sum},
};

/// Which agents a connection passes through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Only the caller is enrolled.
    Plaintext,
    /// One agent has both ends of the mTLS.
    OneNode,
    TwoNodes,
}

/// `shop/test` calls `default/app`, through the Service at [`APP`].
pub struct Mesh {
    pub cluster: Cluster,
    pub client: Arc<Host>,
    pub app: Host,
    pub listener: TcpListener,
    /// The caller's, and then the server's if that is another.
    pub agents: Vec<Agent>,
    pub destination: Option<Process>,
    pub layout: Layout,
    /// What each new agent is given.
    pub flags: Vec<&'static str>,
    issuer: Issuer,
    node2: Option<Host>,
}

/// The last release, which `tests/previous-release` has built.
pub fn previous_release() -> Command {
    let usual = || env::home_dir().unwrap().join(".cache/rhumb/tools");
    let path =
        env::var_os("RHUMB_TOOLS").map_or_else(usual, PathBuf::from).join("previous/bin/rhumb");
    assert!(path.exists(), "run tests/previous-release, as `make test` does");
    Command::new(path)
}

impl Mesh {
    /// In strict mode, with agents that would drain for a minute.
    pub fn start(layout: Layout) -> Self {
        let mut mesh = Self::new(layout);
        mesh.start_destination(rhumb(), &[]);
        mesh.start_agents(rhumb);
        mesh
    }

    /// With nothing running yet.
    pub fn new(layout: Layout) -> Self {
        seal().unwrap();
        let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
        let [client, app] = ["shop/test", "default/app"].map(|name| cluster.pod(name).unwrap());
        let node2 = (layout == Layout::TwoNodes).then(|| cluster.second_node(&app).unwrap());
        cluster.services.push(Service::new("app", APP, [&app]));
        cluster.publish().unwrap();
        Self {
            listener: listen(&app, APP.1),
            issuer: Issuer::new(&cluster, "mesh"),
            flags: vec!["--workers=2", "--drain-seconds=60"],
            agents: Vec::new(),
            destination: None,
            cluster,
            client: client.into(),
            app,
            layout,
            node2,
        }
    }

    /// Replaces the destination service.
    pub fn start_destination(&mut self, mut command: Command, flags: &[&str]) {
        self.destination = None;
        command.args(["destination", "--listen=0.0.0.0:8443", "--mtls=strict"]).args(flags);
        command.arg(self.issuer.flag()).arg("--manifests").arg(self.cluster.manifests());
        self.destination = Some(self.cluster.node.spawn(command.stderr(Stdio::null())).unwrap());
    }

    pub fn start_agents(&mut self, command: fn() -> Command) {
        let count = if self.layout == Layout::TwoNodes { 2 } else { 1 };
        self.agents = (0..count).map(|node| self.start_agent(node, command())).collect();
        self.wait_for_mtls();
    }

    /// Waits until the caller's agent has heard that the server accepts mTLS.
    pub fn wait_for_mtls(&self) {
        let server = format!("{} ", self.app.addresses[0]);
        eventually("the server is announced", || {
            // The last release has no such metric, and gives each pod its own set.
            self.layout == Layout::Plaintext
                || self.metric(0, "rhumb_mtls_addresses") == 4
                || run(&self.client, "nft", &["list ruleset"]).contains(&server)
        });
    }

    pub fn start_agent(&self, node: usize, command: Command) -> Agent {
        let pods = match (self.layout, node) {
            (Layout::OneNode, _) => vec![&*self.client, &self.app],
            (_, 0) => vec![&*self.client],
            _ => vec![&self.app],
        };
        let flags = [&["--destination", "http://10.224.90.11:8443"], &self.flags[..]].concat();
        Agent::start_on(self.node(node), command, &self.cluster, &pods, &flags).unwrap()
    }

    /// Starts a new agent on each of these nodes, and returns the old ones, which have not been told to stop.
    pub fn surge(&mut self, nodes: &[usize], command: fn() -> Command) -> Vec<Agent> {
        let new: Vec<_> = nodes.iter().map(|node| self.start_agent(*node, command())).collect();
        nodes
            .iter()
            .zip(new)
            .map(|(node, new)| std::mem::replace(&mut self.agents[*node], new))
            .collect()
    }

    /// Replaces the agents of these nodes all at once, and waits until the old ones have exited.
    pub fn upgrade(&mut self, nodes: &[usize], command: fn() -> Command) {
        let mut old = self.surge(nodes, command);
        old.iter().for_each(|agent| agent.process.terminate().unwrap());
        old.iter_mut().for_each(exits);
    }

    pub fn node(&self, node: usize) -> &Host {
        [Some(&self.cluster.node), self.node2.as_ref()][node].unwrap()
    }

    /// The sum of a node's series whose lines contain `series`.
    pub fn metric(&self, node: usize, series: &str) -> u64 {
        let mut admin = self.node(node).http(self.agents[node].admin).unwrap();
        sum(&admin.get("/metrics").unwrap().1, series)
    }

    /// Both ends of a new connection, on which the client has sent `first`.
    pub fn open(&self, first: &str) -> (TcpStream, TcpStream) {
        let mut client = self.client.connect(APP).unwrap();
        std::io::Write::write_all(&mut client, first.as_bytes()).unwrap();
        let server = accept(&self.listener);
        for stream in [&client, &server] {
            stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            stream.set_write_timeout(Some(Duration::from_secs(60))).unwrap();
        }
        expect(&server, first);
        (client, server)
    }
}

/// Waits until an agent has exited in good order, which must be long before its minute of draining is over.
#[track_caller]
pub fn exits(agent: &mut Agent) {
    let mut status = None;
    eventually("the old agent exits", || {
        status = agent.process.0.try_wait().unwrap();
        status.is_some()
    });
    assert!(status.unwrap().success(), "{}", agent.log());
}
