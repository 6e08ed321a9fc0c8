//! The cluster of a fault run, and the faults that it can have.

use std::{net::TcpListener, process::Stdio, thread, time::Duration};

use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Process, Service};

use super::{
    backend::{Backend, PROTOCOLS},
    hand_over::{Held, STEADY},
    payload::Ledger,
};
use crate::{
    pki::Issuer,
    support::{descriptors, eventually, listen, metric, rhumb, run},
};

/// Both the ClusterIP of `foo` and the address of `bar.onprem`.
const CONTESTED: [u8; 4] = [10, 0, 121, 215];
const APPS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillBackend(usize),
    /// A backend leaves the endpoints.
    Churn(usize),
    CutBackend(usize),
    KillReplica(usize),
    CutReplica(usize),
    KillAgent,
    /// A new agent starts, and the old one gets SIGTERM.
    HandOver,
    /// One of the two is killed, once the new one has this many more descriptors. The first are its channels.
    KillInHandOver(Side, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Old,
    New,
}

/// The hosts, which no fault takes away.
pub struct Hosts {
    pub client: Host,
    pub nameserver: Host,
    /// The pods of `app`, and last that of `foo`.
    backends: Vec<Host>,
    replicas: Vec<Host>,
    steady: Host,
    /// What both replicas sign with.
    issuer: Issuer,
}

pub struct World<'a> {
    pub hosts: &'a Hosts,
    pub cluster: Cluster,
    ledger: Ledger,
    enrolled: Vec<&'a Host>,
    pub agent: Agent,
    draining: Vec<Agent>,
    backends: Vec<Option<Backend>>,
    replicas: Vec<Option<Process>>,
    _onprem: Backend,
    steady: TcpListener,
    /// How many of the held connections each kill in a hand-over has left.
    pub survivors: Vec<usize>,
}

impl Fault {
    /// One of each kind, in any order. The agent's are left out unless `agents`.
    pub fn deck(random: &mut fastrand::Rng, agents: bool) -> Vec<Self> {
        let mut deck = vec![
            Self::KillBackend(random.usize(..=APPS)),
            Self::Churn(random.usize(..APPS)),
            Self::CutBackend(random.usize(..=APPS)),
            Self::KillReplica(random.usize(..2)),
            Self::CutReplica(random.usize(..2)),
        ];
        if agents {
            deck.extend([Self::KillAgent, Self::HandOver]);
            deck.extend([Side::Old, Side::New].map(|side| {
                Self::KillInHandOver(side, random.usize(Held::COUNT + 4..Held::COUNT + 30))
            }));
        }
        random.shuffle(&mut deck);
        deck
    }
}

impl Hosts {
    pub fn new() -> (Self, Cluster) {
        let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
        let mut pod = |name: String| cluster.pod(&name).unwrap();
        let (client, nameserver) = (pod("shop/test".into()), pod("system/dns".into()));
        let names = (0..APPS).map(|n| format!("default/app-{n}")).chain(["default/foo".into()]);
        let backends: Vec<_> = names.map(&mut pod).collect();
        let replicas: Vec<_> = (0..2).map(|n| pod(format!("system/destination-{n}"))).collect();
        let steady = pod("default/steady".into());
        for (n, protocol) in (1..).zip(PROTOCOLS) {
            let address = ([10, 0, 2, n], protocol as u16);
            cluster.services.push(Service::new(&format!("app{n}"), address, &backends[..APPS]));
        }
        cluster.services.push(Service::new("foo", (CONTESTED, 80), &backends[APPS..]));
        cluster.services.push(Service::new("steady", STEADY, [&steady]));
        cluster.publish().unwrap();
        let names = &[("bar.onprem", CONTESTED), ("foo.default.svc.cluster.local", CONTESTED)];
        nameserver.serve_names(names).unwrap();
        // The stand-in for kube-proxy serves only pods, so this is the replicas' Service.
        let [a, b] = [0, 1].map(|n| replicas[n].addresses[0]);
        let rule = format!("ip daddr 10.0.0.2 dnat to numgen inc mod 2 map {{ 0: {a}, 1: {b} }}");
        let table =
            format!("table ip t {{ chain c {{ type nat hook output priority -100; {rule}; }}; }}");
        run(&cluster.node, "nft", &[&table]);
        let issuer = Issuer::new(&cluster, "mesh");
        (Self { client, nameserver, backends, replicas, steady, issuer }, cluster)
    }
}

impl<'a> World<'a> {
    pub fn new(hosts: &'a Hosts, cluster: Cluster, ledger: &Ledger, enrol_backends: bool) -> Self {
        let backends = hosts.backends.iter().chain([&hosts.steady]).filter(|_| enrol_backends);
        let enrolled: Vec<_> = backends.chain([&hosts.client]).collect();
        Self {
            backends: hosts.backends.iter().map(|pod| Some(Backend::start(pod, ledger))).collect(),
            replicas: (0..2).map(|n| Some(replica(&cluster, hosts, n))).collect(),
            _onprem: Backend::start(&cluster.onprem, ledger),
            agent: agent(&cluster, &enrolled),
            draining: Vec::new(),
            steady: listen(&hosts.steady, STEADY.1),
            survivors: Vec::new(),
            ledger: ledger.clone(),
            hosts,
            cluster,
            enrolled,
        }
    }

    pub fn inflict(&mut self, fault: Fault) {
        self.check_agents();
        match fault {
            Fault::KillBackend(n) => self.backends[n] = None,
            Fault::Churn(n) => self.lead_to(|other| other != n),
            Fault::CutBackend(n) => cut(&self.hosts.backends[n]),
            Fault::KillReplica(n) => self.replicas[n] = None,
            Fault::CutReplica(n) => cut(&self.hosts.replicas[n]),
            // It waits for the healing, when a new agent is sure to find a replica.
            Fault::HandOver | Fault::KillInHandOver(..) => {}
            Fault::KillAgent => drop(self.agent.process.kill().unwrap()),
        }
    }

    /// Ends faults. The agent's come last, since a new one needs a replica.
    pub fn heal(&mut self, faults: &[Fault]) {
        let mend = |host| drop(run(host, "nft", &["delete table inet cut"]));
        for fault in faults {
            match *fault {
                Fault::KillBackend(n) => {
                    self.backends[n] = Some(Backend::start(&self.hosts.backends[n], &self.ledger));
                }
                Fault::Churn(_) => self.lead_to(|_| true),
                Fault::CutBackend(n) => mend(&self.hosts.backends[n]),
                Fault::KillReplica(n) => {
                    self.replicas[n] = Some(replica(&self.cluster, self.hosts, n));
                }
                Fault::CutReplica(n) => mend(&self.hosts.replicas[n]),
                Fault::KillAgent | Fault::HandOver | Fault::KillInHandOver(..) => {}
            }
        }
        if faults.contains(&Fault::KillAgent) {
            self.agent = agent(&self.cluster, &self.enrolled);
        }
        for fault in faults {
            match *fault {
                Fault::HandOver => self.hand_over(None),
                Fault::KillInHandOver(side, sockets) => self.hand_over(Some((side, sockets))),
                _ => {}
            }
        }
    }

    /// Unless an agent is killed, every held connection must move.
    fn hand_over(&mut self, kill: Option<(Side, usize)>) {
        let held = Held::open(&self.hosts.client, &self.steady);
        let mut old = std::mem::replace(&mut self.agent, agent(&self.cluster, &self.enrolled));
        let before = descriptors(&self.agent);
        old.process.terminate().unwrap();
        let Some((side, sockets)) = kill else {
            let adopted = || metric(&self.agent, &self.cluster, "adopted_connections_total");
            eventually("they move", || adopted() >= Held::COUNT as u64);
            assert_eq!(held.survivors(), Held::COUNT, "{}", old.log());
            return self.draining.push(old);
        };
        let has_begun = (0..100_000).any(|_| {
            thread::sleep(Duration::from_micros(200));
            descriptors(&self.agent) >= before + sockets
        });
        assert!(has_begun, "{}", old.log());
        if side == Side::Old {
            old.process.kill().unwrap();
        } else {
            self.agent.process.kill().unwrap();
            self.agent = agent(&self.cluster, &self.enrolled);
            self.draining.push(old);
        }
        self.survivors.push(held.survivors());
    }

    /// Waits for the old agents to end, and restarts the backends, which empties the agent's pools.
    pub fn rest(&mut self) {
        eventually("the old agents end", || {
            self.check_agents();
            self.draining.is_empty()
        });
        let all: Vec<_> = (0..=APPS).map(Fault::KillBackend).collect();
        all.iter().for_each(|fault| self.inflict(*fault));
        self.heal(&all);
    }

    /// Gives `app` the backends that are `wanted`.
    fn lead_to(&mut self, wanted: impl Fn(usize) -> bool) {
        for service in &mut self.cluster.services[..PROTOCOLS.len()] {
            let pods = (0..APPS).filter(|n| wanted(*n)).map(|n| &self.hosts.backends[n]);
            service.endpoints = pods.map(|pod| pod.addresses).collect();
        }
        self.cluster.publish().unwrap();
    }

    fn check_agents(&mut self) {
        let log = self.agent.log();
        assert!(!log.contains("panicked"), "{log}");
        self.draining.retain_mut(|old| {
            let status = old.process.0.try_wait().unwrap();
            assert!(status.is_none_or(|status| status.success()), "{status:?}\n{}", old.log());
            status.is_none()
        });
    }
}

fn agent(cluster: &Cluster, pods: &[&Host]) -> Agent {
    // The held connections are there to be handed over. The load's own TCP port may take the kernel path.
    let held = format!("--proxied-ports={}", STEADY.1);
    let flags =
        ["--destination", "http://10.0.0.2:8443", "--workers=2", "--drain-seconds=1", &held];
    Agent::start(rhumb(), cluster, pods, &flags).unwrap()
}

fn replica(cluster: &Cluster, hosts: &Hosts, n: usize) -> Process {
    let mut command = rhumb();
    command.args(["destination", "--listen=0.0.0.0:8443", "--exclude-cidr=10.0.121.0/24"]);
    command.args(["--external-domain=onprem", "--manifests"]).arg(cluster.manifests());
    hosts.replicas[n].spawn(command.arg(hosts.issuer.flag()).stderr(Stdio::null())).unwrap()
}

/// Loses every packet on a pod's link, silently.
fn cut(pod: &Host) {
    let chains = [("input", "iifname"), ("postrouting", "oifname")].map(|(hook, link)| {
        format!("chain {hook} {{ type filter hook {hook} priority -300; {link} eth0 drop; }};")
    });
    run(pod, "nft", &[&format!("table inet cut {{ {} }}", chains.concat())]);
}
