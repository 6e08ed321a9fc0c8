//! The same exchange with and without the mesh, and a comparison of what both ends saw.

mod applications;
mod balancing;
mod connections;
mod conversations;
mod evidence;
mod frames;
mod guards;
mod http1;
mod http2;
mod known;
mod load;
mod network;
mod options;
mod programs;
mod script;
mod tcp;

use std::{
    collections::BTreeMap,
    fmt::Debug,
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Mutex,
    thread,
};

use rhumb_sandbox::{Agent, Cluster, Host, KubeProxy, Service, raise_descriptor_limit, seal, twin};

use crate::support::{PROXY_EVERY_PORT, applied, listen, rhumb};

/// The cases that run at once in each set-up.
const AT_ONCE: usize = 6;

/// Who is enrolled.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Setup {
    NoMesh,
    /// The client, with every port kept in the proxy.
    Client,
    /// The client, with the kernel path as it is by default.
    Kernel,
    Both,
}

const SETUPS: [Setup; 3] = [Setup::NoMesh, Setup::Client, Setup::Both];
const MESHED: [Setup; 2] = [Setup::Client, Setup::Both];

/// A client and its backends in one set-up. Each Service has a port of its own, and so shares
/// neither a listener nor a pooled connection with another.
struct Stage {
    setup: Setup,
    cluster: Cluster,
    client: Host,
    backends: Vec<Host>,
    agent: Option<Agent>,
}

/// One Service of a stage, with its first backend listening.
struct Line<'a> {
    client: &'a Host,
    service: SocketAddr,
    listener: TcpListener,
}

/// What both ends saw, in the script's order. An error is where the script could not go on.
type Transcript<T> = Vec<Result<T, String>>;

impl Stage {
    fn new(setup: Setup, backends: usize, port_names: &[&str]) -> Self {
        seal().unwrap();
        raise_descriptor_limit(8192).unwrap();
        let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
        let client = cluster.pod("shop/test").unwrap();
        let backends: Vec<_> =
            (0..backends).map(|i| cluster.pod(&format!("default/app-{i}")).unwrap()).collect();
        for (n, port_name) in (0..).zip(port_names) {
            let address = ([10, 0, 2 + (n / 250) as u8, 1 + (n % 250) as u8], 7000 + n);
            let service = Service::new(&format!("app{n}"), address, &backends);
            cluster.services.push(Service { port_name: (*port_name).into(), ..service });
        }
        cluster.publish().unwrap();
        let enrolled: Vec<_> =
            [&client].into_iter().chain(backends.iter().filter(|_| setup == Setup::Both)).collect();
        let mut flags = vec!["--workers=1"];
        flags.extend((setup == Setup::Client).then_some(PROXY_EVERY_PORT));
        let agent = (setup != Setup::NoMesh)
            .then(|| Agent::start(rhumb(), &cluster, &enrolled, &flags).unwrap());
        Self { setup, cluster, client, backends, agent }
    }

    /// A Service's IPv4 address and port.
    fn service(&self, n: usize) -> SocketAddr {
        (self.cluster.services[n].cluster_ip, self.cluster.services[n].port).into()
    }

    fn listen(&self, backend: usize, n: usize) -> TcpListener {
        listen(&self.backends[backend], self.service(n).port())
    }

    fn connect(&self, n: usize) -> TcpStream {
        self.client.connect(self.service(n)).unwrap()
    }

    /// Gives each connection to a backend a thread that runs `serve`, until the listener is shut.
    fn serve(
        &self,
        (backend, n): (usize, usize),
        serve: impl Fn(TcpStream) + Clone + Send + 'static,
    ) -> TcpListener {
        let listener = self.listen(backend, n);
        let accepting = listener.try_clone().unwrap();
        thread::spawn(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let serve = serve.clone();
                thread::spawn(move || serve(stream));
            }
        });
        listener
    }

    /// Publishes the cluster, and waits until the agent, if there is one, has followed.
    fn publish(&self) {
        let publish = || self.cluster.publish().unwrap();
        self.agent.as_ref().map_or_else(publish, |agent| applied(agent, &self.cluster, publish));
    }

    fn agent(&self) -> &Agent {
        self.agent.as_ref().unwrap()
    }

    /// `family` is 0 for IPv4, and 1 for IPv6.
    fn line(&self, n: usize, family: usize) -> Line<'_> {
        let Service { cluster_ip, port, .. } = self.cluster.services[n];
        let service = (twin(cluster_ip)[family], port).into();
        Line { client: &self.client, service, listener: self.listen(0, n) }
    }
}

impl Line<'_> {
    fn connect(&self) -> TcpStream {
        self.client.connect(self.service).unwrap()
    }
}

/// Runs `work` in these set-ups at once.
fn in_setups<T: Send, const N: usize>(
    setups: [Setup; N],
    backends: usize,
    port_names: &[&str],
    work: impl Fn(&mut Stage) -> T + Sync,
) -> [T; N] {
    in_each(&setups, backends, port_names, work).try_into().ok().unwrap()
}

fn in_each<T: Send>(
    setups: &[Setup],
    backends: usize,
    port_names: &[&str],
    work: impl Fn(&mut Stage) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let start = |&setup: &Setup| {
            let thread = thread::Builder::new().name(format!("{setup:?}"));
            thread.spawn_scoped(scope, move || work(&mut Stage::new(setup, backends, port_names)))
        };
        let threads = Vec::from_iter(setups.iter().map(start));
        threads.into_iter().map(|thread| thread.unwrap().join().unwrap()).collect()
    })
}

/// Plays each case on a port of each name, in every set-up, and names all that differ from no mesh.
#[track_caller]
fn compare<S: Sync, T: Debug + PartialEq + Send>(
    cases: &[(impl AsRef<str> + Sync, S)],
    port_names: &[&str],
    play: impl Fn(Line<'_>, &S) -> Transcript<T> + Sync,
) {
    let runs: Vec<_> =
        cases.iter().flat_map(|case| port_names.iter().map(move |port| (case, *port))).collect();
    let ports: Vec<_> = runs.iter().map(|(_, port)| *port).collect();
    let mut setups = SETUPS.to_vec();
    setups.extend(port_names.contains(&"tcp").then_some(Setup::Kernel));
    let seen = in_each(&setups, 1, &ports, |stage| {
        let mut seen: Vec<_> = runs.iter().map(|_| Vec::new()).collect();
        let queue = Mutex::new(seen.iter_mut().enumerate());
        let next = || queue.lock().unwrap().next();
        thread::scope(|scope| {
            for _ in 0..AT_ONCE {
                scope.spawn(|| {
                    while let Some((n, seen)) = next() {
                        let ((_, script), _) = runs[n];
                        *seen = play(stage.line(n, n / port_names.len() % 2), script);
                    }
                });
            }
        });
        seen
    });
    // Each difference, and the runs that show it.
    let mut differences = BTreeMap::<_, Vec<_>>::new();
    for (n, ((name, _), port)) in runs.iter().enumerate() {
        let (name, direct) = (name.as_ref(), &seen[0][n]);
        assert!(matches!(direct.last(), Some(Ok(_))), "{name} fails with no mesh: {direct:?}");
        for (setup, seen) in setups.iter().zip(&seen).skip(1) {
            let length = direct.len().max(seen[n].len());
            if let Some(i) = (0..length).find(|&i| direct.get(i) != seen[n].get(i)) {
                let [direct, meshed] = [direct, &seen[n]].map(|seen| format!("{:?}", seen.get(i)));
                let difference =
                    format!("{name}\n  no mesh {direct:.400}\n  mesh    {meshed:.400}");
                differences.entry(difference).or_default().push(format!("{setup:?}/{port}"));
            }
        }
    }
    let report = differences.iter().map(|(what, runs)| format!("\n{what}\n  in {runs:?}"));
    assert!(differences.is_empty(), "{}", report.collect::<String>());
}
