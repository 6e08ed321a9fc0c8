//! One contender between a client pod and a backend. Each has a cluster to itself, and all are
//! built alike, so the path is the same and nobody pays for another's rules.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr},
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{
    Agent, Cluster, EXCLUDED, Host, KubeProxy, Process, Result, Service, sum_of_series,
};

use crate::{
    baselines, gateway, haproxy, nginx,
    plan::{Build, Plan},
    results::{DIRECT, DNAT, ENROLLED_VXLAN, HAPROXY, HAPROXY_MTLS, NGINX, VXLAN},
    routes,
    setup::{Mode, PORT, Setup},
};

const CLUSTER_IP: [u8; 4] = [10, 0, 1, 1];
const BACKEND_IP: [u8; 4] = [10, 0, 1, 2];
/// The on-prem host's address inside the Service range.
const CONTESTED: [u8; 4] = [10, 0, 121, 215];

const KEEP_IN_PROXY: &str =
    "{kind: Namespace, metadata: {name: default, annotations: {rhumb.dev/proxied-ports: 1-65535}}}";

#[derive(Clone, Copy)]
pub enum Contender<'a> {
    Direct,
    Dnat,
    HaProxy,
    HaProxyMtls,
    Nginx,
    Vxlan,
    /// The same tunnel, for a pod that is in the mesh and has no EgressPolicy.
    EnrolledVxlan,
    Rhumb(&'a Build),
}

pub struct Rig {
    pub name: &'static str,
    pub client: Host,
    pub target: SocketAddr,
    /// The client's first.
    agents: Vec<Agent>,
    baselines: Vec<Process>,
    /// The backend, and the destination service.
    helpers: Vec<Process>,
    backend: Host,
    _more_backends: Vec<Host>,
    second_node: Option<Host>,
    cluster: Cluster,
}

impl Contender<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Direct => DIRECT,
            Self::Dnat => DNAT,
            Self::HaProxy => HAPROXY,
            Self::HaProxyMtls => HAPROXY_MTLS,
            Self::Nginx => NGINX,
            Self::Vxlan => VXLAN,
            Self::EnrolledVxlan => ENROLLED_VXLAN,
            Self::Rhumb(build) => build.name,
        }
    }

    pub fn with_builds<'a>(others: &[Contender<'a>], plan: &'a Plan) -> Vec<Contender<'a>> {
        others.iter().copied().chain(plan.builds.iter().map(Contender::Rhumb)).collect()
    }
}

impl Rig {
    pub fn new(plan: &Plan, contender: Contender<'_>, setup: Setup) -> Result<Self> {
        let mut cluster = Cluster::new(KubeProxy::Iptables)?;
        let (client, backend) = (cluster.pod("shop/client")?, cluster.pod("default/app")?);
        let more_backends = (1..setup.endpoints).map(|n| cluster.pod(&format!("default/app-{n}")));
        let more_backends = more_backends.collect::<Result<Vec<_>>>()?;
        let server = if setup.mode == Mode::External || setup.has_gateway {
            &cluster.onprem
        } else {
            &backend
        };
        let servers = Vec::from_iter([server].into_iter().chain(&more_backends));
        // So that a run of new connections does not leave the next one short of ports.
        for host in servers.iter().chain([&&client]) {
            host.sysctl("ipv4/tcp_max_tw_buckets", "1000")?;
        }
        let (cpus, dir, to) = (&plan.cpus, cluster.scratch.path().to_owned(), server.addresses[0]);
        let serve = |host: &&Host| nginx::backend(cpus, host, &dir, setup.mode, setup.rules > 0);
        let helpers = servers.iter().map(serve).collect::<Result<_>>()?;
        let addresses = Vec::from_iter(servers.iter().map(|host| host.addresses[0]));
        let is_http = matches!(setup.mode, Mode::Http1 | Mode::Http2);
        let port_name = if is_http { "http" } else { "tcp" }.into();
        cluster.services = vec![
            Service { port_name, ..Service::new("app", (CLUSTER_IP, PORT), servers) },
            // In the external case this pod does not listen, so only rhumb's rules get an answer.
            Service::new("shadowed", (CONTESTED, PORT), [&backend]),
        ];
        if setup.rules > 0 {
            cluster.services.push(Service::new(routes::BACKEND, (BACKEND_IP, PORT), [server]));
            cluster.write_manifest("routes.json", &routes::manifests(setup.rules))?;
        }
        if !setup.in_kernel && setup.mode != Mode::External && !setup.has_gateway {
            cluster.write_manifest("namespace.yaml", KEEP_IN_PROXY)?;
        }
        cluster.publish()?;
        let address: IpAddr = match contender {
            Contender::Direct | Contender::Vxlan | Contender::EnrolledVxlan => to,
            Contender::Rhumb(_) if setup.has_gateway => to,
            Contender::Rhumb(_) if setup.mode == Mode::External => CONTESTED.into(),
            _ => CLUSTER_IP.into(),
        };
        let baselines = match contender {
            Contender::HaProxy => vec![haproxy::plain(cpus, &client, &dir, setup, &addresses)?],
            Contender::HaProxyMtls => haproxy::mutual(cpus, [&client, &backend], &dir, setup)?,
            Contender::Nginx => nginx::proxy(cpus, &client, &dir, setup, to)?,
            _ => Vec::new(),
        };
        if !baselines.is_empty() {
            baselines::redirect(&client, address)?;
        }
        let (name, target) = (contender.name(), (address, PORT).into());
        let mut rig = Self {
            name,
            client,
            target,
            agents: Vec::new(),
            baselines,
            helpers,
            backend,
            _more_backends: more_backends,
            second_node: None,
            cluster,
        };
        match contender {
            _ if setup.has_gateway => rig.add_gateway(plan, contender)?,
            Contender::Rhumb(build) if setup.mtls => rig.enrol_both(plan, build)?,
            Contender::Rhumb(build) => {
                let mut rhumb = vec![format!("--workers={}", setup.workers)];
                rhumb.extend(setup.has_exclusion.then(|| format!("--exclude-cidr={EXCLUDED}")));
                let flags: Vec<_> = rhumb.iter().map(String::as_str).collect();
                let command = cpus.proxy(setup.workers, &build.path);
                rig.agents.push(Agent::start(command, &rig.cluster, &[&rig.client], &flags)?);
            }
            _ => {}
        }
        Ok(rig)
    }

    /// With agents, the second is the gateway's.
    fn add_gateway(&mut self, plan: &Plan, contender: Contender<'_>) -> Result<()> {
        let gateway = self.second_node.insert(gateway::add(&self.cluster)?);
        match contender {
            Contender::Rhumb(_) => gateway::write_policy(&self.cluster, gateway)?,
            _ => gateway::make_tunnel(&self.cluster, gateway, &self.client)?,
        }
        let build = match contender {
            Contender::Rhumb(build) => build,
            Contender::EnrolledVxlan => &plan.builds[0],
            _ => return Ok(()),
        };
        for (node, pods) in [(&*gateway, &[][..]), (&self.cluster.node, &[&self.client])] {
            let command = plan.cpus.proxy(1, &build.path);
            self.agents
                .insert(0, Agent::start_on(node, command, &self.cluster, pods, &["--workers=1"])?);
        }
        Ok(())
    }

    /// Two agent processes and a destination service. The mode is strict, so plaintext would fail.
    fn enrol_both(&mut self, plan: &Plan, build: &Build) -> Result<()> {
        let second_node = self.cluster.second_node(&self.backend)?;
        let cluster = &self.cluster;
        cluster.publish()?;
        let listen = format!("{}:8443", cluster.node.addresses[0]);
        let mut destination = plan.cpus.proxy(1, &build.path);
        destination.args(["destination", "--mtls=strict", "--listen", &listen, "--manifests"]);
        self.helpers
            .push(cluster.node.spawn(destination.arg(cluster.manifests()).stderr(Stdio::null()))?);
        let flags = ["--workers=1", "--destination", &format!("http://{listen}")];
        for (node, pod) in [(&cluster.node, &self.client), (&second_node, &self.backend)] {
            let command = plan.cpus.proxy(1, &build.path);
            self.agents.push(Agent::start_on(node, command, cluster, &[pod], &flags)?);
        }
        self.second_node = Some(second_node);
        // The client's agent has yet to hear that the backend accepts mTLS.
        let start = Instant::now();
        let is_ready = || {
            let mut stream = self.client.connect(self.target)?;
            stream.write_all(b"GET / HTTP/1.1\r\nHost: app\r\n\r\n")?;
            stream.read_exact(&mut [0])
        };
        while is_ready().is_err() {
            if start.elapsed() > Duration::from_secs(20) {
                let logs: String = self.agents.iter().map(Agent::log).collect();
                return Err(format!("no mTLS call got through:\n{logs}").into());
            }
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// The processes that carry the traffic.
    pub fn proxies(&self) -> impl Iterator<Item = &Process> {
        self.baselines.iter().chain(self.agents.iter().map(|agent| &agent.process))
    }

    pub fn cpu(&self) -> Result<Duration> {
        self.proxies().map(Process::cpu).sum()
    }

    /// For each agent, its total of a counter's series that have this text among their labels.
    pub fn counted(&self, counter: &str, label: &str) -> Result<Vec<usize>> {
        let nodes = [&self.cluster.node].into_iter().chain(&self.second_node);
        self.agents
            .iter()
            .zip(nodes)
            .map(|(agent, node)| counted(agent, node, counter, label))
            .collect()
    }

    /// The connections that the client's agent has carried as this protocol. None with no agent.
    pub fn carried(&self, mode: Mode) -> Result<Option<usize>> {
        let label = match mode {
            Mode::Http1 => "\"http1\"",
            Mode::Http2 => "\"http2\"",
            _ => "\"tcp\"",
        };
        let count = |agent| counted(agent, &self.cluster.node, "rhumb_connections_total", label);
        self.agents.first().map(count).transpose()
    }
}

/// The sum of a counter's series that have this text among their labels.
pub fn counted(agent: &Agent, node: &Host, counter: &str, label: &str) -> Result<usize> {
    let (_, text) = node.http(agent.admin)?.get("/metrics")?;
    Ok(sum_of_series(&text, |series| series.starts_with(counter) && series.contains(label))?
        as usize)
}
