//! `rhumb agent`: runs the node agent.
//!
//! It checks the flags, opens the source of the snapshot, and hands both to `rhumb-proxy`.

use std::{
    collections::BTreeMap, net::SocketAddr, num::NonZero, path::PathBuf, process::ExitCode, thread,
    time::Duration,
};

use rhumb_capture::{Netns, cni::Installation};
use rhumb_destination::{Name, kube, manifests};
use rhumb_policy::PortRange;
use rhumb_proxy::{ExtraOptions, OtlpEndpoint, Supervised};

use crate::{
    error::bad_input,
    flags::{IssuerFlags, PodFlag, PolicyFlags, SourceFlags},
    logging::LogFlags,
    runtime::block_on,
};

/// More than this rarely helps, and each one keeps its own pools.
const DEFAULT_MAX_WORKERS: NonZero<usize> = NonZero::new(4).unwrap();

/// Run the node agent, in the node's network namespace
#[derive(clap::Args)]
#[command(after_help = "Example:
  rhumb agent --manifests dump.yaml --node-name aks-3 --pod shop/test=/var/run/netns/test \\
    --service-cidr 10.0.0.0/16 --exclude-cidr 10.0.121.0/24")]
pub struct Args {
    /// The name of this node
    #[arg(long, value_name = "NAME")]
    node_name: String,
    /// A pod to enrol, or to observe if it is labelled so, and its network namespace (repeatable)
    #[arg(long, value_name = "NS/NAME=NETNS_PATH")]
    pod: Vec<PodFlag>,
    /// Where the runtime mounts pods' network namespaces. Labelled pods are found there
    /// [default: /var/run/netns, unless --manifests or --pod is given]
    #[arg(long, value_name = "DIR")]
    netns_dir: Option<PathBuf>,
    /// Install the CNI plugin here, to hold new pods until their rules are in
    #[arg(long, value_name = "DIR", requires = "cni_conf_dir")]
    cni_bin_dir: Option<PathBuf>,
    /// Add the CNI plugin to the network configuration in this folder
    #[arg(long, value_name = "DIR", requires = "cni_bin_dir")]
    cni_conf_dir: Option<PathBuf>,
    /// The DaemonSet that runs the agent. If it is gone at SIGTERM, the node is cleaned up
    #[arg(long, value_name = "NS/NAME")]
    daemon_set: Option<Name>,
    /// Where to serve /ready, /live and /metrics, and to loopback peers the pages that the commands read
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9440")]
    admin: SocketAddr,
    /// Serve those on this Unix socket too, so that probes can tell two agents of a node apart
    #[arg(long, value_name = "PATH")]
    admin_socket: Option<PathBuf>,
    /// Run the agent in a child process, and start another at once if that dies or is stuck
    #[arg(long)]
    supervise: bool,
    /// Once ready, have the destination service lift its --startup-taint from this node. Also keep a
    /// copy of the CNI configuration, so that labelled pods wait for the agent after a reboot
    #[arg(long, requires_all = ["destination", "cni_conf_dir"])]
    lift_startup_taint: bool,
    /// The most connections that one pod may have open through the agent, in each direction
    #[arg(long, value_name = "N", default_value = "100000")]
    max_connections_per_pod: NonZero<usize>,
    /// Service ports that stay in the proxy even if they are plain TCP, such as 5432,8000-8100
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    proxied_ports: Vec<PortRange>,
    /// Threads that carry traffic [default: one for each CPU, up to 4]
    #[arg(long, value_name = "N")]
    workers: Option<NonZero<usize>>,
    /// How long open connections get to end after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    drain_seconds: u32,
    /// What happens to DNS while no agent runs, in pods that have an external domain or an
    /// exclusion inside the Service range
    #[arg(long, value_name = "WHAT", default_value = "destination")]
    dns_when_down: WhenDown,
    /// How long an alias keeps working after it was given to a pod that has since left the mesh
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    alias_grace_seconds: u32,
    /// Send a span for each request with a sampled traceparent to this collector, by OTLP over gRPC
    #[arg(long, value_name = "http://HOST:PORT")]
    otlp_endpoint: Option<OtlpEndpoint>,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    issuer: IssuerFlags,
    #[command(flatten)]
    log: LogFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum WhenDown {
    /// The destination service answers as the agent would. A lookup that it cannot take fails
    Destination,
    /// Every lookup fails, so that no answer can send a call to the wrong host
    Refuse,
    /// Lookups work, but a call may reach the wrong host where two share an address
    Forward,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.log.start();
    match Supervised::find()? {
        None if args.supervise => Ok(block_on(async { Ok(rhumb_proxy::supervise().await?) })?),
        supervised => run_agent(args, supervised).map(|()| ExitCode::SUCCESS),
    }
}

fn run_agent(args: Args, supervised: Option<Supervised>) -> anyhow::Result<()> {
    let mut extra = ExtraOptions::default();
    extra.otlp_endpoint = args.otlp_endpoint;
    extra.proxied_ports = args.proxied_ports.into_iter().collect();
    extra.is_supervised = supervised.is_some();
    extra.is_stopping = supervised.as_ref().is_some_and(|supervised| supervised.is_stopping);
    let (files, settings) = (args.source.files.manifests.as_ref(), args.policy.settings()?);
    let feed = match (args.source.link()?, files) {
        (Some(link), _) => {
            let files = supervised.map(|supervised| supervised.snapshot_files);
            extra.destination = Some(link.clone());
            let (feed, service) = link.follow_with(&args.node_name, files)?;
            extra.dns_relays =
                (args.dns_when_down == WhenDown::Destination).then_some(service.dns_relays);
            extra.lifts_taint = args.lift_startup_taint.then_some(service.lifts_taint);
            extra.gateway_updates = Some(service.gateway_updates);
            feed
        }
        (None, Some(path)) => manifests::follow(path, settings).map_err(bad_input)?,
        (None, None) => {
            let access = block_on(async { crate::kubeconfig::access().await.map_err(bad_input) })?;
            kube::follow(access, kube::Options::new(settings))?
        }
    };
    let feed = block_on(args.issuer.attach_for_agent(feed, &args.source, &args.policy))?;
    let feed = block_on(args.policy.with_masquerade(feed))?;
    extra.cluster = match args.daemon_set {
        Some(_) => block_on(async { crate::kubeconfig::named().await.map_err(bad_input) })?,
        None => None,
    };
    let has_kubelet = files.is_none() && args.pod.is_empty();
    let cpus = || thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
    let options = rhumb_proxy::Options {
        pods: pods(args.pod)?,
        netns_folder: args.netns_dir.or(has_kubelet.then(|| "/var/run/netns".into())),
        cni: (args.cni_bin_dir.zip(args.cni_conf_dir))
            .map(|(binaries, configurations)| Installation { binaries, configurations }),
        daemon_set: args.daemon_set,
        node: args.node_name,
        admin: args.admin,
        admin_socket: args.admin_socket,
        connections_per_pod: args.max_connections_per_pod.get(),
        refuse_lookups: args.dns_when_down != WhenDown::Forward,
        alias_grace: Duration::from_secs(args.alias_grace_seconds.into()),
        workers: args.workers.unwrap_or_else(|| cpus().min(DEFAULT_MAX_WORKERS)),
        drain: Duration::from_secs(args.drain_seconds.into()),
    };
    rhumb_proxy::run_with(options, feed, extra).map_err(|error| match error {
        rhumb_proxy::Error::Configuration(_) => bad_input(error),
        _ => error.into(),
    })
}

fn pods(flags: Vec<PodFlag>) -> anyhow::Result<BTreeMap<Name, PathBuf>> {
    let host_netns = Netns::current()?;
    let mut users = BTreeMap::from([(host_netns.id(), "the node".to_owned())]);
    let mut pods = BTreeMap::new();
    for PodFlag { name, netns } in flags {
        let id = Netns::open(&netns).and_then(|open| open.run_in(&host_netns, || open.id()));
        let id = id.map_err(|error| bad_input(format!("--pod {name}: {error}")))?;
        if let Some(other) = users.insert(id, format!("pod {name}")) {
            return Err(bad_input(format!(
                "--pod {name}: {netns:?} is the network namespace of {other}"
            )));
        }
        if pods.contains_key(&name) {
            return Err(bad_input(format!("--pod {name} is given twice")));
        }
        pods.insert(name.clone(), netns);
    }
    Ok(pods)
}
