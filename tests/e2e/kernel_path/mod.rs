//! Plain TCP that the pod's own NAT balances.

mod balancing;
mod choice;
mod connections;
mod reporting;

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use rhumb_sandbox::{Agent, Cluster, Host};

use crate::support::{APP, applied, cluster_with_app, listen, metric, rhumb, run};

/// An enrolled pod, and a Service whose backends answer each line with their number and their caller's address.
///
/// The node has no kube-proxy, so a call that rhumb does not balance fails.
struct Rig {
    cluster: Cluster,
    client: Host,
    backends: Vec<Backend>,
    agent: Agent,
}

struct Backend {
    pod: Host,
    delay_millis: Arc<AtomicU64>,
}

/// What came of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Reply {
    backend: usize,
    /// Whether the backend saw the application's own address and port. Through the proxy, the port is another.
    is_from_kernel: bool,
}

impl Rig {
    fn new(backends: usize, port_name: &str) -> Self {
        Self::with(backends, port_name, &[], |_| {})
    }

    fn with(
        backends: usize,
        port_name: &str,
        flags: &[&str],
        edit: impl FnOnce(&mut Cluster),
    ) -> Self {
        let (mut cluster, client, pods) = cluster_with_app(backends, port_name);
        let start =
            |(number, pod)| Backend { delay_millis: serve(listen(&pod, APP.1), number), pod };
        let backends = Vec::from_iter(pods.into_iter().enumerate().map(start));
        edit(&mut cluster);
        cluster.write_manifests().unwrap();
        let agent = Agent::start(rhumb(), &cluster, &[&client], flags).unwrap();
        Self { cluster, client, backends, agent }
    }

    /// Gives the Service an endpoint that the test itself serves.
    fn add_listener(&mut self) -> (Host, TcpListener) {
        let pod = self.cluster.pod("default/app").unwrap();
        let listener = listen(&pod, APP.1);
        self.cluster.services[0].endpoints.push(pod.addresses);
        self.publish();
        (pod, listener)
    }

    fn call(&self) -> Reply {
        ask(&self.client.connect(APP).unwrap())
    }

    /// How many of so many calls each backend gets. Every one must stay in the kernel.
    #[track_caller]
    fn spread(&self, calls: usize) -> Vec<usize> {
        let mut counts = vec![0; self.backends.len()];
        for _ in 0..calls {
            let reply = self.call();
            assert!(reply.is_from_kernel, "{}", self.agent.log());
            counts[reply.backend] += 1;
        }
        counts
    }

    fn publish(&self) {
        applied(&self.agent, &self.cluster, || self.cluster.write_manifests().unwrap());
    }

    fn write(&self, yaml: &str) {
        applied(&self.agent, &self.cluster, || {
            self.cluster.write_manifest("more.yaml", yaml).unwrap()
        });
    }

    fn metric(&self, series: &str) -> u64 {
        metric(&self.agent, &self.cluster, series)
    }
}

/// Returns what sets the delay of its replies.
fn serve(listener: TcpListener, number: usize) -> Arc<AtomicU64> {
    let delay_millis = Arc::new(AtomicU64::new(0));
    let shared = delay_millis.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (delay_millis, Ok(caller)) = (shared.clone(), stream.peer_addr()) else { continue };
            thread::spawn(move || {
                let caller = SocketAddr::new(caller.ip().to_canonical(), caller.port());
                for _ in BufReader::new(&stream).lines().map_while(Result::ok) {
                    thread::sleep(Duration::from_millis(delay_millis.load(Relaxed)));
                    let _ = (&stream).write_all(format!("{number} {caller}\n").as_bytes());
                }
            });
        }
    });
    delay_millis
}

#[track_caller]
fn ask(mut stream: &TcpStream) -> Reply {
    stream.write_all(b"ping\n").unwrap();
    read_reply(stream)
}

#[track_caller]
fn read_reply(stream: &TcpStream) -> Reply {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).unwrap();
    let (backend, caller) = line.trim().split_once(' ').unwrap();
    let (caller, own) = (caller.parse::<SocketAddr>().unwrap(), stream.local_addr().unwrap());
    assert_eq!(caller.ip(), own.ip());
    Reply { backend: backend.parse().unwrap(), is_from_kernel: caller == own }
}

/// Gives a host one rule at input, in place of the last. An empty one lets everything in.
fn filter(host: &Host, rule: &str) {
    let chain = format!("chain c {{ type filter hook input priority 0; {rule}\n}}");
    run(host, "nft", &[&format!("table inet t; delete table inet t; table inet t {{ {chain}; }}")]);
}
