//! The flags of `rhumb explain`.
//!
//! They also decide whether a running agent is asked, or a snapshot is read here.

use std::net::IpAddr;

use hyper::Method;
use rhumb_destination::Name;
use rhumb_traffic::Resource;

use super::subject::{Subject, header};
use crate::{
    admin_client::flags::{AgentFlags, object_name},
    flags::{Output, PolicyFlags, SourceFlags},
};

/// Say where a connection or a request would go, and why
#[derive(clap::Args)]
#[command(
    after_help = "It asks the agent that serves the pod, which looks a name up as that pod would.
With --manifests, --destination or a policy flag, or where no agent runs, it
works the answer out itself, and the chart's own values have to be given again.

Examples:
  rhumb explain bar.onprem:443 --from shop/test
  rhumb explain http://cart.shop/items -X POST -H 'beta: 1' --from deploy/web
  rhumb explain 10.0.121.215:53/udp -o json
  rhumb explain --manifests dump.yaml bar.onprem:443 --from shop/test"
)]
pub struct Args {
    /// ADDRESS:PORT or NAME:PORT, and optionally /tcp, /udp or /sctp; or a URL
    pub target: Subject,
    /// The method of the request for the URL [default: GET, or POST for grpc://]
    #[arg(short = 'X', long)]
    pub method: Option<Method>,
    /// A header of that request (repeatable)
    #[arg(short = 'H', long, value_name = "NAME: VALUE", value_parser = header)]
    pub header: Vec<String>,
    /// What the name resolves to, in place of a lookup
    #[arg(long, value_name = "IP")]
    pub address: Option<IpAddr>,
    /// Have the agent ask this nameserver, in place of the pod's own
    #[arg(long, value_name = "IP", conflicts_with = "address")]
    pub nameserver: Vec<IpAddr>,
    /// The caller: NS/POD, or a workload such as deploy/NAME. Without it, only policies with no selector apply
    #[arg(long = "from", value_name = "RESOURCE")]
    pub caller: Option<Resource>,
    /// The namespace of that workload
    #[arg(short, long, value_name = "NS", value_parser = object_name, requires = "caller")]
    pub namespace: Option<String>,
    /// The pod that stands for the caller.
    #[arg(skip)]
    pub from: Option<Name>,
    /// How to print the answer
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Output,
    #[command(flatten)]
    pub agents: AgentFlags,
    #[command(flatten)]
    pub source: SourceFlags,
    #[command(flatten)]
    pub policy: PolicyFlags,
}
