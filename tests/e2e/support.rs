//! What the end-to-end tests share: ready-made networks, and ways to read an agent's metrics.

use std::{
    fmt::Debug,
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{
    Agent, Cluster, Host, KubeProxy, Overlap, Service, scaled_timeout, seal, sum_of_series,
};
use rustix::process::{Pid, Signal, kill_process};

/// The Service of a [`Rig`].
pub const APP: ([u8; 4], u16) = ([10, 0, 2, 2], 7000);

pub fn rhumb() -> Command {
    Command::new(env!("CARGO_BIN_EXE_rhumb"))
}

/// For a test of the proxy itself, which plain TCP would otherwise go past.
pub const PROXY_EVERY_PORT: &str = "--proxied-ports=1-65535";

pub fn overlap(mode: KubeProxy) -> Overlap {
    seal().unwrap();
    Overlap::new(mode).unwrap()
}

/// Starts an agent for the pod `shop/test`.
pub fn enrol(network: &Overlap, flags: &[&str]) -> Agent {
    Agent::start(rhumb(), &network.cluster, &[&network.client], flags).unwrap()
}

/// A cluster that is yet to be published, the pod `shop/test`, and the backends of the Service at [`APP`].
pub fn cluster_with_app(backends: usize, port_name: &str) -> (Cluster, Host, Vec<Host>) {
    seal().unwrap();
    let mut cluster = Cluster::new(KubeProxy::Iptables).unwrap();
    let client = cluster.pod("shop/test").unwrap();
    let backends: Vec<_> =
        (0..backends).map(|i| cluster.pod(&format!("default/app-{i}")).unwrap()).collect();
    cluster
        .services
        .push(Service { port_name: port_name.into(), ..Service::new("app", APP, &backends) });
    (cluster, client, backends)
}

/// An enrolled pod whose calls are all proxied, and a Service whose backends the test writes.
pub struct Rig {
    pub cluster: Cluster,
    pub client: Host,
    pub backends: Vec<Host>,
    pub agent: Agent,
}

impl Rig {
    pub fn new(backends: usize, port_name: &str) -> Self {
        let (cluster, client, backends) = cluster_with_app(backends, port_name);
        cluster.publish().unwrap();
        let agent = Agent::start(
            rhumb(),
            &cluster,
            &[&client],
            &["--workers=1", "--log-connections", PROXY_EVERY_PORT],
        )
        .unwrap();
        Self { cluster, client, backends, agent }
    }

    pub fn listen(&self, backend: usize) -> TcpListener {
        listen(&self.backends[backend], APP.1)
    }

    /// Gives each connection to every backend a thread that runs `serve`.
    pub fn serve(&self, serve: impl Fn(usize, TcpStream) + Clone + Send + 'static) {
        for backend in 0..self.backends.len() {
            let (listener, serve) = (self.listen(backend), serve.clone());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let serve = serve.clone();
                    thread::spawn(move || serve(backend, stream));
                }
            });
        }
    }

    pub fn connect(&self) -> TcpStream {
        self.client.connect(APP).unwrap()
    }

    pub fn metric(&self, series: &str) -> u64 {
        metric(&self.agent, &self.cluster, series)
    }

    /// Publishes the cluster, and waits until the agent has followed.
    pub fn publish(&self) {
        applied(&self.agent, &self.cluster, || self.cluster.publish().unwrap());
    }
}

/// Sets a flag when dropped, so that threads which watch it also end after a failed assertion.
pub struct Stop<'a>(pub &'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Listens in both families. A listener that was just dropped may still hold the port: a program that another
/// test is starting has a copy of every descriptor until its `exec`.
#[track_caller]
pub fn listen(host: &Host, port: u16) -> TcpListener {
    let mut listener = None;
    eventually("the port is free", || {
        listener = host.run(|| TcpListener::bind(("::", port))).ok();
        listener.is_some()
    });
    listener.unwrap()
}

pub fn accept(listener: &TcpListener) -> TcpStream {
    socket2::SockRef::from(listener).set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    listener.accept().unwrap().0
}

/// The sum of the series whose lines contain `series`.
pub fn metric(agent: &Agent, cluster: &Cluster, series: &str) -> u64 {
    sum(&agent.get(cluster, "/metrics").unwrap().1, series)
}

/// The same, for a page of metrics.
pub fn sum(page: &str, series: &str) -> u64 {
    sum_of_series(page, |line| line.contains(series)).unwrap() as u64
}

pub fn signal(agent: &Agent, signal: Signal) {
    kill_process(Pid::from_child(&agent.process.0), signal).unwrap();
}

/// Makes an edit, and waits until the agent has applied or rejected it.
pub fn applied(agent: &Agent, cluster: &Cluster, edit: impl FnOnce()) {
    let before = metric(agent, cluster, "updates_total");
    edit();
    eventually("the agent reads the edit", || metric(agent, cluster, "updates_total") > before);
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < scaled_timeout(Duration::from_secs(20)), "timed out: {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Runs a program in a host, and returns what it printed.
#[track_caller]
pub fn run(host: &Host, program: &str, args: &[&str]) -> String {
    let output = host.output(Command::new(program).args(args).env("no_proxy", "*")).unwrap();
    assert!(output.status.success(), "{program} {args:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn descriptors(agent: &Agent) -> usize {
    fs::read_dir(format!("/proc/{}/fd", agent.process.0.id())).unwrap().count()
}

/// Checks that bytes written at one end come out of the other as they were.
#[track_caller]
pub fn carries(mut from: &TcpStream, to: &TcpStream, bytes: impl AsRef<[u8]>) {
    let bytes = bytes.as_ref();
    thread::scope(|scope| {
        scope.spawn(move || from.write_all(bytes).unwrap());
        expect(to, bytes);
    });
}

#[track_caller]
pub fn expect(mut from: &TcpStream, bytes: impl AsRef<[u8]>) {
    let bytes = bytes.as_ref();
    let mut got = Vec::new();
    let result = Read::take(&mut from, bytes.len() as u64).read_to_end(&mut got);
    let show = |bytes: &[u8]| bytes[..bytes.len().min(300)].escape_ascii().to_string();
    assert!(got == bytes, "{result:?}\n got {}\nwant {}", show(&got), show(bytes));
}

/// Reads one HTTP head. None at the end of the stream.
pub fn read_head(mut from: &TcpStream) -> Option<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        from.read_exact(&mut byte).ok()?;
        head.extend(byte);
    }
    String::from_utf8(head).ok()
}

/// How the stream ends: None for an orderly end.
pub fn ending(mut from: &TcpStream) -> Option<std::io::ErrorKind> {
    from.read_to_end(&mut Vec::new()).err().map(|error| error.kind())
}

pub fn abort(stream: TcpStream) {
    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

/// Waits until `read` gives `wanted`, and shows the last difference if it never does.
#[track_caller]
pub fn becomes<T: PartialEq<U> + Debug, U: Debug>(mut read: impl FnMut() -> T, wanted: U) {
    let start = Instant::now();
    while read() != wanted && start.elapsed() < scaled_timeout(Duration::from_secs(20)) {
        thread::sleep(Duration::from_millis(100));
    }
    assert_eq!(read(), wanted);
}
