//! `rhumb explain`: says where a pod's call would go, and why.
//!
//! It asks the pod's agent, or reads a snapshot itself, and prints the explanation that comes back.

mod agent;
mod args;
mod caller;
mod route;
mod rows;
mod subject;
mod text;

use std::{
    io::Write,
    net::{IpAddr, ToSocketAddrs},
    time::Duration,
};

use anyhow::{anyhow, bail};
pub use args::Args;
use rhumb_destination::{
    Config, ExplainError, ExplainTarget, Explanation, Feed, Name, ROUTED_NOTE, RouteExplanation,
    Settings, Snapshot, Update, grpc::ClientError, kube, manifests, masquerade::Masquerade,
};
use rhumb_proxy::report::Explained;
use rhumb_traffic::Resource;
use serde_json::json;
use subject::Scheme;
use text::text;
use tokio::time::timeout;

use crate::{
    admin_client::flags::{AgentFlags, NoAgent},
    error::{BadInput, bad_input},
    flags::Output,
    runtime::block_on,
    terminal::{Progress, warn},
};

/// A large cluster takes a minute or more to list.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(300);

pub fn run(mut args: Args) -> anyhow::Result<()> {
    args.from = args.caller.as_ref().map(|caller| find_pod(&args, caller)).transpose()?;
    let args = &args;
    if args.target.url.is_none() && (args.method.is_some() || !args.header.is_empty()) {
        return Err(bad_input(
            "--method and --header are about a request, so give a URL, such as http://cart.shop/items",
        ));
    }
    let ((mut explanation, route), source, resolution) = match ask_agent(args)? {
        Some((Explained { explanation, source, resolution }, route)) => {
            ((explanation, route), Some(source), resolution)
        }
        None => (ask(args)?, None, None),
    };
    if let Some(url) = &args.target.url {
        explanation.notes.retain(|note| !note.starts_with(ROUTED_NOTE));
        if url.scheme == Scheme::Https {
            explanation
                .notes
                .push("the agent cannot read a request inside TLS, so no route applies".into());
        }
    }
    let mut out = anstream::stdout().lock();
    match args.output {
        Output::Text => write!(
            out,
            "{}",
            text(&explanation, route.as_ref(), source.as_ref(), resolution.as_ref())?
        )?,
        Output::Json => {
            let mut json = serde_json::to_value(&explanation)?;
            (json["resolution"], json["source"]) = (json!(resolution), json!(source));
            json["route"] = json!(route);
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

/// What an agent says of a pod's connection, as text.
pub async fn describe(
    agents: &AgentFlags,
    pod: &Name,
    target: &ExplainTarget,
    address: Option<IpAddr>,
) -> anyhow::Result<String> {
    let question = agent::Question { from: Some(pod), target, address, nameservers: &[] };
    let (answer, _) = agent::ask_about_connection(agents, question, &Progress::hidden()).await?;
    text(&answer.explanation, None, Some(&answer.source), answer.resolution.as_ref())
}

fn has_own_source(args: &Args) -> anyhow::Result<bool> {
    Ok(args.source.is_given()
        || args.policy.masquerade_config.is_some()
        || args.policy.settings()? != Settings::default())
}

/// The pod that stands for the caller, from whichever source is to give the answer.
fn find_pod(args: &Args, caller: &Resource) -> anyhow::Result<Name> {
    let caller = caller.within(args.namespace.as_deref());
    if let Some(pod) = caller.only_pod() {
        return Ok(pod);
    }
    let as_pod = caller.to_string().parse::<Name>();
    if !caller.to_string().contains('/') {
        return Err(bad_input(format!(
            "--from: give {caller} as NAMESPACE/POD, or as a workload such as deploy/{caller}"
        )));
    }
    let by_agent =
        (!has_own_source(args)?).then(|| block_on(caller::ask_agent(&args.agents, &caller)));
    let pods =
        match by_agent.filter(|pods| !pods.as_ref().is_err_and(|error| error.is::<NoAgent>())) {
            // An agent of an earlier release knows no workloads, but may know a pod of that name.
            Some(Err(error)) => return as_pod.map_err(|_| error),
            Some(Ok(pods)) => pods,
            None => {
                let settings = args.policy.settings()?;
                let (snapshot, _) = match (args.source.link()?, &args.source.files.manifests) {
                    (Some(link), _) => block_on(first_snapshot(link.follow("")?))?,
                    (None, Some(path)) => manifests::load(path, &settings).map_err(bad_input)?,
                    (None, None) => block_on(read_cluster(settings))?,
                };
                caller.pods(&snapshot).iter().map(|pod| pod.name.clone()).collect()
            }
        };
    caller::choose(&caller, &pods)
}

/// None if the answer is to be worked out here.
fn ask_agent(args: &Args) -> anyhow::Result<Option<(Explained, Option<RouteExplanation>)>> {
    let is_own = has_own_source(args)?;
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
fn ask(args: &Args) -> anyhow::Result<(Explanation, Option<RouteExplanation>)> {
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
            match link.classify(from, &args.target.connection, resolved).await {
                Err(ClientError::Unresolved(_)) => Ok(None),
                Err(error @ ClientError::Input(_)) => Err(bad_input(error)),
                answer => answer
                    .map(Some)
                    .map_err(|error| anyhow!("cannot ask the destination service: {error}")),
            }
        }),
        None => match args.target.connection.explain(&snapshot, &config, from, resolved) {
            Err(ExplainError::Unresolved(_)) => Ok(None),
            answer => answer.map(Some).map_err(bad_input),
        },
    };
    let explanation = match (once(args.address)?, &args.target.connection) {
        (Some(explanation), _) => explanation,
        (None, ExplainTarget::Name(name, ..)) => {
            let found = (name.as_str(), 0).to_socket_addrs().ok().and_then(|mut all| all.next());
            let unknown = || {
                bad_input(format!(
                    "this machine cannot resolve {name}; give its address with --address"
                ))
            };
            once(Some(found.ok_or_else(unknown)?.ip()))?.ok_or_else(unknown)?
        }
        (None, ExplainTarget::Address(_)) => bail!("the destination service gave no explanation"),
    };
    let route = route::question(args, &explanation).map(|question| match &link {
        Some(link) => block_on(async {
            match link.explain_route(question).await {
                // That release has no routes.
                Err(ClientError::Unimplemented) => Ok(RouteExplanation::default()),
                answer => {
                    answer.map_err(|error| anyhow!("cannot ask the destination service: {error}"))
                }
            }
        }),
        None => question.explain(&snapshot, &config.settings).map_err(bad_input),
    });
    Ok((explanation, route.transpose()?))
}

async fn read_cluster(settings: Settings) -> anyhow::Result<(Snapshot, Config)> {
    let options = kube::Options { impatient: true, ..kube::Options::new(settings) };
    first_snapshot(kube::follow(crate::kubeconfig::access().await.map_err(bad_input)?, options)?)
        .await
}

async fn first_snapshot(mut feed: Feed) -> anyhow::Result<(Snapshot, Config)> {
    let first = timeout(SNAPSHOT_TIMEOUT, async {
        loop {
            match feed.updates.recv().await {
                Some(Update::Age(_)) => {}
                other => return other,
            }
        }
    });
    match first.await.ok().flatten() {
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
