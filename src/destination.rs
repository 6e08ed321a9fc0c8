//! `rhumb destination`: runs the destination service.
//!
//! It opens a source, adds the certificate authority, and serves the result to agents over gRPC.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, anyhow};
use rhumb_destination::{
    DnsRelayServer, Name, SharedSnapshot,
    grpc::{ServerAuth, SnapshotStore, serve},
    kube, manifests,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::{
    error::bad_input,
    flags::{IssuerFlags, ManifestsFlag, PolicyFlags},
    logging::LogFlags,
    runtime::block_on,
};

/// Run the destination service, which tells agents what the cluster holds and signs certificates
#[derive(clap::Args)]
#[command(
    after_help = "With no --manifests it watches the current kubeconfig's or service account's
cluster, serves TLS, and checks each caller's token. With --manifests it serves
plaintext, to anyone.

Example:
  rhumb destination --manifests dump.yaml --service-cidr 10.0.0.0/16 --exclude-cidr 10.0.121.0/24"
)]
pub struct Args {
    #[command(flatten)]
    source: ManifestsFlag,
    /// Where to serve gRPC
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// Where to serve /ready, /live and /metrics
    #[arg(long, value_name = "ADDR")]
    admin: Option<SocketAddr>,
    /// Answer here, on UDP and TCP, what pods with no agent ask NAMESERVER. The Service must have the
    /// same UDP port. For TCP it may have another, with that one's name after `tcp-` (repeatable)
    /// [default NAMESERVER: the first in /etc/resolv.conf]
    #[arg(long, value_name = "ADDR[=NAMESERVER]", value_parser = dns_flag)]
    dns: Vec<(SocketAddr, IpAddr)>,
    /// Lift the taint with this key from a node when its agent is ready, and put it back after a reboot
    #[arg(long, value_name = "KEY", conflicts_with = "manifests")]
    startup_taint: Option<String>,
    /// The Service in front of it. Its ServiceAccount, Secret and ConfigMap have the same name
    #[arg(long, value_name = "NS/NAME", default_value = "rhumb-system/rhumb-destination")]
    service: Name,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    issuer: IssuerFlags,
    #[command(flatten)]
    log: LogFlags,
}

fn dns_flag(text: &str) -> Result<(SocketAddr, IpAddr), String> {
    let (address, nameserver) = match text.split_once('=') {
        Some((address, nameserver)) => (address, nameserver.to_owned()),
        None => {
            let own = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
            let mut lines = own.lines().filter_map(|line| line.strip_prefix("nameserver"));
            let first =
                lines.next().ok_or("/etc/resolv.conf has no nameserver; give one after =")?;
            (text, first.split_whitespace().next().unwrap_or_default().to_owned())
        }
    };
    let address = address.parse().map_err(|_| "expected an address such as [::]:8053")?;
    Ok((address, nameserver.parse().map_err(|_| format!("{nameserver:?} is not an IP address"))?))
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    args.log.start();
    // Each agent has a connection.
    rhumb_proxy::raise_descriptor_limit();
    block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::select! {
            result = service(args) => result,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    })
}

async fn service(args: &Args) -> anyhow::Result<()> {
    let shared = SharedSnapshot::default();
    let authority = args.issuer.authority().sharing(&shared);
    let mut store = SnapshotStore::signing_with(authority.clone()).sharing(&shared);
    for &(address, nameserver) in &args.dns {
        let relay = DnsRelayServer::bind(address, nameserver).await;
        let relay = relay.map_err(|error| anyhow!("cannot listen on {address}: {error}"))?;
        store = store.with_dns_relay(nameserver, args.service.clone(), address.port());
        tokio::spawn(relay.serve(store.clone()));
    }
    let (readiness, ready) = watch::channel(Err("not synced".into()));
    if let Some(admin) = args.admin {
        rhumb_proxy::serve_admin(admin, store.registry(), ready)
            .map_err(|error| anyhow!("cannot listen on {admin}: {error}"))?;
    }
    let settings = args.policy.settings()?;
    let (feed, auth, cluster) = match &args.source.manifests {
        Some(path) => (
            manifests::follow_sharing(path, settings, Some(shared)).map_err(bad_input)?,
            None,
            None,
        ),
        None => {
            let access = crate::kubeconfig::access().await.map_err(bad_input)?;
            let api = access.api()?;
            if let Some(key) = &args.startup_taint {
                store =
                    store.with_startup_taint(kube::StartupTaint::start(api.clone(), key.clone()));
            }
            let identity = api.certificate(&args.service).await;
            let identity = identity
                .map_err(|error| anyhow!("no certificate for {}: {error}", args.service))?;
            let options = kube::Options { publish: true, ..kube::Options::new(settings) };
            let feed = kube::follow_sharing(access.clone(), options, Some(shared))?;
            (feed, Some(ServerAuth { api, identity }), Some((access, args.service.clone())))
        }
    };
    let feed = args.issuer.attach(&authority, feed, cluster).await?;
    let mut feed = args.policy.with_masquerade(feed).await?;
    let listener = TcpListener::bind(args.listen)
        .await
        .map_err(|error| anyhow!("cannot listen on {}: {error}", args.listen))?;
    tracing::info!(listen = %listener.local_addr()?, tls = auth.is_some(), "started");
    if auth.is_none() && !args.listen.ip().is_loopback() {
        tracing::warn!(
            "with --manifests there is no TLS, and anyone who can connect can read the snapshot and get any pod's certificate"
        );
    }
    let follow = async {
        loop {
            store
                .apply(feed.updates.recv().await.context("the source has stopped")?)
                .map_err(bad_input)?;
            if store.is_synced() {
                let _ = readiness.send_replace(Ok(()));
            }
        }
    };
    tokio::select! {
        result = follow => result,
        result = serve(listener, store.clone(), auth) => Ok(result?),
    }
}
