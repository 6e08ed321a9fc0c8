//! `rhumb explain`: says where a pod's call would go, and why.
//!
//! It asks the pod's agent, or reads a snapshot itself, and prints the explanation that comes back.

mod agent;
mod args;

use std::{
    io::{IsTerminal, Write, stdout},
    net::{IpAddr, SocketAddr, ToSocketAddrs},
};

use anstyle::Style;
use anyhow::{anyhow, bail};
pub use args::Args;
use rhumb_destination::{
    Config, ExplainError, ExplainTarget, Explanation, Settings, Snapshot, Update,
    grpc::ClientError, kube, manifests, masquerade::Masquerade,
};
use rhumb_proxy::report::{Explained, Resolution, Source};
use serde_json::json;

use crate::{
    admin_client::flags::NoAgent,
    error::{BadInput, bad_input},
    flags::Output,
    runtime::block_on,
    terminal::{escaped, warn, wrap},
};

/// The most endpoints that the text form lists.
const LISTED: usize = 3;

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (explanation, source, resolution) = match ask_agent(args)? {
        Some(Explained { explanation, source, resolution }) => {
            (explanation, Some(source), resolution)
        }
        None => (ask(args)?, None, None),
    };
    let mut out = anstream::stdout().lock();
    match args.output {
        Output::Text => {
            write!(out, "{}", text(&explanation, source.as_ref(), resolution.as_ref())?)?
        }
        Output::Json => {
            let mut json = serde_json::to_value(&explanation)?;
            (json["resolution"], json["source"]) = (json!(resolution), json!(source));
            if let Some(fields) = json.as_object_mut() {
                fields.retain(|key, value| match key.as_str() {
                    "endpoints" => explanation.service.is_some(),
                    "serverIdentities" => !explanation.server_identities.is_empty(),
                    _ => !value.is_null(),
                });
            }
            writeln!(out, "{json:#}")?;
        }
    }
    Ok(())
}

/// None if the answer is to be worked out here.
fn ask_agent(args: &Args) -> anyhow::Result<Option<Explained>> {
    let is_own = args.source.is_given()
        || args.policy.masquerade_config.is_some()
        || args.policy.settings()? != Settings::default();
    let needs_agent = args.agents.is_given() || !args.nameserver.is_empty();
    if is_own && needs_agent {
        return Err(bad_input(
            "an agent goes by its own source and policy; leave out those flags, or else --agent, \
             --node, --rhumb-namespace and --nameserver",
        ));
    }
    if is_own {
        return Ok(None);
    }
    // With no pod to speak for, an agent knows little that the API does not show.
    let can_do_without = |error: &anyhow::Error| {
        error.is::<NoAgent>() || (args.from.is_none() && !error.is::<BadInput>())
    };
    match block_on(agent::ask(args)) {
        Err(error) if !needs_agent && can_do_without(&error) => {
            warn(
                "no agent can answer, so this is from the API's objects, without the chart's values; \
            pass those as flags, or the answer may differ from an agent's",
            );
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

/// Asks once, and for a name that the cluster cannot resolve, again with this machine's answer.
fn ask(args: &Args) -> anyhow::Result<Explanation> {
    let (from, settings, link) = (args.from.as_ref(), args.policy.settings()?, args.source.link()?);
    let (snapshot, mut config) = match (&link, &args.source.files.manifests) {
        (Some(_), _) => Default::default(),
        (None, Some(path)) => manifests::load(path, &settings).map_err(bad_input)?,
        (None, None) => block_on(read_cluster(settings))?,
    };
    if let Some(path) = &args.policy.masquerade_config {
        config.settings.masquerade = Some(Masquerade::read(path));
        Masquerade::warnings(path).iter().for_each(|warning| eprintln!("warning: {warning}"));
        config = Config::resolve(&config.settings, &snapshot);
    }
    let once = |resolved| match &link {
        Some(link) => block_on(async {
            match link.classify(from, &args.target, resolved).await {
                Err(ClientError::Unresolved(_)) => Ok(None),
                Err(error @ ClientError::Input(_)) => Err(bad_input(error)),
                answer => answer
                    .map(Some)
                    .map_err(|error| anyhow!("cannot ask the destination service: {error}")),
            }
        }),
        None => match args.target.explain(&snapshot, &config, from, resolved) {
            Err(ExplainError::Unresolved(_)) => Ok(None),
            answer => answer.map(Some).map_err(bad_input),
        },
    };
    match (once(args.address)?, &args.target) {
        (Some(explanation), _) => Ok(explanation),
        (None, ExplainTarget::Name(name, ..)) => {
            let found = (name.as_str(), 0).to_socket_addrs().ok().and_then(|mut all| all.next());
            let unknown = || {
                bad_input(format!(
                    "this machine cannot resolve {name}; give its address with --address"
                ))
            };
            once(Some(found.ok_or_else(unknown)?.ip()))?.ok_or_else(unknown)
        }
        (None, ExplainTarget::Address(_)) => bail!("the destination service gave no explanation"),
    }
}

async fn read_cluster(settings: Settings) -> anyhow::Result<(Snapshot, Config)> {
    let options = kube::Options { impatient: true, ..kube::Options::new(settings) };
    match kube::follow(crate::kubeconfig::access().await.map_err(bad_input)?, options)?
        .updates
        .recv()
        .await
    {
        Some(Update::Changes { settings, changes }) => {
            let mut snapshot = Snapshot::default();
            for change in changes {
                snapshot.apply(change);
            }
            let config = Config::resolve(&settings, &snapshot);
            Ok((snapshot, config))
        }
        Some(Update::Fatal(reason)) => Err(bad_input(reason)),
        _ => bail!("cannot read the cluster"),
    }
}

fn text(
    e: &Explanation,
    source: Option<&Source>,
    resolution: Option<&Resolution>,
) -> anyhow::Result<String> {
    let port = e.target.parse::<SocketAddr>()?.port();
    let at = |address: &str| address.parse().map(|address| SocketAddr::new(address, port));
    let path = match e.path.as_str() {
        "balanced" => "balanced by EWMA",
        "kube-proxy" => "left to kube-proxy",
        "past-kube-proxy" => "in the kernel, past kube-proxy",
        "as-dialled" if e.pod.is_some() => "in the kernel, never rebalanced",
        "as-dialled" => "in the kernel, as dialled",
        "sidecar" => "left to the pod's sidecar",
        other => other,
    };
    let protocol = if e.protocol == "tcp" { String::new() } else { format!("/{}", e.protocol) };
    let alias = e.service_alias.as_deref().map(at).transpose()?;
    let is = if source.is_none_or(|source| source.in_force) { "is" } else { "would be" };
    let are_endpoints_known = !e.notes.iter().any(|note| note.contains("no EndpointSlice"));
    let rows = [
        ("reason", Some(e.reason.clone())),
        ("rule", e.rule.clone()),
        ("lookup", resolution.map(lookup)),
        ("dns", e.dns.as_ref().map(|address| format!("the pod {is} told {address}"))),
        ("service", e.service.as_ref().map(|name| format!("{name}:{port}"))),
        ("to", e.service.as_ref().filter(|_| are_endpoints_known).map(|_| endpoints(&e.endpoints))),
        ("pod", e.pod.clone()),
        (
            "shadows",
            e.shadows.as_ref().map(|name| format!("{name}:{port}, which has this address too")),
        ),
        ("alias", alias.map(|alias| format!("{alias} reaches that Service"))),
        ("client", e.client_identity.clone()),
        ("server", e.server_identities.first().map(|_| endpoints(&e.server_identities))),
        ("wire", finding(&e.encryption, &e.encryption_reason)),
        ("access", finding(&e.authorization, &e.authorization_reason)),
    ];
    let rows = rows.into_iter().chain(e.notes.iter().map(|note| ("note", Some(note.clone()))));
    let source =
        source.map(|s| format!("agent on node {}, synced {} s ago", s.node, s.synced_seconds_ago));
    // In a pipe each row is one line, for grep.
    let lay_out = |text: &str| match stdout().is_terminal() {
        true => wrap(text, 11, "  ").join(&format!("\n{:11}", "")),
        false => escaped(text),
    };
    let rows: String = (rows.chain([("source", source)]))
        .filter_map(|(label, text)| Some(format!("  {label:<8} {}\n", lay_out(&text?))))
        .collect();
    let (bold, class) = (Style::new().bold(), escaped(&e.class.to_uppercase()));
    let what = escaped(&format!("{}{protocol}, {path}", at(&e.address)?));
    Ok(format!("{bold}{class}{bold:#}  {what}\n{rows}"))
}

fn lookup(Resolution { nameserver, names, addresses }: &Resolution) -> String {
    let addresses: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
    let who = nameserver.map_or("the agent".into(), |nameserver| nameserver.ip().to_string());
    format!("{} is {}, says {who}", names.join(" -> "), endpoints(&addresses))
}

fn finding(word: &Option<String>, reason: &Option<String>) -> Option<String> {
    Some(format!("{}: {}", word.as_ref()?.replace("mtls", "mTLS"), reason.as_ref()?))
}

fn endpoints(all: &[String]) -> String {
    match all.len() {
        0 => "no ready endpoint, so the connection fails".into(),
        1..=LISTED => all.join(", "),
        count => format!("{} and {} more", all[..LISTED].join(", "), count - LISTED),
    }
}
